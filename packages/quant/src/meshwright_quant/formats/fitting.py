"""Fits each block's scale by least squares, at no cost in size."""

from collections.abc import Callable

from meshwright.arrays import Array, namespace
from meshwright_quant.formats.arithmetic import flush, keep_bits, pairwise_sum

_Map = Callable[[Array], Array]
# Products of larger numbers than this are not subnormal.
_NEGLIGIBLE = 2.0**-40


def fit_blocks(blocks: Array, stretches: tuple[float, ...], nearest: _Map, levels: _Map) -> tuple[Array, Array]:
    """The codes of scaled blocks, and what to multiply their scales by.

    Each stretch gives other codes. For their levels l and residuals r, the best factor is
    1 + Σrl / Σl², and it leaves the error Σr² - (Σrl)² / Σl².
    """
    xp = namespace(blocks)
    best = None
    for stretch in stretches:
        stretched = keep_bits(blocks * stretch, 23)
        codes = nearest(stretched)
        level = levels(codes)
        residual = keep_bits(flush(stretched - level, _NEGLIGIBLE), 12)
        level = keep_bits(level, 12)
        cross = flush(pairwise_sum(residual * level), _NEGLIGIBLE)
        norm = pairwise_sum(level * level)
        correction = xp.divide(cross, xp.where(norm > 0, norm, 1.0))
        error = (pairwise_sum(residual * residual) - keep_bits(cross, 12) * keep_bits(correction, 12)) * stretch**-2
        found = error, codes, keep_bits(1 + correction, 23) * (1 / stretch)
        best = (
            found if best is None else tuple(xp.where(error < best[0], *two) for two in zip(found, best, strict=True))
        )
    assert best is not None
    return best[1], best[2]
