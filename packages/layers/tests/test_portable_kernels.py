"""The portable kernels, against the ops' references."""

import numpy as np
import pytest
import torch

from meshwright import ops
from meshwright.testing import assert_close, check_kernel, kernel_cases

OPS = ("attention", "norm", "gated_activation", "linear_cross_entropy", "grouped_matmul", "decode_attention")
CASES = [case for op in OPS for case in kernel_cases(op) if not case.quantized]
IN_16_BITS = (
    "causal-129",
    "packed-window-softcap",
    "branches-window",
    "far-apart",
    "bias",
    "dropout",
    "rmsnorm",
    "layernorm",
    "silu",
    "capped",
    "frozen",
    "uneven",
)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_equals_the_reference(case, framework):
    check_kernel(case, "portable", framework)


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("case", [case for case in CASES if case.label in IN_16_BITS], ids=str)
def test_equals_the_reference_in_half_precision(case, framework, dtype):
    check_kernel(case, "portable", framework, dtype)


@pytest.mark.parametrize("seed", range(40))
def test_random_attention_calls_in_torch(seed):
    check_kernel(random_attention(seed), "portable", "torch")


@pytest.mark.parametrize("seed", range(6))
def test_random_attention_calls_in_jax(seed):
    check_kernel(random_attention(seed), "portable", "jax")


def random_attention(seed):
    rng = np.random.default_rng(seed)
    batch, kv_heads, group = rng.integers(1, 4, 3)
    length, kv_length = rng.integers(1, 400, 2)
    shapes = {"q": (length, kv_heads * group), "k": (kv_length, kv_heads), "v": (kv_length, kv_heads)}
    arguments = {"causal": rng.random() < 0.7, "return_lse": True}
    if rng.random() < 0.4:
        arguments["window"] = int(rng.integers(2, 200))
    if rng.random() < 0.4:
        arguments["q_offset"] = int(rng.integers(-50, kv_length))
    if rng.random() < 0.5:
        for name, size in (("segment_ids", length), ("kv_segment_ids", kv_length)):
            arguments[name] = (np.cumsum(rng.random((batch, size)) < 0.02, axis=1) % 3).astype(np.int32)
    inputs = {name: rng.standard_normal((batch, *shape, 8)) for name, shape in shapes.items()}
    return type(CASES[0])("attention", f"random-{seed}", inputs, arguments)


def attention_flops(**arguments):
    from torch.utils.flop_counter import FlopCounterMode

    q = torch.randn(1, 1024, 2, 16, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        ops.attention(q, q, q, **arguments, implementation="portable").sum().backward()
    return counter.get_total_flops()


def test_torch_attention_skips_masked_tiles():
    dense = attention_flops()
    assert attention_flops(causal=True) < 0.6 * dense
    assert attention_flops(window=64) < 0.2 * dense
    assert attention_flops(causal=True, segment_ids=torch.arange(1024)[None] // 128) < 0.13 * dense


def test_jax_attention_skips_masked_tiles():
    """A tile that is computed and then masked would let NaN through, as 0 * NaN."""
    import jax.numpy as jnp

    q = jnp.ones((1, 512, 1, 8))
    first = q.at[:, :128].set(jnp.nan)
    last = q.at[:, 384:].set(jnp.nan)
    assert jnp.isfinite(ops.attention(q, q, last, causal=True)[:, :384]).all()
    assert jnp.isfinite(ops.attention(q, q, first, window=64)[:, 256:]).all()
    assert jnp.isfinite(ops.attention(q, q, first, segment_ids=jnp.arange(512)[None] // 128)[:, 128:]).all()
    second = q.at[:, 128:256].set(jnp.nan)
    branch_ids = jnp.arange(512)[None] // 128
    assert jnp.isfinite(ops.attention(q, q, second, branch_ids=branch_ids, implementation="portable")[:, 256:]).all()


@pytest.mark.parametrize("head_trains", [False, True])
def test_torch_loss_never_holds_the_full_logits(head_trains):
    from torch.utils._python_dispatch import TorchDispatchMode

    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x = torch.randn(1024, 8, requires_grad=True)
    weight = torch.randn(65536, 8, requires_grad=head_trains)
    with Watch():
        ops.linear_cross_entropy(x, weight, torch.zeros(1024, dtype=torch.long)).sum().backward()
    assert max(sizes) <= 1024 * 65536 / 8


def test_jax_loss_never_holds_the_full_logits():
    import jax

    def loss(x, weight):
        return ops.linear_cross_entropy(x, weight, jax.numpy.zeros(4096, int)).sum()

    shapes = [jax.ShapeDtypeStruct((rows, 8), "float32") for rows in (4096, 65536)]
    memory = jax.jit(jax.grad(loss, (0, 1))).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= 4 * 4096 * 65536 / 8


def test_jax_attention_takes_a_traced_offset_and_seed():
    import jax

    q, k = (jax.random.normal(jax.random.key(n), (1, n, 2, 8)) for n in (140, 300))

    def run(offset, seed, kernel):
        return ops.attention(q, k, k, causal=True, q_offset=offset, dropout=0.2, seed=seed, implementation=kernel)

    assert_close(jax.jit(run, static_argnums=2)(30, 5, "portable"), run(30, 5, "reference"), 1e-5)


@pytest.mark.parametrize("kernel", ["reference", "portable", pytest.param(None, marks=pytest.mark.slow)])
def test_ops_compile_without_a_graph_break(kernel):
    def block(x, weight, targets, segments):
        h = ops.norm(x, weight[0], implementation=kernel)
        q = ops.gated_activation(h, x, implementation=kernel).view(2, -1, 2, 8)
        h = ops.attention(q, q, q, causal=True, segment_ids=segments, implementation=kernel).flatten(2)
        return ops.linear_cross_entropy(h, weight, targets, implementation=kernel).sum()

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for length in (9, 12):  # The second length makes the shapes dynamic.
        x = torch.randn(2, length, 16, requires_grad=True)
        weight = torch.randn(11, 16, requires_grad=True)
        arguments = x, weight, torch.randint(11, (2, length)), torch.arange(2 * length).view(2, -1) // 4
        compiled_grads = torch.autograd.grad(compiled(*arguments), (x, weight))
        eager_grads = torch.autograd.grad(block(*arguments), (x, weight))
        for got, wanted in zip(compiled_grads, eager_grads, strict=True):
            assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("kernel", ["reference", "portable"])
def test_autocast_does_not_reach_into_ops(kernel):
    q = torch.randn(1, 9, 2, 8)
    with torch.autocast("cpu", torch.bfloat16):
        inside = ops.attention(q, q, q, causal=True, implementation=kernel)
    assert torch.equal(inside, ops.attention(q, q, q, causal=True, implementation=kernel))


@pytest.mark.parametrize("case", [case for case in CASES if case.label in IN_16_BITS], ids=str)
def test_the_paths_for_accelerators_are_right_when_run_on_the_cpu(case, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda _: False), raising=False)
    check_kernel(case, "portable", "torch", "bfloat16")
