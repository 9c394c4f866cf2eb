import itertools
import math
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import meshwright as mw
from meshwright.descriptions import Strategy
from meshwright.testing import installed
from meshwright_sharding import LogicalAxes, Mesh, PartitionRules, automatic_spec, preset

SIZES = {"dp": 2, "fsdp": 2, "ep": 2, "sp": 2, "tp": 2}


def refused(words):
    return pytest.raises(mw.UsageError, match=re.escape(words))


def test_sizes_are_by_name_and_in_order():
    assert list(Mesh({"tp": 2, "fsdp": -1, "dp": 2}, 8).sizes.items()) == [("dp", 2), ("fsdp", 2), ("tp", 2)]
    assert list(Mesh(" model:4, data : -1", 8).sizes.items()) == [("model", 4), ("data", 2)]


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ("dp:3,tp:2,fsdp:-1", "Set mesh.dp to 1, 2 or 4"),
        ("dp:2,tp:2", "Set mesh.dp to 4, or mesh.tp to 4, or use 4 devices"),
        ("dp:3,tp:3,fsdp:-1", "product divides 8"),
        ("dp:-1,tp:-1", "both -1"),
        ("dp:0", "mesh.dp cannot be '0'"),
        ({"dp": 2.5}, "mesh.dp cannot be 2.5"),
        ({"dp": True}, "mesh.dp cannot be True"),
        ("dp:2,dp:4", "each axis once"),
        ("8", "each axis once"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(sizes, words):
    with refused(words):
        Mesh(sizes, 8)


@pytest.mark.parametrize(
    ("mesh", "wanted"),
    [({}, "fsdp:8"), ({"tp": "2"}, "fsdp:4,tp:2"), ({"dp": -1, "tp": 2}, "dp:4,tp:2"), ("dp:2,tp:4", "dp:2,tp:4")],
)
def test_in_a_plan_fsdp_takes_what_is_left(mesh, wanted):
    plan = mw.Plan(mesh=mesh, sharding={"rules": [["a", ["tp", ""]], [".*", "auto"]], "axes": {"mlp": []}})
    assert str(plan.mesh.lay_out(plan, 8)) == wanted
    assert mw.Plan(**plan.to_dict()).to_dict() == plan.to_dict()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"mesh": {"fdsp": 2}}, "no key mesh.fdsp. Did you mean fsdp?"),
        ({"mesh": {"zero": 2}}, "Did you mean sharding.zero?"),
        ({"sharding": {"zero": 3}}, "sharding.zero cannot be 3"),
        ({"sharding": {"rules": [["(", []]]}}, "no regular expression"),
        ({"sharding": {"rules": [["a", "tp"]]}}, "an entry for each dimension"),
        ({"sharding": {"rules": [["a", ["tp", "tp"]]]}}, "names an axis twice"),
        ({"sharding": {"axes": {"head": "tp"}}}, "Did you mean heads?"),
    ],
)
def test_mistakes_in_the_plan_are_named(values, words):
    with refused(words):
        mw.Plan(**values)


@pytest.mark.parametrize(
    ("place", "wanted"),
    [({}, "up:2,fsdp:2,tp:2"), ({"before": "tp"}, "fsdp:2,up:2,tp:2"), ({"before": None}, "fsdp:2,tp:2,up:2")],
)
def test_an_outside_strategy_brings_its_axis(place, wanted):
    hook = mw.hookimpl(lambda: [Strategy("stages", lambda sharding: None, axis="up", **place)])
    with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_strategies=hook)):
        plan = mw.Plan(mesh={"up": "2"}).replace({"mesh.tp": 2})
        assert str(plan.mesh.lay_out(plan, 8)) == wanted


def test_slow_links_carry_dp_then_fsdp_and_tp_only_if_told():
    assert Mesh("fsdp:16,tp:2", 32).within_granule(2) == {"fsdp": 8, "tp": 2}
    assert Mesh("dp:2,fsdp:8,tp:2", 32).within_granule(4) == {"dp": 1, "fsdp": 4, "tp": 2}
    with refused("mesh.tp = 16 would cross the slow links between 2 hosts or slices of 8 device(s). Use 1, 2, 4 or 8"):
        Mesh("tp:16", 16).within_granule(2)
    assert Mesh("dp:2,tp:2", 4, dcn="tp:2").ranks(2).tolist() == [[0, 2], [1, 3]]
    with refused("sharding.dcn = {'tp': 4} does not fit"):
        Mesh("dp:2,tp:2", 4, dcn="tp:4").ranks(2)


