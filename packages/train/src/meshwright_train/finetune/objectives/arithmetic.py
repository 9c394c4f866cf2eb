"""What several losses compute, for either framework's arrays."""

from meshwright import namespace
from meshwright.arrays import Array

# Rewards that are this near count as a tie. At step 1, rounding would otherwise decide the accuracy.
_TIE = 1e-5


def softplus(x: Array) -> Array:
    """log(1 + exp(x)), which is -log sigmoid(-x)."""
    xp = namespace(x)
    return xp.logaddexp(x, xp.zeros_like(x))


def sigmoid(x: Array) -> Array:
    return namespace(x).exp(-softplus(-x))


def log_softmax(logits: Array) -> Array:
    """Along the last axis."""
    xp = namespace(logits)
    shifted = logits - xp.stop_gradient(xp.max(logits, axis=-1, keepdims=True))
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def one_hot(indices: Array, count: int) -> Array:
    """Booleans, along a new last axis."""
    xp = namespace(indices)
    return indices[..., None] == xp.arange(count, device=xp.device_of(indices))


def reward_metrics(rewards: Array) -> dict[str, Array]:
    """What is logged of the pairs' rewards, (examples, 2)."""
    margin = rewards[:, 0] - rewards[:, 1]
    return {
        "reward_accuracy": margin > _TIE,
        "reward_margin": margin,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
    }
