"""`triton_call`, and the interpreter's guards."""

import logging
import re
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import meshwright as mw
from meshwright_kernels_gpu import Output, triton_call
from meshwright_kernels_gpu.chips import Chip
from meshwright_kernels_gpu.launching import in_mode


@triton.jit
def scale(x, factor, y, loaded, stored, BLOCK: tl.constexpr = 8):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < loaded)
    tl.store(y + at, (values + values) * factor, at < stored)


def call(x, kernel=scale, **changes):
    return triton_call(kernel, x, 1.5, **{"outputs": x, "grid": 2, "loaded": 11, "stored": 11} | changes)


def test_it_serves_both_frameworks_under_their_transforms():
    x = np.arange(11, dtype=np.float32)
    wanted = (3 * np.arange(11)).tolist()
    assert call(torch.tensor(x).repeat_interleave(2).bfloat16()[::2]).tolist() == wanted
    assert torch.compile(call, backend="eager")(torch.tensor(x)).tolist() == wanted
    assert jax.jit(jax.vmap(call))(jnp.asarray([x, x], jnp.bfloat16)).tolist() == [wanted] * 2
    tuned = triton.heuristics({"BLOCK": lambda given: 16})(scale)
    (y,) = call(
        jnp.asarray(x), tuned, outputs=[Output((12,), "int32", zeroed=True)], grid=lambda given: 16 // given["BLOCK"]
    )
    assert y.tolist() == [*wanted, 0]


def test_the_interpreter_finds_stray_accesses_and_shows_what_was_not_written():
    with pytest.raises(mw.MeshwrightError, match=r"Program \(1, 0, 0\) of scale loads from outside"):
        call(torch.ones(11), loaded=12)
    with pytest.raises(mw.MeshwrightError, match="stores outside its outputs"):
        call(torch.ones(11), stored=12)
    assert call(torch.ones(11), stored=10).isnan().tolist() == [False] * 10 + [True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kernel": print}, "decorated with triton.jit"),
        ({"BLOK": 8}, "no parameter 'BLOK'.*BLOCK"),
        ({"outputs": [torch.ones(1)] * 2}, "2 output.*too many"),
        ({"outputs": (11,)}, "must be an Output"),
        ({"grid": (1, 70000)}, "The grid must be"),
        ({"grid": 1.5}, "The grid must be"),
        ({"loaded": torch.ones(2)}, "among the inputs"),
        ({"x": np.ones(11)}, "given numpy arrays"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(mw.UsageError, match=message):
        call(**{"x": torch.ones(11)} | changes)


def test_a_missing_argument_and_a_missing_gpu_are_named(monkeypatch):
    with pytest.raises(mw.UsageError, match="nothing for loaded, stored"):
        triton_call(scale, torch.ones(1), 1.0, outputs=torch.ones(1), grid=1)
    monkeypatch.delenv("MESHWRIGHT_INTERPRET")
    with pytest.raises(mw.UsageError, match="Move them to a GPU, or set MESHWRIGHT_INTERPRET=1"):
        call(torch.ones(11))


def test_jax_lowers_it_for_cuda_and_logs_the_compile(caplog):
    with in_mode(target=Chip("sm_80")), caplog.at_level(logging.DEBUG, "meshwright.triton"):
        lowered = jax.jit(call).trace(jnp.ones(11)).lower(lowering_platforms=("cuda",))
    assert "triton_kernel_call" in lowered.as_text()
    assert "Compiling scale for sm_80" in caplog.text


def test_the_manuals_code_runs(tmp_path):
    page = Path(__file__).parents[4].joinpath("docs/kernels.md").read_text("utf-8")
    script = tmp_path / "example.py"
    script.write_text("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert runpy.run_path(str(script))["y"].tolist() == [2.0] * 1000
