"""Against a real S3 server."""

import json
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import s3fs
from click.testing import CliRunner

import meshwright as mw
import servers
from meshwright.cli import main
from meshwright.runtime.heartbeats import Regrouping, heartbeat_state
from meshwright_checkpoint import Store, claims
from meshwright_checkpoint.storage.remote import FsspecStorage

HOLDER = """
import sys
from meshwright_checkpoint import Store, claims
claims._RENEWAL_SECONDS = 0.1
with Store(sys.argv[1]) as store:
    store.save(1, {"n": 1})
    print(flush=True)
    input()
    store.save(2, {"n": -1})
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def endpoint():
    with servers.s3() as endpoint:
        yield endpoint


@pytest.fixture
def store(endpoint, request, monkeypatch):
    monkeypatch.setattr(claims, "_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(claims, "_EXPIRY_SECONDS", 3.0)
    url = f"s3://runs/{request.node.originalname} [1]*"
    return lambda **options: Store(url, storage_options={"endpoint_url": endpoint}, **options)


def test_save_prune_resume_and_damage(store, endpoint, warnings):
    big = np.random.default_rng(0).integers(2**31, size=15 * 2**20, dtype=np.int32)  # More than one part of an upload.
    with store(keep=2, background=True) as writer:
        for step in (1, 2, 3):
            writer.save(step, {"big": big + step if step == 2 else big[:9], "n": step})
    files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)
    names = files.find(writer.folder)
    assert [name.split("/")[2] for name in names] == ["step-2", "step-2", "step-3", "step-3"]
    assert store().restore({}) == 3
    data = bytearray(files.cat_file(names[-1]))
    data[-1] ^= 1
    files.pipe_file(names[-1], bytes(data))
    state = {}
    assert store().restore(state) == 2
    assert np.array_equal(state["big"], big + 2)
    assert names[-1] in warnings()
    verdict = CliRunner().invoke(main, ["checkpoint", "verify", writer.folder, "--json"])
    assert [step["status"] for step in json.loads(verdict.stdout)] == ["verified", "damaged"]


@pytest.mark.parametrize("fate", ["killed", "frozen"])
def test_a_lease_keeps_a_second_run_out_until_the_first_is_silent(store, fate):
    url = f"{store().folder}/{fate}"
    with subprocess.Popen([sys.executable, "-c", HOLDER, url], text=True, **PIPES) as first:
        try:
            first.stdout.readline()
            second = Store(url)
            assert second.restore({}) == 1
            with pytest.raises(mw.UsageError, match="Another run is using"):
                second.save(2, {"n": 2})
            first.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
            time.sleep(0.3)
            with second:
                second.save(2, {"n": 2})
                if fate == "frozen":
                    first.send_signal(signal.SIGCONT)
                    assert "another run has taken the folder over" in first.communicate("\n", timeout=60)[1]
        finally:
            first.kill()
    state = {}
    assert Store(url).restore(state) == 2
    assert state == {"n": 2}


def test_a_later_start_of_the_same_run_takes_the_lease_over_at_once(store, monkeypatch):
    """Waiting for it to run out would take ten minutes. A renewal that arrives late does not win it back."""
    url = f"{store().folder}/again"
    monkeypatch.setenv("MESHWRIGHT_RUN", "one")
    with subprocess.Popen([sys.executable, "-c", HOLDER, url], text=True, **PIPES) as first:
        try:
            first.stdout.readline()
            first.send_signal(signal.SIGSTOP)
            time.sleep(0.3)
            monkeypatch.setenv("MESHWRIGHT_ATTEMPT", "1")
            monkeypatch.setattr(claims, "_EXPIRY_SECONDS", 600)
            monkeypatch.setattr(claims, "_RENEWAL_SECONDS", 4)
            files = FsspecStorage(url, {})
            renewal = files.read(claims._LEASE_FILE)
            with Store(url) as second:
                second.save(second.restore({}) + 1, {"n": 2})
                files.write(claims._LEASE_FILE, [renewal])
                first.send_signal(signal.SIGCONT)
                assert "another run has taken the folder over" in first.communicate("\n", timeout=60)[1]
        finally:
            first.kill()


def test_a_group_that_can_grow_ends_after_its_next_save(store, monkeypatch):
    monkeypatch.setattr(heartbeat_state, "is_short", True)
    monkeypatch.setattr(heartbeat_state, "can_grow", threading.Event())
    with Store(f"{store().folder}/growing", background=True) as growing:
        growing.save(1, {"n": 1})
        heartbeat_state.can_grow.set()
        with pytest.raises(Regrouping):
            growing.save(2, {"n": 2})
        assert growing.steps() == [1, 2]


def test_a_bucket_that_is_not_there_is_said_before_training(endpoint):
    with pytest.raises(mw.UsageError, match="s3://none/run cannot be written"), Store("s3://none/run"):
        pass
