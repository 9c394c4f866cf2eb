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
    for name, kind in {"local": "Local", "ray": "Ray", "slurm": "Slurm"}.items():
        yield Choice(name, f"meshwright_cluster.{name}:{kind}Executor")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    for name, summary in {"up": "start Ray on hosts.", "down": "stop it.", "status": "show its nodes."}.items():
        yield Command(f"cluster {name}", f"meshwright_cluster.hosts.commands:{name}", summary=summary)


@hookimpl
def meshwright_launch_environments() -> Iterator[Candidate]:
    # The innermost launcher first: mpirun runs inside a job of SLURM or LSF, and jsrun sets Open MPI's variables.
    for name, priority in (("kubeflow", 50), ("lsf", 40), ("mpirun", 30), ("srun", 20), ("tpu_vm", 10)):
        yield Candidate(name, f"meshwright_cluster.environments:from_{name}", priority=priority)
