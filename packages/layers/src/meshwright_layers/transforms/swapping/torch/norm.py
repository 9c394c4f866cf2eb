"""Recognises RMSNorm and LayerNorm by what they compute."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright_layers.models.torch.proxy import same_function, takes_one_input, twin_of
from meshwright_layers.nn.fused_projections.torch import remade
from meshwright_layers.transforms.swapping.torch.kernel import REFERENCE, Kernel


@dataclass(frozen=True)
class Norm:
    kind: str
    eps: float
    zero_centered: bool

    def forward(self, kernel: Kernel, module: Any, x: Tensor) -> Tensor:
        norm = partial(ops.norm, kind=self.kind, eps=self.eps, zero_centered=self.zero_centered)
        return remade(partial(kernel.run, norm), x, module.weight, getattr(module, "bias", None))

    def __str__(self) -> str:
        return f"the norm op: {'zero-centred ' * self.zero_centered}{self.kind}, eps {self.eps:g}"


def is_candidate(module: nn.Module) -> bool:
    state = dict(module.named_parameters(recurse=False))
    if "weight" not in state or state["weight"].ndim != 1 or set(state) - {"weight", "bias"}:
        return False
    return not any(True for _ in itertools.chain(module.children(), module.buffers()))


def probe(module: nn.Module) -> Norm | None:
    if not takes_one_input(module):
        return None
    twin: Any = twin_of(module)
    width = twin.weight.shape[0]
    epsilons = [value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1]
    for eps, kind, zero_centered in itertools.product(epsilons, ("rmsnorm", "layernorm"), (False, True)):
        # Inputs near sqrt(eps) show where eps enters, large ones a clamp, and each rank its axis.
        sizes = {(3, width): math.sqrt(eps), (2, 3, width): 1.0, (2, 3, 2, width): 1e3}
        inputs = [size * (torch.randn(shape, dtype=torch.float32) + 0.5) for shape, size in sizes.items()]
        norm = Norm(kind, eps, zero_centered)
        if same_function(twin, partial(norm.forward, REFERENCE, twin), inputs):
            return norm
    return None
