"""Reads files with quantized weights: as codes and scales, or as the dense tensors that those stand for."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from meshwright import Plan, QuantizedArray, UsageError
from meshwright.arrays import Array
from meshwright.errors import summary
from meshwright.interfaces import Quantizer
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Index, extent, full_index
from meshwright_layers.hf.files.record import read_record
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.files.tensors import TensorFiles, is_eight_bit_float
from meshwright_layers.hf.quantized import BITSANDBYTES, MESHWRIGHT, format_family
from meshwright_layers.hf.quantized.config import quantization_config, unsupported_error
from meshwright_layers.hf.quantized.methods import METHODS
from meshwright_layers.hf.quantized.stored_weight import (
    At,
    StoredWeight,
    UnsupportedError,
    in_activation_order,
    part_shapes,
)


def open_weights(name: str, base: Source, config: dict[str, Any]) -> TensorFiles:
    """A model's weights, given the values of its config.json."""
    quantization = quantization_config(config)
    if quantization is None:
        return TensorFiles(base.weight_files())
    stored = TensorFiles(base.weight_files(), may_be_fp8=True)
    return QuantizedFiles(name, stored, quantization | {"recorded": read_record(base).get("quant")})


class QuantizedFiles(TensorFiles):
    """Files with quantized weights, under the names and shapes of their dense tensors. `read` dequantizes them.

    Args:
        name: What errors call the model.
        stored: The files' arrays, as they are stored.
        config: The `quantization_config`, with the [quant] section of the model's meshwright.json as "recorded".

    Attributes:
        method: Its `quant_method`.
        weights: The quantized weights, by name.
        not_applied: What else the config says is quantized, such as "activations".
    """

    def __init__(self, name: str, stored: TensorFiles, config: dict[str, Any]) -> None:
        super().__init__(())
        self.name = name
        self.method: str = config["quant_method"]
        self._stored = stored
        self._recorded = config["recorded"] or {}
        method = METHODS[self.method]
        with self._explaining_errors("its quantized weights"):
            self.not_applied = method.not_applied(config)
            names = method.weight_names(stored)
        self.weights: dict[str, StoredWeight] = {}
        for weight_name in names:
            with self._explaining_errors(weight_name):
                self.weights[weight_name] = method.open_weight(stored, config, weight_name)
        if not self.weights and self.method != "compressed-tensors":  # That one may have only a KV cache's scales.
            raise UsageError(f"The config of {name} says that it is quantized, but none of its weights is. Correct it.")

        parts = {key for weight in self.weights.values() for key in weight.keys}
        self.shapes = {key: shape for key, shape in stored.shapes.items() if key not in parts}
        self.dtypes = {key: stored.dtypes[key] for key in self.shapes}
        for key, dtype in self.dtypes.items():
            if is_eight_bit_float(dtype) and len(self.shapes[key]) > 1:
                raise unsupported_error(name, self.method, f"{key} in {dtype.name}, with no scales that are known")
        self.shapes |= {key: weight.dense_shape for key, weight in self.weights.items()}
        self.dtypes |= dict.fromkeys(self.weights, np.dtype(np.float32))

    @property
    def is_published(self) -> bool:
        """Whether it is in a format for serving, in which some models are released and in no other."""
        return self.method not in (BITSANDBYTES, MESHWRIGHT)

    @cached_property
    def quantizer(self) -> Quantizer:
        """The format that holds the most weights. Use it only after `orient`, and only if there are `weights`."""
        formats = {weight.format.name for weight in self.weights.values()}
        sizes: Counter[str] = Counter()
        block_sizes: dict[str, list[int]] = {}
        for weight in self.weights.values():
            name, block_size = weight.format
            name = in_activation_order(name) if in_activation_order(name) in formats else name
            sizes[name] += math.prod(weight.shape)
            block_sizes.setdefault(name, []).append(block_size or 0)
        [(name, _)] = sizes.most_common(1)
        is_recorded = format_family(self._recorded.get("name", "")) == format_family(name)
        section = self._recorded if is_recorded else {"name": name}
        quantizer: Quantizer = Plan(quant=section | {"block_size": math.gcd(*block_sizes[name]) or None}).quant
        return quantizer

    def orient(self, name: str, *, transposed: bool) -> None:
        """Note whether a weight's dense tensor would be (..., in, out), as GPT-2's and gpt-oss's are."""
        self.weights[name] = self.weights[name].oriented(transposed=transposed)
        self.shapes[name] = self.weights[name].dense_shape

    def drop(self, names: Collection[str]) -> None:
        """Hide dense tensors that belong to the quantization, and not to the model."""
        for name in names:
            del self.shapes[name]
            del self.dtypes[name]

    def read(self, name: str, index: Index | None = None) -> Array:
        weight = self.weights.get(name)
        if weight is None:
            return self._stored.read(name, index)
        index = index or full_index(self.shapes[name])
        *stack, rows, columns = index
        if weight.transposed:
            rows, columns = columns, rows
        values = np.empty(extent(index), np.float32)
        for place in np.ndindex(extent(tuple(stack)) if values.size else 0):
            at = tuple(span.start + offset for span, offset in zip(stack, place, strict=True))
            dense = self._read_rows(name, at, rows).dequantize()[:, columns]
            values[place] = dense.T if weight.transposed else dense
        return values

    def read_part(self, name: str, role: str, quantizer: Quantizer, at: At, index: Index) -> Array:
        """A slice of one of the `parts` of a matrix, for a quantizer that the weight fits."""
        with self._explaining_errors(name):
            part = self.weights[name].read_part(role, quantizer, at, index)
        return part.view(np.int32) if part.dtype == np.float32 else part

    def fingerprint(self) -> str:
        return self._stored.fingerprint()

    def digest(self, group: ProcessGroup) -> str:
        return self._stored.digest(group)

    def _read_rows(self, name: str, at: At, rows: slice) -> QuantizedArray:
        weight = self.weights[name]
        parts = {}
        for role, shape in part_shapes(weight.quantizer, weight.shape[-2:]).items():
            index = (rows, slice(0, shape[1])) if len(shape) == 2 else full_index(shape)
            parts[role] = np.ascontiguousarray(self.read_part(name, role, weight.quantizer, at, index))
        return QuantizedArray.from_parts(parts, weight.shape[-1], weight.quantizer)

    @contextmanager
    def _explaining_errors(self, subject: str) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except UnsupportedError as error:
            raise unsupported_error(self.name, self.method, str(error)) from None
        except (ValueError, KeyError, TypeError, IndexError, AttributeError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else summary(error).partition(": ")[2]
            raise UsageError(
                f"In {self.name}, {subject} cannot be read: {reason}. Fetch or quantize it again."
            ) from None
