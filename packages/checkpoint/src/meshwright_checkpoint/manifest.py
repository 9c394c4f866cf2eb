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
BLOCK = 2**20
DIGITS = 16

_NATIVE = ("bool", "float16", "float32", "float64", "complex64", "complex128")
_INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
_SMALL = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
DTYPES = {name: np.dtype(name) for name in (*_NATIVE, *_INTEGERS)} | {
    name: np.dtype(getattr(ml_dtypes, name)) for name in (*_SMALL, "float4_e2m1fn", "int4", "uint4")
}

_Count = Annotated[int, Field(strict=True, ge=0, lt=2**63)]
_Shape = Annotated[tuple[_Count, ...], Field(max_length=32)]
_OPENING = b'{"checksum":"'


def checksum(data: Any) -> str:
    return xxhash.xxh3_64_hexdigest(data)


@dataclass(frozen=True, slots=True)
class File:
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


@dataclass(frozen=True, slots=True)
class Tensor:
    dtype: str
    shape: _Shape
    pieces: list[Piece]

    def bytes_of(self, piece: Piece) -> int:
        return math.prod(piece.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True)
class Manifest:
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
    """The checksum comes first, and is of every byte after it."""
    text = json.dumps({"format": FORMAT} | values, separators=(",", ":"), allow_nan=False)
    rest = f'",{text[1:]}\n'.encode()
    return _OPENING + checksum(rest).encode() + rest


def decode(data: bytes, place: str) -> Manifest:
    rest = data[len(_OPENING) + DIGITS :]
    if not data.startswith(_OPENING + checksum(rest).encode()):
        raise DamageError(f"{place} does not match its checksum")
    try:
        values = json.loads(data)
        if isinstance(found := values.get("format"), int) and found > FORMAT:
            raise UsageError(f"{place} has format {found}, from a later Meshwright. Upgrade meshwright-checkpoint.")
        _require(found == FORMAT, "it has no format")
        return validate(values)
    except UsageError:
        raise
    except (ValueError, RecursionError) as error:
        raise DamageError(f"{place} is not valid: {error}") from None


def validate(values: dict[str, Any]) -> Manifest:
    """Pieces must tile their tensors and their files, so that no tensor is larger than the bytes that hold it."""
    try:
        manifest = _SCHEMA.validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise ValueError(f"{'.'.join(map(str, first['loc']))!a}: {first['msg']}") from None
    _require(len({file.name for file in manifest.files}) == len(manifest.files), "it lists a file twice")
    spans: list[list[tuple[int, int]]] = [[] for _ in manifest.files]
    for name, tensor in manifest.tensors.items():
        _require(tensor.dtype in DTYPES, f"{name!a} has an unknown dtype")
        _require(math.prod(filter(None, tensor.shape)) < 2**58, f"{name!a} is too large")
        for piece in tensor.pieces:
            fits = len(piece.start) == len(piece.shape) == len(tensor.shape) and piece.file < len(spans)
            size = tensor.bytes_of(piece)
            _require(fits and len(piece.checksums) == DIGITS * -(-size // BLOCK) > 0, f"a piece of {name!a} is wrong")
            spans[piece.file].append((piece.offset, size))
        _require(_tiles(tensor.pieces, tensor.shape), f"the pieces of {name!a} do not cover it exactly once")
    for file, held in zip(manifest.files, spans, strict=True):
        end = file.header_size
        for offset, size in sorted([*held, (file.size, 0)]):
            _require(offset == end, f"the pieces in {file.name} do not fill it")
            end += size
        _require(end == file.size, f"the pieces in {file.name} do not fit into it")
    for node in (manifest.state, *(node for own in manifest.processes for node in own.values())):
        check_node(node)
    return manifest


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _tiles(pieces: Sequence[Piece], shape: tuple[int, ...]) -> bool:
    """Boxes tile a shape if their volumes add up to its own however its axes are stretched. This tries one way."""
    if len(pieces) == 1:
        return pieces[0].shape == shape and not any(pieces[0].start)
    stretched = cache(lambda axis, position: secrets.randbits(60))

    def volume(start: Sequence[int], sizes: Sequence[int]) -> int:
        edges = enumerate(zip(start, sizes, strict=True))
        return math.prod(stretched(axis, first + size) - stretched(axis, first) for axis, (first, size) in edges)

    return sum(volume(piece.start, piece.shape) for piece in pieces) == volume([0] * len(shape), shape)
