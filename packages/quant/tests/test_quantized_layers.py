import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import meshwright as mw
from either import DEVICE, FRAMEWORKS, Layer, distance
from meshwright.modules import backend_of, layout_of
from meshwright.testing import assert_close

F32 = {"precision": {"name": "32-true"}}
X, W, DY = (
    np.float32(np.random.default_rng(n).normal(size=shape)) for n, shape in enumerate([(9, 70), (5, 70), (9, 5)])
)


def nf4(**sections):
    return mw.Plan(quant={"name": "nf4"}, **sections)


def torch_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(70, 64), nn.LayerNorm(64), nn.Linear(64, 3, bias=False))


def nnx_mlp():
    rngs = nnx.Rngs(0)
    first = nnx.Linear(70, 64, bias_init=nnx.initializers.normal(1), rngs=rngs)
    return nnx.Sequential(first, nnx.LayerNorm(64, rngs=rngs), nnx.Linear(64, 3, use_bias=False, rngs=rngs))


def described(model):
    return {
        path: (tuple(p.value.shape), str(p.value.dtype).removeprefix("torch."), p.trainable)
        for path, p in backend_of(model).parameters(model).items()
    }


@pytest.mark.parametrize(
    "make", [torch_mlp, lambda: nn.Linear(70, 3), lambda: nn.TransformerEncoderLayer(70, 2, 64, 0.0)]
)
def test_a_torch_model_computes_with_its_dequantized_weights(make):
    model = make()
    x = torch.randn(4, 70)
    dense = copy.deepcopy(model)
    for layer in dense.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.data = mw.quantize(layer.weight, "nf4").dequantize()
    assert_close(mw.prepare(model, nf4())(x).detach(), dense(x).detach(), 1e-6)


def test_an_nnx_model_computes_with_its_dequantized_weights():
    dense = nnx_mlp()
    x = jax.random.normal(jax.random.key(0), (4, 70))
    for layer in (dense.layers[0], dense.layers[2]):
        layer.kernel[...] = mw.quantize(layer.kernel[...].T, "nf4").dequantize().T
    model = mw.prepare(nnx_mlp(), nf4())
    with jax.default_matmul_precision("highest"):  # A GPU would take the oracle's matmuls in TF32.
        wanted = dense(x)
    assert_close(nnx.jit(lambda model: model(x))(model), wanted, 1e-6)
    assert len(jax.tree.leaves(nnx.grad(lambda model: model(x).sum())(model))) == 3  # The bias, and the norm's two.


def test_a_layer_holds_two_frozen_integer_parameters_that_casts_pass_by():
    model = mw.prepare(torch_mlp(), nf4()).to(torch.bfloat16)
    assert described(model[2]) == {"codes": ((3, 32), "uint8", False), "scales": ((3, 1), "int32", False)}
    assert {(p.out_axis, p.in_axis, p.block_size) for p in layout_of(model[2]).parameters.values()} == {(-2, -1, 64)}
    assert model(torch.ones(70, dtype=torch.bfloat16)).isfinite().all()


def test_abstract_models_get_the_same_parameters():
    plan = nf4(precision={"name": "bf16-mixed"})
    with torch.device("meta"):
        meta = torch_mlp()
    assert described(mw.prepare(meta, plan)) == described(mw.prepare(torch_mlp(), plan))
    assert all(parameter.is_meta for parameter in meta.parameters())
    assert described(mw.prepare(nnx.eval_shape(nnx_mlp), plan)) == described(mw.prepare(nnx_mlp(), plan))


def test_tied_weights_are_left_alone_and_shared_layers_stay_shared():
    shared = nn.Linear(8, 8)
    model = nn.Sequential(nn.Embedding(5, 8), shared, shared, nn.Linear(8, 5))
    model[3].weight = model[0].weight
    mw.prepare(model, nf4())
    assert model[1] is model[2]
    assert hasattr(model[1], "codes")
    assert model[3].weight is model[0].weight
    assert "left alone: tied to another weight" in str(mw.report(model))


def test_a_bad_weight_is_named_before_any_is_quantized():
    model = torch_mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(mw.UsageError, match=r"2\.weight holds NaN"):
        mw.prepare(model, nf4())
    assert isinstance(model[0], nn.Linear)


