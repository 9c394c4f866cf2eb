"""The gradients of the tokens, from what the two walks have left, with a program for each chunk.

It takes two kernels, since their accumulators together would not fit the registers. A token's log_decay is in each
decay that passes it: from before it, to it or beyond. Each kernel sums that for its own decays.
"""

import triton
import triton.language as tl

from meshwright_kernels_gpu.kernels.delta_rule.layout import (
    BETA,
    CHUNK,
    FROM_START,
    K_FACTOR,
    Q_FACTOR,
    TO_END,
    chunk_place,
    decays_between,
    dense_head_of,
    factor_at,
    gate_at,
    load_block,
    load_keys,
    load_log_decay,
    load_values,
    square_at,
    store_values,
    whole_decay,
)
from meshwright_kernels_gpu.kernels.primitives import Value, dot, padded, store_rows, wide


@triton.jit
def delta_pair_gradients(
    q: Value, k: Value, v: Value, log_decay: Value, segment_ids: Value, factors: Value, d_output: Value,
    residuals: Value, updates: Value, d_written: Value,
    d_qk: Value, d_kk: Value, dv: Value, d_log_decay: Value, d_beta: Value,
    length: Value, q_strides: Value, k_strides: Value, v_strides: Value, F: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """What passes between the tokens of a chunk: the gradients of q kᵀ and k kᵀ, v, beta, and a part of log_decay's."""
    chunk, sequence, first = chunk_place(length)
    betas = tl.load(factor_at(factors, chunk, BETA))
    d_head = dense_head_of(d_output, sequence, length, F, F.value_dim)
    d_scores = tl.zeros((CHUNK, CHUNK), tl.float32)
    minus_d_system = tl.zeros((CHUNK, CHUNK), tl.float32)
    d_betas = tl.zeros((CHUNK,), tl.float32)
    for column in range(0, F.value_dim, COLUMNS):
        update = load_block(updates, chunk, column, CHUNK, CHUNK, COLUMNS, F)
        solved = load_block(d_written, chunk, column, CHUNK, CHUNK, COLUMNS, F)
        d_result = load_values(d_head, F.heads * F.value_dim, first, length, column, COLUMNS, F)
        d_scores = dot(d_result, tl.trans(update), d_scores)
        minus_d_system = dot(solved, tl.trans(update), minus_d_system)
        d_betas += tl.sum(solved.to(tl.float32) * load_block(residuals, chunk, column, CHUNK, CHUNK, COLUMNS, F), 1)
        store_values(dv, sequence, first, length, column, solved * betas[:, None], F)

    token = tl.arange(0, CHUNK)
    is_before = token[:, None] > token[None, :]
    keys = load_keys(k, k_strides, sequence, first, length, F)
    k_factor = tl.load(factor_at(factors, chunk, K_FACTOR))
    decays = decays_between(load_log_decay(log_decay, segment_ids, sequence, first, length, F))[0] * k_factor[None, :]
    of_qk = d_scores * decays * tl.load(factor_at(factors, chunk, Q_FACTOR))[:, None]
    of_kk_over_beta = tl.where(is_before, -minus_d_system * decays * k_factor[:, None], 0.0)
    tl.store(square_at(d_qk, chunk), of_qk.to(keys.dtype))
    tl.store(square_at(d_kk, chunk), (of_kk_over_beta * betas[:, None]).to(keys.dtype))

    d_log_overlaps = of_kk_over_beta * dot(keys, tl.trans(keys), None)
    pointers, inside = gate_at(d_beta, sequence, first, length, F)
    tl.store(pointers, d_betas + tl.sum(d_log_overlaps, 1), inside)
    queries = load_keys(q, q_strides, sequence, first, length, F)
    d_log_pairs = of_qk * dot(queries, tl.trans(keys), None) + d_log_overlaps * betas[:, None]
    passing = tl.where(is_before, tl.cumsum(d_log_pairs, 0, reverse=True), 0.0)
    tl.store(gate_at(d_log_decay, sequence, first, length, F)[0], tl.sum(passing, 1), inside)


@triton.jit
def _times_states(
    rows: Value, stride: Value, count: Value, states: Value, chunk: Value, COLUMNS: tl.constexpr, F: tl.constexpr
) -> Value:
    """A chunk of `count` rows like v's, times the transpose of the chunk's matrix in `states`."""
    total = tl.zeros((CHUNK, padded(F.key_dim)), tl.float32)
    for column in range(0, F.value_dim, COLUMNS):
        state = load_block(states, chunk, column, F.key_dim, padded(F.key_dim), COLUMNS, F)
        total = dot(load_values(rows, stride, 0, count, column, COLUMNS, F), tl.trans(state), total)
    return total


@triton.jit
def _store_key_gradient(
    result: Value, gradient: Value, x: Value, eps: Value, sequence: Value, first: Value, length: Value, F: tl.constexpr
) -> None:
    """`gradient` is that of q or k as given, if its norm were a constant."""
    if F.normalize:
        values = x.to(tl.float32)
        gradient -= values * (tl.sum(values * gradient, 1) / (tl.sum(values * values, 1) + eps))[:, None]
    store_rows(
        dense_head_of(result, sequence, length, F, F.key_dim), F.heads * F.key_dim, first, length, gradient, F.key_dim
    )


@triton.jit
def delta_key_gradients(
    q: Value, k: Value, v: Value, factors: Value, d_output: Value, states: Value, updates: Value,
    d_next_states: Value, d_written: Value, d_qk: Value, d_kk: Value, d_log_pairs: Value,
    dq: Value, dk: Value, d_log_decay: Value,
    length: Value, q_strides: Value, k_strides: Value, v_strides: Value, eps: Value,
    F: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """It adds what passes through the states, and so finishes the gradients of q, k and log_decay."""
    chunk, sequence, first = chunk_place(length)
    from_start = tl.load(factor_at(factors, chunk, FROM_START))
    queries = load_keys(q, q_strides, sequence, first, length, F)
    keys = load_keys(k, k_strides, sequence, first, length, F)
    of_qk = tl.load(square_at(d_qk, chunk))

    stride = F.heads * F.value_dim
    d_rows = dense_head_of(d_output, sequence, length, F, F.value_dim) + wide(first) * stride
    d_queries = _times_states(d_rows, stride, length - first, states, chunk, COLUMNS, F)
    d_queries *= (from_start * tl.load(factor_at(factors, chunk, Q_FACTOR)))[:, None]
    d_log_from_start = tl.sum(queries * d_queries, 1)
    _store_key_gradient(dq, dot(of_qk, keys, d_queries), queries, eps, sequence, first, length, F)

    own_rows = wide(chunk) * (CHUNK * F.value_dim)
    k_factor = tl.load(factor_at(factors, chunk, K_FACTOR))
    d_keys = _times_states(d_written + own_rows, F.value_dim, CHUNK, states, chunk, COLUMNS, F)
    d_keys *= (-from_start * k_factor * tl.load(factor_at(factors, chunk, BETA)))[:, None]
    d_log_from_start += tl.sum(keys * d_keys, 1)
    by_next_state = _times_states(updates + own_rows, F.value_dim, CHUNK, d_next_states, chunk, COLUMNS, F)
    by_next_state *= (k_factor * tl.load(factor_at(factors, chunk, TO_END)))[:, None]
    d_log_to_end = tl.sum(keys * by_next_state, 1)
    of_kk = tl.load(square_at(d_kk, chunk))
    d_keys = dot(of_kk, keys, dot(tl.trans(of_kk), keys, dot(tl.trans(of_qk), queries, d_keys + by_next_state)))
    _store_key_gradient(dk, d_keys, keys, eps, sequence, first, length, F)

    d_whole_decay = tl.zeros((padded(F.key_dim), COLUMNS), tl.float32)
    for column in range(0, F.value_dim, COLUMNS):
        state = load_block(states, chunk, column, F.key_dim, padded(F.key_dim), COLUMNS, F).to(tl.float32)
        d_whole_decay += state * load_block(d_next_states, chunk, column, F.key_dim, padded(F.key_dim), COLUMNS, F)
    token = tl.arange(0, CHUNK)
    passing = tl.where(token[:, None] > token[None, :], d_log_to_end[None, :], d_log_from_start[None, :])
    d_logs = tl.sum(passing, 1) + tl.sum(tl.sum(d_whole_decay, 1), 0) * whole_decay(factors, chunk)
    pointers, inside = gate_at(d_log_pairs, sequence, first, length, F)
    tl.store(gate_at(d_log_decay, sequence, first, length, F)[0], d_logs + tl.load(pointers, inside), inside)
