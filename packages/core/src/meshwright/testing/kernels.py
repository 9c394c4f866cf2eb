"""The cases that every kernel of an op must pass, in values and gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from meshwright import ops
from meshwright.arrays import Array
from meshwright.ops.activations import ACTIVATIONS
from meshwright.quantized import quantize
from meshwright.seeds import generator

# A few roundings of the inputs' dtype, as a share of the result's norm.
_TOLERANCES = {"float32": 1e-5, "float16": 3e-3, "bfloat16": 2e-2}


@dataclass(frozen=True, eq=False)
class KernelCase:
    """One call: the `inputs` that get gradients, and the other `arguments`, as NumPy values."""

    op: str
    label: str
    inputs: dict[str, Array]
    arguments: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op}-{self.label}"


def kernel_cases(op: str) -> list[KernelCase]:
    """The shared cases of one op. Those of the matrix products need the nf4 quantizer."""
    return [KernelCase(op, *case) for case in _CASES[op](generator(0, op))]


def check_kernel(case: KernelCase, implementation: str, framework: str, dtype: str = "float32") -> None:
    """Assert that a kernel's results and gradients equal the reference's, given the same inputs."""
    half = import_module(f"meshwright.testing.{framework}")

    def run(kernel: str) -> list[Array]:
        arguments = {k: half.array(v) if isinstance(v, np.ndarray) else v for k, v in case.arguments.items()}
        if case.op == "quantized_matmul" or case.label.startswith("nf4"):
            arguments["weight"] = quantize(arguments["weight"], "nf4")

        def call(*inputs: Array) -> tuple[Array, ...]:
            result = getattr(ops, case.op)(
                **dict(zip(case.inputs, inputs, strict=True)), **arguments, implementation=kernel
            )
            return result if isinstance(result, tuple) else (result,)

        found: list[Array] = half.results_and_gradients(call, [half.array(x, dtype) for x in case.inputs.values()])
        return found

    for index, (got, wanted) in enumerate(zip(run(implementation), run("reference"), strict=True)):
        assert got.dtype == wanted.dtype, f"{case}: array {index} is {got.dtype}, not {wanted.dtype}"
        # Where the true gradient is 0 by cancellation, what is left is rounding of values near 1.
        floor = _TOLERANCES[dtype] * math.sqrt(wanted.size) * (not np.any(wanted))
        assert_close(got, wanted, _TOLERANCES[dtype], floor, label=f"{case}: array {index}")


def assert_close(got: Array, wanted: Array, relative: float, absolute: float = 0.0, *, label: str = "") -> None:
    """Assert |got - wanted| <= relative * |wanted| + absolute in the 2-norm. Infinities must be equal."""
    got, wanted = np.asarray(got).astype(np.float64), np.asarray(wanted).astype(np.float64)
    assert got.shape == wanted.shape, f"{label} has shape {got.shape}, not {wanted.shape}"
    finite = np.isfinite(wanted)
    assert np.array_equal(got[~finite], wanted[~finite]), f"{label} differs where the right value is not finite"
    error, size = np.linalg.norm(got[finite] - wanted[finite]), np.linalg.norm(wanted[finite])
    assert error <= relative * size + absolute, f"{label} is off by {error:.3g}, in a norm of {size:.3g}"


_Cases = Iterator[tuple[str, dict[str, Array], dict[str, Any]]]


def _attention(rng: np.random.Generator) -> _Cases:
    def qkv(length: int, kv_length: int | None = None, kv_heads: int = 2, v_width: int = 32) -> dict[str, Array]:
        keys = (2, kv_length or length, kv_heads)
        shapes = {"q": (2, length, 4, 32), "k": (*keys, 32), "v": (*keys, v_width)}
        return {name: rng.standard_normal(shape) for name, shape in shapes.items()}

    for length in (1, 17, 127, 129, 200):
        yield f"causal-{length}", qkv(length), {"causal": True}
    segments = np.array([[1] * 5 + [2] * 270 + [3] * 20 + [0] * 5, [1] * 130 + [2] * 1 + [3] * 169], np.int32)
    mask = rng.random((2, 1, 150, 150)) < 0.5
    mask[:, :, 3] = mask[:, :, :, :70] = False
    yield "dense", qkv(33, 150, kv_heads=4, v_width=16), {"scale": 0.1, "return_lse": True}
    yield "fewer-queries", qkv(5, 140, kv_heads=1), {"causal": True}
    yield "fewer-keys", qkv(200, 40), {"causal": True, "return_lse": True}
    yield "offset", qkv(140, 300), {"causal": True, "q_offset": 37}
    yield "window", qkv(300), {"window": 70}
    yield "window-past-keys", qkv(140, 20), {"window": 3, "q_offset": 10, "return_lse": True}
    yield "packed", qkv(300), {"causal": True, "segment_ids": segments}
    yield "packed-window-softcap", qkv(300), {"window": 100, "segment_ids": segments, "softcap": 1.5}
    other = {"segment_ids": segments[:, 100:], "kv_segment_ids": segments[:, :150], "return_lse": True}
    yield "other-segments", qkv(200, 150), other
    yield "mask", qkv(150), {"mask": mask, "return_lse": True}
    yield "key-mask", qkv(150), {"mask": mask[:, :, :1], "causal": True}
    yield "bias", qkv(140) | {"bias": rng.standard_normal((4, 140, 140))}, {"causal": True, "softcap": 2.0}
    yield "key-bias", qkv(140) | {"bias": rng.standard_normal((2, 1, 1, 140))}, {}
    yield "dropout", qkv(140), {"causal": True, "dropout": 0.3, "seed": 7, "return_lse": True}
    one = (1, 1, 1, 64)
    yield "far-apart", {"q": np.full(one, 4.0), "k": np.full(one, -4.0), "v": rng.standard_normal(one)}, {}


def _norm(rng: np.random.Generator) -> _Cases:
    for kind in ("rmsnorm", "layernorm"):
        x, weight, bias = rng.standard_normal((3, 5, 67)) + 1, rng.standard_normal(67), rng.standard_normal(67)
        yield kind, {"x": x, "weight": weight, "bias": bias}, {"kind": kind, "eps": 0.1}
        yield f"{kind}-bare", {"x": x[0, 0]}, {"kind": kind}
        yield f"{kind}-zero-centered", {"x": x, "weight": weight}, {"kind": kind, "zero_centered": True}


def _gated_activation(rng: np.random.Generator) -> _Cases:
    for name in ACTIVATIONS:
        gate, up = 3 * rng.standard_normal((2, 3, 67)), rng.standard_normal((2, 3, 67))
        gate[0, 0, :2] = -200, 0
        yield name, {"gate": gate, "up": up}, {"activation": name}


def _rotary(rng: np.random.Generator) -> _Cases:
    for label, shape, interleaved in (("halves", (7, 8), False), ("interleaved-partial", (2, 7, 3), True)):
        angles = rng.uniform(0, 7, shape).astype(np.float32)
        tables = {"cos": np.cos(angles), "sin": np.sin(angles), "interleaved": interleaved}
        yield label, {"x": rng.standard_normal((2, 7, 3, 16))}, tables


def _quantized_matmul(rng: np.random.Generator) -> _Cases:
    for rows, width, out in (((), 64, 1), ((1,), 128, 67), ((3, 43), 100, 33)):
        weight = rng.standard_normal((out, width)).astype(np.float32)
        yield f"{math.prod(rows)}x{width}x{out}", {"x": rng.standard_normal((*rows, width))}, {"weight": weight}


def _grouped_matmul(rng: np.random.Generator) -> _Cases:
    x, weight = rng.standard_normal((37, 100)), rng.standard_normal((4, 33, 100))
    for label, sizes in {
        "uneven": [5, 0, 31, 1],
        "one-group": [0, 0, 37, 0],
        "rows-left": [3, 2, 0, 9],
        "empty": [0] * 4,
    }.items():
        yield label, {"x": x, "weight": weight}, {"sizes": np.array(sizes, np.int32)}
        yield f"nf4-{label}", {"x": x}, {"weight": weight.astype(np.float32), "sizes": np.array(sizes, np.int32)}


def _linear_cross_entropy(rng: np.random.Generator) -> _Cases:
    x, weight = rng.standard_normal((3, 111, 24)), 0.3 * rng.standard_normal((67, 24))
    targets = np.where(rng.random((3, 111)) < 0.3, -100, rng.integers(0, 67, (3, 111))).astype(np.int32)
    both = {"x": x, "weight": weight}
    capped = {"targets": targets, "scale": 0.7, "softcap": 2.0, "return_lse": True}
    yield "plain", both, {"targets": targets}
    yield "capped", both | {"bias": rng.standard_normal(67)}, capped
    yield "frozen", {"x": x}, {"weight": weight.astype(np.float32), "bias": np.float32(rng.random(67))} | capped
    yield "shard", {"x": x, "weight": weight[20:50]}, {"targets": targets, "vocab_offset": 20, "return_lse": True}
    yield "one-token", {"x": x[0, :1], "weight": weight}, {"targets": np.array([66], np.int32)}
    yield "no-targets", both, {"targets": np.full_like(targets, -100)}
    yield "wide", {"x": x, "weight": 0.3 * rng.standard_normal((40_003, 24))}, {"targets": targets * 600}


_CASES = {
    "attention": _attention,
    "gated_activation": _gated_activation,
    "grouped_matmul": _grouped_matmul,
    "linear_cross_entropy": _linear_cross_entropy,
    "norm": _norm,
    "quantized_matmul": _quantized_matmul,
    "rotary": _rotary,
}


def cotangent(shape: tuple[int, ...]) -> Array:
    """The fixed random weights with which a result of this shape enters the differentiated sum."""
    return generator(0, f"cotangent {shape}").standard_normal(shape).astype(np.float32)
