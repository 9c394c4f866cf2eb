"""The manifest of format 1, as docs/checkpoint-format.md specifies it. Nothing in it is trusted until it is checked."""

import json
import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Annotated, Any

import ml_dtypes
import numpy as np
import xxhash
from pydantic import Field, TypeAdapter, ValidationError

from meshwright import UsageError
from meshwright.state_map import Index
from meshwright_checkpoint.errors import DamageError
from meshwright_checkpoint.nodes import check_node

FORMAT = 1
NAME = "manifest.json"
#: A piece has a checksum for each block of this many bytes, so that a part of it can be verified alone.
BLOCK_BYTES = 2**20
CHECKSUM_DIGITS = 16

_NUMPY_DTYPES = ("bool", "float16", "float32", "float64", "complex64", "complex128")
_INTEGER_DTYPES = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_FP8_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
_ML_DTYPES = ("bfloat16", *_FP8_DTYPES, "float4_e2m1fn", "int4", "uint4")
#: The dtypes that a checkpoint can hold, by name.
DTYPES = {name: np.dtype(name) for name in (*_NUMPY_DTYPES, *_INTEGER_DTYPES)}
DTYPES |= {name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_DTYPES}

_Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
_Shape = Annotated[tuple[_Count, ...], Field(max_length=32)]
_CHECKSUM_PREFIX = b'{"checksum":"'


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True, slots=True)
class File:
    """A safetensors file of a step. Sizes are in bytes."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9.-]*\.safetensors$")]
    size: _Count
    header_size: _Count
    header_checksum: str


@dataclass(frozen=True, slots=True)
class Piece:
    """A box of a tensor, whose elements lie in row-major order at `offset` in one of the files."""

    file: _Count
    offset: _Count
    start: _Shape
    shape: _Shape
    checksums: str

    @property
    def index(self) -> Index:
        return tuple(slice(start, start + size) for start, size in zip(self.start, self.shape, strict=True))

    def block_checksum(self, block: int) -> str:
        return self.checksums[block * CHECKSUM_DIGITS : (block + 1) * CHECKSUM_DIGITS]


@dataclass(frozen=True, slots=True)
class Tensor:
    """A tensor's global shape, and the pieces that cover it."""

    dtype: str
    shape: _Shape
    pieces: list[Piece]

    def bytes_of(self, piece: Piece) -> int:
        return math.prod(piece.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Manifest:
    """The content of a step's manifest.json, once it is validated."""

    step: _Count
    run: str
    time: str
    mesh: dict[str, int] | None
    identity: dict[str, Any]
    metrics: dict[str, Annotated[float, Field(allow_inf_nan=False)]]
    files: list[File]
    tensors: dict[str, Tensor]
    state: Any
    processes: Annotated[list[dict[str, Any]], Field(min_length=1)]
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)


_SCHEMA = TypeAdapter(Manifest)


def encode(values: dict[str, Any]) -> bytes:
    """Serialize a manifest. The checksum comes first, and is of every byte after it."""
    text = json.dumps({"format": FORMAT} | values, separators=(",", ":"), allow_nan=False)
    rest = f'",{text[1:]}\n'.encode()
    return _CHECKSUM_PREFIX + checksum(rest).encode() + rest


def decode(data: bytes, location: str) -> Manifest:
    """Parse and validate a manifest. `location` names its file in errors."""
    rest = data[len(_CHECKSUM_PREFIX) + CHECKSUM_DIGITS :]
    if not data.startswith(_CHECKSUM_PREFIX + checksum(rest).encode()):
        raise DamageError(f"{location} does not match its checksum")
    try:
        values = json.loads(data)
        version = values.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise UsageError(
                f"{location} has format {version}, from a later Meshwright. Upgrade meshwright-checkpoint."
            )
        _require(version == FORMAT, "it has no format")
        return validate(values)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{location} is not valid: {error}") from None


def validate(values: dict[str, Any]) -> Manifest:
    """Raise ValueError unless these values are a valid manifest.

    Pieces must tile their tensors and their files, so that no tensor is larger than the bytes that hold it.
    """
    try:
        manifest = _SCHEMA.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(map(str, first["loc"]))
        raise ValueError(f"{key!a}: {first['msg']}") from None
    _require(len({file.name for file in manifest.files}) == len(manifest.files), "it lists a file twice")
    spans_by_file: list[list[tuple[int, int]]] = [[] for _ in manifest.files]
    for name, tensor in manifest.tensors.items():
        _check_tensor(name, tensor, len(manifest.files))
        for piece in tensor.pieces:
            spans_by_file[piece.file].append((piece.offset, tensor.bytes_of(piece)))
    for file, spans in zip(manifest.files, spans_by_file, strict=True):
        _check_file(file, spans)
    check_node(manifest.state)
    for nodes in manifest.processes:
        for node in nodes.values():
            check_node(node)
    return manifest


def _check_tensor(name: str, tensor: Tensor, file_count: int) -> None:
    _require(tensor.dtype in DTYPES, f"{name!a} has an unknown dtype")
    _require(math.prod(filter(None, tensor.shape)) < 2**58, f"{name!a} is too large")
    for piece in tensor.pieces:
        has_all_axes = len(piece.start) == len(piece.shape) == len(tensor.shape)
        block_count = -(-tensor.bytes_of(piece) // BLOCK_BYTES)
        has_checksums = block_count > 0 and len(piece.checksums) == CHECKSUM_DIGITS * block_count
        _require(has_all_axes and has_checksums and piece.file < file_count, f"a piece of {name!a} is wrong")
    _require(_cover_exactly(tensor.pieces, tensor.shape), f"the pieces of {name!a} do not cover it exactly once")


def _check_file(file: File, spans: list[tuple[int, int]]) -> None:
    """`spans` has the offset and size of each piece in the file."""
    end = file.header_size
    for offset, size in sorted([*spans, (file.size, 0)]):
        _require(offset == end, f"the pieces in {file.name} do not fill it")
        end += size
    _require(end == file.size, f"the pieces in {file.name} do not fit into it")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _cover_exactly(pieces: Sequence[Piece], shape: tuple[int, ...]) -> bool:
    """Whether the pieces tile the shape, with no gap and no overlap.

    They do if their volumes add up to the shape's however its axes are stretched. This tries one random stretching.
    """
    if len(pieces) == 1:
        return pieces[0].shape == shape and not any(pieces[0].start)

    @cache
    def stretched(axis: int, position: int) -> int:
        return secrets.randbits(60)

    def volume(start: Sequence[int], sizes: Sequence[int]) -> int:
        edges = enumerate(zip(start, sizes, strict=True))
        return math.prod(stretched(axis, first + size) - stretched(axis, first) for axis, (first, size) in edges)

    return sum(volume(piece.start, piece.shape) for piece in pieces) == volume([0] * len(shape), shape)
