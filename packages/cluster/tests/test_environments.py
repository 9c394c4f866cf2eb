import os
import pty
import re
import subprocess
import sys

import pytest

import meshwright as mw
from meshwright.accelerators import CUDA, MPS, TPU, find_accelerator
from meshwright.world import World, detect
from meshwright_cluster.host_lists import expand_counts, expand_hosts

SRUN = "SLURM_JOB_ID=7 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[01-03,07]"
MPI = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2"
TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=a MASTER_PORT=99"
JSRUN = "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=4 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2"


@pytest.fixture
def under(monkeypatch):
    def enter(variables):
        pairs = (item.replace("~", " ").split("=") for item in variables.split())
        monkeypatch.setattr(os, "environ", {"JAX_PLATFORMS": "cpu", **dict(pairs)})
        return detect()

    return enter


def test_slurms_short_forms():
    assert expand_hosts("n[01-03,07]") == ["n01", "n02", "n03", "n07"]
    assert expand_hosts("a,b[1-2]") == ["a", "b1", "b2"]
    assert expand_hosts("n[3]") == ["n3"]
    assert expand_hosts("r[1-2]n[9-10].ib") == ["r1n9.ib", "r1n10.ib", "r2n9.ib", "r2n10.ib"]
    assert expand_counts("2(x3),1") == [2, 2, 2, 1]


@pytest.mark.parametrize(
    ("variables", "wanted"),
    [
        (TORCHRUN, (5, 8, 1, 4, "a", 99)),
        (f"{SRUN} SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 {TORCHRUN}", (5, 8, 1, 4, "a", 99)),
        (f"{SRUN} SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_NODEID=1", (3, 7, 1, 2, "n01")),
        (f"{SRUN} SLURM_PROCID=6 SLURM_LOCALID=0 SLURM_NODEID=3 MASTER_ADDR=b MASTER_PORT=5", (6, 7, 0, 1, "b", 5)),
        (f"{MPI} MASTER_ADDR=c", (3, 4, 1, 2, "c")),
        (f"{MPI} {SRUN} SLURM_JOB_NODELIST=m[4-5]", (3, 4, 1, 2, "m4")),
        (f"{MPI} LSF_PM_TASKID=1 LSB_MCPU_HOSTS=x~2~y~2", (3, 4, 1, 2, "x")),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (1, 2, 1, 2, "127.0.0.1")),
        (f"{JSRUN} {MPI} LSB_MCPU_HOSTS=launch~1~x~2~y~2", (1, 4, 1, 2, "x")),
        ("LSF_PM_TASKID=4 LSB_MCPU_HOSTS=x~2~y~3", (3, 5, 1, 3, "x")),
        (
            "KUBERNETES_PORT=x RANK=2 WORLD_SIZE=3 MASTER_ADDR=job-master-0 MASTER_PORT=23456",
            (2, 3, 0, 1, "job-master-0", 23456),
        ),
        ("COORDINATOR_ADDRESS=job-0 COORDINATOR_PORT=6666 NUM_PROCESSES=2 PROCESS_ID=1", (1, 2, 0, 1, "job-0", 6666)),
        ("JAX_COORDINATOR_ADDRESS=job-0:29500 JAX_NUM_PROCESSES=2 JAX_PROCESS_ID=0", (0, 2, 0, 1, "job-0", 29500)),
        ("TPU_WORKER_HOSTNAMES=t0,t1 TPU_WORKER_ID=1", (1, 2, 0, 1, "t0", 8476)),
    ],
)
def test_each_launcher_is_recognised(under, variables, wanted):
    assert tuple(vars(under(variables)).values())[: len(wanted)] == wanted


@pytest.mark.parametrize(("task", "size"), [("bash --norc", 1), ("bash job.sh", 7), ("sh -c 'sh job.sh; exit'", 7)])
def test_what_is_typed_into_the_shell_of_srun_is_one_process(tmp_path, task, size):
    """Each task has a terminal and SLURM_PTY_PORT, but only a script runs in the other tasks too."""
    code = "from meshwright.world import detect; print(getattr(detect(), 'size', 1))"
    line = f'"{sys.executable}" -c "{code}" > size; exit\n'
    (tmp_path / "job.sh").write_text(line)
    variables = f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_PTY_PORT=1 JAX_PLATFORMS=cpu HISTFILE="
    environ = os.environ | dict(item.split("=") for item in variables.split())
    start = "import os, sys; os.login_tty(0); os.execlp('sh', 'sh', '-c', sys.argv[1])"
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "wb", buffering=0) as keyboard, os.fdopen(theirs, "rb") as terminal:
        keyboard.write(line.encode())
        command = [sys.executable, "-c", start, f"SLURM_TASK_PID=$$ exec {task}"]
        subprocess.run(command, stdin=terminal, env=environ, cwd=tmp_path, check=True, timeout=60)
    assert int((tmp_path / "size").read_text()) == size


def test_a_batch_script_is_one_process_and_slices_are_left_to_jax(under):
    assert under("SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 LSB_JOBID=3") is None
    assert under("TPU_WORKER_HOSTNAMES=t0,t1 MEGASCALE_NUM_SLICES=2").delegated


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        (MPI, "mpirun -x MASTER_ADDR=HOST"),
        ("RANK=0 WORLD_SIZE=2", "MASTER_ADDR is not set"),
        ("RANK=x WORLD_SIZE=2 MASTER_ADDR=a", "RANK should be a whole number"),
        ("RANK=2 WORLD_SIZE=2 MASTER_ADDR=a", "rank 2 of 2"),
        (f"{SRUN} SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NODELIST=n[1", "cannot be read"),
    ],
)
def test_broken_environments_are_named(under, variables, words):
    with pytest.raises(mw.UsageError, match=re.escape(words)):
        under(variables)


def test_workers_must_agree_with_the_launcher(under):
    under(TORCHRUN)
    with pytest.raises(mw.UsageError, match="the launcher started 8 processes"):
        mw.launch(print, mw.Plan(executor={"workers": 2}))
    assert mw.launch(lambda plan: "here", mw.Plan(executor={"workers": 8})) == ["here"]


def test_processes_share_a_hosts_devices(under, monkeypatch):
    under("")
    assert find_accelerator("auto", "jax").name == "cpu"
    for kind, count in ((CUDA, 4), (TPU, 4), (MPS, 1)):
        monkeypatch.setattr(kind, "count", lambda self, framework, count=count: count)
    assert CUDA().share("jax", World(0, 2, 0, 1)) == [0, 1, 2, 3]
    assert CUDA().share("jax", World(1, 2, 1, 2)) == [2, 3]
    assert CUDA().share("torch", World(3, 4, 3, 4)) == [3]
    for kind, words in ((CUDA, "to 4 or less"), (MPS, "to 1 or less"), (TPU, "executor.workers = 1")):
        with pytest.raises(mw.UsageError, match=words):
            kind().share("jax", World(0, 5, 0, 5))
