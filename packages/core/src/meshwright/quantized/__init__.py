"""Quantized arrays: codes and scales, with the format that gives them meaning."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import wrapt

from meshwright.arrays import Array, is_floating, namespace
from meshwright.descriptions import Call
from meshwright.errors import UsageError
from meshwright.interfaces import Quantizer
from meshwright.kernels.comparison import Sample
from meshwright.kernels.first_use import Normal, checked_on
from meshwright.plan import choose
from meshwright.quantized import _quantize
from meshwright.quantized._dequantize import dequantize
from meshwright.registry import registry

__all__ = ["QuantizedArray", "dequantize", "four_bit_levels", "parts_of", "quantize"]


@dataclass(frozen=True, eq=False)
class QuantizedArray:
    """A quantized weight of shape (..., out, in). In JAX it is a pytree.

    Attributes:
        codes: The integer codes, (..., out, n).
        scales: One f32 for each block. Where there is a `scale_table`, they are bytes that index it.
        in_features: The length of the dense weight's rows.
        quantizer: The format.
        scale_table: With double quantization, the f32 values of the scales, (..., 256).
        extras: The quantizer's `extra_arrays`, such as zero points, by name.
    """

    codes: Array
    scales: Array
    in_features: int
    quantizer: Quantizer
    scale_table: Array | None = None
    extras: Mapping[str, Array] = field(default_factory=dict)

    @classmethod
    def of(
        cls, codes: Array, scales: Array, in_features: int, quantizer: Quantizer, extras: Sequence[Array] = ()
    ) -> "QuantizedArray":
        """Build one from what `Quantizer.quantize` returns. The f32 scales go into a table if the format has one."""
        by_name = dict(zip(quantizer.extra_arrays, extras, strict=True))
        if not quantizer.has_scale_table:
            return cls(codes, scales, in_features, quantizer, None, by_name)
        indices, table = quantizer.tabulate(scales)
        return cls(codes, indices, in_features, quantizer, table, by_name)

    @classmethod
    def from_parts(cls, parts: Mapping[str, Array], in_features: int, quantizer: Quantizer) -> "QuantizedArray":
        """Build one from the arrays that `parts` returns."""
        xp = namespace(parts["codes"])
        floats = "scale_table" if quantizer.has_scale_table else "scales"
        arrays = {**parts, floats: xp.bitcast(parts[floats], xp.float32)}
        extras = {name: parts[name] for name in quantizer.extra_arrays}
        return cls(arrays["codes"], arrays["scales"], in_features, quantizer, arrays.get("scale_table"), extras)

    def parts(self) -> dict[str, Array]:
        """Its arrays by name, with floats as int32 bits, which no cast of a model's floats rounds, not even FSDP2's."""
        xp = namespace(self.codes)
        arrays = {"codes": self.codes, "scales": self.scales, "scale_table": self.scale_table, **self.extras}
        return {name: xp.bitcast(x, xp.int32) if is_floating(x) else x for name, x in arrays.items() if x is not None}

    def converted(self, convert: Callable[[Array], Array]) -> "QuantizedArray":
        """A copy with each of its arrays converted, as to another framework or device."""
        table = None if self.scale_table is None else convert(self.scale_table)
        extras = {name: convert(x) for name, x in self.extras.items()}
        scales = convert(self.scales)
        return QuantizedArray(convert(self.codes), scales, self.in_features, self.quantizer, table, extras)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dense weight."""
        return (*self.codes.shape[:-1], self.in_features)

    def block_scales(self) -> Array:
        """Each block's scale, in f32."""
        if self.scale_table is None:
            return self.scales
        xp = namespace(self.scales)
        shape = self.scales.shape
        indices = xp.reshape(xp.astype(self.scales, xp.int32), (*shape[:-2], math.prod(shape[-2:])))
        return xp.reshape(xp.take_along_axis(self.scale_table, indices, axis=-1), shape)

    def dequantize(self, dtype: Any = None) -> Array:
        """Dequantize to the dense weight.

        Args:
            dtype: A dtype of the arrays' framework. By default, f32.
        """
        xp = namespace(self.codes)
        # Only on a CPU, since a GPU's kernel may round twice.
        if self.codes.ndim == 2 and xp.is_local(self.codes) and xp.device_kind(self.codes) == "cpu":
            return dequantize(self, dtype=xp.float32 if dtype is None else dtype)
        return self.dequantize_without_kernel(dtype)

    def dequantize_without_kernel(self, dtype: Any = None) -> Array:
        """`dequantize`, by the quantizer's own arithmetic and no kernel."""
        dense = self.quantizer.dequantize(self.codes, self.block_scales(), self.in_features, **self.extras)
        return dense if dtype is None else namespace(dense).astype(dense, dtype, copy=False)


