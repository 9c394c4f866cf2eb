"""What a run copies to `out` in the background."""

import itertools
import time
from types import SimpleNamespace

import fsspec
import pytest

from meshwright.runtime.heartbeats import COMPILE_CACHE
from meshwright_checkpoint.storage.remote import FsspecStorage
from meshwright_train import Manager
from meshwright_train.extensions import Snapshot
from meshwright_train.finetune.commands import workers
from meshwright_train.remote_sync import compile_cache


def test_the_log_is_written_at_most_once_a_second_and_is_never_behind_a_snapshot(tmp_path, monkeypatch):
    write = FsspecStorage.write
    write_times = []
    log = f"/{tmp_path.name}/log.jsonl"

    def timed_write(storage, name, chunks):
        if name == "log.jsonl":
            write_times.append(time.monotonic())
        write(storage, name, chunks)

    monkeypatch.setattr(FsspecStorage, "write", timed_write)
    with Manager(out=f"memory://{tmp_path.name}", steps=40, extensions=[Snapshot([30])]) as manager:
        for finished in manager:
            time.sleep(0.01)
            if finished == 30:
                assert len(fsspec.filesystem("memory").cat(log).splitlines()) == 30
    assert len(fsspec.filesystem("memory").cat(log).splitlines()) == 40
    assert min(later - earlier for earlier, later in itertools.pairwise(write_times)) >= 1


def test_the_compile_cache_reaches_the_next_start_and_only_ours_is_removed(tmp_path, monkeypatch):
    plan = SimpleNamespace(out=tmp_path / "out", executor=SimpleNamespace(is_remote=True))
    run = SimpleNamespace(framework="jax", rank=0)
    for file in ("out/compile-cache/my-cache", "first/jit_step-cache"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("code")
    monkeypatch.setenv(COMPILE_CACHE, str(tmp_path / "first"))
    with pytest.raises(KeyboardInterrupt), compile_cache(plan, run):
        raise KeyboardInterrupt
    monkeypatch.setenv(COMPILE_CACHE, str(tmp_path / "second"))
    with compile_cache(plan, run):
        pass
    assert [file.name for file in (tmp_path / "out/compile-cache").iterdir()] == ["my-cache"]
    assert [file.name for file in (tmp_path / "second").iterdir()] == ["jit_step-cache"]


def test_the_sign_for_the_workers_takes_no_file_of_the_users(tmp_path):
    (tmp_path / ".taken.seen").write_text("mine")
    for name in ("taken", "free"):
        with workers._marker_beside(tmp_path / name):
            assert (tmp_path / f".{name}.seen").exists()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [(".taken.seen", "mine")]
