"""The kernels inside each framework's own machinery."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import meshwright as mw
from choosing import is_for_accelerators
from meshwright import ops
from meshwright.arrays.stacks import layers_of_stacks
from meshwright.testing import assert_close, check_kernel, kernel_cases
from meshwright_kernels_cpu.support import OPS, multiplies_bf16


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("op", OPS["jax"])
def test_the_shared_suite_in_jax(op, dtype):
    is_linear = op in ("fused_linear", "fused_linear_backward", "weight_gradient")
    for case in kernel_cases(op):
        if op == "decode_attention" and case.quantized:
            with pytest.raises(mw.UsageError, match="reads no quantized cache"):
                check_kernel(case, "cpu", "jax", dtype)
        elif op == "matmul":
            with pytest.raises(mw.UsageError, match="only for decoding"):
                check_kernel(case, "cpu", "jax", dtype)
        elif is_linear and not (multiplies_bf16() if dtype == "bfloat16" else op != "weight_gradient"):
            with pytest.raises(mw.UsageError, match="the framework's matmul"):
                check_kernel(case, "cpu", "jax", dtype)
        elif op in ("gated_delta_rule", "short_convolution") and dtype == "float32" and case.label != "packed":
            continue  # Each takes JAX a second to compile. They run in bf16, and in PyTorch in both dtypes.
        elif not is_for_accelerators(case):
            check_kernel(case, "cpu", "jax", dtype)


@pytest.mark.parametrize("rows", [1, 2, 3, 37, 97])
def test_a_scan_multiplies_by_a_weight_where_it_lies_in_its_stack(rows):
    rng = np.random.default_rng(rows)
    x, stack = (np.float32(rng.standard_normal(shape)) for shape in ((rows, 1, 75), (4, 31, 75)))

    def by_layers(x, stack):
        def layer(_, inputs):
            with layers_of_stacks([inputs[0]], [stack], inputs[1]):
                return None, ops.matmul(x, inputs[0])

        return jax.lax.scan(layer, None, (stack, jax.numpy.arange(4)))[1]

    program = jax.jit(by_layers).lower(x, stack).compile()
    np.testing.assert_allclose(program(x, stack), np.einsum("rti,loi->lrto", x, stack), atol=2e-5)
    assert ("f32[1,31,75]" in program.as_text()) == (rows > 96)


def block(x, weight, head, targets, kernel):
    xp = mw.namespace(x)
    options = {"implementation": kernel}
    q = ops.quantized_matmul(ops.norm(x, **options), weight, **options).reshape(*x.shape[:2], 2, -1)
    q = ops.rotary(q, xp.cos(x[0, :, :8]), xp.sin(x[0, :, :8]), **options)
    y = ops.gated_activation(ops.attention(q, q, q, causal=True, **options).reshape(x.shape), x, **options)
    return ops.linear_cross_entropy(y, head, targets, **options).sum()


def inputs(array, length=9):
    rng = np.random.default_rng(length)
    x, weight, head = (np.float32(rng.standard_normal(shape)) for shape in ((2, length, 32), (32, 32), (2100, 32)))
    targets = np.where(rng.random((2, length)) < 0.6, -100, rng.integers(0, 2100, (2, length)))
    return array(x), mw.quantize(weight / 6, "nf4").converted(array), array(head / 6), array(targets)


def test_torch_compiles_them_into_one_graph_for_any_length():
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for length in (9, 40):
        x, *others = inputs(torch.tensor, length)
        x.requires_grad_()
        got, wanted = (
            torch.autograd.grad(f(x, *others, it), x)[0] for f, it in ((compiled, "cpu"), (block, "reference"))
        )
        assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("kernel", ["cpu", "portable"])
@pytest.mark.parametrize("trained", [0, (0, 1)], ids=["frozen", "trained"])
def test_jax_skips_tiles_without_a_target(kernel, trained, monkeypatch):
    monkeypatch.setattr("meshwright_layers.kernels.settings.loss_chunk", 300)
    x, _, head, targets = inputs(jnp.asarray, 601)

    def gradients(kernel, **options):
        def loss(x, head):
            losses = ops.linear_cross_entropy(x, head, targets, implementation=kernel, **options)
            return (jax.tree.leaves(losses)[0] * jnp.arange(601)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, trained))(x, head))

    for got, wanted in zip(gradients(kernel), gradients("reference", return_lse=True), strict=True):
        assert_close(got, wanted, 1e-5)


def test_a_head_that_trains_has_the_same_gradients_whether_its_logits_are_kept_or_not(monkeypatch):
    def gradients(kernel):
        x, _, head, targets = inputs(torch.tensor, 1400)
        loss = ops.linear_cross_entropy(x.requires_grad_(), head.requires_grad_(), targets, implementation=kernel).sum()
        return [torch.autograd.grad(loss, it, retain_graph=True)[0] for it in (x, head)]

    kept = gradients("cpu")
    monkeypatch.setattr("meshwright_kernels_cpu.kernels.linear_cross_entropy._MAX_SAVED_LOGITS", 0)
    for first, second, wanted in zip(kept, gradients("cpu"), gradients("reference"), strict=True):
        assert torch.equal(first, second)
        assert_close(first, wanted, 1e-5)


def test_jax_maps_them_and_checks_what_varies():
    x, *others = inputs(jnp.asarray)
    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    by_row = jax.P("rows")

    def gradient(x, kernel="cpu"):
        return jax.grad(block)(x, *others, kernel)

    wanted = jax.jit(gradient, static_argnums=1)(x, "reference")
    assert_close(jax.jit(jax.vmap(gradient))(jnp.stack([x * 2, x]))[1], wanted, 1e-5)
    assert_close(jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=by_row, out_specs=by_row))(x), wanted, 1e-5)


def test_a_second_run_gives_the_same_bits():
    x, *others = inputs(torch.tensor, 700)
    first, second = (torch.autograd.grad(block(x.requires_grad_(), *others, "cpu"), x)[0] for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize("array", [torch.tensor, jnp.asarray], ids=["torch", "jax"])
def test_an_empty_batch(array):
    x, weight, head, targets = inputs(array)
    assert ops.attention(*[x[:0, :, None]] * 3, implementation="cpu").shape == (0, 9, 1, 32)
    assert ops.quantized_matmul(x[:0], weight, implementation="cpu").shape == (0, 9, 32)
    assert ops.linear_cross_entropy(x[:0], head, targets[:0], implementation="cpu").shape == (0, 9)


def test_parts_that_do_not_fit_are_refused_before_they_are_read():
    x, weight, *_ = inputs(torch.tensor)
    with pytest.raises(mw.UsageError, match="cannot have the parts"):
        ops.quantized_matmul(x, dataclasses.replace(weight, scales=weight.scales[:3]))


def test_others_serve_what_these_decline():
    class Marked(torch.Tensor):
        pass

    for x, reason in ((torch.ones(2, 4).half(), "not float16"), (torch.ones(2, 4).as_subclass(Marked), "subclass")):
        assert ops.norm(x, eps=0).tolist() == x.tolist()
        with pytest.raises(mw.UsageError, match=reason):
            ops.norm(x, implementation="cpu")
