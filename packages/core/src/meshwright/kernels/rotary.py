"""What the kernels of `ops.rotary` share."""

from meshwright.arrays import Array, namespace, widen

__all__ = ["table_gradients"]


def table_gradients(x: Array, grad_output: Array, cos: Array, sin: Array, interleaved: bool) -> list[Array]:
    """The gradients of the rotary tables `cos` and `sin`. They rarely train, so kernels leave this to the framework.

    Args:
        x: The op's input, (batch, length, heads, head_dim).
        grad_output: The gradient of its result.
        cos: The cosines, (batch or 1, length, pairs).
        sin: The sines, likewise.
        interleaved: Whether a feature pairs with its neighbour.
    """
    xp = namespace(x)
    pairs = cos.shape[2]
    if interleaved:
        members = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
    else:
        members = (slice(pairs), slice(pairs, 2 * pairs))
    first, second = (widen(x)[..., member] for member in members)
    grad_first, grad_second = (widen(grad_output)[..., member] for member in members)
    cos_terms = grad_first * first + grad_second * second
    sin_terms = grad_second * first - grad_first * second
    summed_axes = (0, 2) if len(cos) == 1 else 2  # The heads, and the batch if it shares the tables.
    return [
        xp.astype(xp.reshape(xp.sum(terms, axis=summed_axes), table.shape), table.dtype)
        for terms, table in ((cos_terms, cos), (sin_terms, sin))
    ]
