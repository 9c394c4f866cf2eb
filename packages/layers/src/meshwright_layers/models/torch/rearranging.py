"""Runs those of transformers' loading rules that no `StateMap` can express, forwards and backwards."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.errors import summary
from meshwright.modules.torch import from_numpy, to_numpy
from meshwright_layers.models import Shapes

#: A result's name is this and its path in the model, so that no rule takes it for a tensor of the files.
CONVERTED = "converted:"


@dataclass(frozen=True, eq=False)
class Rearrangement:
    """One use of a rule: a `Conversion` that moves values, and may drop some, but computes none.

    Attributes:
        converter: transformers' rule.
        target: The path of its first result in the model.
        patterns: By the name of each tensor that it takes, the pattern of the rule which that matches.
        files: The shapes of the checkpoint's tensors.
        live: The shapes of the model's.
        config: The model's config.
    """

    converter: Any
    target: str
    patterns: Mapping[str, str]
    files: Shapes
    live: Shapes
    config: Any

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.patterns)

    @cached_property
    def shapes(self) -> Shapes:
        abstract = {name: torch.empty(self.files[name], device="meta") for name in self.sources}
        return {name: tuple(value.shape) for name, value in self._convert(abstract).items()}

    def fills_target(self) -> bool:
        try:
            return self.shapes.get(CONVERTED + self.target) == self.live[self.target]
        except UsageError:
            return False

    def run(self, read: Callable[[str], Array]) -> dict[str, Array]:
        results = self._convert({name: from_numpy(read(name), "cpu") for name in self.sources})
        return {name: to_numpy(value) for name, value in results.items()}

    def revert(self, read: Callable[[str], Array], read_result: Callable[[str], Array]) -> dict[str, Array]:
        """Converting the sources' positions shows where each value of a result came from."""
        sizes = [math.prod(self.files[name]) for name in self.sources]
        positions = torch.arange(sum(sizes), dtype=torch.int32 if sum(sizes) < 2**31 else torch.int64)
        by_source = zip(self.sources, positions.split(sizes), strict=True)
        origins = self._convert({name: part.view(self.files[name]) for name, part in by_source})
        values = np.concatenate([read(name).ravel() for name in self.sources], dtype=np.float32)
        for name, origin in origins.items():
            if origin.dtype != positions.dtype:
                raise self._error("it computes new values")
            values[origin.numpy()] = read_result(name)
        parts = np.split(values, np.cumsum(sizes)[:-1])
        return {name: part.reshape(self.files[name]) for name, part in zip(self.sources, parts, strict=True)}

    def _convert(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        dtype = next(iter(tensors.values())).dtype
        # The rules ask the model only for a parameter's shape and dtype, and the real one may have changed by now.
        model = SimpleNamespace(
            config=self.config, get_parameter=lambda path: torch.empty(self.live[path], dtype=dtype, device="meta")
        )
        converter = copy.deepcopy(self.converter)
        for name, tensor in tensors.items():
            converter.add_tensor(self.target, name, self.patterns[name], tensor)
        try:
            results = converter.convert(self.target, model=model, config=self.config)
        except Exception as error:
            raise self._error(summary(error)) from error
        return {CONVERTED + path: value[0] if isinstance(value, list) else value for path, value in results.items()}

    def _error(self, reason: str) -> UsageError:
        return UsageError(
            f"{self.sources[0]} is stored in a layout that Meshwright cannot convert ({reason}). Load the model with "
            "transformers, save it with save_pretrained(folder, save_original_format=False), and name that folder."
        )
