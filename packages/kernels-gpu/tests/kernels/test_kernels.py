"""The oracle is each op's reference. The interpreter also finds accesses outside an array, and unwritten results."""

from contextlib import suppress
from functools import partial

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

import meshwright as mw
from branching import random_branches
from choosing import slow
from meshwright import ops
from meshwright.descriptions import Call
from meshwright.kernels.comparison import compare
from meshwright.kernels.dispatch import DeclinedError
from meshwright.kernels.first_use import samples
from meshwright.modules.torch import find_device
from meshwright.quantized import dequantize
from meshwright.testing import KernelCase, assert_close, check_kernel, kernel_cases
from meshwright_kernels_gpu import tuning
from meshwright_kernels_gpu.kernels import linear_cross_entropy, matmul
from meshwright_kernels_gpu.launching import chip_of
from meshwright_kernels_gpu.launching import torch as launching
from meshwright_kernels_gpu.support import INNER_OPS, OPS, VENDORS
from meshwright_kernels_gpu.tiles import settings, tiles_for
from meshwright_kernels_gpu.vendor import torch as vendor

TRITON = {"implementation": "triton"}
CASES = [case for op in (*OPS, *INNER_OPS) for case in kernel_cases(op)]
WAYS = [("torch", "bfloat16"), ("jax", "float16"), ("torch", "float32"), ("jax", "bfloat16")]


def is_long(case):
    """The interpreter takes about a second for a case of the recurrent ops. A GPU runs them all."""
    is_recurrent = case.op in ("gated_delta_rule", "short_convolution")
    return is_recurrent and case.label != "packed" and not torch.cuda.is_available()


@pytest.mark.parametrize(
    ("case", "framework", "dtype"),
    # By default the cases take turns in the two frameworks, which run the same kernels.
    [slow(case, *way, when=way != WAYS[n % 2] or is_long(case)) for n, case in enumerate(CASES) for way in WAYS],
    ids=str,
)
def test_the_shared_cases(case, framework, dtype):
    check_kernel(case, "triton", framework, dtype, "cpu" if dtype == "float32" else "auto")


@pytest.mark.parametrize("framework", [slow(name, when=not torch.cuda.is_available()) for name in ("torch", "jax")])
@pytest.mark.parametrize("tile", [0, 1])
def test_the_delta_rule_at_a_real_models_size_with_each_tile(tile, framework):
    chip = chip_of(torch.empty(0, device=find_device("auto")))
    for kernel in ("delta_forward", "delta_backward"):
        tiles = tiles_for(chip, kernel, "all")
        chosen = tiles[tile % len(tiles)]
        settings.tiles[kernel] = {"columns": chosen.columns, "warps": chosen.warps, "stages": chosen.stages}
    rng = np.random.default_rng(0)
    inputs = {name: rng.standard_normal((1, 150, heads, 128)) for name, heads in {"q": 1, "k": 1, "v": 2}.items()}
    inputs |= {"log_decay": -0.05 * rng.random((1, 150, 2)), "beta": rng.random((1, 150, 2))}
    arguments = {"segment_ids": np.int32([np.arange(150) > 20]), "normalize": True}
    check_kernel(KernelCase("gated_delta_rule", "Qwen3.5", inputs, arguments), "triton", framework, "bfloat16")


@pytest.mark.parametrize("kernel", ["triton", "cutlass"])
def test_experts_that_are_stored_transposed_are_not_kept_twice(monkeypatch, kernel):
    """As gpt-oss's are. Without a GPU, PyTorch has a stand-in for CUTLASS that takes the same strides."""
    device = find_device("auto")
    if kernel == "cutlass" and device.type == "cuda" and torch.cuda.get_device_capability()[0] not in (9, 10):
        pytest.skip("PyTorch has no such kernel for this GPU.")
    if device.type == "cpu":  # The interpreter writes nothing in place, and here every row is in a group.
        monkeypatch.setattr(matmul, "zero_rows_after", lambda y, ends: y)
    function = vendor.grouped_matmul if kernel == "cutlass" else partial(ops.grouped_matmul, **TRITON)
    x, stored = (torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in ((21, 32), (3, 32, 48)))
    sizes = torch.tensor([5, 0, 16], device=device)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        found = function(x, stored.mT, sizes)
    assert [it.data_ptr() for it in saved if it.ndim == 3] == [stored.data_ptr()]
    wanted = ops.grouped_matmul(x, stored.mT, sizes, implementation="reference")
    both = [[y, *torch.autograd.grad(y, (x, stored), wanted.detach())] for y in (found, wanted)]
    for got, right in zip(*both, strict=True):
        assert_close(got.detach().float().cpu(), right.detach().float().cpu(), 1e-2)


