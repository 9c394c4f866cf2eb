"""Writes a model's files with its weights quantized, a tensor at a time."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import QuantizedArray, UsageError, quantize
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.linear import LinearLayout, dense_layout
from meshwright.modules import linear_sites
from meshwright.quantized import four_bit_levels
from meshwright_layers.hf.files.record import write_record
from meshwright_layers.hf.files.source import read_json, write_json
from meshwright_layers.hf.files.tensors import total_bytes, write_weights
from meshwright_layers.hf.quantized import BITSANDBYTES, MESHWRIGHT, QUANT_STATE, format_family
from meshwright_layers.hf.quantized.stored_weight import one_row, part_shapes, read_at
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.models.towers import TOWERS, Towers
from meshwright_layers.transforms.lora import tied_names

_BITSANDBYTES_BLOCK_SIZES = [2**power for power in range(5, 13)]
_NESTED_BLOCK_SIZE = 256
_WEIGHTS_AT_ONCE = 2**18


@dataclass(frozen=True)
class TensorStatistics:
    """The size and quantization error of one weight.

    Attributes:
        name: Its name in the files.
        weights: How many numbers it has.
        bytes: Its size once quantized, with its scales.
        squared_norm: The squared norm of the dense weight.
        squared_error: The squared norm of its quantization error.
    """

    name: str
    weights: int
    bytes: int
    squared_norm: float
    squared_error: float


@dataclass(frozen=True)
class Written:
    """What `write_quantized` wrote.

    Attributes:
        bytes_before: The size of all tensors in the original files.
        bytes_after: Their size in the new files.
        why_not_bitsandbytes: Why transformers cannot load the files. None if it can, with bitsandbytes.
        tensors: The statistics of each quantized weight.
    """

    bytes_before: int
    bytes_after: int
    why_not_bitsandbytes: str | None
    tensors: list[TensorStatistics] = field(default_factory=list)


def write_quantized(checkpoint: Checkpoint, quantizer: Quantizer, folder: Path) -> Written:
    """Write the weights, in bitsandbytes' layout where that can hold them, into a folder that has the config."""
    files = checkpoint.tensors
    layouts = _stored_layouts(checkpoint)
    config = read_json(folder / "config.json")
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    block_size = math.gcd(quantizer.block_size or 0, *(layout.in_features for layout in layouts.values()))
    obstacle = _bitsandbytes_obstacle(quantizer, block_size, layouts)

    def arrays_of(name: str, weight: QuantizedArray) -> dict[str, Array]:
        if obstacle:
            return _meshwright_arrays(name, weight)
        return _bitsandbytes_arrays(name, weight, block_size, dtype)

    dense_specs = {name: (shape, files.dtypes[name]) for name, shape in files.shapes.items()}
    specs = {}
    weight_of_key = {}
    for name in files.shapes:
        if name not in layouts:
            specs[name] = dense_specs[name]
            continue
        for key, array in arrays_of(name, _placeholder(layouts[name], quantizer)).items():
            specs[key] = array.shape, array.dtype
            weight_of_key[key] = name
    written = Written(total_bytes(dense_specs), total_bytes(specs), obstacle)

    @lru_cache(1)  # The arrays of one weight are asked for one after another.
    def quantized_arrays(name: str) -> dict[str, Array]:
        weight, squared_norm, squared_error = _quantize_stored(checkpoint, name, layouts[name], quantizer)
        arrays = arrays_of(name, weight)
        size = sum(array.nbytes for array in arrays.values())
        written.tensors.append(TensorStatistics(name, math.prod(weight.shape), size, squared_norm, squared_error))
        return arrays

    def read(key: str) -> Array:
        return quantized_arrays(weight_of_key[key])[key] if key in weight_of_key else files.read(key)

    write_weights(folder, specs, read)
    write_record(folder, quantizer)
    if obstacle:
        config["quantization_config"] = {"quant_method": MESHWRIGHT}
    else:
        config["quantization_config"] = _bitsandbytes_config(checkpoint, quantizer, layouts, dtype)
    write_json(folder / "config.json", config)
    return written


def _stored_layouts(checkpoint: Checkpoint) -> dict[str, LinearLayout]:
    """The tensors to quantize, by their names in the files: each one's own shape, and whether it is of experts."""
    layouts = {}
    for name, pieces in checkpoint.state_map.by_name.items():
        quantized = [piece for piece in pieces if checkpoint.is_quantized(piece.live)]
        if not quantized:
            continue
        live = checkpoint.layers[quantized[0].live].layout
        transposed = quantized[0].transposed != live.transposed
        layout = dense_layout(checkpoint.tensors.shapes[name], bias=False, transposed=transposed)
        assert live.quantizer is not None
        # The tensors that the model joins would each have a table, and the layer has one.
        has_own_table = live.quantizer.has_scale_table and bool(quantized[0].region)
        if quantized != pieces or layout.in_features != live.in_features or has_own_table:
            raise UsageError(
                f"In the files of {checkpoint.name}, {name} is not one layer's weight, so it cannot be stored "
                "quantized. Name it in quant.ignore, or quantize it as it loads, with [quant] in the plan."
            )
        layouts[name] = replace(layout, grouped=live.grouped)
    return layouts


