"""The oracle rounds with ml_dtypes, and multiplies in f64."""

import copy
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from ml_dtypes import finfo, float8_e4m3fn, float8_e5m2
from torch.utils.checkpoint import checkpoint

import meshwright as mw
from either import ARRAYS, DEVICE, FRAMEWORKS, Layer, distance, numpy
from meshwright_quant import fp8_autocast, fp8_value_and_grad, update_fp8_state
from meshwright_quant.fake_quant.torch import hardware
from meshwright_quant.fp8.recipes import microscaled

RECIPES = ["fp8-delayed", "fp8-tensor", "fp8-row", "mxfp8"]
_rng = np.random.default_rng(0)
X, W, DY = (
    np.float32(_rng.normal(size=(n, m)) * _rng.lognormal(size=(n, 1))) for n, m in ((45, 70), (37, 70), (45, 37))
)
# A GPU's FP8 matmul keeps fewer bits of its partial sums than f32 has.
TOLERANCE = 1e-6 if DEVICE == "cpu" else 1e-3
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def layer(framework, name, **options):
    return Layer(framework, W, precision={"name": name, "fallback": "f32", **options})


def rounded(x, scale, dtype=float8_e4m3fn):
    largest = float(finfo(dtype).max)
    return np.float64(np.clip(x * np.float32(scale), -largest, largest).astype(dtype)) / scale


def by_amax(x, dtype=float8_e4m3fn, axis=None):
    return rounded(x, np.float32(finfo(dtype).max) / np.abs(x).max(axis, keepdims=True), dtype)


def by_blocks(x):
    blocks = np.split(x, range(32, x.shape[1], 32), axis=1)
    return np.hstack([rounded(b, 2 ** -np.ceil(np.log2(np.abs(b).max(1, keepdims=True) / 448))) for b in blocks])


def oracle(name, gradients=float8_e5m2):
    if name == "mxfp8":
        return [by_blocks(a) @ by_blocks(b).T for a, b in ((X, W), (DY, W.T), (DY.T, X.T))]
    if name == "fp8-row":
        y = by_amax(X, axis=1) @ by_amax(W, axis=1).T
        dx = by_amax(DY, gradients, 1) @ by_amax(W, axis=0)
        return y, dx, np.float64(DY.T) @ X
    x = by_amax(X)
    w = by_amax(W)
    dy = by_amax(DY, gradients)
    return x @ w.T, dy @ w, dy.T @ x


def check(found, wanted, tolerance=TOLERANCE):
    assert [distance(*pair) for pair in zip(found, wanted, strict=True)] == pytest.approx([0] * 3, abs=tolerance)


@each_framework
@pytest.mark.parametrize("emulate", [False, True])
@pytest.mark.parametrize("name", RECIPES)
def test_a_layer_equals_the_oracle_and_differs_from_f32(framework, name, emulate, caplog):
    fp8 = layer(framework, name, emulate=emulate)
    if name == "fp8-delayed":  # Its first scales are 1, and its second those of the first step.
        x = rounded(X, 1)
        w = rounded(W, 1)
        dy = rounded(DY, 1, float8_e5m2)
        check(fp8.passes(X, DY), (x @ w.T, dy @ w, dy.T @ x))
        fp8.end_step()
    found = fp8.passes(X, DY)
    check(found, oracle(name), 1e-6 if emulate else TOLERANCE)
    distances = [distance(*pair) for pair in zip(found, (X @ W.T, DY @ W, DY.T @ X), strict=True)]
    assert all(0.02 < each < 0.1 for each in distances[: 2 if name == "fp8-row" else 3])
    assert "failed its check" not in caplog.text
    if DEVICE == "cpu":
        assert "emulated" in str(mw.report(fp8.model))
        assert ("is emulated" in caplog.text) != emulate


@each_framework
@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-row"])
def test_gradients_can_be_e4m3(framework, name):
    check(layer(framework, name, format="E4M3").passes(X, DY), oracle(name, float8_e4m3fn))