@pytest.mark.parametrize("seed", [slow(seed, when=seed >= 6) for seed in range(24)])
def test_attention_with_any_sizes_rules_and_tiles(seed):
    rng = np.random.default_rng(seed)
    length, kv_length = (int(rng.integers(1, 90)) for _ in range(2))
    width = (32, 40, 64, 80, 128, 256)[seed % 6]
    group = int(rng.integers(1, 3))
    settings.tiles = {
        f"attention_{name}": {key: int(rng.choice([16, 32])) for key in ("rows", "columns")}
        for name in ("forward", "dq", "dkv")
    }
    ids = [np.int32(np.sort(rng.integers(0, 3, (1, n))) * 7 % 5) for n in (length, kv_length)]
    ids[1][0, rng.integers(kv_length)] = 0
    offset = int(rng.integers(-40, 100))
    choices = [
        {"causal": True},
        {"window": int(rng.integers(1, 70))},
        {"q_offset": np.array(offset, np.int32) if seed % 2 else offset},
        {"segment_ids": ids[0], "kv_segment_ids": ids[1]},
        {"scale": -0.1},
        {"dropout": 0.2, "seed": np.array(5, np.int32)},
    ]
    arguments = {key: x for choice in choices if rng.random() < 0.45 for key, x in choice.items()}
    shapes = {"q": (1, length, group, width), "k": (1, kv_length, 1, width), "v": (1, kv_length, 1, width)}
    inputs = {name: rng.standard_normal(shape) for name, shape in shapes.items()}
    check_kernel(
        KernelCase("attention", str(arguments), inputs, arguments | {"return_lse": True}),
        "triton",
        "torch",
        "float32",
        "cpu",
    )


