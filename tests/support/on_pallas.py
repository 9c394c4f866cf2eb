"""libtpu starts only with its offline settings, and where there is no route to any other host."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from meshwright.accelerators.topologies import compile_offline
from meshwright_kernels_tpu.blocks import settings

if find_spec("libtpu"):
    if len(Path("/proc/net/route").read_text().splitlines()) > 1:
        pytest.exit("This environment has libtpu. Run these tests with `nox -s libtpu`.", 1)
    compile_offline()


@pytest.fixture(autouse=True)
def usual_blocks():
    yield
    settings.clear()


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
