from collections import namedtuple
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import meshwright as mw
from either import ARRAYS, DEVICE, FRAMEWORKS, Layer, distance, numpy
from meshwright.arrays import dtype_name
from meshwright_quant import LossScale, Policy, all_finite

each_array = pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
W, X = np.random.default_rng(0).normal(size=(2, 64, 64)).astype(np.float32)


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("precision", "stored", "result", "errors"),
    [
        ({"name": "64-true"}, "float64", "float64", (0, 1e-14)),
        ({"name": "32-true"}, "float32", "float32", (1e-9, 1e-6)),
        ({"name": "bf16-true"}, "bfloat16", "bfloat16", (1e-3, 1e-2)),
        ({"name": "16-true"}, "float16", "float16", (1e-4, 1e-3)),
        ({"name": "bf16-mixed"}, "float32", "bfloat16", (1e-3, 1e-2)),
        ({"name": "fp16-mixed"}, "float32", "float16", (1e-4, 1e-3)),
        ({"name": "custom", "dtypes": "c=bf16,o=f32"}, "float32", "float32", (1e-3, 1e-2)),
    ],
)
def test_each_precision_stores_and_rounds_as_it_says(framework, precision, stored, result, errors):
    with jax.enable_x64(stored == "float64"):
        own = Layer(framework, W, precision=precision)
        y = own.model(ARRAYS[framework](X))
        weight = own.layer.weight if framework == "torch" else own.layer.kernel[...]
    assert (dtype_name(weight), dtype_name(y)) == (stored, result)
    assert errors[0] <= distance(y.double() if framework == "torch" else y, np.float64(X) @ W.T) < errors[1]
    assert (mw.Plan(precision=precision).precision.first_loss_scale() is not None) == (result == "float16")


def test_jax_must_be_asked_for_f64():
    with pytest.raises(mw.UsageError, match="jax_enable_x64"):
        Layer("jax", W, precision={"name": "64-true"})


@pytest.mark.parametrize(
    ("text", "dtypes"),
    [
        ("bf16", ("bfloat16",) * 3),
        (" P = fp32, compute=half", ("float32", "float16", "float16")),
        ("o=f64", ("float32", "float32", "float64")),
    ],
)
def test_what_a_policy_leaves_out_follows_the_one_before(text, dtypes):
    assert Policy.parse(text) == Policy(*dtypes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x=f32", "unknown key"),
        ("p=f32,params=f16", "one dtype"),
        ("c=", "one dtype"),
        ("int8", "floating"),
        ("", "floating"),
    ],
)
def test_a_bad_policy_is_refused(text, message):
    with pytest.raises(mw.UsageError, match=message):
        Policy.parse(text)


@dataclass(frozen=True)
class Record:
    x: object


@each_array
def test_casts_change_floats_but_no_quantized_array_and_no_angle(array):
    pair = namedtuple("pair", "x ids")(array(X), array(np.arange(3)))
    quantized = mw.quantize(array(W), "nf4")
    tree = {"a": [pair, Record(array(X)), "text", None], "w": quantized, "rotary": {"inv_freq": array(X)}}
    cast = Policy.parse("c=f16,o=f32").cast_to_compute(tree)
    assert [dtype_name(x) for x in (cast["a"][0].x, cast["a"][1].x)] == ["float16"] * 2
    assert [dtype_name(x) for x in (tree["a"][1].x, cast["rotary"]["inv_freq"])] == ["float32"] * 2
    assert cast["a"][0].ids is pair.ids
    assert (cast["w"], cast["a"][2:]) == (quantized, ["text", None])


def test_casts_reach_into_nnx_state_under_jit():
    state = jax.jit(Policy.parse("bf16").cast_to_params)(nnx.state(nnx.Linear(2, 3, rngs=nnx.Rngs(0))))
    assert [dtype_name(x) for x in jax.tree.leaves(state)] == ["bfloat16"] * 2


def step(scale, gradients):
    return scale.adjust(all_finite(gradients)), scale.unscale(gradients), scale.scale(gradients["a"])


@pytest.mark.parametrize(
    ("framework", "compiled"),
    [("numpy", step), ("jax", jax.jit(step)), ("torch", torch.compile(step, fullgraph=True, backend="aot_eager"))],
)
def test_a_loss_scale_in_compiled_code(framework, compiled):
    def values(scale, *gradients):
        for gradient in gradients:
            before = float(scale.value)
            scale, unscaled, scaled = compiled(scale, {"a": ARRAYS[framework](np.float16([6e4, gradient]))})
            assert (numpy(unscaled["a"])[0], numpy(scaled)[0]) == (6e4 / before, 6e4 * before)
            yield float(scale.value)

    assert list(values(LossScale.dynamic(8, interval=2), 1, 1, np.inf, 1, 1)) == [8, 16, 8, 8, 16]
    assert list(values(LossScale.dynamic(4, minimum=2), np.nan, np.nan)) == [2, 2]
    assert list(values(LossScale.static(4), np.nan, 1)) == [4, 4]


def test_a_torch_loop_equals_one_with_torchs_own_scaler():
    ours, theirs = (Layer("torch", W, precision={"name": "16-mixed"}).model for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, theirs)]
    scale = LossScale.dynamic(2**24, interval=2)
    scaler = torch.amp.GradScaler(DEVICE, 2.0**24, growth_interval=2)
    for _ in range(16):
        scale.scale(ours(ARRAYS["torch"](X)).float().square().mean()).backward()
        if finite := all_finite(scale.unscale(ours)):
            optimizers[0].step()
        scale = scale.adjust(finite)
        scaler.scale(theirs(ARRAYS["torch"](X)).float().square().mean()).backward()
        scaler.step(optimizers[1])
        scaler.update()
        ours.zero_grad()
        theirs.zero_grad()
        assert float(scale.value) == scaler.get_scale()
    assert 0 < scale.skipped < 16
    assert torch.equal(ours[0].weight, theirs[0].weight)


@pytest.mark.parametrize(
    ("precision", "message"),
    [
        ({"name": "bf16-mixed", "growth_interval": 5}, 'precision.loss_scale = "dynamic"'),
        ({"name": "16-mixed", "initial_scale": 0.5}, "cannot start at 0.5"),
        ({"name": "custom", "dtypes": "p=bf16,c=f32"}, "products take"),
    ],
)
def test_bad_keys_are_refused(precision, message):
    with pytest.raises(mw.UsageError, match=message):
        mw.Plan(precision=precision)


def test_matmuls_that_a_model_writes_out_are_in_full_f32_too():
    class Own(nnx.Linear):
        def __call__(self, x):
            return super().__call__(x) @ x.T

    model = mw.prepare(nnx.Sequential(Own(4, 4, rngs=nnx.Rngs(0))), mw.Plan(precision={"name": "32-true"}))
    text = jax.jit(model.__call__).trace(jnp.ones((2, 4))).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") == 2
