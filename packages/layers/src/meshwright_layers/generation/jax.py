"""Decoding in JAX: one program for the prompts (prefill), and one for all the steps after them."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.arrays import Array
from meshwright.arrays.jax import compiler_options
from meshwright.runtime.run import Run, active
from meshwright_layers.generation import check_window
from meshwright_layers.transforms.lora.jax import normalize_dora

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

# A step on a GPU takes as long as reading the weights. XLA would copy each layer's out of the stack, and fuse some.
_READING_WEIGHTS_IN_PLACE = {"xla_gpu_enable_dynamic_slice_fusion": True, "xla_gpu_dot_merger_threshold_mb": 0}


def check(pretrained: "Pretrained") -> None:
    check_window(pretrained, any(attention.window for attention in pretrained.model.config.attentions))


def can_batch(pretrained: "Pretrained", longest: int) -> bool:
    return True


def start(model: Any, pretrained: "Pretrained", capacities: Sequence[int]) -> "_Decoding":
    return _Decoding(model, pretrained, capacities)


class _Decoding:
    def __init__(self, model: Any, pretrained: "Pretrained", capacities: Sequence[int]) -> None:
        copy = nnx.merge(*nnx.split(model))
        copy.eval()
        normalize_dora(copy)
        self._model = nnx.split(copy)
        options = pretrained.plan.cache
        if options.name == "paged":
            sizes = [_round_up(capacity, options.page_size) for capacity in capacities]
        else:
            sizes = [_bucketed(max(capacities))] * len(capacities)
        self.caches = copy.new_caches(sizes, options)
        self._step = _compiled(pretrained.device.platform, active.run, len(sizes) > 1)

    def feed(self, input_ids: Array, counts: Array) -> Array:
        length = input_ids.shape[1]
        if length > 1:
            input_ids = np.pad(input_ids, ((0, 0), (0, _bucketed(length) - length)), "edge")
        logits, self.caches = self._step(self._model, self.caches, input_ids, counts)
        return logits.addressable_data(0)


def _bucketed(length: int) -> int:
    """Round up to one of four sizes in each doubling, so that other prompts find the program compiled."""
    step = 1 << max(0, length.bit_length() - 3)
    return _round_up(length, max(32, step))


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@cache
def _compiled(platform: str, run: Run | None, is_batched: bool) -> Any:
    def decode(model: Any, caches: Any, input_ids: Array, counts: Array) -> Any:
        logits, caches = nnx.merge(*model, copy=True).decode(input_ids, counts, caches)
        logits = logits.astype(jnp.float32)
        if run is not None:
            logits = run.constrain(logits, None, None)
        return logits, caches

    options = compiler_options(platform)
    if platform == "gpu":  # cuBLAS would need an f32 copy of the head to multiply a single sequence.
        options = _READING_WEIGHTS_IN_PLACE | (options if is_batched else {})
    return jax.jit(decode, donate_argnums=1, compiler_options=options)
