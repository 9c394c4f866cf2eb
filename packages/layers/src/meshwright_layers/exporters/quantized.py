"""Writes a model's files with its weights quantized, a tensor at a time."""

import json
import math
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import QuantizedArray, UsageError, quantize
from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.modules import linear_sites
from meshwright.quantized import four_bit_levels
from meshwright.state_map import Piece
from meshwright_layers.hf.files.record import write_record
from meshwright_layers.hf.files.source import read_json, write_json
from meshwright_layers.hf.files.tensors import write_weights
from meshwright_layers.hf.quantized import BITSANDBYTES, OURS, STATE, family
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.transforms.lora import tied_names

_BLOCKS_OF_BITSANDBYTES = [2**power for power in range(5, 13)]


@dataclass(frozen=True)
class Tensor:
    """A quantized weight: its numbers, its bytes, and the squared norms of itself and of its error."""

    name: str
    weights: int
    bytes: int
    squared_norm: float
    squared_error: float


@dataclass(frozen=True)
class Written:
    """`why_ours` says why transformers cannot load the files. It is None if it can, with bitsandbytes."""

    bytes_before: int
    bytes_after: int
    why_ours: str | None
    tensors: list[Tensor] = field(default_factory=list)


def write_quantized(checkpoint: Checkpoint, quantizer: Quantizer, folder: Path) -> Written:
    """Into a folder that has the config already."""
    files = checkpoint.tensors
    pieces = _pieces(checkpoint)
    layouts = {name: checkpoint.layers[piece.live].layout for name, piece in pieces.items()}
    config = read_json(folder / "config.json")
    dtype = config.get("dtype") or config.get("torch_dtype") or "float32"
    block = math.gcd(quantizer.block_size or 0, *(layout.in_features for layout in layouts.values()))
    why_ours = None
    if family(quantizer.name) not in ("nf4", "fp4"):
        why_ours = f"bitsandbytes has no {quantizer.name} like this one"
    elif block not in _BLOCKS_OF_BITSANDBYTES:
        why_ours = "bitsandbytes needs blocks of 32, 64, ... 4096 weights that divide every row"
    elif any(layout.grouped for layout in layouts.values()):
        why_ours = 'transformers does not quantize experts, which quant.ignore = "experts" would leave dense'

    def arrays(name: str, weight: QuantizedArray) -> dict[str, Array]:
        return _ours(name, weight) if why_ours else _bitsandbytes(name, weight, block, dtype)

    specs = {}
    owners = {}
    for name, shape in files.shapes.items():
        if name not in pieces:
            specs[name] = shape, files.dtypes[name]
            continue
        for key, value in arrays(
            name, _blank(layouts[name].out_features, layouts[name].in_features, quantizer)
        ).items():
            specs[key], owners[key] = (value.shape, value.dtype), name
    before = {name: (shape, files.dtypes[name]) for name, shape in files.shapes.items()}
    sizes = (sum(math.prod(shape) * kind.itemsize for shape, kind in each.values()) for each in (before, specs))
    written = Written(next(sizes), next(sizes), why_ours)

    @lru_cache(1)
    def quantized(name: str) -> dict[str, Array]:
        piece = pieces[name]
        weight = checkpoint.read_quantized(piece.live, piece.at)
        dense = checkpoint.read(piece.live, piece.at)
        result = arrays(name, weight)
        size = sum(value.nbytes for value in result.values())
        written.tensors.append(
            Tensor(name, dense.size, size, *_norms(dense.T if layouts[name].transposed else dense, weight))
        )
        return result

    write_weights(folder, specs, lambda key: quantized(owners[key])[key] if key in owners else files.read(key))
    write_record(folder, quantizer)
    method = {"quant_method": OURS} if why_ours else _config(checkpoint, quantizer, pieces, dtype)
    write_json(folder / "config.json", config | {"quantization_config": method})
    return written


