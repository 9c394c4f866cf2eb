"""A matmul that dequantizes a few rows of the weight at a time, so that inference never holds all of it dense."""

from meshwright import QuantizedArray, namespace
from meshwright.arrays import Array

ROWS = 64


def quantized_matmul(x: Array, weight: QuantizedArray) -> Array:
    """x @ weight.T. The op has checked the arguments, and the framework finds the gradient."""
    xp = namespace(x)
    parts = []
    for start in range(0, weight.shape[0], ROWS):
        codes = weight.codes[start : start + ROWS]
        scales = xp.stop_gradient(weight.scales[start : start + ROWS])
        tile = weight.quantizer.dequantize(codes, scales, weight.in_features)
        parts.append(xp.astype(x @ xp.astype(tile, x.dtype).T, x.dtype))
    return xp.concat(parts, axis=-1)
