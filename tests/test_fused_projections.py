"""Joined projections, the rotary op and the skipped head, against the same model with none of them."""

import copy

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from torch.utils.flop_counter import FlopCounterMode

import meshwright as mw
import meshwright_layers.jax
import tiny
from meshwright.testing import assert_close
from meshwright_layers.nn import fused_projections

IDS = torch.randint(2, tiny.VOCAB, (2, 70), generator=torch.manual_seed(0))
METHODS = {
    "full": {},
    "lora": {"lora": {"rank": 3, "targets": ["q_proj", "v_proj", "up_proj", "o_proj"]}},
    "qlora": {"quant": {"name": "nf4-dq"}, "lora": {"rank": 4}},
}


def prepared(family="qwen2", **plan):
    torch.manual_seed(0)
    model = mw.prepare(transformers.AutoModelForCausalLM.from_config(tiny.config(family)), mw.Plan(**plan))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model.train()


def gradients(model, **options):
    model.zero_grad()
    (loss := model(IDS, labels=IDS.masked_fill(IDS % 3 > 0, -100), **options).loss).backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same(got, wanted, tolerance=2e-5):
    assert got.keys() == wanted.keys()
    for name in wanted:
        assert_close(got[name], wanted[name], tolerance, 1e-7, label=name)


@pytest.fixture(params=["as on a CPU", "as on a GPU"])
def joins(monkeypatch, request):
    """How many layers each joined op had."""
    monkeypatch.setattr(fused_projections, "uses_one_matmul", lambda x: request.param == "as on a CPU")
    counts, forward = [], fused_projections.forward
    monkeypatch.setattr(
        fused_projections, "forward", lambda half, x, each: counts.append(len(each)) or forward(half, x, each)
    )
    return counts


@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_a_transformers_model(method, remat, joins, monkeypatch):
    got = gradients(prepared(**METHODS[method], model={"remat": remat}))
    assert joins[: len(wanted := {"full": [3, 2], "lora": [3, 1, 2], "qlora": [3, 1, 2, 1]}[method])] == wanted
    monkeypatch.setattr(fused_projections, "has_many_rows", lambda x: False)
    assert_same(got, gradients(prepared(**METHODS[method], kernels={"swap": False})))


@pytest.mark.usefixtures("joins")
def test_in_mixed_precision_they_are_as_near_to_f32(monkeypatch):
    def error(**plan):
        got = gradients(prepared(**plan, precision={"name": "bf16-mixed"}))
        return sum(float((got[name] - exact[name]).square().sum()) for name in exact if name != "loss") ** 0.5

    for method in METHODS.values():
        exact = gradients(prepared(**method))
        ours = error(**method)
        with monkeypatch.context() as patch:
            patch.setattr(fused_projections, "has_many_rows", lambda x: False)
            assert ours < 1.3 * error(**method)


def test_hooks_dropout_and_named_kernels_get_the_layers_own_call(joins):
    model, seen = prepared(), []
    for block in model.model.layers:
        block.self_attn.k_proj.register_forward_hook(lambda *_: seen.append(1))
    gradients(model)
    assert (seen, joins) == ([1, 1], [2, 2])
    joins.clear()
    gradients(prepared(lora={"dropout": 0.1}))
    gradients(prepared(quant={"name": "nf4"}, lora={}, kernels={"quantized_matmul": "reference"}))
    assert joins == []


@pytest.mark.parametrize(("family", "turns"), [("llama", True), ("phi3", True), ("cohere", False), ("gpt2", False)])
def test_the_rotary_op_serves_only_where_it_agrees_and_only_that_model(family, turns):
    stock = transformers.AutoModelForCausalLM.from_config(tiny.config(family)).eval()
    before, model = stock(IDS).logits, mw.prepare(copy.deepcopy(stock), mw.Plan())
    assert any(note.changed and "the rotary op" in note.detail for note in mw.report(model).notes) == turns
    assert_close(copy.deepcopy(model)(IDS).logits.detach(), before.detach(), 1e-5)
    assert torch.equal(stock(IDS).logits, before)


@pytest.mark.parametrize("method", ["full", "qlora"])
def test_a_jax_layer(method, joins, monkeypatch):
    layer = meshwright_layers.jax.TransformerLayer(64, 4, 96, kv_heads=2, activations=("silu", "linear"), rngs=0)
    graph, state, rest = nnx.split(mw.prepare(layer, mw.Plan(**METHODS[method])), nnx.Param, ...)
    rng = np.random.default_rng(0)
    state = jax.tree.map(lambda x: x + 0.1 * rng.standard_normal(x.shape, np.float32), state)
    x = rng.standard_normal((2, 70, 64), np.float32)

    def found():
        slopes = jax.jit(jax.grad(lambda state, x: (nnx.merge(graph, state, rest)(x) ** 2).mean(), (0, 1)))(state, x)
        return dict(enumerate(jax.tree.leaves(slopes)))

    got = found()
    assert {3, 2} <= set(joins)
    monkeypatch.setattr(fused_projections, "has_many_rows", lambda x: False)
    assert_same(got, found())


def test_a_second_derivative_in_jax_is_refused_with_a_remedy_that_works():
    def curvature(**kernels):
        layer = meshwright_layers.jax.TransformerLayer(16, 2, 24, rngs=0)
        plan = mw.Plan(kernels=dict.fromkeys(("attention", "norm"), "reference") | kernels)
        graph, state, rest = nnx.split(mw.prepare(layer, plan), nnx.Param, ...)
        x = np.random.default_rng(0).standard_normal((2, 70, 16), np.float32)
        slope = jax.jit(jax.grad(lambda t: nnx.merge(graph, jax.tree.map(lambda w: t * w, state), rest)(x).var()))
        return jax.jit(jax.grad(slope))(1.0), (slope(1.002) - slope(0.998)) / 0.004

    with pytest.raises(mw.UsageError, match=r"no second derivative\. Set kernels\.matmul"):
        curvature()
    assert_close(*curvature(matmul="reference"), 1e-3)


def test_the_head_sees_only_tokens_with_a_target():
    x, head, targets = torch.randn(2, 70, 8), torch.randn(tiny.VOCAB, 8), IDS.masked_fill(IDS % 3 > 0, -100)
    with FlopCounterMode(display=False) as counter:
        losses = mw.ops.linear_cross_entropy(x, head, targets, implementation="reference")
    assert counter.get_total_flops() == 2 * int((targets >= 0).sum()) * head.numel()
    assert_close(losses, torch.nn.functional.cross_entropy((x @ head.T).mT, targets, reduction="none"), 1e-6)
