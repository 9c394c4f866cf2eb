"""Shards of token ids that were made elsewhere: NumPy's .npy, and raw .bin files."""

import math
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import limits
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.records import Place, Tokens, TokenStream

_TOKENS_PER_CHUNK = 2**17
# llm.c's shards begin with 256 int32: one of these magic numbers, a version, and the count of tokens.
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LLM_C_HEADER_BYTES = 1024
_RAW_DTYPES = {"uint16": "<u2", "uint32": "<u4"}


class _Header(NamedTuple):
    dtype: np.dtype[Any]
    #: Empty if the file does not say.
    shape: tuple[int, ...]


def read(file: DataFile, file_format: str) -> Iterator[Tokens | TokenStream]:
    """Read a shard. A matrix has a document in each row, and anything else is one stream.

    Args:
        file: The file.
        file_format: "npy", "uint16" or "uint32", or "bin" for a file whose header must give the width of its ids.
    """
    with file.open() as stream:
        if file_format == "npy":
            dtype, shape = _read_npy_header(stream, file.name)
        else:
            dtype, shape = _read_bin_header(stream, file.name, file_format)
        is_matrix = len(shape) == 2
        chunk_length = shape[1] if is_matrix else _TOKENS_PER_CHUNK
        if chunk_length > limits.MAX_CHARACTERS:
            raise limits.too_long_error(Place(file.name, "row", 1))
        count = 0
        ids = _read_ids(stream, file.name, dtype, chunk_length)
        while len(ids):
            next_ids = _read_ids(stream, file.name, dtype, chunk_length)
            if is_matrix:
                yield Tokens(Place(file.name, "row", count // chunk_length + 1), ids)
            else:
                yield TokenStream(Place(file.name, "token", count + 1), ids, is_last=not len(next_ids))
            count += len(ids)
            ids = next_ids
    if shape and count != math.prod(shape):
        raise UsageError(f"{file.name} has {count:,} tokens, and its header says {math.prod(shape):,}. Copy it again.")


def _read_ids(stream: IO[bytes], name: str, dtype: np.dtype[Any], count: int) -> Array:
    data = stream.read(count * dtype.itemsize)
    if len(data) % dtype.itemsize:
        raise UsageError(f"{name} ends inside a token of {dtype.itemsize} bytes. Check data.format, or copy it again.")
    return np.frombuffer(data, dtype)


def _read_npy_header(stream: IO[bytes], name: str) -> _Header:
    try:
        is_version_1 = np.lib.format.read_magic(stream) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_version_1 else np.lib.format.read_array_header_2_0
        shape, is_fortran_order, dtype = read_header(stream)
    except ValueError as error:
        raise UsageError(f"{name} is no .npy file ({error}). Write it with numpy.save.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (is_fortran_order and len(shape) == 2):
        order = " in Fortran order" if is_fortran_order else ""
        raise UsageError(
            f"{name} holds {dtype} of shape {shape}{order}. Save token ids as a vector or C-ordered matrix of integers."
        )
    return _Header(dtype, shape)


def _read_bin_header(stream: IO[bytes], name: str, file_format: str) -> _Header:
    """Read llm.c's header, or rewind if the file has none."""
    header = stream.read(_LLM_C_HEADER_BYTES)
    magic = int.from_bytes(header[:4], "little")
    if len(header) == _LLM_C_HEADER_BYTES and magic in _LLM_C_DTYPES:
        dtype = np.dtype(_LLM_C_DTYPES[magic])
        if file_format in _RAW_DTYPES and _RAW_DTYPES[file_format] != _LLM_C_DTYPES[magic]:
            raise UsageError(f"{name} has a header that says {dtype}, and not {file_format}. Remove data.format.")
        token_count = int.from_bytes(header[8:12], "little")
        return _Header(dtype, (token_count,))
    if file_format not in _RAW_DTYPES:
        raise UsageError(f'{name} does not say how wide its token ids are. Set data.format to "uint16" or "uint32".')
    stream.seek(0)
    return _Header(np.dtype(_RAW_DTYPES[file_format]), ())
