"""Writes a job's sbatch script. But for the `setup` lines, all that users give is quoted and stays text."""

import hashlib
import json
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshwright import UsageError
from meshwright_cluster.workers.messages import installed_plugins

if TYPE_CHECKING:
    from meshwright_cluster.slurm import SlurmExecutor

# The keys of [executor] that the supervisor in the job needs.
_SUPERVISION_KEYS = {"preemptions", "failures", "backoff_seconds", "hang_seconds", "join"}


@dataclass(frozen=True)
class Job:
    """A job that is ready to submit.

    Attributes:
        name: Its name in SLURM, which is the same for the same call.
        folder: Where its files go. Their names start with the job's id.
        script: The text for sbatch.
    """

    name: str
    folder: Path
    script: str


def make_job(options: "SlurmExecutor", call: dict[str, Any], sizes: list[int], device: str) -> Job:
    """The job that makes `call`. `sizes` are the numbers of workers that will do, largest first."""
    folder = options.folder or Path.cwd() / "slurm"
    if "\\" in str(folder):
        raise UsageError(f"SLURM cannot write to {folder}, which has a backslash. Set executor.folder.")
    description = call | {
        "supervision": options.model_dump(mode="json", include=_SUPERVISION_KEYS),
        "device": device,
        "sizes": sizes,
        "each": _workers_per_node(options),
        "folder": str(folder),
        "plugins": installed_plugins(),
        "path": _user_import_path(),
    }
    argument = json.dumps(description, indent=1)
    name = _job_name(options, call)
    lines = [
        "#!/usr/bin/env bash",
        *_directives(options, name, folder, sizes),
        "set -e",
        "trap '' USR1",
        *(f"export {key}={shlex.quote(value)}" for key, value in options.environment.items()),
        *options.setup,
        shlex.join(["exec", options.python or sys.executable, "-P", "-m", f"{__package__}.batch", argument]),
    ]
    return Job(name, folder, "\n".join(lines) + "\n")


def parse_time_limit(limit: str) -> int:
    """A time limit in any of SLURM's forms, in seconds.

    >>> [parse_time_limit(text) for text in ("90", "1:30", "2:00:00", "1-12", "1-0:1")]
    [5400, 90, 7200, 129600, 86460]
    """
    days, _, clock = limit.rpartition("-")
    fields = [int(field) for field in clock.split(":")]
    starts_with_hours = days or len(fields) == 3
    units = (3600, 60, 1) if starts_with_hours else (60, 1)
    return int(days or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))


def _workers_per_node(options: "SlurmExecutor") -> int:
    """0 if SLURM chooses the nodes."""
    return options.workers // options.node_count if options.node_count else 0


def _user_import_path() -> list[str]:
    """The entries of `sys.path` that are not this Python's own."""
    return [str(Path(entry).absolute()) for entry in sys.path if not entry.startswith((sys.prefix, sys.base_prefix))]


def _job_name(options: "SlurmExecutor", call: dict[str, Any]) -> str:
    identity = json.dumps([call, str(Path.cwd()), options.model_dump(mode="json"), options.environment], sort_keys=True)
    return f"meshwright-{hashlib.sha256(identity.encode()).hexdigest()[:12]}"


def _directives(options: "SlurmExecutor", name: str, folder: Path, sizes: list[int]) -> list[str]:
    sbatch_options = {
        "job-name": name,
        **_size_options(options, sizes),
        "gpus-per-node": options.gpus_per_node,
        "partition": options.partition,
        "account": options.account,
        "time": options.time,
        "chdir": Path.cwd(),
        "output": f"{str(folder).replace('%', '%%')}/%j.log",
        "open-mode": "append",
        "signal": f"B:USR1@{options.save_seconds}",
        "requeue": True,
        **options.sbatch,
    }
    return [_directive(key, value) for key, value in sbatch_options.items() if value is not None and value is not False]


def _size_options(options: "SlurmExecutor", sizes: list[int]) -> dict[str, Any]:
    nodes = options.node_count
    if not nodes:
        return {"ntasks": options.workers}
    workers_per_node = _workers_per_node(options)
    if len(sizes) == 1:
        return {"nodes": nodes, "ntasks-per-node": workers_per_node}
    min_nodes = sizes[-1] // workers_per_node
    # Asked for one task a node, SLURM gives the fewest nodes of the range.
    return {"nodes": f"{min_nodes}-{nodes}", "ntasks-per-node": workers_per_node if workers_per_node > 1 else None}


def _directive(name: str, value: Any) -> str:
    """An #SBATCH line. sbatch reads these itself, and knows only quotes and backslashes."""
    if value is True:
        return f"#SBATCH --{name}"
    text = str(value)
    if re.search(r"[\0\n\r]", text):
        raise UsageError(f"sbatch's --{name} cannot have a line break, as {text!r} does. Change it.")
    if not re.fullmatch(r"[\w%+,./:=@-]+", text, re.ASCII):
        text = '"' + re.sub(r"""(["'\\#])""", r"\\\1", text) + '"'
    return f"#SBATCH --{name}={text}"
