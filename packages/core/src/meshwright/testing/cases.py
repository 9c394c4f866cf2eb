"""Kernel test cases, which every kernel of an op must pass, in values and gradients."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import ml_dtypes
import numpy as np

from meshwright.arrays import Array
from meshwright.errors import UsageError, suggest
from meshwright.interfaces import Quantizer
from meshwright.kernels.activations import ACTIVATIONS
from meshwright.plan import choose
from meshwright.runtime.seeds import generator


@dataclass(frozen=True, eq=False)
class KernelCase:
    """One test case for a kernel: a call of its op, with NumPy values.

    Attributes:
        op: The op's name.
        label: The case's name.
        inputs: By name, the arguments that get gradients.
        arguments: The other arguments.
        quantized: The names of the arguments that first go through `meshwright.quantize`, each with its options.
    """

    op: str
    label: str
    inputs: dict[str, Array]
    arguments: dict[str, Any] = field(default_factory=dict)
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op}-{self.label}"


def kernel_cases(op: str, quantizer: str | None = None) -> list[KernelCase]:
    """The shared test cases of one op.

    Args:
        op: The op's name.
        quantizer: A format for all cases that quantize. By default they use meshwright-quant's formats.
    """
    if op not in _CASES:
        raise UsageError(f"There is no op named {op!r}. {suggest(op, _CASES)}")
    cases = [KernelCase(op, *case) for case in _CASES[op](generator(0, op))]
    return cases if quantizer is None else [_in_format(case, quantizer) for case in cases]


def _in_format(case: KernelCase, name: str) -> KernelCase:
    label = f"{case.label}-as-{name}"
    if case.op == "quantize":
        quantizer = choose("quantizers", {"name": name}, Quantizer, "quant")
        return replace(case, label=label, arguments=case.arguments | {"quantizer": quantizer})
    formats = {argument: {"quantizer": name} for argument in case.quantized}
    return replace(case, label=label, quantized=formats) if formats else case


# The fields of a `KernelCase` after `op`.
_Cases = Iterator[tuple[Any, ...]]
_NF4 = {"weight": {"quantizer": "nf4"}}


def _int32(values: Any) -> Array:
    return np.asarray(values, np.int32)


def _attention(rng: np.random.Generator) -> _Cases:
    def qkv(length: int, kv_length: int | None = None, kv_heads: int = 2, v_width: int = 32) -> dict[str, Array]:
        keys = (2, kv_length or length, kv_heads)
        shapes = {"q": (2, length, 4, 32), "k": (*keys, 32), "v": (*keys, v_width)}
        return {name: rng.standard_normal(shape) for name, shape in shapes.items()}

    for length in (1, 17, 127, 129, 200):
        yield f"causal-{length}", qkv(length), {"causal": True}
    segments = np.array([[1] * 5 + [2] * 270 + [3] * 20 + [0] * 5, [1] * 130 + [2] * 1 + [3] * 169], np.int32)
    mask = rng.random((2, 1, 150, 150)) < 0.5
    mask[:, :, 3] = False
    mask[:, :, :, :70] = False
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
    positions = np.arange(40)
    visible = (positions[:, None] >= positions) & (positions >= 3)
    additive_mask = np.where(visible, 0, np.finfo(np.float32).min).astype(np.float32)
    yield "left-padding-as-bias", qkv(40), {"bias": additive_mask}
    sinks = {"sinks": np.array([-30.0, 0.0, 2.0, 5.0])}
    yield "sinks", qkv(70) | sinks, {"window": 40, "segment_ids": segments[:, :70]}
    yield "sinks-fewer-keys", qkv(20, 9) | sinks, {"causal": True, "return_lse": True}
    yield "dropout", qkv(140), {"causal": True, "dropout": 0.3, "seed": 7, "return_lse": True}
    one = (1, 1, 1, 64)
    yield "far-apart", {"q": np.full(one, 4.0), "k": np.full(one, -4.0), "v": rng.standard_normal(one)}, {}

    def one_group(length: int, kv_length: int) -> dict[str, Array]:
        return {name: x[:, :, : 2 if name == "q" else 1] for name, x in qkv(length, kv_length).items()}

    # The first row's second answer is near its prompt by position, and more than a tile away from it by index.
    ids = _shared_prefixes([[[37, 221, 30, 11]], [[3, 1, 20], [140, 9, 50, 41], [0, 4, 6], [25]]])
    yield "branches-window", one_group(299, 299), {"window": 45} | ids
    later_queries = {"branch_ids": ids["branch_ids"][:, 228:], "kv_branch_ids": ids["branch_ids"], "causal": True}
    yield "branches-fewer-queries", one_group(71, 299), later_queries | {"return_lse": True}


def _shared_prefixes(rows: list[list[list[int]]]) -> dict[str, Array]:
    """Attention's ids for rows of segments. A segment is the length of its prefix, and then those of its branches."""
    tokens = []
    for row in rows:
        for segment, lengths in enumerate(row, 1):
            for branch, length in enumerate(lengths):
                start = lengths[0] if branch else 0
                tokens += [(segment, branch, start + offset) for offset in range(length)]
    arrays = _int32(tokens).T.reshape(3, len(rows), -1).copy()
    return dict(zip(("segment_ids", "branch_ids", "positions"), arrays, strict=True))