@pytest.mark.parametrize("name", ["fp8-tensor", "fp8-row"])
def test_torchs_own_matmul_is_called_where_there_is_one(name, monkeypatch):
    calls = []
    scaled_mm = torch._scaled_mm

    def recording(a, b, *args, **kwargs):
        calls.append((a.dtype, b.dtype))
        return scaled_mm(a, b, *args, **kwargs)

    monkeypatch.setattr(hardware, "has_fp8", lambda device, blocks: True)
    monkeypatch.setattr(torch, "_scaled_mm", recording)
    fp8 = layer("torch", name)
    fp8.passes(X, DY)
    calls.clear()
    check(fp8.passes(X, DY), oracle(name))
    e4m3 = torch.float8_e4m3fn
    e5m2 = torch.float8_e5m2
    assert calls == [(e4m3, e4m3), *[(e5m2, e4m3)] * (1 if name == "fp8-row" else 2)]


def test_a_matmul_that_is_wrong_is_emulated(monkeypatch, caplog):
    monkeypatch.setattr(hardware, "has_fp8", lambda device, blocks: True)
    monkeypatch.setattr(hardware, "_passes_check", hardware._passes_check.__wrapped__)
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, *scales, out_dtype: a.float() @ b.float())
    check(layer("torch", "fp8-tensor").passes(X, DY), oracle("fp8-tensor"))
    assert "its result is wrong" in caplog.text


@each_framework
@pytest.mark.parametrize(
    ("options", "amaxes", "scales"),
    [
        ({"history": 3}, [2, 8, 1, 1, 1], [1, 224, 56, 56, 56, 448]),
        ({"algorithm": "most_recent", "margin": 1}, [2, 8, 0, np.inf, np.nan, 1], [1, 112, 28, 28, 28, 28, 224]),
        ({"power_of_two": True}, [3], [1, 128]),
    ],
)
def test_delayed_scales(framework, options, amaxes, scales):
    fp8 = layer(framework, "fp8-delayed", format="e4m3", **options)
    found = []
    for amax in amaxes:
        found.append(fp8.state("fp8_scale"))
        for share in (1, 0.5):  # Micro-batches.
            fp8.passes(np.full_like(X, -amax * share), np.full_like(DY, amax * share))
        fp8.end_step()
    found = np.array([*found, fp8.state("fp8_scale")])
    assert found[:, 0].tolist() == found[:, 2].tolist() == scales


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_a_blocks_divisor_is_the_power_of_two_that_avoids_clipping(array):
    scales = numpy(microscaled(array(np.float32([[448], [449], [0], [3e38]]))).scales)
    assert (scales.view(np.int32)[:, 0] >> 23).tolist() == [127, 128, 1, 247]


@each_framework
@pytest.mark.parametrize("name", RECIPES)
def test_zeros_stay_zero_and_an_overflow_is_not_clipped_away(framework, name):
    fp8 = layer(framework, name)
    assert not any(each.any() for each in fp8.passes(0 * X, 0 * DY))
    dy = DY.copy()
    dy[3, 4] = np.inf
    assert not np.isfinite(fp8.passes(X, dy)[2]).all()


@each_framework
def test_contexts_nest_and_compiled_code_follows_them(framework):
    fp8 = layer(framework, "fp8-tensor")

    def is_now(wanted):
        return distance(fp8.passes(X, DY)[0], wanted) < TOLERANCE

    with fp8_autocast("mxfp8"):
        assert is_now(oracle("mxfp8")[0])
        with fp8_autocast(enabled=False):
            assert is_now(np.float64(X) @ W.T)
            with fp8_autocast():
                assert is_now(oracle("mxfp8")[0])
        with pytest.raises(mw.UsageError, match="needs state"), fp8_autocast("fp8-delayed"):
            fp8.passes(X, DY)
        assert is_now(oracle("mxfp8")[0])
    assert is_now(oracle("fp8-tensor")[0])


def test_a_checkpointed_layer_keeps_the_context_of_its_first_pass():
    fp8 = layer("torch", "fp8-tensor")
    x = ARRAYS["torch"](X).requires_grad_()
    with fp8_autocast("mxfp8"):
        y = checkpoint(fp8.model, x, use_reentrant=False)
    check((y, *torch.autograd.grad(y, (x, fp8.layer.weight), ARRAYS["torch"](DY))), oracle("mxfp8"))


