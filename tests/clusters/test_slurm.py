"""Debian's SLURM daemons, as a cluster of two nodes on loopback."""

import json
import os
import pty
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest

from choosing import slow
from clusters.jobs import assert_gone, family, free_port, kill, until
from commands import COMMAND

ODD = """a b; touch 'gotcha' "%j" #$(touch gotcha)"""
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
SlurmctldLogFile={folder}/controller.log
SlurmdLogFile={folder}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""
SCRIPT = """
import json, os, sys
import meshwright as mw

def work(plan, folder):
    attempt, rank = os.environ["MESHWRIGHT_ATTEMPT"], os.environ["RANK"]
    if rank == "1" and (attempt == "0" or folder is None):
        raise KeyError("the cause")
    return [attempt, os.environ["SLURMD_NODENAME"], os.getcwd(), os.environ["WORD"], os.environ["SET_UP"]]

if __name__ == "__main__":
    plan = mw.Plan(executor=json.loads(sys.argv[1]))
    print(json.dumps(mw.launch(work, plan, "given")))
    mw.launch(work, plan.replace({"executor.failures": 0}), None)
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def _daemons():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp")))
        folder.chmod(0o755)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        (folder / "key").chmod(0o600)
        text = CONFIGURATION.format(
            folder=folder, host=socket.gethostname().split(".")[0], ports=[free_port() for _ in range(3)]
        )
        (folder / "slurm.conf").write_text(text)
        stack.enter_context(mock.patch.dict(os.environ, SLURM_CONF=str(folder / "slurm.conf")))
        # SLURM resolves no address on a host whose only one is 127.0.0.1.
        run("ip", "address", "replace", "127.0.0.2/8", "dev", "lo")

        def start(*command):
            daemon = stack.enter_context(subprocess.Popen([shutil.which(command[0]), *command[1:]]))
            stack.callback(lambda: kill(family(daemon.pid)))

        files = {"socket": "munge", "key-file": "key", "pid-file": "munge.pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        until((folder / "munge").exists, 20)
        start("slurmctld", "-D", "-i")
        for node in ("n1", "n2"):
            start("slurmd", "-D", "-N", node)
        until(
            lambda: subprocess.run(["sinfo", "-h", "-o", "%D %t"], capture_output=True).stdout.strip() == b"2 idle", 60
        )
        yield


@pytest.fixture(autouse=True)
def _no_job_is_left(tmp_path):
    yield
    try:
        until(lambda: not run("squeue", "-h"), 20)
    finally:
        run("scancel", "--me")
    assert not list(tmp_path.rglob("gotcha"))


def the_job():
    (number,) = run("squeue", "-h", "-o", "%i").split()
    return number


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_signalled_job_saves_requeues_and_finishes(training, framework):
    keys = {"executor__name": "slurm", "executor__nodes": 2, "executor__time": "30", "executor__preemptions": 0}
    training.hold(5)
    training.start(framework, **keys)
    workers = training.workers_at(5, 2)
    assert [each.environ()["SLURMD_NODENAME"] for each in workers] == ["n1", "n2"]

    # The job outlives the command, and the same command follows it again.
    training.driver.kill()
    training.start(framework, **keys)
    training.wait_for(lambda: f"This run is job {the_job()} already" in training.said)
    run("scancel", "--batch", "--signal=USR1", number := the_job())
    training.wait_for(lambda: "The time limit is near" in training.said)
    training.release(5)
    training.assert_ends_as_if_alone()
    assert "Restarts=1" in run("scontrol", "show", "job", number)
    assert re.search(r"\[rank 0\] Resuming after step [56]", training.said)
    assert_gone(workers)


@pytest.mark.slow
def test_slurm_itself_signals_before_the_time_limit(training):
    """It looks at limits every 30 s, and may signal a minute early."""
    training.hold(2)
    training.start(executor__name="slurm", executor__workers=2, executor__time="3", executor__save_seconds=100)
    training.wait_for(lambda: "The time limit is near" in training.said)
    training.release(2)
    training.assert_ends_as_if_alone()
    assert "Resuming after step" in training.said


@pytest.mark.slow
def test_a_job_that_loses_a_node_goes_on_with_the_other(training):
    training.hold(5)
    training.start(executor__name="slurm", executor__nodes=2, executor__min_workers=1, executor__preemptions=1)
    workers = training.workers_at(5, 2)
    run("scontrol", "update", "NodeName=n2", "State=DRAIN", "Reason=test")
    try:
        kill([workers[1].parent(), workers[1]])
        assert_gone(workers)
        training.release(5)
        training.assert_ends_as_if_alone()
    finally:
        run("scontrol", "update", "NodeName=n2", "State=RESUME")
    assert re.search(
        r"(?s)1 of 1 preemptions.*back into the queue.*on 1 of 2 workers.*Resuming after step 3", training.said
    )


@pytest.mark.slow
def test_work_that_saves_nothing_is_not_requeued(training):
    training.hold(2)
    training.start(
        executor__name="slurm", checkpoint__enabled="false", checkpoint__every="null", checkpoint__background="null"
    )
    training.workers_at(2, 1)
    run("scancel", "--batch", "--signal=USR1", the_job())
    assert training.driver.wait(60) == 1
    assert "Error: The time limit came before the work was done. Save checkpoints" in training.said


@pytest.mark.slow
def test_ctrl_c_saves_and_ends_the_job(training):
    training.hold(5)
    training.start(executor__name="slurm", executor__workers=2)
    workers = training.workers_at(5, 2)
    os.killpg(training.driver.pid, signal.SIGINT)
    training.wait_for(lambda: "Asking job" in training.said)
    training.release(5)
    assert training.driver.wait(60) == 1
    assert re.search(r"Error: Interrupted by SIGTERM. Step \d+ is saved.* The same command goes on", training.said)
    assert_gone(workers)


def test_a_users_function_gets_text_as_text_and_its_errors_come_back(tmp_path):
    (odd := tmp_path / ODD).mkdir()
    (odd / "script.py").write_text(SCRIPT)
    executor = {"name": "slurm", "nodes": 2, "failures": 1, "backoff_seconds": 0, "partition": "main", "account": "a"}
    executor |= {
        "environment": {"WORD": ODD + "\n\\"},
        "setup": ["export SET_UP=yes"],
        "sbatch": {"comment": ODD + "\\"},
    }
    done = subprocess.run(
        [sys.executable, odd / "script.py", json.dumps(executor)], cwd=odd, capture_output=True, text=True, timeout=200
    )
    assert done.stdout, done.stderr
    assert json.loads(done.stdout) == [["1", node, str(odd), ODD + "\n\\", "yes"] for node in ("n1", "n2")]
    assert re.search(r"(?s)\nKeyError: 'the cause'\nRaised in worker 1:.*in work", done.stderr)
    first, _ = sorted(path.stem for path in (odd / "slurm").glob("*.log"))
    assert f"Comment={ODD}\\ \n" in run("scontrol", "show", "job", first)


def test_what_slurm_refuses_or_set_up_breaks_is_explained(command, training):
    job = training.arguments(executor__name="slurm")
    assert "invalid partition specified: a; b" in command(*job, executor__partition="a; b", status=2).stderr
    said = command(*job, executor__setup="no-such-program", status=1).stderr
    assert "no-such-program: command not found" in said
    assert "SLURM calls it FAILED" in said


@pytest.mark.parametrize("framework", [slow("torch"), slow("jax")])
def test_srun_in_ones_own_job_equals_the_local_run(training, framework):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    subprocess.run(["srun", "-N2", *COMMAND, *training.arguments(framework)], env=environment, check=True, timeout=200)
    training.assert_ends_as_if_alone()


def test_a_shell_under_srun_is_one_process_and_its_own_srun_is_several(tmp_path):
    (tmp_path / "size.py").write_text("from meshwright.world import detect; print(getattr(detect(), 'size', 1))")
    size = f"{sys.executable} size.py"
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keyboard, os.fdopen(theirs, "r+b", buffering=0) as terminal:
        command = ["srun", "-n4", "--pty", "bash", "--norc"]
        with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, cwd=tmp_path) as srun:
            try:
                until(lambda: run("squeue", "--steps", "-h"), 20)
                keyboard.write(f"{size} > typed; srun --overlap -n4 {size} > started; exit\n".encode())
                srun.wait(60)
            finally:
                srun.kill()
    assert [(tmp_path / name).read_text().split() for name in ("typed", "started")] == [["1"], ["4"] * 4]


@pytest.mark.slow
def test_ray_starts_inside_an_allocation():
    work = "import os, meshwright_cluster as c; node = lambda: os.environ['SLURMD_NODENAME']; "
    work += "print(sorted(c.RayExecutor(address='default', workers=4).run(node)))"
    lines = (
        f'"$0" -m meshwright cluster up --slurm --port={free_port()}',
        '"$0" -c "$1"',
        '"$0" -m meshwright cluster down',
    )
    printed = run(
        "salloc", "-N2", "-c2", "sh", "-c", " && ".join([*lines, "squeue --steps -h -o step:%i"]), sys.executable, work
    )
    assert "['n1', 'n1', 'n2', 'n2']" in printed
    assert printed.endswith("The cluster default is down.")
