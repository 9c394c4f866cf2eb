"""This package's own environment has neither Triton nor a GPU."""

import subprocess
import sys
from dataclasses import replace

import jax.numpy as jnp
import pytest
import torch

import meshwright as mw
from meshwright.descriptions import Call
from meshwright_kernels_gpu import launching, support
from meshwright_kernels_gpu.chips import Chip
from meshwright_kernels_gpu.tiles import Tile, settings, tiles_for


@pytest.mark.parametrize("ones", [torch.ones, jnp.ones])
def test_another_kernel_serves_and_a_named_one_gives_its_reason(ones, monkeypatch):
    monkeypatch.setattr(support, "_has_driver", lambda *_: False)
    x = ones((1, 2, 1, 32))
    assert mw.ops.attention(x, x, x).tolist() == x.tolist()
    with pytest.raises(mw.UsageError, match=r"triton is not installed|has no GPU; MESHWRIGHT_INTERPRET=1"):
        mw.ops.norm(x, implementation="triton")
    with pytest.raises(mw.UsageError, match="has no NVIDIA GPU"):
        mw.ops.attention(x, x, x, implementation="cudnn")


def test_listing_it_imports_neither_triton_nor_a_framework():
    code = "import sys, meshwright.cli as c; c.main(['plugins'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "triton (jax): attention" in printed
    assert not {"triton", "torch", "jax"} & set(printed.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("chip", "changes", "reason"),
    [
        ("sm_86", {}, None),
        ("gfx942", {}, None),
        ("sm_75", {}, "compute capability 8.0"),
        ("sm_90", {"dtype": "float32"}, "tensor cores"),
        ("sm_90", {"op": "norm", "dtype": "float32"}, None),
        ("sm_90", {"width": 320}, "at most 256"),
        ("sm_90", {"device": "mps"}, "not on a GPU"),
        ("sm_90", {"op": "quantized_matmul", "features": frozenset({"signs"})}, "reads only nf4"),
        ("sm_80", {"op": "scaled_matmul", "dtype": "float8_e4m3fn"}, "no product of these FP8"),
    ],
)
def test_what_a_gpu_cannot_serve_is_declined(monkeypatch, chip, changes, reason):
    monkeypatch.setattr(launching, "chip_at", lambda *_: Chip(chip))
    found = support.triton_declines(
        replace(Call("attention", "torch", "cuda", "bfloat16", 128, frozenset()), **changes)
    )
    assert found is None if reason is None else reason in found


def test_a_plan_sets_tiles_and_is_told_that_they_cannot_act(monkeypatch, caplog):
    monkeypatch.setattr(support, "_has_driver", lambda *_: False)
    monkeypatch.setattr(settings, "tiles", {})
    mw.prepare(torch.nn.Linear(2, 2), mw.Plan().replace({"triton.tiles.attention_dq.rows": "32"}))
    assert tiles_for(Chip("sm_90"), "attention_dq", "64") == (Tile(rows=32, columns=64, warps=4, stages=3),)
    assert "[triton] has no effect here" in caplog.text


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        ({"atention_dq": {}}, "attention_dq"),
        ({"norm": {"rows": 16}}, "no size 'rows'"),
        ({"matmul": {"rows": 48}}, "16, 32"),
    ],
)
def test_a_wrong_tile_is_refused(tiles, message):
    with pytest.raises(mw.UsageError, match=message):
        mw.Plan(triton={"tiles": tiles})
