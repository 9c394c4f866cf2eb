"""The FP8 recipes (Micikevicius et al., 2022, arXiv:2209.05433; Rouhani et al., 2023, arXiv:2310.10537).

With M the format's largest value, q = cast(clip(x * scale, -M, M)).
"""

from dataclasses import dataclass
from typing import Any

from meshwright.arrays import Array, namespace
from meshwright_quant.fake_quant import MX_BLOCK, Rounded, Saved, Scheme, Site, amax_of
from meshwright_quant.formats.arithmetic import SMALLEST_NORMAL, in_blocks, keep_bits

E4M3 = "float8_e4m3fn"
E5M2 = "float8_e5m2"
_LARGEST = {E4M3: 448.0, E5M2: 57344.0}


@dataclass(frozen=True)
class Recipe(Scheme):
    """Inputs and weights are E4M3, and gradients of the dtype `gradients`."""

    gradients: str = E4M3
    power_of_two: bool = False
    emulate: bool = False

    def scale_for(self, amax: Array, largest: Array | float) -> Array:
        xp = namespace(amax)
        scale = xp.divide(xp.ones_like(amax) * largest, xp.where(amax < SMALLEST_NORMAL, largest, amax))
        scale = xp.clip(scale, 2.0**-60, 2.0**60)  # The product of two stays an f32.
        return keep_bits(scale, 1) if self.power_of_two else scale

    def by_own_amax(self, x: Array, dtype: str, *, rows: bool = False, is_cut: bool = False) -> Rounded:
        amax = amax_of(x, rows=rows, is_cut=is_cut)
        return _scaled(x, self.scale_for(amax, _LARGEST[dtype]), amax, dtype)


@dataclass(frozen=True)
class PerTensor(Recipe):
    """Each tensor is rounded once, and the backward pass keeps only bytes."""

    def forward(self, site: Site, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, Array | None]:
        a = self.by_own_amax(x, E4M3)
        b = self.by_own_amax(weight, E4M3)
        return site.multiply(a, b, self.emulate), (a.codes, a.scales, b.codes, b.scales), None

    def backward(self, site: Site, saved: Any, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, Any]:
        return (*self.gradients_of(site, saved, self.by_own_amax(dy, self.gradients), wanted), None)

    def gradients_of(self, site: Site, saved: Any, dy: Rounded, wanted: tuple[bool, bool]) -> tuple[Any, Any]:
        x = Rounded(saved[0].T, saved[1])
        weight = Rounded(saved[2].T, saved[3])
        dx = site.multiply(dy, weight, self.emulate) if wanted[0] else None
        return dx, site.multiply(Rounded(dy.codes.T, dy.scales), x, self.emulate) if wanted[1] else None


@dataclass(frozen=True)
class DelayedScaling(PerTensor):
    """The scales come from the steps before."""

    margin: int = 0
    history: int = 1024
    most_recent: bool = False

    def forward(self, site: Site, x: Array, weight: Array, scale: Array) -> tuple[Array, Saved, Array]:
        xp = namespace(x)
        amax = xp.stack([amax_of(x), amax_of(weight)])
        scale = xp.astype(scale, xp.float32)
        a = _scaled(x, scale[0], amax[0], E4M3)
        b = _scaled(weight, scale[1], amax[1], E4M3)
        saved = a.codes, a.scales, b.codes, b.scales, scale[2] / site.inflation
        return site.multiply(a, b, self.emulate), saved, amax

    def backward(self, site: Site, saved: Any, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, Any]:
        amax = amax_of(dy)
        rounded = _scaled(dy, saved[4], amax, self.gradients)
        return (*self.gradients_of(site, saved, rounded, wanted), amax / site.inflation)

    def updated(self, scale: Array, history: Array, amax: Array) -> tuple[Array, Array]:
        """The next scales, (..., 3), and history, (..., 3, length), newest first.

        A zero or non-finite amax keeps the scale. A layer that has seen nothing keeps its history too.
        """
        xp = namespace(scale)
        finite = xp.isfinite(amax)
        ran = xp.any(amax != 0, axis=-1, keepdims=True)
        pushed = xp.concat([xp.where(finite, amax, 0.0)[..., None], history[..., :-1]], axis=-1)
        chosen = pushed[..., 0] if self.most_recent else xp.max(pushed, axis=-1)
        largest = [_LARGEST[dtype] * 2.0**-self.margin for dtype in (E4M3, E4M3, self.gradients)]
        fresh = self.scale_for(chosen, xp.asarray(largest, dtype=scale.dtype, device=xp.device_of(scale)))
        return xp.where(ran & finite & (chosen > 0), fresh, scale), xp.where(ran[..., None], pushed, history)


