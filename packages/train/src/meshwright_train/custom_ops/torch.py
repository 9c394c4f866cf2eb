"""A user's op as a pair of torch's custom ops, into which a compiler does not look."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.modules.torch import from_numpy, to_numpy
from meshwright_train.custom_ops import Op

_NAMESPACE = "meshwright_user"


def apply(op: Op, arrays: Sequence[Tensor], options: dict[str, Any]) -> Any:
    registered = getattr(getattr(torch.ops, _NAMESPACE), op.name)
    return registered(list(arrays), _encode_options(options))


def register(op: Op) -> None:
    """Define the forward and the backward op. An op's schema has no dicts, so the options travel as JSON."""

    @torch.library.custom_op(f"{_NAMESPACE}::{op.name}", mutates_args=())
    def forward(arrays: list[Tensor], options: str) -> list[Tensor]:
        return _run_pass(op, partial(op.run_forward, options=_decode_options(options)), arrays)

    @torch.library.custom_op(f"{_NAMESPACE}_backward::{op.name}", mutates_args=())
    def backward(arrays: list[Tensor], count: int, options: str) -> list[Tensor]:
        return _run_pass(op, partial(op.run_backward, input_count=count, options=_decode_options(options)), arrays)

    @forward.register_fake
    def fake_forward(arrays: list[Tensor], options: str) -> list[Tensor]:
        specs = op.output_specs(arrays, _decode_options(options))
        return [arrays[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]

    @backward.register_fake
    def fake_backward(arrays: list[Tensor], count: int, options: str) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arrays[:count] if x.is_floating_point()]

    def setup_context(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        arrays, options = inputs
        ctx.save_for_backward(*arrays, *output)
        ctx.input_count = len(arrays)
        ctx.options = options

    def autograd_backward(ctx: Any, grad_outputs: list[Tensor]) -> Any:
        saved = ctx.saved_tensors
        gradients = iter(backward([*saved, *grad_outputs], ctx.input_count, ctx.options))
        grad_inputs = [next(gradients) if x.is_floating_point() else None for x in saved[: ctx.input_count]]
        return grad_inputs, None

    forward.register_autograd(autograd_backward, setup_context=setup_context)


def _run_pass(op: Op, function: Callable[[list[Any]], list[Any]], arrays: list[Tensor]) -> list[Tensor]:
    """The results are copied, since those of a custom op must not be views of its inputs."""
    device = arrays[0].device
    if op.numpy:
        results = function([to_numpy(x) for x in arrays])
        return [from_numpy(np.array(x, order="C"), device) for x in results]
    with torch.autocast(device.type, enabled=False):
        return [x.clone(memory_format=torch.contiguous_format) for x in function(arrays)]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _encode_options(options: dict[str, Any]) -> str:
    return json.dumps(options)


def _decode_options(text: str) -> dict[str, Any]:
    return {key: _lists_to_tuples(value) for key, value in json.loads(text).items()}


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