@pytest.mark.parametrize("seed", range(30))
def test_every_device_is_in_the_grid_once_and_tp_stays_on_a_host(seed):
    rng = np.random.default_rng(seed)
    sizes = {axis: int(rng.integers(1, 5)) for axis in SIZES}
    devices = math.prod(sizes.values())
    hosts = int(rng.choice([n for n in range(1, 65) if devices // sizes["tp"] % n == 0]))
    ranks = Mesh(sizes, devices).ranks(hosts)
    assert sorted(ranks.ravel()) == list(range(devices))
    assert not np.ptp(ranks // (devices // hosts), axis=-1).any()


def test_the_first_matching_rule_wins():
    rules = PartitionRules([("mlp", ["tp", "fsdp"]), (r"weight$", [None, ["dp", "fsdp"]])], min_size=16)
    assert rules.spec("a.mlp.weight", (4, 4), SIZES) == (("tp",), ("fsdp",))
    assert rules.spec("a.weight", (4, 4, 4), SIZES) == ((), ("dp", "fsdp"), ())
    assert rules.spec("a.mlp.weight", (3, 5), SIZES) == ((), ())
    assert rules.spec("scale", (), SIZES) == ()
    with refused("No partition rule matches a.bias"):
        rules.spec("a.bias", (64,), SIZES)
    with refused("has 2 entries, but mlp.bias has shape (64,)"):
        rules.spec("mlp.bias", (64,), SIZES)
    with refused("'pt' is no axis of the mesh"):
        PartitionRules([(".*", ["pt"])]).spec("a", (4,), SIZES)


@pytest.mark.parametrize(
    ("name", "path", "wanted"),
    [
        ("llama", "model.layers.3.self_attn.k_proj.weight", (("tp", "fsdp"), ())),
        ("llama", "model.layers.3.mlp.down_proj.weight", (("fsdp",), ("tp",))),
        ("llama", "model.layers.3.input_layernorm.weight", ((), ())),
        ("gpt2", "transformer.h.0.mlp.c_fc.weight", (("fsdp",), ("tp",))),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.7.w2.weight", (("fsdp",), ("tp",))),
        ("mixtral", "model.layers.0.mlp.experts.down_proj.weight", (("fsdp",), ())),
        ("mixtral", "model.layers.0.mlp.shared_experts.down_proj.weight", (("fsdp",), ("tp",))),
    ],
)
def test_presets(name, path, wanted):
    assert preset(name).spec(path, (8, 8), SIZES) == wanted


def test_rules_for_other_axes_are_not_dropped_in_silence():
    with refused("would split nothing on a mesh of data, model"):
        preset("llama").spec("q_proj.weight", (8, 8), {"data": 2, "model": 2})


def test_inherit_and_unsharded_differ():
    axes = LogicalAxes({"mlp": None, "vocab": "inherit"}, decode={"heads": None, "length": "inherit", "mlp": "tp"})
    names = ("batch", "mlp", "vocab", "heads", "length")
    assert [axes.of(name) for name in names] == [("dp", "fsdp", "ep"), (), ("tp",), ("tp",), ("sp",)]
    assert [axes.of(name, "decode") for name in names] == [("dp", "fsdp", "ep"), ("tp",), ("tp",), (), ("sp",)]


def test_the_mode_is_given_or_follows_from_a_length_of_1():
    axes = LogicalAxes(decode={"heads": ["sp", "tp"]})
    names = ("batch", "length", "heads")
    assert axes.fit(names, (4, 6, 4), SIZES) == (("dp", "fsdp"), ("sp",), ("tp",))
    assert axes.fit(names, (4, 1, 4), SIZES) == (("dp", "fsdp"), (), ("sp", "tp"))
    assert axes.fit(names, (3, 6, 4), SIZES, "decode") == ((), (), ("sp", "tp"))


def test_automatic_specs_divide_and_use_an_axis_once():
    sizes = {"dp": 1, "fsdp": 4, "sp": 3, "tp": 2}
    assert automatic_spec((6, 67, 8), sizes) == (("sp",), (), ("fsdp",))
    for shape in itertools.product((1, 2, 6, 7, 12), repeat=3):
        used = [(axis, size) for axes, size in zip(automatic_spec(shape, sizes), shape, strict=True) for axis in axes]
        assert all(size % sizes[axis] == 0 and axis != "dp" for axis, size in used)
        assert len(dict(used)) == len(used)


def test_automatic_specs_do_not_depend_on_the_hash_seed():
    code = "import meshwright_sharding as s; print(s.automatic_spec((8, 8, 8), dict(a=2, b=2, c=2)))"
    for seed in "012":
        printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": seed})
        assert printed.strip() == b"(('a',), ('b',), ('c',))"
