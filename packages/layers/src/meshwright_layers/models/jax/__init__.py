"""transformers has no JAX models, so in JAX the model is our decoder."""

from dataclasses import replace
from typing import Any

from meshwright import StateMap
from meshwright.modules.jax import parameters
from meshwright.state_map import Piece
from meshwright_layers.models import Blueprint, Shapes
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.models.jax.families import read_config
from meshwright_layers.models.random_init import RandomInit


def build(config: Any, seed: int, trust_remote_code: bool) -> Blueprint:
    model = Decoder(read_config(config), seed)
    own = model.state_map().pieces

    def map_files(files: Shapes) -> StateMap:
        pieces = []
        for piece in own:
            # A checkpoint saved without its head, as GPT-2's is, lacks the first part of each name.
            names = (piece.name, piece.name.partition(".")[2])
            pieces += [replace(piece, name=name) for name in names if name in files][:1]
        if model.config.tied and "lm_head.weight" in files:
            pieces.append(Piece("lm_head.weight", "embed.weight"))
        # A stack that lacks a layer is left out whole, and so reported as missing.
        found = StateMap(pieces)
        short = {
            live for live, wanted in StateMap(own).by_live.items() if len(found.by_live.get(live, ())) < len(wanted)
        }
        return StateMap(piece for piece in pieces if piece.live not in short)

    return Blueprint(model, {path: item.value.shape for path, item in parameters(model).items()}, map_files)


def initial_values(model: Decoder, seed: int) -> dict[str, RandomInit]:
    """How transformers starts each tensor of these families."""
    config = model.config
    state = model.state_map()
    found = {}
    for path, item in parameters(model).items():
        module, _, role = path.rpartition(".")
        for name, shape in state.shapes(path, item.value.shape).items():
            if role == "bias" or module.endswith("norm"):
                found[name] = RandomInit(shape, float(role == "weight" and not config.zero_centered))
                continue
            # GPT-2 scales down the layers that add to the residual stream.
            adds = config.model_type == "gpt2" and module.endswith((".o", ".down"))
            std = config.initial_std / (2 * config.depth) ** 0.5 if adds else config.initial_std
            found[name] = RandomInit(shape, std=std, zero_row=config.padding_id if module == "embed" else None)
    return found


def cannot_pack(model: Decoder) -> None:
    return None


def sees_future(model: Decoder) -> bool:
    return False
