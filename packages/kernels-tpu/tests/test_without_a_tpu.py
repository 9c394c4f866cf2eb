"""This package's own environment has neither libtpu nor a TPU."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import meshwright as mw
from meshwright.accelerators.topologies import Topology, compile_offline
from meshwright_kernels_tpu import blocks


def test_another_kernel_serves_and_a_named_one_gives_its_reason():
    x = jnp.ones((1, 2, 1, 32))
    assert mw.ops.attention(x, x, x).tolist() == x.tolist()
    with pytest.raises(mw.UsageError, match=r'libtpu is not installed; MESHWRIGHT_INTERPRET=1.*install ".\[tpu\]"'):
        mw.ops.attention(x, x, x, implementation="pallas")
    with pytest.raises(mw.UsageError, match=r'pip install ".\[tpu\]"'):
        compile_offline()


def test_what_a_kernel_cannot_serve_is_declined(monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
    x = jnp.ones((1, 2, 1, 32))
    for given, options, reason in (
        (torch.ones(x.shape), {"implementation": "pallas"}, "takes jax arrays, not torch"),
        (x.astype("float16"), {"implementation": "pallas"}, "not float16"),
        (x, {"implementation": "splash", "return_lse": True}, "does not take return_lse"),
    ):
        with pytest.raises(mw.UsageError, match=reason):
            mw.ops.attention(given, given, given, **options)


def test_listing_it_imports_no_framework():
    code = "import sys, meshwright.cli as c; c.main(['plugins'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "pallas (jax): attention" in printed
    assert not {"torch", "jax"} & set(printed.splitlines()[-1].split())


def test_a_plan_sets_blocks_and_the_others_shrink_to_fit(caplog):
    mw.prepare(torch.nn.Linear(2, 2), mw.Plan().replace({"pallas.blocks.matmul.m": "2048"}))
    try:
        assert blocks.choose("matmul", 2**27, lambda m, k, n: m * k * n) == {"m": 2048, "k": 256, "n": 256}
    finally:
        blocks.settings.clear()
    assert "[pallas] has no effect here" in caplog.text


def test_a_block_is_of_whole_lanes_within_its_limit_and_wastes_under_a_lane_each():
    for size, most in np.random.default_rng(0).integers(1, [40_000, 17], (500, 2)) * [1, 128]:
        block = blocks.fit_block(int(size), int(most))
        assert block % 128 == 0
        assert block <= most
        assert -size % block < 128 * blocks.ceil_div(size, block)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"matmull": {}}, "matmul"),
        ({"matmul": {"rows": 128}}, "no size 'rows'"),
        ({"matmul": {"m": 48}}, "multiple of 128"),
    ],
)
def test_a_wrong_block_is_refused(sizes, message):
    with pytest.raises(mw.UsageError, match=message):
        mw.Plan(pallas={"blocks": sizes})


@pytest.mark.parametrize("name", ["v5e", "v5e:4x4x4", "v5p:2x2", "v9:2x2", "v5e:0x2", "v5e:2x-2", "h100:8"])
def test_a_wrong_topology_is_refused(name):
    with pytest.raises(mw.UsageError, match="is no TPU topology"):
        Topology.parse(name)