def test_bf16_mixed_keeps_f32_only_for_what_trains_or_is_small():
    model = torch_mlp()
    model[0].requires_grad_(False)
    model.register_buffer("angles", torch.tensor([4096.0, 4097.0]))
    mw.prepare(model, mw.Plan(precision={"name": "bf16-mixed"}))
    assert [dtype for _, dtype, _ in described(model).values()] == ["bfloat16"] + ["float32"] * 4
    assert (model(torch.ones(70)).dtype, model.angles.tolist()) == (torch.bfloat16, [4096, 4097])
    model = mw.prepare(nnx_mlp(), mw.Plan(precision={"name": "bf16-mixed"}))
    assert ({dtype for _, dtype, _ in described(model).values()}, model(jnp.ones(70)).dtype) == (
        {"float32"},
        jnp.bfloat16,
    )


def test_32_true_takes_full_f32_matmuls():
    plan = mw.Plan(precision={"name": "32-true"})
    with torch.autocast("cpu", torch.bfloat16):
        assert mw.prepare(torch_mlp().bfloat16(), plan)(torch.ones(70)).dtype == torch.float32
    assert jax.jit(mw.prepare(nnx_mlp(), plan).__call__).lower(jnp.ones(70)).as_text().count("[HIGHEST, HIGHEST]") == 2


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_auto_takes_bf16_only_where_the_hardware_has_it(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr("meshwright.accelerators.cpu.has_bf16", lambda: has_bf16)
    assert mw.prepare(torch_mlp(), mw.Plan(precision={}))(torch.ones(70)).dtype == dtype


def test_a_layers_hooks_go_on_running():
    model = torch_mlp()
    handle = model[2].register_forward_hook(lambda module, inputs, output: 0 * output)
    assert not mw.prepare(model, nf4())(torch.ones(70)).any()
    handle.remove()
    assert model(torch.ones(70)).any()


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("name", ["nf4", "nf4-dq", "fp4", "fp4-dq", "int8", "fp8"])
def test_every_format_frozen_and_trained_through(framework, name):
    quant = {"name": name, "fit": name == "nf4"}
    weight = mw.quantize(W, name, fit=quant["fit"]).dequantize()
    assert distance(Layer(framework, W, quant=quant, **F32)(X), X @ weight.T) < 1e-6
    if name.endswith("dq"):
        with pytest.raises(mw.UsageError, match="Train without -dq"):
            mw.Plan(quant={"name": name, "train": True})
        return
    found = Layer(framework, W, quant=quant | {"train": True}, **F32).passes(X, DY)
    assert max(map(distance, found, (X @ weight.T, DY @ weight, DY.T @ X))) < 1e-6


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_int8_training_multiplies_rounded_rows(framework, caplog):
    x, weight = (mw.quantize(each, "int8").dequantize() for each in (X, W))
    found = Layer(framework, W, quant={"name": "int8-training"}, **F32).passes(X, DY)
    assert max(map(distance, found, (x @ weight.T, DY @ weight, DY.T @ x))) < 1e-6
    assert distance(found[0], X @ W.T) > 1e-3
    assert DEVICE == "cpu" or "failed its check" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({"targets": ["*_proj"]}, ["a.q_proj", "a.v_proj", "b.q_proj", "b.v_proj"]),
        ({"targets": ["a", "out"], "ignore": ["v_proj"]}, ["a.q_proj", "a.out", "b.out"]),
        ({"ignore": ["b", "a.out"]}, ["a.q_proj", "a.v_proj"]),
    ],
)
def test_layers_are_chosen_by_pattern(keys, wanted):
    blocks = {key: nn.ModuleDict({name: nn.Linear(4, 4) for name in ("q_proj", "v_proj", "out")}) for key in "ab"}
    with pytest.raises(mw.UsageError, match="q_proj"):
        mw.prepare(nn.ModuleDict(blocks), mw.Plan(quant={"ignore": ["q_prj"]}))
    model = mw.prepare(nn.ModuleDict(blocks), mw.Plan(quant=keys))
    assert [name for name, module in model.named_modules() if hasattr(module, "codes")] == wanted


def test_what_a_rounding_layer_returns_can_be_changed_in_place():
    model = mw.prepare(torch.nn.Sequential(torch.nn.Linear(64, 8, bias=False)), mw.Plan(quant={"train": True}))
    model(torch.ones(3, 64)).mul_(2).sum().backward()
    assert torch.equal(model[0].weight.grad, torch.full((8, 64), 6.0))
