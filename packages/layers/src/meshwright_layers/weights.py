"""Streams a checkpoint's weights into a prepared model, and out of one, a tensor at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import QuantizedArray, StateMap, UsageError, quantize
from meshwright.arrays import Array, dtype_name, is_floating
from meshwright.errors import listing
from meshwright.modules import LinearSite, Module, Parameter, backend_of, join, linear_sites
from meshwright_layers.architectures import Blueprint
from meshwright_layers.files.tensors import TensorFiles, as_finite, write_weights

Reader = Callable[[str, tuple[int, ...]], Array]


def live_reader(model: Module) -> Reader:
    """Reads `parameter[at]` by path, as a NumPy array."""
    backend = backend_of(model)
    parameters = backend.parameters(model)
    return lambda path, at: backend.to_numpy(parameters[path].value[at] if at else parameters[path].value)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's files, related to a prepared model.

    A *tensor* here is one that the model had before `prepare`, known by the path that it had then.
    """

    name: str
    files: TensorFiles
    blueprint: Blueprint
    model: Module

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
        """Every parameter must be in the files, and tied ones must agree."""
        parameters = backend_of(self.model).parameters(self.model)
        found: dict[tuple[int, str], str] = {}
        for piece in self.state_map.pieces:
            if parameter := parameters.get(self.path_of(piece.live)):
                other = found.setdefault((parameter.identity, f"{piece.at}{piece.region}"), piece.name)
                if other != piece.name and not np.array_equal(self.files.read(other), self.files.read(piece.name)):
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
        wanted, name = self.blueprint.shapes[tensor][len(at) :], self.state_map.by_live[tensor][0].name
        value = self.state_map.to_live(tensor, self.files.read, at)
        if value.shape != wanted:
            raise UsageError(f"In {self.name}, {name} gives shape {value.shape}, but the config calls for {wanted}.")
        return value

    def read_quantized(self, tensor: str, at: tuple[int, ...]) -> QuantizedArray:
        layout, value = self.layers[tensor].layout, self.read(tensor, at)
        assert layout.quantizer is not None
        try:
            return quantize(value.T if layout.transposed else value, layout.quantizer)
        except UsageError as error:
            name = next(piece.name for piece in self.state_map.by_live[tensor] if piece.at[: len(at)] == at)
            raise UsageError(f"{name} in {self.name}: {error}") from None

    def is_quantized(self, tensor: str) -> bool:
        return tensor.endswith(".weight") and tensor in self.layers and self.layers[tensor].layout.quantizer is not None

    def load(self, device: Any, load_buffer: Callable[[Module, str, Array], None]) -> None:
        """Fill the model. Weights are quantized on the host, so the device never holds them dense."""
        backend, done = backend_of(self.model), set()
        parameters: dict[str, Parameter] = backend.parameters(self.model)
        targets = {path: (dtype_name(item.value), item.identity) for path, item in parameters.items()}
        del parameters
        for tensor in self.state_map.by_live:
            path = self.path_of(tensor)
            if path not in targets:
                load_buffer(self.model, path, backend.from_numpy(self.read(tensor), device))
            elif self.is_quantized(tensor):
                site = self.layers[tensor]
                layers = [self.read_quantized(tensor, at) for at in np.ndindex(site.layout.stack)]
                for role, parts in {
                    "codes": [q.codes for q in layers],
                    "scales": [q.scales.view(np.int32) for q in layers],
                }.items():
                    value = np.stack(parts).reshape(*site.layout.stack, *parts[0].shape)
                    backend.assign(
                        self.model,
                        site.path_of(role),
                        backend.from_numpy(value, device),
                    )
            elif targets[path][1] not in done:
                done.add(targets[path][1])
                value = self.read(tensor).astype(targets[path][0], copy=False)
                backend.assign(self.model, path, backend.from_numpy(value, device))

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
            name: (shape, np.dtype(dtype) if name in ours else self.files.dtypes[name])
            for name, shape in self.files.shapes.items()
        }

        def value(name: str) -> Array:
            return (
                as_finite(name, self.state_map.to_checkpoint(name, read), dtype)
                if name in ours
                else self.files.read(name)
            )

        write_weights(folder, specs, value)
