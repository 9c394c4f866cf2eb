"""What does not depend on the state, with a program for each chunk."""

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
    factor_at,
    gate_at,
    load_keys,
    load_log_decay,
    square_at,
)
from meshwright_kernels_gpu.kernels.primitives import Value, dot


@triton.jit
def _inverse_norms(x: Value, eps: Value, F: tl.constexpr) -> Value:
    if F.normalize:
        values = x.to(tl.float32)
        factors = 1 / tl.sqrt(tl.sum(values * values, 1) + eps)
    else:
        factors = tl.full((CHUNK,), 1.0, tl.float32)
    return factors


@triton.jit
def _invert_unit_lower(lower: Value, DTYPE: tl.constexpr) -> Value:
    """The inverse of I + `lower`, which is strictly lower triangular, in ten matmuls of this dtype.

    Each round joins neighbouring diagonal blocks, whose inverses are known. That is as stable as substitution, which
    would take a step for each row and no tensor core.
    """
    token = tl.arange(0, CHUNK)
    differing_bits = token[:, None] ^ token[None, :]
    inverse = tl.where(differing_bits == 0, 1.0, tl.where(differing_bits == 1, -lower, 0.0))
    for power in tl.static_range(1, 6):
        between_blocks = tl.where(differing_bits >> power == 1, -lower, 0.0).to(DTYPE)
        known = inverse.to(DTYPE)
        inverse = dot(dot(known, between_blocks, None).to(DTYPE), known, inverse)
    return inverse


@triton.jit
def delta_chunks(
    q: Value, k: Value, v: Value, log_decay: Value, beta: Value, segment_ids: Value,
    inverses: Value, scores: Value, factors: Value,
    length: Value, q_strides: Value, k_strides: Value, v_strides: Value, scale: Value, eps: Value, F: tl.constexpr,
) -> None:  # fmt: skip
    chunk, sequence, first = chunk_place(length)
    queries = load_keys(q, q_strides, sequence, first, length, F)
    keys = load_keys(k, k_strides, sequence, first, length, F)
    q_factor = _inverse_norms(queries, eps, F) * scale
    k_factor = _inverse_norms(keys, eps, F)
    beta_pointers, inside = gate_at(beta, sequence, first, length, F)
    betas = tl.load(beta_pointers, inside, 0.0)
    logs = load_log_decay(log_decay, segment_ids, sequence, first, length, F)
    decays, to_end = decays_between(logs)
    tl.store(factor_at(factors, chunk, BETA), betas)
    tl.store(factor_at(factors, chunk, FROM_START), tl.exp(tl.cumsum(logs, 0)))
    tl.store(factor_at(factors, chunk, TO_END), to_end)
    tl.store(factor_at(factors, chunk, Q_FACTOR), q_factor)
    tl.store(factor_at(factors, chunk, K_FACTOR), k_factor)

    decays *= k_factor[None, :]
    tl.store(square_at(scores, chunk), (dot(queries, tl.trans(keys), None) * q_factor[:, None] * decays).to(keys.dtype))
    token = tl.arange(0, CHUNK)
    system = dot(keys, tl.trans(keys), None) * (betas * k_factor)[:, None] * decays
    lower = tl.where(token[:, None] > token[None, :], system, 0.0)
    # The entries are near 1 or below, so f16 has the range for them, and three more bits than bf16.
    inverse = _invert_unit_lower(lower, tl.float32 if keys.dtype == tl.float32 else tl.float16)
    tl.store(square_at(inverses, chunk), inverse.to(keys.dtype))
