"""Committing, pruning, the background and claims, in one process or beside another."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import meshwright as mw
from meshwright.descriptions import Scheme
from meshwright.testing import installed
from meshwright_checkpoint import Store
from meshwright_checkpoint.storage.local import LocalStorage


def state(n):
    return {"x": np.full(1000, n)}


def python(script, *arguments, **options):
    prelude = "import sys, numpy as np; from meshwright_checkpoint import Store; folder = sys.argv[1]\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [sys.executable, "-c", prelude + script, *map(str, arguments)], text=True, **pipes, **options
    )


@contextmanager
def watched(before):
    """A storage plugin for watched://, which calls `before(operation, name, size)`."""

    class Watched(LocalStorage):
        def __init__(self, location, options):
            super().__init__(location.removeprefix("watched://"), options)

        def write(self, name, chunks):
            before("write", name, None)
            super().write(name, chunks)

        def delete(self, name):
            before("delete", name, None)
            super().delete(name)

        def open(self, name, start, size):
            before("read", name, size)
            return super().open(name, start, size)

    hook = mw.hookimpl(lambda: [Scheme("watched", Watched)])
    with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_storages=hook)):
        yield


def test_an_empty_folder_restores_step_0_and_is_not_made(tmp_path):
    assert Store(tmp_path / "new").restore(state(0)) == 0
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("options", "kept", "best"),
    [
        ({}, [1, 2, 3, 4, 5, 10], None),
        ({"keep": 2}, [5, 10], None),
        ({"keep": 1, "best": "loss"}, [2, 10], 2),
        ({"keep": 2, "best": "loss", "keep_best": 2, "mode": "max"}, [1, 5, 10], 5),
    ],
)
def test_the_last_and_the_best_are_kept(tmp_path, options, kept, best):
    for step, loss in {1: 3, 2: 1, 3: float("nan"), 4: 1, 5: 9, 10: None}.items():
        store = Store(tmp_path, **options)
        store.save(step, state(step), {"loss": loss})
    assert sorted(path.name for path in tmp_path.glob("step-*")) == sorted(f"step-{step}" for step in kept)
    assert best is None or store.best_step() == best
    assert sorted(path.suffix for path in (tmp_path / "step-10").iterdir()) == [".json", ".safetensors"]


def test_a_stop_before_any_write_or_delete_leaves_a_whole_step_and_no_damage(tmp_path, warnings):
    class Death(BaseException):
        pass

    def history(folder, dies_at):
        operations = itertools.count()

        def before(*_):
            if next(operations) >= dies_at:
                raise Death

        with watched(before), suppress(Death), Store(f"watched://{folder}", keep=1) as store:
            for step in (1, 2, 2):
                store.save(step, state(step))
            return True

    restored_steps = []
    for dies_at in itertools.count():
        folder = tmp_path / str(dies_at)
        finished = history(folder, dies_at)
        store = Store(folder, keep=1)
        target = state(0)
        restored_steps.append(store.restore(target))
        assert target["x"][0] == restored_steps[-1]
        for step in store.steps():
            store.open(step).verify()
        store.save(3, state(3))
        assert [path.parent.name for path in folder.glob("*/*")] == ["step-3"] * 2
        if finished:
            break
    assert restored_steps == sorted(restored_steps)
    assert set(restored_steps) == {0, 1, 2}
    assert not warnings()


@pytest.mark.skipif(sys.platform != "linux", reason="it names descriptors through /proc")
def test_data_is_on_disk_before_the_commit_and_that_before_pruning(tmp_path, monkeypatch):
    store = Store(tmp_path, keep=1)
    store.save(1, state(1))
    events = []

    def spy(owner, name, event, path_of=lambda path: path):
        original = getattr(owner, name)

        def wrapper(first, *args, **kwargs):
            path = path_of(first)
            if path.exists() and ".part" not in path.name:
                file_type = path.name.removesuffix(".tmp").rpartition(".")[2]
                events.append(f"{event} {path.name if path.is_dir() else file_type}")
            return original(first, *args, **kwargs)

        monkeypatch.setattr(owner, name, wrapper)

    spy(os, "fsync", "sync", lambda descriptor: Path(f"/proc/self/fd/{descriptor}").resolve())
    spy(Path, "replace", "name")
    spy(Path, "unlink", "remove")
    store.save(2, state(2))
    assert events == [
        *(f"sync {tmp_path.name}", "sync step-2"),
        *("sync safetensors", "name safetensors", "sync step-2"),
        *("sync json", "name json", "sync step-2"),
        *("sync step-1", "remove json", "remove safetensors"),
    ]


def test_only_the_blocks_that_are_needed_are_read(tmp_path):
    Store(tmp_path).save(1, {"big": np.ones((32, 2**18), np.float32), "small": np.ones(3)})
    sizes = []
    with watched(lambda operation, name, size: sizes.append(size)):
        store = Store(f"watched://{tmp_path}", random=False)
        assert store.open(1).read("big", (slice(5, 7), slice(1, -1))).all()
        assert sum(sizes) == 2 * 2**20
        store.restore({"small": np.zeros(3)})
        assert sum(sizes) < 2 * 2**20 + 1000


def test_a_storage_that_fails_is_not_taken_for_damage(tmp_path):
    def before(*_):
        raise ConnectionError("the line is down")

    for step in (1, 2):
        Store(tmp_path).save(step, state(step))
    with watched(before), pytest.raises(mw.MeshwrightError, match=r"step-2/.* cannot be reached: .*the line is down"):
        Store(f"watched://{tmp_path}").restore(state(0))