def _quantize_stored(
    checkpoint: Checkpoint, name: str, layout: LinearLayout, quantizer: Quantizer
) -> tuple[QuantizedArray, float, float]:
    """A tensor, quantized a matrix at a time. Then its squared norm, and that of its quantization error."""
    files = checkpoint.tensors
    parts = _placeholder(layout, quantizer).parts()
    norms = np.zeros(2)
    for at in np.ndindex(layout.stack):
        dense = layout.as_matrix(read_at(files, name, at))
        try:
            matrix = quantize(dense, quantizer)
        except UsageError as error:
            raise UsageError(f"{name} in {checkpoint.name}: {error}") from None
        norms += _squared_norms(dense, matrix)
        for role, part in matrix.parts().items():
            parts[role][at] = part
    squared_norm, squared_error = norms.tolist()
    return QuantizedArray.from_parts(parts, layout.in_features, quantizer), squared_norm, squared_error


def _bitsandbytes_obstacle(quantizer: Quantizer, block_size: int, layouts: dict[str, LinearLayout]) -> str | None:
    """Why the weights cannot be stored as bitsandbytes stores them. None if they can."""
    if format_family(quantizer.name) not in ("nf4", "fp4"):
        return f"bitsandbytes has no {quantizer.name} like this one"
    if block_size not in _BITSANDBYTES_BLOCK_SIZES:
        return "bitsandbytes needs blocks of 32, 64, ... 4096 weights that divide every row"
    if any(layout.grouped for layout in layouts.values()):
        return 'transformers does not quantize experts, which quant.ignore = "experts" would leave dense'
    return None


def _placeholder(layout: LinearLayout, quantizer: Quantizer) -> QuantizedArray:
    """Zeros of the right shapes, for the file's header."""
    row = one_row(quantizer, layout.in_features)
    shapes = part_shapes(quantizer, (*layout.stack, layout.out_features, layout.in_features))
    parts = {role: np.zeros(shape, row[role].dtype) for role, shape in shapes.items()}
    return QuantizedArray.from_parts(parts, layout.in_features, quantizer)


def _squared_norms(dense: Array, weight: QuantizedArray) -> tuple[float, float]:
    """The squared norms of the dense weight and of its quantization error."""
    norm = 0.0
    error = 0.0
    parts = weight.parts()
    step = max(1, _WEIGHTS_AT_ONCE // weight.in_features)
    for start in range(0, len(dense), step):
        rows = slice(start, start + step)
        exact = dense[rows].astype(np.float64)
        some_rows = {role: part[rows] if part.ndim == 2 else part for role, part in parts.items()}
        rounded = QuantizedArray.from_parts(some_rows, weight.in_features, weight.quantizer).dequantize()
        norm += float(np.square(exact).sum())
        error += float(np.square(exact - rounded).sum())
    return norm, error


def _meshwright_arrays(name: str, weight: QuantizedArray) -> dict[str, Array]:
    arrays = {
        name: weight.codes.reshape(-1, 1),
        f"{name}.scales": weight.scales,
        f"{name}.shape": np.array(weight.shape, np.int64),
    }
    if weight.scale_table is not None:
        arrays[f"{name}.scale_table"] = weight.scale_table
    return arrays | {f"{name}.{role}": extra for role, extra in weight.extras.items()}


def _bitsandbytes_arrays(name: str, weight: QuantizedArray, block_size: int, dtype: str) -> dict[str, Array]:
    """Its blocks have no padding, so where ours do not divide the rows, each is stored as several of `block_size`."""
    _, width = weight.shape
    quant_type = format_family(weight.quantizer.name)
    assert weight.quantizer.block_size is not None
    absmax = np.repeat(weight.scales, weight.quantizer.block_size // block_size, axis=1)
    absmax = absmax[:, : width // block_size].reshape(-1)
    arrays = {
        name: weight.codes[:, : width // 2].reshape(-1, 1),
        f"{name}.absmax": absmax,
        f"{name}.quant_map": np.array(four_bit_levels(weight.quantizer.name), np.float32),
    }
    state: dict[str, Any] = {"quant_type": quant_type, "blocksize": block_size, "dtype": dtype, "shape": weight.shape}
    if weight.scale_table is not None:
        # Its second level is a table, times a factor for each block of scales, plus an offset.
        arrays[f"{name}.nested_quant_map"] = weight.scale_table
        arrays[f"{name}.nested_absmax"] = np.ones(math.ceil(absmax.size / _NESTED_BLOCK_SIZE), np.float32)
        state |= {"nested_blocksize": _NESTED_BLOCK_SIZE, "nested_dtype": "float32", "nested_offset": 0.0}
    arrays[f"{name}{QUANT_STATE}{quant_type}"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return arrays


def _bitsandbytes_config(
    checkpoint: Checkpoint, quantizer: Quantizer, quantized: Collection[str], dtype: str
) -> dict[str, Any]:
    sites = linear_sites(checkpoint.model)
    dense_modules = {name for site in sites if site.layout.quantizer is None for name in site.names}
    matrices = [name for name, shape in checkpoint.tensors.shapes.items() if len(shape) == 2 and name not in quantized]
    dense_modules |= {name.removesuffix(".weight") for name in (*matrices, *tied_names(checkpoint.model))}
    dense_modules.update((TOWERS.get(checkpoint.model) or Towers()).paths)  # The files may have older names for them.
    return {
        "quant_method": BITSANDBYTES,
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": format_family(quantizer.name),
        "bnb_4bit_use_double_quant": quantizer.has_scale_table,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": sorted(dense_modules),
    }
