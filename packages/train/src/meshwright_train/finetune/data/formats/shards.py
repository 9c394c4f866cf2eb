"""Token ids that were made elsewhere: NumPy's .npy, and raw .bin files."""

import math
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.records import Place, Tokens, TokenStream

_TOKENS_AT_ONCE = 2**17
# llm.c's shards begin with 256 int32: one of these numbers, a version, and the count of tokens.
_HEADED = {20240520: "<u2", 20240801: "<u4"}
_HEADER_BYTES = 1024
_RAW = {"uint16": "<u2", "uint32": "<u4"}


def read(file: DataFile, kind: str) -> Iterator[Tokens | TokenStream]:
    """A matrix has a document in each row. Anything else is one stream."""
    with file.open() as stream:
        dtype, shape = _npy_header(stream, file.name) if kind == "npy" else _raw_header(stream, file.name, kind)
        count = 0
        size = shape[1] if len(shape) == 2 else _TOKENS_AT_ONCE
        if size > limits.CHARACTERS:
            raise limits.too_long(Place(file.name, "row", 1))
        ids = _next_ids(stream, file.name, dtype, size)
        while len(ids):
            following = _next_ids(stream, file.name, dtype, size)
            if len(shape) == 2:
                yield Tokens(Place(file.name, "row", count // size + 1), ids)
            else:
                yield TokenStream(Place(file.name, "token", count + 1), ids, is_last=not len(following))
            count = count + len(ids)
            ids = following
    if shape and count != math.prod(shape):
        raise UsageError(f"{file.name} has {count:,} tokens, and its header says {math.prod(shape):,}. Copy it again.")


def _next_ids(stream: IO[bytes], name: str, dtype: np.dtype[Any], count: int) -> Array:
    if len(raw := stream.read(count * dtype.itemsize)) % dtype.itemsize:
        raise UsageError(f"{name} ends inside a token of {dtype.itemsize} bytes. Check data.format, or copy it again.")
    return np.frombuffer(raw, dtype)


def _npy_header(stream: IO[bytes], name: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    try:
        is_old = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_old else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read_header(stream)
    except ValueError as error:
        raise UsageError(f"{name} is no .npy file ({error}). Write it with numpy.save.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_columns and len(shape) == 2):
        order = " in Fortran order" * by_columns
        raise UsageError(
            f"{name} holds {dtype} of shape {shape}{order}. Save token ids as a vector or C-ordered matrix of integers."
        )
    return dtype, shape


def _raw_header(stream: IO[bytes], name: str, kind: str) -> tuple[np.dtype[Any], tuple[int, ...]]:
    header = stream.read(_HEADER_BYTES)
    if len(header) == _HEADER_BYTES and (dtype := _HEADED.get(int.from_bytes(header[:4], "little"))):
        if _RAW.get(kind, dtype) != dtype:
            raise UsageError(f"{name} has a header that says {np.dtype(dtype)}, and not {kind}. Remove data.format.")
        return np.dtype(dtype), (int.from_bytes(header[8:12], "little"),)
    if kind not in _RAW:
        raise UsageError(f'{name} does not say how wide its token ids are. Set data.format to "uint16" or "uint32".')
    stream.seek(0)
    return np.dtype(_RAW[kind]), ()
