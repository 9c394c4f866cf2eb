"""What a state may hold, in one process. The oracle is the state that was never saved."""

import copy
import enum
import math
import random
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from safetensors import safe_open
from torch import nn

import meshwright as mw
from meshwright.modules import BASE, Base
from meshwright_checkpoint import PerProcess, Store

Pair = namedtuple("Pair", "left right")
X, Y = np.random.default_rng(0).standard_normal((2, 7, 5), np.float32)


class Mode(enum.Enum):
    WARM, COLD = "warm", "cold"


@dataclass(frozen=True)
class Point:
    x: object
    y: object


def through(folder, state, target):
    Store(folder).save(3, state)
    assert Store(folder).restore(target) == 3
    return target


def test_plain_data_comes_back_with_its_types(tmp_path):
    state = {
        "scalars": [None, True, 2**80, -0.0, 1e-320, math.inf, -math.inf, "naïve \ud800 /%@", b"\0\xff", b""],
        "keys": {1: "a", (2, "b"): [], None: (), 0.5: {3, "c"}, "": {}, "a/b": np.float16(2)},
        "a": {"b": np.int8(1)},
        "a/b": np.int8(2),
        "__metadata__": np.int8(3),
        "path": Path("some where"),
    }
    found = through(tmp_path, state, {})
    assert found == state
    assert repr(found["scalars"]) == repr(state["scalars"])
    assert type(found["keys"]["a/b"]) is np.float16
    assert math.isnan(through(tmp_path / "nan", {"x": math.nan}, {"x": 0})["x"])


def test_containers_keep_their_classes_and_mutable_ones_their_identity(tmp_path):
    def state(n):
        return {
            "pair": Pair(np.full(2, n), n),
            "point": Point(torch.full((2,), n), [n] * n),
            "counter": Counter({n: 1}),
            "ordered": OrderedDict(a=n),
            "recent": deque([n] * n, maxlen=4),
            "mode": [Mode.WARM, Mode.COLD][n - 1],
            "own": PerProcess([n]),
        }

    target = state(1)
    inner = target["pair"].left, target["point"].x, target["recent"], target["own"].value
    through(tmp_path, state(2), target)
    assert repr(target) == repr(state(2))
    assert repr(inner) == repr((np.full(2, 2), torch.full((2,), 2), deque([2, 2], maxlen=4), [2]))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "uint16", "int8"]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("source", ["numpy", "torch", "jax"])
def test_every_bit_pattern_goes_to_every_framework(tmp_path, dtype, source):
    bits = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(256, -1)

    def make(framework, bits):
        value = bits.view(getattr(ml_dtypes, dtype, dtype))
        return {
            "numpy": np.array,
            "jax": jnp.asarray,
            "torch": lambda _: torch.tensor(bits).view(getattr(torch, dtype)),
        }[framework](value)

    Store(tmp_path).save(1, {"x": make(source, bits)})
    for framework in ("numpy", "torch", "jax"):
        Store(tmp_path).restore(state := {"x": make(framework, np.zeros_like(bits))})
        found = state["x"].view(torch.uint8).numpy() if framework == "torch" else np.asarray(state["x"]).view(np.uint8)
        assert np.array_equal(found, bits)


def test_degenerate_and_strided_arrays_and_the_safetensors_library_reads_them(tmp_path):
    grid = np.arange(300 * 200.0).reshape(300, 200)
    state = {
        "empty": np.zeros((0, 3)),
        "scalar": np.array(2.5),
        "transposed": grid.T,
        "strided": torch.tensor(grid)[::3, 1::2],
        "expanded": torch.ones(1, 3).expand(4, 3),
        "big-endian": grid.astype(">f4"),
        "flags": torch.tensor([True, False]),
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
    }
    found = through(tmp_path, state, {})
    (file,) = tmp_path.glob("step-3/*.safetensors")
    with safe_open(file, "numpy") as stock:
        for name, value in state.items():
            wanted = value.resolve_conj().numpy() if torch.is_tensor(value) else value
            assert type(found[name]) is type(value)
            assert np.array_equal(found[name], wanted)
            assert name in ("empty", "complex") or np.array_equal(stock.get_tensor(name), wanted)


