"""The JAX backend of models. transformers has no JAX models, so the model is our decoder."""

from dataclasses import replace
from typing import Any

import numpy as np

from meshwright.modules import LABELS, submodule
from meshwright.runtime.seeds import generator
from meshwright_layers.jax import LayerNorm
from meshwright_layers.models import Blueprint
from meshwright_layers.models.jax import head
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.models.jax.families import read_config
from meshwright_layers.models.jax.files import FileMapper
from meshwright_layers.models.jax.tables import Embedding
from meshwright_layers.models.random_init import COMPUTED, RandomInit


def build(config: Any, seed: int, trust_remote_code: bool, labels: tuple[str, ...] | None = None) -> Blueprint:
    """The decoder that a transformers config describes, without weights."""
    return _blueprint(Decoder(read_config(config), seed, labels))


def regrouped(blueprint: Blueprint, groups: tuple[int, ...]) -> Blueprint:
    """The same decoder, built again so that two layers share a stack only if their numbers in `groups` are equal."""
    model = blueprint.model
    layers = tuple(replace(layer, group=group) for layer, group in zip(model.config.layers, groups, strict=True))
    return _blueprint(Decoder(replace(model.config, layers=layers), model.seed, LABELS.own(model)))


def for_stages(blueprint: Blueprint, stages: int) -> Blueprint:
    """The same decoder, built again with stacks that so many stages divide."""
    model = blueprint.model
    return _blueprint(Decoder(replace(model.config, stages=stages), model.seed, LABELS.own(model)))


def _blueprint(model: Decoder) -> Blueprint:
    return Blueprint(model, dict(model.tensors), FileMapper(model))


def initial_values(model: Decoder, seed: int) -> dict[str, RandomInit]:
    """How transformers initializes each tensor of these families, by the checkpoint's names."""
    state = model.state_map()
    tensors = [(name, path, shape) for path, full in model.tensors for name, shape in state.shapes(path, full).items()]
    tensors.sort(key=lambda tensor: _natural_order(tensor[0]))
    random = generator(seed, COMPUTED)
    return {name: _random_init(model, path, shape, random) for name, path, shape in tensors}


def _natural_order(name: str) -> list[str]:
    """A key by which layer 10 comes after layer 9."""
    return [part.zfill(8) if part.isdigit() else part for part in name.split(".")]


def _random_init(model: Decoder, path: str, shape: tuple[int, ...], random: np.random.Generator) -> RandomInit:
    config = model.config
    module_path, _, role = path.rpartition(".")
    module = submodule(model, module_path)
    if role not in ("weight", "bias") and hasattr(module, "initial_value"):
        return RandomInit(shape, module.initial_value(role, random))
    if role == "bias" and not module_path.endswith("router"):
        return RandomInit(shape)
    if isinstance(module, LayerNorm):
        return RandomInit(shape, mean=0.0 if module.zero_centered else 1.0)
    std = config.initial_std
    if config.model_type == "gpt2" and module_path.endswith((".o", ".down")):
        std /= (2 * config.depth) ** 0.5  # GPT-2 scales down the layers that add to the residual stream.
    is_by_token = isinstance(module, Embedding) and module_path != "positions"
    return RandomInit(shape, std=std, zero_row=config.padding_id if is_by_token else None)


def cannot_pack(model: Decoder) -> None:
    return None


def cannot_share_prefix(model: Decoder) -> str | None:
    return model.cannot_share_prefix()


def cannot_read_out(model: Decoder) -> str | None:
    return head.cannot_read_out(model)


def sees_future(model: Decoder) -> bool:
    return False
