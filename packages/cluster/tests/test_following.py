"""Submitting and following a job, with scripts in the place of SLURM's programs."""

import json
import os

import pytest

import meshwright as mw
from meshwright_cluster import SlurmExecutor
from meshwright_cluster.slurm import following

SQUEUE = """
echo >> asked
case " $FAILING " in *" $(grep -c '' asked) "*) echo 'Socket timed out' >&2; exit 1;; esac
case "$*" in *--name=*) echo 7;; *) echo COMPLETED None;; esac
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    """Job 7 is this run's, and its result is there."""
    for name, text in {"squeue": SQUEUE, "sbatch": "touch submitted; echo 7", "scancel": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "7.json").write_text(json.dumps({"ending": {"results": ["done"]}}))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(following, "_RETRY_SECONDS", (0, 0))
    yield lambda: SlurmExecutor(folder=tmp_path).run(json.dumps, 1)
    assert not (tmp_path / "submitted").exists()


def test_a_failed_squeue_is_asked_again(job, monkeypatch, caplog):
    monkeypatch.setenv("FAILING", "1 2 4 5")
    assert job() == ["done"]
    assert caplog.text.count("squeue does not answer") == 1


def test_no_job_is_submitted_while_squeue_fails(job, monkeypatch):
    monkeypatch.setenv("FAILING", "1 2 3")
    with pytest.raises(mw.MeshwrightError, match=r"(?s)none is submitted.*Socket timed out"):
        job()
