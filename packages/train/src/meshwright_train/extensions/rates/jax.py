"""Sets the learning rate in an optax state, or in an `nnx.Optimizer`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright import trees
from meshwright_train.optimizers.factory import CALLS, LEARNING_RATE
from meshwright_train.optimizers.jax.rates import INJECTED_RATE_PATH, SCHEDULED_RATE_PATH, state_leaves

_RATE_PATHS = (INJECTED_RATE_PATH, SCHEDULED_RATE_PATH)


def has_rate(optimizer: Any) -> bool:
    paths = state_leaves(optimizer)
    if any(f"hyperparams_states.{LEARNING_RATE}" in path for path in paths):
        return False  # It follows a schedule of optax's, which would overwrite ours.
    return any(path.endswith(_RATE_PATHS) for path in paths)


def change_rate(optimizer: Any, change: Callable[[float], float]) -> Any:
    def change_leaf(path: str, leaf: Any) -> Any:
        if not path.endswith(_RATE_PATHS):
            return leaf
        rate = change(_to_float(leaf))
        return jnp.full_like(leaf, rate) if leaf.is_fully_addressable else leaf * 0 + rate

    if not isinstance(optimizer, nnx.Optimizer):
        return trees.map_arrays(change_leaf, optimizer)
    nnx.update(optimizer, trees.map_arrays(change_leaf, nnx.state(optimizer)))
    return optimizer


class UpdateWatcher:
    """Reads the counter in the optimizer's state, and so waits for the step."""

    def __init__(self, get_optimizer: Callable[[], Any]) -> None:
        self._get_optimizer = get_optimizer
        self._updates = self._count_updates()

    def has_updated(self) -> bool:
        previous = self._updates
        self._updates = self._count_updates()
        return self._updates > previous

    def close(self) -> None:
        """There is no hook to remove."""

    def _count_updates(self) -> float:
        leaves = state_leaves(self._get_optimizer())
        rate_path = next(path for path in leaves if path.endswith(_RATE_PATHS))
        if rate_path.endswith(INJECTED_RATE_PATH):
            prefix = rate_path.removesuffix(INJECTED_RATE_PATH)
            return _to_float(leaves[f"{prefix}count"])
        prefix = rate_path.removesuffix(SCHEDULED_RATE_PATH)
        calls = _to_float(leaves[f"{prefix}stacks.{CALLS}.value"])
        return calls // _to_float(leaves[f"{prefix}accumulate"])


def _to_float(x: Any) -> float:
    return float(np.asarray(x.addressable_data(0)).item())
