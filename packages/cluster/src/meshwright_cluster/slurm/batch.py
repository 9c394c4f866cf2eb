"""What a job's script runs: the supervisor of the job's steps. Its one argument describes the job, as JSON."""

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
from meshwright.files.atomic import atomic_file
from meshwright_cluster.local import LocalExecutor
from meshwright_cluster.slurm.calls import make_call
from meshwright_cluster.slurm.errors_as_json import encode_error
from meshwright_cluster.slurm.steps import AllocationError, start_job_step
from meshwright_cluster.workers.groups import Outcome
from meshwright_cluster.workers.messages import Assignment, pack
from meshwright_cluster.workers.supervisor import Spent, Supervisor

_log = logging.getLogger("meshwright.cluster")


class _Record:
    """The job's `ID.json`, which carries its spent budgets across a requeue, and in the end its result."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.spent = Spent()
        is_requeued = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0
        if is_requeued and path.exists():
            previous = json.loads(path.read_bytes())
            self.spent = Spent(**previous["spent"])
            if not previous.get("is_settled"):
                self.spent.preemptions += 1

    def write(self, **fields: Any) -> None:
        with atomic_file(self._path) as scratch:
            scratch.write_text(json.dumps({"spent": asdict(self.spent)} | fields))


def main(job: dict[str, Any]) -> int:
    """Run the job, and then requeue it or record its end. Return the exit status."""
    job_id = os.environ["SLURM_JOB_ID"]
    options = LocalExecutor(**job["supervision"])
    record = _Record(Path(job["folder"], f"{job_id}.json"))
    near_time_limit = threading.Event()
    should_requeue = False
    # A requeue that is settled costs no further preemption.
    is_settled = False
    try:
        outcome = _supervise(job, options, record, near_time_limit)
    except AllocationError:  # Its preemption is spent already.
        outcome = Outcome.lost("A node of the job was lost.")
        should_requeue = is_settled = True
    if near_time_limit.is_set() and outcome.kind == "stopped":
        should_requeue = is_settled = True
    elif near_time_limit.is_set() and outcome.kind == "lost" and not should_requeue:
        should_requeue = outcome.has_saved and record.spent.preemptions < options.preemptions
        remedy = "Raise executor.preemptions" if outcome.has_saved else "Save checkpoints, or raise executor.time"
        outcome = Outcome.lost(f"The time limit came before the work was done. {remedy}.")
    if should_requeue:
        record.write(is_settled=is_settled)
        if _requeue(job_id):
            return 0
    return _finish(outcome, record)


def _supervise(
    job: dict[str, Any], options: LocalExecutor, record: _Record, near_time_limit: threading.Event
) -> Outcome:
    if record.spent.preemptions > options.preemptions:
        return Outcome.lost(f"The job was cut off, and executor.preemptions = {options.preemptions} is spent.")

    def translate_signal(number: int) -> int:
        if number != signal.SIGUSR1:  # SLURM sends that one before the time limit.
            return number
        if not near_time_limit.is_set():
            os.write(2, b"The time limit is near, so the workers are asked to save and stop.\n")
        near_time_limit.set()
        return signal.SIGTERM

    has_lost_node = threading.Event()
    supervisor = Supervisor(
        options,
        partial(start_job_step, job["sizes"], job["each"], has_lost_node),
        spent=record.spent,
        run_id=f"{os.environ['SLURM_JOB_NAME']}-{os.environ['SLURM_JOB_ID']}",
        translate_signal=translate_signal,
        on_attempt=record.write,
    )
    import_path = [*job["path"], *sys.path]
    assignment = Assignment(pack(make_call, job), options.join, job["device"], plugins=job["plugins"], path=import_path)
    return supervisor.supervise(assignment)


def _requeue(job_id: str) -> bool:
    """Return whether SLURM has put the job back into the queue."""
    _log.info("Job %s goes back into the queue.", job_id)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if subprocess.run(["scontrol", "requeue", job_id]).returncode == 0:
        return True
    _log.warning("SLURM refuses to requeue it. Run the same command again.")
    return False


def _finish(outcome: Outcome, record: _Record) -> int:
    if outcome.kind == "returned":
        record.write(ending={"results": outcome.unwrap()})
        return 0
    error = outcome.error()
    record.write(ending=encode_error(error))
    is_explained = isinstance(error, MeshwrightError) or outcome.raised is None
    print(f"The job ends: {error}" if is_explained else "".join(error.__notes__), file=sys.stderr)
    return 1


if __name__ == "__main__":
    with logging_to_stderr(logging.INFO):
        sys.exit(main(json.loads(sys.argv[1])))
