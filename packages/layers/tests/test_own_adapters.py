"""The LoRA adapter of a custom model: its hooks and dropout, and saving, loading and merging it."""

import numpy as np
import peft
import pytest
import torch
from flax import nnx

import meshwright as mw
from meshwright.modules import backend_of, linear_sites, walk
from meshwright.testing import assert_close
from meshwright_layers import load_adapter, merge_adapter, save_adapter

X = np.random.default_rng(0).standard_normal((3, 8)).astype(np.float32)
BOTH_FRAMEWORKS = pytest.mark.parametrize("framework", ["torch", "jax"])


def custom_model(framework):
    if framework == "jax":
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(8, 6, rngs=rngs), nnx.LayerNorm(6, rngs=rngs), nnx.Linear(6, 2, rngs=rngs))
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 6), torch.nn.LayerNorm(6), torch.nn.Linear(6, 2))


def trained(model, **plan):
    """The model with an adapter, and random values in all that trains."""
    model = mw.prepare(model, mw.Plan(lora={"rank": 2}).replace(plan))
    backend = backend_of(model)
    rng = np.random.default_rng(0)
    for path, parameter in backend.parameters(model).items():
        if parameter.trainable:
            value = np.float32(rng.standard_normal(parameter.value.shape))
            backend.assign(model, path, backend.from_numpy(value, backend.device_of(parameter.value)))
    return model


def output(model):
    if isinstance(model, torch.nn.Module):
        return model(torch.asarray(X)).detach().numpy()
    return np.asarray(model(X))


@BOTH_FRAMEWORKS
def test_an_adapter_is_saved_loaded_and_merged(tmp_path, framework):
    norm = {"torch": "1", "jax": "layers.1"}[framework]
    model = trained(custom_model(framework), **{"model.remat": "full", "lora.train_modules": [norm]})
    wanted = output(model)
    save_adapter(model, tmp_path)
    assert_close(output(load_adapter(custom_model(framework), tmp_path)), wanted, 1e-6)
    merged = merge_adapter(model)
    assert_close(output(merged), wanted, 1e-5)
    for (_, module), (_, unprepared) in zip(walk(merged), walk(custom_model(framework)), strict=True):
        assert type(module) is type(unprepared)
        assert vars(module).keys() == vars(unprepared).keys()
    assert all(parameter.trainable for parameter in backend_of(merged).parameters(merged).values())
    assert_close(output(mw.prepare(merged, mw.Plan(lora={}))), wanted, 1e-5)


def test_an_adapter_on_flax_attention_is_merged():
    def attention():
        return nnx.Sequential(nnx.MultiHeadAttention(2, 8, decode=False, rngs=nnx.Rngs(0)))

    model = trained(attention())
    wanted = output(model)
    assert_close(output(merge_adapter(model)), wanted, 1e-5)


def test_peft_loads_it(tmp_path):
    model = trained(custom_model("torch"))
    save_adapter(model, tmp_path)
    assert_close(output(peft.PeftModel.from_pretrained(custom_model("torch"), tmp_path)), output(model), 1e-6)


def test_a_model_that_is_one_layer(tmp_path):
    model = trained(custom_model("torch")[0])
    save_adapter(model, tmp_path)
    merged = merge_adapter(load_adapter(custom_model("torch")[0], tmp_path))
    assert type(merged) is torch.nn.Linear
    assert_close(output(merged), output(model), 1e-5)


def test_an_adapter_that_does_not_fit_is_refused(tmp_path):
    save_adapter(trained(custom_model("torch")), tmp_path)
    with pytest.raises(mw.UsageError, match="has rank 2 and scale 2"):
        load_adapter(trained(custom_model("torch"), **{"lora.alpha": 1}), tmp_path)
    with pytest.raises(mw.UsageError, match="match nothing"):
        load_adapter(custom_model("torch")[:1], tmp_path)
    with pytest.raises(mw.UsageError, match="has no adapter"):
        merge_adapter(custom_model("torch"))


def test_a_hook_sees_the_adapted_output_and_its_handle_still_removes_it():
    model = custom_model("torch")[:1]
    seen = []
    model[0].register_forward_pre_hook(lambda layer, inputs: 2 * inputs[0])
    handle = model[0].register_forward_hook(lambda layer, inputs, y: seen.append(y.detach().numpy()))
    model = trained(model)
    wanted = trained(custom_model("torch")[:1])(torch.asarray(2 * X)).detach().numpy()
    assert_close(output(model), wanted, 1e-6)
    assert_close(output(merge_adapter(model)), wanted, 1e-5)
    handle.remove()
    output(model)
    assert_close(np.stack(seen), np.stack([wanted] * 2), 1e-5)


@pytest.mark.parametrize("eval_first", [True, False])
def test_nnx_dropout_is_off_after_eval(eval_first):
    model = nnx.Sequential(nnx.Linear(8, 6, rngs=nnx.Rngs(0)), nnx.Dropout(0.0))
    if eval_first:
        model.eval()
    model = trained(model, **{"lora.dropout": 0.5})
    if not eval_first:
        model.eval()
    (site,) = linear_sites(model)
    wanted = X @ site.module.kernel + site.module.bias[...]
    assert_close(output(model), np.asarray(wanted), 1e-5)
    model.train()
    assert np.abs(output(model) - wanted).max() > 0.1
