"""The forward of a prepared transformers language model: packed documents, and a fused loss."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import UsageError
from meshwright.arrays.torch.host_copies import host_value
from meshwright.modules import output_head
from meshwright.modules.torch import wrap_forward
from meshwright.runtime.run import active
from meshwright_layers.keys import FINDINGS
from meshwright_layers.nn.documents import starts
from meshwright_layers.transforms.balance_loss.torch import balance_term
from meshwright_layers.transforms.swapping.torch import documents, head
from meshwright_layers.transforms.swapping.torch.masks import with_extras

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
    cannot_cache: str | None = None
    has_window: bool = False
    fused: head.FusedHead | None = None
    head_module: nn.Module | None = None
    kernel: str | None = None
    loss_function: Any = None


def install(model: Any, findings: Findings) -> None:
    FINDINGS.set(model, findings)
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
    findings: Findings = FINDINGS.of(model)
    if args:
        kwargs = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)
    if active.run is not None and active.run.length_shards > 1:
        segment_ids = _check_split_rows(segment_ids, kwargs)
    if model.training and getattr(getattr(model, "meshwright_attending", None), "forget", None):
        forward = partial(_forgetful, forward)
    if balanced := model.training and hasattr(model, "meshwright_balance"):
        kwargs["output_router_logits"] = True
    if segment_ids is not None:
        forward = _packed(model, forward, segment_ids, kwargs)
    if kwargs.get("output_attentions") and model.config._attn_implementation.startswith("meshwright"):
        raise UsageError("The attention op has no weights to output. Prepare the model with kernels.swap = false.")
    fused = findings.fused if findings.fused and _is_as_probed(model, findings) else None
    if targets is not None:
        if kwargs.get("labels") is not None:
            raise UsageError("Pass either labels or targets, not both.")
        run = partial(forward, **{"use_cache": False, **kwargs})
        if fused:
            output, losses = fused.losses(model, run, targets, findings.kernel)
        else:
            logits = (output := run()).logits.float().flatten(0, 1)
            losses = nn.functional.cross_entropy(logits, targets.flatten().long(), reduction="none").view(targets.shape)
        if not balanced:
            return losses
        counted = torch.ones_like(targets, dtype=torch.bool) if segment_ids is None else segment_ids != 0
        return losses + (targets >= 0) * balance_term(model, output.router_logits, counted)
    given = {name for name, value in kwargs.items() if value is not None}
    plain = (
        given <= _FUSABLE
        and kwargs.get("return_dict") is not False
        and not getattr(model.config, "output_router_logits", False)
    )
    if not (fused and model.training and "labels" in given and plain):
        output = forward(**kwargs)
        if model.training and "labels" in given and active.run is not None and active.run.batch_shards > 1:
            return _with_pooled_loss(output, kwargs)
        return output
    targets = nn.functional.pad(kwargs.pop("labels")[:, 1:], (0, 1), value=IGNORE)
    count = kwargs.pop("num_items_in_batch", None)
    output, losses = fused.losses(model, partial(forward, **kwargs), targets, findings.kernel)
    loss = _pooled_mean(losses.sum(), (targets != IGNORE).sum(), count)
    return type(output)(**{**output, "loss": loss, "logits": None})


def _forgetful(forward: Callable[..., Any], /, **kwargs: Any) -> Any:
    """All layers forget the same pairs."""
    with with_extras(forget_seed=int(torch.randint(2**31, (), device="cpu"))):
        return forward(**kwargs)


def _pooled_mean(total: Tensor, targets: Tensor, count: Any) -> Tensor:
    """Over the targets of all processes, or over `count`, which transformers' Trainer gives for all."""
    both = torch.stack([total, targets.to(total)])
    total, targets = both if active.run is None else active.run.all_reduce_sum(both)
    return total / (targets.detach() if count is None else torch.as_tensor(count))


def _with_pooled_loss(output: Any, kwargs: dict[str, Any]) -> Any:
    """The model's own loss is a mean over this process's targets, of which there may be none."""
    loss = output[0]
    count = kwargs.get("num_items_in_batch")
    targets = (kwargs["labels"][:, 1:] != IGNORE).sum()
    loss = _pooled_mean(torch.where(targets > 0, loss, 0) * (targets if count is None else count), targets, count)
    return (loss, *output[1:]) if isinstance(output, tuple) else type(output)(**{**output, "loss": loss})


def _check_split_rows(segment_ids: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    """Under sp, positions and masks come from the segments of all parts of a row."""
    for name in ("labels", "attention_mask", "position_ids", "use_cache", "cache", "past_key_values"):
        if kwargs.get(name) is not None and kwargs[name] is not False:
            raise UsageError(
                f"Under mesh.sp a process has only part of each row, so the model cannot take {name}. "
                "Pass segment_ids and targets, split by run.shard_batch."
            )
    x = kwargs["inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"]
    return x.new_ones(x.shape[:2], dtype=torch.long) if segment_ids is None else segment_ids


def _is_as_probed(model: Any, findings: Findings) -> bool:
    """An adapter on the head, a hook on its output or another loss function all need the real logits."""
    module: Any = output_head(model)
    return (
        not module._forward_hooks and module is findings.head_module and model.loss_function is findings.loss_function
    )


def _packed(model: Any, forward: Callable[..., Any], segment_ids: Tensor, kwargs: dict[str, Any]) -> Any:
    """The forward that honours these segments. It also edits `kwargs` to suit."""
    for name in ("attention_mask", "position_ids", "use_cache"):
        if (value := kwargs.pop(name, None)) is not None and value is not False:
            raise UsageError(f"segment_ids decides the mask and the positions, so it cannot come with {name}.")
    findings: Findings = FINDINGS.of(model)
    kwargs["use_cache"] = False
    if kwargs.get("labels") is not None:
        kwargs["labels"] = kwargs["labels"].masked_fill(starts(segment_ids) | (segment_ids == 0), IGNORE)
    if findings.cannot_pack is None:
        return partial(documents.call_packed, model, forward, segment_ids)
    if host_value(lambda ids: (starts(ids) & (ids != 0))[:, 1:].any(), segment_ids):
        raise UsageError(
            f"This model cannot take packed rows, because {findings.cannot_pack}. Give each document its own row."
        )
    return forward  # Padding after the only document cannot reach it.
