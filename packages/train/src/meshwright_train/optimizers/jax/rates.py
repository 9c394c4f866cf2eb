"""Finds the learning rate in an optax state, or in an `nnx.Optimizer`."""

from typing import Any

from flax import nnx

from meshwright import trees
from meshwright_train.optimizers.factory import LEARNING_RATE

#: How the rate's path ends in the state of `optax.inject_hyperparams`.
INJECTED_RATE_PATH = f"hyperparams.{LEARNING_RATE}"
#: How the full rate's path ends in the state of `make_optimizer`'s transformation.
SCHEDULED_RATE_PATH = f"stacks.{LEARNING_RATE}.value"


def state_leaves(optimizer: Any) -> dict[str, Any]:
    """The leaves of its state by path. What is no optimizer or optax state has none."""
    state = optimizer.opt_state if isinstance(optimizer, nnx.Optimizer) else optimizer
    return trees.flatten(state) if isinstance(state, tuple) else {}


def last_rate(optimizer: Any) -> Any:
    """The learning rate of the last update, or None if the state does not have it."""
    for path, leaf in state_leaves(optimizer).items():
        if path.endswith((INJECTED_RATE_PATH, "last_rate")):
            return leaf
    return None
