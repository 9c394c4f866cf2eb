"""`RayExecutor` with users' functions. Those are defined inside the tests, so that they travel by value."""

import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

import meshwright as mw
from choosing import slow
from clusters.jobs import INTERRUPTIBLE, assert_gone, family, free_port, until
from clusters.nodes import Nodes
from meshwright_cluster import PreemptionError, RayExecutor, ResourceError

SCRIPT = """
import os, subprocess, sys, time
from meshwright_cluster import RayExecutor

@RayExecutor(workers=2, address=sys.argv[1] or None)
def work():
    print("pids", os.getpid(), subprocess.Popen(["sleep", "600"]).pid, os.environ["HOME"])
    time.sleep(600)

work()
"""


@pytest.mark.slow
def test_users_functions_on_nodes_with_gpus(capsys, tmp_path, training):
    """One cluster serves all of these, since it takes seconds to start."""
    with closing(Nodes()) as nodes:
        nodes.add(cpus=2, gpus=2)
        nodes.private = [hidden := tmp_path / "hidden"]
        hidden.mkdir()
        nodes.add(cpus=1, gpus=1, resources={"licence": 1})
        nodes.wait()
        check_results_logs_and_devices(nodes.address, capsys)
        check_budgets(nodes.address, tmp_path, capsys)
        check_what_cannot_be_had(nodes.address)
        check_data(nodes.address, training, hidden)
        check_ctrl_c(nodes.address, signal.SIGINT)
        nodes.assert_nothing_is_held()


def check_results_logs_and_devices(address, capsys):
    @RayExecutor(address=address, workers=3, gpus=1, join="torch", environment={"WORD": "a; 'b'"})
    def work(first, *, scale):
        import torch.distributed as dist

        dist.all_gather_object(ranks := [None] * 3, first + scale * dist.get_rank())
        print("greetings from", dist.get_rank())
        return ranks, *(
            os.environ[name] for name in ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "WORD")
        )

    results = work(10, scale=2)
    assert [each[:2] for each in results] == [([10, 12, 14], str(rank)) for rank in range(3)]
    places = sorted((rank, size, sorted(gpus.split(",")), word) for *_, rank, size, gpus, word in results)
    assert places == [(*each, "a; 'b'") for each in [("0", "1", ["0"]), ("0", "2", ["0", "1"]), ("1", "2", ["0", "1"])]]
    assert sorted(re.findall(r"(?m)^\[rank (\d)\] greetings from \1$", capsys.readouterr().out)) == ["0", "1", "2"]


def check_budgets(address, folder, capsys):
    class OwnError(Exception):
        pass

    def work(name):
        attempt = os.environ["MESHWRIGHT_ATTEMPT"]
        if os.environ["RANK"] == "0":
            time.sleep(600)
        (folder / f"{name}-{attempt}").touch()
        if name == "mixed" and attempt == "0":
            os.kill(os.getppid(), signal.SIGKILL)  # Its actor.
            time.sleep(600)
        raise OwnError(attempt)

    options = {"address": address, "workers": 2, "backoff_seconds": 0}
    with pytest.raises(OwnError, match=r"^0") as raised:
        RayExecutor(**options, failures=0, preemptions=5).run(work, "once")
    assert re.search(r"(?s)Raised in worker 1:.*in work.*raise OwnError", raised.value.__notes__[0])
    with pytest.raises(OwnError, match=r"^2"):
        RayExecutor(**options, failures=1, preemptions=5).run(work, "mixed")
    assert re.findall(r"\d of \d \w+", capsys.readouterr().err) == ["1 of 5 preemptions", "1 of 1 failures"]
    assert [len(list(folder.glob(f"{name}-*"))) for name in ("once", "mixed")] == [1, 3]


def check_what_cannot_be_had(address):
    """Three CPUs are there, but only one node has two."""
    with pytest.raises(ResourceError, match=r"2 worker\(s\) of 1.5 CPU each within 1 s.* room for 1 worker"):
        RayExecutor(address=address, workers=2, cpus=1.5, wait_seconds=1).run(Path("ran").touch)
    assert not Path("ran").exists()


def check_data(address, training, hidden):
    (hidden / "data.jsonl").write_bytes(training.data.read_bytes())
    training.data = hidden / "data.jsonl"
    training.start(executor__name="ray", executor__address=address, executor__resources__licence=1, device="cpu")
    assert training.driver.wait(120) == 2
    assert f"Error: Worker 0 has no {training.data}" in training.said


