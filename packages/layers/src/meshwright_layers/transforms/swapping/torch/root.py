"""The forward of a prepared transformers language model: packed documents, shared prefixes, and its outputs."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import UsageError
from meshwright.arrays.torch.host_copies import host_value
from meshwright.modules.keys import FUSED_LINEAR
from meshwright.modules.torch import wrap_forward
from meshwright.runtime.run import active
from meshwright_layers.keys import FINDINGS
from meshwright_layers.models import calls
from meshwright_layers.models.context import fixed_rotary_length
from meshwright_layers.nn.documents import starts, without_padding
from meshwright_layers.nn.heads import Readout
from meshwright_layers.transforms.balance_loss.torch import BALANCE_WEIGHT, weighted_balance_loss
from meshwright_layers.transforms.swapping.torch import documents, head
from meshwright_layers.transforms.swapping.torch.attention import ATTENTION_SETTINGS
from meshwright_layers.transforms.swapping.torch.findings import Findings
from meshwright_layers.transforms.swapping.torch.masks import Branches, with_extras

_IGNORE_INDEX = -100
_COLUMNS = "segment_ids", "branch_ids", "positions"
# With any other argument the loss may be another one, so the model computes it itself.
_FUSABLE_ARGUMENTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "use_cache", "output_hidden_states"),
    *("labels", "num_items_in_batch", "return_dict"),
}


def install(model: Any, findings: Findings) -> None:
    FINDINGS.set(model, findings)
    wrap_forward(model, _forward)
    # transformers' Trainer drops any column that the signature does not name.
    signature = inspect.signature(model.forward)
    columns = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _COLUMNS]
    added = [column for column in columns if column.name not in signature.parameters]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda parameter: parameter.kind)
    model.forward.__signature__ = signature.replace(parameters=parameters)


def _forward(
    model: Any,
    forward: Callable[..., Any],
    /,
    *args: Any,
    segment_ids: Tensor | None = None,
    branch_ids: Tensor | None = None,
    positions: Tensor | None = None,
    targets: Tensor | None = None,
    temperature: float = 1.0,
    readout: Readout | None = None,
    scores: bool = False,
    return_balance_loss: bool = False,
    **kwargs: Any,
) -> Any:
    """The model's own forward, with the arguments of the JAX decoder, whose `__call__` describes them.

    With `labels`, in training mode, the output has a loss but no logits.
    """
    calls.check_branches(segment_ids, branch_ids, positions)
    calls.check_outputs(model, targets, readout, scores=scores, return_balance_loss=return_balance_loss)
    calls.check_temperature(temperature, targets)
    if args:
        kwargs = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs)
    if active.run is not None and active.run.length_shards > 1:
        segment_ids = _sequence_parallel_segments(segment_ids, kwargs)
    if model.training and _is_forgetful(model):
        forward = partial(_forgetful_forward, forward)
    if _adds_balance_loss(model):
        kwargs["output_router_logits"] = True
    if segment_ids is not None:
        branches = _checked_branches(model, branch_ids, positions, kwargs)
        forward = _packed_forward(model, forward, segment_ids, branches, kwargs)
    if kwargs.get("output_attentions") and model.config._attn_implementation.startswith("meshwright"):
        raise UsageError("The attention op has no weights to output. Prepare the model with kernels.swap = false.")
    if targets is None and readout is None and not scores:
        if model.training and kwargs.get("labels") is not None:
            return _output_with_training_loss(model, forward, kwargs)
        return forward(**kwargs)

    if kwargs.get("labels") is not None:
        raise UsageError("Pass either labels or targets, not both. Nor do labels go with readout or scores.")
    run = partial(forward, **{"use_cache": False, **kwargs})
    if FUSED_LINEAR.own(model) and targets is not None and segment_ids is not None:
        run = partial(_run_without_padding, model, run, segment_ids)
    if scores:
        output = run()
        result = output.logits
    elif readout is not None:
        output, result = _read_out(model, run, readout)
    else:
        output, result = _token_losses(model, run, targets, temperature)
    if return_balance_loss:
        return result, _balance_loss(model, output, segment_ids)
    if targets is None or not _adds_balance_loss(model):
        return result
    return result + (targets >= 0) * _balance_loss(model, output, segment_ids)


def _run_without_padding(model: Any, run: Callable[[], Any], segment_ids: Tensor) -> Any:
    def zero_padding(module: Any, args: Any, output: Any) -> Any:
        has_a_row_per_token = isinstance(output, Tensor) and output.shape[:-1] == segment_ids.shape
        return without_padding(output, segment_ids) if has_a_row_per_token else output

    with model.get_input_embeddings().register_forward_hook(zero_padding):
        return run()


def _token_losses(model: Any, run: Callable[[], Any], targets: Any, temperature: float) -> tuple[Any, Tensor]:
    """The output of `run`, and each token's loss."""
    fused_head = _usable_fused_head(model)
    if fused_head is not None:
        return fused_head.at(temperature).losses(model, run, targets, FINDINGS.of(model).loss_kernel)
    output = run()
    logits = output.logits.float().flatten(0, 1)
    if temperature != 1:
        logits = logits / temperature
    return output, nn.functional.cross_entropy(logits, targets.flatten().long(), reduction="none").view(targets.shape)


