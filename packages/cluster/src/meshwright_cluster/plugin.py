"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Candidate, Choice, Section

MESHWRIGHT_API = 1


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("executor", "meshwright.interfaces:Executor", choices="executors", default="local")


@hookimpl
def meshwright_executors() -> Iterator[Choice]:
    yield Choice("local", "meshwright_cluster.local:LocalExecutor")


@hookimpl
def meshwright_launch_environments() -> Iterator[Candidate]:
    # The innermost launcher first: mpirun runs inside a job of SLURM or LSF, and jsrun sets Open MPI's variables.
    for name, priority in (("kubeflow", 50), ("lsf", 40), ("mpirun", 30), ("srun", 20), ("tpu_vm", 10)):
        yield Candidate(name, f"meshwright_cluster.environments:from_{name}", priority=priority)