@pytest.mark.parametrize("seed", range(4))
def test_any_box_of_a_tensor_reads_as_numpy_slices_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = [(9_000_011,), (2100, 2503), (3, 1201, 1499), (7, 5, 3, 2)][seed]
    Store(tmp_path).save(1, {"x": (x := rng.integers(2**31, size=shape, dtype=np.int32))})
    saved = Store(tmp_path).open(1)
    boxes = [tuple(slice(*sorted(rng.integers(size + 1, size=2).tolist())) for size in shape) for _ in range(12)]
    for box in [*boxes, (), (slice(1, None),), (slice(1, -1),) * len(shape)]:
        assert np.array_equal(saved.read("x", box), x[box])


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.3))
        self.head, self.unused, self.calls = nn.Linear(5, 5), nn.Linear(2, 2), 0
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
    def fresh(seed):
        model, schedules = Net(seed), torch.optim.lr_scheduler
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
            (loss := (state["model"](x) - torch.tensor(Y)).square().mean()).backward()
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

    train(state := fresh(0))
    Store(tmp_path).save(3, state)
    wanted = train(state)
    Store(tmp_path).restore(resumed := fresh(1))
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


def assert_same_leaves(found, wanted):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert np.shape(a) == np.shape(b)
        assert jnp.all(a == b)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_an_nnx_loop_resumes_bit_for_bit(tmp_path, name):
    def fresh(seed):
        optimizer = nnx.Optimizer(model := FlaxNet(seed), TRANSFORMATIONS[name], wrt=nnx.Param)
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

    train(state := fresh(0))
    Store(tmp_path).save(3, state)
    Store(tmp_path).restore(resumed := fresh(1))
    assert_same_leaves(train(resumed), train(state))


def test_a_linen_train_state_and_a_key_resume_bit_for_bit(tmp_path):
    def fresh(seed):
        model, key = linen.Dense(5), jax.random.key(seed, impl="rbg")
        train = TrainState.create(
            apply_fn=model.apply, params=linen.FrozenDict(model.init(key, X)), tx=TRANSFORMATIONS["adamw"]
        )
        return {"train": train, "key": key, "losses": []}

    def step(state):
        state["key"], key = jax.random.split(state["key"])
        train, x = state["train"], X + jax.random.normal(key, (5,))
        loss, gradients = jax.value_and_grad(lambda params: jnp.mean((train.apply_fn(params, x) - Y) ** 2))(
            train.params
        )
        state["train"] = jax.jit(lambda train: train.apply_gradients(grads=gradients))(train)
        state["losses"].append(loss)
        return state

    resumed = through(tmp_path, state := step(step(fresh(0))), fresh(1))
    assert_same_leaves(step(resumed), step(state))
    Store(tmp_path).restore(bare := {"key": None})
    assert str(jax.random.key_impl(bare["key"])) == "rbg"


def test_a_model_and_its_adam_go_from_torch_to_jax_and_back(tmp_path):
    ids = np.arange(7) % 4

    class InTorch(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.square, self.norm = nn.Embedding(4, 5), nn.Linear(5, 5), nn.LayerNorm(5, eps=1e-6)

    class InJax(nnx.Module):
        def __init__(self, rngs):
            self.embed, self.square = nnx.Embed(4, 5, rngs=rngs), nnx.Linear(5, 5, rngs=rngs)
            self.norm, self.dropout = nnx.LayerNorm(5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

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
    other = {"model": (model := InTorch()), "optimizer": torch.optim.RMSprop(model.parameters())}
    with pytest.raises(mw.UsageError, match="RMSprop cannot take over"):
        Store(tmp_path / "mixed").restore(other, step=4)


def test_wrappers_do_not_change_the_names(tmp_path):
    target = {"model": Net(1)}
    through(tmp_path, {"model": nn.DataParallel(torch.compile(Net(0)))}, target)
    torch.testing.assert_close(target["model"].state_dict(), Net(0).state_dict())


def test_a_part_can_be_restored_alone_and_the_rest_is_named(tmp_path, warnings):
    assert through(tmp_path, {"a": 1, "b": np.ones(2)}, {"a": 0}) == {"a": 1}
    assert "also holds b" in warnings()


def test_a_frozen_base_is_recorded_and_not_copied(tmp_path):
    def state(seed, change=lambda model: None):
        model = Net(0)
        model.body.requires_grad_(False)
        BASE.set(model, Base(frozenset(["body.0.weight", "body.0.bias"]), "owner/base", "abc"))
        with torch.no_grad():
            model.gain.fill_(seed)
            change(model)
        return {"model": model}

    assert through(tmp_path, state(1), state(2))["model"].gain == 1
    assert {"model/body.0.weight", "model/body.1.weight"} & Store(tmp_path).open(3).shapes.keys() == {
        "model/body.1.weight"
    }
    for change in (lambda model: model.body[0].weight[3, 2].neg_(), lambda model: model.body[0].weight.t_()):
        with pytest.raises(mw.UsageError, match="frozen base of model was owner/base at abc with the fingerprint"):
            Store(tmp_path).restore(state(2, change))


@pytest.mark.parametrize("how", ["trains for a while", "is changed in place", "is in an average"])
def test_a_weight_of_the_base_is_saved_once_it(tmp_path, how):
    def fresh():
        model = Net(0)
        model.body.requires_grad_(False)
        BASE.set(model, Base(frozenset(["body.0.weight", "body.0.bias"])))
        return {"model": model.requires_grad_(False) if how == "is in an average" else model}

    (store := Store(tmp_path)).restore(state := fresh())
    bias = state["model"].body[0].bias
    bias.requires_grad_(how == "trains for a while")
    store.save(1, state)
    (bias if how == "is changed in place" else bias.data).fill_(7)
    bias.requires_grad_(False)
    for step in (2, 3):  # The second time, it is saved because it was restored.
        store.save(step, state)
        (store := Store(tmp_path)).restore(state := fresh())
        assert set(state["model"].body[0].bias.tolist()) == {7}
    assert ("model/body.0.weight" in store.open(3).shapes) == (how == "is in an average")


def test_moments_that_widened_and_weak_scalars_keep_their_types(tmp_path):
    def fresh():
        model = nnx.Linear(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return {"model": model, "adam": optax.adam(0.1).init(nnx.state(model)), "scale": jnp.asarray(2.0)}

    state = fresh()
    gradients = jax.tree.map(lambda x: jnp.full(x.shape, 0.1, jnp.float32), nnx.state(state["model"]))
    state["adam"] = optax.adam(0.1).update(gradients, state["adam"])[1]
    found = through(tmp_path, state, fresh())
    assert_same_leaves(found["adam"], state["adam"])
    assert (found["scale"] * jnp.ones((), jnp.bfloat16)).dtype == jnp.bfloat16


def regrouped(state):
    model = state["model"]
    return state | {"optimizer": torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}])}


