"""Finds a process's rank and its peers in the variables that each launcher sets.

MASTER_ADDR and MASTER_PORT override what is found. Nothing here uses the network.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from meshwright import UsageError
from meshwright.accelerators import TPU
from meshwright.files.text import read_text
from meshwright.world import World, number
from meshwright_cluster.host_lists import expand_counts, expand_hosts
from meshwright_cluster.interactive import is_typed_in

_Environ = Mapping[str, str]


def from_srun(environ: _Environ) -> World | None:
    """Only inside a step: a batch script has the job's variables too, and is one process. So is a shell."""
    if "SLURM_STEP_NUM_TASKS" not in environ or is_typed_in(environ):
        return None
    counts = expand_counts(environ.get("SLURM_STEP_TASKS_PER_NODE", environ["SLURM_STEP_NUM_TASKS"]))
    ranks = [number(environ, name) for name in ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")]
    job = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    first = expand_hosts(environ.get("SLURM_STEP_NODELIST", ""))[0]
    return _world(environ, [*ranks, counts[number(environ, "SLURM_NODEID", 0)]], first, job)


def from_mpirun(environ: _Environ) -> World | None:
    """Open MPI, and the Hydra launcher of MPICH and Intel MPI."""
    if "OMPI_COMM_WORLD_SIZE" in environ:
        ranks = [number(environ, f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "MPI_LOCALNRANKS" in environ:
        ranks = [number(environ, name) for name in ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")]
    else:
        return None
    # Neither names the host of rank 0, which need not be the one where mpirun runs.
    first = (
        expand_hosts(environ["SLURM_JOB_NODELIST"])[0]
        if "SLURM_JOB_NODELIST" in environ
        else next(iter(_lsf_hosts(environ)), None)
    )
    job = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid") or environ.get("SLURM_JOB_ID", "")
    return _world(environ, ranks, first, job)


def from_lsf(environ: _Environ) -> World | None:
    """jsrun, whose list of hosts starts with the launch node, and blaunch, which starts a task in each slot."""
    job = environ.get("LSB_JOBID", "")
    hosts = _lsf_hosts(environ)
    if "JSM_NAMESPACE_SIZE" in environ:
        ranks = [number(environ, f"JSM_NAMESPACE_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
        return _world(environ, ranks, next(iter(hosts[1:] or hosts), None), job)
    if "LSF_PM_TASKID" not in environ or "OMPI_COMM_WORLD_SIZE" in environ or "MPI_LOCALNRANKS" in environ:
        return None
    if not 0 <= (rank := number(environ, "LSF_PM_TASKID") - 1) < len(hosts):
        raise UsageError(
            f"LSF started task {rank + 1}, but lists {len(hosts)} slots. Let blaunch use the job's own hosts."
        )
    return _world(environ, [rank, len(hosts), hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])], hosts[0], job)


def from_kubeflow(environ: _Environ) -> World | None:
    """Its JAX jobs. Its PyTorch jobs set torchrun's variables, and its MPI jobs use mpirun."""
    for prefix in ("JAX_", ""):
        if all(prefix + name in environ for name in ("COORDINATOR_ADDRESS", "NUM_PROCESSES", "PROCESS_ID")):
            host = environ[f"{prefix}COORDINATOR_ADDRESS"]
            port = environ.get("COORDINATOR_PORT", "6666")
            if match := re.fullmatch(r"\[?(.*?)\]?:(\d+)", host):
                host, port = match.groups()
            ranks = [number(environ, f"{prefix}PROCESS_ID"), number(environ, f"{prefix}NUM_PROCESSES"), 0, 1]
            return _world({"MASTER_PORT": port, **environ}, ranks, host, "")
    return None


def from_tpu_vm(environ: _Environ) -> World | None:
    """One slice whose hosts the variables list. Otherwise JAX asks the VM itself, if it has TPU chips."""
    hosts = [
        host.strip().partition(":")[0] for host in environ.get("TPU_WORKER_HOSTNAMES", "").split(",") if host.strip()
    ]
    if hosts and number(environ, "MEGASCALE_NUM_SLICES", 1) == 1:
        ranks = [number(environ, "TPU_WORKER_ID", 0), len(hosts), 0, 1]
        return replace(_world({"MASTER_PORT": "8476", **environ}, ranks, hosts[0], ""), is_launched=False)
    return World(delegated=True) if hosts or TPU().count("jax") else None


def _world(environ: _Environ, ranks: list[int], first_host: str | None, job: str) -> World:
    rank, size, local_rank, local_size = ranks
    address = environ.get("MASTER_ADDR") or (World.address if size == local_size else first_host)
    if address is None:
        raise UsageError(
            "The processes are on several hosts, and the launcher does not say which has rank 0. "
            "Set MASTER_ADDR for all, as with `mpirun -x MASTER_ADDR=HOST`."
        )
    # From the job, so that jobs on one host differ. It is below the range that the kernel hands out.
    port = number(environ, "MASTER_PORT", 20000 + zlib.crc32(job.encode()) % 10000)
    return World(rank, size, local_rank, local_size, address, port, environ.get("MESHWRIGHT_RENDEZVOUS"))


def _lsf_hosts(environ: _Environ) -> list[str]:
    """A host for each slot."""
    if "LSB_DJOB_RANKFILE" in environ:
        return read_text(Path(environ["LSB_DJOB_RANKFILE"])).split()
    words = environ.get("LSB_MCPU_HOSTS", "").split()
    return [host for host, slots in zip(words[::2], words[1::2], strict=False) for _ in range(int(slots))]
