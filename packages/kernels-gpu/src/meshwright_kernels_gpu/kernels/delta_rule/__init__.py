"""The gated delta rule in chunks of 64 tokens, on tensor cores (Yang et al., 2024, arXiv:2412.06464).

With S the state before a chunk, and D[i, j] the decay from token j to token i:

    inverse = (I + beta * strictly_lower(k kᵀ * D))⁻¹        scores = q kᵀ * D
    R = v - from_start * (k S)                                U = inverse (beta * R)
    output = from_start * (q S) + scores U                    next S = from_start[-1] * S + kᵀ (to_end * U)

`chunks.py` finds the first line for all chunks at once, and that is all that is saved beside the inputs.
`recurrence.py` walks along the chunks, with a block of the state's columns in f32 registers. The backward pass walks
forward again and then back, and `gradients.py` finishes all chunks at once.

q and k enter the matmuls as they were given. Their norms and the scale are factors of rows, which stay in f32.
"""

from typing import Any, NamedTuple

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_gpu.kernels.delta_rule.chunks import delta_chunks
from meshwright_kernels_gpu.kernels.delta_rule.gradients import delta_key_gradients, delta_pair_gradients
from meshwright_kernels_gpu.kernels.delta_rule.layout import CHUNK, FACTORS, Form
from meshwright_kernels_gpu.kernels.delta_rule.recurrence import delta_backward, delta_forward
from meshwright_kernels_gpu.kernels.grids import ceil_div, next_power_of_two
from meshwright_kernels_gpu.launching import Output, launch, strided
from meshwright_kernels_gpu.tiles import Tile
from meshwright_kernels_gpu.tuning import run_tuned


class _Options(NamedTuple):
    scale: float
    norm_eps: float  # 0 if q and k stay as they are.


def gated_delta_rule(*arrays: Any, scale: float, norm_eps: float | None, return_state: bool) -> tuple[Array, Array]:
    output, state = _DELTA_RULE(_Options(scale, norm_eps or 0.0), *arrays)[:2]
    return output, state


class _Launcher:
    """Launches the kernels of one call, which all take q, k and v first, as they lie in memory."""

    def __init__(self, options: _Options, q: Array, k: Array, v: Array, segment_ids: Any, initial_state: Any) -> None:
        self.tokens = q, k, v
        self.batch, self.length = v.shape[:2]
        heads, value_dim = map(int, v.shape[2:])
        self.form = Form(
            heads=heads,
            group=heads // int(q.shape[2]),
            key_dim=int(q.shape[3]),
            value_dim=value_dim,
            normalize=options.norm_eps > 0,
            has_segments=segment_ids is not None,
            has_initial_state=initial_state is not None,
        )
        #: The chunks of all heads and sequences.
        self.chunks = self.batch * heads * ceil_div(self.length, CHUNK.value)
        self.state = Output((self.batch, heads, self.form.key_dim, value_dim), "float32")

    def per_chunk(self, rows: int, columns: int) -> Output:
        return Output((self.chunks, rows, columns), self.tokens[0].dtype)

    def __call__(self, kernel: Any, inputs: list[Any], outputs: list[Any], **keywords: Any) -> list[Array]:
        def run(tile: Tile, *arrays: Array) -> list[Array]:
            tokens = [strided(x) for x in arrays[:3]]
            strides = dict(zip(("q_strides", "k_strides", "v_strides"), [x.strides[:3] for x in tokens], strict=True))
            constants: dict[str, Any] = {"F": self.form} | tile.options
            programs = self.chunks
            if kernel is not delta_chunks:
                constants["COLUMNS"] = min(tile.columns, next_power_of_two(self.form.value_dim))
            if kernel in (delta_forward, delta_backward):
                programs = self.batch * self.form.heads * ceil_div(self.form.value_dim, constants["COLUMNS"])
            named = strides | keywords | constants
            return launch(kernel, [*tokens, *arrays[3:]], outputs, (programs,), length=self.length, **named)

        form = self.form, keywords.get("FOR_BACKWARD")
        return list(run_tuned(kernel.__name__, "all", form, run, *self.tokens, *inputs))


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    """The output, the last state, and each chunk's inverse, scores and factors."""
    q, k, v, log_decay, beta, segment_ids, initial_state = arrays
    call = _Launcher(options, q, k, v, segment_ids, initial_state)
    square = call.per_chunk(CHUNK.value, CHUNK.value)
    factors = Output((call.chunks, FACTORS.value, CHUNK.value), "float32")
    gates = [log_decay, beta, segment_ids]
    chunks = call(delta_chunks, gates, [square, square, factors], scale=options.scale, eps=options.norm_eps)
    outputs = [Output(v.shape, v.dtype), call.state, None, None, None]
    output, state, *_ = call(delta_forward, [*chunks, initial_state], outputs, FOR_BACKWARD=False)
    return [output, state, *chunks]


def _keep(wanted: tuple[bool, ...], results: Any, arrays: Any) -> tuple[Array, ...]:
    return *arrays, *results[2:]


def _backward(
    options: _Options, wanted: tuple[bool, ...], grad_output: Array, grad_state: Array, *saved: Array
) -> list[Array]:
    q, k, v, log_decay, _, segment_ids, initial_state, *chunks = saved
    xp = namespace(q)
    call = _Launcher(options, q, k, v, segment_ids, initial_state)
    form = call.form
    per_state = call.per_chunk(form.key_dim, form.value_dim)
    per_token = call.per_chunk(CHUNK.value, form.value_dim)
    outputs = [None, None, per_state, per_token, per_token]
    _, _, states, residuals, updates = call(delta_forward, [*chunks, initial_state], outputs, FOR_BACKWARD=True)
    outputs = [call.state, per_state, per_token]
    d_state, d_next_states, d_written = call(delta_backward, [*chunks, grad_output, grad_state], outputs)

    factors = chunks[2]
    square = call.per_chunk(CHUNK.value, CHUNK.value)
    d_gate = Output(log_decay.shape, "float32")
    inputs = [log_decay, segment_ids, factors, grad_output, residuals, updates, d_written]
    outputs = [square, square, Output(v.shape, v.dtype), d_gate, d_gate]
    d_qk, d_kk, dv, d_log_pairs, d_beta = call(delta_pair_gradients, inputs, outputs)

    # Heads that share q and k each write their own gradients of them, so that no atomic sum is needed.
    d_key = Output((*v.shape[:3], form.key_dim), q.dtype if form.group == 1 else "float32")
    inputs = [factors, grad_output, states, updates, d_next_states, d_written, d_qk, d_kk, d_log_pairs]
    dq, dk, d_log_decay = call(delta_key_gradients, inputs, [d_key, d_key, d_gate], eps=options.norm_eps)
    if form.group > 1:
        dq, dk = (
            xp.astype(xp.sum(x.reshape(*q.shape[:3], form.group, form.key_dim), axis=3), q.dtype) for x in (dq, dk)
        )
    return [dq, dk, dv, d_log_decay, d_beta, None, d_state]


_DELTA_RULE = CustomVJP("gated_delta_rule", _Options, _forward, _backward, _keep, num_outputs=2)
