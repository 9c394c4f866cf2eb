"""Core's shared suite and odd layouts, on each instruction set. test_sanitized.py runs this file too."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch

import meshwright as mw
from choosing import is_for_accelerators
from meshwright import ops
from meshwright.ops import adapter_gradients
from meshwright.quantized import dequantize
from meshwright.quantized._quantize import quantize
from meshwright.testing import assert_close, check_kernel, kernel_cases
from meshwright_kernels_cpu.support import OPS, multiplies_bf16

CASES = [it for op in OPS["torch"] for it in kernel_cases(op) if not (op == "decode_attention" and it.quantized)]
DTYPES = {torch.float32: 1e-5, torch.bfloat16: 2e-2}

pytestmark = pytest.mark.usefixtures("instruction_set")


def is_left_to_the_framework(op, dtype):
    if dtype == "float32":
        return op == "weight_gradient"
    return op in ("fused_linear", "fused_linear_backward", "weight_gradient") and not multiplies_bf16()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("op", OPS["torch"])
def test_the_shared_suite(op, dtype):
    if is_left_to_the_framework(op, dtype):
        with pytest.raises(mw.UsageError, match="the framework's matmul"):
            check_kernel(kernel_cases(op)[0], "cpu", "torch", dtype)
        return
    for case in CASES:
        if case.op == op and not is_for_accelerators(case):
            check_kernel(case, "cpu", "torch", dtype)


def scattered(rng, dtype, *shape):
    """A view with gaps, its axes in any order, and at any alignment. Its last value is the last of its memory."""
    order = rng.permutation(len(shape))
    gaps = rng.integers(0, 3, len(shape))
    if rng.random() < 0.7:
        order = np.append(rng.permutation(len(shape) - 1), len(shape) - 1)
    whole = torch.tensor(rng.standard_normal([shape[axis] + gaps[axis] for axis in order])).to(dtype)
    return whole.permute(*np.argsort(order))[tuple(slice(gap, None) for gap in gaps)].requires_grad_()


def agree(rng, op, inputs, *others, **options):
    found = []
    for kernel in ("cpu", "reference"):
        results = op(*inputs, *others, **options, implementation=kernel)
        results = results if isinstance(results, tuple) else (results,)
        grad_outputs = [scattered(np.random.default_rng(1), y.dtype, *y.shape).detach() for y in results]
        found.append([*results, *torch.autograd.grad(results, inputs, grad_outputs)])
    for number, (got, wanted) in enumerate(zip(*found, strict=True)):
        tolerance = DTYPES[inputs[0].dtype]
        label = f"{op.__name__} {[x.shape for x in inputs]} {options}: {number}"
        floor = 0.1 * tolerance * wanted.numel() ** 0.5  # For what is 0 by cancellation.
        assert_close(got.detach().float(), wanted.detach().float(), tolerance, floor, label=label)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_attention_of_any_size_and_stride(dtype):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        batch, groups, group_size, length, keys, width, values = map(
            int, rng.integers([1] * 5 + [2, 1], [3, 3, 4, 150, 220, 90, 90])
        )
        q, k, v = (
            scattered(rng, dtype, batch, *shape)
            for shape in ((length, groups * group_size, width), (keys, groups, width), (keys, groups, values))
        )
        segments = [torch.tensor(np.sort(rng.integers(0, 3, (batch, size)))) for size in (length, keys)]
        choices = [{"causal": True}, {"window": int(rng.integers(1, 130))}, {"softcap": 3.0}, {"scale": -0.1}]
        choices += [{"segment_ids": segments[0], "kv_segment_ids": segments[1]}, {"q_offset": torch.tensor(seed - 9)}]
        options = {key: value for choice in choices if rng.random() < 0.4 for key, value in choice.items()}
        agree(rng, ops.attention, (q, k, v), return_lse=True, **options)


def test_a_few_rows_times_a_dense_weight_of_any_size_and_stride():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        batch, length, width, out = map(int, rng.integers(1, [4, 33, 200, 150]))
        x, weight = (scattered(rng, torch.float32, *shape).detach() for shape in ((batch, length, width), (out, width)))
        assert_close(ops.matmul(x, weight, implementation="cpu"), (x.double() @ weight.double().T).float(), 1e-5)


def test_attention_skips_the_branches_that_a_block_cannot_see():
    """A tile that is computed and then masked would let NaN through, as 0 * NaN."""
    branch_ids = torch.tensor([0] * 50 + [1] * 142 + [2] * 70)[None]
    q = torch.randn(1, 262, 1, 16, requires_grad=True)
    spoilt = q.detach().masked_fill((branch_ids == 1)[..., None, None], torch.nan)
    output = ops.attention(q, spoilt, spoilt, causal=True, branch_ids=branch_ids, implementation="cpu")[:, 192:]
    (dq,) = torch.autograd.grad(output.sum(), q)
    assert output.isfinite().all()
    assert dq[:, 192:].isfinite().all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_others_at_any_size_and_stride(dtype):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = int(rng.choice([1, 2, 3, 4, 17, 64, 65, 300]))
        width, out = map(int, rng.integers(3, [400, 3000]))

        def some(*shape, rng=rng):
            return scattered(rng, dtype, *shape)

        agree(rng, ops.norm, (some(rows, width), some(width), some(width)), kind=("rmsnorm", "layernorm")[seed % 2])
        agree(rng, ops.gated_activation, (some(2, rows, width), some(2, rows, width)))
        tables = [scattered(rng, torch.float32, rows, int(rng.integers(1, width // 2 + 1)))] * 2
        agree(
            rng,
            ops.rotary,
            (some(2, rows, 3, width), tables[0], tables[1].detach().cos().requires_grad_()),
            interleaved=seed % 2 == 1,
        )
        weight = some(out, width).detach() * width**-0.5
        targets = torch.tensor(rng.integers(-out // 3, out, rows))
        agree(rng, ops.linear_cross_entropy, (some(rows, width),), weight, targets)
        agree(rng, ops.linear_cross_entropy, (some(rows, width), weight.requires_grad_()), targets)
        name = ("nf4", "int8", "fp4-dq")[seed % 3]
        block = int(rng.choice([2, 32, 48, 64, 128, 512]))
        agree(rng, ops.quantized_matmul, (some(rows, width),), mw.quantize(weight, name, block_size=block))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_recurrent_ops_at_any_size_and_stride(dtype):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        batch, key_heads, group, length, key_dim, value_dim, size = map(int, rng.integers(1, [3, 3, 3, 80, 70, 70, 7]))
        some = partial(scattered, rng, dtype, batch, length)
        segment_ids = torch.tensor(np.cumsum(rng.random((batch, length)) < 0.1, axis=1))
        heads = key_heads * group
        gates = [(sign * some(heads).detach().float().sigmoid()).requires_grad_() for sign in (-1, 1)]
        inputs = some(key_heads, key_dim + 1), some(key_heads, key_dim + 1), some(heads, value_dim), *gates
        agree(rng, ops.gated_delta_rule, inputs, segment_ids=segment_ids, normalize=True, return_state=seed % 2 == 0)
        channels = 20 * value_dim + seed
        inputs = some(channels), scattered(rng, dtype, channels, size), scattered(rng, dtype, channels)
        agree(rng, ops.short_convolution, inputs, segment_ids=segment_ids, activation=(None, "silu")[seed % 2])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_adapters_of_any_number_size_and_stride_follow_autograd(dtype):
    for seed in range(16):
        rng = np.random.default_rng(seed)
        count = 1 + seed % 8
        (rows, width) = rng.integers(1, [200, 600])
        kept = (torch.float32, dtype)[seed % 2]
        x, dx = (scattered(rng, dtype, rows, width).detach() for _ in range(2))
        dx = dx if seed % 3 else None
        wide = x.double().requires_grad_()
        scales = rng.uniform(-2, 2, count).tolist()
        layers = []
        lows = []
        trained = []
        loss = 0 if dx is None else (wide * dx).sum()
        for scale in scales:
            out, rank = rng.integers(1, [600, 96 // count + 1])
            grad_output = scattered(rng, dtype, rows, out).detach()
            a, b = (scattered(rng, kept, *shape).detach().div_(8) for shape in ((rank, width), (out, rank)))
            trained += [it.double().requires_grad_() for it in (a, b)]
            low = wide @ trained[-2].T
            loss += scale * (low @ trained[-1].T * grad_output).sum()
            layers += [grad_output, a, b]
            lows.append(low.detach().to(dtype))
        wanted = torch.autograd.grad(loss, [wide, *trained])
        for kernel in ("cpu", "reference"):  # The second overwrites dx.
            found = adapter_gradients(torch.cat(lows, 1), x, dx, *layers, scales=scales, implementation=kernel)
            assert [it.dtype for it in found] == [dtype, *[kept] * 2 * count]
            for got, each in zip(found, wanted, strict=True):
                assert_close(got.float(), each, DTYPES[dtype], label=f"{seed} {kernel}")


def linear_kernel(dtype):
    """The name of the kernel to test in this dtype, and its tolerance."""
    if dtype == torch.float32:
        return "cpu", 5e-4
    return "cpu" if multiplies_bf16() else None, 8e-3


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_fused_layers_of_any_number_size_format_and_stride(dtype):
    kernel, tolerance = linear_kernel(dtype)
    formats = [torch.float32, torch.bfloat16, "nf4", "nf4-dq", "fp4", "int8", "fp8", "mxfp4", "nvfp4"]
    for seed in range(16):
        rng = np.random.default_rng(seed)
        # The first has more rows than a task, and the second a longer sum than a panel.
        rows, width = ((1600, 9), (14, 3301))[seed] if seed < 2 else map(int, rng.integers(1, [130, 400]))
        x = scattered(rng, dtype, rows, width).detach()
        weights, adapters, wanted, grad_outputs, wanted_dx = [], [], [], [], 0
        for layer in range(1 + seed % 8):
            out, rank = map(int, rng.integers(1, [1300 if seed == 2 else 150, 20]))
            weight, stored_as = scattered(rng, torch.float32, out, width).detach(), formats[(seed + layer) % 9]
            weight = mw.quantize(weight, stored_as) if isinstance(stored_as, str) else weight.to(stored_as)
            dense = dequantize(weight, dtype=torch.float32, implementation="reference").double()
            a, b = (scattered(rng, torch.float32, *shape).detach() / 4 for shape in ((rank, width), (out, rank)))
            has_adapter = rng.random() < 0.7
            weights.append(weight)
            adapters.append((a, b, -1.5) if has_adapter else None)
            wanted.append(x.double() @ (dense - 1.5 * has_adapter * b.double() @ a.double()).T)
            grad_outputs += [scattered(rng, dtype, rows, out).detach(), weight]
            wanted_dx += grad_outputs[-2].double() @ dense
        *outputs, low_rank = ops.fused_linear(x, *weights, adapters=adapters, implementation=kernel)
        dx = ops.fused_linear_backward(*grad_outputs, implementation=kernel)
        a_matrices = torch.cat([torch.zeros(0, width), *(adapter[0] for adapter in adapters if adapter)])
        wanted += [x.double() @ a_matrices.double().T, wanted_dx]
        for number, (got, each) in enumerate(zip([*outputs, low_rank, dx], wanted, strict=True)):
            assert got.dtype == dtype
            assert_close(got.float(), each, tolerance, label=f"{seed}: {number}")
        if dtype == torch.bfloat16 and kernel:
            got = ops.weight_gradient(grad_outputs[0], x, implementation=kernel)
            assert_close(got, grad_outputs[0].double().T @ x.double(), 1e-5, label=str(seed))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_of_fused_layers_depends_on_no_other(dtype):
    """Whatever its size. Equal values are the most that a sum of integers can meet."""
    kernel, tolerance = linear_kernel(dtype)
    weight = torch.cat([torch.ones(3, 1152), torch.randn(67, 1152, generator=torch.manual_seed(0))])
    x = torch.zeros(80, 1152)
    x[50:57] = torch.tensor([1, -1, 1e-25, 1e30, 3, torch.nan, torch.inf])[:, None]
    x[54, 1:] = 0
    x = x.to(dtype)
    for multiply in (
        lambda x: ops.fused_linear(x, weight, implementation=kernel)[0],
        lambda x: ops.fused_linear_backward(x, weight.T, implementation=kernel),
    ):
        y = multiply(x)
        for row in range(50, 55):
            assert_close(y[row].double(), x[row].double() @ weight.double().T, tolerance, label=str(row))
            assert not kernel or torch.equal(y[row], multiply(x[row : row + 1])[0])
        assert not y[55:57].isfinite().any()
        assert not y[:50].any()
        assert not y[57:].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_few_rows_at_each_way_of_ending_a_row(dtype):
    rng = np.random.default_rng(0)
    for name, block, width, rows in product(("nf4", "nf4-dq"), (32, 64, 128), (128, 192, 288, 301), (1, 3, 5)):
        weight = np.float32(rng.standard_normal((21, width)) * rng.lognormal(0, 1, width)) / width
        weight = mw.quantize(torch.tensor(weight), name, block_size=block)
        agree(rng, ops.quantized_matmul, (scattered(rng, dtype, rows, width),), weight)


@pytest.mark.parametrize("name", ["nf4", "fp4", "int8"])
def test_quantizing_gives_the_same_bytes_at_the_edges(name):
    rng = np.random.default_rng(0)
    quantizer = mw.quantize(np.ones((1, 2)), name, block_size=64).quantizer
    weight = np.float32(rng.standard_normal((300, 200)) * 2.0 ** rng.integers(-149, 125, (300, 1)))
    levels = np.sort(mw.quantize(np.linspace(-1, 1, 64, dtype=np.float32)[None], quantizer).dequantize()[0])
    middles = (levels[1:] + levels[:-1]) / 2
    weight[:3, 0] = 1
    weight[3, :3] = 3.4e38, -3e38, 1e30
    weight[:3, 1:64] = middles, np.nextafter(middles, 2), np.nextafter(middles, -2)
    for x in (weight, torch.tensor(weight), torch.tensor(weight).bfloat16()[:, 3:], weight.T):
        got, wanted = (quantize(x, quantizer, implementation=kernel) for kernel in ("cpu", "reference"))
        assert [np.asarray(it).tobytes() for it in got] == [np.asarray(it).tobytes() for it in wanted]
    for spoilt in (np.nan, -np.inf):
        with pytest.raises(mw.UsageError, match="NaN or infinity"):
            mw.quantize(np.float32([[1] * 70 + [spoilt]]), name)


def test_weights_of_several_kinds_become_one_matrix():
    weights = [torch.randn(rows, 100, generator=torch.manual_seed(rows)) for rows in (5, 700, 1, *[3] * 17)]
    weights[:3] = mw.quantize(weights[0], "int8"), mw.quantize(weights[1], "nf4-dq"), weights[2].bfloat16()
    for dtype in DTYPES:
        assert torch.equal(*(dequantize(*weights, dtype=dtype, implementation=it) for it in ("cpu", "reference")))


def test_nan_is_never_hidden():
    x = torch.ones(1, 70, 1, 40)
    spoilt = x.clone().index_fill_(1, torch.tensor([5]), torch.nan)
    for y in (
        ops.attention(spoilt, x, x, implementation="cpu"),
        ops.attention(x.bfloat16(), spoilt.bfloat16(), x.bfloat16(), causal=True, implementation="cpu"),
        ops.gated_activation(spoilt, x, implementation="cpu"),
        ops.linear_cross_entropy(spoilt, x[0, :, 0], torch.zeros(1, 70, 1, dtype=int), implementation="cpu"),
    ):
        assert y[0, 5].isnan().all()
        assert not y[0, 4].isnan().any()
