"""Attention sinks, from the output and log-sum-exp of attention without them."""

import math

from meshwright.arrays import Array, namespace

__all__ = ["with_sinks"]


def with_sinks(output: Array, lse: Array, sinks: Array) -> tuple[Array, Array]:
    """Add a logit that has no value to each softmax. It only takes its share from the others.

    Args:
        output: (..., heads, head_dim).
        lse: The scores' log-sum-exp, (..., heads). It is -inf for a query that sees no key.
        sinks: (heads,).

    Returns:
        The output and the log-sum-exp, with the sinks.
    """
    xp = namespace(output)
    sinks = xp.astype(sinks, lse.dtype, copy=False)
    peak = xp.stop_gradient(xp.maximum(lse, sinks))
    is_empty = peak == -math.inf
    shift = xp.where(is_empty, 0.0, peak)
    of_keys = xp.exp(lse - shift)
    total = xp.where(is_empty, 1.0, of_keys + xp.exp(sinks - shift))
    scaled = output * (of_keys / total)[..., None]
    return xp.astype(scaled, output.dtype, copy=False), peak + xp.log(total)