def linear(*shape, **options):
    model = nn.Linear(*shape, **options)
    return {"model": model, "optimizer": torch.optim.Adam(model.parameters()), "tree": {"a": np.ones(2)}}


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (lambda: linear(2, 4), r"model/weight was \(3, 2\) and is \(4, 2\)"),
        (lambda: linear(2, 3, bias=False), "the state lacks model/bias"),
        (lambda: linear(2, 3, dtype=torch.float64), "was float32 and is float64"),
        (lambda: regrouped(linear(2, 3)), "group 0 of optimizer differs in bias"),
        (lambda: linear(2, 3) | {"more": 1}, "it lacks more"),
        (lambda: linear(2, 3) | {"tree": {"b": np.ones(2)}}, "it lacks tree/b, the state lacks tree/a"),
        (lambda: linear(2, 3) | {"tree": [np.ones(2)]}, "tree was saved as 'dict' and is a list"),
        (lambda: linear(2, 3) | {"optimizer": None}, "optimizer was saved as 'optimizer' and is a NoneType"),
        (
            lambda: (it := linear(2, 3)) | {"optimizer": torch.optim.SGD(it["model"].parameters())},
            "was Adam and is SGD",
        ),
    ],
)
def test_a_state_that_differs_is_refused_and_left_as_it_was(tmp_path, target, words):
    Store(tmp_path).save(1, linear(2, 3))
    before = (state := target())["model"].weight.clone()
    with pytest.raises(mw.UsageError, match=words):
        Store(tmp_path).restore(state)
    assert torch.equal(state["model"].weight, before)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ({"f": print}, "x/f is a builtin_function_or_method, which a checkpoint cannot hold"),
        (np.array(["a"]), "its dtype is str"),
        (torch.ones(2, device="meta"), "to_empty"),
        (nn.UninitializedParameter(), "Call the model once"),
        (torch.eye(2).to_sparse(), "sparse"),
        ({1: 0, "1": 0}, "the same as text"),
        ({frozenset(): 0}, "frozenset as a key"),
    ],
)
def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path, value, words):
    with pytest.raises(mw.UsageError, match=words):
        Store(tmp_path).restore({"x": value})


def test_a_cycle_a_donated_array_and_an_immutable_state_are_refused(tmp_path):
    (cycle := []).append(cycle)
    (donated := jnp.ones(3)).delete()
    for state, words in (({"x": cycle}, "contains itself"), ({"x": donated}, "x cannot be saved: .* donated")):
        with pytest.raises(mw.UsageError, match=words):
            Store(tmp_path).save(1, state)
    with pytest.raises(mw.UsageError, match="Put it into a dict"):
        Store(tmp_path).restore((jnp.ones(2),))
    assert not Store(tmp_path).steps()
