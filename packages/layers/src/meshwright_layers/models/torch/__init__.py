"""The PyTorch backend of models. The model is the one that transformers builds."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification

from meshwright import StateMap, UsageError
from meshwright.errors import summary
from meshwright.modules import LABELS
from meshwright.modules.torch import assign
from meshwright_layers.keys import FINDINGS
from meshwright_layers.models import Blueprint, Conversion, Shapes
from meshwright_layers.models.random_init import RandomInit
from meshwright_layers.models.torch.conversions import LoadingRules
from meshwright_layers.models.torch.experts import unfuse, unfuse_pieces
from meshwright_layers.models.torch.initializers import trace_initializers
from meshwright_layers.models.torch.scorer import score_every_token
from meshwright_layers.models.torch.towers import unload
from meshwright_layers.models.torch.wrapper_calls import take_text
from meshwright_layers.models.towers import TOWERS, Towers, is_within


def build(
    config: Any,
    seed: int,
    trust_remote_code: bool,
    labels: tuple[str, ...] | None = None,
    *,
    as_wrapper: bool = False,
    is_text_of_wrapper: bool = False,
) -> Blueprint:
    """The language model or wrapper that a config describes, or with `labels` its scorer, on the meta device."""
    auto: Any = AutoModelForImageTextToText if as_wrapper else AutoModelForCausalLM
    if labels is not None:
        auto = AutoModelForSequenceClassification
    kind = "causal language model" if labels is None else "sequence classifier"
    try:
        with torch.device("meta"):
            model = auto.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (ValueError, ImportError) as error:
        raise UsageError(
            f"transformers cannot build a {kind} of type {config.model_type!r} "
            f"({summary(error)}). Name a decoder-only model."
        ) from error
    if labels is not None:
        score_every_token(model)
        LABELS.set(model, labels)
    _compute_buffers(model)
    relate = partial(_relate, model, LoadingRules.of(model), _shapes(model))
    unfuse(model, is_text_of_wrapper=is_text_of_wrapper)
    return Blueprint(
        model,
        _shapes(model),
        map_files=lambda files: unfuse_pieces(model, relate(files)[0]),
        conversions=lambda files: relate(files)[1],
    )


def without_towers(wrapper: Blueprint, towers: Towers) -> Blueprint:
    """The same model, changed so that it reads text, and without the towers that are to be absent."""
    model = wrapper.model
    unload(model, towers.absent)
    take_text(model, towers)
    TOWERS.set(model, towers)
    return replace(wrapper, shapes=_shapes(model))


def _relate(
    model: Any, rules: LoadingRules, fused_shapes: Shapes, files: Shapes
) -> tuple[StateMap, Sequence[Conversion]]:
    absent = (TOWERS.get(model) or Towers()).absent
    live = {path: shape for path, shape in fused_shapes.items() if not is_within(path, absent)}
    return rules.relate(live, files)


def _compute_buffers(model: Any) -> None:
    """Buffers such as rotary frequencies are in no file: the model's initializers compute them."""
    for path, buffer in list(model.named_buffers()):
        if buffer.is_meta:
            assign(model, path, torch.zeros_like(buffer, device="cpu"))
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        model.initialize_weights()


def _shapes(model: Any) -> Shapes:
    return {path: tuple(value.shape) for path, value in model.state_dict().items()}


def initial_values(model: Any, seed: int) -> dict[str, RandomInit]:
    """How transformers initializes each tensor, by the checkpoint's names."""
    return trace_initializers(model, seed)


def cannot_pack(model: Any) -> str | None:
    reason: str | None = FINDINGS.of(model).cannot_pack
    return reason


def cannot_share_prefix(model: Any) -> str | None:
    return FINDINGS.of(model).cannot_share_prefix


def cannot_read_out(model: Any) -> str | None:
    return FINDINGS.of(model).cannot_read_out(model)


def sees_future(model: Any) -> bool:
    return bool(FINDINGS.of(model).sees_future)


def load_buffer(model: Any, path: str, value: torch.Tensor) -> None:
    assign(model, path, value.to(model.get_buffer(path)))
