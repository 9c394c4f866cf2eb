"""Probes a transformers language model as a whole, and gives its forward packing and a fused loss."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import logging

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.modules import output_head
from meshwright.modules.torch import wrap_forward
from meshwright_layers.options import KernelOptions
from meshwright_layers.swapping import Swap
from meshwright_layers.swapping.torch import attention, documents, head
from meshwright_layers.swapping.torch.twin import twin_of

IGNORE = -100
# With any other argument the loss may be another one, so the model computes it itself.
_FUSABLE = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "output_hidden_states"),
    *("labels", "num_items_in_batch", "return_dict"),
}


@dataclass(frozen=True)
class Findings:
    """What the probes showed. The prepared model keeps it as `meshwright_findings`."""

    cannot_pack: str | None
    sees_future: bool = False
    fused: head.FusedHead | None = None
    head_module: nn.Module | None = None
    kernel: str | None = None
    loss_function: Any = None


def find_swaps(model: Any, kernels: KernelOptions) -> list[Swap]:
    with _quiet():
        no_attention, fused, cannot_pack, sees_future = _probe(model, swap=kernels.swap)
    head_module: Any = output_head(model)
    head_name = next((name for name, module in model.named_modules() if module is head_module), "")
    if no_attention:
        swaps = [Swap("", "attention", f"attention, because {no_attention}")]
    else:
        swaps = [Swap("", "attention", "the attention op", partial(attention.use_op, model, kernels.attention))]
    findings = Findings(cannot_pack, sees_future)
    if isinstance(fused, str):
        swaps.append(Swap(head_name, "linear_cross_entropy", fused))
    else:
        findings = replace(
            findings,
            fused=fused,
            head_module=head_module,
            loss_function=model.loss_function,
            kernel=kernels.linear_cross_entropy,
        )
        swaps.append(Swap(head_name, "linear_cross_entropy", str(fused), partial(head.make_skippable, head_module)))
    swaps.append(Swap("", None, "forward takes segment_ids and targets", partial(_install, model, findings)))
    return [*swaps, Swap("", None, f"packing, because {cannot_pack}")] if cannot_pack else swaps


def _probe(model: Any, *, swap: bool) -> tuple[str | None, head.FusedHead | str, str | None, bool]:
    """Why not the attention op; the fused head, or why not; why not packing; whether it sees the future."""
    try:
        vocab = model.get_input_embeddings().weight.shape[0]
        input_ids = 3 + torch.randint(max(1, min(100, vocab - 3)), (2, 16))  # Past the usual special tokens.
        twin = _runnable_twin(model, input_ids)
    except Exception as error:
        reason = f"it does not run on synthetic weights ({summary(error)})"
        return reason, reason, reason, False
    no_attention = attention.probe(twin, input_ids) if swap else "kernels.swap is off"
    fused = head.probe(twin, input_ids) if swap else "kernels.swap is off"
    cannot_pack = documents.probe_packing(twin, input_ids)
    return no_attention, fused, cannot_pack, documents.sees_future(twin, input_ids)


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' warnings about the twin would only confuse."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _runnable_twin(model: Any, input_ids: Tensor) -> Any:
    twin = twin_of(model).eval()
    if twin.config._attn_implementation not in ("eager", "sdpa"):
        twin.set_attn_implementation("eager")
    twin.set_experts_implementation("eager")  # The grouped products need real strides.
    with torch.no_grad():
        if not twin(input_ids=input_ids, use_cache=False).logits.isfinite().all():
            raise FloatingPointError("its logits are not finite")
    return twin


def _install(model: Any, findings: Findings) -> None:
    model.meshwright_findings = findings
    wrap_forward(model, _forward)
    # transformers' Trainer drops any column that the signature does not name.
    signature = inspect.signature(model.forward)
    added = inspect.Parameter("segment_ids", inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), added], key=lambda parameter: parameter.kind)
    model.forward.__signature__ = signature.replace(parameters=parameters)


def _forward(
    model: Any,
    forward: Callable[..., Any],
    /,
    *args: Any,
    segment_ids: Tensor | None = None,
    targets: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """The model's own forward, with two more arguments.

    `segment_ids` marks packed documents, with 0 for the padding after them. With `targets`, the token
    that should follow each position or -100, the result is each position's loss. With `labels`, in
    training mode, the output has a loss but no logits.
    """
    findings: Findings = model.meshwright_findings
    if args:
        kwargs = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)
    if segment_ids is not None:
        forward = _packed(findings, forward, segment_ids, kwargs)
    if kwargs.get("output_attentions") and model.config._attn_implementation.startswith("meshwright"):
        raise UsageError("The attention op has no weights to output. Prepare the model with kernels.swap = false.")
    fused = findings.fused if findings.fused and _is_as_probed(model, findings) else None
    if targets is not None:
        if kwargs.get("labels") is not None:
            raise UsageError("Pass either labels or targets, not both.")
        run = partial(forward, **{"use_cache": False, **kwargs})
        if fused:
            return fused.losses(findings.head_module, run, targets, findings.kernel)[1]
        logits = run().logits.float().flatten(0, 1)
        return nn.functional.cross_entropy(logits, targets.flatten().long(), reduction="none").view(targets.shape)
    given = {name for name, value in kwargs.items() if value is not None}
    plain = (
        given <= _FUSABLE
        and kwargs.get("return_dict") is not False
        and not getattr(model.config, "output_router_logits", False)
    )
    if not (fused and model.training and "labels" in given and plain):
        return forward(**kwargs)
    targets = nn.functional.pad(kwargs.pop("labels")[:, 1:], (0, 1), value=IGNORE)
    count = kwargs.pop("num_items_in_batch", None)
    output, losses = fused.losses(findings.head_module, partial(forward, **kwargs), targets, findings.kernel)
    loss = losses.sum() / ((targets != IGNORE).sum() if count is None else count)
    return type(output)(**{**output, "loss": loss, "logits": None})


def _is_as_probed(model: Any, findings: Findings) -> bool:
    """An adapter on the head, a hook on its output or another loss function all need the real logits."""
    module: Any = output_head(model)
    return (
        not module._forward_hooks and module is findings.head_module and model.loss_function is findings.loss_function
    )


def _packed(findings: Findings, forward: Callable[..., Any], segment_ids: Tensor, kwargs: dict[str, Any]) -> Any:
    """The forward that honours these segments. It also edits `kwargs` to suit."""
    for name in ("attention_mask", "position_ids", "use_cache"):
        if (value := kwargs.pop(name, None)) is not None and value is not False:
            raise UsageError(f"segment_ids decides the mask and the positions, so it cannot come with {name}.")
    kwargs["use_cache"] = False
    first = documents.starts(segment_ids)
    if kwargs.get("labels") is not None:
        kwargs["labels"] = kwargs["labels"].masked_fill(first | (segment_ids == 0), IGNORE)
    if findings.cannot_pack is None:
        return partial(documents.call_packed, forward, segment_ids)
    if (first & (segment_ids != 0))[:, 1:].any():
        raise UsageError(
            f"This model cannot take packed rows, because {findings.cannot_pack}. Give each document its own row."
        )
    return forward  # Padding after the only document cannot reach it.
