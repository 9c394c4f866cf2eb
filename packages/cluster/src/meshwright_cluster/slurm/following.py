"""Submits a job, streams its log, and brings back its results or its error."""

import codecs
import json
import logging
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.signals import handling_signals
from meshwright_cluster.slurm.errors_as_json import decode_error
from meshwright_cluster.slurm.programs import run_slurm
from meshwright_cluster.slurm.scripts import Job

# Our name for the state of a job that squeue no longer lists.
_UNLISTED = "ENDED"
_FINAL_STATES = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
    _UNLISTED,
}
_POLL_SECONDS = 0.2
_MAX_SQUEUE_INTERVAL_SECONDS = 30.0
# How long a file that a node has written may take to appear here.
_FILE_DELAY_SECONDS = 5.0
# The waits before each retry of a squeue that has failed.
_RETRY_SECONDS = (0.5, 2.0)
_log = logging.getLogger("meshwright.cluster")


def submit_and_follow(job: Job) -> list[Any]:
    """Submit the job unless it is queued already, wait for its end, and give the results by rank."""
    signals: list[int] = []
    with handling_signals((signal.SIGINT, signal.SIGTERM), signals.append):
        job_id = _find_in_queue(job)
        if job_id is None:
            job_id = _submit(job)
            _log.info("Submitted job %s.", job_id)
        else:
            _log.info("This run is job %s already.", job_id)
        log = job.folder / f"{job_id}.log"
        _log.info("Its output is in %s. Ctrl-C saves and stops it. If the terminal closes, it goes on.", log)
        state = _follow(job_id, log, signals)
    ending = _await_ending(job.folder, job_id, state)
    if ending is not None and "results" in ending:
        return list(ending["results"])
    if signals and (ending is None or ending["type"] == PreemptionError.__name__):
        signal.raise_signal(signals[0])
    if ending is None:
        raise MeshwrightError(f"Job {job_id} has no result, and SLURM calls it {state}. See {log}.")
    raise decode_error(ending)


def _find_in_queue(job: Job) -> str | None:
    """The id under which it waits or runs. Without an answer, a second job might train into the first one's folder."""
    for delay in (0, *_RETRY_SECONDS):
        time.sleep(delay)
        squeue = run_slurm("squeue", "--noheader", "--me", f"--name={job.name}", "--format=%i")
        if squeue.returncode == 0:
            job_ids = squeue.stdout.split()
            return job_ids[0] if job_ids else None
    raise MeshwrightError(
        "SLURM does not say whether this run is a job already, so none is submitted. "
        f"Run the same command again when squeue works:\n{squeue.stderr.strip()}"
    )


def _submit(job: Job) -> str:
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{job.folder} cannot be made: {error.strerror}. Set executor.folder.") from None
    sbatch = run_slurm("sbatch", "--parsable", script=job.script)
    if sbatch.returncode != 0:
        raise UsageError(f"SLURM refuses the job. Change [executor] to suit it:\n{sbatch.stderr.strip()}")
    print(sbatch.stderr, end="", file=sys.stderr)
    job_id, _, _cluster = sbatch.stdout.split()[-1].partition(";")
    return job_id


def _follow(job_id: str, log: Path, signals: list[int]) -> str:
    """Stream the log and pass signals on, until the job has ended. Return its last state."""
    poller = _StatePoller(job_id)
    log_tail = _LogTail(log)
    handled_signals = 0
    has_ending = False
    while True:
        if handled_signals < len(signals) or poller.is_due():
            poller.poll()
        if handled_signals < len(signals):
            handled_signals = len(signals)
            poller.reset_backoff()
            _cancel(job_id, may_save=handled_signals == 1 and poller.state in ("RUNNING", ""))
        log_tail.print_new_text()
        if poller.state in _FINAL_STATES:
            return poller.state
        time.sleep(_POLL_SECONDS)
        if not has_ending and _read_ending(log.parent, job_id) is not None:
            has_ending = True
            poller.reset_backoff()


class _StatePoller:
    """Asks squeue for a job's state, at growing intervals."""

    def __init__(self, job_id: str) -> None:
        #: The last that is known. It is empty until squeue has answered.
        self.state = ""
        self._job_id = job_id
        self._logged_reason = ""
        self._was_answered = True
        self.reset_backoff()

    def reset_backoff(self) -> None:
        self._next_poll_at = 0.0
        self._interval_seconds = _POLL_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() >= self._next_poll_at

    def poll(self) -> None:
        answer = _query_state(self._job_id)
        if answer is None and self._was_answered:
            _log.warning("squeue does not answer. Job %s is not affected, and is still followed.", self._job_id)
        self._was_answered = answer is not None
        self._next_poll_at = time.monotonic() + self._interval_seconds
        self._interval_seconds = min(1.3 * self._interval_seconds, _MAX_SQUEUE_INTERVAL_SECONDS)
        if answer is None:
            return
        self.state, reason = answer
        if self.state == "PENDING" and reason not in ("", "None", self._logged_reason):
            self._logged_reason = reason
            _log.info("Job %s is waiting: %s.", self._job_id, reason)


class _LogTail:
    """`tail -f` to stderr, for a file that may not exist yet."""

    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def print_new_text(self) -> None:
        with suppress(FileNotFoundError), self._log.open("rb") as file:
            file.seek(self._offset)
            print(self._decoder.decode(file.read()), end="", file=sys.stderr, flush=True)
            self._offset = file.tell()


def _cancel(job_id: str, *, may_save: bool) -> None:
    flags = ["--batch", "--signal=TERM"] if may_save else []
    scancel = run_slurm("scancel", *flags, job_id)
    if scancel.returncode != 0:
        cause = scancel.stderr.strip()
        _log.warning("Job %s goes on, since scancel failed: %s. Ctrl-C tries to cancel it.", job_id, cause)
    elif may_save:
        _log.info("Asking job %s to save and stop. Ctrl-C again cancels it.", job_id)
    else:
        _log.info("Cancelled job %s.", job_id)


def _query_state(job_id: str) -> tuple[str, str] | None:
    """The job's state and the reason for it. None if the controller does not answer, which it may do later."""
    squeue = run_slurm("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T %r")
    if squeue.returncode != 0 and "Invalid job id" not in squeue.stderr:
        return None
    state, _, reason = squeue.stdout.strip().partition(" ")
    return state or _UNLISTED, reason


def _await_ending(folder: Path, job_id: str, state: str) -> dict[str, Any] | None:
    may_have_written = state in ("COMPLETED", "FAILED", _UNLISTED)
    deadline = time.monotonic() + (_FILE_DELAY_SECONDS if may_have_written else 0)
    while True:
        ending = _read_ending(folder, job_id)
        if ending is not None or time.monotonic() >= deadline:
            return ending
        time.sleep(_POLL_SECONDS)


def _read_ending(folder: Path, job_id: str) -> dict[str, Any] | None:
    """The job's results or its encoded error, once it has written either into its record."""
    with suppress(OSError, ValueError):
        record = json.loads((folder / f"{job_id}.json").read_bytes())
        ending: dict[str, Any] | None = record.get("ending")
        return ending
    return None
