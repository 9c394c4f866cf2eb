"""Activation functions that ops and models know by name."""

import math

from meshwright.arrays import Array, namespace, widen

__all__ = ["ACTIVATIONS", "activate"]

#: The names of the activation functions.
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu")


def activate(x: Array, activation: str) -> Array:
    """Apply an activation function, in f32 or wider.

    Args:
        x: A floating array of any framework.
        activation: One of `ACTIVATIONS`.
    """
    xp = namespace(x)
    x = widen(x)
    if activation == "silu":
        # The sigmoid by way of tanh, whose value and gradient cannot overflow.
        return 0.5 * x * (1 + xp.tanh(0.5 * x))
    if activation == "gelu":
        return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))
    if activation == "gelu_tanh":
        return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    if activation == "relu":
        return xp.where(x <= 0, 0.0, x)
    raise ValueError(f"Unknown activation {activation!r}.")
