"""transformers has no JAX models, so in JAX the model is our decoder."""

from dataclasses import replace
from typing import Any

from meshwright import StateMap
from meshwright.modules.jax import parameters
from meshwright.state_map import Piece
from meshwright_layers.architectures import Blueprint, Shapes
from meshwright_layers.architectures.jax.decoder import Decoder
from meshwright_layers.architectures.jax.families import read_config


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


def cannot_pack(model: Decoder) -> None:
    return None


def sees_future(model: Decoder) -> bool:
    return False
