"""Finds the decoder's tensors in a checkpoint, which may have older names for them, or its experts fused."""

import re
from dataclasses import replace

from meshwright import StateMap
from meshwright.state_map import Piece
from meshwright_layers.models import Shapes
from meshwright_layers.models.jax.decoder import HEAD_NAME, Decoder

# What else the names may begin with: in a wrapper, in its older files, and in a model that was saved without its head.
_PREFIXES = ("model.language_model.", "language_model.model.", "model.language_model.model.", "model.", "")
_OF_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+\.weight")


class FileMapper:
    """From the shapes of a checkpoint's tensors to the pieces of a decoder's own map that it has, as it has them."""

    def __init__(self, model: Decoder) -> None:
        self._expected = model.state_map()
        self._shapes = dict(model.tensors)
        self._prefix = f"{model.config.prefix}."
        self._is_tied = model.config.tied

    def __call__(self, files: Shapes) -> StateMap:
        pieces = []
        for needed in self._expected.by_live.values():
            # A stack that lacks a layer is left out altogether, and so reported as missing.
            found = [self._in_files(piece, files) for piece in needed]
            if None in found and _OF_ONE_EXPERT.fullmatch(needed[0].name):
                found = [self._in_fused_tensor(piece, files) for piece in needed if piece.at[-1] == 0]
            if None not in found:
                pieces += [piece for piece in found if piece is not None]
        if self._is_tied and (head := self._stored_name(f"{HEAD_NAME}.weight", files)):
            pieces.append(Piece(head, "embed.weight"))
        return StateMap(pieces)

    def _stored_name(self, name: str, files: Shapes) -> str | None:
        if name.startswith(self._prefix):
            others = [prefix + name.removeprefix(self._prefix) for prefix in _PREFIXES]
        else:
            others = [f"language_model.{name}"]
        return next((candidate for candidate in (name, *others) if candidate in files), None)

    def _in_files(self, piece: Piece, files: Shapes) -> Piece | None:
        name = self._stored_name(piece.name, files)
        if name is None:
            return None
        shape = self._shapes[piece.live][len(piece.at) :]
        # Qwen3-VL's fused experts are stored either way round.
        is_swapped = len(shape) == 3 and files[name] != shape and files[name] == (shape[0], shape[2], shape[1])
        return replace(piece, name=name, transposed=piece.transposed or is_swapped)

    def _in_fused_tensor(self, first_expert: Piece, files: Shapes) -> Piece | None:
        """A layer's stack of gate, up or down layers, in a file that has `gate_up_proj` and `down_proj`."""
        experts = _OF_ONE_EXPERT.sub(r"\1", first_expert.name)
        role = first_expert.live.split(".")[-2]
        name = self._stored_name(f"{experts}.down_proj" if role == "down" else f"{experts}.gate_up_proj", files)
        if name is None:
            return None
        width = self._shapes[first_expert.live][-2]
        start = width if role == "up" else 0
        part = () if role == "down" else (slice(None), slice(start, start + width))
        return Piece(name, first_expert.live, first_expert.at[:-1], part=part)
