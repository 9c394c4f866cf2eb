"""The backward pass of low-rank adapters. Each `grad_output` is read once, for both matmuls that need it."""

from collections.abc import Sequence

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.adapters import backward_through_a, iter_adapters
from meshwright_kernels_gpu.kernels.grids import ceil_div
from meshwright_kernels_gpu.kernels.primitives import Value, dot, load_rows, padded, wide
from meshwright_kernels_gpu.launching import Output, chip_of, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned

_SUM_BLOCK = 256


def adapter_gradients(
    low: Array, x: Array, dx: Array | None, *layers: Array, scales: Sequence[float], for_input: bool = True
) -> tuple[Array, ...]:
    """`layers` has each adapter's `grad_output`, A and B in turn, and `low` has x @ A.T of them all side by side."""
    xp = namespace(low)
    low, x, *detached = map(xp.stop_gradient, (low, x, *layers))
    gradients = [_up_projection_backward(*adapter) for adapter in iter_adapters(low, detached, scales)]
    d_lows, d_ups = zip(*gradients, strict=True)
    downs = detached[1::3]
    return backward_through_a(d_lows, d_ups, x, dx, downs, for_input=for_input)


def _up_projection_backward(grad_output: Array, b: Array, low: Array, scale: float) -> list[Array]:
    """The gradients of one adapter's `low` and `b`, where its output is `scale * low @ b.T`."""
    tokens, out_features = grad_output.shape
    rank = int(b.shape[1])

    def run(tile: Tile, grad_output: Array, b: Array, low: Array) -> list[Array]:
        # A program has a band of columns and a span of tokens. There are enough spans to give each processor two.
        bands = ceil_div(out_features, tile.columns)
        steps = ceil_div(tokens, tile.rows)
        target_spans = max(1, 2 * chip_of(grad_output).processors // bands)
        steps_per_span = max(1, ceil_div(steps, target_spans))
        spans = ceil_div(steps, steps_per_span)
        strided_grad = strided(grad_output)
        strided_low = strided(low)
        partial_sums = launch(
            adapter_parts,
            [strided_grad, b, strided_low],
            [Output((bands, tokens, rank), "float32"), Output((spans, out_features, rank), "float32")],
            (bands, spans),
            strides=(strided_grad.strides[0], strided_low.strides[0]),
            tokens=tokens,
            span=steps_per_span * tile.rows,
            OUT=int(out_features),
            RANK=rank,
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            **tile.options,
        )
        return launch(
            adapter_sums,
            partial_sums,
            [Output((tokens, rank), low.dtype), Output(b.shape, b.dtype)],
            (ceil_div(tokens * rank, _SUM_BLOCK) + ceil_div(out_features * rank, _SUM_BLOCK),),
            counts=(bands, spans),
            sizes=(tokens * rank, out_features * rank),
            scale=float(scale),
            BLOCK=_SUM_BLOCK,
        )

    return list(run_tuned("adapter_gradients", "all", None, run, grad_output, b, low))


@triton.jit
def adapter_parts(
    grad_output: Value, b: Value, low: Value,
    d_lows: Value, d_ups: Value,
    strides: Value, tokens: Value, span: Value,
    OUT: tl.constexpr, RANK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Partial sums: of `grad_output @ b` over a band of columns, and of `grad_output.T @ low` over a span of tokens."""
    band = tl.program_id(0)
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    ranks = tl.arange(0, padded(RANK))[None, :]
    b_tile = load_rows(b, RANK, first_column, OUT, COLUMNS, RANK, True).to(low.dtype.element_ty)
    d_b = tl.zeros((COLUMNS, padded(RANK)), tl.float32)
    start = tl.program_id(1) * span
    for first in range(start, tl.minimum(start + span, tokens), ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        grad_pointers = grad_output + wide(rows) * strides[0] + columns[None, :]
        grad_tile = tl.load(grad_pointers, (rows < tokens) & (columns[None, :] < OUT), 0.0)
        grad_tile = grad_tile.to(b_tile.dtype)
        d_b = dot(tl.trans(grad_tile), load_rows(low, strides[1], first, tokens, ROWS, RANK, True), d_b)
        d_low = dot(grad_tile, b_tile, None)
        tl.store(d_lows + (wide(band) * tokens + rows) * RANK + ranks, d_low, (rows < tokens) & (ranks < RANK))
    d_b_pointers = d_ups + (wide(tl.program_id(1)) * OUT + columns[:, None]) * RANK + ranks
    tl.store(d_b_pointers, d_b, (columns[:, None] < OUT) & (ranks < RANK))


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
    """Add up both kinds of partial sums, in a fixed order."""
    low_programs = tl.cdiv(sizes[0], BLOCK)
    if tl.program_id(0) < low_programs:
        _add_up(d_lows, d_low, counts[0], sizes[0], tl.program_id(0), scale, BLOCK)
    else:
        _add_up(d_ups, d_b, counts[1], sizes[1], tl.program_id(0) - low_programs, scale, BLOCK)


@triton.jit
def _add_up(
    partial_sums: Value, result: Value, count: Value, size: Value, block: Value, scale: Value, BLOCK: tl.constexpr
) -> None:
    offsets = block * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((16, BLOCK), tl.float32)
    for first in range(0, count, 16):
        parts = first + tl.arange(0, 16)[:, None]
        totals += tl.load(
            partial_sums + wide(parts) * size + offsets[None, :], (parts < count) & (offsets[None, :] < size), 0.0
        )
    tl.store(result + offsets, tl.sum(totals, 0) * scale, offsets < size)
