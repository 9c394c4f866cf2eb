"""Runs a transformers model without its head, to get the hidden states that the head would have taken."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from meshwright.modules.keys import Key
from meshwright.modules.torch import wrap_forward

# While the head is skipped, this collects the hidden states that it is given.
_HEAD_INPUTS: ContextVar[list[Tensor] | None] = ContextVar("head_inputs", default=None)
#: Marks a head that `run_without_head` skips.
IS_SKIPPABLE = Key[bool]("is_skippable")


def make_skippable(head: nn.Module) -> None:
    IS_SKIPPABLE.set(head, True)
    wrap_forward(head, _skippable_forward)


def run_without_head(run: Callable[[], Any]) -> tuple[Any, Tensor]:
    """The output of `run`, and the hidden states that the head would have taken."""
    inputs: list[Tensor] = []
    token = _HEAD_INPUTS.set(inputs)
    try:
        output = run()
    finally:
        _HEAD_INPUTS.reset(token)
    (hidden,) = inputs
    return output, hidden


def _skippable_forward(head: nn.Module, forward: Callable[..., Any], /, x: Tensor) -> Any:
    inputs = _HEAD_INPUTS.get()
    if inputs is None:
        return forward(x)
    inputs.append(x)
    return x.new_zeros((*x.shape[:-1], 1))
