"""LoRA and gradient checkpointing on modules that are not from transformers."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import meshwright as mw
from meshwright.modules import backend_of
from meshwright.testing import assert_close


class TorchNet(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()) for _ in range(2))
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.last(x)


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x, *, squash):
        return jnp.tanh(self.linear(x)) if squash else self.linear(x)


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([NnxBlock(rngs) for _ in range(2)])
        self.last = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, x):
        for block in self.blocks:
            x = block(x, squash=True)
        return self.last(x)


def trained(model):
    backend = backend_of(model)
    return {path: backend.to_numpy(item.value) for path, item in backend.parameters(model).items() if item.trainable}


@pytest.mark.parametrize("make", [TorchNet, NnxNet])
def test_only_the_targets_and_the_extra_modules_train(make):
    model = mw.prepare(make(), mw.Plan(lora={"rank": 2, "targets": ["last"]}))
    assert {path: value.shape for path, value in trained(model).items()} == {
        "last.lora_A": (2, 8),
        "last.lora_B": (3, 2),
    }
    model = mw.prepare(make(), mw.Plan(lora={"train_modules": ["last"]}))
    assert sorted("lora" in path for path in trained(model)) == [False] * 2 + [True] * 4


def test_initial_values_depend_on_seed_and_name_and_not_on_the_framework():
    ours, flax, other = (
        trained(mw.prepare(make(), mw.Plan(seed=seed, lora={})))
        for make, seed in ((TorchNet, 1), (NnxNet, 1), (TorchNet, 2))
    )
    assert np.array_equal(ours["last.lora_A"], flax["last.lora_A"])
    assert not np.array_equal(ours["last.lora_A"], other["last.lora_A"])
    assert not np.array_equal(ours["last.lora_A"], ours["blocks.0.0.lora_A"])
    assert 0.9 < np.abs(ours["last.lora_A"]).max() * 8**0.5 <= 1
    assert not ours["last.lora_B"].any()


@pytest.mark.parametrize(
    ("options", "scale"), [({}, 2), ({"alpha": 6}, 1.5), ({"alpha": 6, "rank_stabilized": True}, 3)]
)
@pytest.mark.parametrize(
    ("layer", "array"),
    [(lambda: nn.Linear(8, 3), torch.asarray), (lambda: nnx.Linear(8, 3, rngs=nnx.Rngs(0)), jnp.asarray)],
)
def test_the_update_and_its_scale(layer, array, options, scale):
    base = layer()
    x = np.float32(np.random.default_rng(0).random((5, 8)))
    b = np.ones((3, 4), np.float32)
    backend = backend_of(base)
    before = backend.to_numpy(base(array(x)))
    model = mw.prepare(base, mw.Plan(lora={"rank": 4, **options}))
    backend.assign(model, "lora_B", array(b))
    assert_close(backend.to_numpy(model(array(x))), before + scale * x @ trained(model)["lora_A"].T @ b.T, 1e-6)


@pytest.mark.parametrize(
    ("layer", "array"),
    [(lambda: nn.Linear(8, 3), torch.asarray), (lambda: nnx.Linear(8, 3, rngs=nnx.Rngs(0)), jnp.asarray)],
)
def test_dropout_touches_only_the_adapter_and_only_in_training(layer, array):
    model = mw.prepare(layer(), mw.Plan(lora={"dropout": 0.5}))
    x = array(np.ones((5, 8), np.float32))
    assert (model(x) == model(x)).all()
    backend_of(model).assign(model, "lora_B", array(np.ones((3, 16), np.float32)))
    assert not (model(x) == model(x)).all()
    model.eval()
    assert (model(x) == model(x)).all()


def test_a_layer_whose_weight_is_read_and_never_called_still_trains():
    model = mw.prepare(nn.MultiheadAttention(8, 2), mw.Plan(lora={}))
    x = torch.randn(5, 8)
    model(x, x, x)[0].sum().backward()
    assert model.out_proj.lora_B.grad.any()


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        ({"lora": {"targets": ["lst"]}}, "Did you mean last"),
        ({"lora": {"train_modules": ["nothing"]}}, "no module with weights"),
        ({"lora": {"targets": ["last"], "train_modules": ["last"]}}, "and trains in full"),
    ],
)
def test_mistakes_are_refused_and_change_nothing(plan, words):
    model = TorchNet()
    with pytest.raises(mw.UsageError, match=words):
        mw.prepare(model, mw.Plan(**plan))
    assert len(trained(model)) == 10


def test_torch_gradient_checkpointing_saves_less_and_changes_nothing():
    x = torch.randn(64, 8)
    saved = []
    states = []
    for remat in ("none", "full"):
        model = mw.prepare(TorchNet(), mw.Plan(model={"remat": remat}))
        sizes = []

        def note_size(tensor, sizes=sizes):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
            loss = model(x).square().sum()
        loss.backward()
        saved.append(sum(sizes))
        states.append([*(p.grad for p in model.parameters()), *model.buffers()])
    assert saved[1] < 0.6 * saved[0]
    assert all(map(torch.equal, *states))


def test_nnx_gradient_checkpointing_saves_less_and_changes_nothing():
    x = jnp.ones((64, 8))
    saved = []
    gradients = []
    for remat in ("none", "full"):
        graph, state = nnx.split(mw.prepare(NnxNet(), mw.Plan(model={"remat": remat})))
        _, pull_back = jax.vjp(lambda state, graph=graph: nnx.merge(graph, state)(x).sum(), state)
        saved.append(sum(leaf.size for leaf in jax.tree.leaves(pull_back)))
        gradients.append(np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(pull_back(1.0))]))
    assert saved[1] < 0.8 * saved[0]
    assert_close(*gradients, 1e-6)


def test_gradient_checkpointing_without_blocks_is_refused():
    with pytest.raises(mw.UsageError, match="found no blocks"):
        mw.prepare(nn.Linear(2, 2), mw.Plan(model={"remat": "full"}))


def test_an_nnx_model_is_told_what_gets_no_adapter_and_what_cannot_be_reached():
    model = NnxNet()
    rngs = nnx.Rngs(0)
    model.attention = nnx.MultiHeadAttention(2, 8, rngs=rngs)
    model.named = nnx.Dict(a=nnx.Linear(2, 2, rngs=rngs))
    model.conv = nnx.Conv(2, 2, 3, rngs=rngs)
    assert re.search(r"conv\.kernel +left alone: frozen", str(mw.report(mw.prepare(model, mw.Plan(lora={})))))
    assert "attention.query.lora_A" in trained(model)
    assert "named.a.lora_A" in trained(model)
    assert model.last.kernel.shape == (8, 3)
    model = NnxNet()
    model.more = nnx.data([nnx.Linear(2, 2, rngs=rngs)])
    with pytest.raises(mw.UsageError, match=r"more\.0\.bias is inside a plain list"):
        mw.prepare(model, mw.Plan(lora={}))


def test_a_shared_layer_is_adapted_in_all_its_places():
    layer = nn.Linear(2, 2)
    model = mw.prepare(nn.ModuleDict({"a": layer, "b": layer}), mw.Plan(lora={"targets": "a"}))
    assert model["a"] is model["b"] is not layer
