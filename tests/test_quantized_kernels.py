"""The portable product of meshwright-layers on the NF4 of meshwright-quant."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import meshwright as mw
import tiny
from meshwright.descriptions import Kernel
from meshwright.ops._grouped_matmul import reference as grouped_reference
from meshwright.testing import assert_close, check_kernel, installed, kernel_cases
from meshwright_layers import Pretrained

GROUPED = [case for case in kernel_cases("grouped_matmul") if case.quantized]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("case", [*kernel_cases("quantized_matmul"), *GROUPED], ids=str)
def test_equals_the_reference(case, framework, dtype):
    check_kernel(case, "portable", framework, dtype)


def test_no_dense_weight_is_kept_for_the_backward_pass():
    kept, weight = [], mw.quantize(torch.randn(256, 128), "nf4")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
        mw.ops.quantized_matmul(torch.randn(2, 128, requires_grad=True), weight)
    assert sum(kept) == 256 * 128 * 4.5 / 8
    weight = mw.quantize(jnp.ones((256, 128)), "nf4")
    _, pull_back = jax.vjp(lambda x: mw.ops.quantized_matmul(x, weight), jnp.ones((2, 128)))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pull_back)) == 256 * 128 * 4.5 / 8


def test_a_qlora_layer_compiles_without_a_graph_break():
    layer, x = mw.prepare(torch.nn.Linear(70, 9), mw.Plan(quant={}, lora={})), torch.randn(3, 70, requires_grad=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_close(*(torch.autograd.grad(f(x).square().sum(), x)[0] for f in (compiled, layer)), 1e-6)


@pytest.mark.parametrize(
    ("sections", "per_projection"),
    [({}, 1), ({"quant": {}, "lora": {"rank": 2}}, 3), ({"quant": {"train": True}}, 1)],
    ids=["dense", "qlora", "fake-quantized"],
)
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_plans_grouped_kernel_serves_every_matmul_of_the_experts(tmp_path, framework, sections, per_projection):
    calls = []

    def counting(*arguments):
        calls.append(None)
        return grouped_reference(*arguments)

    kernel = Kernel("counting", counting, op="grouped_matmul", frameworks=(framework,), priority=-200, opaque=False)
    model = {"name": tiny.save(tmp_path, "mixtral", num_hidden_layers=1, num_local_experts=2)}
    with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=mw.hookimpl(lambda: [kernel]))):
        plan = mw.Plan(framework=framework, model=model, kernels={"grouped_matmul": "counting"}, **sections)
        loaded = Pretrained(plan).load()
        calls.clear()
        ids = np.arange(4, 12)[None]
        loaded(torch.tensor(ids) if framework == "torch" else ids)
    assert len(calls) == 3 * per_projection
