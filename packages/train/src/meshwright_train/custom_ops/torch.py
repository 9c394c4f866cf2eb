"""A user's op as a pair of torch's custom ops, into which a compiler does not look."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright.modules.torch import from_numpy, to_numpy
from meshwright_train.custom_ops import Op

_NAMESPACE = "meshwright_user"


def apply(op: Op, arrays: Sequence[Tensor], options: dict[str, Any]) -> Any:
    return getattr(getattr(torch.ops, _NAMESPACE), op.name)(list(arrays), _as_text(options))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_text(options: dict[str, Any]) -> str:
    return json.dumps(options)


def _options(text: str) -> dict[str, Any]:
    def as_tuple(x: Any) -> Any:
        return tuple(map(as_tuple, x)) if isinstance(x, list) else x

    return {key: as_tuple(x) for key, x in json.loads(text).items()}


def register(op: Op) -> None:
    def run(function: Callable[[list[Any]], list[Any]], arrays: list[Tensor]) -> list[Tensor]:
        """A custom op's results must not be views of its inputs."""
        if op.numpy:
            return [
                from_numpy(np.array(x, order="C"), arrays[0].device) for x in function([to_numpy(x) for x in arrays])
            ]
        with torch.autocast(arrays[0].device.type, enabled=False):
            return [x.clone(memory_format=torch.contiguous_format) for x in function(arrays)]

    @torch.library.custom_op(f"{_NAMESPACE}::{op.name}", mutates_args=())
    def forward(arrays: list[Tensor], options: str) -> list[Tensor]:
        return run(lambda own: op.outputs(own, _options(options)), arrays)

    @torch.library.custom_op(f"{_NAMESPACE}_backward::{op.name}", mutates_args=())
    def backward(arrays: list[Tensor], count: int, options: str) -> list[Tensor]:
        return run(lambda own: op.gradients(own, count, _options(options)), arrays)

    @forward.register_fake
    def _(arrays: list[Tensor], options: str) -> list[Tensor]:
        specs = op.specs(arrays, _options(options))
        return [arrays[0].new_empty(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in specs]

    @backward.register_fake
    def _(arrays: list[Tensor], count: int, options: str) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in arrays[:count] if x.is_floating_point()]

    def keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
        ctx.save_for_backward(*inputs[0], *output)
        ctx.count = len(inputs[0])
        ctx.options = inputs[1]

    def pull_back(ctx: Any, cotangents: list[Tensor]) -> Any:
        saved = ctx.saved_tensors
        gradients = iter(backward([*saved, *cotangents], ctx.count, ctx.options))
        return [next(gradients) if x.is_floating_point() else None for x in saved[: ctx.count]], None

    forward.register_autograd(pull_back, setup_context=keep)