def _register_as_pytree(jax: Any) -> None:
    arrays = ["codes", "scales", "scale_table", "extras"]
    jax.tree_util.register_dataclass(QuantizedArray, arrays, ["in_features", "quantizer"])


wrapt.register_post_import_hook(_register_as_pytree, "jax")


def quantize(weight: Array, quantizer: str | Quantizer, **options: Any) -> QuantizedArray:
    """Quantize a weight along its last axis.

    Args:
        weight: A floating NumPy, torch or JAX array, (..., out, in). It must be finite.
        quantizer: A format's name, such as "nf4", or a `Quantizer`.
        **options: With a name, the format's other keys, such as `block_size`.
    """
    if unused := sorted(options.keys() & {"targets", "ignore", "fused_experts", "train"}):
        raise UsageError(f"{unused[0]} is for the layers of a model. Put it into the [quant] of a plan for prepare.")
    if isinstance(quantizer, str):
        chosen = choose("quantizers", {"name": quantizer, **options}, Quantizer, "quant")
    elif options:
        raise UsageError(f"{', '.join(options)} can only be given together with a quantizer's name.")
    else:
        chosen = quantizer
    xp = namespace(weight)
    if not is_floating(weight) or weight.ndim == 0 or weight.shape[-1] == 0:
        raise UsageError(f"quantize needs rows of floats, not {weight.dtype} of shape {tuple(weight.shape)}.")
    codes, scales, *extras = _quantize.quantize(weight, chosen)
    if xp.is_concrete(scales) and not xp.all(xp.isfinite(scales)):
        raise UsageError("A weight that holds NaN or infinity cannot be quantized. Check where it came from.")
    return QuantizedArray.of(codes, scales, weight.shape[-1], chosen, extras)


def parts_of(matrix: Array | QuantizedArray) -> tuple[tuple[str, int], tuple[Any, Any, Any]]:
    """Take a weight apart for a kernel: its format, and its arrays.

    Args:
        matrix: A quantized or a dense weight.

    Returns:
        The format's name and its block size, or 0 for whole rows. Then the codes, the scales, and the scale table
        or else the array `zero_points`, which have no gradient. A dense weight gives `("", 0), (matrix, None, None)`.
        A kernel must decline a format that has other arrays, as it does every format whose name it does not know.
    """
    if not isinstance(matrix, QuantizedArray):
        return ("", 0), (matrix, None, None)
    quantizer = matrix.quantizer
    third = matrix.extras.get("zero_points") if matrix.scale_table is None else _detached(matrix.scale_table)
    arrays = (matrix.codes, _detached(matrix.scales), third)
    return (quantizer.name, quantizer.block_size or 0), arrays


def _detached(x: Array | None) -> Array | None:
    # Only a torch tensor knows that it has no gradient.
    if x is None or not getattr(x, "requires_grad", True):
        return x
    return namespace(x).stop_gradient(x)


@cache
def four_bit_levels(name: str) -> tuple[float, ...]:
    """The codebook of a 4-bit format: the values of the codes 0 to 15, at a scale of 1 and a zero point of 0.

    Args:
        name: The format's name, such as "nf4".
    """
    quantizer = choose("quantizers", {"name": name, "block_size": 16}, Quantizer, "quant")
    codes = 0x22 * np.arange(8, dtype=np.uint8)[None] + 1  # The bytes 0x01, 0x23, ... 0xEF.
    extras = {key: np.zeros((1, 1) if kind == "block" else 16, np.int8) for key, kind in quantizer.extra_arrays.items()}
    return tuple(quantizer.dequantize(codes, np.ones((1, 1), np.float32), 16, **extras)[0].tolist())


def in_format_of(call: Call, weight: Array) -> Array | QuantizedArray:
    """For a first-use check: a NumPy weight, quantized if the call names a quantizer."""
    names = call.features & set(registry().names("quantizers"))
    return quantize(weight, min(names)) if names else weight


@checked_on("dequantize")
def _dequantize_samples(call: Call, normal: Normal) -> Iterator[Sample]:
    arguments = {"weight": in_format_of(call, normal(80, call.width)), "dtype": call.dtype}
    if "adapter" in call.features:
        arguments |= {"a": normal(16, call.width), "b": normal(80, 16), "scale": 0.2}
    yield Sample(dequantize, {}, arguments)
