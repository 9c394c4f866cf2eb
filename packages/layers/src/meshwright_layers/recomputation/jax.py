"""Recomputation in Flax NNX."""

from functools import cache
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright_layers.architectures.jax.decoder import Decoder

CONTAINERS = (nnx.List,)


def recomputes_itself(model: nnx.Module) -> bool:
    return isinstance(model, Decoder)


def switch_on(model: Decoder) -> None:
    model.remat = True


def recompute_block(block: nnx.Module) -> None:
    # NNX rebuilds a module from its class under every transform, so the class must carry this.
    object.__setattr__(block, "__class__", _recomputing(type(block)))


@cache
def _recomputing(base: Any) -> type:
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        # Flags such as `deterministic` must stay Python values, so only arrays become arguments.
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

        def run(module: nnx.Module, traced: dict[int, Any]) -> Any:
            args, kwargs = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
            return base.__call__(module, *args, **kwargs)

        return nnx.remat(run)(self, arrays)

    return type(base)(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})  # type: ignore[no-any-return]
