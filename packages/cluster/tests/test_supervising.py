"""The one supervisor, on the local executor's real processes."""

import os
import re
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

import meshwright as mw
from meshwright.errors import StoppedError
from meshwright.files.cache import make_cache_folder
from meshwright_cluster import LocalExecutor, PreemptionError


def scripted(folder, *fates):
    """In attempt n, rank 1 meets fate n. Rank 0 fails as in a broken collective, and sooner than any death is seen."""

    def work():
        attempt = int(os.environ["MESHWRIGHT_ATTEMPT"])
        if (fate := fates[attempt]) == "return":
            return attempt
        (folder / f"{attempt}-{os.environ['RANK']}").touch()
        while len(list(folder.glob(f"{attempt}-*"))) < 2:
            time.sleep(0.005)
        if os.environ["RANK"] == "0":
            time.sleep(0 if fate == "die" else 600)
            raise ConnectionError("a peer is gone")
        if fate == "die":
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
        raise {"raise": KeyError, "mistake": mw.UsageError, "stopped": StoppedError}[fate](fate)

    return work


@pytest.mark.parametrize(
    ("fates", "preemptions", "failures", "ending"),
    [
        (["die", "raise", "stopped", "return"], 2, 1, None),
        (["die"], 0, 5, PreemptionError),
        (["die", "die"], 1, 5, PreemptionError),
        (["raise"], 5, 0, KeyError),
        (["raise", "raise"], 5, 1, KeyError),
        (["mistake"], 5, 5, mw.UsageError),
    ],
)
def test_each_budget_is_spent_by_its_own_kind(tmp_path, fates, preemptions, failures, ending):
    executor = LocalExecutor(workers=2, preemptions=preemptions, failures=failures, backoff_seconds=0)
    if ending is None:
        assert executor.run(scripted(tmp_path, *fates)) == [3, 3]
    else:
        with pytest.raises(ending):
            executor.run(scripted(tmp_path, *fates))
        assert len(list(tmp_path.iterdir())) == 2 * len(fates)


def test_the_back_off_doubles(caplog):
    with pytest.raises(PreemptionError, match="exited with status 3"):
        LocalExecutor(preemptions=3, backoff_seconds=0.01).run(os._exit, 3)
    assert [record.args[1] for record in caplog.records[:3]] == [0.01, 0.02, 0.04]


@pytest.mark.parametrize("is_saving", [False, True])
def test_a_hung_or_frozen_worker_is_a_preemption_that_says_where(caplog, is_saving):
    def stuck():
        mw.heartbeat()
        if os.environ["MESHWRIGHT_ATTEMPT"] == "0":
            time.sleep(1.2)
            if os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGSTOP)
            with mw.unhurried() if is_saving else nullcontext():
                time.sleep(600)
        return "done"

    assert LocalExecutor(workers=2, preemptions=1, hang_seconds=3, backoff_seconds=0).run(stuck) == ["done"] * 2
    assert f"hung for 3 s (executor.hang_seconds): 0 in stuck ({__file__}:" in caplog.text
    assert "; 1 silent." in caplog.text


@pytest.mark.parametrize("delay", ["unwatched", "unhurried", "jax", "torch"])
def test_what_is_slow_for_a_reason_is_no_hang(tmp_path, delay):
    """Rank 1 only waits, as in a collective."""

    def work():
        def slowly(x):
            time.sleep(4.5)
            return x

        done = tmp_path / "done"
        if os.environ["RANK"] == "1":
            while not done.exists():
                time.sleep(0.05)
            return
        if delay == "jax":
            import jax

            call = jax.jit(slowly)
        elif delay == "torch":
            import torch

            compiled = torch.compile(torch.sin, backend=lambda graph, inputs: slowly(graph))
            call = lambda x: compiled(torch.tensor(x))  # noqa: E731
        else:
            call = mw.unhurried()(slowly) if delay == "unhurried" else slowly
        if delay != "unwatched":
            mw.heartbeat()
        call(1.0)
        done.touch()

    assert LocalExecutor(workers=2, hang_seconds=3).run(work) == [None, None]


def test_jax_compiles_once_for_all_starts(tmp_path):
    @LocalExecutor(failures=1, backoff_seconds=0, join="jax")
    def work(size):
        import jax

        events = []
        jax.monitoring.register_event_listener(lambda event, **more: events.append(event))
        jax.jit(lambda x: x @ x)(jax.numpy.ones((size, size)))
        hits = events.count("/jax/compilation_cache/cache_hits")
        assert os.environ["MESHWRIGHT_ATTEMPT"] == "1" or hits
        return hits, events.count("/jax/compilation_cache/cache_misses"), Path(os.environ["JAX_COMPILATION_CACHE_DIR"])

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
        patch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
        ((hits, misses, cache),) = work(size=3)
    assert (hits > 0, misses) == (True, 0)
    assert cache.is_relative_to(tmp_path)
    assert not cache.exists()


def test_only_our_own_compile_caches_are_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR", raising=False)
    for name in ("abandoned", "recent"):
        make_cache_folder(tmp_path / "jax" / name)
    for name in ("abandoned", "checkout", "0123456789abcdef"):
        (tmp_path / "jax" / name).mkdir(exist_ok=True)
        (tmp_path / "jax" / name / "jit_f-cache").touch()
        os.utime(tmp_path / "jax" / name, (0, 0))
    LocalExecutor(failures=1).run(int)
    assert sorted(path.name for path in (tmp_path / "jax").iterdir()) == ["0123456789abcdef", "checkout", "recent"]


def test_a_parent_says_which_stopped_worker_it_waits_for(tmp_path, caplog):
    def work():
        if os.environ["RANK"] == "1":
            (tmp_path / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return os.getpid()

    def wake():
        deadline = time.monotonic() + 20
        while "kill -CONT" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.05)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGCONT)

    threading.Thread(target=wake, daemon=True).start()
    _, pid = LocalExecutor(workers=2).run(work)
    assert re.findall(r"Worker (\d) is stopped .*`kill -CONT (\d+)`", caplog.text) == [("1", str(pid))]


def test_a_worker_with_another_version_of_a_plugin_says_which(monkeypatch):
    monkeypatch.setattr(mw.registry.registry().plugins[0], "version", "7.0")
    with pytest.raises(mw.UsageError, match=r"A worker has the plugin .*, and not .* 7\.0\)"):
        LocalExecutor(workers=2).run(print)