def _norm(rng: np.random.Generator) -> _Cases:
    for kind in ("rmsnorm", "layernorm"):
        x = rng.standard_normal((3, 5, 67)) + 1
        weight = rng.standard_normal(67)
        bias = rng.standard_normal(67)
        yield kind, {"x": x, "weight": weight, "bias": bias}, {"kind": kind, "eps": 0.1}
        yield f"{kind}-bare", {"x": x[0, 0]}, {"kind": kind}
        yield f"{kind}-zero-centered", {"x": x, "weight": weight}, {"kind": kind, "zero_centered": True}


def _gated_activation(rng: np.random.Generator) -> _Cases:
    for name in ACTIVATIONS:
        gate = 3 * rng.standard_normal((2, 3, 67))
        up = rng.standard_normal((2, 3, 67))
        gate[0, 0, :2] = -200, 0
        yield name, {"gate": gate, "up": up}, {"activation": name}


def _rotary(rng: np.random.Generator) -> _Cases:
    for label, shape, interleaved in (("halves", (7, 8), False), ("interleaved-partial", (2, 7, 3), True)):
        angles = rng.uniform(0, 7, shape).astype(np.float32)
        tables = {"cos": np.cos(angles), "sin": np.sin(angles), "interleaved": interleaved}
        yield label, {"x": rng.standard_normal((2, 7, 3, 16))}, tables


def _documents(*rows: list[int]) -> Array:
    """Segment ids for rows of documents of these lengths. Two ids alternate, so that only runs tell them apart."""
    return _int32([np.repeat(np.arange(len(lengths)) % 2, lengths) for lengths in rows])


def _gated_delta_rule(rng: np.random.Generator) -> _Cases:
    def tokens(length: int, key_heads: int = 1, key_dim: int = 16, value_dim: int = 16) -> dict[str, Array]:
        return {
            "q": rng.standard_normal((2, length, key_heads, key_dim)),
            "k": rng.standard_normal((2, length, key_heads, key_dim)) / math.sqrt(key_dim),
            "v": rng.standard_normal((2, length, 2, value_dim)),
            # One head remembers over several chunks, and one forgets within a few tokens.
            "log_decay": -rng.random((2, length, 2)) * [0.02, 1.0],
            "beta": rng.random((2, length, 2)),
        }

    def state(key_dim: int = 16, value_dim: int = 16) -> dict[str, Array]:
        return {"initial_state": rng.standard_normal((2, 2, key_dim, value_dim))}

    carried = {"normalize": True, "return_state": True}
    for length in (1, 17, 63, 65, 129):
        yield f"carried-{length}", tokens(length) | state(), carried
    yield "plain-odd-widths", tokens(70, key_heads=2, key_dim=21, value_dim=37), {"scale": 0.7}
    # Boundaries at the edges of chunks, beside them and far from them, and documents of one token.
    segment_ids = _documents([64, 1, 62, 1, 5, 1, 1, 65], [3, 29, 31, 137])
    yield "packed", tokens(200, key_dim=32, value_dim=24) | state(32, 24), carried | {"segment_ids": segment_ids}
    strong = tokens(129)
    strong["log_decay"][:, ::7] = -3000
    strong["log_decay"][:, 40] = -np.inf
    yield "strong-decays", strong | state(), carried
    # Equal keys make the powers of a chunk's triangular system huge, though its inverse is small.
    repeated = tokens(129)
    repeated["k"][:, 20:100] = repeated["k"][:, 20:21]
    repeated["beta"] = 0.5 + repeated["beta"] / 2
    yield "repeated-keys", repeated | state(), carried
    padded = tokens(129)
    for x in padded.values():
        x[0, 50:] = 0
    yield "right-padding", padded | state(), carried


