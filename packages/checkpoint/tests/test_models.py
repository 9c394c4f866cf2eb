"""Models and optimizers, in one process. The oracle is the state that was never saved."""

import copy
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn

import meshwright as mw
from meshwright.modules import BASE, Base
from meshwright_checkpoint import Store

X, Y = np.random.default_rng(0).standard_normal((2, 7, 5), np.float32)


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.head = nn.Linear(5, 5)
        self.unused = nn.Linear(2, 2)
        self.calls = 0
        self.head.weight = self.body[0].weight
        self.gain = nn.Parameter(torch.randn(()))
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)

    def forward(self, x):
        self.calls += 1
        return self.head(self.body(x)) * self.gain + self.frozen + random.random() + np.random.rand() + self.calls  # noqa: NPY002

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adafactor", "NAdam", "RMSprop", "Adagrad", "LBFGS"])
def test_a_torch_loop_resumes_bit_for_bit(tmp_path, name):
    def make_state(seed):
        model = Net(seed)
        schedules = torch.optim.lr_scheduler
        options = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}}.get(name, {})
        optimizer = getattr(torch.optim, name)(model.parameters(), lr=0.01, **options)
        parts = [schedules.LinearLR(optimizer, 0.1), schedules.MultiStepLR(optimizer, [1, 3], 0.5)]
        return {
            "optimizer": optimizer,  # Before its model.
            "model": model,
            "scheduler": schedules.SequentialLR(optimizer, parts, [2]),
            "scaler": torch.amp.GradScaler("cpu", 8.0, growth_interval=2),
            "generators": (torch.Generator().manual_seed(seed), np.random.default_rng(seed), random.Random(seed)),
        }

    def train(state):
        def closure():
            state["optimizer"].zero_grad()
            a, b, c = state["generators"]
            x = torch.tensor(X) + torch.rand(5, generator=a) * b.random() * c.gauss()
            loss = (state["model"](x) - torch.tensor(Y)).square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            if name == "LBFGS":
                state["optimizer"].step(closure)
            else:
                state["scaler"].scale(closure())
                state["scaler"].step(state["optimizer"])
                state["scaler"].update()
            state["scheduler"].step()
        return copy.deepcopy(state["model"].state_dict())

    state = make_state(0)
    train(state)
    Store(tmp_path).save(3, state)
    wanted = train(state)
    resumed = make_state(1)
    Store(tmp_path).restore(resumed)
    torch.testing.assert_close(train(resumed), wanted, rtol=0, atol=0)
    assert resumed["model"].head.weight is resumed["model"].body[0].weight
    assert "model/head.weight" not in Store(tmp_path).open(3).shapes


class FlaxNet(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.Sequential(
            nnx.Linear(5, 5, rngs=rngs), nnx.BatchNorm(5, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
        )

    def __call__(self, x):
        return self.layers(x)


TRANSFORMATIONS = {
    "adamw": optax.adamw(optax.cosine_decay_schedule(0.1, 9)),
    "two of a kind": optax.chain(optax.scale_by_adam(), optax.adam(0.1)),
    "accumulating": optax.MultiSteps(optax.lion(0.1), 2).gradient_transformation(),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "injected": optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(0.1, 0, 9), momentum=0.9),
}


def assert_same_leaves(restored, wanted):
    for a, b in zip(jax.tree.leaves(restored), jax.tree.leaves(wanted), strict=True):
        assert np.shape(a) == np.shape(b)
        assert jnp.all(a == b)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_an_nnx_loop_resumes_bit_for_bit(tmp_path, name):
    def make_state(seed):
        model = FlaxNet(seed)
        optimizer = nnx.Optimizer(model, TRANSFORMATIONS[name], wrt=nnx.Param)
        return {"model": model, "optimizer": optimizer, "rngs": nnx.Rngs(seed), "mean": nnx.metrics.Average()}

    @nnx.jit
    def step(model, optimizer, rngs, mean):
        x = X + rngs.normal((5,))
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean((model(x) - Y) ** 2))(model)
        optimizer.update(model, gradients)
        mean.update(values=loss)

    def train(state):
        for _ in range(3):
            step(**state)
        return nnx.state(state)

    state = make_state(0)
    train(state)
    Store(tmp_path).save(3, state)
    resumed = make_state(1)
    Store(tmp_path).restore(resumed)
    assert_same_leaves(train(resumed), train(state))


