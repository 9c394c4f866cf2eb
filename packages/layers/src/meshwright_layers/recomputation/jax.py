"""Recomputation in Flax NNX."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright.modules.jax import wrap_call
from meshwright_layers.architectures.jax.decoder import Decoder


def recomputes_itself(model: nnx.Module) -> bool:
    return isinstance(model, Decoder)


def switch_on(model: Decoder) -> None:
    model.remat = True


def recompute_block(block: nnx.Module) -> None:
    wrap_call(block, _call)


def _call(block: nnx.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Flags such as `deterministic` must stay Python values, so only arrays become arguments.
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)}

    def run(module: nnx.Module, traced: dict[int, Any]) -> Any:
        args, kwargs = jax.tree.unflatten(structure, [traced.get(i, leaf) for i, leaf in enumerate(leaves)])
        return call(module, *args, **kwargs)

    return nnx.remat(run)(block, arrays)
