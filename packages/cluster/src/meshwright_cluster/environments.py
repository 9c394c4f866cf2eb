"""Finds a process's rank, world size and master address in the environment variables that each launcher sets.

MASTER_ADDR and MASTER_PORT override what is found. Nothing here uses the network.
"""

import re
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from meshwright import UsageError
from meshwright.accelerators import TPU
from meshwright.files.text import read_text
from meshwright.world import World, number
from meshwright_cluster.host_lists import expand_counts, expand_hosts
from meshwright_cluster.interactive import is_in_interactive_shell

_Environ = Mapping[str, str]


class _Ranks(NamedTuple):
    rank: int
    size: int
    local_rank: int
    local_size: int


def from_srun(environ: _Environ) -> World | None:
    """SLURM's srun. Only a job step counts: a batch script or a shell has the variables too, and is one process."""
    if "SLURM_STEP_NUM_TASKS" not in environ or is_in_interactive_shell(environ):
        return None
    tasks_per_node = expand_counts(environ.get("SLURM_STEP_TASKS_PER_NODE", environ["SLURM_STEP_NUM_TASKS"]))
    rank, size, local_rank = _numbers(environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    job_id = f"{environ.get('SLURM_JOB_ID')}.{environ.get('SLURM_STEP_ID')}"
    hosts = expand_hosts(environ.get("SLURM_STEP_NODELIST", ""))
    first_host = hosts[0]
    local_size = tasks_per_node[number(environ, "SLURM_NODEID", 0)]
    return _world(environ, _Ranks(rank, size, local_rank, local_size), first_host, job_id)


def from_mpirun(environ: _Environ) -> World | None:
    """Open MPI, and the Hydra launcher of MPICH and Intel MPI."""
    if "OMPI_COMM_WORLD_SIZE" in environ:
        ranks = _ranks_with_prefix(environ, "OMPI_COMM_WORLD_")
    elif "MPI_LOCALNRANKS" in environ:
        ranks = _Ranks(*_numbers(environ, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"))
    else:
        return None
    # Neither names the host of rank 0, which need not be the one where mpirun runs.
    hosts = expand_hosts(environ["SLURM_JOB_NODELIST"]) if "SLURM_JOB_NODELIST" in environ else _lsf_hosts(environ)
    job_id = environ.get("PMIX_NAMESPACE") or environ.get("OMPI_MCA_ess_base_jobid") or environ.get("SLURM_JOB_ID", "")
    return _world(environ, ranks, hosts[0] if hosts else None, job_id)


def from_lsf(environ: _Environ) -> World | None:
    """LSF's jsrun, whose list of hosts starts with the launch node, and blaunch, which starts a task in each slot."""
    job_id = environ.get("LSB_JOBID", "")
    hosts = _lsf_hosts(environ)
    if "JSM_NAMESPACE_SIZE" in environ:
        compute_hosts = hosts[1:] or hosts
        first_host = compute_hosts[0] if compute_hosts else None
        return _world(environ, _ranks_with_prefix(environ, "JSM_NAMESPACE_"), first_host, job_id)
    is_under_mpirun = "OMPI_COMM_WORLD_SIZE" in environ or "MPI_LOCALNRANKS" in environ
    if "LSF_PM_TASKID" not in environ or is_under_mpirun:
        return None
    rank = number(environ, "LSF_PM_TASKID") - 1
    if not 0 <= rank < len(hosts):
        raise UsageError(
            f"LSF started task {rank + 1}, but lists {len(hosts)} slots. Let blaunch use the job's own hosts."
        )
    host = hosts[rank]
    ranks = _Ranks(rank, len(hosts), local_rank=hosts[:rank].count(host), local_size=hosts.count(host))
    return _world(environ, ranks, hosts[0], job_id)


def from_kubeflow(environ: _Environ) -> World | None:
    """Kubeflow's JAX jobs. Its PyTorch jobs set torchrun's variables, and its MPI jobs use mpirun."""
    for prefix in ("JAX_", ""):
        if not all(prefix + name in environ for name in ("COORDINATOR_ADDRESS", "NUM_PROCESSES", "PROCESS_ID")):
            continue
        host = environ[f"{prefix}COORDINATOR_ADDRESS"]
        port = environ.get("COORDINATOR_PORT", "6666")
        if match := re.fullmatch(r"\[?(.*?)\]?:(\d+)", host):
            host, port = match.groups()
        rank, size = _numbers(environ, f"{prefix}PROCESS_ID", f"{prefix}NUM_PROCESSES")
        ranks = _Ranks(rank, size, local_rank=0, local_size=1)
        return _world({"MASTER_PORT": port, **environ}, ranks, host, job_id="")
    return None


def from_tpu_vm(environ: _Environ) -> World | None:
    """A TPU VM of one slice, whose hosts the variables list. Otherwise JAX asks the VM itself, if it has TPU chips."""
    entries = [entry.strip() for entry in environ.get("TPU_WORKER_HOSTNAMES", "").split(",")]
    hosts = [entry.partition(":")[0] for entry in entries if entry]
    if hosts and number(environ, "MEGASCALE_NUM_SLICES", 1) == 1:
        ranks = _Ranks(number(environ, "TPU_WORKER_ID", 0), len(hosts), local_rank=0, local_size=1)
        world = _world({"MASTER_PORT": "8476", **environ}, ranks, hosts[0], job_id="")
        return replace(world, is_launched=False)
    return World(delegated=True) if hosts or TPU().count("jax") else None


def _numbers(environ: _Environ, *names: str) -> list[int]:
    return [number(environ, name) for name in names]


def _ranks_with_prefix(environ: _Environ, prefix: str) -> _Ranks:
    return _Ranks(*(number(environ, prefix + name) for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))


def _world(environ: _Environ, ranks: _Ranks, first_host: str | None, job_id: str) -> World:
    is_single_host = ranks.size == ranks.local_size
    address = environ.get("MASTER_ADDR") or (World.address if is_single_host else first_host)
    if address is None:
        raise UsageError(
            "The processes are on several hosts, and the launcher does not say which has rank 0. "
            "Set MASTER_ADDR for all, as with `mpirun -x MASTER_ADDR=HOST`."
        )
    # From the job, so that jobs on one host differ. It is below the range that the kernel hands out.
    default_port = 20000 + zlib.crc32(job_id.encode()) % 10000
    port = number(environ, "MASTER_PORT", default_port)
    return World(*ranks, address, port, environ.get("MESHWRIGHT_RENDEZVOUS"))


def _lsf_hosts(environ: _Environ) -> list[str]:
    """A host for each slot."""
    if "LSB_DJOB_RANKFILE" in environ:
        return read_text(Path(environ["LSB_DJOB_RANKFILE"])).split()
    words = environ.get("LSB_MCPU_HOSTS", "").split()
    hosts = []
    for host, slots in zip(words[::2], words[1::2], strict=False):
        hosts += [host] * int(slots)
    return hosts
