"""Fuses a model's output head and its loss into the `linear_cross_entropy` op, or hands the head to a readout."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from meshwright import ops
from meshwright.arrays.torch import autocast
from meshwright.errors import summary
from meshwright.modules import layout_of, output_head
from meshwright.modules.keys import INT16
from meshwright.modules.torch import gathered
from meshwright_layers.models.torch.head_inputs import make_skippable as make_skippable
from meshwright_layers.models.torch.head_inputs import run_without_head
from meshwright_layers.models.torch.proxy import is_close
from meshwright_layers.nn.heads import Head, Readout, at_temperature
from meshwright_layers.nn.token_rows import losses_with_columns
from meshwright_layers.transforms.lora.tokens.torch import head_rows
from meshwright_layers.transforms.lora.torch import LoraLinear

# Logits that the probe plants. What the model makes of the small one shows a scale, and of the huge one a soft cap.
_SMALL_LOGIT = 2.0**-10
_HUGE_LOGIT = 2.0**30


@dataclass(frozen=True)
class FusedHead:
    """A dense head, and what the model's forward does to its logits."""

    scale: float
    softcap: float | None

    def __str__(self) -> str:
        scaled = "" if self.scale == 1 else f", scaled by {self.scale:g}"
        capped = f", capped at {self.softcap:g}" if self.softcap else ""
        return f"the linear_cross_entropy op{scaled}{capped}"

    def at(self, temperature: float) -> "FusedHead":
        """The head whose logits are these, divided by a temperature."""
        return FusedHead(*at_temperature(self.scale, self.softcap, temperature))

    def losses(self, model: Any, run: Callable[[], Any], targets: Tensor, kernel: str | None) -> tuple[Any, Tensor]:
        """The output of `run`, in which the head is skipped, and each token's loss."""
        output, hidden = run_without_head(run)
        head: Any = output_head(model)
        x, weight = _input_and_weight(head, hidden)
        options: Any = {"scale": self.scale, "softcap": self.softcap, "implementation": kernel}
        options["int16"] = bool(INT16.own(model))
        rows = head_rows(model)
        if rows is None:
            return output, ops.linear_cross_entropy(x, weight, targets, bias=head.bias, **options)
        bias = None if head.bias is None else gathered(head.bias)
        columns = rows.columns(head, x, bias)
        return output, losses_with_columns(x, weight, targets, rows.tokens, columns, bias=bias, **options)

    def read_out(self, model: Any, run: Callable[[], Any], readout: Readout) -> tuple[Any, Any]:
        """The output of `run`, in which the head is skipped, and the readout's result."""
        output, hidden = run_without_head(run)
        head: Any = output_head(model)
        x, weight = _input_and_weight(head, hidden)
        weight = _whole(model, weight)
        bias = None if head.bias is None else _whole(model, head.bias)
        rows = head_rows(model)
        if rows is not None:
            weight = rows.in_head(head, weight)
        return output, readout(x, Head(weight, bias, self.scale, self.softcap))


class HeadProbe(NamedTuple):
    """For each use of a head, how it serves, or why it does not."""

    for_readout: FusedHead | str
    for_loss: FusedHead | str


def _input_and_weight(head: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    x = autocast(hidden)
    return head.as_head(x) if isinstance(head, LoraLinear) else (x, head.weight)


def _whole(model: Any, parameter: Tensor) -> Tensor:
    """All of a parameter. Without gradients it outlives the forward pass, after which FSDP2 frees what it gathered."""
    whole = gathered(parameter)
    if torch.is_grad_enabled():
        return whole
    is_fully_sharded = hasattr(model, "reshard")
    return whole.clone() if is_fully_sharded else whole.detach()


def probe(proxy: Any, input_ids: Tensor) -> HeadProbe:
    """The head's output is replaced by values that we choose, to see what the model makes of them."""
    found = _probe_logits(proxy, input_ids)
    if isinstance(found, str):
        return HeadProbe(found, found)
    head, output = found
    plain_loss = nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), input_ids[:, 1:].flatten())
    if not is_close(output.loss, plain_loss, 1e-6):
        return HeadProbe(head, "its loss is not the next token's cross-entropy alone")
    return HeadProbe(head, head)


def _probe_logits(proxy: Any, input_ids: Tensor) -> tuple[FusedHead, Any] | str:
    """The head and the model's output for the planted logits, or why the head is not plain."""
    head: Any = output_head(proxy)
    layout = None if head is None else layout_of(head)
    if layout is None or layout.transposed or set(layout.parameters) - {"weight", "bias"}:
        return "the head is not a dense linear layer"
    planted = 20 * torch.randn((*input_ids.shape, layout.out_features), dtype=torch.float32)
    planted[0, -1, :2] = torch.tensor([_SMALL_LOGIT, _HUGE_LOGIT])
    try:
        with torch.no_grad():
            proxy.train()  # In training mode, a model may add terms to its loss.
            with head.register_forward_hook(lambda *_: planted.clone()):
                output = proxy(input_ids=input_ids, labels=input_ids, use_cache=False)
            make_skippable(head)
            _, hidden = run_without_head(lambda: proxy(input_ids=input_ids, use_cache=False))
    except Exception as error:
        return f"the model fails without its logits ({summary(error)})"
    finally:
        proxy.eval()
    if output.logits.shape != planted.shape or hidden.shape[:-1] != input_ids.shape:
        return "the model reshapes its logits"
    scale, softcap = _scale_and_softcap(output.logits)
    expected = planted * scale if softcap is None else softcap * torch.tanh(planted * scale / softcap)
    if not is_close(expected[:, :-1], output.logits[:, :-1], 1e-5):
        return "the model does more to its logits than scale and soft-cap them"
    return FusedHead(scale, softcap), output


def _scale_and_softcap(logits: Tensor) -> tuple[float, float | None]:
    from_small, from_huge = logits[0, -1, :2]
    scale = float(f"{from_small / _SMALL_LOGIT:.7g}")
    limit = float(from_huge)
    softcap = limit if 0 < limit < 0.5 * scale * _HUGE_LOGIT else None
    if abs(scale - 1) < 1e-6:
        scale = 1.0
    return scale, softcap
