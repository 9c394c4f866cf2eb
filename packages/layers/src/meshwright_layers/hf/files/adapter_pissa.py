"""A PiSSA adapter in a file: plain LoRA of twice the rank, which is right on the original base.

With A₀ and B₀ as its start, B A - B₀ A₀ is [B, -B₀] [A; A₀]. That is PEFT's conversion too.
"""

import numpy as np

from meshwright.modules import join
from meshwright_layers.hf.files.adapter_tensors import LazyTensor, concatenated
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, PISSA_A, PISSA_B, split_name


def as_plain_lora(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Join each start, which is under the roles `PISSA_A` and `PISSA_B`, to its trained matrices."""
    result = dict(tensors)
    for module, role in map(split_name, tensors):
        if role == PISSA_A:
            start_a = result.pop(join(module, PISSA_A))
            start_b = result.pop(join(module, PISSA_B))
            result[join(module, LORA_A)] = concatenated([tensors[join(module, LORA_A)], start_a], -2)
            result[join(module, LORA_B)] = concatenated([tensors[join(module, LORA_B)], start_b.then(np.negative)], -1)
    return result


def with_starts_apart(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The inverse of `as_plain_lora`."""
    result = dict(tensors)
    for name, tensor in tensors.items():
        module, role = split_name(name)
        if role == LORA_A:
            result[name] = tensor.then(lambda a: np.array_split(a, 2, -2)[0])
            result[join(module, PISSA_A)] = tensor.then(lambda a: np.array_split(a, 2, -2)[1])
        elif role == LORA_B:
            result[name] = tensor.then(lambda b: np.array_split(b, 2, -1)[0])
            result[join(module, PISSA_B)] = tensor.then(lambda b: -np.array_split(b, 2, -1)[1])
    return result