def test_a_linen_train_state_and_a_key_resume_bit_for_bit(tmp_path, round_trip):
    def make_state(seed):
        model = linen.Dense(5)
        key = jax.random.key(seed, impl="rbg")
        train = TrainState.create(
            apply_fn=model.apply, params=linen.FrozenDict(model.init(key, X)), tx=TRANSFORMATIONS["adamw"]
        )
        return {"train": train, "key": key, "losses": []}

    def step(state):
        state["key"], key = jax.random.split(state["key"])
        train = state["train"]
        x = X + jax.random.normal(key, (5,))
        loss, gradients = jax.value_and_grad(lambda params: jnp.mean((train.apply_fn(params, x) - Y) ** 2))(
            train.params
        )
        state["train"] = jax.jit(lambda train: train.apply_gradients(grads=gradients))(train)
        state["losses"].append(loss)
        return state

    state = step(step(make_state(0)))
    resumed = round_trip(tmp_path, state, make_state(1))
    assert_same_leaves(step(resumed), step(state))
    bare = {"key": None}
    Store(tmp_path).restore(bare)
    assert str(jax.random.key_impl(bare["key"])) == "rbg"


def test_a_model_and_its_adam_go_from_torch_to_jax_and_back(tmp_path):
    ids = np.arange(7) % 4

    class InTorch(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(4, 5)
            self.square = nn.Linear(5, 5)
            self.norm = nn.LayerNorm(5, eps=1e-6)

    class InJax(nnx.Module):
        def __init__(self, rngs):
            self.embed = nnx.Embed(4, 5, rngs=rngs)
            self.square = nnx.Linear(5, 5, rngs=rngs)
            self.norm = nnx.LayerNorm(5, rngs=rngs)
            self.dropout = nnx.Dropout(0.1, rngs=rngs)

    def in_torch(folder, steps):
        torch.manual_seed(0)
        model = InTorch()
        state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.05, weight_decay=0.1)}
        for _ in range(Store(folder).restore(state), steps):
            (model.norm(model.square(model.embed(torch.tensor(ids)))) - torch.tensor(Y)).square().mean().backward()
            state["optimizer"].step()
            model.zero_grad()
        Store(folder).save(steps, state)
        return model.state_dict()

    in_torch(tmp_path / "mixed", 2)
    model = InJax(nnx.Rngs(0))
    state = {"model": model, "optimizer": nnx.Optimizer(model, optax.adamw(0.05, weight_decay=0.1), wrt=nnx.Param)}
    for _ in range(Store(tmp_path / "mixed").restore(state), 4):
        state["optimizer"].update(model, nnx.grad(lambda m: jnp.mean((m.norm(m.square(m.embed(ids))) - Y) ** 2))(model))
    assert state["optimizer"].step[...] == 4
    Store(tmp_path / "mixed").save(4, state)
    torch.testing.assert_close(in_torch(tmp_path / "mixed", 6), in_torch(tmp_path / "alone", 6), rtol=1e-4, atol=1e-5)
    model = InTorch()
    other = {"model": model, "optimizer": torch.optim.RMSprop(model.parameters())}
    with pytest.raises(mw.UsageError, match="RMSprop cannot take over"):
        Store(tmp_path / "mixed").restore(other, step=4)


