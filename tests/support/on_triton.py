"""The kernels run on a GPU if there is one, and else in the interpreter."""

import os

import pytest
import torch

from meshwright_kernels_gpu.tiles import settings


@pytest.fixture(autouse=True)
def interpreted(monkeypatch, tmp_path):
    monkeypatch.setenv("MESHWRIGHT_INTERPRET", "1")
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    monkeypatch.setattr(settings, "tiles", {})
    torch.manual_seed(0)


def pytest_runtest_logreport(report):
    """At once, since a machine that is rented by the minute may stop before pytest's summary."""
    if report.failed and "PYTEST_XDIST_WORKER" not in os.environ:
        print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
