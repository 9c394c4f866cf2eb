"""Where a chunk's values lie, and its decays.

`sequence` counts the heads of all sequences, and `chunk` the chunks of all those. What one kernel leaves for another is
(chunks, rows, columns). Tokens beyond the length are read as zeros, which leave the state alone.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.primitives import Value, load_rows, wide

#: The tokens of a chunk.
CHUNK = tl.constexpr(64)
#: A chunk's `factors` have these rows, with a number for each token. The last two turn q and k as given into those of
#: the formulas.
BETA, FROM_START, TO_END, Q_FACTOR, K_FACTOR = map(tl.constexpr, range(5))
FACTORS = tl.constexpr(5)


@dataclass(frozen=True)
class Form:
    """What is compiled into the kernels. `group` is how many heads share q and k."""

    heads: int
    group: int
    key_dim: int
    value_dim: int
    normalize: bool
    has_segments: bool
    has_initial_state: bool


@triton.jit
def chunk_place(length: Value) -> Value:
    """For a kernel with a program for each chunk: that chunk, its sequence, and its first token."""
    chunk = tl.program_id(0)
    return chunk, chunk // tl.cdiv(length, CHUNK), chunk % tl.cdiv(length, CHUNK) * CHUNK


@triton.jit
def head_of(x: Value, strides: Value, sequence: Value, F: tl.constexpr, GROUP: tl.constexpr) -> Value:
    """A head's first token, in an array of (batch, length, heads / GROUP, width)."""
    return x + wide(sequence // F.heads) * strides[0] + wide(sequence % F.heads // GROUP) * strides[2]


@triton.jit
def dense_head_of(x: Value, sequence: Value, length: Value, F: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    """The same in a contiguous array of (batch, length, heads, WIDTH)."""
    return x + (wide(sequence // F.heads) * length * F.heads + sequence % F.heads) * WIDTH


@triton.jit
def load_keys(x: Value, strides: Value, sequence: Value, first: Value, length: Value, F: tl.constexpr) -> Value:
    """A chunk of q or k."""
    return load_rows(head_of(x, strides, sequence, F, F.group), strides[1], first, length, CHUNK, F.key_dim, True)


@triton.jit
def _columns_at(
    base: Value, stride: Value, count: Value, column: Value, ROWS: tl.constexpr, COLUMNS: tl.constexpr, F: tl.constexpr
) -> Value:
    rows = tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, COLUMNS)[None, :]
    return base + (rows * stride + columns), (rows < count) & (columns < F.value_dim)


@triton.jit
def load_values(
    head: Value, stride: Value, first: Value, length: Value, column: Value, COLUMNS: tl.constexpr, F: tl.constexpr
) -> Value:
    """Some columns of a chunk of v, or of an array like it."""
    pointers, inside = _columns_at(head + wide(first) * stride, stride, length - first, column, CHUNK, COLUMNS, F)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_values(
    x: Value, sequence: Value, first: Value, length: Value, column: Value, values: Value, F: tl.constexpr
) -> None:
    """The same for a contiguous result."""
    stride = F.heads * F.value_dim
    start = dense_head_of(x, sequence, length, F, F.value_dim) + wide(first) * stride
    pointers, inside = _columns_at(start, stride, length - first, column, CHUNK, values.shape[1], F)
    tl.store(pointers, values.to(x.dtype.element_ty), inside)


@triton.jit
def load_block(
    x: Value,
    index: Value,
    column: Value,
    HEIGHT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
) -> Value:
    """Some columns of one matrix of an array of (..., HEIGHT, value_dim), padded to `ROWS`."""
    pointers, inside = _columns_at(
        x + wide(index) * (HEIGHT * F.value_dim), F.value_dim, HEIGHT, column, ROWS, COLUMNS, F
    )
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_block(x: Value, index: Value, column: Value, values: Value, HEIGHT: tl.constexpr, F: tl.constexpr) -> None:
    start = x + wide(index) * (HEIGHT * F.value_dim)
    pointers, inside = _columns_at(start, F.value_dim, HEIGHT, column, values.shape[0], values.shape[1], F)
    tl.store(pointers, values.to(x.dtype.element_ty), inside)


@triton.jit
def square_at(x: Value, chunk: Value) -> Value:
    """The pointers to a chunk's matrix of tokens by tokens."""
    token = tl.arange(0, CHUNK)
    return x + wide(chunk) * (CHUNK * CHUNK) + (token[:, None] * CHUNK + token[None, :])


@triton.jit
def factor_at(factors: Value, chunk: Value, ROW: tl.constexpr) -> Value:
    return factors + (wide(chunk) * FACTORS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def whole_decay(factors: Value, chunk: Value) -> Value:
    """The decay of the state over a whole chunk."""
    return tl.load(factors + (wide(chunk) * FACTORS + FROM_START) * CHUNK + (CHUNK - 1))


@triton.jit
def gate_at(x: Value, sequence: Value, first: Value, length: Value, F: tl.constexpr) -> Value:
    """The pointers to a chunk of an array of (batch, length, heads), and the mask of those inside it."""
    tokens = first + tl.arange(0, CHUNK)
    return dense_head_of(x, sequence, length, F, 1) + wide(tokens) * F.heads, tokens < length


@triton.jit
def load_log_decay(
    log_decay: Value, segment_ids: Value, sequence: Value, first: Value, length: Value, F: tl.constexpr
) -> Value:
    """A document begins with a token that forgets everything."""
    pointers, inside = gate_at(log_decay, sequence, first, length, F)
    logs = tl.load(pointers, inside, 0.0)
    if F.has_segments:
        tokens = first + tl.arange(0, CHUNK)
        ids = segment_ids + wide(sequence // F.heads) * length + tokens
        follows = inside & (tokens > 0)
        logs = tl.where(tl.load(ids, follows, 0) != tl.load(ids - 1, follows, 0), float("-inf"), logs)
    return logs


@triton.jit
def decays_between(logs: Value) -> Value:
    """D, and its last row.

    Each is the exponential of the sum of exactly the logs between two tokens. A difference of running sums would lose
    its precision after a strong decay, and would let rounding pass from one document to the next.
    """
    token = tl.arange(0, CHUNK)
    terms = tl.where(token[:, None] > token[None, :], logs[:, None], 0.0)
    return tl.where(token[:, None] >= token[None, :], tl.exp(tl.cumsum(terms, 0)), 0.0), tl.exp(tl.sum(terms, 0))
