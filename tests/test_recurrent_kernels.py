"""The gated delta rule, the short convolution and attention sinks, on every kernel and against transformers."""

import jax
import numpy as np
import pytest
import torch

import meshwright as mw
from choosing import slow
from meshwright import ops
from meshwright.kernels.comparison import skipping_first_use_checks
from meshwright.testing import KernelCase, assert_close, check_kernel, kernel_cases
from meshwright_layers.kernels import delta_rule
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.nn.caches import KVCache
from recurrent_suite import (
    SEGMENT_IDS,
    RecurrentSuite,
    assert_same_with_gradients,
    delta_inputs,
    random,
    with_a_further_logit,
)

CASES = kernel_cases("gated_delta_rule") + kernel_cases("short_convolution")


@pytest.fixture
def kernel(request, monkeypatch):
    if request.param == "pallas":
        monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
    with skipping_first_use_checks():
        yield request.param


@pytest.mark.parametrize("kernel", ["reference", "portable", "cpu"], indirect=True)
class TestEachKernel(RecurrentSuite):
    """Triton's turn is in `tests/gpu`."""


@pytest.mark.parametrize(
    ("case", "framework", "dtype"),
    [
        slow(case, framework, dtype, when=dtype != "float32" or (framework == "jax" and case.label != "packed"))
        for case in CASES
        for framework in ("torch", "jax")
        for dtype in ("float32", "bfloat16")
    ],
    ids=str,
)
def test_the_portable_kernels_on_the_shared_cases(case, framework, dtype):
    check_kernel(case, "portable", framework, dtype)


def test_the_portable_delta_rule_as_it_runs_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(delta_rule, "_layout", lambda q: delta_rule._Layout(64, 3, q.dtype))
    for case in kernel_cases("gated_delta_rule"):
        check_kernel(case, "portable", "torch", "bfloat16")


def test_the_program_in_jax_does_not_grow_with_the_length():
    def lines(length):
        def loss(x, gate):
            return ops.gated_delta_rule(x, x, x, gate, gate, implementation="portable").sum()

        shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((1, length, 2, 8), (1, length, 2))]
        return jax.jit(jax.grad(loss)).lower(*shapes).as_text().count("\n")

    # The number of spans equals no other size, or JAX would let two of its inner functions share their text.
    assert lines(5 * 128) == lines(100 * 128)


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_little_is_saved_for_the_backward_pass(kernel):
    inputs = delta_inputs(512)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
        ops.gated_delta_rule(*inputs, normalize=True, implementation=kernel)
    state_of_each_chunk = 512 // 64 * 4 * 8 * 12 * 4
    assert sum(saved) <= sum(x.nbytes for x in inputs) + state_of_each_chunk


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["portable", "cpu"])
@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_they_compile_without_a_graph_break(kernel, backend):
    def block(x, weight, log_decay, beta, segment_ids):
        options = {"segment_ids": segment_ids, "implementation": kernel}
        q, k, v = ops.short_convolution(x, weight, activation="silu", **options).unflatten(2, (3, 4, 2)).unbind(2)
        return ops.gated_delta_rule(q, k, v, log_decay, beta, normalize=True, **options)

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for length in (70, 150):  # The second length makes the shapes dynamic.
        inputs = [*random((1, length, 24), (24, 4)), *delta_inputs(length)[3:]]
        found, wanted = ([function(*inputs, SEGMENT_IDS[:, :length])] for function in (compiled, block))
        assert_same_with_gradients(found, wanted, inputs)


@pytest.mark.parametrize("kernel", ["reference", "portable", "cpu"])
def test_an_empty_batch(kernel):
    inputs = delta_inputs(70, batch=0)
    x, weight = random((0, 9, 5), (5, 4))
    outputs = [
        ops.gated_delta_rule(*inputs, implementation=kernel),
        ops.short_convolution(x, weight, implementation=kernel),
    ]
    assert [y.shape for y in outputs] == [(0, 70, 4, 12), (0, 9, 5)]
    assert not torch.autograd.grad(sum(y.sum() for y in outputs), [weight, *inputs])[0].any()


def test_bad_arguments_are_refused():
    q, k, v, log_decay, beta = delta_inputs(3)
    x = v[:, :, 0]
    for words, call in {
        "must divide the value heads": lambda: ops.gated_delta_rule(q, k, v[:, :, :3], log_decay, beta),
        "must have one dtype": lambda: ops.gated_delta_rule(q, k, v.double(), log_decay, beta),
        "beta must be floats of shape": lambda: ops.gated_delta_rule(q, k, v, log_decay, beta.mT),
        "initial_state must be": lambda: ops.gated_delta_rule(q, k, v, log_decay, beta, initial_state=v),
        "segment_ids must be integers": lambda: ops.short_convolution(x, torch.ones(12, 4), segment_ids=x[..., 0]),
        r"weight must be floats of shape \(12, size\)": lambda: ops.short_convolution(x, torch.ones(12, 1, 4)),
        'must be "silu" or None': lambda: ops.short_convolution(x, torch.ones(12, 4), activation="relu"),
        r"sinks must be floats of shape \(2,\)": lambda: ops.attention(q, k, k, sinks=torch.ones(4)),
    }.items():
        with pytest.raises(mw.UsageError, match=words):
            call()


@pytest.mark.parametrize("name", ["dense", "sliding", "paged"])
@torch.no_grad()
def test_a_cache_counts_the_sinks_however_the_tokens_are_fed(name):
    *qkv, sinks = random((2, 20, 4, 8), (2, 20, 2, 8), (2, 20, 2, 8), (4,))
    cache = KVCache.empty([20, 20], name=name, **{"window": 7} if name == "sliding" else {})
    outputs = []
    for tokens in zip(*(x.split([9, 1, 8, 1, 1], 1) for x in qkv), strict=True):
        output, cache = cache.attend(AttentionOp(), *tokens, window=7, sinks=sinks)
        outputs.append(output)
    assert_close(torch.cat(outputs, 1), with_a_further_logit(*qkv, sinks, 7)[0], 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("width", [256, 512])
@pytest.mark.parametrize("kernel", ["portable", "cpu", "pallas"], indirect=True)
def test_heads_as_wide_as_gemma_4s(kernel, width):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 140, heads, width)) for heads in (2, 1, 1))
    step = KernelCase("decode_attention", "wide", {"q": q[:, :1], "k": k, "v": v}, {"lengths": np.int32([131])})
    for case in (KernelCase("attention", "wide", {"q": q, "k": k, "v": v}, {"causal": True}), step):
        for framework in ("jax",) if kernel == "pallas" else ("torch", "jax"):
            check_kernel(case, kernel, framework, "bfloat16")
