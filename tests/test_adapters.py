"""Adapters on quantized bases, and trained rows on meshes and in checkpoints."""

import re

import numpy as np
import pytest
import torch
from flax import nnx

import meshwright as mw
import sharded
import tiny
from choosing import slow
from meshwright.modules import backend_of
from meshwright.testing import assert_close
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained, load_adapter, merge_adapter, save_adapter
from meshwright_layers.nn.token_rows import losses_with_columns

pytestmark = pytest.mark.usefixtures("forked_workers")

IDS = torch.asarray(tiny.packed_rows()[0])
ROWS = {"lora.train_tokens": [60, 3, 17]}


def disturbed(model):
    backend, rng = backend_of(model), np.random.default_rng(0)
    for path, item in backend.parameters(model).items():
        if item.trainable:
            value = backend.to_numpy(item.value) + np.float32(0.05 * rng.standard_normal(item.value.shape))
            backend.assign(model, path, backend.from_numpy(value, backend.device_of(item.value)))
    return model


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant.name": "nf4"}, "BitsAndBytesConfig"),
        slow({"quant.name": "fp4", "quant.ignore": "o_proj"}, "BitsAndBytesConfig"),
        ({"quant.name": "nf4-dq"}, "export_merged"),
        ({"model.add_tokens": ["<a>", "<b>", "<c>", "<d>", "<e>", "<f>"]}, "resize_token_embeddings"),
    ],
)
def test_the_readmes_code_gives_our_numbers(tmp_path, monkeypatch, settings, words):
    base = tiny.save(tmp_path / "base", "llama", intermediate_size=128)
    plan = mw.Plan(framework="torch", model={"name": base}, lora={}, precision={"name": "32-true"})
    pretrained = Pretrained(plan.replace(settings | ROWS))
    pretrained.remember([3], {"form": "chat", "system": "Be brief."})
    wanted = disturbed(pretrained.load())(IDS).logits.detach()
    pretrained.save(tmp_path / "adapter")
    monkeypatch.chdir(tmp_path / "adapter")
    monkeypatch.setattr("meshwright.accelerators.cpu.has_bf16", lambda: False)
    monkeypatch.setattr("meshwright.accelerators.cpu.has_fast_int16", lambda: False)
    readme = (tmp_path / "adapter/README.md").read_text()
    assert words in readme
    assert "Be brief." in readme
    stock, ours = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    for code in (stock, ours):
        exec(code, names := {})
        # In evaluation on a CPU, bitsandbytes may round its inputs to bf16. This model has no dropout.
        assert_close(names["model"].train()(IDS).logits.detach(), wanted, 1e-4)
        assert names["model"].generation_config.eos_token_id == [3, 1]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_quantized_model_of_ones_own_is_loaded_and_merged(tmp_path, framework):
    def own():
        torch.manual_seed(0)
        if framework == "torch":
            return torch.nn.Sequential(torch.nn.Linear(64, 8))
        return nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0)))

    model = disturbed(mw.prepare(own(), mw.Plan(lora={}, quant={"name": "nf4"})))
    backend = backend_of(model)
    x = backend.from_numpy(np.linspace(-1, 1, 128, dtype=np.float32).reshape(2, 64), backend.find_device("cpu"))
    save_adapter(model, tmp_path)
    merged = merge_adapter(load_adapter(own(), tmp_path))
    assert backend.parameters(merged).keys() == backend.parameters(own()).keys()
    assert_close(backend.to_numpy(merged(x)), backend.to_numpy(model(x)), 1e-5)
    with pytest.raises(mw.UsageError, match="is not quantized"):
        load_adapter(mw.prepare(own(), mw.Plan(lora={})), tmp_path)


@pytest.mark.parametrize("kernel", ["portable", "cpu", slow("triton")])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_every_kernel_gives_the_loss_with_trained_rows(monkeypatch, kernel, softcap):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
    torch.manual_seed(0)
    x, rows = torch.randn(5, 16, requires_grad=True), torch.randn(2, 16, requires_grad=True)
    weight, tokens, targets = torch.randn(67, 16), torch.tensor([66, 0]), torch.tensor([0, -100, 5, 66, 7])
    found = losses_with_columns(x, weight, targets, tokens, x @ rows.T, softcap=softcap, implementation=kernel)
    logits = x @ weight.index_copy(0, tokens, rows).T
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    wanted = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    assert_close(found.detach(), wanted.detach(), 1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(y.sum(), (x, rows)) for y in (found, wanted)), strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.slow
def test_trained_rows_cross_frameworks_in_a_checkpoint(tmp_path):
    plan = mw.Plan(model={"name": tiny.save(tmp_path / "base", "qwen3")}, precision={"name": "32-true"}).replace(ROWS)
    first, second = (Pretrained(plan.replace({"framework": name})).load() for name in ("torch", "jax"))
    store = Store(tmp_path / "steps", background=False)
    store.save(1, {"model": disturbed(first)})
    store.restore({"model": second})
    assert_close(np.asarray(second(np.int32(IDS))), first(IDS).logits.detach().numpy(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_trained_rows_on_a_mesh_equal_one_device(tmp_path, framework):
    tiny.save(tmp_path / "gemma2", "gemma2", vocab_size=67)
    tiny.save(tmp_path / "qwen3", "qwen3", vocab_size=68)
    tiny.save(tmp_path / "phi", "phi", vocab_size=68)
    small = ROWS | {"sharding.min_size": 1}
    cases = [sharded.Case("gemma2", "tp:2", True, ROWS), sharded.Case("qwen3", "fsdp:2", True, small)]
    cases += [sharded.Case("qwen3", "sp:2", True, ROWS)]
    if framework == "torch":
        cases += [sharded.Case("phi", "tp:2", True, ROWS), sharded.Case("gemma2", "fsdp:2", True, ROWS)]
    plan = mw.Plan(framework=framework, executor={"workers": 2})
    on_meshes = mw.launch(sharded.run_cases, plan, tmp_path, cases)[0]
    for case, found in zip(cases, on_meshes, strict=True):
        assert not isinstance(found, Exception), found
        wanted = sharded.measure(case.alone().plan(tmp_path, "torch"))
        assert "token_rows.embedding" in wanted["gradients"]
        assert found["after"] == pytest.approx(wanted["after"], rel=1e-4)
        for name, gradient in wanted["gradients"].items():
            assert_close(found["gradients"][name], gradient, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "wanted"), [("SmolLM2-135M", (2,)), ("SmolLM2-135M-Instruct", ())])
def test_only_the_base_never_trained_the_end_of_a_turn(monkeypatch, name, wanted):
    pretrained = Pretrained(mw.Plan(model={"name": f"HuggingFaceTB/{name}"}))
    ids = pretrained.tokenizer.convert_tokens_to_ids(["<|im_end|>", "Ċ", "Ġthe"])
    assert pretrained.untrained(ids) == wanted
    # Its row gives it away, even where the model's files call it a stop token.
    monkeypatch.setattr("meshwright_layers.hf.description.Description.base_stop_tokens", [2])
    assert pretrained.untrained(ids) == wanted
