"""The backward pass of low-rank adapters. An output's gradient is read once, for both products that need it."""

from collections.abc import Sequence

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.adapters import backward_through_a, iter_adapters
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.primitives import Value, dot, load_rows, padded, wide
from meshwright_kernels_gpu.launching import Output, chip_of, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled

_SUMMED_AT_ONCE = 256


def adapter_gradients(
    low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float], for_input: bool = True
) -> tuple[Array, ...]:
    xp = namespace(low)
    low, x, *given = map(xp.stop_gradient, (low, x, *layers))
    pairs = [_through_up(*adapter) for adapter in iter_adapters(low, given, scales)]
    d_lows, d_ups = zip(*pairs, strict=True)
    return backward_through_a(d_lows, d_ups, x, dx, given[1::3], for_input=for_input)


def _through_up(dy: Array, b: Array, own_low: Array, scale: float) -> list[Array]:
    """The gradients of `own_low` and of `b`."""
    tokens, out = dy.shape
    rank = int(b.shape[1])

    def run(tile: Tile, dy: Array, b: Array, own_low: Array) -> list[Array]:
        # A program has a band of columns and a span of tokens. There are enough spans to give each processor two.
        bands = ceil_div(out, tile.columns)
        steps = ceil_div(tokens, tile.rows)
        steps_in_a_span = max(1, ceil_div(steps, max(1, 2 * chip_of(dy).processors // bands)))
        spans = ceil_div(steps, steps_in_a_span)
        slopes = strided(dy)
        lows = strided(own_low)
        parts = launch(
            adapter_parts,
            [slopes, b, lows],
            [Output((bands, tokens, rank), "float32"), Output((spans, out, rank), "float32")],
            (bands, spans),
            strides=(slopes.strides[0], lows.strides[0]),
            tokens=tokens,
            span=steps_in_a_span * tile.rows,
            OUT=int(out),
            RANK=rank,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **tile.options,
        )
        return launch(
            adapter_sums,
            parts,
            [Output((tokens, rank), own_low.dtype), Output(b.shape, b.dtype)],
            (ceil_div(tokens * rank, _SUMMED_AT_ONCE) + ceil_div(out * rank, _SUMMED_AT_ONCE),),
            counts=(bands, spans),
            sizes=(tokens * rank, out * rank),
            scale=float(scale),
            BLOCK=_SUMMED_AT_ONCE,
        )

    return list(tiled("adapter_gradients", "all", None, run, dy, b, own_low))


@triton.jit
def adapter_parts(
    dy: Value, b: Value, low: Value,
    d_lows: Value, d_ups: Value,
    strides: Value, tokens: Value, span: Value,
    OUT: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Its band's share of dy @ b for its tokens, and its tokens' share of dy.T @ low for its band."""
    band = tl.program_id(0)
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, padded(RANK))[None, :]
    ups = load_rows(b, RANK, first_column, OUT, COLUMNS, RANK, True).to(low.dtype.element_ty)
    total = tl.zeros((COLUMNS, padded(RANK)), tl.float32)
    start = tl.program_id(1) * span
    for first in range(start, tl.minimum(start + span, tokens), ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        slopes = tl.load(
            dy + wide(rows) * strides[0] + columns[None, :], (rows < tokens) & (columns[None, :] < OUT), 0.0
        )
        slopes = slopes.to(ups.dtype)
        total = dot(tl.trans(slopes), load_rows(low, strides[1], first, tokens, ROWS, RANK, True), total)
        share = dot(slopes, ups, None)
        tl.store(d_lows + (wide(band) * tokens + rows) * RANK + ranks, share, (rows < tokens) & (ranks < RANK))
    places = d_ups + (wide(tl.program_id(1)) * OUT + columns[:, None]) * RANK + ranks
    tl.store(places, total, (columns[:, None] < OUT) & (ranks < RANK))


@triton.jit
def adapter_sums(
    d_lows: Value,
    d_ups: Value,
    d_low: Value,
    d_b: Value,
    counts: Value,
    sizes: Value,
    scale: Value,
    BLOCK: tl.constexpr,
) -> None:
    """Adds up both kinds of shares, in a fixed order."""
    for_low = tl.cdiv(sizes[0], BLOCK)
    if tl.program_id(0) < for_low:
        _add_up(d_lows, d_low, counts[0], sizes[0], tl.program_id(0), scale, BLOCK)
    else:
        _add_up(d_ups, d_b, counts[1], sizes[1], tl.program_id(0) - for_low, scale, BLOCK)


@triton.jit
def _add_up(
    shares: Value, result: Value, count: Value, size: Value, block: Value, scale: Value, BLOCK: tl.constexpr
) -> None:
    at = block * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((16, BLOCK), tl.float32)
    for first in range(0, count, 16):
        which = first + tl.arange(0, 16)[:, None]
        totals += tl.load(shares + wide(which) * size + at[None, :], (which < count) & (at[None, :] < size), 0.0)
    tl.store(result + at, tl.sum(totals, 0) * scale, at < size)
