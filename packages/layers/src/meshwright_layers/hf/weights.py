"""Streams a checkpoint's weights into a prepared model, and out of one, a tensor at a time."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import QuantizedArray, StateMap, UsageError, quantize
from meshwright.arrays import Array, is_floating
from meshwright.errors import listing
from meshwright.modules import LinearSite, Module, backend_of, join, linear_sites
from meshwright.state_map import Index, extent, whole
from meshwright_layers.hf.files.growing import GrownFiles
from meshwright_layers.hf.files.tensors import TensorFiles, as_finite, write_weights
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.models import Blueprint

_ROLES = "codes", "scales", "scale_table"
_Blocks = dict[tuple[int, ...], dict[str, Array]]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's files, related to a prepared model.

    A *tensor* here is one that the model had before `prepare`, known by the path that it had then.
    """

    name: str
    files: TensorFiles
    blueprint: Blueprint
    model: Module
    new_ids: Sequence[int] = ()
    #: Whether the model may have more or fewer tokens than the files.
    is_resized: bool = False

    @cached_property
    def tensors(self) -> TensorFiles:
        """The files' tensors, with rows for the new tokens."""
        if not (self.new_ids or self.is_resized):
            return self.files
        lives = [live for live in self.state_map.by_live if live.rpartition(".")[0] in self.blueprint.by_token]
        names = [piece.name for live in lives for piece in self.state_map.by_live[live]]
        return GrownFiles(self.files, names, self.blueprint.shapes[lives[0]][0], self.new_ids)

    @cached_property
    def state_map(self) -> StateMap:
        return self.blueprint.map_files(self.files.shapes)

    @cached_property
    def layers(self) -> dict[str, LinearSite]:
        """The linear layer of each tensor that is a weight or a bias."""
        return {join(site.path, role): site for site in linear_sites(self.model) for role in ("weight", "bias")}

    def path_of(self, tensor: str) -> str:
        """Where the tensor is now. For a quantized weight, that is its codes."""
        if (site := self.layers.get(tensor)) is None:
            return tensor
        roles = site.layout.parameters
        return join(site.path, (roles.get(tensor.rpartition(".")[2]) or roles["codes"]).path)

    def check(self) -> None:
        """Every parameter must be in the files, at its shape, and tied ones must agree."""
        for tensor in self.state_map.by_live:
            if name := self.state_map.misfit(tensor, self.blueprint.shapes[tensor], self.tensors.shapes):
                raise UsageError(
                    f"In {self.name}, {name} has shape {self.tensors.shapes[name]}, but the config calls for "
                    f"{self.blueprint.shapes[tensor]} in {tensor}. The files do not fit the config."
                )
        parameters = backend_of(self.model).parameters(self.model)
        found: dict[tuple[int, str], str] = {}
        for piece in self.state_map.pieces:
            if parameter := parameters.get(self.path_of(piece.live)):
                other = found.setdefault((parameter.identity, f"{piece.at}{piece.region}"), piece.name)
                if other != piece.name and not np.array_equal(self.tensors.read(other), self.tensors.read(piece.name)):
                    raise UsageError(
                        f"The config of {self.name} ties {other} to {piece.name}, but its files hold different "
                        'values. Set "tie_word_embeddings": false in its config.json.'
                    )
        filled = {identity for identity, _ in found}
        paths = {tensor: self.path_of(tensor) for tensor in self.blueprint.shapes}
        if missing := [
            t for t, path in paths.items() if path in parameters and parameters[path].identity not in filled
        ]:
            raise UsageError(
                f"The files of {self.name} lack weights for {listing(missing)}. They do not fit its config."
            )

    def read(self, tensor: str, at: tuple[int, ...] = ()) -> Array:
        return self._read(tensor, self._index(tensor, at))[(0,) * len(at)]

    def read_rows(self, table: str, ids: Sequence[int]) -> Array:
        """Some rows of the embeddings or the head. The files may have a tied one under its other name."""
        parameters = backend_of(self.model).parameters(self.model)
        identities = {path: parameter.identity for path, parameter in parameters.items()}
        wanted = identities[self.path_of(table)]
        tensor = next(live for live in self.state_map.by_live if identities.get(self.path_of(live)) == wanted)
        columns = slice(0, self.blueprint.shapes[tensor][1])
        return np.concatenate([self._read(tensor, (slice(at, at + 1), columns)) for at in ids]).astype(np.float32)

    def read_quantized(self, tensor: str, at: tuple[int, ...]) -> QuantizedArray:
        """One layer of a stack."""
        if not isinstance(files := self.files, QuantizedFiles):
            return self.quantize(tensor, self.read(tensor, at), at)
        layout = self.layers[tensor].layout
        name = self._name(tensor, at)
        assert layout.quantizer is not None
        scales, table = files.scales(name)
        stored = QuantizedArray(
            files.codes(name, slice(0, len(scales))), scales, layout.in_features, files.quantizer, table
        )
        if layout.quantizer.name == files.quantizer.name:
            return stored
        return QuantizedArray.of(stored.codes, stored.block_scales(), layout.in_features, layout.quantizer)

    def _name(self, tensor: str, at: tuple[int, ...]) -> str:
        return next(
            piece.name for piece in self.state_map.by_live[tensor] if piece.at[: len(at)] == at[: len(piece.at)]
        )

    def _index(self, tensor: str, at: tuple[int, ...]) -> Index:
        return (*(slice(i, i + 1) for i in at), *whole(self.blueprint.shapes[tensor][len(at) :]))

    def _read(self, tensor: str, index: Index) -> Array:
        return self.state_map.read_live(tensor, index, self.tensors.read)

    def quantize(self, tensor: str, value: Array, at: tuple[int, ...]) -> QuantizedArray:
        layout = self.layers[tensor].layout
        assert layout.quantizer is not None
        try:
            return quantize(value.T if layout.transposed else value, layout.quantizer)
        except UsageError as error:
            raise UsageError(f"{self._name(tensor, at)} in {self.name}: {error}") from None

    def is_quantized(self, tensor: str) -> bool:
        """Whether the model holds its codes."""
        return tensor.endswith(".weight") and tensor in self.layers and "codes" in self.layers[tensor].layout.parameters

    def load(self, device: Any, load_buffer: Callable[[Module, str, Array], None]) -> None:
        """Fill the model, reading only this process's share."""
        backend = backend_of(self.model)
        done = set()
        targets = {
            path: (tuple(item.value.shape), item.identity) for path, item in backend.parameters(self.model).items()
        }
        for tensor in self.state_map.by_live:
            path = self.path_of(tensor)
            if path not in targets:
                load_buffer(self.model, path, backend.from_numpy(self.read(tensor), device))
            elif self.is_quantized(tensor):
                blocks: _Blocks = {}
                for role in (role for role in _ROLES if role in self.layers[tensor].layout.parameters):
                    path = self.layers[tensor].path_of(role)
                    backend.fill(
                        self.model, path, partial(self._encode, tensor, role, targets[path][0][-1], blocks), device
                    )
            elif targets[path][1] not in done:
                done.add(targets[path][1])
                backend.fill(self.model, path, partial(self._read, tensor), device)

    def _encode(self, tensor: str, role: str, width: int, known: _Blocks, index: Index) -> Array:
        """A box of one part of a quantized weight. So the device never holds the weight dense."""
        layout = self.layers[tensor].layout
        assert layout.quantizer is not None
        if 0 in extent(index):
            return np.empty(extent(index), np.uint8)
        depth = len(layout.stack)
        boxes = []
        for at in itertools.product(*(range(part.start, part.stop) for part in index[:depth])):
            if layout.quantizer.has_scale_table or isinstance(self.files, QuantizedFiles):
                if at not in known:
                    known[at] = self.read_quantized(tensor, at).parts()
                boxes.append(known[at][role][index[depth:]])
            else:
                boxes.append(self._from_blocks(tensor, role, width, known, at, *index[depth:]))
        return np.stack(boxes).reshape(extent(index))

    def _from_blocks(
        self, tensor: str, role: str, width: int, known: _Blocks, at: tuple[int, ...], rows: slice, columns: slice
    ) -> Array:
        """Reads only the blocks that cover the box."""
        layout = self.layers[tensor].layout
        size = (layout.quantizer and layout.quantizer.block_size) or layout.in_features
        each = width // -(-layout.in_features // size)
        first = columns.start // each
        last = -(-columns.stop // each)
        if (key := (*at, rows.start, rows.stop, first, last)) not in known:
            box = (rows, slice(first * size, min(last * size, layout.in_features)))
            place = (*(slice(i, i + 1) for i in at), *box[:: -1 if layout.transposed else 1])
            known[key] = self.quantize(tensor, self._read(tensor, place)[(0,) * len(at)], at).parts()
        return known[key][role][:, columns.start - first * each : columns.stop - first * each]

    def write(self, folder: Path, read: Reader, dtype: str) -> None:
        """Write the files again, under the same names and layouts, with parameters from `read`.

        Buffers, and tensors that the model does not use, such as a vision tower's, stay as they were.
        """
        parameters = backend_of(self.model).parameters(self.model)
        ours = {
            name
            for name, pieces in self.state_map.by_name.items()
            if (parameter := parameters.get(self.path_of(pieces[0].live)))
            and (is_floating(parameter.value) or self.is_quantized(pieces[0].live))
        }
        specs = {
            name: (shape, np.dtype(dtype) if name in ours else self.tensors.dtypes[name])
            for name, shape in self.tensors.shapes.items()
        }

        def value(name: str) -> Array:
            return (
                as_finite(name, self.state_map.to_checkpoint(name, read), dtype)
                if name in ours
                else self.tensors.read(name)
            )

        write_weights(folder, specs, value)
