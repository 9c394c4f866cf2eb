"""The quantizers' suite: what loading, sharding and checkpoints rely on."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.arrays import Array, dtype_name
from meshwright.interfaces import Quantizer
from meshwright.kernels.comparison import assert_close, backend, cotangent
from meshwright.linear import quantized_parameters
from meshwright.plan import Plan, choose
from meshwright.preparation import prepare
from meshwright.quantized import QuantizedArray, quantize
from meshwright.runtime.seeds import generator
from meshwright.testing import model
from meshwright.testing.kernels import installed_frameworks


def check_quantizer(
    name: str, *, error: float, same_bytes: bool = True, frameworks: Sequence[str] | None = None, **options: Any
) -> None:
    """Assert that a quantizer keeps the contract of `interfaces.Quantizer`.

    Last, `prepare` quantizes a layer with it, which needs meshwright-quant.

    Args:
        name: The quantizer's name.
        error: The most that it may change normally distributed weights, relative to their norm.
        same_bytes: Whether each framework must give NumPy's bytes, also when traced. A format that sums cannot, so
            without this their weights may differ by a tenth of `error`.
        frameworks: The frameworks to compare with NumPy. By default, all that are installed.
        **options: The quantizer's other keys.
    """
    quantizer = choose("quantizers", {"name": name, **options}, Quantizer, "quant")
    assert quantizer.name == name, f"The quantizer is registered as {name!r}, but calls itself {quantizer.name!r}"
    reloaded = type(quantizer)(**json.loads(quantizer.model_dump_json()))
    assert reloaded == quantizer, f"{name}: its options change on their way through JSON, in which a run keeps its plan"
    assert hash(reloaded) == hash(quantizer), f"{name}: equal options must have one hash, or JAX would compile again"

    for label, weight in _weights(quantizer):
        _check_round_trip(quantizer, weight, error, f"{name}, {label}")
    _check_shards(quantizer)
    if frameworks is None:
        frameworks = installed_frameworks()
    for framework in frameworks:
        _check_framework(quantizer, framework, 0.0 if same_bytes else error / 10)
        _check_layer(quantizer, framework, error)


def _normal(*shape: int) -> Array:
    return generator(0, f"weight {shape}").standard_normal(shape, np.float32)


def _width(quantizer: Quantizer) -> int:
    """The width of four blocks."""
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


def _arrays(quantizer: Quantizer, weight: Array) -> tuple[Array, Array, dict[str, Array]]:
    """The codes, the f32 scales, and the extra arrays by name."""
    codes, scales, *extras = quantizer.quantize(weight)
    names = list(quantizer.extra_arrays)
    assert len(extras) == len(names), f"{quantizer.name}: quantize must return the codes, the scales, and then {names}"
    return codes, scales, dict(zip(names, extras, strict=True))


def _rounded(quantizer: Quantizer, weight: Array) -> Array:
    codes, scales, extras = _arrays(quantizer, weight)
    return quantizer.dequantize(codes, scales, weight.shape[-1], **extras)


def _check_round_trip(quantizer: Quantizer, weight: Array, error: float, label: str) -> None:
    before = weight.copy()
    block = quantizer.block_size
    width = weight.shape[-1]
    with np.errstate(all="ignore"):
        codes, scales, extras = _arrays(quantizer, weight)
    assert np.array_equal(weight, before), f"{label}: quantize changed its argument"
    assert codes.dtype.kind in "iu", f"{label}: the codes are {codes.dtype}, and must be integers"
    assert codes.shape[:-1] == weight.shape[:-1], f"{label}: the codes are {codes.shape}, and must be (..., out, n)"
    blocks_per_row = math.ceil(width / (block or width))
    wanted = (*weight.shape[:-1], blocks_per_row)
    assert (dtype_name(scales), scales.shape) == ("float32", wanted), (
        f"{label}: the scales are {scales.dtype} {scales.shape}, and must be float32 {wanted}, one for each block"
    )
    assert np.isfinite(scales).all(), f"{label}: a scale is not finite"
    shapes = {"block": wanted, "column": (*weight.shape[:-2], width)}
    for name, kind in quantizer.extra_arrays.items():
        extra = extras[name]
        assert extra.dtype.kind in "iu", f"{label}: {name} is {extra.dtype}, and must be integers"
        assert extra.shape == shapes[kind], f"{label}: {name} is {extra.shape}, and must be {shapes[kind]}"

    parts = {role: part.copy() for role, part in quantize(weight, quantizer).parts().items()}
    stored = {role: part.tobytes() for role, part in parts.items()}
    dense = QuantizedArray.from_parts(parts, width, quantizer).dequantize()
    assert stored == {role: part.tobytes() for role, part in parts.items()}, (
        f"{label}: dequantize changed its arguments"
    )
    direct = quantizer.dequantize(codes, scales, width, **extras)
    assert dtype_name(direct) == "float32", f"{label}: dequantize gives {direct.dtype}, not float32"
    assert_close(dense, weight, error, label=f"{label}: the dequantized weight")
    assert not dense[~weight.any(axis=-1)].any(), f"{label}: a row of zeros must stay zero"


def _check_shards(quantizer: Quantizer) -> None:
    """A process holds some rows, or some blocks of each, and must find there what the whole weight has."""
    name = quantizer.name
    width = _width(quantizer)
    weight = _normal(6, width) * np.float32(np.geomspace(1, 30, 6)[:, None] * np.geomspace(1, 30, width))
    codes, scales, extras = _arrays(quantizer, weight)
    dense = _rounded(quantizer, weight)
    parameters = quantized_parameters(quantizer)

    def rows_of(role: str, x: Array) -> Array:
        return x if parameters[role].out_axis is None else x[1:3]

    def columns_of(role: str, x: Array) -> Array:
        return x if parameters[role].in_axis is None else x[..., x.shape[-1] // 2 :]

    for label, cut in {"rows": rows_of, "columns": columns_of}.items():
        wanted = cut("codes", dense)
        shard_extras = {role: cut(role, x) for role, x in extras.items()}
        shard = quantizer.dequantize(cut("codes", codes), cut("scales", scales), wanted.shape[1], **shard_extras)
        assert np.array_equal(shard, wanted), (
            f"{name}: some {label} of the codes and scales must stand for those {label} of the weight"
        )

    indices: dict[str, Any] = {"rows": np.s_[1:3]}
    if quantizer.block_size:
        indices["blocks"] = np.s_[:, : width // 2]
    for label, index in indices.items():
        alone = _rounded(quantizer, weight[index])
        assert np.array_equal(alone, dense[index]), f"{name}: the values of some {label} depend on the other {label}"


def _check_framework(quantizer: Quantizer, framework: str, tolerance: float) -> None:
    """With a tolerance of 0, the bytes must be NumPy's."""
    runner = backend(framework)
    weight = _stack(quantizer)
    wanted = quantize(weight, quantizer)

    def round_trip(x: Array) -> tuple[Array, ...]:
        quantized = quantize(x, quantizer)
        return quantized.dequantize(), *quantized.parts().values()

    with runner.placing("auto") as place:
        eager = (framework, round_trip(place(weight)))
        for mode, results in (eager, *runner.traced(round_trip, place(weight))):
            dense, *parts = map(runner.to_numpy, results)
            for got, (role, part) in zip(parts, wanted.parts().items(), strict=True):
                subject = f"{quantizer.name}: the {role} in {mode}"
                assert (got.dtype, got.shape) == (part.dtype, part.shape), (
                    f"{subject} have another dtype or shape than NumPy's"
                )
                assert tolerance or np.array_equal(got, part), f"{subject} differ from NumPy's. See same_bytes."
            assert_close(dense, wanted.dequantize(), tolerance or 1e-6, label=f"{quantizer.name}: the weight in {mode}")


def _check_layer(quantizer: Quantizer, framework: str, error: float) -> None:
    runner = backend(framework)
    weight = _normal(16, _width(quantizer))
    x = _normal(8, _width(quantizer))
    layer = model.backend(framework).linear(weight)
    layer = prepare(layer, Plan(quant=quantizer, device="cpu"))
    with runner.placing("cpu") as place:
        dense = runner.to_numpy(quantize(place(weight), quantizer).dequantize())
        forward_backward = runner.with_gradients(lambda x: (layer(x),), [place(x)])
        y, grad_input = map(runner.to_numpy, forward_backward())
    tolerance = 2 * error if quantizer.train else 1e-5  # A layer that trains may round its input too.
    name = quantizer.name
    assert_close(y, x @ dense.T, tolerance, label=f"{name}: a layer's output in {framework}")
    grad_output = cotangent(y.shape)
    assert_close(grad_input, grad_output @ dense, tolerance, label=f"{name}: its input's gradient in {framework}")
