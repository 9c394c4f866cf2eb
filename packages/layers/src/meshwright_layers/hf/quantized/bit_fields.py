"""Unpacks numbers of a few bits, which follow one another from the lowest bit of each word on."""

import math
from collections.abc import Callable

import numpy as np

from meshwright.arrays import Array

_WORD_BITS = 32


def unpack_fields(words: Array, bits: int) -> Array:
    """The numbers along the last axis, each in a uint8. A number may span two words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return data
    if bits == 4:
        return np.stack([data & 15, data >> 4], axis=-1).reshape(*data.shape[:-1], 2 * data.shape[-1])
    stream = np.unpackbits(data, axis=-1, bitorder="little")
    count = stream.shape[-1] // bits
    fields = stream[..., : count * bits].reshape(*data.shape[:-1], count, bits)
    return np.packbits(fields, axis=-1, bitorder="little")[..., 0]


def read_fields(read_words: Callable[[slice], Array], span: slice, bits: int) -> Array:
    """Some of the numbers that 32-bit words hold, reading only the words around them."""
    # Every 32nd number begins a word.
    runs_before, skipped = divmod(span.start, _WORD_BITS)
    words = read_words(slice(runs_before * bits, count_words(span.stop, bits)))
    return unpack_fields(words, bits)[..., skipped : skipped + span.stop - span.start]


def count_words(count: int, bits: int) -> int:
    """The 32-bit words that so many numbers take."""
    return math.ceil(count * bits / _WORD_BITS)


def signed(fields: Array, bits: int) -> Array:
    """Unsigned numbers, moved down by half their range, as int8."""
    return (fields - np.uint8(1 << (bits - 1))).view(np.int8)