def check_ctrl_c(address, ending):
    command = [sys.executable, "-c", INTERRUPTIBLE + SCRIPT, address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as driver:
        try:
            lines = [driver.stdout.readline().split() for _ in range(2)]
            started = [*family(driver.pid), *(psutil.Process(int(pid)) for line in lines for pid in line[3:5])]
            listening = {
                each.laddr.ip for process in started for each in process.net_connections() if each.status == "LISTEN"
            }
            os.killpg(driver.pid, ending)
            assert driver.wait(60) != 0
        finally:
            driver.kill()
    assert_gone(started)
    return listening, {line[5] for line in lines}


@pytest.mark.parametrize("ending", [signal.SIGINT, slow(signal.SIGTERM), slow(signal.SIGKILL)])
def test_a_private_ray_keeps_to_this_machine_and_leaves_nothing(ending):
    listening, homes = check_ctrl_c("", ending)
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert homes == {os.environ["HOME"]}


def test_a_private_ray_reports_nothing_and_joins_jax(tmp_path):
    """Whatever asks another host over HTTP goes to the proxy, which here only takes notes."""
    with socket.create_server(("127.0.0.1", 0)) as proxy, pytest.MonkeyPatch.context() as patch:
        for name in ("http_proxy", "https_proxy"):
            patch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")

        def work():
            import jax
            from beside import ANSWER

            return jax.process_count(), ANSWER, [each.pid for each in psutil.Process().parents()]

        (tmp_path / "sent").mkdir()
        (tmp_path / "sent/beside.py").write_text("ANSWER = 42")
        results = RayExecutor(workers=2, join="jax", runtime_env={"working_dir": str(tmp_path / "sent")}).run(work)
        assert not select.select([proxy], [], [], 0)[0]
    assert [each[:2] for each in results] == [(2, 42)] * 2
    until(lambda: not any(map(psutil.pid_exists, results[0][2][: results[0][2].index(os.getpid())])), 30)
    assert "ray" not in sys.modules


@pytest.mark.slow
def test_the_manuals_code_runs():
    blocks = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/clusters.md").read_text("utf-8"), re.DOTALL
    )
    exec("\n".join(block for block in blocks if "RayExecutor" in block), found := {"__name__": "docs"})
    assert found["results"] == [3.0, 3.0]


@pytest.mark.slow
def test_two_tpu_slices_get_their_variables_and_restart_together(tmp_path):
    def work():
        names = [name for name in os.environ if name.startswith(("MEGASCALE_", "TPU_"))]
        (tmp_path / f"{os.environ['MESHWRIGHT_ATTEMPT']}-{os.environ['TPU_NAME']}-{os.getpid()}").touch()
        time.sleep(600 * (os.environ["MESHWRIGHT_ATTEMPT"] == "0"))
        return {name: os.environ[name] for name in (*names, "MASTER_ADDR", "WORLD_SIZE")}

    with closing(Nodes()) as nodes, ThreadPoolExecutor() as pool:
        for name in "ab":
            for worker in (1, 0):
                nodes.add_tpu(name, worker)
        nodes.wait()
        running = pool.submit(RayExecutor(address=nodes.address, tpu="v4:2x2x2", slices=2, wait_seconds=90).run, work)
        until(lambda: len(list(tmp_path.glob("0-*"))) == 4 or running.done())
        assert not running.done(), running.result()
        first = [psutil.Process(int(path.name.split("-")[2])) for path in tmp_path.glob("0-*")]
        # Slice b keeps its first host, by which Ray would choose it again.
        (victim,) = (
            each for each in first if [each.environ()[key] for key in ("TPU_NAME", "TPU_WORKER_ID")] == ["b", "1"]
        )
        nodes.kill_that_of(victim)
        assert_gone(first)
        for worker in (0, 1):
            nodes.add_tpu("c", worker)
        results = running.result(150)
        nodes.assert_nothing_is_held()
    assert [each["TPU_NAME"] for each in results] in (list("aacc"), list("ccaa"))
    for rank, found in enumerate(results):
        wanted = {"MEGASCALE_NUM_SLICES": "2", "MEGASCALE_SLICE_ID": str(rank // 2), "MEGASCALE_PORT": "8081"}
        wanted |= {"MEGASCALE_COORDINATOR_ADDRESS": "127.0.0.1", "TPU_WORKER_ID": str(rank % 2), "WORLD_SIZE": "4"}
        assert found.items() >= (wanted | {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1"}).items()


@pytest.mark.slow
def test_what_goes_wrong_around_ray_is_explained(monkeypatch):
    with pytest.raises(ResourceError, match=r"This machine cannot give 1 worker.* 1 GPU"):
        RayExecutor(gpus=1).run(print)
    with pytest.raises(mw.MeshwrightError, match=r"Nothing answers at 127.0.0.1:"):
        RayExecutor(address=f"127.0.0.1:{free_port()}", wait_seconds=1).run(print)
    with pytest.raises(mw.UsageError, match="no cluster that"):
        RayExecutor(address="nameless").run(print)
    with pytest.raises(PreemptionError, match="Worker 0 exited with status 3"):
        RayExecutor(preemptions=0).run(os._exit, 3)
    with closing(Nodes()) as nodes, monkeypatch.context() as patch:
        patch.setenv("RAY_AUTH_TOKEN", "another")
        with pytest.raises(mw.UsageError, match="or a wrong one"):
            RayExecutor(address=nodes.address).run(print)
