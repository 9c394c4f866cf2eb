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
    is_int8 = quantizer.name == "int8"
    block = quantizer.block_size or rows.shape[1]
    blocks = -(-rows.shape[1] // block)
    codes = Output((len(rows), blocks * block // (2 - is_int8)), xp.int8 if is_int8 else xp.uint8)
    numbers = (1 / 127,) if is_int8 else (1, *_steps(quantizer.name))
    outputs = codes, Output((len(rows), blocks), xp.float32)
    found = launch("quantize", [rows], outputs, FORMATS[quantizer.name], block, *numbers)
    return found[0].reshape(*weight.shape[:-1], codes.shape[1]), found[1].reshape(*weight.shape[:-1], blocks)


@cache
def _steps(name: str) -> tuple[float, ...]:
    """The lowest level's code, and then each boundary between levels, with how the code changes there."""
    levels = np.array(four_bit_levels(name), np.float32)
    order = np.argsort(levels, kind="stable").tolist()
    steps = [(float((levels[a] + levels[b]) / 2) or 2.0**-126, b - a) for a, b in pairwise(order)]
    return order[0], *(number for step in steps for number in step)
