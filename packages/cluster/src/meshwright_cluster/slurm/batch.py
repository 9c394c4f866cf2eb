"""What a job's script runs: the supervisor of the job's steps. Its one argument describes the job."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError
from meshwright.cli import logging_to_stderr
from meshwright_cluster.local import LocalExecutor
from meshwright_cluster.slurm import calls
from meshwright_cluster.slurm.following import ERRORS
from meshwright_cluster.slurm.steps import AllocationError, step
from meshwright_cluster.workers.groups import Outcome
from meshwright_cluster.workers.messages import Assignment, pack
from meshwright_cluster.workers.supervisor import Spent, Supervisor

_log = logging.getLogger("meshwright.cluster")


def main(job: dict[str, Any]) -> int:
    number = os.environ["SLURM_JOB_ID"]
    options = LocalExecutor(**job["supervision"])
    record = Path(job["folder"], f"{number}.json")
    spent = Spent()
    limit = threading.Event()

    def write(**more: Any) -> None:
        (scratch := record.with_suffix(".tmp")).write_text(json.dumps({"spent": asdict(spent)} | more))
        scratch.replace(record)

    def translate(received: int) -> int:
        if received != signal.SIGUSR1:
            return received
        if not limit.is_set():
            os.write(2, b"The time limit is near, so the workers are asked to save and stop.\n")
        limit.set()
        return signal.SIGTERM

    if int(os.environ.get("SLURM_RESTART_COUNT", 0)) and record.exists():
        former = json.loads(record.read_bytes())
        spent = Spent(**former["spent"])
        spent.preemptions += not former.get("is_settled")
    outcome = Outcome.lost(f"The job was cut off, and executor.preemptions = {options.preemptions} is spent.")
    requeues = is_settled = False
    if spent.preemptions <= options.preemptions:
        name = f"{os.environ['SLURM_JOB_NAME']}-{number}"
        steps = partial(step, job["sizes"], job["each"], threading.Event())
        supervisor = Supervisor(options, steps, spent=spent, run=name, translate=translate, on_start=write)
        given = {"plugins": job["plugins"], "path": [*job["path"], *sys.path]}
        try:
            outcome = supervisor.supervise(Assignment(pack(calls.make, job), options.join, job["device"], **given))
        except AllocationError:  # Its preemption is spent already.
            outcome = Outcome.lost("A node of the job was lost.")
            requeues = True
            is_settled = True
    if limit.is_set() and outcome.kind == "stopped":
        requeues = is_settled = True
    elif limit.is_set() and outcome.kind == "lost" and not requeues:
        requeues = outcome.has_saved and spent.preemptions < options.preemptions
        remedy = "Raise executor.preemptions" if outcome.has_saved else "Save checkpoints, or raise executor.time"
        outcome = Outcome.lost(f"The time limit came before the work was done. {remedy}.")
    if requeues:
        write(is_settled=is_settled)
        _log.info("Job %s goes back into the queue.", number)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not subprocess.run(["scontrol", "requeue", number]).returncode:
            return 0
        _log.warning("SLURM refuses to requeue it. Run the same command again.")
    if outcome.kind == "returned":
        write(ending={"results": outcome.deliver()})
        return 0
    error = outcome.error()
    kind = next((each for each in ERRORS if isinstance(error, each)), type(error))
    text = error.args[0] if isinstance(error, KeyError) and error.args else error
    write(ending={"type": kind.__name__, "text": str(text), "notes": getattr(error, "__notes__", [])})
    is_explained = isinstance(error, MeshwrightError) or outcome.raised is None
    print(f"The job ends: {error}" if is_explained else "".join(error.__notes__), file=sys.stderr)
    return 1


if __name__ == "__main__":
    with logging_to_stderr(logging.INFO):
        sys.exit(main(json.loads(sys.argv[1])))
