"""Fits each block's scale by least squares, at no cost in size."""

from collections.abc import Callable

from meshwright.arrays import Array, namespace
from meshwright_quant.formats.arithmetic import flush_to_zero, keep_bits, pairwise_sum

_Map = Callable[[Array], Array]
# Products of larger numbers than this are not subnormal.
_NEGLIGIBLE = 2.0**-40


def fit_blocks(blocks: Array, stretches: tuple[float, ...], nearest: _Map, levels: _Map) -> tuple[Array, Array]:
    """The codes of scaled blocks, and what to multiply their scales by.

    Each stretch gives other codes. For their levels l and residuals r, the best factor is
    1 + Σrl / Σl², and it leaves the error Σr² - (Σrl)² / Σl².
    """
    xp = namespace(blocks)
    first, *others = stretches
    best_error, best_codes, best_factor = _try_stretch(blocks, first, nearest, levels)
    for stretch in others:
        error, codes, factor = _try_stretch(blocks, stretch, nearest, levels)
        is_better = error < best_error
        best_error = xp.where(is_better, error, best_error)
        best_codes = xp.where(is_better, codes, best_codes)
        best_factor = xp.where(is_better, factor, best_factor)
    return best_codes, best_factor


def _try_stretch(blocks: Array, stretch: float, nearest: _Map, levels: _Map) -> tuple[Array, Array, Array]:
    """Each block's squared error, its codes, and the factor for its scale."""
    xp = namespace(blocks)
    stretched = keep_bits(blocks * stretch, 23)
    codes = nearest(stretched)
    level = levels(codes)
    residual = keep_bits(flush_to_zero(stretched - level, _NEGLIGIBLE), 12)
    level = keep_bits(level, 12)
    cross = flush_to_zero(pairwise_sum(residual * level), _NEGLIGIBLE)
    norm = pairwise_sum(level * level)
    correction = xp.divide(cross, xp.where(norm > 0, norm, 1.0))
    error = (pairwise_sum(residual * residual) - keep_bits(cross, 12) * keep_bits(correction, 12)) * stretch**-2
    return error, codes, keep_bits(1 + correction, 23) * (1 / stretch)
