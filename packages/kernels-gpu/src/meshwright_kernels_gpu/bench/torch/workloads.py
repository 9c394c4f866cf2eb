"""The benchmark's workloads, at the sizes of an 8B model, in bf16."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from meshwright import ops, quantize
from meshwright.testing.benchmarks import Workload
from meshwright.testing.benchmarks.torch import forward_backward_workloads

_TOKENS = 8192
_WIDTH = 4096
_MLP = 14336
_Call = Callable[[], Any]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def workloads(names: Sequence[str]) -> Iterator[Workload]:
    """Each times the kernel that dispatch chooses. Where that may be a vendor's, ours is among the baselines."""
    for name in names:
        yield from _BY_OP[name](getattr(ops, name))


def _eager_and_compiled(function: Any) -> dict[str, Any]:
    return {"eager": function, "torch.compile": torch.compile(function, dynamic=False)}


def _sdpa(backend: SDPBackend, causal: bool, *inputs: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in inputs)
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def _attention(op: Any) -> Iterator[Workload]:
    backends = {"flash": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
    baselines = {name: partial(_sdpa, backend, True) for name, backend in backends.items()}
    baselines["Triton"] = partial(op, causal=True, implementation="triton")
    for width, kv_heads in ((128, 32), (128, 8), (64, 8)):
        inputs = [normal(2, 4096, heads, width) for heads in (32, kv_heads, kv_heads)]
        forward_flops = 2 * 2 * 32 * 4096**2 * width
        name = f"causal 4096, 32/{kv_heads} heads of {width}"
        yield from forward_backward_workloads(
            name, partial(op, causal=True), baselines, inputs, operations=(forward_flops, 3.5 * forward_flops)
        )
    lengths = torch.tensor([300, 900, 148, 700, 1200, 64, 500, 284], device="cuda")
    segment_ids = torch.repeat_interleave(lengths).int().view(2, 2048)
    visible = (segment_ids[:, None, :, None] == segment_ids[:, None, None]).tril()

    def with_a_mask(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)

    for width in (128, 64):
        inputs = [normal(2, 2048, heads, width) for heads in (32, 8, 8)]
        forward_flops = 2 * 32 * int(lengths.square().sum()) * width
        ours = partial(op, causal=True, segment_ids=segment_ids)
        name = f"packed 2048, 32/8 heads of {width}"
        masked_baselines = {"SDPA with a mask": with_a_mask}
        yield from forward_backward_workloads(
            name, ours, masked_baselines, inputs, operations=(forward_flops, 3.5 * forward_flops)
        )


def _decode_attention(op: Any) -> Iterator[Workload]:
    q = normal(8, 1, 32, 128)
    k = normal(8, 8192, 8, 128)
    v = normal(8, 8192, 8, 128)
    lengths = torch.full((8,), 8192).cuda()
    baselines: dict[str, _Call] = {"flash in bf16": partial(_sdpa, SDPBackend.FLASH_ATTENTION, False, q, k, v)}
    yield Workload("decode 8 x 8192", partial(op, q, k, v, lengths), baselines, bytes=2 * k.nbytes)
    yield Workload(
        "decode 8 x 8192, int8",
        partial(op, q, quantize(k, "int8"), quantize(v, "int8"), lengths),
        baselines,
        bytes=k.nbytes,
    )


def _quantized_matmul(op: Any) -> Iterator[Workload]:
    dense = normal(2 * _MLP, _WIDTH)
    baselines = {"cuBLAS in bf16": partial(functional.linear, weight=dense)}
    for name in ("nf4", "int8"):
        weight = quantize(dense, name)
        for x in (normal(1, _WIDTH), normal(16, _WIDTH)):
            bound_baselines: dict[str, _Call] = {label: partial(baseline, x) for label, baseline in baselines.items()}
            nbytes = weight.codes.nbytes + weight.scales.nbytes
            yield Workload(
                f"{name} {2 * _MLP} x {_WIDTH}, {len(x)} row(s)", partial(op, x, weight), bound_baselines, bytes=nbytes
            )
        flops = 2 * 4096 * dense.numel()
        yield from forward_backward_workloads(
            f"{name}, 4096 rows",
            partial(op, weight=weight),
            baselines,
            [normal(4096, _WIDTH)],
            operations=(flops, 2 * flops),
        )


def _grouped_matmul(op: Any) -> Iterator[Workload]:
    sizes = [300, 1700, 1024, 0, 2100, 900, 1168, 1000]
    flops = 2 * _TOKENS * _WIDTH**2

    def one_matmul_per_expert(x: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes), stack, strict=True)])

    ours = partial(op, sizes=torch.tensor(sizes).cuda())
    inputs = [normal(_TOKENS, _WIDTH), normal(8, _WIDTH, _WIDTH)]
    ends = torch.tensor(sizes).cumsum(0).to("cuda", torch.int32)
    baselines: dict[str, Any] = {
        "grouped_mm": lambda x, stack: functional.grouped_mm(x, stack.mT, offs=ends),
        "cuBLAS for each": one_matmul_per_expert,
        "Triton": partial(ours, implementation="triton"),
    }
    yield from forward_backward_workloads("8 experts", ours, baselines, inputs, operations=(flops, 3 * flops))


