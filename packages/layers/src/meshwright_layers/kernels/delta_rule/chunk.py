"""The gated delta rule inside a chunk, as matmuls (Yang et al., 2024, arXiv:2412.06464, section 3).

With S the state before the chunk, and D[i, j] the decay from token j to token i, the chunk adds kᵀ U to the state:

    R = v - from_start * (k S)
    U = (I + beta * strictly_lower(k kᵀ * D))⁻¹ (beta * R)
    output = from_start * (q S) + (q kᵀ * D) U
    next S = from_start[-1] * S + kᵀ (to_end * U)

A decay is the exponential of a sum of exactly the logs between two tokens, and never of a difference of two running
sums. So none overflows, a strong one costs the others no precision, and across a decay of 0 every gradient is 0.
"""

from typing import Any

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.kernels.scan import scan

#: A decay whose log is below this counts as 0. It is far under f32's rounding, and keeps products from being subnormal.
MIN_LOG_DECAY = -40.0


class Chunks:
    """Consecutive chunks of a sequence, with all that does not depend on the state.

    Arrays are (chunks, batch, heads, tokens, width), in f32 or wider. The gates have a width of 1, the tokens are a
    power of two, and `q` is scaled already.
    """

    def __init__(self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, matmul_dtype: Any) -> None:
        xp = namespace(q)
        self.xp = xp
        self.matmul_dtype = matmul_dtype
        self.q = q
        self.k = k
        self.v = v
        self.beta = beta
        token = xp.arange(q.shape[-2], device=xp.device_of(q))
        #: Ones at [i, j] where j is at most i, and where it is before i.
        self.up_to = xp.astype(token[:, None] >= token, q.dtype)
        self.before = xp.astype(token[:, None] > token, q.dtype)

        log_decay = xp.clip(log_decay, 2 * MIN_LOG_DECAY, None)  # -inf would make NaN of the zeros that mask it.
        self.decays = _exp(self.up_to @ (log_decay * self.before)) * self.up_to
        self.from_start = _exp(xp.cumulative_sum(log_decay, axis=-2))
        self.to_end = self.decays[..., -1:, :].mT
        self.overlaps = self._matmul(k, k.mT) * self.decays * self.before
        self.inverse = _invert_unit_lower(beta * self.overlaps)

    def forward(self, state: Array) -> tuple[Array, Array]:
        """The output, and the state after the last chunk."""
        last_state, (states, _, updates) = self._recur(state)
        scores = self._matmul(self.q, self.k.mT) * self.decays
        return self.from_start * self._matmul(self.q, states) + self._matmul(scores, updates), last_state

    def backward(self, state: Array, d_output: Array, d_last_state: Array) -> tuple[Array, list[Array]]:
        """The gradient of the first state, and those of q, k, v, log_decay and beta."""
        xp = self.xp
        matmul = self._matmul
        q = self.q
        k = self.k
        _, (states, residuals, updates) = self._recur(state)
        scores = matmul(q, k.mT) * self.decays
        d_read = self.from_start * d_output
        from_output = [matmul(scores.mT, d_output), matmul(q.mT, d_read)]
        per_chunk = [*from_output, k, self.beta, self.inverse, self.from_start, self.to_end]
        d_state, (d_next_states, d_written) = scan(self._step_back, d_last_state, per_chunk, reverse=True)

        dv = self.beta * d_written
        d_scores = matmul(d_output, updates.mT)
        d_system = -matmul(d_written, updates.mT)
        d_overlaps = self.beta * d_system
        d_beta = _row_sums(d_written * residuals) + _row_sums(d_system * self.overlaps)

        dq_by_state = matmul(d_read, states.mT)
        dk_by_state = matmul(-self.from_start * dv, states.mT)
        dk_by_next_state = matmul(self.to_end * updates, d_next_states.mT)
        d_qk = d_scores * self.decays
        d_kk = d_overlaps * self.decays * self.before
        dq = dq_by_state + matmul(d_qk, k)
        dk = dk_by_state + dk_by_next_state + matmul(d_qk.mT, q) + matmul(d_kk + d_kk.mT, k)

        # A token's log_decay is in each decay that passes it: from before it, to it or beyond.
        d_log_pairs = d_scores * scores + d_overlaps * self.overlaps
        d_log_from_start = _row_sums(q * dq_by_state + k * dk_by_state)
        d_log_to_end = _row_sums(k * dk_by_next_state)
        d_log_whole = self.from_start[..., -1:, :] * xp.sum(states * d_next_states, axis=(-2, -1), keepdims=True)
        d_log_decay = _row_sums((self.up_to.mT @ d_log_pairs + d_log_to_end.mT) * self.before)
        d_log_decay = d_log_decay + self.up_to.mT @ d_log_from_start + d_log_whole
        return d_state, [dq, dk, dv, d_log_decay, d_beta]

    def _recur(self, state: Array) -> tuple[Array, list[Array]]:
        """The last state, and for each chunk S, R and U."""
        return scan(self._step, state, [self.k, self.v, self.beta, self.inverse, self.from_start, self.to_end])

    def _step(self, state: Array, *chunk: Array) -> tuple[Array, list[Array]]:
        k, v, beta, inverse, from_start, to_end = chunk
        residuals = v - from_start * self._matmul(k, state)
        updates = self._matmul(inverse, beta * residuals)
        next_state = from_start[..., -1:, :] * state + self._matmul(k.mT, to_end * updates)
        return next_state, [state, residuals, updates]

    def _step_back(self, d_next_state: Array, *chunk: Array) -> tuple[Array, list[Array]]:
        """Its results are the gradients of the chunk's next state, and of `beta * R`."""
        d_updates, d_state, k, beta, inverse, from_start, to_end = chunk
        d_written = self._matmul(inverse.mT, d_updates + to_end * self._matmul(k, d_next_state))
        d_state = d_state + from_start[..., -1:, :] * d_next_state - self._matmul(k.mT, from_start * beta * d_written)
        return d_state, [d_next_state, d_written]

    def _matmul(self, a: Array, b: Array) -> Array:
        if self.matmul_dtype == a.dtype:
            return a @ b
        return self.xp.astype(self.xp.astype(a, self.matmul_dtype) @ self.xp.astype(b, self.matmul_dtype), a.dtype)


def _exp(logs: Array) -> Array:
    xp = namespace(logs)
    return xp.where(logs < MIN_LOG_DECAY, 0.0, xp.exp(xp.clip(logs, MIN_LOG_DECAY, None)))


def _row_sums(x: Array) -> Array:
    return namespace(x).sum(x, axis=-1, keepdims=True)


def _invert_unit_lower(lower: Array) -> Array:
    """The inverse of I + `lower`, which is strictly lower triangular.

    Each round joins neighbouring diagonal blocks, whose inverses are known. That is as stable as substitution, where
    a series of powers would overflow for keys that repeat.
    """
    xp = namespace(lower)
    token = xp.arange(lower.shape[-1], device=xp.device_of(lower))
    differing_bits = token[:, None] ^ token

    def between_blocks(size: int) -> Array:
        return lower * xp.astype(differing_bits // size == 1, lower.dtype)

    inverse = xp.astype(differing_bits == 0, lower.dtype) - between_blocks(1)
    for power in range(1, lower.shape[-1].bit_length() - 1):
        inverse = inverse - inverse @ between_blocks(1 << power) @ inverse
    return inverse