@dataclass(frozen=True)
class PerRow(Recipe):
    """Each product scales its operands along what it sums over.

    For the weight's gradient that would be the tokens, and the result would depend on the micro-batch. So
    that one product is not rounded.
    """

    def forward(self, site: Site, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, None]:
        a, b = (self.by_own_amax(each, E4M3, rows=True, is_cut=site.cut_in) for each in (x, weight))
        return site.multiply(a, b, self.emulate), (x, weight), None

    def backward(self, site: Site, saved: Any, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, None]:
        x, weight = saved
        dx = None
        if wanted[0]:
            a = self.by_own_amax(dy, self.gradients, rows=True, is_cut=site.cut_out)
            dx = site.multiply(a, self.by_own_amax(weight.T, E4M3, rows=True, is_cut=site.cut_out), self.emulate)
        return dx, site.dense(dy.T, x.T) if wanted[1] else None, None


@dataclass(frozen=True)
class Microscaling(Recipe):
    """MXFP8: each product cuts its operands into blocks of 32 along what it sums over."""

    def forward(self, site: Site, x: Array, weight: Array, scale: Any) -> tuple[Array, Saved, None]:
        return self._product(site, x, weight), (x, weight), None

    def backward(self, site: Site, saved: Any, dy: Array, wanted: tuple[bool, bool]) -> tuple[Any, Any, None]:
        x, weight = saved
        dx = self._product(site, dy, weight.T) if wanted[0] else None
        return dx, self._product(site, dy.T, x.T) if wanted[1] else None, None

    def _product(self, site: Site, a: Array, b: Array) -> Array:
        return site.multiply(microscaled(a), microscaled(b), self.emulate)


def microscaled(x: Array) -> Rounded:
    """E4M3 rows, padded to whole blocks. A block's divisor is 2^ceil(log2(amax / 448)), found from amax's bits."""
    xp = namespace(x)
    blocks = in_blocks(xp.astype(x, xp.float32), MX_BLOCK)
    amax = amax_of(blocks, rows=True)
    # 448 is 1.75 * 2^8, so any mantissa above 0.75 must carry into the exponent.
    biased = xp.clip(((xp.bitcast(amax, xp.int32) + (2**21 - 1)) >> 23) - 8, 1, 253)
    codes = _cast(blocks * xp.bitcast((254 - biased) << 23, xp.float32), E4M3)
    scales = xp.where(xp.isfinite(amax), xp.bitcast(biased << 23, xp.float32), float("nan"))
    return Rounded(xp.reshape(codes, (x.shape[0], blocks.shape[1] * MX_BLOCK)), scales[..., 0], blocks=True)


def _scaled(x: Array, scale: Array, amax: Array, dtype: str) -> Rounded:
    """Clipping would hide an overflow from the loss scale, so one makes the results NaN."""
    xp = namespace(x)
    inverse = xp.where(xp.isfinite(amax), 1 / scale, float("nan"))
    return Rounded(_cast(xp.astype(x, xp.float32) * scale, dtype), inverse)


def _cast(x: Array, dtype: str) -> Array:
    xp = namespace(x)
    return xp.astype(xp.clip(x, -_LARGEST[dtype], _LARGEST[dtype]), getattr(xp, dtype))
