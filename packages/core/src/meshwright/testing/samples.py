"""Inputs of the kind of a call: small ones to check a kernel, a large one to time it."""

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.descriptions import Call
from meshwright.ops.activations import ACTIVATIONS
from meshwright.registry import registry
from meshwright.testing.cases import KernelCase, integers

# Some whole tiles, and a part of one.
_LENGTH = 144


def samples(call: Call) -> Iterator[KernelCase]:
    rng, width, has = np.random.default_rng(0), call.width, call.features
    quantizer = next(iter(has & set(registry().names("quantizers"))), None)

    def normal(*shape: int) -> Any:
        return rng.standard_normal(shape, np.float32)

    def used(**arguments: Any) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if name in has}

    def case(inputs: dict[str, Any], quantized: tuple[str, ...] = (), **arguments: Any) -> KernelCase:
        formats = {name: {"quantizer": quantizer} for name in quantized if quantizer}
        return KernelCase(call.op, "sample", inputs, arguments, formats)

    if call.op == "attention":
        yield _attention(call, 1, _LENGTH, 2, 1)
    elif call.op == "decode_attention":
        caches = {name: normal(2, _LENGTH, 1, width) for name in "kv"}
        options = used(window=70, softcap=3.0) | ({"pages": integers([[1], [0]])} if "paged" in has else {})
        inputs = {"q": normal(2, 1, 2, width)} | ({} if quantizer else caches)
        yield case(inputs, ("k", "v"), lengths=integers([131, 5]), **options, **(caches if quantizer else {}))
    elif call.op == "gated_activation":
        (activation,) = has & set(ACTIVATIONS)
        yield case({"gate": normal(3, width), "up": normal(3, width)}, activation=activation)
    elif call.op == "norm":
        inputs = {"x": normal(16, width)} | used(weight=normal(width), bias=normal(width))
        yield case(inputs, kind="layernorm" if "layernorm" in has else "rmsnorm", **used(zero_centered=True))
    elif call.op == "rotary":
        angles = normal(16, max(1, width // (4 if "partial" in has else 2)))
        yield case({"x": normal(1, 16, 3, width)}, cos=np.cos(angles), sin=np.sin(angles), **used(interleaved=True))
    elif call.op == "softmax":
        yield case({"x": normal(3, width)}, scale=0.5, **used(causal=True, mask=normal(3, width) > -1))
    elif call.op == "matmul":
        weight = normal(width, 80) if "transposed" in has else normal(80, width)
        yield case({"x": normal(_LENGTH, width), "weight": weight}, **used(transposed=True))
    elif call.op == "quantized_matmul":
        for rows in (3, _LENGTH):
            yield case({"x": normal(rows, width)}, ("weight",), weight=normal(80, width))
    elif call.op == "dequantize":
        adapter = {"a": normal(16, width), "b": normal(80, 16), "scale": 0.2} if "adapter" in has else {}
        yield case({}, ("weight",), weight=normal(80, width), dtype=call.dtype, **adapter)
    elif call.op == "adapter_gradients":
        rank = min(width, 16)
        inputs = {"low": normal(_LENGTH, rank), "x": normal(_LENGTH, 64), "dy": normal(_LENGTH, 320)}
        adapter = {"a": normal(rank, 64), "b": normal(320, rank), "scales": (0.7,)}
        yield case(inputs, dx=None, for_input="no_input" not in has, **adapter)
    elif call.op == "grouped_matmul":
        x, weight = {"x": normal(48, width)}, {"weight": normal(3, 80, width)}
        yield case(
            x if quantizer else x | weight, ("weight",), sizes=integers([5, 0, 40]), **(weight if quantizer else {})
        )
    elif call.op == "scaled_matmul":
        a, b = (normal(80, width).astype(getattr(ml_dtypes, name)) for name in (call.dtype, *has))
        yield case({}, a=a, b=b, a_scales=normal(80), b_scales=normal(80))
    elif call.op == "linear_cross_entropy":
        inputs = {"x": normal(16, width), "weight": normal(_LENGTH, width) * width**-0.5} | used(bias=normal(_LENGTH))
        options = {"targets": integers(rng.integers(-1, _LENGTH, 16))} | used(scale=0.5, softcap=3.0)
        yield case(inputs, **options)
        frozen = {name: value for name, value in inputs.items() if name != "x"}
        yield case({"x": inputs["x"]}, **frozen, **options)


def typical(call: Call) -> KernelCase | None:
    rng = np.random.default_rng(0)
    if call.op == "attention" and not call.features - {"causal"}:
        return _attention(call, 1, 8192, 16, 4)  # Long, so that the device's time hides the host's.
    if call.op == "grouped_matmul" and not call.features:
        shapes = {"x": (8192, call.width), "weight": (4, 2048, call.width)}
        inputs = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
        return KernelCase(call.op, "typical", inputs, {"sizes": integers([1000, 3000, 2200, 1992])})
    if call.op == "scaled_matmul":
        rows, scales = rng.random((8192, call.width), np.float32), np.ones(8192, np.float32)
        a, b = (rows.astype(getattr(ml_dtypes, name)) for name in (call.dtype, *call.features))
        return KernelCase(call.op, "typical", {}, {"a": a, "b": b, "a_scales": scales, "b_scales": scales})
    return None


def _attention(call: Call, batch: int, length: int, heads: int, kv_heads: int) -> KernelCase:
    rng, has, keys = np.random.default_rng(0), call.features, length + 16 * ("unequal_lengths" in call.features)
    v_width = (
        call.width + 16 if "wider_values" in has else -(-call.width // 2) if "narrower_values" in has else call.width
    )
    shapes = {"q": (batch, length, heads, call.width), "k": (batch, keys, kv_heads, call.width)}
    shapes |= {"v": (batch, keys, kv_heads, v_width)} | ({"bias": (1, heads, length, keys)} if "bias" in has else {})
    options: dict[str, Any] = {
        "causal": True,
        "window": 70,
        "softcap": 3.0,
        "q_offset": 3,
        "dropout": 0.2,
        "return_lse": True,
    }
    options = {name: value for name, value in options.items() if name in has} | {"seed": 1}
    if "mask" in has:
        options["mask"] = rng.random((length, keys)) < 0.7
    if "segment_ids" in has:
        options |= {"segment_ids": integers([np.arange(length) > 9]), "kv_segment_ids": integers([np.arange(keys) > 9])}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return KernelCase("attention", "sample", inputs, options)
