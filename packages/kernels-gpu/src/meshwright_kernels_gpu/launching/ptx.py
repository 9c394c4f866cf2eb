"""Runs inline PTX of a few 32-bit instructions in NumPy, so that the interpreter checks the text that a GPU gets."""

import re
from typing import Any

import numpy as np

from meshwright import MeshwrightError
from meshwright.arrays import Array


def _permute(a: Array, b: Array, selector: Array) -> Array:
    """`prmt`: each nibble picks one of the eight bytes. With its high bit, it takes that byte's sign in all bits."""
    source_bytes = np.uint64(b) << 32 | np.uint64(a)
    result: Array = np.uint64(0)
    for index in range(4):
        nibble = np.uint64(selector) >> 4 * index
        byte = source_bytes >> 8 * (nibble & 7) & 0xFF
        picked = np.where(nibble & 8, (byte >> 7) * 0xFF, byte)
        result = result | picked << 8 * index
    return result.astype(np.uint32)


_INSTRUCTIONS: dict[str, Any] = {
    "and.b32": np.bitwise_and,
    "or.b32": np.bitwise_or,
    "prmt.b32": _permute,
    "shr.u32": np.right_shift,
}


def run(text: str, inputs: list[Array], dtypes: list[Any], pack: int) -> list[Array]:
    """Run the PTX `text` on the inputs, and return a result of each of the `dtypes`.

    Each `pack` elements of an input or a result share 32-bit registers. Those of the results are numbered first.
    """
    counts = [max(1, pack * dtype.itemsize // 4) for dtype in dtypes]
    words = [word for x in inputs for word in np.ascontiguousarray(x).reshape(-1, pack).view(np.uint32).T]
    registers: dict[str, Array] = {f"${number}": word for number, word in enumerate(words, sum(counts))}
    for statement in filter(str.strip, text.strip("{} \n").split(";")):
        name, *operands = re.findall(r"[^\s,{}]+", statement)
        if name == "mov.b32" and re.match(r"\s*mov.b32\s*{", statement):
            word = registers[operands[2]]
            registers[operands[0]] = np.uint16(word)
            registers[operands[1]] = np.uint16(word >> 16)
        elif name in _INSTRUCTIONS:
            values = (np.uint32(int(x, 0)) if x[0].isdigit() else registers[x] for x in operands[1:])
            registers[operands[0]] = _INSTRUCTIONS[name](*values)
        elif name != ".reg":
            raise MeshwrightError(f"The interpreter cannot run the instruction {name}. Run this kernel on a GPU.")
    results = []
    first = 0
    for count, dtype in zip(counts, dtypes, strict=True):
        result_words = [registers[f"${number}"] for number in range(first, first + count)]
        results.append(np.stack(result_words, -1).view(dtype).reshape(inputs[0].shape))
        first += count
    return results
