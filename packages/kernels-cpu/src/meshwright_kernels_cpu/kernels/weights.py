"""Describes weights, quantized or dense, as weights.h reads them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from meshwright import QuantizedArray, UsageError
from meshwright.arrays import Array
from meshwright.quantized import four_bit_levels, parts_of
from meshwright_kernels_cpu.support import FORMATS, FOUR_BIT, ZERO_POINTS


def flatten_weights(weights: Sequence[Array | QuantizedArray]) -> tuple[str, list[Array]]:
    """Each weight's quantizer and block size as one text, such as "nf4:64,:0", and each weight's three arrays."""
    described = [parts_of(weight) for weight in weights]
    formats = ",".join([f"{name}:{block_size}" for (name, block_size), _ in described])
    return formats, [x for _, parts in described for x in parts]


def weight_numbers(formats: str, width: int, *arrays: Array) -> tuple[float, ...]:
    """The scalar fields of each `Weight` of weights.h. The library trusts the shapes, so they are checked here."""
    specs = tuple([x if x is None else (x.shape, x.dtype) for x in arrays])
    try:
        return _checked_weight_numbers(formats, width, specs)
    except TypeError:  # The sizes are a compiler's symbols, and nothing will run.
        return ()


@cache
def _checked_weight_numbers(formats: str, width: int, specs: tuple[Any, ...]) -> tuple[float, ...]:
    numbers: list[float] = []
    for index, weight_format in enumerate(formats.split(",")):
        name, size = weight_format.split(":")
        block_size = int(size) or width
        parts = [_plain_spec(spec) for spec in specs[3 * index : 3 * index + 3]]
        if not _parts_fit(parts, name, width, block_size):
            raise UsageError(
                f"A {name or 'dense'} weight of {width} inputs cannot have the parts {parts}. "
                "Make it with meshwright.quantize, and cut it only between blocks."
            )
        format_code = FORMATS.get(name, 0)
        levels = four_bit_levels(name) if format_code == FOUR_BIT else [0] * 16
        numbers += [format_code + ZERO_POINTS.get(name, 0), block_size, *levels]
    return tuple(numbers)


def _plain_spec(spec: Any) -> tuple[tuple[int, ...], str] | None:
    """A shape and a dtype as a tuple and a name, whatever the framework."""
    if spec is None:
        return None
    shape, dtype = spec
    return tuple(shape), str(dtype).removeprefix("torch.")


def _parts_fit(parts: list[Any], quantizer: str, width: int, block_size: int) -> bool:
    """Whether the shapes and dtypes of its three arrays are those of such a weight."""
    (codes_shape, codes_dtype), scales, table = parts
    height = codes_shape[0]
    blocks = -(-width // block_size)
    codes_per_byte = 2 if FORMATS.get(quantizer) == FOUR_BIT else 1
    if codes_shape != (height, blocks * block_size // codes_per_byte):
        return False
    if not quantizer:
        return True
    if quantizer in ZERO_POINTS:
        by_block = [((height, blocks), "float32"), ((height, blocks), "int8")]
        return [scales, table] == by_block and bool(codes_dtype.endswith("int8"))
    scales_fit = scales == ((height, blocks), "uint8" if table else "float32")
    table_fits = table in (None, ((256,), "float32"))
    return bool(scales_fit and table_fits and codes_dtype.endswith("int8"))
