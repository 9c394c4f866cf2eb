"""The walks along a head's chunks. The state's columns are independent, so a program takes a block of them."""

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.delta_rule.layout import (
    BETA,
    CHUNK,
    FROM_START,
    K_FACTOR,
    Q_FACTOR,
    TO_END,
    dense_head_of,
    factor_at,
    head_of,
    load_block,
    load_keys,
    load_values,
    square_at,
    store_block,
    store_values,
    whole_decay,
)
from meshwright_kernels_gpu.kernels.primitives import Value, dot, padded


@triton.jit
def _place(COLUMNS: tl.constexpr, F: tl.constexpr) -> Value:
    """The program's sequence, and its first column. Neighbours read the same q and k, which stay in the cache."""
    blocks = (F.value_dim + COLUMNS - 1) // COLUMNS
    return tl.program_id(0) // blocks, tl.program_id(0) % blocks * COLUMNS


@triton.jit
def delta_forward(
    q: Value, k: Value, v: Value, inverses: Value, scores: Value, factors: Value, initial_state: Value,
    output: Value, last_state: Value, states: Value, residuals: Value, updates: Value,
    length: Value, q_strides: Value, k_strides: Value, v_strides: Value,
    F: tl.constexpr, COLUMNS: tl.constexpr, FOR_BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """It writes the output and the last state, or `FOR_BACKWARD` each chunk's S, R and U."""
    sequence, column = _place(COLUMNS, F)
    dtype: tl.constexpr = k.dtype.element_ty
    if F.has_initial_state:
        state = load_block(initial_state, sequence, column, F.key_dim, padded(F.key_dim), COLUMNS, F)
    else:
        state = tl.zeros((padded(F.key_dim), COLUMNS), tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for step in range(chunks):
        chunk = sequence * chunks + step
        first = step * CHUNK
        keys = load_keys(k, k_strides, sequence, first, length, F)
        values = load_values(head_of(v, v_strides, sequence, F, 1), v_strides[1], first, length, column, COLUMNS, F)
        from_start = tl.load(factor_at(factors, chunk, FROM_START))
        k_factor = tl.load(factor_at(factors, chunk, K_FACTOR))
        rounded_state = state.to(dtype)
        residual = values.to(tl.float32) - dot(keys, rounded_state, None) * (from_start * k_factor)[:, None]
        written = residual * tl.load(factor_at(factors, chunk, BETA))[:, None]
        update = dot(tl.load(square_at(inverses, chunk)), written.to(dtype), None)
        carried = update * (tl.load(factor_at(factors, chunk, TO_END)) * k_factor)[:, None]
        state = dot(tl.trans(keys), carried.to(dtype), state * whole_decay(factors, chunk))
        if FOR_BACKWARD:
            store_block(states, chunk, column, rounded_state, F.key_dim, F)
            store_block(residuals, chunk, column, residual, CHUNK, F)
            store_block(updates, chunk, column, update, CHUNK, F)
        else:
            read = dot(load_keys(q, q_strides, sequence, first, length, F), rounded_state, None)
            read *= (from_start * tl.load(factor_at(factors, chunk, Q_FACTOR)))[:, None]
            result = dot(tl.load(square_at(scores, chunk)), update.to(dtype), read)
            store_values(output, sequence, first, length, column, result, F)
    if not FOR_BACKWARD:
        store_block(last_state, sequence, column, state, F.key_dim, F)


@triton.jit
def delta_backward(
    q: Value, k: Value, v: Value, inverses: Value, scores: Value, factors: Value, d_output: Value, d_last_state: Value,
    d_initial_state: Value, d_next_states: Value, d_written: Value,
    length: Value, q_strides: Value, k_strides: Value, v_strides: Value, F: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """From the last chunk to the first, it writes the gradients of each one's next state and of its `beta * R`."""
    sequence, column = _place(COLUMNS, F)
    dtype: tl.constexpr = k.dtype.element_ty
    d_state = load_block(d_last_state, sequence, column, F.key_dim, padded(F.key_dim), COLUMNS, F)
    d_head = dense_head_of(d_output, sequence, length, F, F.value_dim)
    chunks = tl.cdiv(length, CHUNK)
    for step in range(chunks):
        chunk = (sequence + 1) * chunks - 1 - step
        first = (chunks - 1 - step) * CHUNK
        keys = load_keys(k, k_strides, sequence, first, length, F)
        d_result = load_values(d_head, F.heads * F.value_dim, first, length, column, COLUMNS, F)
        from_start = tl.load(factor_at(factors, chunk, FROM_START))
        k_factor = tl.load(factor_at(factors, chunk, K_FACTOR))
        rounded = d_state.to(dtype)
        store_block(d_next_states, chunk, column, rounded, F.key_dim, F)
        d_update = dot(keys, rounded, None) * (tl.load(factor_at(factors, chunk, TO_END)) * k_factor)[:, None]
        d_update = dot(tl.trans(tl.load(square_at(scores, chunk))), d_result, d_update)
        solved = dot(tl.trans(tl.load(square_at(inverses, chunk))), d_update.to(dtype), None)
        store_block(d_written, chunk, column, solved, CHUNK, F)
        d_recalled = solved * (-from_start * k_factor * tl.load(factor_at(factors, chunk, BETA)))[:, None]
        d_read = d_result * (from_start * tl.load(factor_at(factors, chunk, Q_FACTOR)))[:, None]
        queries = load_keys(q, q_strides, sequence, first, length, F)
        d_state = dot(tl.trans(queries), d_read.to(dtype), d_state * whole_decay(factors, chunk))
        d_state = dot(tl.trans(keys), d_recalled.to(dtype), d_state)
    store_block(d_initial_state, sequence, column, d_state, F.key_dim, F)
