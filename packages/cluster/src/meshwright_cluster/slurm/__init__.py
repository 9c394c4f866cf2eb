"""The SLURM executor. The supervisor runs in the batch job, which therefore outlives the command that submits it."""

import math
import re
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from meshwright import Plan, UsageError
from meshwright.options import PlanPath
from meshwright_cluster.options import Supervised, group_sizes
from meshwright_cluster.slurm import following, scripts
from meshwright_cluster.slurm.calls import describe_call

# The options of sbatch that have a key of their own.
_KEY_BY_SBATCH_OPTION = {
    "nodes": "nodes",
    "ntasks": "workers",
    "ntasks-per-node": "workers",
    "gpus-per-node": "gpus_per_node",
    "gpus-per-task": "gpus_per_node",
    "gpu-bind": "gpus_per_node",
    "partition": "partition",
    "account": "account",
    "time": "time",
    "signal": "save_seconds",
    "output": "folder",
}
# Those on which following and requeueing a job depend.
_RESERVED_SBATCH_OPTIONS = (
    "job-name",
    "chdir",
    "error",
    "open-mode",
    "requeue",
    "no-requeue",
    "array",
    "wrap",
    "wait",
    "clusters",
)


class SlurmExecutor(Supervised):
    """Submits a SLURM job and follows it. The function goes by name, and its arguments and results as JSON."""

    name: Literal["slurm"] = "slurm"
    """A batch job of SLURM."""
    is_remote: ClassVar[bool] = True

    nodes: int | None = Field(None, gt=0)
    """The nodes to ask for. If absent, what the workers need. Without `workers`, there is a worker for each GPU, or
    else for each node.
    """
    min_workers: int | None = Field(None, gt=0)
    """For elastic training: the fewest workers with which the run goes on. If absent, it needs all."""
    gpus_per_node: int | None = Field(None, gt=0)
    """The GPUs to ask for on each node. If absent, none."""
    partition: str | None = Field(None, min_length=1)
    """The job's partition. If absent, SLURM's default."""
    account: str | None = Field(None, min_length=1)
    """The account to charge. If absent, SLURM's default."""
    time: str | None = None
    """The time limit as text, such as `"2:00:00"`. If absent, SLURM's default."""
    save_seconds: int = Field(120, gt=0, lt=2**16)
    """How long before the time limit the job saves. It must cover a step and a save."""
    setup: tuple[str, ...] = ()
    """Lines of shell that run first, such as `module load cuda`."""
    sbatch: dict[str, bool | int | str] = {}  # noqa: RUF012 - pydantic copies it
    """Further options of sbatch by their long names, such as `{ mem = "0", exclusive = true }`."""
    python: str | None = Field(None, min_length=1)
    """The Python on the nodes. If absent, the one that submits."""
    folder: PlanPath | None = None
    """The folder for each job's output, `ID.log`, and its result, `ID.json`; the nodes must see it. If absent, `slurm`
    in the working directory.
    """
    offline: bool = True
    """The commands download the model before they submit, and the job reads only the cache."""
    preemptions: int = Field(10, ge=0)
    """The most restarts after a worker is preempted, lost or hung."""
    hang_seconds: float = Field(900.0, ge=0)
    """The hang timeout: after this long without a step, the workers count as lost. 0 is no limit."""

    @field_validator("setup", mode="before")
    @classmethod
    def _accept_one_line(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("time", mode="before")
    @classmethod
    def _check_time(cls, value: Any) -> Any:
        if isinstance(value, int):  # It could be meant as seconds, and SLURM would take it for minutes.
            raise ValueError('it should be text in quotes, such as "90" for minutes, "2:00:00" or "1-12:00:00"')
        if isinstance(value, str) and not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", value):
            raise ValueError('it should be like "90" for minutes, "2:00:00" or "1-12:00:00"')
        return value

    @field_validator("sbatch")
    @classmethod
    def _check_sbatch_options(cls, as_written: dict[str, Any]) -> dict[str, Any]:
        options = {name.removeprefix("--").replace("_", "-"): value for name, value in as_written.items()}
        for name in options:
            if not re.fullmatch(r"[a-z][a-z0-9-]+", name):
                raise ValueError(f"{name!r} is not the long name of an option, such as mem or cpus-per-task")
            if name in _KEY_BY_SBATCH_OPTION:
                raise ValueError(f"set executor.{_KEY_BY_SBATCH_OPTION[name]} instead of {name}")
            if name in _RESERVED_SBATCH_OPTIONS:
                raise ValueError(f"{name} is the executor's own, so remove it")
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        if "workers" not in self.model_fields_set:
            self._derive_workers((self.nodes or 1) * (self.gpus_per_node or 1), "")
        nodes = self.node_count
        if nodes and not self._divides_evenly(nodes):
            raise ValueError(
                f"executor.workers = {self.workers} cannot share {nodes} node(s) and their GPUs evenly. Remove the key."
            )
        if self.min_workers is not None and not (nodes and self.min_workers <= self.workers):
            raise ValueError(f"executor.min_workers needs executor.nodes, and can be at most {self.workers}.")
        if self.time is not None and 0 < scripts.parse_time_limit(self.time) <= self.save_seconds:
            raise ValueError(f"executor.time leaves no time before the last {self.save_seconds} s. Lower save_seconds.")
        return self

    @property
    def node_count(self) -> int | None:
        """The nodes that the job asks for. None leaves it to SLURM."""
        if self.nodes or not self.gpus_per_node:
            return self.nodes
        return math.ceil(self.workers / self.gpus_per_node)

    def run(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return following.submit_and_follow(self._job(function, None, args))

    def launch(self, function: Callable[..., Any], plan: Plan, *args: Any) -> list[Any]:
        return following.submit_and_follow(self._job(function, plan, args))

    def script(self, function: Callable[..., Any], plan: Plan, *args: Any) -> str:
        return self._job(function, plan, args).script

    def _divides_evenly(self, nodes: int) -> bool:
        workers_per_node, remainder = divmod(self.workers, nodes)
        return remainder == 0 and (self.gpus_per_node or 0) % workers_per_node == 0

    def _job(self, function: Callable[..., Any], plan: Plan | None, args: tuple[Any, ...]) -> scripts.Job:
        workers_per_node = self.workers // self.node_count if self.node_count else 1
        devices_per_worker = self.gpus_per_node // workers_per_node if self.gpus_per_node else 1
        if devices_per_worker > 1 and self._framework(plan) == "torch":
            raise UsageError("In PyTorch a worker drives one GPU. Remove executor.workers, to have one for each.")
        asks_for_gpus = self.gpus_per_node or any("gpu" in f"{key}{value}" for key, value in self.sbatch.items())
        device = "auto" if plan is None else plan.device
        if device.startswith("cuda") and not asks_for_gpus:
            raise UsageError('device = "cuda", but the job asks for no GPU. Set executor.gpus_per_node.')
        sizes = group_sizes(self.workers, self.min_workers, workers_per_node, plan, devices_per_worker)
        return scripts.make_job(self, describe_call(function, plan, args), sizes, device)
