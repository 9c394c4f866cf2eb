"""Holds a quantizer to what loading, sharding and checkpoints rely on."""

import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.arrays import Array, dtype_name
from meshwright.interfaces import Quantizer
from meshwright.kernels.comparison import assert_close, cotangent
from meshwright.plan import Plan, choose
from meshwright.preparation import prepare
from meshwright.quantized import QuantizedArray, quantize
from meshwright.runtime.seeds import generator
from meshwright.testing.kernels import frameworks_here


def check_quantizer(
    name: str, *, error: float, same_bytes: bool = True, frameworks: Sequence[str] | None = None, **options: Any
) -> None:
    """Assert that the quantizer of this name, with these options, keeps the contract of `interfaces.Quantizer`.

    `error` is the most that it may change normally distributed weights, as a share of their norm. Each of the
    `frameworks`, by default all that are installed, must give NumPy's bytes, also when traced. A format that sums
    cannot, so without `same_bytes` their weights may differ by a tenth of `error`. Last, `prepare` quantizes a
    layer with it, which needs meshwright-quant.
    """
    quantizer = choose("quantizers", {"name": name, **options}, Quantizer, "quant")
    assert quantizer.name == name, f"The quantizer is registered as {name!r}, but calls itself {quantizer.name!r}"
    again = type(quantizer)(**json.loads(quantizer.model_dump_json()))
    assert again == quantizer, f"{name}: its options change on their way through JSON, in which a run keeps its plan"
    assert hash(again) == hash(quantizer), f"{name}: equal options must have one hash, or JAX would compile again"

    for label, weight in _weights(quantizer):
        _check_round_trip(quantizer, weight, error, f"{name}, {label}")
    _check_cuts(quantizer)
    for framework in frameworks_here(frameworks):
        _check_framework(quantizer, framework, 0.0 if same_bytes else error / 10)
        _check_layer(quantizer, framework, error)


def _normal(*shape: int) -> Array:
    return generator(0, f"weight {shape}").standard_normal(shape, np.float32)


def _width(quantizer: Quantizer) -> int:
    """Of four blocks."""
    return 4 * (quantizer.block_size or 32)


def _stack(quantizer: Quantizer) -> Array:
    """Two matrices whose rows differ in size, and end inside a block. One row is zero."""
    return _normal(2, 6, _width(quantizer) + 3) * np.array([1, 0, 3, 1, 0.2, 1], np.float32)[:, None]


def _weights(quantizer: Quantizer) -> Iterator[tuple[str, Array]]:
    weight = _normal(24, _width(quantizer))
    yield "whole blocks", weight
    yield "a stack with a zero row and a last block that is not full", _stack(quantizer)
    yield "small weights", weight * np.float32(1e-8)
    yield "large weights", weight * np.float32(1e8)
    yield "a transposed view", weight.T.copy().T
    yield "bf16", weight.astype(ml_dtypes.bfloat16)


