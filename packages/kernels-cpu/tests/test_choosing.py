"""With core alone: the kernels serve by default, on the instruction set that is asked for."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import meshwright as mw
from meshwright.arrays import framework_of
from meshwright.testing import check_kernel, kernel_cases
from meshwright_kernels_cpu import launching, library


@pytest.fixture(autouse=True)
def chosen_anew():
    library.instruction_set.cache_clear()
    yield
    library.instruction_set.cache_clear()


@pytest.mark.parametrize("array", [torch.tensor, jnp.asarray], ids=["torch", "jax"])
def test_they_serve_unasked(array, monkeypatch):
    x = array(np.float32([[3, 4]]))
    backend = launching.backend(framework_of(x))
    run = backend.run
    kernels = []

    def recording_run(kernel, *arguments):
        kernels.append(kernel)
        return run(kernel, *arguments)

    monkeypatch.setattr(backend, "run", recording_run)
    np.testing.assert_allclose(mw.ops.norm(x, eps=0), np.float32([[3, 4]]) / 12.5**0.5, rtol=1e-6)
    assert kernels == ["norm"]


def test_the_variable_chooses_the_instruction_set(monkeypatch):
    assert library.INSTRUCTION_SETS[library.instruction_set()] == library.available()[-1]
    library.instruction_set.cache_clear()
    monkeypatch.setenv(library.VARIABLE, " Portable")
    assert library.instruction_set() == 0
    check_kernel(kernel_cases("attention")[2], "cpu", "torch")


@pytest.mark.parametrize(("name", "message"), [("avx-2", "avx2"), ("avx512", "this processor lacks. Use portable")])
def test_one_that_is_unknown_or_missing_is_refused(name, message, monkeypatch):
    monkeypatch.setattr(library, "available", lambda: ["portable"])
    monkeypatch.setenv(library.VARIABLE, name)
    with pytest.raises(mw.UsageError, match=message):
        library.instruction_set()


def test_the_library_links_no_framework_and_listing_imports_none():
    code = "import sys, meshwright_kernels_cpu.library as it; assert it.obstacle('jax') is None; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "jax", "jaxlib"} & set(loaded)