def _scaled_matmul(op: Any) -> Iterator[Workload]:
    a, b = normal(2, 8192, 8192).to(torch.float8_e4m3fn)
    one = torch.ones((), device="cuda")
    baselines: dict[str, _Call] = {"cuBLAS": partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16)}
    baselines["Triton"] = partial(op, a, b, one, one, implementation="triton")
    flops = 8192**3  # Half of the true count, since the ceiling is that of bf16 and FP8 has twice its rate.
    yield Workload("FP8 8192^3", partial(op, a, b, one, one), baselines, operations=flops)


def _linear_cross_entropy(op: Any) -> Iterator[Workload]:
    targets = torch.randint(128256, (4096,), device="cuda")
    flops = 2 * 4096 * _WIDTH * 128256
    baselines = _eager_and_compiled(
        lambda x, weight: functional.cross_entropy((x @ weight.T).float(), targets, reduction="none")
    )
    inputs = [normal(4096, _WIDTH), normal(128256, _WIDTH) / 64]
    yield from forward_backward_workloads(
        "loss over 128256", partial(op, targets=targets), baselines, inputs, operations=(flops, 3 * flops)
    )
    frozen = {name: partial(baseline, weight=inputs[1]) for name, baseline in baselines.items()}
    ours = partial(op, weight=inputs[1], targets=targets)
    _, with_backward = forward_backward_workloads(
        "the same, frozen", ours, frozen, inputs[:1], operations=(flops, 2 * flops)
    )
    yield with_backward


def _norm(op: Any) -> Iterator[Workload]:
    x = normal(2 * _TOKENS, _WIDTH)
    weight = normal(_WIDTH)
    bias = normal(_WIDTH)
    sizes = 2 * x.nbytes, 5 * x.nbytes
    baselines = _eager_and_compiled(lambda x, weight: functional.rms_norm(x, (_WIDTH,), weight, 1e-6))
    yield from forward_backward_workloads("RMSNorm", op, baselines, [x, weight], bytes=sizes)
    baselines = _eager_and_compiled(lambda x, weight, bias: functional.layer_norm(x, (_WIDTH,), weight, bias, 1e-6))
    yield from forward_backward_workloads(
        "LayerNorm", partial(op, kind="layernorm"), baselines, [x, weight, bias], bytes=sizes
    )


def _gated_activation(op: Any) -> Iterator[Workload]:
    inputs = [normal(_TOKENS, _MLP), normal(_TOKENS, _MLP)]
    baselines = _eager_and_compiled(lambda gate, up: functional.silu(gate) * up)
    yield from forward_backward_workloads(
        "SwiGLU", op, baselines, inputs, bytes=(3 * inputs[0].nbytes, 8 * inputs[0].nbytes)
    )


def _gated_delta_rule(op: Any) -> Iterator[Workload]:
    inputs = [normal(2, 4096, heads, 128) for heads in (16, 16, 32)]
    inputs += [-normal(2, 4096, 32).float().abs(), normal(2, 4096, 32).float().sigmoid()]
    ours = partial(op, normalize=True, segment_ids=_documents())
    baselines = {"portable": partial(ours, implementation="portable")}
    nbytes = sum(x.nbytes for x in inputs)
    sizes = nbytes + inputs[2].nbytes, 3 * nbytes + 2 * inputs[2].nbytes
    yield from forward_backward_workloads("delta rule, 16/32 heads of 128", ours, baselines, inputs, bytes=sizes)


def _short_convolution(op: Any) -> Iterator[Workload]:
    x = normal(2, 4096, 8192)
    ours = partial(op, weight=normal(8192, 4), segment_ids=_documents(), activation="silu")
    baselines = _eager_and_compiled(partial(ours, implementation="portable"))
    yield from forward_backward_workloads("short convolution", ours, baselines, [x], bytes=(2 * x.nbytes, 5 * x.nbytes))


def _documents() -> Tensor:
    return torch.arange(2 * 4096, device="cuda", dtype=torch.int32).view(2, 4096) // 700


def _rotary(op: Any) -> Iterator[Workload]:
    x = normal(4, 4096, 32, 128)
    cos, sin = normal(2, 4096, 64).float()

    def rotate(x: Tensor) -> Tensor:
        a = x[..., :64]
        b = x[..., 64:]
        c = cos[:, None]
        s = sin[:, None]
        return torch.cat([a * c - b * s, b * c + a * s], -1).to(x.dtype)

    yield from forward_backward_workloads(
        "rotary", partial(op, cos=cos, sin=sin), _eager_and_compiled(rotate), [x], bytes=(2 * x.nbytes, 4 * x.nbytes)
    )


def _softmax(op: Any) -> Iterator[Workload]:
    x = normal(1, 32, 2048, 2048)
    visible = torch.ones(2048, 2048, dtype=torch.bool, device="cuda").tril()
    baselines = _eager_and_compiled(lambda x: torch.softmax(torch.where(visible, 0.1 * x, -torch.inf), -1))
    yield from forward_backward_workloads(
        "causal softmax", partial(op, scale=0.1, causal=True), baselines, [x], bytes=(2 * x.nbytes, 5 * x.nbytes)
    )


_BY_OP = {
    "attention": _attention,
    "decode_attention": _decode_attention,
    "gated_activation": _gated_activation,
    "gated_delta_rule": _gated_delta_rule,
    "grouped_matmul": _grouped_matmul,
    "linear_cross_entropy": _linear_cross_entropy,
    "norm": _norm,
    "quantized_matmul": _quantized_matmul,
    "rotary": _rotary,
    "scaled_matmul": _scaled_matmul,
    "short_convolution": _short_convolution,
    "softmax": _softmax,
}
