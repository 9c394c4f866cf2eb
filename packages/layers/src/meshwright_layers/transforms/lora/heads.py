"""A head with an adapter, as a plain head with more input features, so that the loss can still be chunked.

x Wᵀ + scale * (d Aᵀ) Bᵀ is [x, d Aᵀ] [W, scale * B]ᵀ, where d is x after dropout. Unlike W + scale * B A, that takes
dropout, and loses no small update in bf16. DoRA's factors g make it [x, d, d Aᵀ] [W, (g - 1) W, g * scale * B]ᵀ.
"""

from meshwright import namespace, ops
from meshwright.arrays import Array, widen
from meshwright_layers.transforms.lora import dora

# Tensor cores need rows that are aligned.
_WIDTH_MULTIPLE = 8


def extended_input(x: Array, dropped: Array, a: Array, *, is_dora: bool) -> Array:
    """The final hidden states, with the adapter's features after them."""
    low_rank = ops.matmul(dropped, a)
    return _side_by_side([x, dropped, low_rank] if is_dora else [x, low_rank], x)


def extended_weight(weight: Array, b: Array, scale: float, factors: Array | None, like: Array) -> Array:
    """The weight for `extended_input`, or for a shard of the vocabulary its rows, in the dtype of `like`."""
    if factors is None:
        return _side_by_side([weight, scale * b], like)
    factors = factors[:, None]
    return _side_by_side([weight, (factors - 1) * widen(weight), factors * scale * widen(b)], like)


def extended_rows(rows: Array, a: Array, b: Array, scale: float, magnitudes: Array | None, like: Array) -> Array:
    """`extended_weight` for the trained rows of a tied head. `b` and `magnitudes` are those of their tokens."""
    factors = None if magnitudes is None else dora.row_factors(magnitudes, dora.squared_norms(rows, a, b, scale))
    return extended_weight(rows, b, scale, factors, like)


def _side_by_side(arrays: list[Array], like: Array) -> Array:
    xp = namespace(like)
    arrays = [xp.astype(array, like.dtype, copy=False) for array in arrays]
    if padding := -sum(array.shape[-1] for array in arrays) % _WIDTH_MULTIPLE:
        arrays.append(xp.zeros((*arrays[0].shape[:-1], padding), dtype=like.dtype, device=xp.device_of(like)))
    return xp.concat(arrays, axis=-1)
