"""What a state may hold, in one process. The oracle is the state that was never saved."""

import enum
import math
from collections import Counter, OrderedDict, deque, namedtuple
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

import meshwright as mw
from meshwright_checkpoint import PerProcess, Store

Pair = namedtuple("Pair", "left right")


class Mode(enum.Enum):
    WARM = "warm"
    COLD = "cold"


@dataclass(frozen=True)
class Point:
    x: object
    y: object


def test_plain_data_comes_back_with_its_types(tmp_path, round_trip):
    state = {
        "scalars": [None, True, 2**80, -0.0, 1e-320, math.inf, -math.inf, "naïve \ud800 /%@", b"\0\xff", b""],
        "keys": {1: "a", (2, "b"): [], None: (), 0.5: {3, "c"}, "": {}, "a/b": np.float16(2)},
        "a": {"b": np.int8(1)},
        "a/b": np.int8(2),
        "__metadata__": np.int8(3),
        "path": Path("some where"),
    }
    restored = round_trip(tmp_path, state, {})
    assert restored == state
    assert repr(restored["scalars"]) == repr(state["scalars"])
    assert type(restored["keys"]["a/b"]) is np.float16
    assert math.isnan(round_trip(tmp_path / "nan", {"x": math.nan}, {"x": 0})["x"])


def test_containers_keep_their_classes_and_mutable_ones_their_identity(tmp_path, round_trip):
    def state(n):
        return {
            "pair": Pair(np.full(2, n), n),
            "point": Point(torch.full((2,), n), [n] * n),
            "counter": Counter({n: 1}),
            "ordered": OrderedDict(a=n),
            "recent": deque([n] * n, maxlen=4),
            "mode": Mode.WARM if n == 1 else Mode.COLD,
            "own": PerProcess([n]),
        }

    target = state(1)
    inner = target["pair"].left, target["point"].x, target["recent"], target["own"].value
    round_trip(tmp_path, state(2), target)
    assert repr(target) == repr(state(2))
    assert repr(inner) == repr((np.full(2, 2), torch.full((2,), 2), deque([2, 2], maxlen=4), [2]))


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "uint16", "int8"]


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("source", ["numpy", "torch", "jax"])
def test_every_bit_pattern_goes_to_every_framework(tmp_path, dtype, source):
    bits = np.arange(2**16, dtype=np.uint16).view(np.uint8).reshape(256, -1)

    def make(framework, bits):
        if framework == "torch":
            return torch.tensor(bits).view(getattr(torch, dtype))
        value = bits.view(getattr(ml_dtypes, dtype, dtype))
        return jnp.asarray(value) if framework == "jax" else np.array(value)

    Store(tmp_path).save(1, {"x": make(source, bits)})
    for framework in ("numpy", "torch", "jax"):
        state = {"x": make(framework, np.zeros_like(bits))}
        Store(tmp_path).restore(state)
        restored = (
            state["x"].view(torch.uint8).numpy() if framework == "torch" else np.asarray(state["x"]).view(np.uint8)
        )
        assert np.array_equal(restored, bits)


def test_degenerate_and_strided_arrays_and_the_safetensors_library_reads_them(tmp_path, round_trip):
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
    restored = round_trip(tmp_path, state, {})
    (file,) = tmp_path.glob("step-3/*.safetensors")
    with safe_open(file, "numpy") as stock:
        for name, value in state.items():
            wanted = value.resolve_conj().numpy() if torch.is_tensor(value) else value
            assert type(restored[name]) is type(value)
            assert np.array_equal(restored[name], wanted)
            assert name in ("empty", "complex") or np.array_equal(stock.get_tensor(name), wanted)


@pytest.mark.parametrize("seed", range(4))
def test_any_box_of_a_tensor_reads_as_numpy_slices_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = [(9_000_011,), (2100, 2503), (3, 1201, 1499), (7, 5, 3, 2)][seed]
    x = rng.integers(2**31, size=shape, dtype=np.int32)
    Store(tmp_path).save(1, {"x": x})
    saved = Store(tmp_path).open(1)
    boxes = [tuple(slice(*sorted(rng.integers(size + 1, size=2).tolist())) for size in shape) for _ in range(12)]
    for box in [*boxes, (), (slice(1, None),), (slice(1, -1),) * len(shape)]:
        assert np.array_equal(saved.read("x", box), x[box])


def test_a_part_can_be_restored_alone_and_the_rest_is_named(tmp_path, round_trip, warnings):
    assert round_trip(tmp_path, {"a": 1, "b": np.ones(2)}, {"a": 0}) == {"a": 1}
    assert "also holds b" in warnings()


def regrouped(state):
    model = state["model"]
    return state | {"optimizer": torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}])}


def with_sgd(state):
    return state | {"optimizer": torch.optim.SGD(state["model"].parameters())}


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
        (lambda: with_sgd(linear(2, 3)), "was Adam and is SGD"),
    ],
)
def test_a_state_that_differs_is_refused_and_left_as_it_was(tmp_path, target, words):
    Store(tmp_path).save(1, linear(2, 3))
    state = target()
    before = state["model"].weight.clone()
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
    cycle = []
    cycle.append(cycle)
    donated = jnp.ones(3)
    donated.delete()
    for state, words in (({"x": cycle}, "contains itself"), ({"x": donated}, "x cannot be saved: .* donated")):
        with pytest.raises(mw.UsageError, match=words):
            Store(tmp_path).save(1, state)
    with pytest.raises(mw.UsageError, match="Put it into a dict"):
        Store(tmp_path).restore((jnp.ones(2),))
    assert not Store(tmp_path).steps()