def _check_round_trip(quantizer: Quantizer, weight: Array, error: float, label: str) -> None:
    before = weight.copy()
    block = quantizer.block_size
    width = weight.shape[-1]
    with np.errstate(all="ignore"):
        codes, scales = quantizer.quantize(weight)
    assert np.array_equal(weight, before), f"{label}: quantize changed its argument"
    assert codes.dtype.kind in "iu", f"{label}: the codes are {codes.dtype}, and must be integers"
    assert codes.shape[:-1] == weight.shape[:-1], f"{label}: the codes are {codes.shape}, and must be (..., out, n)"
    wanted = (*weight.shape[:-1], -(-width // (block or width)))
    assert (dtype_name(scales), scales.shape) == ("float32", wanted), (
        f"{label}: the scales are {scales.dtype} {scales.shape}, and must be float32 {wanted}, one for each block"
    )
    assert np.isfinite(scales).all(), f"{label}: a scale is not finite"

    parts = {role: part.copy() for role, part in quantize(weight, quantizer).parts().items()}
    stored = {role: part.tobytes() for role, part in parts.items()}
    dense = QuantizedArray.from_parts(parts, width, quantizer).dequantize()
    assert stored == {role: part.tobytes() for role, part in parts.items()}, (
        f"{label}: dequantize changed its arguments"
    )
    own = quantizer.dequantize(codes, scales, width)
    assert dtype_name(own) == "float32", f"{label}: dequantize gives {own.dtype}, not float32"
    assert_close(dense, weight, error, label=f"{label}: the dequantized weight")
    assert not dense[~weight.any(axis=-1)].any(), f"{label}: a row of zeros must stay zero"


def _check_cuts(quantizer: Quantizer) -> None:
    """A process holds some rows, or some blocks of each, and must find there what the whole weight has."""
    name = quantizer.name
    width = _width(quantizer)
    weight = _normal(6, width) * np.float32(np.geomspace(1, 30, 6)[:, None] * np.geomspace(1, 30, width))
    codes, scales = quantizer.quantize(weight)
    dense = quantizer.dequantize(codes, scales, width)
    right = np.s_[:, codes.shape[1] // 2 :], np.s_[:, scales.shape[1] // 2 :], np.s_[:, width // 2 :]
    for label, (of_codes, of_scales, of_weight) in {"rows": (np.s_[1:3],) * 3, "columns": right}.items():
        part = dense[of_weight]
        assert np.array_equal(quantizer.dequantize(codes[of_codes], scales[of_scales], part.shape[1]), part), (
            f"{name}: some {label} of the codes and scales must stand for those {label} of the weight"
        )
    first_blocks = {"blocks": np.s_[:, : width // 2]} if quantizer.block_size else {}
    for label, index in ({"rows": np.s_[1:3]} | first_blocks).items():
        alone = quantizer.dequantize(*quantizer.quantize(weight[index]), weight[index].shape[1])
        assert np.array_equal(alone, dense[index]), f"{name}: the values of some {label} depend on the other {label}"


def _check_framework(quantizer: Quantizer, framework: str, tolerance: float) -> None:
    half: Any = import_module(f"meshwright.kernels.comparison.{framework}")
    weight = _stack(quantizer)
    wanted = quantize(weight, quantizer)

    def work(x: Array) -> tuple[Array, ...]:
        quantized = quantize(x, quantizer)
        return quantized.dequantize(), *quantized.parts().values()

    with half.placing("auto") as array:
        for label, results in ((framework, work(array(weight))), *half.traced(work, array(weight))):
            dense, *parts = map(half.to_numpy, results)
            for got, (role, part) in zip(parts, wanted.parts().items(), strict=True):
                what = f"{quantizer.name}: the {role} in {label}"
                assert (got.dtype, got.shape) == (part.dtype, part.shape), (
                    f"{what} have another dtype or shape than NumPy's"
                )
                assert tolerance or np.array_equal(got, part), f"{what} differ from NumPy's. See same_bytes."
            assert_close(
                dense, wanted.dequantize(), tolerance or 1e-6, label=f"{quantizer.name}: the weight in {label}"
            )


def _check_layer(quantizer: Quantizer, framework: str, error: float) -> None:
    half: Any = import_module(f"meshwright.kernels.comparison.{framework}")
    weight = _normal(16, _width(quantizer))
    x = _normal(8, _width(quantizer))
    layer = import_module(f"meshwright.testing.model.{framework}").linear(weight)
    layer = prepare(layer, Plan(quant=quantizer, device="cpu"))
    with half.placing("cpu") as array:
        dense = half.to_numpy(quantize(array(weight), quantizer).dequantize())
        y, dx = map(half.to_numpy, half.with_gradients(lambda x: (layer(x),), [array(x)])())
    tolerance = 2 * error if quantizer.train else 1e-5  # A layer that trains may round its input too.
    assert_close(y, x @ dense.T, tolerance, label=f"{quantizer.name}: a layer's output in {framework}")
    assert_close(
        dx, cotangent(y.shape) @ dense, tolerance, label=f"{quantizer.name}: its input's gradient in {framework}"
    )