def _short_convolution(rng: np.random.Generator) -> _Cases:
    def inputs(length: int, size: int = 4, channels: int = 67) -> dict[str, Array]:
        return {"x": rng.standard_normal((2, length, channels)), "weight": rng.standard_normal((channels, size))}

    for length in (1, 17, 63, 65):
        yield f"silu-{length}", inputs(length), {"activation": "silu"}
    packed = {"segment_ids": _documents([64, 1, 2, 1, 3, 58], [1, 31, 1, 95, 1])}
    bias = {"bias": rng.standard_normal(67)}
    yield "packed", inputs(129) | bias, packed | {"activation": "silu"}
    yield "packed-3-taps", inputs(129, 3) | bias, packed
    yield "one-tap", inputs(17, 1), {}
    yield "more-taps-than-tokens", inputs(3, 9), {"segment_ids": _documents([3], [1, 2])}
    frozen = inputs(129, channels=600)
    yield "frozen", {"x": frozen["x"]}, packed | {"weight": np.float32(frozen["weight"]), "activation": "silu"}


def _matmul(rng: np.random.Generator) -> _Cases:
    for rows, width, out in (((), 64, 1), ((3, 43), 100, 33), ((300,), 1100, 260)):
        x = rng.standard_normal((*rows, width))
        weight = rng.standard_normal((out, width))
        label = f"{width}x{out}"
        yield label, {"x": x, "weight": weight}, {}
        yield f"{label}-transposed", {"x": x, "weight": weight.T.copy()}, {"transposed": True}


def _quantized_matmul(rng: np.random.Generator) -> _Cases:
    for rows, width, out in (((), 64, 1), ((1,), 128, 67), ((3, 43), 100, 33)):
        weight = rng.standard_normal((out, width)).astype(np.float32)
        yield f"{math.prod(rows)}x{width}x{out}", {"x": rng.standard_normal((*rows, width))}, {"weight": weight}, _NF4
    weight = rng.standard_normal((70, 1100)).astype(np.float32)
    for name, block, count in (
        ("fp4", 32, 5),
        ("nf4-dq", 256, 40),
        ("int8", None, 17),
        ("int8", 24, 40),
        ("fp8", None, 2),
    ):
        quantized = {"weight": {"quantizer": name, "block_size": block}}
        yield f"{name}-{block}-{count}", {"x": rng.standard_normal((count, 1100))}, {"weight": weight}, quantized


def _quantize(rng: np.random.Generator) -> _Cases:
    for name, block, width in (
        ("nf4", 64, 256),
        ("nf4", 6, 67),
        ("fp4", 32, 100),
        ("int8", None, 67),
        ("int8", 24, 100),
    ):
        weight = rng.standard_normal((37, width)) * 10.0 ** rng.integers(-3, 3, (37, 1))
        weight[3] = 0
        quantizer = choose("quantizers", {"name": name, "block_size": block}, Quantizer, "quant")
        yield f"{name}-{block}", {}, {"weight": np.float32(weight), "quantizer": quantizer}


def _dequantize(rng: np.random.Generator) -> _Cases:
    formats = ("nf4", 64), ("nf4", 6), ("fp4-dq", 32), ("int8", None), ("int8", 24), ("fp8", None)
    for (name, block), dtype in zip(formats, ("float32", "bfloat16") * 3, strict=True):
        arguments = {"weight": rng.standard_normal((37, 203), np.float32), "dtype": dtype}
        yield f"{name}-{block}", {}, arguments, {"weight": {"quantizer": name, "block_size": block}}
        rank = 3 if block else 32
        a, b = (0.3 * rng.standard_normal(shape, np.float32) for shape in ((rank, 203), (37, rank)))
        merged = arguments | {"a": a, "b": b, "scale": 0.7, "dtype": "bfloat16" if block else "float16"}
        yield f"{name}-{block}-adapter", {}, merged, {"weight": {"quantizer": name, "block_size": block}}


