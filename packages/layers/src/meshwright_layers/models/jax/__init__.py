"""The JAX backend of models. transformers has no JAX models, so the model is our decoder."""

from dataclasses import replace
from functools import partial
from typing import Any

from meshwright import StateMap
from meshwright.modules.jax import parameters
from meshwright.state_map import Piece
from meshwright_layers.models import Blueprint, Shapes
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.models.jax.families import DecoderConfig, read_config
from meshwright_layers.models.random_init import RandomInit


def build(config: Any, seed: int, trust_remote_code: bool, labels: tuple[str, ...] | None = None) -> Blueprint:
    """The decoder that a transformers config describes, without weights."""
    model = Decoder(read_config(config), seed, labels)
    shapes = {path: parameter.value.shape for path, parameter in parameters(model).items()}
    return Blueprint(model, shapes, partial(_map_files, model.state_map(), model.config.tied))


def _map_files(expected: StateMap, is_tied: bool, files: Shapes) -> StateMap:
    """The pieces of the decoder's own map that a checkpoint has, under the names that they have there."""
    pieces = []
    for piece in expected.pieces:
        # A checkpoint saved without its head, as GPT-2's is, lacks the first part of each name.
        headless_name = piece.name.partition(".")[2]
        if piece.name in files:
            pieces.append(piece)
        elif headless_name in files:
            pieces.append(replace(piece, name=headless_name))
    if is_tied and "lm_head.weight" in files:
        pieces.append(Piece("lm_head.weight", "embed.weight"))
    # A stack that lacks a layer is left out altogether, and so reported as missing.
    present = StateMap(pieces).by_live
    incomplete = {live for live, needed in expected.by_live.items() if len(present.get(live, ())) < len(needed)}
    return StateMap(piece for piece in pieces if piece.live not in incomplete)


def initial_values(model: Decoder, seed: int) -> dict[str, RandomInit]:
    """How transformers initializes each tensor of these families, by the checkpoint's names."""
    state = model.state_map()
    return {
        name: _random_init(model.config, path, shape)
        for path, parameter in parameters(model).items()
        for name, shape in state.shapes(path, parameter.value.shape).items()
    }


def _random_init(config: DecoderConfig, path: str, shape: tuple[int, ...]) -> RandomInit:
    module, _, role = path.rpartition(".")
    if role == "bias":
        return RandomInit(shape)
    if module.endswith("norm"):
        return RandomInit(shape, mean=0.0 if config.zero_centered else 1.0)
    std = config.initial_std
    if config.model_type == "gpt2" and module.endswith((".o", ".down")):
        std /= (2 * config.depth) ** 0.5  # GPT-2 scales down the layers that add to the residual stream.
    return RandomInit(shape, std=std, zero_row=config.padding_id if module == "embed" else None)


def cannot_pack(model: Decoder) -> None:
    return None


def cannot_share_prefix(model: Decoder) -> None:
    return None


def cannot_read_out(model: Decoder) -> str | None:
    return model.cannot_read_out()


def sees_future(model: Decoder) -> bool:
    return False
