"""Finds the learning rate in an optax state, or in an `nnx.Optimizer`."""

from typing import Any

from flax import nnx

from meshwright import trees
from meshwright_train.optimizers.factory import RATE

RATE_PATHS = (f"hyperparams.{RATE}", f"stacks.{RATE}.value")


def state_leaves(optimizer: Any) -> dict[str, Any]:
    state = optimizer.opt_state if isinstance(optimizer, nnx.Optimizer) else optimizer
    return trees.flatten(state) if isinstance(state, tuple) else {}


def last_rate(optimizer: Any) -> Any:
    """That of the last update, if the state has it."""
    return next((x for path, x in state_leaves(optimizer).items() if path.endswith((RATE_PATHS[0], "last_rate"))), None)
