"""Kernels that are checked, and timed, when they are first needed."""

import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import meshwright as mw
import meshwright.kernels.comparison.torch
from meshwright.descriptions import Kernel
from meshwright.kernels import first_use
from meshwright.kernels.timing import fastest
from meshwright.ops import _attention, _norm
from meshwright.testing import installed


def providing(op, **functions):
    kernels = [
        Kernel(name, function, op=op, frameworks=("torch", "jax"), priority=99, checked=True)
        for name, function in functions.items()
    ]
    return installed(types.SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=mw.hookimpl(lambda: kernels)))


def wrong_gradient(x, *args, **kwargs):
    return _norm.reference(x, *args, **kwargs) + (x - mw.namespace(x).stop_gradient(x))


def raising(*args, **kwargs):
    raise RuntimeError("no such instruction")


@pytest.mark.parametrize(("kernel", "why"), [(wrong_gradient, "array 1 is off"), (raising, "no such instruction")])
@pytest.mark.parametrize(
    ("array", "wrap"),
    [
        (torch.tensor, torch.inference_mode()),
        (torch.tensor, lambda f: torch.compile(f, fullgraph=True, backend="eager")),
        (jnp.array, jax.jit),
    ],
)
def test_a_kernel_that_fails_is_set_aside_with_a_warning(kernel, why, array, wrap):
    torch.compiler.reset()
    with providing("norm", broken=kernel):
        with pytest.warns(UserWarning, match=f"broken kernel is set aside.*{why}"):
            y = wrap(lambda x: mw.ops.norm(x, eps=0))(array([3.0, -3.0]))
        assert y.tolist() == pytest.approx([1, -1])
        with pytest.raises(mw.UsageError, match="failed its check against the reference"):
            mw.ops.norm(array([3.0, -3.0]), implementation="broken")


def test_one_that_passes_is_checked_once():
    shapes = []

    def right(x, *args, **kwargs):
        shapes.append(tuple(x.shape))
        return _norm.reference(x, *args, **kwargs)

    with providing("norm", right=right):
        for width in (5, 5, 6):
            mw.ops.norm(torch.ones(width))
    assert shapes == [(16, 5), (5,), (5,), (6,)]


def test_of_two_equals_the_faster_serves_and_the_choice_is_kept(monkeypatch, tmp_path):
    calls = []
    clock = [0.0]

    def taking(seconds):
        def kernel(*args, **kwargs):
            calls.append(seconds)
            clock[0] += seconds
            return _attention.reference(*args, **kwargs)

        return kernel

    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(meshwright.kernels.comparison.torch, "hardware", lambda device: "a GPU")
    monkeypatch.setitem(first_use._TIMED_ON, "attention", first_use._CHECKED_ON["attention"])
    for is_timed in (True, False):
        calls.clear()
        with providing("attention", a=taking(2), b=taking(1), c=taking(3)):
            mw.ops.attention(*torch.ones(3, 1, 2, 1, 4))
        assert calls[-1] == 1
        assert (len(calls) > 4) == is_timed


def test_a_damaged_or_unwritable_cache_only_costs_a_measurement(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    assert fastest("x", [3, 1, 2], float) == fastest("x", [3, 1, 2], raising) == 1
    (file,) = tmp_path.glob("tuning/*")
    file.write_text("[")
    assert fastest("x", [3, 1, 2], lambda n: -n) == 3
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(file))
    assert fastest("x", [3, 1, 2], float) == 1
    assert "cannot be kept" in caplog.text


def test_attentions_gradients_can_come_from_another_kernel():
    def doubled(*args, **kwargs):
        return tuple(2 * x for x in _attention.reference(*args, **kwargs))

    q = torch.tensor(np.random.default_rng(0).normal(size=(1, 5, 1, 4)), requires_grad=True)
    plugin = [Kernel("doubled", doubled, op="attention", frameworks=("torch",), priority=-200)]
    with installed(types.SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=mw.hookimpl(lambda: plugin))):
        plain, mixed = (
            mw.ops.attention(q, q[:, :3], q[:, :3], causal=True, return_lse=True, backward_implementation=name)
            for name in (None, "doubled")
        )
    for wanted, found in zip(plain, mixed, strict=True):
        assert torch.equal(found, wanted)
        gradients = (torch.autograd.grad(y[:, 2:].sum(), q, retain_graph=True)[0] for y in (found, 2 * wanted))
        torch.testing.assert_close(*gradients)
