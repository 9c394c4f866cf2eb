"""Fills a quantized layer with the files' own codes. Its weight may be made of several of theirs, or of some rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from meshwright import StateMap
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.linear import LinearLayout
from meshwright.state_map import Index, Piece, extent, full_index
from meshwright_layers.hf.quantized import format_family
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.hf.quantized.stored_weight import one_row, part_shapes

#: The keys of [quant] that choose layers, and say nothing of the codes.
LAYER_KEYS = {"targets", "ignore", "fused_experts", "train"}


def has_same_codes(first: Quantizer, second: Quantizer) -> bool:
    """Whether two quantizers differ at most in their layers, and in double quantization."""
    options = [quantizer.model_dump(exclude={"name", *LAYER_KEYS}) for quantizer in (first, second)]
    return format_family(first.name) == format_family(second.name) and options[0] == options[1]


def obstacle_to_keeping(
    files: QuantizedFiles, pieces: Sequence[Piece], layout: LinearLayout, quantizer: Quantizer
) -> str | None:
    """Why a layer that is made of these pieces cannot hold their codes in a quantizer. None if it can."""
    if not all(piece.name in files.weights for piece in pieces):
        return "they share a stack or a tensor with dense ones"
    weights = [files.weights[piece.name] for piece in pieces]
    if not all(weight.fits(quantizer) for weight in weights):
        return f"a model has one format, and most are {quantizer.name}"
    if any(weight.shape[-1] != layout.in_features for weight in weights):
        return "the model joins or splits them along their inputs"
    if not _agree_within_matrices(files, pieces, layout, quantizer):
        return "the model joins them with others that have another order of groups, or another factor for their scales"
    return None


def _agree_within_matrices(
    files: QuantizedFiles, pieces: Sequence[Piece], layout: LinearLayout, quantizer: Quantizer
) -> bool:
    """Whether the weights that become one matrix have the same parts, where a matrix has only one for all its rows."""
    shared = {role: part.shape for role, part in one_row(quantizer, layout.in_features).items() if part.ndim == 1}
    first_names: dict[tuple[int, ...], str] = {}
    for piece in pieces:
        first = first_names.setdefault(piece.at, piece.name)
        if first == piece.name:
            continue
        for at in np.ndindex(files.weights[first].shape[:-2]):
            for role, shape in shared.items():
                parts = [files.read_part(name, role, quantizer, at, full_index(shape)) for name in (first, piece.name)]
                if not np.array_equal(*parts):
                    return False
    return True


@dataclass(frozen=True)
class KeptWeight:
    """A layer's weight that has no `obstacle_to_keeping`.

    Attributes:
        files: The stored weights.
        state_map: Relates them to the model.
        tensor: The dense weight's path in that map.
        layout: The quantized layer's layout.
    """

    files: QuantizedFiles
    state_map: StateMap
    tensor: str
    layout: LinearLayout

    def part_shapes(self) -> dict[str, tuple[int, ...]]:
        assert self.layout.quantizer is not None
        shape = (*self.layout.stack, self.layout.out_features, self.layout.in_features)
        return part_shapes(self.layout.quantizer, shape)

    def read_part(self, role: str, index: Index) -> Array:
        """A box of the layer's codes, scales or other part. Only that much is read."""
        layout = self.layout
        assert layout.quantizer is not None
        depth = len(layout.stack)
        has_rows = len(index) == depth + 2
        rows = index[depth] if has_rows else slice(0, layout.out_features)
        inputs = slice(0, layout.in_features)
        dense_box = (*index[:depth], *((inputs, rows) if layout.transposed else (rows, inputs)))

        values = np.empty(extent(index), one_row(layout.quantizer, layout.in_features)[role].dtype)
        for overlap in self.state_map.overlaps(self.tensor, dense_box) if values.size else ():
            name = overlap.piece.name
            stored_stack = overlap.index[:-2]
            stored_rows = overlap.index[-1 if self.files.weights[name].transposed else -2]
            stored_index = (stored_rows, index[-1]) if has_rows else (index[-1],)
            placed_rows = (overlap.place[-1 if layout.transposed else -2],) if has_rows else ()
            for offsets in np.ndindex(extent(overlap.place[:depth])):
                at = _moved(stored_stack, offsets[depth - len(stored_stack) :])
                place = (*_moved(overlap.place[:depth], offsets), *placed_rows)
                values[place] = self.files.read_part(name, role, layout.quantizer, at, stored_index)
        return values


def _moved(box: Index, offsets: tuple[int, ...]) -> tuple[int, ...]:
    """The position that lies so far from a box's corner."""
    return tuple(span.start + offset for span, offset in zip(box, offsets, strict=True))
