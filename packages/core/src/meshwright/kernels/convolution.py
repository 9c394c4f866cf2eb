"""The short convolution's arithmetic, for its reference and for kernels that leave it to a compiler."""

from meshwright.arrays import Array, namespace, widen
from meshwright.kernels.activations import activate
from meshwright.kernels.segments import delayed, reaches_back

__all__ = ["convolve"]


def convolve(
    x: Array, weight: Array, bias: Array | None, segment_ids: Array | None, *, activation: str | None
) -> Array:
    """Compute `ops.short_convolution` as a sum of shifted arrays, in f32 or wider.

    Args:
        x: (batch, length, channels).
        weight: (channels, size).
        bias: (channels,), or None.
        segment_ids: (batch, length), or None.
        activation: "silu", or None.
    """
    xp = namespace(x)
    wide = widen(x)
    taps = widen(weight)
    y = wide * taps[:, -1]
    for steps in range(1, weight.shape[1]):
        earlier = delayed(wide, steps)
        if segment_ids is not None:
            earlier = xp.where(reaches_back(segment_ids, steps)[..., None], earlier, 0.0)
        y = y + earlier * taps[:, -1 - steps]
    if bias is not None:
        y = y + widen(bias)
    return xp.astype(y if activation is None else activate(y, activation), x.dtype)
