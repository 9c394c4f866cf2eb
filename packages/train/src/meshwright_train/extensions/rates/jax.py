"""The rate in an optax state, or in an `nnx.Optimizer`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from meshwright import trees
from meshwright_train.optimizers.factory import CALLS, RATE
from meshwright_train.optimizers.jax.rates import RATE_PATHS, state_leaves


def has_rate(x: Any) -> bool:
    """One that follows a schedule of optax's would be overwritten."""
    paths = state_leaves(x)
    return any(path.endswith(RATE_PATHS) for path in paths) and not any(
        f"hyperparams_states.{RATE}" in p for p in paths
    )


def change_rate(optimizer: Any, change: Callable[[float], float]) -> Any:
    def changed(path: str, x: Any) -> Any:
        if not path.endswith(RATE_PATHS):
            return x
        rate = change(_number(x))
        return jax.numpy.full_like(x, rate) if x.is_fully_addressable else x * 0 + rate

    if not isinstance(optimizer, nnx.Optimizer):
        return trees.map_arrays(changed, optimizer)
    nnx.update(optimizer, trees.map_arrays(changed, nnx.state(optimizer)))
    return optimizer


def _number(x: Any) -> float:
    return float(np.asarray(x.addressable_data(0)).item())


class Watch:
    """It reads the state's counter, and so waits for the step."""

    def __init__(self, find: Callable[[], Any]) -> None:
        self._find = find
        self._updates = self._count()

    def has_updated(self) -> bool:
        former = self._updates
        self._updates = self._count()
        return self._updates > former

    def close(self) -> None:
        """It has no hook."""

    def _count(self) -> float:
        leaves = state_leaves(self._find())
        own = next(path for path in leaves if path.endswith(RATE_PATHS))
        if own.endswith(RATE_PATHS[0]):
            return _number(leaves[own.removesuffix(RATE_PATHS[0]) + "count"])
        start = own.removesuffix(RATE_PATHS[1])
        return _number(leaves[f"{start}stacks.{CALLS}.value"]) // _number(leaves[f"{start}accumulate"])
