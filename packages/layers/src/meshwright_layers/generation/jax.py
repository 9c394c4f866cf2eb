"""Decoding in JAX: one program for the prompts, and one for all the steps after them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.arrays import Array
from meshwright.arrays.jax import compiler_options
from meshwright.runtime.run import active
from meshwright_layers.generation import check_window

# A step on a GPU takes as long as reading the weights. XLA would copy each layer's out of the stack, and join some.
_READING_WEIGHTS_IN_PLACE = {"xla_gpu_enable_dynamic_slice_fusion": True, "xla_gpu_dot_merger_threshold_mb": 0}


def check(pretrained: Any) -> None:
    check_window(pretrained, any(pretrained.model.config.windows))


def can_batch(pretrained: Any, longest: int) -> bool:
    return True


def start(model: Any, pretrained: Any, capacities: Sequence[int]) -> "_Decoding":
    return _Decoding(model, pretrained, capacities)


class _Decoding:
    def __init__(self, model: Any, pretrained: Any, capacities: Sequence[int]) -> None:
        (copy := nnx.merge(*nnx.split(model))).eval()
        self._model = nnx.split(copy)
        options = pretrained.plan.cache
        sizes = [n + -n % options.page_size for n in capacities]
        sizes = sizes if options.name == "paged" else [_rounded(max(capacities))] * len(sizes)
        self.caches = copy.new_caches(sizes, options)
        self._step = _compiled(pretrained.device.platform, active.run, len(sizes) > 1)

    def feed(self, input_ids: Array, counts: Array) -> Array:
        if (length := input_ids.shape[1]) > 1:
            input_ids = np.pad(input_ids, ((0, 0), (0, _rounded(length) - length)), "edge")
        logits, self.caches = self._step(self._model, self.caches, input_ids, counts)
        return logits.addressable_data(0)


def _rounded(length: int) -> int:
    """To one of four sizes in each doubling, so that other prompts find the program compiled."""
    return length + -length % max(32, 1 << max(0, length.bit_length() - 3))


@cache
def _compiled(platform: str, run: Any, has_several_rows: bool) -> Any:
    def decode(model: Any, caches: Any, input_ids: Array, counts: Array) -> Any:
        logits, caches = nnx.merge(*model, copy=True).decode(input_ids, counts, caches)
        logits = logits.astype(jnp.float32)
        return logits if run is None else run.constrain(logits, None, None), caches

    options = compiler_options(platform)
    if platform == "gpu":  # cuBLAS would need an f32 copy of the head to multiply a single row.
        options = _READING_WEIGHTS_IN_PLACE | (options if has_several_rows else {})
    return jax.jit(decode, donate_argnums=1, compiler_options=options)
