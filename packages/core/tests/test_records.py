import enum
import subprocess
import sys
from collections import OrderedDict, namedtuple
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from flax import nnx
from torch.utils import _pytree

import meshwright as mw


class Mode(enum.Enum):
    FAST = 1


class Inner(mw.Record):
    value: Any


class Outer(mw.Record, frozen=True):
    x: Any
    rest: Any = None
    power: int = mw.static(default=2)

    def __post_init__(self):
        assert self.x is not None


def square(record):
    return record.replace(x=record.x**record.power + record.rest.value)


def test_a_record_passes_through_both_frameworks_transforms():
    record = Outer(jnp.float32(2), Inner(jnp.float32(1)), 3)
    assert jax.jit(square)(record) == Outer(9, Inner(1), 3)
    assert jax.grad(lambda it: square(it).x)(record) == Outer(12, Inner(1), 3)
    assert jax.tree.map(lambda _: None, record).power == 3
    record = Outer(torch.tensor([2.0]), Inner(torch.tensor([1.0])), 3)
    assert (
        torch.vmap(square)(record)
        == torch.compile(square, backend="eager", fullgraph=True)(record)
        == Outer(9, Inner(1), 3)
    )
    assert [_pytree.keystr(path) for path, _ in _pytree.tree_leaves_with_path(record)] == [".x", ".rest.value"]


def test_frozen_is_optional_and_replace_names_a_mistake():
    inner = Inner(1)
    inner.value = 2
    with pytest.raises(AttributeError):
        Outer(inner).x = 2
    with pytest.raises(mw.UsageError, match=r"no field pover\. Did you mean power"):
        Outer(inner).replace(pover=1)


def test_a_framework_may_be_imported_after_the_record_is_made():
    code = """
import sys, meshwright as mw
class A(mw.Record):
    x: int
a = A(1)
assert not {"jax", "torch"} & sys.modules.keys()
import jax, torch
assert jax.tree.leaves(a) == torch.utils._pytree.tree_leaves(a) == [1]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_reading_json_may_be_what_imports_jax():
    text = Inner(jnp.float32(3)).to_json().replace(__name__, "__main__")
    code = """
import sys, meshwright as mw
class Inner(mw.Record):
    value: object
record = Inner.from_json(sys.argv[1])
assert sys.modules["jax"].tree.leaves(record) == [3]
"""
    subprocess.run([sys.executable, "-c", code, text], check=True)


def draw(rng, depth=0):
    """A random tree of every kind of container and leaf."""
    bits = rng.integers(0, 256, (rng.integers(0, 3), 8), np.uint8)
    numbers = [True, 2**70, -0.0, 0.1, float("inf"), float("nan")]
    objects = [None, "é\ud800", b"\xff", Path("a"), Mode.FAST, frozenset({1})]
    numpy_arrays = [np.float32(0.1), bits.view(np.float64).T, bits.view(ml_dtypes.bfloat16), bits > 9]
    tensors = [torch.tensor(bits.view(np.int16)).view(torch.bfloat16), torch.tensor(0.1)]
    jax_arrays = [jax.random.key(3), jnp.asarray(bits.view(ml_dtypes.float8_e5m2))]
    leaves = [*numbers, *objects, *numpy_arrays, *tensors, *jax_arrays]
    if depth > 2 or rng.random() < 0.3:
        return leaves[rng.integers(len(leaves))]
    items = [draw(rng, depth + 1) for _ in range(3)]
    containers = [items, tuple(items), dict(zip((1, "dict", (2, None)), items, strict=True)), Inner(items)]
    return containers[rng.integers(len(containers))]


def exactly(x):
    """A value that is equal only for trees with the same types and bits."""
    if isinstance(x, torch.Tensor):
        data = x.reshape(-1).view(torch.uint8).tolist() if x.numel() else []
        return type(x), x.dtype, x.shape, data
    if hasattr(x, "dtype"):
        values = jax.random.key_data(x) if "key" in str(x.dtype) else x
        return type(x), x.dtype, x.shape, np.asarray(values).tobytes()
    if isinstance(x, mw.Record):
        items = vars(x).items()
    elif isinstance(x, dict):
        items = x.items()
    elif isinstance(x, list | tuple):
        items = enumerate(x)
    else:
        return type(x), repr(x)
    return type(x), sorted((repr(key), exactly(item)) for key, item in items)


@pytest.mark.parametrize("seed", range(30))
def test_round_trips_are_exact(seed):
    record = Outer(0, draw(np.random.default_rng(seed)), (seed, "a"))
    assert exactly(Outer.from_json(record.to_json())) == exactly(record)
    blank = mw.trees.map_with_path(lambda *_: 0, record)
    assert exactly(blank.from_state_dict(record.to_state_dict())) == exactly(record)


def test_what_would_not_come_back_is_refused():
    text = Outer(1).to_json()
    for words, call in {
        "Outer.rest.a is a range": lambda: Outer(1, {"a": range(2)}).to_json(),
        "holds a Outer, and no Inner": lambda: Inner.from_json(text),
        "differ in the field pow": lambda: Outer.from_json(text.replace("power", "pow")),
        "os:Outer, which is not defined": lambda: Outer.from_json(text.replace(__name__, "os")),
        "not what to_json writes": lambda: Outer.from_json(text[:-1]),
        "No value is given for rest": lambda: Outer(1).from_state_dict({"x": 1}),
        "no place for y": lambda: Inner(1).from_state_dict({"value": 1, "y": 2}),
        "Two leaves": lambda: mw.trees.flatten({"a.b": 1, "a": {"b": 2}}),
    }.items():
        with pytest.raises(mw.UsageError, match=words):
            call()


def test_paths_and_containers():
    pair = namedtuple("pair", "a b")
    state = nnx.state(nnx.Linear(1, 1, rngs=nnx.Rngs(0)))
    tree = OrderedDict(z=[pair(torch.ones(1), "text")], model=state, own=Outer(np.ones(1)))
    assert list(mw.trees.flatten(tree)) == ["z.0.a", "z.0.b", "model.bias", "model.kernel", "own.x", "own.rest"]
    paths = mw.trees.map_arrays(lambda path, _: path, tree, is_leaf=lambda node: isinstance(node, Outer))
    assert type(paths) is OrderedDict
    assert paths["z"] == [pair("z.0.a", "text")]
    assert paths["own"] is tree["own"]
    assert type(paths["model"]["bias"]) is nnx.Param
    assert paths["model"]["bias"].get_value() == "model.bias"