def _pieces(checkpoint: Checkpoint) -> dict[str, Piece]:
    pieces = [piece for piece in checkpoint.state_map.pieces if checkpoint.is_quantized(piece.live)]
    for piece in pieces:
        if piece.part or piece.region or len(checkpoint.tensors.shapes[piece.name]) != 2:
            raise UsageError(
                f"In the files of {checkpoint.name}, {piece.name} is not one layer's weight, so it cannot be stored "
                "quantized. Name it in quant.ignore, or quantize it as it loads, with [quant] in the plan."
            )
    return {piece.name: piece for piece in pieces}


def _blank(out: int, width: int, quantizer: Quantizer) -> QuantizedArray:
    """Zeros of the right shapes, for the header."""
    row = quantize(np.zeros((1, width), np.float32), quantizer)
    codes, scales = (np.zeros((out, x.shape[1]), x.dtype) for x in (row.codes, row.scales))
    return QuantizedArray(codes, scales, width, quantizer, row.scale_table)


def _norms(dense: Array, weight: QuantizedArray) -> tuple[float, float]:
    norm = 0.0
    error = 0.0
    scales = weight.block_scales()
    step = max(1, 2**18 // weight.in_features)
    for rows in (slice(start, start + step) for start in range(0, len(dense), step)):
        own = dense[rows].astype(np.float64)
        norm += float(np.square(own).sum())
        error += float(
            np.square(own - weight.quantizer.dequantize(weight.codes[rows], scales[rows], own.shape[1])).sum()
        )
    return norm, error


def _ours(name: str, weight: QuantizedArray) -> dict[str, Array]:
    arrays = {
        name: weight.codes.reshape(-1, 1),
        f"{name}.scales": weight.scales,
        f"{name}.shape": np.array(weight.shape, np.int64),
    }
    return arrays | ({} if weight.scale_table is None else {f"{name}.scale_table": weight.scale_table})


def _bitsandbytes(name: str, weight: QuantizedArray, block: int, dtype: str) -> dict[str, Array]:
    """Its blocks have no padding, so where ours do not divide the rows, each is stored as several of `block`."""
    _, width = weight.shape
    kind = family(weight.quantizer.name)
    assert weight.quantizer.block_size is not None
    absmax = np.repeat(weight.scales, weight.quantizer.block_size // block, axis=1)[:, : width // block].reshape(-1)
    arrays = {"absmax": absmax, "quant_map": np.array(four_bit_levels(weight.quantizer.name), np.float32)}
    state: dict[str, Any] = {"quant_type": kind, "blocksize": block, "dtype": dtype, "shape": weight.shape}
    if weight.scale_table is not None:
        # Its second level is a table, times a factor for each 256 scales, plus an offset.
        arrays |= {"nested_quant_map": weight.scale_table, "nested_absmax": np.ones(-(-absmax.size // 256), np.float32)}
        state |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": 0.0}
    return {
        name: weight.codes[:, : width // 2].reshape(-1, 1),
        **{f"{name}.{key}": value for key, value in arrays.items()},
        f"{name}{STATE}{kind}": np.frombuffer(json.dumps(state).encode(), np.uint8),
    }


def _config(checkpoint: Checkpoint, quantizer: Quantizer, pieces: dict[str, Piece], dtype: str) -> dict[str, Any]:
    sites = linear_sites(checkpoint.model)
    dense = {name for site in sites if site.layout.quantizer is None for name in site.names}
    matrices = [name for name, shape in checkpoint.tensors.shapes.items() if len(shape) == 2 and name not in pieces]
    dense |= {name.removesuffix(".weight") for name in (*matrices, *tied_names(checkpoint.model))}
    return {
        "quant_method": BITSANDBYTES,
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": family(quantizer.name),
        "bnb_4bit_use_double_quant": quantizer.has_scale_table,
        "bnb_4bit_compute_dtype": dtype,
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": sorted(dense),
    }