def _adapter_gradients(rng: np.random.Generator) -> _Cases:
    for rows, width, out, rank in ((1, 1, 1, 1), (131, 277, 301, 3), (64, 64, 256, 32)):
        shapes = {"low": (rows, rank), "x": (rows, width), "dx": (rows, width), "dy": (rows, out)}
        inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
        a, b = (0.1 * rng.standard_normal(shape, np.float32) for shape in ((rank, width), (out, rank)))
        yield f"{rows}x{width}x{out}x{rank}", inputs, {"a": a, "b": b, "scales": (0.7,)}
    yield "no-input", inputs, {"a": a, "b": b, "scales": (2.0,), "for_input": False}


def _stored_weights(rng: np.random.Generator) -> Iterator[tuple[str, Array, dict[str, Any]]]:
    """A label, a weight with rows of many sizes, and how it is quantized."""
    for name, out, width in (("", 1, 1), ("", 70, 1300), ("nf4", 650, 203), ("int8", 33, 64)):
        weight = np.float32(rng.standard_normal((out, width)) * 10.0 ** rng.integers(-2, 2, (out, 1)))
        yield f"{name or 'dense'}-{out}x{width}", weight, {"weight": {"quantizer": name}} if name else {}


def _fused_linear(rng: np.random.Generator) -> _Cases:
    for label, weight, quantized in _stored_weights(rng):
        yield label, {"x": rng.standard_normal((131, weight.shape[1]))}, {"weight": weight}, quantized


def _fused_linear_backward(rng: np.random.Generator) -> _Cases:
    for label, weight, quantized in _stored_weights(rng):
        yield label, {"dy": rng.standard_normal((131, len(weight)))}, {"weight": weight}, quantized


def _weight_gradient(rng: np.random.Generator) -> _Cases:
    for tokens, out, width in ((1, 1, 1), (131, 70, 203), (3200, 33, 64)):
        arrays = {"dy": rng.standard_normal((tokens, out)), "x": rng.standard_normal((tokens, width))}
        yield f"{tokens}x{out}x{width}", arrays, {}


def _grouped_matmul(rng: np.random.Generator) -> _Cases:
    x = rng.standard_normal((37, 100))
    weight = rng.standard_normal((4, 33, 100))
    groups = {"uneven": [5, 0, 31, 1], "one-group": [0, 0, 37, 0], "rows-left": [3, 2, 0, 9], "empty": [0, 0, 0, 0]}
    for label, sizes in groups.items():
        yield label, {"x": x, "weight": weight}, {"sizes": _int32(sizes)}
        yield f"nf4-{label}", {"x": x}, {"weight": np.float32(weight), "sizes": _int32(sizes)}, _NF4
    long = {"weight": np.float32(weight * [[[1]], [[9]], [[0.1]], [[3]]]), "sizes": _int32([130, 1, 0, 160])}
    yield "nf4-dq-long", {"x": rng.standard_normal((300, 100))}, long, {"weight": {"quantizer": "nf4-dq"}}


def _scaled_matmul(rng: np.random.Generator) -> _Cases:
    for label, rows, kind in (("tensor", 1, ml_dtypes.float8_e4m3fn), ("rows", 130, ml_dtypes.float8_e5m2)):
        a = rng.standard_normal((rows, 200)).astype(kind)
        b = rng.standard_normal((67, 200)).astype(ml_dtypes.float8_e4m3fn)
        shapes = [(len(a),), (len(b),)] if label == "rows" else [(), ()]
        a_scales, b_scales = (np.array(rng.random(shape), np.float32) for shape in shapes)
        yield label, {}, {"a": a, "b": b, "a_scales": a_scales, "b_scales": b_scales, "dtype": "float16"}