def _read_out(model: Any, run: Callable[[], Any], readout: Readout) -> tuple[Any, Any]:
    findings = FINDINGS.of(model)
    if reason := findings.cannot_read_out(model):
        raise calls.readout_error(reason)
    assert not isinstance(findings.plain_head, str)
    return findings.plain_head.read_out(model, run, readout)


def _balance_loss(model: Any, output: Any, segment_ids: Tensor | None) -> Any:
    """The experts' weighted balance loss, or None."""
    if not _adds_balance_loss(model):
        return None
    is_counted = torch.ones_like(output.logits[..., 0], dtype=torch.bool) if segment_ids is None else segment_ids != 0
    return weighted_balance_loss(model, output.router_logits, is_counted)


def _output_with_training_loss(model: Any, forward: Callable[..., Any], kwargs: dict[str, Any]) -> Any:
    """The output of a call with `labels`. Its loss is a mean over the targets of all processes."""
    fused_head = _usable_fused_head(model)
    if fused_head is None or not _is_fusable_call(model, kwargs):
        output = forward(**kwargs)
        if active.run is not None and active.run.batch_shards > 1:
            return _with_global_loss(output, kwargs)
        return output
    targets = nn.functional.pad(kwargs.pop("labels")[:, 1:], (0, 1), value=_IGNORE_INDEX)
    global_count = kwargs.pop("num_items_in_batch", None)
    output, losses = fused_head.losses(model, partial(forward, **kwargs), targets, FINDINGS.of(model).loss_kernel)
    loss = _global_mean(losses.sum(), (targets != _IGNORE_INDEX).sum(), global_count)
    return type(output)(**{**output, "loss": loss, "logits": None})


def _is_fusable_call(model: Any, kwargs: dict[str, Any]) -> bool:
    given = {name for name, value in kwargs.items() if value is not None}
    return (
        given <= _FUSABLE_ARGUMENTS
        and kwargs.get("return_dict") is not False
        and not getattr(model.config, "output_router_logits", False)
    )


def _usable_fused_head(model: Any) -> head.FusedHead | None:
    """A quantized head, a hook on its output or another loss function all need the real logits."""
    findings = FINDINGS.of(model)
    if findings.fused_head is None:
        return None
    is_as_probed = findings.cannot_read_out(model) is None and model.loss_function is findings.loss_function
    return findings.fused_head if is_as_probed else None


def _adds_balance_loss(model: Any) -> bool:
    return model.training and BALANCE_WEIGHT.get(model) is not None


def _is_forgetful(model: Any) -> bool:
    settings = ATTENTION_SETTINGS.get(model)
    return settings is not None and settings.forget is not None


