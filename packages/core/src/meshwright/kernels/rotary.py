"""What the kernels of `rotary` share."""

from meshwright.arrays import Array, namespace, widen

__all__ = ["table_gradients"]


def table_gradients(x: Array, dy: Array, cos: Array, sin: Array, interleaved: bool) -> list[Array]:
    """For kernels, which leave the rare tables that train to the framework."""
    xp = namespace(x)
    end = 2 * cos.shape[2]
    parts = (slice(0, end, 2), slice(1, end, 2)) if interleaved else (slice(end // 2), slice(end // 2, end))
    a, b, da, db = (widen(each)[..., part] for each in (x, dy) for part in parts)
    totals = (xp.sum(terms, axis=(0, 2) if len(cos) == 1 else 2) for terms in (da * a + db * b, db * a - da * b))
    return [xp.astype(xp.reshape(total, it.shape), it.dtype) for total, it in zip(totals, (cos, sin), strict=True)]
