"""Rounds a weight to the 4-bit formats or to int8, with the reference's bytes."""

from functools import cache
from itertools import pairwise

import numpy as np

from meshwright.arrays import Array, namespace
from meshwright.interfaces import Quantizer
from meshwright.quantized import four_bit_levels
from meshwright_kernels_cpu.kernels.inputs import as_rows
from meshwright_kernels_cpu.launching import Output, launch
from meshwright_kernels_cpu.support import FORMATS


def quantize(weight: Array, quantizer: Quantizer) -> tuple[Array, Array]:
    xp = namespace(weight)
    rows = as_rows(weight)
    block_size = quantizer.block_size or rows.shape[1]
    blocks = -(-rows.shape[1] // block_size)
    if quantizer.name == "int8":
        codes_output = Output((len(rows), blocks * block_size), xp.int8)
        numbers: tuple[float, ...] = (1 / 127,)
    else:
        codes_output = Output((len(rows), blocks * block_size // 2), xp.uint8)
        numbers = (1, *_level_boundaries(quantizer.name))
    outputs = codes_output, Output((len(rows), blocks), xp.float32)
    codes, scales = launch("quantize", [rows], outputs, FORMATS[quantizer.name], block_size, *numbers)
    leading_shape = weight.shape[:-1]
    return codes.reshape(*leading_shape, codes_output.shape[1]), scales.reshape(*leading_shape, blocks)


@cache
def _level_boundaries(name: str) -> tuple[float, ...]:
    """The lowest level's code, and then each boundary between levels, with how the code changes there."""
    levels = np.array(four_bit_levels(name), np.float32)
    codes = np.argsort(levels, kind="stable").tolist()
    numbers = [codes[0]]
    for lower, upper in pairwise(codes):
        midpoint = float((levels[lower] + levels[upper]) / 2)
        numbers += [midpoint or 2.0**-126, upper - lower]
    return tuple(numbers)
