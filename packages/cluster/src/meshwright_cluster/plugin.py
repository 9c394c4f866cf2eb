"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Candidate, Choice, Command, Section

MESHWRIGHT_API = 1


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section(
        "executor", "meshwright.interfaces:Executor", choices="executors", default="local", affects_result=False
    )


@hookimpl
def meshwright_executors() -> Iterator[Choice]:
    yield Choice("local", "meshwright_cluster.local:LocalExecutor")
    yield Choice("ray", "meshwright_cluster.ray:RayExecutor")
    yield Choice("slurm", "meshwright_cluster.slurm:SlurmExecutor")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("cluster up", "meshwright_cluster.hosts.commands:up", summary="start Ray on hosts.")
    yield Command("cluster down", "meshwright_cluster.hosts.commands:down", summary="stop it.")
    yield Command("cluster status", "meshwright_cluster.hosts.commands:status", summary="show its nodes.")


@hookimpl
def meshwright_launch_environments() -> Iterator[Candidate]:
    # The innermost launcher first: mpirun runs inside a job of SLURM or LSF, and jsrun sets Open MPI's variables.
    yield Candidate("kubeflow", "meshwright_cluster.environments:from_kubeflow", priority=50)
    yield Candidate("lsf", "meshwright_cluster.environments:from_lsf", priority=40)
    yield Candidate("mpirun", "meshwright_cluster.environments:from_mpirun", priority=30)
    yield Candidate("srun", "meshwright_cluster.environments:from_srun", priority=20)
    yield Candidate("tpu_vm", "meshwright_cluster.environments:from_tpu_vm", priority=10)
