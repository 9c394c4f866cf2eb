"""The oracles are optax, torch's own optimizers, and the other framework."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import meshwright as mw
from meshwright_checkpoint import Store
from meshwright_train import make_optimizer
from meshwright_train.optimizers import SGD, Adafactor, AdamW, Lion, Muon, RMSProp

SHAPES = {"wide": (130, 141), "tall": (9, 5), "bias": (7,), "scalar": (), "kernel": (2, 128, 129)}
RNG = np.random.default_rng(0)
START = {name: np.float32(RNG.standard_normal(shape)) for name, shape in SHAPES.items()}
# Some are clipped, some tiny, and one is zero.
GRADIENTS = [
    {name: np.float32(size * RNG.standard_normal(shape)) for name, shape in SHAPES.items()}
    for size in [*10 ** RNG.uniform(-4, 0, 20), 0, *10 ** RNG.uniform(-4, 0, 29)]
]
MATRICES = {name: len(shape) > 1 for name, shape in SHAPES.items()}
BASE = {"lr": 0.01, "weight_decay": 0.2, "clip_norm": 3.0}
OPTIONS = [kind(**BASE) for kind in (AdamW, Adafactor, Lion, RMSProp, Muon)]
OPTIONS += [SGD(**BASE | {"lr": 0.1}, **keys) for keys in ({}, {"momentum": 0.9, "nesterov": True})]
IDS = ["adamw", "adafactor", "lion", "rmsprop", "muon", "sgd", "nesterov"]
COSINE = {"name": "cosine", "warmup_steps": 5, "end": 0.1}


def in_torch(make, gradients=GRADIENTS, start=START):
    params = {name: torch.tensor(x, requires_grad=True) for name, x in start.items()}
    optimizer = make(params)
    for step in gradients:
        for name, x in params.items():
            x.grad = torch.tensor(step[name])
        optimizer.step()
    return {name: x.detach().numpy() for name, x in params.items()}


def in_jax(make, gradients=GRADIENTS):
    params = jax.tree.map(jnp.asarray, START)
    transformation = make(params)

    @jax.jit
    def step(params, state, gradient):
        updates, state = transformation.update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    state = transformation.init(params)
    for gradient in gradients:
        params, state = step(params, state, gradient)
    return params


def assert_same(actual, expected, tolerance=1e-5):
    for name, x in expected.items():
        np.testing.assert_allclose(actual[name], x, rtol=0, atol=tolerance, err_msg=name)
        assert np.abs(x - START[name]).max() > 100 * tolerance


@pytest.mark.parametrize("options", OPTIONS, ids=IDS)
def test_both_frameworks_agree_with_each_other_and_with_optax(options):
    def make(params):
        return make_optimizer(params, options, COSINE, steps=50)

    ours = in_torch(make)
    assert_same(ours, in_jax(make))
    direction = {
        "adamw": optax.scale_by_adam(),
        "adafactor": optax.adafactor(multiply_by_parameter_scale=False),
        "lion": optax.scale_by_lion(),
        "rmsprop": optax.scale_by_rms(eps_in_sqrt=False),
        "sgd": optax.trace(0.9, nesterov=True) if getattr(options, "nesterov", False) else optax.identity(),
    }.get(options.name)
    if direction is not None:
        rate = optax.warmup_cosine_decay_schedule(0, options.lr, 5, 50, 0.1 * options.lr)
        theirs = optax.chain(
            optax.clip_by_global_norm(3.0),
            direction,
            optax.scale(-1 if options.name == "adafactor" else 1),
            optax.add_decayed_weights(0.2, MATRICES),
            optax.scale_by_learning_rate(lambda count: rate(count + 1)),
        )
        assert_same(ours, in_jax(lambda _: theirs))


@pytest.mark.parametrize(
    ("options", "theirs"),
    [
        ({"name": "rmsprop"}, lambda params: torch.optim.RMSprop(params, 0.01, alpha=0.9)),
        ({"name": "sgd", "momentum": 0.8}, lambda params: torch.optim.SGD(params, 0.01, momentum=0.8)),
        ({"name": "muon", "adam_modules": "*"}, lambda params: torch.optim.AdamW(params, 0.01, weight_decay=0)),
    ],
)
def test_they_equal_torchs_own(options, theirs):
    ours = in_torch(lambda params: make_optimizer(params, options | {"lr": 0.01, "clip_norm": 0}))
    assert_same(ours, in_torch(lambda params: theirs(params.values())))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-3)])
def test_muon_equals_torchs(monkeypatch, dtype, tolerance):
    """torch always iterates in bf16, so for f32 that one cast is taken out."""
    if dtype == "float32":
        monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        monkeypatch.setattr(torch, "bfloat16", torch.float32)  # Newer versions cast with `to`.
    start = {name: START[name] for name in ("wide", "tall")}
    options = {"lr": 0.01, "weight_decay": 0.2}
    ours = in_torch(lambda params: make_optimizer(params, Muon(**options, clip_norm=0, dtype=dtype)), start=start)
    theirs = in_torch(
        lambda params: torch.optim.Muon(params.values(), **options, adjust_lr_fn="match_rms_adamw"), start=start
    )
    for name in start:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance)


WARMUP = optax.linear_schedule(0, 1, 5)


@pytest.mark.parametrize(
    ("schedule", "theirs"),
    [
        ({"name": "constant", "warmup_steps": 5}, WARMUP),
        ({"name": "linear", "warmup_steps": 5}, optax.join_schedules([WARMUP, optax.linear_schedule(1, 0, 45)], [5])),
        ("cosine", optax.cosine_decay_schedule(1, 50)),
        (
            {"name": "wsd", "warmup_steps": 5, "decay_share": 0.2, "end": 0.1},
            optax.join_schedules([WARMUP, optax.linear_schedule(1, 0.1, 9)], [41]),
        ),
        (
            {"name": "custom", "points": [[0, 1], [0.4, 0.5], [1, 2]]},
            optax.piecewise_interpolate_schedule("linear", 1.0, {20: 0.5, 50: 4.0}),
        ),
        (lambda step: 1 / step if step < 30 else 0.5, lambda step: jnp.where(step < 30, 1 / step, 0.5)),
    ],
)
def test_schedules_equal_optaxs(schedule, theirs):
    def make(params):
        return make_optimizer(params, SGD(lr=0.1, clip_norm=0), schedule, steps=50)

    expected = in_jax(lambda _: optax.sgd(lambda count: 0.1 * theirs(count + 1)))
    assert_same(in_torch(make), expected)
    assert_same(in_jax(make), expected)


@pytest.mark.parametrize("run", [in_torch, in_jax])
def test_accumulation_comes_before_clipping_and_the_schedule_counts_updates(run):
    means = [jax.tree.map(lambda *x: np.mean(x, 0), *GRADIENTS[start : start + 3]) for start in range(0, 48, 3)]
    expected = run(lambda params: make_optimizer(params, OPTIONS[-1], COSINE, steps=16), means)
    assert_same(run(lambda params: make_optimizer(params, OPTIONS[-1], COSINE, steps=16, accumulate=3)), expected)


@pytest.mark.parametrize("run", [in_torch, in_jax])
@pytest.mark.parametrize(
    ("keys", "decayed"),
    [({}, {"wide", "tall", "kernel"}), ({"no_decay": "w*,kernel"}, {"tall"}), ({"decay_only": ["bias"]}, {"bias"})],
)
def test_decay_masks(run, keys, decayed):
    actual = run(lambda params: make_optimizer(params, Lion(**BASE, **keys)), GRADIENTS[20:21])
    assert {name for name in START if not np.array_equal(actual[name], START[name])} == decayed


class Training:
    """The same model and optimizer in either framework. Flax stores its weights transposed."""

    def __init__(self, framework, options, accumulate):
        self.framework = framework
        sizes = [(130, 140), (140, 3)]
        if framework == "torch":
            self.model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList(torch.nn.Linear(*size) for size in sizes)})
        else:
            self.model = nnx.Sequential(*(nnx.Linear(*size, rngs=nnx.Rngs(0)) for size in sizes))
        self.optimizer = make_optimizer(self.model, options, COSINE, steps=12, accumulate=accumulate)
        if framework == "jax":
            self.optimizer = nnx.Optimizer(self.model, self.optimizer, wrt=nnx.Param)
        self.state = {"model": self.model, "optimizer": self.optimizer}

    def step(self, number):
        rng = np.random.default_rng(number)
        draws = [np.float32(0.02 * rng.standard_normal(shape)) for shape in ((140, 130), (140,), (3, 140), (3,))]
        if self.framework == "torch":
            for x, gradient in zip(self.model.parameters(), draws, strict=True):
                x.grad = torch.tensor(gradient)
            self.optimizer.step()
        else:
            layers = {i: {"kernel": draws[2 * i].T, "bias": draws[2 * i + 1]} for i in (0, 1)}
            gradients = nnx.state(nnx.clone(self.model))
            nnx.replace_by_pure_dict(gradients, {"layers": layers})
            UPDATE(self.optimizer, self.model, gradients)


UPDATE = nnx.jit(nnx.Optimizer.update)


@pytest.mark.parametrize(
    ("options", "accumulate"),
    [*itertools.product(OPTIONS, [1]), (OPTIONS[0], 2), (OPTIONS[1], 2), (OPTIONS[5], 2)],
    ids=[*IDS, "adamw by 2", "adafactor by 2", "sgd by 2"],
)
def test_a_run_moves_between_the_frameworks(tmp_path, options, accumulate):
    uninterrupted = Training("torch", options, accumulate)
    store = Store(tmp_path, random=False)
    store.save(0, uninterrupted.state)
    for step in range(12):
        uninterrupted.step(step)
    for framework, stop in (("torch", 1), ("jax", 5), ("jax", 7), ("torch", 9), ("torch", 12)):
        resumed = Training(framework, options, accumulate)
        for step in range(store.restore(resumed.state), stop):
            resumed.step(step)
        store.save(stop, resumed.state)
    for actual, expected in zip(resumed.model.parameters(), uninterrupted.model.parameters(), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-6)
    other_options = RMSProp() if options.name == "lion" else Lion()
    with pytest.raises(mw.UsageError, match="does not fit"):
        store.restore(Training("torch", other_options, accumulate).state)


def test_a_group_that_is_added_later_accumulates_and_decays_like_the_first():
    first = torch.ones(3, requires_grad=True)
    added = torch.ones(3, requires_grad=True)
    optimizer = make_optimizer([first], AdamW(lr=0.1, clip_norm=0), accumulate=2)
    optimizer.add_param_group({"params": [added]})
    for gradient in (3.0, -1.0):
        first.grad = torch.full((3,), gradient)
        added.grad = torch.full((3,), gradient)
        optimizer.step()
    assert added.tolist() == first.tolist() == pytest.approx([0.9] * 3)


def test_16_bit_weights_keep_f32_state_through_torchs_own_state_dict():
    model = torch.nn.Linear(130, 130, dtype=torch.bfloat16)
    first = make_optimizer(model, "adafactor")
    second = make_optimizer(model, "adafactor")
    model(torch.ones(1, 130, dtype=torch.bfloat16)).sum().backward()
    first.step()
    second.load_state_dict(first.state_dict())
    actual = mw.trees.flatten(second.state_dict())
    expected = mw.trees.flatten(first.state_dict())
    assert actual.keys() == expected.keys()
    for path, x in expected.items():
        if isinstance(x, torch.Tensor):
            assert actual[path].dtype == x.dtype != torch.bfloat16
            assert torch.equal(actual[path], x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": "adam"}, "Did you mean adamw"),
        ({"options": {"name": "lion", "eps": 1}}, "no key optimizer.eps"),
        ({"options": {"name": "sgd", "nesterov": True}}, "needs momentum"),
        ({"options": {"no_decay": "bias"}}, "need an optimizer.weight_decay"),
        ({"options": {"no_decay": "bais", "weight_decay": 1}}, "Did you mean bias"),
        ({"schedule": "cosine"}, "needs the run's length"),
        ({"schedule": {"name": "custom", "points": [[1, 1], [0, 0]]}}, "must rise"),
        ({"schedule": lambda step: 2 - step, "steps": 5}, "gives -1.0 at step 3"),
        ({"accumulate": 0}, "whole number from 1"),
    ],
)
def test_mistakes_are_named(arguments, message):
    with pytest.raises(mw.UsageError, match=message):
        make_optimizer(torch.nn.Linear(2, 2), **arguments)