def test_a_background_save_holds_the_state_as_it_was_when_asked(tmp_path):
    go = threading.Event()
    with watched(lambda *_: go.wait(30)), Store(f"watched://{tmp_path}", background=True) as store:
        live = state(1) | {"list": [1]}
        for step in (1, 2):
            go.clear()
            store.save(step, live)
            live["x"] += 1
            live["list"].append(step + 1)
            assert not (tmp_path / f"step-{step}/manifest.json").exists()
            go.set()
            assert store.steps()[-1] == step
    for step in (1, 2):
        restored = {}
        Store(tmp_path).restore(restored, step=step)
        assert set(restored["x"]) == {step}
        assert restored["list"] == [1, 2][:step]


@pytest.mark.parametrize("failing", ["safetensors", "manifest"])
@pytest.mark.parametrize("noticed_by", ["save", "wait", "close"])
def test_a_full_disk_in_the_background_is_raised_and_the_older_step_kept(tmp_path, failing, noticed_by):
    def before(operation, name, size):
        if operation == "write" and name.startswith("step-2/") and failing in name:
            raise OSError(errno.ENOSPC, "No space left on device")

    with watched(before):
        store = Store(f"watched://{tmp_path}", keep=1, background=True)
        store.save(1, state(1))
        store.save(2, state(2))
        arguments = (3, state(3)) if noticed_by == "save" else ()
        with pytest.raises(mw.MeshwrightError, match=r"Step 2 could not be saved .* No space left on device"):
            getattr(store, noticed_by)(*arguments)
    assert Store(tmp_path).restore(state(0)) == 1


@pytest.mark.parametrize("is_full", [False, True])
def test_the_last_background_save_ends_before_python_does_and_sets_its_status(tmp_path, is_full):
    script = f"""
import resource
store = Store(folder, keep=1, background=True)
store.save(1, {{"x": np.ones(10)}})
store.wait()
if {is_full}:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, 2**16))
store.save(2, {{"x": np.ones(2**24)}})
"""
    process = python(script, tmp_path)
    _, errors = process.communicate(timeout=60)
    assert (process.returncode, Store(tmp_path).steps()) == ((1, [1]) if is_full else (0, [2]))
    assert ("Step 2 could not be saved" in errors) == is_full
    assert not list(tmp_path.glob("*/*.tmp"))


def test_a_live_run_keeps_others_from_saving_and_a_killed_one_does_not(tmp_path):
    # Its child, like a data loader's worker, outlives it.
    script = """
import os
store = Store(folder)
store.save(1, {"x": np.ones(1000, int)})
if not os.fork():
    print(flush=True)
input()
"""
    with python(script, tmp_path) as other:
        other.stdout.readline()
        store = Store(tmp_path, keep=1)
        assert store.restore(state(0)) == 1
        with pytest.raises(mw.UsageError, match="Another run is using"):
            store.save(2, state(2))
        other.kill()
        other.wait()
        store.save(2, state(2))
    assert store.steps() == [2]


def test_another_runs_folder_is_not_mixed_into_or_pruned(tmp_path):
    Store(tmp_path / "a", identity={"rank": 4}).save(5, state(5))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(mw.UsageError, match="holds steps up to 5 that this run has not restored"):
        Store(tmp_path / "b", keep=1).save(9, state(9))
    with pytest.raises(mw.UsageError, match=r"another run, which differs in rank \(was 4, is 8\)"):
        Store(tmp_path / "b", identity={"rank": 8}).restore(state(0))
    with pytest.raises(mw.UsageError, match="another run"):
        Store(tmp_path / "a", keep=1, identity={"rank": 8}).save(9, state(9))
    with pytest.raises(mw.UsageError, match="holds step 5, which would hide step 1"):
        Store(tmp_path / "a").save(1, state(1))
    assert Store(tmp_path / "a").steps() == Store(tmp_path / "b").steps() == [5]


def test_pruning_spares_what_it_did_not_write(tmp_path):
    Store(tmp_path / "source").save(1, state(1))
    Store(tmp_path / "other").save(0, state(0))
    folder = tmp_path / "run"
    shutil.copytree(tmp_path / "other", folder)
    (folder / "step-1").symlink_to(tmp_path / "source/step-1")
    store = Store(folder, keep=1)
    store.restore(state(0))
    store.save(2, state(2))
    (folder / "step-2/notes.txt").touch()
    store.save(3, state(3))
    assert store.steps() == [0, 3]
    assert (folder / "step-2/notes.txt").exists()
    Store(tmp_path / "source").open(1).verify()
    assert len(list((tmp_path / "source/step-1").iterdir())) == 2


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda folder: Store(folder, keep=0), "keep must be"),
        (lambda folder: Store(folder, mode="max"), "need a metric"),
        (lambda folder: Store(folder, storage_options={"a": 1}), "are for URLs"),
        (lambda folder: Store(folder, identity={"a": print}), "JSON"),
        (lambda folder: Store("nowhere://bucket"), "cannot be opened"),
        (lambda folder: Store(""), "a path or a URL"),
        (lambda folder: Store(__file__).save(1, {}), "cannot be written"),
        (lambda folder: Store(folder).save(-1, {}), "whole number"),
        (lambda folder: Store(folder).save({}, 1), "whole number"),
        (lambda folder: Store(folder).save(1, {}, {"loss": "low"}), "names to numbers"),
        (lambda folder: Store(folder).restore({}, step=4), "has no step 4"),
        (lambda folder: mw.Plan(checkpoint={"enabled": False, "every": 5}), "checkpoint.every has no effect"),
    ],
)
def test_mistakes_are_named(tmp_path, call, words):
    with pytest.raises(mw.UsageError, match=words):
        call(tmp_path)
