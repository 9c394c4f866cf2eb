"""The head and its loss. The products are the framework's, and a kernel takes each part of the logits in place.

With a frozen head, a token's gradient is its expected weight row less its target's row. The forward pass sums those
rows, so the logits are computed once. A head that trains needs them again, and keeps those of the first tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.grids import ceil_div, power_of_two
from meshwright_kernels_gpu.kernels.primitives import LOG2E, Value, tanh, wide
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import tiled

#: The most logits that exist at a time, and the most that a head which trains keeps for its backward pass.
CHUNK, MOST_KEPT = 2**27, 2**31


class _Options(NamedTuple):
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
    return _Options(options.scale, options.softcap, not trains, trains)


def _forward(options: _Options, x: Array, weight: Array, bias: Array, targets: Array) -> list[Array]:
    """The target's logit and the log-sum-exp, and then what the backward pass needs."""
    xp = namespace(x)
    tokens = x.shape[0]
    vocab = weight.shape[0]
    kept = min(tokens, MOST_KEPT // vocab) if options.trains else 0
    chunks = max(1, ceil_div((tokens - kept) * vocab, CHUNK))
    step = max(1, ceil_div(tokens - kept, chunks))
    kept_logits = [_products(x[:kept], weight)] if kept else []

    def summary(products: Array, part: slice) -> list[Array]:
        picked, lse, factors, terms = _summarize(options, products, bias, targets[part])
        if options.sums_rows:
            return [picked, lse, factors, xp.gemm_as(xp.float32, terms, weight)]
        return [picked, lse]

    found = [summary(products, slice(kept)) for products in kept_logits]
    for start in range(kept, max(1, tokens), step):
        part = slice(start, start + step)
        found.append(summary(_products(x[part], weight), part))
    return [*(_joined(list(parts)) for parts in zip(*found, strict=True)), *kept_logits]


def _products(x: Array, weight: Array) -> Array:
    xp = namespace(x)
    return xp.astype(xp.gemm(x, weight, "nt"), x.dtype, copy=False)


def _summarize(options: _Options, products: Array, *others: Array) -> list[Array]:
    tokens, vocab = products.shape
    form = _Form(int(vocab), others[0] is not None, options.softcap > 0)
    outputs: list[Output | None] = [Output((tokens,), "float32")] * 2
    outputs += (
        [Output((tokens, 3), "float32"), Output(products.shape, products.dtype)] if options.sums_rows else [None] * 2
    )

    def run(tile: Tile, *inputs: Array) -> list[Array]:
        constants = {"F": form, "COLUMNS": min(tile.columns, power_of_two(vocab)), "TERMS": options.sums_rows}
        reused = {3: 0} if options.sums_rows else {}
        return launch(
            loss_forward, inputs, outputs, (tokens,), reused, factors=options[:2], **constants, **tile.options
        )

    return list(tiled("linear_cross_entropy", "all", form, run, products, *others))


def _backward(options: _Options, wanted: tuple[bool, ...], d_picked: Array, d_lse: Array, *kept: Array) -> list[Array]:
    lse, *found, x, weight, bias, targets = kept
    xp = namespace(lse)
    if options.sums_rows:
        factors, other_rows = found
        tokens, width = other_rows.shape
        inputs = [other_rows, factors, weight, targets, d_picked, d_lse]
        outputs = [Output((tokens, width), weight.dtype)]
        return launch(loss_mix, inputs, outputs, (tokens, ceil_div(width, 1024)), WIDTH=int(width), COLUMNS=1024)
    # Each part adds to the whole of dx, so they are fewer where their memory is little beside that of the kept logits,
    # or beside the copy in which the parts of the head's gradient would be joined.
    at_once = max(CHUNK, found[0].shape[0] * found[0].shape[1] // 4 if found else 0)
    if wanted[1] and x.shape[0] <= weight.shape[1]:
        at_once = max(1, x.shape[0]) * weight.shape[0]
    step = ceil_div(ceil_div(at_once, max(1, x.shape[0])), 256) * 256
    dx = None
    d_weights = []
    d_biases = []
    for start in range(0, weight.shape[0], step):
        part = slice(start, start + step)
        pieces = [logits[:, part] for logits in found]
        kept_tokens = found[0].shape[0] if found else 0
        if kept_tokens < x.shape[0] or not pieces:
            pieces.append(_products(x[kept_tokens:], weight[part]))
        biases = None if bias is None else bias[part]
        d_logits = _slopes(options, _joined(pieces), biases, targets - start, lse, d_picked, d_lse)
        if wanted[0]:
            term = xp.gemm_as(xp.float32, d_logits, weight[part])
            dx = term if dx is None else dx + term
        if wanted[1]:
            d_weights.append(xp.gemm_as(weight.dtype, d_logits, x, "tn"))
        if wanted[2]:
            d_biases.append(xp.astype(xp.sum(d_logits, axis=0, dtype=xp.float32), bias.dtype))
    return [None if dx is None else xp.astype(dx, x.dtype, copy=False), _joined(d_weights), _joined(d_biases)]


def _slopes(options: _Options, products: Array, *others: Array) -> Array:
    tokens, vocab = products.shape
    form = _Form(int(vocab), others[0] is not None, options.softcap > 0)

    def run(tile: Tile, products: Array, *others: Array) -> list[Array]:
        given = strided(products)
        columns = min(tile.columns, power_of_two(vocab))
        grid = tokens, ceil_div(vocab, columns)
        constants = {"stride": given.strides[0], "factors": options[:2], "F": form, "COLUMNS": columns}
        outputs = [Output(products.shape, products.dtype)]
        return launch(loss_backward, [given, *others], outputs, grid, **constants, **tile.options)

    return tiled("linear_cross_entropy", "all", form, run, products, *others)[0]


def _joined(parts: list[Array]) -> Array | None:
    return namespace(parts[0]).concat(parts) if len(parts) > 1 else next(iter(parts), None)


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    """Only a head that trains needs the input."""
    return (*results[1:], arrays[0] if wanted[1] or wanted[2] else None, *arrays[1:])


_LOSS = CustomVJP("linear_cross_entropy", _Options, _forward, _backward, _keep, _for_gradients, num_outputs=2)


@triton.jit
def _logits(products: Value, bias: Value, ids: Value, factors: Value, F: tl.constexpr) -> Value:
    """From a token's products at these ids: its logits, and their slopes. Beyond the vocabulary they are -inf."""
    inside = ids < F.vocab
    logits = products.to(tl.float32)
    if F.bias:
        logits += tl.load(bias + ids, inside, 0.0).to(tl.float32)
    logits *= factors[0]
    slopes = factors[0]
    if F.softcap:
        bent = tanh(logits * (1 / factors[1]))
        logits = bent * factors[1]
        slopes = (1 - bent * bent) * factors[0]
    return tl.where(inside, logits, float("-inf")), slopes


@triton.jit
def loss_forward(
    products: Value, bias: Value, targets: Value,
    picked: Value, lse: Value, for_backward: Value, terms: Value,
    factors: Value, F: tl.constexpr, COLUMNS: tl.constexpr, TERMS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one token. `terms`, which may be `products`, get the softmax's numerators times their slopes.

    The target's is left at 0. `for_backward` gets one over the denominator, the target's term over it, and its slope.

    It passes over the row once. The numerators are taken from a level that rises only when a logit is so far above it
    that they could overflow, and then those that are written already are scaled down.
    """
    HEADROOM: tl.constexpr = 4.0 if terms.dtype.element_ty == tl.float16 else 20.0
    token = wide(tl.program_id(0))
    columns = tl.arange(0, COLUMNS)
    products += token * F.vocab
    terms += token * F.vocab
    target = tl.load(targets + token).to(tl.int32)
    own, own_slope = _logits(tl.load(products + tl.maximum(target, 0)), bias, tl.maximum(target, 0), factors, F)
    level = tl.maximum(own, -3e38)
    totals = tl.zeros((COLUMNS,), tl.float32)
    coming = tl.load(products + columns, columns < F.vocab, 0.0)
    tl.debug_barrier()  # Every thread has read the target's product before any writes over it.
    for start in range(0, F.vocab, COLUMNS):
        ids = start + columns
        logits, slopes = _logits(coming, bias, ids, factors, F)
        coming = tl.load(products + ids + COLUMNS, ids + COLUMNS < F.vocab, 0.0)
        peak = tl.max(logits, 0)
        if peak > level + HEADROOM:
            fading = tl.exp2((level - peak) * LOG2E)
            totals *= fading
            level = peak
            if TERMS:
                for former in range(0, start, COLUMNS):
                    tl.store(terms + former + columns, tl.load(terms + former + columns).to(tl.float32) * fading)
        numerators = tl.exp2((logits - level) * LOG2E)
        totals += numerators
        if TERMS:
            tl.store(terms + ids, tl.where(ids == target, 0.0, numerators * slopes), ids < F.vocab)
    total = tl.sum(totals, 0)
    tl.store(picked + token, tl.where(target >= 0, own, 0.0))
    tl.store(lse + token, level + tl.log(total))
    if TERMS:
        own_slope = tl.where(target >= 0, own_slope, 0.0)
        tl.store(for_backward + 3 * token, 1 / total)
        tl.store(for_backward + 3 * token + 1, tl.exp2((own - level) * LOG2E) * own_slope / total)
        tl.store(for_backward + 3 * token + 2, own_slope)


@triton.jit
def loss_mix(
    other_rows: Value, for_backward: Value, weight: Value, targets: Value, d_picked: Value, d_lse: Value,
    dx: Value,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A frozen head's gradient of a token.

    The target's term has stayed apart: it nearly cancels in a token that is predicted well, and what is left would be
    lost in a bf16 sum.
    """
    token = wide(tl.program_id(0))
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    of_lse = tl.load(d_lse + token)
    factors = for_backward + 3 * token
    inside = columns < WIDTH
    for_target = of_lse * tl.load(factors + 1) + tl.load(d_picked + token) * tl.load(factors + 2)
    own_row = tl.load(weight + wide(tl.maximum(tl.load(targets + token), 0)) * WIDTH + columns, inside).to(tl.float32)
    others = tl.load(other_rows + token * WIDTH + columns, inside)
    tl.store(dx + token * WIDTH + columns, of_lse * tl.load(factors) * others + for_target * own_row, inside)


@triton.jit
def loss_backward(
    products: Value, bias: Value, targets: Value, lse: Value, d_picked: Value, d_lse: Value,
    d_products: Value,
    stride: Value, factors: Value, F: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    token = wide(tl.program_id(0))
    ids = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    logits, slopes = _logits(tl.load(products + token * stride + ids, ids < F.vocab, 0.0), bias, ids, factors, F)
    change = tl.exp2((logits - tl.load(lse + token)) * LOG2E) * tl.load(d_lse + token)
    change += tl.where(ids == tl.load(targets + token).to(tl.int32), tl.load(d_picked + token), 0.0)
    tl.store(d_products + token * F.vocab + ids, change * slopes, ids < F.vocab)
