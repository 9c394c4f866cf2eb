"""Fused linear cross-entropy. The matmuls are the framework's, and a kernel takes each chunk of logits in place.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward pass sums those
rows, so the logits are computed once. A head that trains needs them again, and keeps those of the first tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, tanh, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned

#: The most logits that exist at a time.
CHUNK_LOGITS = 2**27
#: The most logits that a head which trains saves for its backward pass.
MAX_SAVED_LOGITS = 2**31


class _Options(NamedTuple):
    """If gradients are wanted, either the head `trains`, or it is frozen and the forward pass `sums_rows`."""

    scale: float
    softcap: float
    sums_rows: bool = False
    trains: bool = False


@dataclass(frozen=True)
class _Form:
    vocab: int
    bias: bool
    softcap: bool


def linear_cross_entropy(
    x: Array, weight: Array, targets: Array, *, bias: Array | None, scale: float, softcap: float | None
) -> tuple[Array, Array]:
    weight = namespace(x).astype(weight, x.dtype, copy=False)
    results = _LOSS(_Options(float(scale), float(softcap or 0)), x, weight, bias, targets)
    return results[0], results[1]


def _for_gradients(options: _Options, wanted: tuple[bool, ...]) -> _Options:
    trains = wanted[1] or wanted[2]
    return _Options(options.scale, options.softcap, sums_rows=not trains, trains=trains)


def _forward(options: _Options, x: Array, weight: Array, bias: Array, targets: Array) -> list[Array]:
    """The target's logit and the log-sum-exp, and then what the backward pass needs."""
    xp = namespace(x)
    tokens = x.shape[0]
    vocab = weight.shape[0]
    saved_tokens = min(tokens, MAX_SAVED_LOGITS // vocab) if options.trains else 0
    chunks = max(1, ceil_div((tokens - saved_tokens) * vocab, CHUNK_LOGITS))
    chunk_tokens = max(1, ceil_div(tokens - saved_tokens, chunks))
    saved_logits = [_raw_logits(x[:saved_tokens], weight)] if saved_tokens else []

    def forward_chunk(raw_logits: Array, rows: slice) -> list[Array]:
        target_logit, lse, factors, terms = _launch_forward(options, raw_logits, bias, targets[rows])
        if options.sums_rows:
            return [target_logit, lse, factors, xp.gemm_as(xp.float32, terms, weight)]
        return [target_logit, lse]

    chunk_results = [forward_chunk(raw_logits, slice(saved_tokens)) for raw_logits in saved_logits]
    for start in range(saved_tokens, max(1, tokens), chunk_tokens):
        rows = slice(start, start + chunk_tokens)
        chunk_results.append(forward_chunk(_raw_logits(x[rows], weight), rows))
    results = [_concat(list(parts)) for parts in zip(*chunk_results, strict=True)]
    return [*results, *saved_logits]


def _raw_logits(x: Array, weight: Array) -> Array:
    """The logits before the bias, the scale and the soft cap."""
    xp = namespace(x)
    return xp.astype(xp.gemm(x, weight, "nt"), x.dtype, copy=False)


def _launch_forward(options: _Options, raw_logits: Array, bias: Array, targets: Array) -> list[Array]:
    tokens, vocab = raw_logits.shape
    form = _Form(int(vocab), bias is not None, options.softcap > 0)
    per_token = Output((tokens,), "float32")
    outputs: list[Output | None] = [per_token, per_token, None, None]
    reused = {}
    if options.sums_rows:
        outputs[2:] = Output((tokens, 3), "float32"), Output(raw_logits.shape, raw_logits.dtype)
        reused = {3: 0}  # The terms overwrite the logits.

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        columns = min(tile.columns, next_power_of_two(vocab))
        constants = {"factors": options[:2], "F": form, "COLUMNS": columns, "TERMS": options.sums_rows}
        return launch(loss_forward, inputs, outputs, (tokens,), reused, **constants, **tile.options)

    return list(run_tuned("linear_cross_entropy", "all", form, run, raw_logits, bias, targets))


def _backward(
    options: _Options, wanted: tuple[bool, ...], d_target_logit: Array, d_lse: Array, *saved: Array
) -> list[Array]:
    lse, *intermediates, x, weight, bias, targets = saved
    if options.sums_rows:
        factors, other_rows = intermediates
        tokens, width = other_rows.shape
        inputs = [other_rows, factors, weight, targets, d_target_logit, d_lse]
        outputs = [Output((tokens, width), weight.dtype)]
        return launch(loss_mix, inputs, outputs, (tokens, ceil_div(width, 1024)), WIDTH=int(width), COLUMNS=1024)
    xp = namespace(lse)
    saved_logits = intermediates[0] if intermediates else None
    saved_tokens = 0 if saved_logits is None else saved_logits.shape[0]
    chunk_vocab = _backward_chunk_size(x, weight, saved_tokens, trains_weight=wanted[1])
    dx = None
    d_weights = []
    d_biases = []
    for start in range(0, weight.shape[0], chunk_vocab):
        ids = slice(start, start + chunk_vocab)
        raw_logits = [] if saved_logits is None else [saved_logits[:, ids]]
        if saved_tokens < x.shape[0] or not raw_logits:
            raw_logits.append(_raw_logits(x[saved_tokens:], weight[ids]))
        biases = None if bias is None else bias[ids]
        d_logits = _launch_backward(options, _concat(raw_logits), biases, targets - start, lse, d_target_logit, d_lse)
        if wanted[0]:
            chunk_dx = xp.gemm_as(xp.float32, d_logits, weight[ids])
            dx = chunk_dx if dx is None else dx + chunk_dx
        if wanted[1]:
            d_weights.append(xp.gemm_as(weight.dtype, d_logits, x, "tn"))
        if wanted[2]:
            d_biases.append(xp.astype(xp.sum(d_logits, axis=0, dtype=xp.float32), bias.dtype))
    return [None if dx is None else xp.astype(dx, x.dtype, copy=False), _concat(d_weights), _concat(d_biases)]


def _backward_chunk_size(x: Array, weight: Array, saved_tokens: int, *, trains_weight: bool) -> int:
    """How much of the vocabulary the backward pass takes at a time, in multiples of 256.

    Each chunk adds to the whole of dx, so they are fewer where their memory is little beside that of the saved logits,
    or beside the copy in which the chunks of the head's gradient would be concatenated.
    """
    tokens = max(1, x.shape[0])
    vocab, width = weight.shape
    chunk_logits = max(CHUNK_LOGITS, saved_tokens * vocab // 4)
    if trains_weight and x.shape[0] <= width:
        chunk_logits = tokens * vocab
    return ceil_div(ceil_div(chunk_logits, tokens), 256) * 256


def _launch_backward(options: _Options, raw_logits: Array, bias: Array, *per_token: Array) -> Array:
    """The gradient of the raw logits."""
    tokens, vocab = raw_logits.shape
    form = _Form(int(vocab), bias is not None, options.softcap > 0)

    def run(tile: Tile, raw_logits: Array, *other_inputs: Array) -> list[Array]:
        strided_logits = strided(raw_logits)
        columns = min(tile.columns, next_power_of_two(vocab))
        grid = tokens, ceil_div(vocab, columns)
        constants = {"stride": strided_logits.strides[0], "factors": options[:2], "F": form, "COLUMNS": columns}
        outputs = [Output(raw_logits.shape, raw_logits.dtype)]
        return launch(loss_backward, [strided_logits, *other_inputs], outputs, grid, **constants, **tile.options)

    return run_tuned("linear_cross_entropy", "all", form, run, raw_logits, bias, *per_token)[0]


def _concat(chunks: list[Array]) -> Array | None:
    """A single chunk is not copied, and with none the result is None."""
    if not chunks:
        return None
    return namespace(chunks[0]).concat(chunks) if len(chunks) > 1 else chunks[0]


def _save_for_backward(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only a head that trains needs the input."""
    x, *head_and_targets = arrays
    return (*results[1:], x if wanted[1] or wanted[2] else None, *head_and_targets)


_LOSS = CustomVJP(
    "linear_cross_entropy", _Options, _forward, _backward, _save_for_backward, _for_gradients, num_outputs=2
)


@triton.jit
def _logits(raw_logits: Value, bias: Value, ids: Value, factors: Value, F: tl.constexpr) -> Value:
    """A token's logits at these ids, and their derivatives by the raw logits. Beyond the vocabulary they are -inf."""
    inside = ids < F.vocab
    logits = raw_logits.to(tl.float32)
    if F.bias:
        logits += tl.load(bias + ids, inside, 0.0).to(tl.float32)
    logits *= factors[0]
    derivatives = factors[0]
    if F.softcap:
        capped = tanh(logits * (1 / factors[1]))
        logits = capped * factors[1]
        derivatives = (1 - capped * capped) * factors[0]
    return tl.where(inside, logits, float("-inf")), derivatives


@triton.jit
def loss_forward(
    raw_logits: Value, bias: Value, targets: Value,
    target_logits: Value, lse: Value, for_backward: Value, terms: Value,
    factors: Value, F: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """One token's target logit and log-sum-exp, and with `TERMS` what a frozen head's backward pass needs.

    `terms`, which may be `raw_logits`, get the softmax's numerators times their derivatives. The target's is left at 0.
    `for_backward` gets one over the denominator, the target's term over the denominator, and the target's derivative.

    It passes over the row once. The numerators are taken from a shift that rises only when a logit is so far above it
    that they could overflow, and then those that are written already are scaled down.
    """
    HEADROOM: tl.constexpr = 4.0 if terms.dtype.element_ty == tl.float16 else 20.0
    token = wide(tl.program_id(0))
    columns = tl.arange(0, COLUMNS)
    raw_logits += token * F.vocab
    terms += token * F.vocab
    target = tl.load(targets + token).to(tl.int32)
    raw_target = tl.load(raw_logits + tl.maximum(target, 0))
    target_logit, target_derivative = _logits(raw_target, bias, tl.maximum(target, 0), factors, F)
    shift = tl.maximum(target_logit, -3e38)
    totals = tl.zeros((COLUMNS,), tl.float32)
    prefetched = tl.load(raw_logits + columns, columns < F.vocab, 0.0)
    tl.debug_barrier()  # Every thread has read the target's logit before any writes over it.
    for start in range(0, F.vocab, COLUMNS):
        ids = start + columns
        logits, derivatives = _logits(prefetched, bias, ids, factors, F)
        prefetched = tl.load(raw_logits + ids + COLUMNS, ids + COLUMNS < F.vocab, 0.0)
        block_max = tl.max(logits, 0)
        if block_max > shift + HEADROOM:
            rescale = tl.exp2((shift - block_max) * LOG2E)
            totals *= rescale
            shift = block_max
            if TERMS:
                for earlier in range(0, start, COLUMNS):
                    tl.store(terms + earlier + columns, tl.load(terms + earlier + columns).to(tl.float32) * rescale)
        numerators = tl.exp2((logits - shift) * LOG2E)
        totals += numerators
        if TERMS:
            tl.store(terms + ids, tl.where(ids == target, 0.0, numerators * derivatives), ids < F.vocab)
    total = tl.sum(totals, 0)
    tl.store(target_logits + token, tl.where(target >= 0, target_logit, 0.0))
    tl.store(lse + token, shift + tl.log(total))
    if TERMS:
        target_derivative = tl.where(target >= 0, target_derivative, 0.0)
        tl.store(for_backward + 3 * token, 1 / total)
        tl.store(for_backward + 3 * token + 1, tl.exp2((target_logit - shift) * LOG2E) * target_derivative / total)
        tl.store(for_backward + 3 * token + 2, target_derivative)


@triton.jit
def loss_mix(
    other_rows: Value, for_backward: Value, weight: Value, targets: Value, d_target_logits: Value, d_lse: Value,
    dx: Value,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of one token's input, for a frozen head.

    The target's term has stayed apart: it nearly cancels in a token that is predicted well, and what is left would be
    lost in a bf16 sum.
    """
    token = wide(tl.program_id(0))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    token_d_lse = tl.load(d_lse + token)
    factors = for_backward + 3 * token
    inside = columns < WIDTH
    d_target = token_d_lse * tl.load(factors + 1) + tl.load(d_target_logits + token) * tl.load(factors + 2)
    target = tl.maximum(tl.load(targets + token), 0)
    target_row = tl.load(weight + wide(target) * WIDTH + columns, inside).to(tl.float32)
    summed_rows = tl.load(other_rows + token * WIDTH + columns, inside)
    tl.store(dx + token * WIDTH + columns, token_d_lse * tl.load(factors) * summed_rows + d_target * target_row, inside)


@triton.jit
def loss_backward(
    raw_logits: Value, bias: Value, targets: Value, lse: Value, d_target_logits: Value, d_lse: Value,
    d_raw_logits: Value,
    stride: Value, factors: Value, F: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of a block of one token's raw logits."""
    token = wide(tl.program_id(0))
    ids = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    raw = tl.load(raw_logits + token * stride + ids, ids < F.vocab, 0.0)
    logits, derivatives = _logits(raw, bias, ids, factors, F)
    d_logits = tl.exp2((logits - tl.load(lse + token)) * LOG2E) * tl.load(d_lse + token)
    d_logits += tl.where(ids == tl.load(targets + token).to(tl.int32), tl.load(d_target_logits + token), 0.0)
    tl.store(d_raw_logits + token * F.vocab + ids, d_logits * derivatives, ids < F.vocab)
