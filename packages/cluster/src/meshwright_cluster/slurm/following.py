"""Submits a job, shows its output, and brings back how it ended."""

import builtins
import codecs
import json
import logging
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.errors import StoppedError
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.signals import handling
from meshwright_cluster.slurm.scripts import Job

_ENDED = {
    "BOOT_FAIL",
    "CANCELLED",
    "COMPLETED",
    "DEADLINE",
    "FAILED",
    "NODE_FAIL",
    "OUT_OF_MEMORY",
    "PREEMPTED",
    "TIMEOUT",
}
#: The errors that arrive as what they were, beside Python's own. The nearest comes first.
ERRORS = (PreemptionError, StoppedError, UsageError, MeshwrightError)
# Seconds: between two looks at the log, at most between two questions to SLURM, and for a file to appear here.
_LOOK = 0.2
_ASKING = 30.0
_APPEARING = 5.0
# Seconds before each new try at a question that SLURM has not answered.
_RETRIES = (0.5, 2.0)
_log = logging.getLogger("meshwright.cluster")


def slurm(*command: str, text: str = "") -> subprocess.CompletedProcess[str]:
    """Without the variables of a job around this process, or those that would overrule a script or filter a list."""
    kept = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
    options = [name.upper().replace("-", "_") for name in re.findall(r"(?m)^#SBATCH --([a-z-]+)", text)]
    dropped = (
        "SLURM_",
        "SQUEUE_",
        "SCANCEL_",
        *(f"SBATCH_{name}" for name in (*options, "ERROR", "NO_REQUEUE", "WAIT")),
    )
    environ = {key: value for key, value in os.environ.items() if key in kept or not key.startswith(dropped)}
    try:
        # In a session of its own, so that Ctrl-C cannot lose the id of a job that was submitted.
        return subprocess.run(command, input=text, env=environ, capture_output=True, text=True, start_new_session=True)
    except FileNotFoundError:
        raise UsageError(
            f"SLURM's {command[0]} is not installed here. Run this on a login node, or see --dry-run."
        ) from None


def submit_and_follow(job: Job) -> list[Any]:
    signals: list[int] = []
    with handling((signal.SIGINT, signal.SIGTERM), signals.append):
        if (number := _queued(job)) is not None:
            _log.info("This run is job %s already.", number)
        else:
            _log.info("Submitted job %s.", number := _submit(job))
        _log.info(
            "Its output is in %s. Ctrl-C saves and stops it. If the terminal closes, it goes on.",
            job.folder / f"{number}.log",
        )
        state = _follow(number, job.folder / f"{number}.log", signals)
    deadline = time.monotonic() + _APPEARING * (state in ("COMPLETED", "FAILED", "ENDED"))
    while (ending := _ending(job.folder, number)) is None and time.monotonic() < deadline:
        time.sleep(_LOOK)
    if ending is not None and "results" in ending:
        return list(ending["results"])
    if signals and (ending is None or ending["type"] == PreemptionError.__name__):
        signal.raise_signal(signals[0])
    if ending is None:
        raise MeshwrightError(f"Job {number} has no result, and SLURM calls it {state}. See {job.folder / number}.log.")
    raise _rebuilt(ending)


def _queued(job: Job) -> str | None:
    """The id under which it waits or runs. Without an answer, a second job might train into the first one's folder."""
    for pause in (0, *_RETRIES):
        time.sleep(pause)
        done = slurm("squeue", "--noheader", "--me", f"--name={job.name}", "--format=%i")
        if not done.returncode:
            return next(iter(done.stdout.split()), None)
    raise MeshwrightError(
        "SLURM does not say whether this run is a job already, so none is submitted. "
        f"Run the same command again when squeue works:\n{done.stderr.strip()}"
    )


def _submit(job: Job) -> str:
    try:
        job.folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{job.folder} cannot be made: {error.strerror}. Set executor.folder.") from None
    if (done := slurm("sbatch", "--parsable", text=job.script)).returncode:
        raise UsageError(f"SLURM refuses the job. Change [executor] to suit it:\n{done.stderr.strip()}")
    print(done.stderr, end="", file=sys.stderr)
    return done.stdout.split()[-1].partition(";")[0]


def _follow(number: str, log: Path, signals: list[int]) -> str:
    """Until the job has ended. Returns its last state."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    shown = 0
    handled = 0
    state = ""
    told = ""
    ask_at = 0.0
    pause = _LOOK
    is_ending = False
    was_answered = True
    while True:
        if handled < len(signals) or time.monotonic() >= ask_at:
            answer = _state(number)
            if answer is None and was_answered:
                _log.warning("squeue does not answer. Job %s is not affected, and is still followed.", number)
            was_answered = answer is not None
            state, reason = answer or (state, "")
            ask_at = time.monotonic() + pause
            pause = min(1.3 * pause, _ASKING)
            if state == "PENDING" and reason not in ("", "None", told):
                _log.info("Job %s is waiting: %s.", number, told := reason)
        if handled < len(signals):
            handled = len(signals)
            ask_at = 0.0
            pause = _LOOK
            _cancel(number, may_save=handled == 1 and state in ("RUNNING", ""))
        with suppress(FileNotFoundError), log.open("rb") as file:
            file.seek(shown)
            print(decoder.decode(file.read()), end="", file=sys.stderr, flush=True)
            shown = file.tell()
        if state in (*_ENDED, "ENDED"):
            return state
        time.sleep(_LOOK)
        if not is_ending and (is_ending := _ending(log.parent, number) is not None):
            ask_at = 0.0
            pause = _LOOK


def _cancel(number: str, *, may_save: bool) -> None:
    done = slurm("scancel", *(("--batch", "--signal=TERM") if may_save else ()), number)
    if done.returncode:
        _log.warning(
            "Job %s goes on, since scancel failed: %s. Ctrl-C tries to cancel it.", number, done.stderr.strip()
        )
    elif may_save:
        _log.info("Asking job %s to save and stop. Ctrl-C again cancels it.", number)
    else:
        _log.info("Cancelled job %s.", number)


def _state(number: str) -> tuple[str, str] | None:
    """And the reason for it. None if the controller does not answer, which it may do later."""
    done = slurm("squeue", "--noheader", "--states=all", f"--jobs={number}", "--format=%T %r")
    if done.returncode and "Invalid job id" not in done.stderr:
        return None
    state, _, reason = done.stdout.strip().partition(" ")
    return state or "ENDED", reason


def _ending(folder: Path, number: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        ending: dict[str, Any] | None = json.loads((folder / f"{number}.json").read_bytes()).get("ending")
        return ending
    return None


def _rebuilt(ending: dict[str, Any]) -> Exception:
    kind = next((each for each in ERRORS if each.__name__ == ending["type"]), getattr(builtins, ending["type"], None))
    error: Exception = RuntimeError(f"{ending['type']}: {ending['text']}")
    if isinstance(kind, type) and issubclass(kind, Exception):
        with suppress(TypeError):
            error = kind(ending["text"])
    for note in ending["notes"]:
        error.add_note(note)
    return error
