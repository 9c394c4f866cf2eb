"""The gated delta rule. The backward pass keeps only the inputs, and finds the states again a head at a time."""

from typing import Any, NamedTuple

from meshwright.arrays import Array, namespace
from meshwright.kernels.custom_vjp import CustomVJP
from meshwright_kernels_cpu.kernels.inputs import in_dtype
from meshwright_kernels_cpu.launching import Output, launch


class _Options(NamedTuple):
    scale: float
    norm_eps: float
    return_state: bool


def gated_delta_rule(*arrays: Any, scale: float, norm_eps: float | None, return_state: bool) -> tuple[Array, Any]:
    *tokens, segment_ids, initial_state = arrays
    options = _Options(scale, norm_eps or 0.0, return_state)
    results = _DELTA_RULE(options, *tokens, in_dtype(segment_ids, "int32"), initial_state)
    return results[0], results[1] if return_state else None


def _state_like(q: Array, v: Array) -> Output:
    return Output((v.shape[0], v.shape[2], q.shape[3], v.shape[3]), namespace(q).float32)


def _forward(options: _Options, *arrays: Array) -> list[Array]:
    q, _, v = arrays[:3]
    outputs = [Output(v.shape, v.dtype), _state_like(q, v) if options.return_state else None]
    results = launch("gated_delta_rule", arrays, outputs, options.scale, options.norm_eps)
    return results if options.return_state else results[:1]


def _backward(options: _Options, wanted: tuple[bool, ...], grad_output: Array, *arrays: Any) -> list[Array]:
    grad_state = arrays[0] if options.return_state else None
    inputs = arrays[1:] if options.return_state else arrays
    q, _, v, log_decay = inputs[:4]
    xp = namespace(q)
    group = v.shape[2] // q.shape[2]
    # Each value head writes its own gradients of q and k, so that no two tasks add to one place.
    per_head = Output((*v.shape[:3], q.shape[3]), q.dtype if group == 1 else xp.float32)
    gate = Output(log_decay.shape, xp.float32)
    outputs = [per_head, per_head, Output(v.shape, v.dtype), gate, gate, _state_like(q, v) if wanted[6] else None]
    numbers = options.scale, options.norm_eps
    dq, dk, *others, d_state = launch(
        "gated_delta_rule_backward", (*inputs, grad_output, grad_state), outputs, *numbers
    )
    if group > 1:
        by_group = (*q.shape[:3], group, q.shape[3])
        dq, dk = (xp.astype(xp.sum(x.reshape(by_group), axis=3), q.dtype, copy=False) for x in (dq, dk))
    return [dq, dk, *others, None, d_state]


_DELTA_RULE = CustomVJP("cpu_gated_delta_rule", _Options, _forward, _backward)