def _forgetful_forward(forward: Callable[..., Any], /, **kwargs: Any) -> Any:
    """One seed for the whole pass, so that all layers forget the same pairs."""
    with with_extras(forget_seed=int(torch.randint(2**31, (), device="cpu"))):
        return forward(**kwargs)


def _global_mean(loss_sum: Tensor, count: Tensor, global_count: Any) -> Tensor:
    """All-reduce a summed loss and its count of targets, and divide. transformers' Trainer gives the `global_count`."""
    sums = torch.stack([loss_sum, count.to(loss_sum)])
    if active.run is not None:
        sums = active.run.all_reduce_sum(sums)
    loss_sum, count = sums
    return loss_sum / (count.detach() if global_count is None else torch.as_tensor(global_count))


def _with_global_loss(output: Any, kwargs: dict[str, Any]) -> Any:
    """The model's own loss is a mean over this process's targets, of which there may be none."""
    local_loss = output[0]
    global_count = kwargs.get("num_items_in_batch")
    count = (kwargs["labels"][:, 1:] != _IGNORE_INDEX).sum()
    divisor = count if global_count is None else global_count
    loss = _global_mean(torch.where(count > 0, local_loss, 0) * divisor, count, global_count)
    if isinstance(output, tuple):
        return (loss, *output[1:])
    return type(output)(**{**output, "loss": loss})


def _sequence_parallel_segments(segment_ids: Tensor | None, kwargs: dict[str, Any]) -> Tensor:
    """Under sp, positions and masks come from the segment ids of all shards. So this makes them, if none are given."""
    for name in ("labels", "attention_mask", "position_ids", "use_cache", "cache", "past_key_values"):
        if _is_given(kwargs.get(name)):
            raise UsageError(
                f"Under mesh.sp a process has only part of each row, so the model cannot take {name}. "
                "Pass segment_ids and targets, split by run.shard_batch."
            )
    inputs = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
    return inputs.new_ones(inputs.shape[:2], dtype=torch.long) if segment_ids is None else segment_ids


def _checked_branches(
    model: Any, branch_ids: Tensor | None, positions: Tensor | None, kwargs: dict[str, Any]
) -> Branches | None:
    if branch_ids is None or positions is None:
        return None
    if reason := FINDINGS.of(model).cannot_share_prefix:
        raise calls.prefix_error(reason)
    if kwargs.get("labels") is not None:
        raise UsageError("labels are shifted along the row, and would cross from one answer to the next. Pass targets.")
    limit = fixed_rotary_length(model.config.get_text_config())
    if limit < math.inf and host_value(torch.any, calls.answers_beyond(limit, branch_ids, positions)):
        raise calls.prefix_error(calls.rotary_obstacle(limit))
    return Branches(branch_ids, positions)


def _packed_forward(
    model: Any, forward: Callable[..., Any], segment_ids: Tensor, branches: Branches | None, kwargs: dict[str, Any]
) -> Any:
    """The forward that honours these segments. It also edits `kwargs` to suit."""
    for name in ("attention_mask", "position_ids", "use_cache"):
        if _is_given(kwargs.pop(name, None)):
            raise UsageError(f"segment_ids decides the mask and the positions, so it cannot come with {name}.")
    kwargs["use_cache"] = False
    if kwargs.get("labels") is not None:
        kwargs["labels"] = kwargs["labels"].masked_fill(starts(segment_ids) | (segment_ids == 0), _IGNORE_INDEX)
    cannot_pack = FINDINGS.of(model).cannot_pack
    if cannot_pack is None:
        return partial(documents.call_packed, model, forward, segment_ids, branches)
    if host_value(_has_a_later_document, segment_ids):
        raise UsageError(f"This model cannot take packed rows, because {cannot_pack}. Give each document its own row.")
    return forward  # Padding after the only document cannot reach it.


def _has_a_later_document(segment_ids: Tensor) -> Any:
    starts_document = starts(segment_ids) & (segment_ids != 0)
    return starts_document[:, 1:].any()


def _is_given(argument: Any) -> bool:
    return argument is not None and argument is not False
