"""Calls a wrapper on text alone, which some families need help with, and on images."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from meshwright import UsageError
from meshwright.arrays.torch.host_copies import host_value
from meshwright.errors import summary
from meshwright.modules.torch import wrap_forward
from meshwright_layers.models.torch.proxy import is_close
from meshwright_layers.models.towers import Towers
from meshwright_layers.nn.documents import starts

_IGNORE_INDEX = -100
# Two rows that differ only in the last token, of ids past the usual special tokens.
_PROBE_ROWS = [[11, 12, 13, 14, 15, 16], [11, 12, 13, 14, 15, 17]]
_FLOATS_OF_TEXT = "inputs_embeds", "attention_mask", "num_items_in_batch"


def find_text_call(proxy: Any) -> Towers:
    """The plainest call in which a proxy model reads text, in training too, and if possible no token sees a later one.

    `Pretrained` refuses a model in which one does, by a finer probe.
    """
    errors = []
    not_causal = []
    for call in _candidate_calls(proxy):
        try:
            run_on_text(proxy.train(), call)
            logits = run_on_text(proxy.eval(), call).logits
        except Exception as error:
            errors.append(error)
            continue
        if is_close(logits[0, :-1], logits[1, :-1], 1e-3):
            return call
        not_causal.append(call)
    if not_causal:
        return not_causal[0]
    raise UsageError(
        f"{type(proxy).__name__} does not run on text alone ({summary(errors[0])}). Name a causal language model, or "
        "an image-text model that does."
    ) from errors[0]


def run_on_text(proxy: Any, call: Towers) -> Any:
    return _text_forward(call, proxy, proxy.forward, input_ids=torch.tensor(_PROBE_ROWS), use_cache=False)


def take_text(model: Any, towers: Towers) -> None:
    """Let the model be called with tokens alone."""
    if towers.text_types is not None or towers.text_module is not None:
        wrap_forward(model, partial(_text_forward, towers))


def take_images(model: Any, towers: Towers) -> None:
    """Let a prepared model be called with a processor's outputs beside `segment_ids`."""
    wrap_forward(model, partial(_image_forward, towers))


def _candidate_calls(proxy: Any) -> Iterator[Towers]:
    yield Towers()
    for name in inspect.signature(proxy.forward).parameters:
        if name.endswith("token_type_ids"):
            # 0 is text in most families. In those with a bidirectional prefix, 1 is the causal rest.
            yield from (Towers(text_types=(name, value)) for value in (0, 1))
    for path, child in proxy.named_children():
        if isinstance(child, GenerationMixin):
            yield Towers(text_module=path)


def _has_images(arguments: dict[str, Any]) -> bool:
    """Families name their inputs differently, but those of text are integers."""
    return any(
        name.startswith("pixel_values") or (isinstance(value, Tensor) and value.is_floating_point())
        for name, value in arguments.items()
        if value is not None and name not in _FLOATS_OF_TEXT
    )


def _text_forward(call: Towers, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    kwargs = dict(zip(inspect.signature(forward).parameters, args, strict=False), **kwargs) if args else kwargs
    if _has_images(kwargs):
        return forward(**kwargs)
    if call.text_module is not None:
        return model.get_submodule(call.text_module)(**kwargs)
    if call.text_types is not None and kwargs.get(call.text_types[0]) is None:
        name, value = call.text_types
        inputs = kwargs["inputs_embeds"] if kwargs.get("input_ids") is None else kwargs["input_ids"]
        kwargs[name] = inputs.new_full(inputs.shape[:2], value, dtype=torch.long)
    return forward(**kwargs)


def _image_forward(towers: Towers, model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only the model knows the positions and the mask of an image's tokens, so it is told no more than the padding."""
    if not _has_images(kwargs):
        return forward(*args, **kwargs)
    if not towers.takes_images:
        raise UsageError('This model was loaded for text, without its vision tower. Set model.vision = "frozen".')
    segment_ids = kwargs.pop("segment_ids", None)
    if segment_ids is None:
        return forward(*args, **kwargs)
    if kwargs.get("branch_ids") is not None or host_value(_has_a_later_start, segment_ids):
        raise UsageError("With images, a row can hold only one document, from its start. Give each its own row.")
    if kwargs.get("attention_mask") is not None:
        raise UsageError("segment_ids decides the mask, so it cannot come with attention_mask.")
    kwargs["attention_mask"] = (segment_ids != 0).long()
    if kwargs.get("labels") is not None:
        kwargs["labels"] = kwargs["labels"].masked_fill(segment_ids == 0, _IGNORE_INDEX)
    return forward(*args, **kwargs)


def _has_a_later_start(segment_ids: Tensor) -> Any:
    return (starts(segment_ids) & (segment_ids != 0))[:, 1:].any()
