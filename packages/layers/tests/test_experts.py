"""Experts as stacks of linear layers, in both frameworks, against transformers' fused ones."""

import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import meshwright as mw
import tiny
from meshwright.modules import named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained

IDS = np.random.default_rng(0).integers(4, tiny.VOCAB, (3, 12), np.int32)
SEGMENTS = np.int32([[1] * 12, [1] * 7 + [0] * 5, [1] * 12])
LABELS = np.where(SEGMENTS == 0, -100, IDS)
TARGETS = np.pad(LABELS[:, 1:], ((0, 0), (0, 1)), constant_values=-100)


def loss_and_gradients(model, framework):
    """The mean loss in training mode, and the gradients by path."""
    model.train()
    count = (TARGETS >= 0).sum()
    if framework == "jax":
        step = nnx.value_and_grad(lambda model: model(IDS, segment_ids=SEGMENTS, targets=TARGETS).sum() / count)
        loss, gradients = nnx.jit(step)(model)
        return loss, {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(gradients)}
    ids, segments, targets = (torch.tensor(x).long() for x in (IDS, SEGMENTS, TARGETS))
    loss = model(input_ids=ids, segment_ids=segments, targets=targets).sum() / count
    loss.backward()
    return loss.detach(), {path: parameter.grad.numpy() for path, parameter in model.named_parameters()}


@pytest.mark.parametrize("balance", [0.0, 0.7])
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_loss_balance_and_gradients_equal_transformers(tmp_path, framework, balance):
    stock = tiny.torch_model("mixtral", output_router_logits=True, router_aux_loss_coef=balance)
    stock.save_pretrained(tmp_path)
    ids, mask, labels = (torch.tensor(x).long() for x in (IDS, SEGMENTS, LABELS))
    output = stock(input_ids=ids, attention_mask=mask, labels=labels)
    output.loss.backward()
    assert output.aux_loss > 1

    model = Pretrained(mw.Plan(framework=framework, model={"name": tmp_path, "balance_loss": balance})).load()
    loss, gradients = loss_and_gradients(model, framework)
    assert float(loss) == pytest.approx(output.loss.item(), rel=1e-5)
    state = named_state(model)
    for number, layer in enumerate(stock.model.layers):
        gate, up = layer.mlp.experts.gate_up_proj.grad.chunk(2, 1)
        wanted = {"gate": layer.mlp.gate.weight.grad}
        for name, stack in {"w1": gate, "w3": up, "w2": layer.mlp.experts.down_proj.grad}.items():
            wanted |= {f"experts.{i}.{name}": gradient for i, gradient in enumerate(stack)}
        for name, gradient in wanted.items():
            name = f"model.layers.{number}.block_sparse_moe.{name}.weight"
            assert_close(state.to_checkpoint(name, lambda path, at: gradients[path][at]), gradient, 1e-4, label=name)


def test_a_checkpoint_of_fused_experts_loads_and_saves(tmp_path):
    stock = tiny.torch_model("mixtral")
    stock.save_pretrained(tmp_path / "in", save_original_format=False)
    pretrained = Pretrained(mw.Plan(framework="torch", model={"name": tmp_path / "in"}))
    ids = torch.tensor(IDS).long()
    assert_close(pretrained.load()(ids).logits.detach(), stock(ids).logits.detach(), 1e-5)
    pretrained.save(tmp_path / "out")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(reloaded.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_balance_loss_needs_a_router():
    with pytest.raises(mw.UsageError, match="has no router"):
        mw.prepare(tiny.torch_model("llama"), mw.Plan(model={"balance_loss": 0.1}))


def test_a_grouped_kernel_needs_experts():
    with pytest.raises(mw.UsageError, match=r"grouped_matmul = .* would do nothing"):
        mw.prepare(tiny.torch_model("llama"), mw.Plan(kernels={"grouped_matmul": "reference"}))