@pytest.mark.parametrize("seed", [slow(seed, when=seed != 3) for seed in range(12)])
def test_attention_with_any_branches(seed):
    tile = {"rows": 16, "columns": 16 * (1 + seed // 6)}
    settings.tiles = {f"attention_{name}": tile for name in ("forward", "dq", "dkv")}
    check_kernel(random_branches(seed, 120), "triton", "torch", "float32", "cpu")


@pytest.mark.parametrize(
    ("rule", "tiles", "masked"),
    [
        ({}, 64, 0),
        ({"causal": True}, 36, 3 * 8),
        ({"window": 32}, 21, 3 * 14),
        ({"segment_ids": torch.arange(128)[None] // 32}, 16, 0),
        # A prefix and three branches, of two tiles each. A block of queries masks the shorter of its two ranges.
        ({"causal": True, "branch_ids": torch.arange(128)[None] // 32}, 24, 11 + 11 + 8),
    ],
)
def test_hidden_tiles_are_skipped_and_only_edges_are_masked(monkeypatch, rule, tiles, masked):
    settings.tiles = {f"attention_{name}": {"rows": 16, "columns": 16} for name in ("forward", "dq", "dkv")}
    q = torch.randn(1, 128, 1, 32, requires_grad=True)
    counts = {"create_dot": 0, "create_select": 0}
    ops.attention(q, q, q, **rule, **TRITON)

    def counted(name, method, builder, first, *rest):
        counts[name] += name == "create_dot" or first.data.shape == (16, 16)
        return method(builder, first, *rest)

    for name in counts:
        method = partial(counted, name, getattr(InterpreterBuilder, name))
        monkeypatch.setattr(InterpreterBuilder, name, lambda *args, method=method: method(*args))
    ops.attention(q, q, q, **rule, **TRITON).sum().backward()
    assert counts["create_dot"] == (2 + 3 + 4) * tiles
    assert counts["create_select"] == masked


def test_offsets_past_2_to_the_31():
    """The memory between the parts that are used is never touched."""
    space = torch.empty(2**31 + 2**23, dtype=torch.bfloat16)
    options = {"causal": True}
    for strides, shape in (((2**30 + 64, 64, 32, 1), (3, 5, 2, 32)), ((0, 2**22, 32, 1), (1, 514, 1, 32))):
        x = space.as_strided(shape, strides).copy_(torch.randn(shape))
        assert launching.with_strides(x)[0] is x
        assert torch.equal(
            ops.attention(x, x, x, **options, **TRITON), ops.attention(*[x.contiguous()] * 3, **options, **TRITON)
        )
        angles = torch.randn(2, shape[1], 16)
        assert torch.equal(ops.rotary(x, *angles, **TRITON), ops.rotary(x.contiguous(), *angles, **TRITON))
    cache = space.view(-1, 16, 1, 32)
    last = torch.tensor([[len(space) // 512 - 1]])
    cache[-1] = torch.randn(16, 1, 32)
    found = ops.decode_attention(cache[-1:, :1], cache, cache, torch.tensor([16]), pages=last, **TRITON)
    assert_close(found.float(), ops.attention(cache[-1:, :1], cache[-1:], cache[-1:]).float(), 1e-2)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("head", ["frozen", "kept", "kept in part", "computed again"])
def test_the_loss_in_chunks(monkeypatch, head, framework):
    monkeypatch.setattr(linear_cross_entropy, "CHUNK_LOGITS", 1200)
    monkeypatch.setattr(linear_cross_entropy, "MAX_SAVED_LOGITS", {"kept": 3000, "kept in part": 1900}.get(head, 0))
    settings.tiles = {"linear_cross_entropy": {"columns": 128}}
    rng = np.random.default_rng(0)
    shapes = {"x": (5, 16), "weight": (600, 16), "bias": (600,)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arguments = {"targets": np.int32([0, 255, 256, 599, -1]), "scale": 0.7, "softcap": 5.0, "return_lse": True}
    if head == "frozen":
        arguments |= {name: inputs.pop(name) for name in ("weight", "bias")}
    check_kernel(KernelCase("linear_cross_entropy", head, inputs, arguments), "triton", framework, "float32")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_loss_with_logits_that_rise_far_above_the_first(dtype):
    settings.tiles = {"linear_cross_entropy": {"columns": 128}}
    rng = np.random.default_rng(0)
    bias = np.float32([0, 30, 31, 150, 149]).repeat(128)[:600]
    bias[[130, 400]] = 150
    arguments = {"weight": np.float32(rng.integers(-2, 3, (600, 16))), "bias": bias, "return_lse": True}
    arguments |= {"targets": np.int32([0, 130, 256, 599, -1])}
    inputs = {"x": np.float32(rng.integers(-2, 3, (5, 16))) / 4}
    check_kernel(KernelCase("linear_cross_entropy", "rising", inputs, arguments), "triton", "torch", dtype)


@pytest.mark.parametrize(
    ("kernel", "op", "framework"),
    [(kernel, op, framework) for kernel, (op, frameworks) in VENDORS.items() for framework in frameworks],
)
def test_a_vendors_kernel_is_right_wherever_it_serves(kernel, op, framework):
    """Without a GPU, it declines every call."""
    dtype, features = ("float8_e4m3fn", {"float8_e4m3fn"}) if op == "scaled_matmul" else ("bfloat16", set())
    served = 0
    checks = [partial(check_kernel, case) for case in kernel_cases(op)]
    checks += [partial(compare, it) for it in samples(Call(op, framework, "cuda", dtype, 64, frozenset(features)))]
    for check in checks:
        with suppress(DeclinedError):
            check(kernel, framework, "bfloat16", "auto")
            served += 1
    if not torch.cuda.is_available():
        assert not served
    elif torch.cuda.get_device_capability() == (9, 0):
        assert served


def test_the_rarer_paths():
    cases = []
    for case in kernel_cases("rotary"):
        tables = {name: case.arguments[name] for name in ("cos", "sin")}
        cases.append(
            KernelCase("rotary", "tables", case.inputs | tables, {"interleaved": case.arguments["interleaved"]})
        )
    settings.tiles = {"matmul": {"depth": 0}}
    for case in (*cases, *kernel_cases("quantized_matmul")[2:5]):
        check_kernel(case, "triton", "torch", "float32", "cpu")


@pytest.mark.parametrize("quantizer", ["nf4", "nf4-dq", "int8"])
def test_an_update_far_below_a_bf16_step_survives_in_a_folded_weight(quantizer):
    """The checkpoint's weights are bf16, and the update is a thousandth of them, or a sixth of a step."""
    random = torch.Generator().manual_seed(0)
    device = find_device("auto")
    dense, a, b = (torch.randn(shape, generator=random).to(device) for shape in ((128, 512), (16, 512), (128, 16)))
    weight = mw.quantize(dense.bfloat16().float(), quantizer)
    scale = 1e-3 / 4

    def folded(scale):
        return dequantize(weight, dtype=torch.bfloat16, a=a, b=b, scale=scale, **TRITON).double()

    update = scale * b.double() @ a.double()
    share = ((folded(scale) - folded(0.0)) * update).sum() / update.square().sum()
    assert 0.95 < share < 1.05


def calls():
    """Each op on rows of any number. Its first input gets a gradient if the op has one."""
    weight = mw.quantize(torch.randn(8, 32), "nf4-dq")
    stack = torch.randn(2, 8, 32)
    angles = torch.randn(2, 1, 16)
    one = torch.ones(())
    return {
        "attention": lambda x: ops.attention(
            *[x[:, None, None]] * 2, x.detach()[:, None, None], causal=True, return_lse=True, **TRITON
        )[0],
        "decode_attention": lambda x: ops.decode_attention(*[x[:, None, None]] * 3, x[:, 0].long() * 0 + 1, **TRITON),
        "gated_activation": lambda x: ops.gated_activation(x, x, **TRITON),
        "gated_delta_rule": lambda x: ops.gated_delta_rule(
            *[x[:, None, None]] * 3, -x[:, :1, None].abs(), x[:, 1:2, None].sigmoid(), normalize=True, **TRITON
        ),
        "grouped_matmul": lambda x: ops.grouped_matmul(x, stack, torch.tensor([1, 2]), **TRITON),
        "linear_cross_entropy": lambda x: ops.linear_cross_entropy(x, stack[0], x[:, 0].long() * 0, **TRITON),
        "norm": lambda x: ops.norm(x, stack[0, 0], **TRITON),
        "quantized_matmul": lambda x: ops.quantized_matmul(x, weight, **TRITON),
        "rotary": lambda x: ops.rotary(x[:, None, None], angles[0], angles[1], **TRITON),
        "scaled_matmul": lambda x: ops.scaled_matmul(
            x.to(torch.float8_e5m2), stack[0].to(torch.float8_e5m2), one, one, **TRITON
        ),
        "short_convolution": lambda x: ops.short_convolution(x.unflatten(1, (4, 8)), stack[0, :, :3], **TRITON),
        "softmax": lambda x: ops.softmax(x, causal=True, **TRITON),
    }


@pytest.mark.parametrize("op", OPS)
def test_it_compiles_without_a_graph_break_and_takes_any_rows(op):
    torch.compiler.reset()
    function = calls()[op]
    graphs = []
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for rows in (3, 5):
        x = torch.randn(32, rows).T.requires_grad_()
        found = compiled(x)
        wanted = function(x)
        assert torch.equal(found, wanted)
        assert found.requires_grad == (op not in ("decode_attention", "scaled_matmul"))
        if found.requires_grad:
            assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, wanted)))
    torch.compile(function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x.detach())
    assert "torch.ops.meshwright." in graphs[0].code
    assert len(function(torch.randn(0, 32))) == 0


@pytest.mark.parametrize(
    ("op", "features"),
    [
        (
            "attention",
            "causal window segment_ids mask bias softcap q_offset dropout return_lse unequal_lengths narrower_values",
        ),
        ("attention", "causal window segment_ids branch_ids positions unequal_lengths"),
        ("decode_attention", "paged window sinks softcap int8"),
        ("gated_delta_rule", "segment_ids initial_state return_state normalize wider_values"),
        ("short_convolution", "bias segment_ids silu"),
        ("linear_cross_entropy", "bias scale softcap"),
        ("norm", "layernorm weight bias zero_centered"),
        ("rotary", "interleaved partial"),
        ("softmax", "mask causal"),
    ],
)
def test_the_first_use_check_takes_every_feature(op, features):
    cases = list(samples(Call(op, "torch", "cpu", "bfloat16", 24, frozenset(features.split()))))
    assert cases
    for case in cases:
        compare(case, "triton", "torch", "bfloat16", "auto")


def test_tiles_are_tuned_once_and_kept_on_disk(monkeypatch):
    timed = []
    used = []

    def seconds(function, arrays):
        tile = function(*arrays)
        timed.append(tile)
        return 1 / tile.columns

    monkeypatch.setattr(launching, "can_time", lambda x: True)
    monkeypatch.setattr(launching, "seconds", seconds)
    for size in (8, 2**20 + 2**19, 2**20 + 2**19 - 5):
        monkeypatch.setattr(tuning, "_chosen", {})
        tile = tuning.run_tuned("gated_activation", "all", None, lambda tile, x: tile, torch.empty(size))
        used.append(tile.columns)
    assert (used, len(timed)) == ([1024, 4096, 4096], 2)