def _softmax(rng: np.random.Generator) -> _Cases:
    mask = rng.random((2, 1, 9, 67)) < 0.5
    mask[:, :, 3] = False
    yield "one-key", {"x": rng.standard_normal(1)}, {}
    yield "wide", {"x": 30 * rng.standard_normal((3, 2500))}, {"scale": 0.1}
    yield "mask", {"x": rng.standard_normal((2, 3, 9, 67))}, {"mask": mask, "scale": -2.0}
    yield "causal-fewer-queries", {"x": rng.standard_normal((2, 3, 9, 67))}, {"causal": True, "mask": mask[0, 0, 0]}
    yield "causal-fewer-keys", {"x": rng.standard_normal((2, 19, 5))}, {"causal": True}


def _decode_attention(rng: np.random.Generator) -> _Cases:
    lengths = _int32([300, 0, 2])
    pages = _int32(rng.permutation(57).reshape(3, 19))
    k, v = (rng.standard_normal((3, 304, 2, width), np.float32) for width in (48, 32))
    one, several = ({"q": rng.standard_normal((3, count, 10, 48))} for count in (1, 4))
    is_filled = (np.arange(304) < lengths[:, None])[..., None, None]
    nan_padded = {"k": np.where(is_filled, k, np.nan), "v": np.where(is_filled, v, np.nan)}
    paged = {"k": k.reshape(57, 16, 2, 48), "v": v.reshape(57, 16, 2, 32)}
    table = {"lengths": lengths, "pages": np.where(np.arange(19) * 16 < lengths[:, None], pages, -1)}
    yield "dense", one | nan_padded, {"lengths": lengths}
    windowed = {"lengths": lengths, "window": 150, "softcap": 2.0, "scale": 0.3}
    yield "several-window-softcap", several | nan_padded, windowed
    yield "paged", one | paged, table
    yield "sinks", several | paged, table | {"sinks": np.linspace(-3, 8, 10, dtype=np.float32), "window": 150}
    yield "int8", one, {"k": k, "v": v, "lengths": lengths}, {name: {"quantizer": "int8"} for name in "kv"}
    for quantizer in ("int8", "nf4"):
        quantized = {name: {"quantizer": quantizer, "block_size": 16} for name in "kv"}
        yield f"{quantizer}-paged", several, paged | table, quantized


def _linear_cross_entropy(rng: np.random.Generator) -> _Cases:
    x = rng.standard_normal((3, 111, 24))
    weight = 0.3 * rng.standard_normal((67, 24))
    targets = np.where(rng.random((3, 111)) < 0.3, -100, rng.integers(0, 67, (3, 111))).astype(np.int32)
    trained = {"x": x, "weight": weight}
    capped = {"targets": targets, "scale": 0.7, "softcap": 2.0, "return_lse": True}
    yield "plain", trained, {"targets": targets}
    yield "capped", trained | {"bias": rng.standard_normal(67)}, capped
    yield "frozen", {"x": x}, {"weight": weight.astype(np.float32), "bias": np.float32(rng.random(67))} | capped
    yield "shard", {"x": x, "weight": weight[20:50]}, {"targets": targets, "vocab_offset": 20, "return_lse": True}
    yield "one-token", {"x": x[0, :1], "weight": weight}, {"targets": np.array([66], np.int32)}
    yield "no-targets", trained, {"targets": np.full_like(targets, -100)}
    yield "wide", {"x": x, "weight": 0.3 * rng.standard_normal((40_003, 24))}, {"targets": targets * 600}


_CASES = {
    "adapter_gradients": _adapter_gradients,
    "attention": _attention,
    "decode_attention": _decode_attention,
    "dequantize": _dequantize,
    "gated_activation": _gated_activation,
    "gated_delta_rule": _gated_delta_rule,
    "grouped_matmul": _grouped_matmul,
    "fused_linear": _fused_linear,
    "fused_linear_backward": _fused_linear_backward,
    "linear_cross_entropy": _linear_cross_entropy,
    "matmul": _matmul,
    "norm": _norm,
    "quantize": _quantize,
    "quantized_matmul": _quantized_matmul,
    "rotary": _rotary,
    "scaled_matmul": _scaled_matmul,
    "short_convolution": _short_convolution,
    "softmax": _softmax,
    "weight_gradient": _weight_gradient,
}
