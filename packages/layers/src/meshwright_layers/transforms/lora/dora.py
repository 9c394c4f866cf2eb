"""DoRA (Liu et al., 2024, arXiv:2402.09353): the weight is m * V / |V| row by row, where V = W + scale * B A.

As in the paper's section 4.3 and in PEFT, the norms are constants in the backward pass.
"""

from meshwright import namespace
from meshwright.arrays import Array, framework_of, widen

# PyTorch holds V for so many weights at a time. XLA never writes it out.
_WEIGHTS_AT_ONCE = 2**24


def squared_norms(weight: Array, a: Array, b: Array, scale: float) -> Array:
    """|V|² of each row, in f32 or wider and with no gradient. Shards of the input features add up."""
    xp = namespace(b)
    weight, a, b = map(xp.stop_gradient, (weight, a, b))
    rows, columns = weight.shape[-2:]
    step = max(1, rows if framework_of(b) == "jax" else _WEIGHTS_AT_ONCE // columns)
    sums = []
    with xp.exact(b):
        for start in range(0, rows, step):
            update = (scale * widen(b[..., start : start + step, :])) @ widen(a)
            direction = widen(weight[..., start : start + step, :]) + update
            sums.append(xp.sum(direction * direction, axis=-1))
    return xp.concat(sums, axis=-1)


def row_factors(magnitude: Array, squares: Array) -> Array:
    """m / |V|. It is 1 for a row of zeros, which has no direction."""
    xp = namespace(magnitude)
    has_direction = squares > 0
    return xp.where(has_direction, widen(magnitude) / xp.sqrt(xp.where(has_direction, squares, 1.0)), 1.0)


def merged_weight(weight: Array, a: Array, b: Array, scale: float, magnitude: Array | None) -> Array:
    """The (..., out, in) weight that a layer with LoRA, or with a magnitude DoRA, computes with. It is f32 or wider."""
    merged = widen(weight) + scale * (widen(b) @ widen(a))
    if magnitude is None:
        return merged
    return row_factors(magnitude, squared_norms(weight, a, b, scale))[..., None] * merged