@pytest.mark.parametrize("name", RECIPES)
def test_torch_compiles_it_whole(name):
    fp8 = layer("torch", name)
    fp8.model.compile(fullgraph=True, backend="aot_eager")
    fp8.passes(X, DY)
    fp8.end_step()
    check(fp8.passes(X, DY), oracle(name))


def test_a_torch_optimizer_moves_only_its_own_models_state_and_evaluation_none():
    fp8 = layer("torch", "fp8-delayed")
    other = layer("torch", "fp8-delayed")
    fp8 = copy.deepcopy(fp8)
    fp8.passes(X, DY)
    other.passes(X, DY)
    with torch.no_grad():
        fp8(100 * X)
    torch.optim.SGD(fp8.model.parameters()).step()
    assert fp8.state("fp8_scale") == pytest.approx([448 / abs(X).max(), 448 / abs(W).max(), 57344 / abs(DY).max()])
    assert other.state("fp8_scale").tolist() == [1, 1, 1]


def test_a_jax_step_of_ones_own_moves_the_state_and_a_plain_gradient_is_refused():
    fp8 = layer("jax", "fp8-delayed")

    def loss(model):
        return jnp.sum(model(X) * DY)

    @nnx.jit
    def step(model):
        _, gradients = fp8_value_and_grad(loss)(model)
        update_fp8_state(model)
        return gradients

    assert len(jax.tree.leaves(step(fp8.model))) == 1
    assert fp8.state("fp8_scale") == pytest.approx([448 / abs(X).max(), 448 / abs(W).max(), 57344 / abs(DY).max()])
    with pytest.raises(mw.UsageError, match="fp8_value_and_grad"):
        nnx.grad(loss)(fp8.model)


@pytest.mark.parametrize(("name", "count"), [("fp8-delayed", 3), ("fp8-tensor", 3), ("fp8-row", 2), ("mxfp8", 3)])
def test_lowered_for_cuda_its_matmuls_are_of_fp8(name, count, monkeypatch):
    monkeypatch.setattr("meshwright_quant.fake_quant.jax.has_fp8", lambda *_: True)  # This machine's GPU may lack it.
    graph, state = nnx.split(layer("jax", name).model)

    def step(state, x):
        return jax.value_and_grad(lambda state, x: jnp.sum(nnx.merge(graph, state)(x) * DY), (0, 1))(state, x)

    text = jax.jit(step).trace(state, X).lower(lowering_platforms=("cuda",)).as_text()
    matmuls = [line for line in text.splitlines() if re.search(r'dot_general|composite "xla.scaled_dot"', line)]
    assert sum(bool(re.search(r": \(tensor<\S*f8E\S*, tensor<\S*f8E", line)) for line in matmuls) == count


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"precision": {"name": "fp8-tensor", "history": 3}}, "history"),
        ({"precision": {"name": "mxfp8", "format": "hybrid"}}, "format"),
        ({"precision": {"name": "mxfp8", "ignore": ["1"]}}, "no linear layer"),
        ({"precision": {"name": "mxfp8"}, "quant": {}}, "no dense linear layer to take FP8"),
    ],
)
def test_what_would_have_no_effect_is_refused(sections, message):
    with pytest.raises(mw.UsageError, match=message):
        Layer("torch", W, **sections)


def test_a_reentrant_checkpoint_recomputes_under_its_own_setting():
    model = layer("torch", "fp8-tensor").model
    x = ARRAYS["torch"](X).requires_grad_()
    with fp8_autocast(enabled=False):
        y = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
    y.backward(ARRAYS["torch"](DY))
    assert distance(x.grad, DY @ W) < 1e-5


def test_torchs_own_encoder_layer_rounds_in_evaluation_and_reports_what_it_cannot():
    model = torch.nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    x = torch.randn(2, 5, 32)
    with torch.no_grad():
        dense = model(x)
        mw.prepare(model, mw.Plan(precision={"name": "fp8-tensor", "fallback": "f32"}))
        assert distance(model(x), dense.numpy()) > 1e-3
    assert "never called" in str(mw.report(model))


def test_a_cast_that_would_spoil_the_scales_is_an_error():
    with pytest.raises(mw.UsageError, match="FP8 scales too"):
        layer("torch", "fp8-delayed").model.half()(ARRAYS["torch"](X).half())