def test_wrappers_do_not_change_the_names(tmp_path, round_trip):
    target = {"model": Net(1)}
    round_trip(tmp_path, {"model": nn.DataParallel(torch.compile(Net(0)))}, target)
    torch.testing.assert_close(target["model"].state_dict(), Net(0).state_dict())


def test_a_frozen_base_is_recorded_and_not_copied(tmp_path, round_trip):
    def state(seed, change=lambda model: None):
        model = Net(0)
        model.body.requires_grad_(False)
        BASE.set(model, Base(frozenset(["body.0.weight", "body.0.bias"]), "owner/base", "abc"))
        with torch.no_grad():
            model.gain.fill_(seed)
            change(model)
        return {"model": model}

    assert round_trip(tmp_path, state(1), state(2))["model"].gain == 1
    assert {"model/body.0.weight", "model/body.1.weight"} & Store(tmp_path).open(3).shapes.keys() == {
        "model/body.1.weight"
    }
    for change in (lambda model: model.body[0].weight[3, 2].neg_(), lambda model: model.body[0].weight.t_()):
        with pytest.raises(mw.UsageError, match="frozen base of model was owner/base at abc with the fingerprint"):
            Store(tmp_path).restore(state(2, change))


@pytest.mark.parametrize("history", ["trains for a while", "is changed in place", "is in an average"])
def test_a_weight_of_the_base_is_saved_once_it(tmp_path, history):
    def make_state():
        model = Net(0)
        model.body.requires_grad_(False)
        BASE.set(model, Base(frozenset(["body.0.weight", "body.0.bias"])))
        return {"model": model.requires_grad_(False) if history == "is in an average" else model}

    def resume():
        store = Store(tmp_path)
        state = make_state()
        store.restore(state)
        return store, state

    store, state = resume()
    bias = state["model"].body[0].bias
    bias.requires_grad_(history == "trains for a while")
    store.save(1, state)
    written = bias if history == "is changed in place" else bias.data
    written.fill_(7)
    bias.requires_grad_(False)
    for step in (2, 3):  # The second time, it is saved because it was restored.
        store.save(step, state)
        store, state = resume()
        assert set(state["model"].body[0].bias.tolist()) == {7}
    assert ("model/body.0.weight" in store.open(3).shapes) == (history == "is in an average")


def test_moments_that_widened_and_weak_scalars_keep_their_types(tmp_path, round_trip):
    def make_state():
        model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return {"model": model, "adam": optax.adam(0.1).init(nnx.state(model)), "scale": jnp.asarray(2.0)}

    state = make_state()
    gradients = jax.tree.map(lambda x: jnp.full(x.shape, 0.1, jnp.float32), nnx.state(state["model"]))
    state["adam"] = optax.adam(0.1).update(gradients, state["adam"])[1]
    restored = round_trip(tmp_path, state, make_state())
    assert_same_leaves(restored["adam"], state["adam"])
    assert (restored["scale"] * jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16


def test_random_streams_that_are_stacked_anew_do_not_stop_a_restore(tmp_path):
    def model(seed, **stacks):
        layers = {"linear": nnx.Linear(2, 2, rngs=nnx.Rngs(seed))}
        for name, depth in stacks.items():
            layers[name] = nnx.Dropout(0.1)
            layers[name].rngs = nnx.data(nnx.RngStream(jax.random.split(jax.random.key(seed), depth), tag="dropout"))
        return nnx.Dict(layers)

    def keys(layer):
        return jax.random.key_data(layer.rngs.key[...]).tolist()

    saved = model(0, same=2, regrouped=4, gone=1)
    Store(tmp_path).save(1, {"model": saved})
    restored = model(1, same=2, regrouped=2, new=2)
    fresh = keys(restored["regrouped"])
    Store(tmp_path).restore({"model": restored})
    assert np.array_equal(restored["linear"].kernel[...], saved["linear"].kernel[...])
    assert (keys(restored["same"]), keys(restored["regrouped"])) == (keys(saved["same"]), fresh)
