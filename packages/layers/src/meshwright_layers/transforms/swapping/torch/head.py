"""Joins a model's head and loss into the `linear_cross_entropy` op."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.arrays.torch import autocast
from meshwright.errors import summary
from meshwright.modules import layout_of, output_head
from meshwright.modules.torch import gathered, wrap_forward
from meshwright_layers.models.torch.proxy import is_close
from meshwright_layers.nn.token_rows import losses_with_columns
from meshwright_layers.transforms.lora.tokens.torch import head_rows

_INPUTS: ContextVar[list[Tensor] | None] = ContextVar("head_inputs", default=None)


@dataclass(frozen=True)
class FusedHead:
    """A dense head, and what the model's forward does to its output."""

    scale: float
    softcap: float | None

    def __str__(self) -> str:
        scaled = "" if self.scale == 1 else f", scaled by {self.scale:g}"
        capped = f", capped at {self.softcap:g}" if self.softcap else ""
        return f"the linear_cross_entropy op{scaled}{capped}"

    def losses(self, model: Any, run: Callable[[], Any], targets: Tensor, kernel: str | None) -> tuple[Any, Tensor]:
        """The output of `run`, in which the head is skipped, and each token's loss."""
        output, hidden = _skipping_head(run)
        head: Any = output_head(model)
        x = autocast(hidden)
        options: Any = {"scale": self.scale, "softcap": self.softcap, "implementation": kernel}
        if (rows := head_rows(model)) is None:
            return output, ops.linear_cross_entropy(x, head.weight, targets, bias=head.bias, **options)
        bias = None if head.bias is None else gathered(head.bias)
        columns = rows.columns(x, bias)
        return output, losses_with_columns(x, head.weight, targets, rows.tokens, columns, bias=bias, **options)


def make_skippable(head: nn.Module) -> None:
    wrap_forward(head, _forward)


def _forward(head: nn.Module, forward: Callable[..., Any], /, x: Tensor) -> Any:
    if (inputs := _INPUTS.get()) is None:
        return forward(x)
    inputs.append(x)
    return x.new_zeros((*x.shape[:-1], 1))


def _skipping_head(run: Callable[[], Any]) -> tuple[Any, Tensor]:
    inputs: list[Tensor] = []
    token = _INPUTS.set(inputs)
    try:
        output = run()
    finally:
        _INPUTS.reset(token)
    (hidden,) = inputs
    return output, hidden


def probe(twin: Any, input_ids: Tensor) -> FusedHead | str:
    """How to fuse the head, or why not. The head's output is replaced by values that we choose."""
    head: Any = output_head(twin)
    layout = None if head is None else layout_of(head)
    if layout is None or layout.transposed or set(layout.parameters) - {"weight", "bias"}:
        return "the head is not a dense linear layer"
    small = 2.0**-10
    huge = 2.0**30
    planted = 20 * torch.randn((*input_ids.shape, layout.out_features), dtype=torch.float32)
    planted[0, -1, :2] = torch.tensor([small, huge])
    handle = head.register_forward_hook(lambda *_: planted.clone())
    try:
        with torch.no_grad():
            # In training mode, where a model may add terms to its loss.
            output = twin.train()(input_ids=input_ids, labels=input_ids, use_cache=False)
            handle.remove()
            make_skippable(head)
            hidden = _skipping_head(lambda: twin(input_ids=input_ids, use_cache=False))[1]
    except Exception as error:
        return f"the model fails without its logits ({summary(error)})"
    finally:
        handle.remove()
        twin.eval()
    if output.logits.shape != planted.shape or hidden.shape[:-1] != input_ids.shape:
        return "the model reshapes its logits"
    scale = float(f"{output.logits[0, -1, 0] / small:.7g}")
    limit = float(output.logits[0, -1, 1])
    softcap = limit if 0 < limit < 0.5 * scale * huge else None
    scale = 1.0 if abs(scale - 1) < 1e-6 else scale
    logits = planted * scale if softcap is None else softcap * torch.tanh(planted * scale / softcap)
    if not is_close(logits[:, :-1], output.logits[:, :-1], 1e-5):
        return "the model does more to its logits than scale and soft-cap them"
    plain = nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), input_ids[:, 1:].flatten())
    if not is_close(output.loss, plain, 1e-6):
        return "its loss is not the next token's cross-entropy alone"
    return FusedHead(scale, softcap)
