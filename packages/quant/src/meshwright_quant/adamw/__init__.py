"""8-bit AdamW, with a byte for each moment.

Each weight's two bytes stand alone, with no block and no scale. So the state is sharded, transposed and saved like
its parameter, and its values do not depend on the mesh.

| Byte | Holds | As |
|---|---|---|
| second | v̂, the corrected second moment | a float with 2 bits of mantissa, from 2^-56 to 2^8 |
| first | m̂ / sqrt(v̂), which lies within about ±7 | a sign, and 4 bits of mantissa of the magnitude plus 2^-5 |

A step moves v̂ by far less than lies between two such numbers, so rounding to the nearest would freeze it.
Both are rounded stochastically, by a threshold that follows from the step's number and the former bytes.
"""

import math
from typing import Any, Literal

from pydantic import Field

from meshwright.adam import AdamOptions
from meshwright.arrays import Array, namespace

# A byte is an f32's bits, shifted right to drop the rest of the mantissa, less the offset of the smallest value.
_V_SHIFT = 21
_V_OFFSET = (127 - 56) << 2
_M_SHIFT = 19
_M_OFFSET = (127 - 5) << 4
_M_BIAS = 2.0**-5
# The root of the largest v̂. Beyond it m̂ would go on growing alone, and the steps with it.
_LARGEST_GRADIENT = 14.0
# Fractions of 2^21 whose multiples spread evenly: the golden ratio's, and those of the roots of 2 and 3.
_BY_STEP = 1296111
_BY_FIRST = 868669
_BY_SECOND = 1535221


class AdamW8bit(AdamOptions):
    """8-bit AdamW, which keeps each of a weight's two moments in a byte."""

    name: Literal["adamw-8bit"] = "adamw-8bit"
    """Selects this optimizer."""
    eps: float = Field(1e-8, ge=1e-8)
    """Added to the root of the second moment. That is never kept below 4e-9, so a smaller one would have no effect."""

    def state_bytes(self, shape: tuple[int, ...], itemsize: int) -> int:
        return 2 * math.prod(shape)

    def for_torch(self, groups: list[dict[str, Any]]) -> Any:
        from . import torch

        return torch.AdamW8bit(groups, lr=self.lr, betas=self.betas, eps=self.eps)

    def for_jax(self, lr: Array, decays: Any) -> Any:
        from . import jax

        return jax.adamw(self, lr, decays)


def decode(first: Array, second: Array) -> tuple[Array, Array]:
    """m̂ and v̂ in f32, from an int8 and a uint8 array."""
    xp = namespace(first)
    first = xp.astype(first, xp.int32)
    v = _decode_second(xp.astype(second, xp.int32))
    ratio = xp.bitcast((xp.abs(first) + _M_OFFSET) << _M_SHIFT, xp.float32) - _M_BIAS
    return xp.where(first < 0, -ratio, ratio) * xp.sqrt(v), v


def encode(m: Array, v: Array, previous: tuple[Array, Array], step: Array | int) -> tuple[Array, Array]:
    """The bytes of m̂ and v̂. The previous bytes and the step's number decide which way each is rounded."""
    xp = namespace(m)
    first, second = (xp.astype(codes, xp.int32) for codes in previous)
    # Every term stays below 2^30.
    phase = (step % 512 * _BY_STEP + step // 512 % 512 * _BY_FIRST) % 2**21
    threshold = (phase + first * _BY_FIRST + second * _BY_SECOND) & (2**21 - 1)

    second = xp.bitcast(xp.clip(v, 0.0, 2.0**9), xp.int32) + threshold
    second = (second >> _V_SHIFT) - _V_OFFSET
    second = xp.clip(second, 0, 255)

    rounded_v = _decode_second(second)
    magnitude = xp.clip(xp.divide(xp.abs(m), xp.sqrt(rounded_v)), 0.0, 8.0) + _M_BIAS
    first = xp.bitcast(magnitude, xp.int32) + (threshold & (2**19 - 1))
    first = (first >> _M_SHIFT) - _M_OFFSET
    first = xp.clip(first, 0, 127)
    return xp.astype(xp.where(m < 0, -first, first), xp.int8), xp.astype(second, xp.uint8)


def advance(
    codes: tuple[Array, Array], gradient: Array, step: Any, rates: tuple[Any, Any], eps: float
) -> tuple[Array, tuple[Array, Array]]:
    """The update's direction, and the moments' next bytes. `rates` are the gradient's weights in m̂ and in v̂."""
    xp = namespace(gradient)
    m_rate, v_rate = rates
    m, v = decode(*codes)
    gradient = xp.clip(gradient, -_LARGEST_GRADIENT, _LARGEST_GRADIENT)
    m = m + m_rate * (gradient - m)
    v = (1 - v_rate) * v + v_rate * gradient * gradient
    return m / (xp.sqrt(v) + eps), encode(m, v, codes, step)


def _decode_second(codes: Array) -> Array:
    """v̂, from its bytes as int32."""
    xp = namespace(codes)
    codes = codes + _V_OFFSET
    return xp.bitcast(codes << _V_SHIFT, xp.float32)
