"""Runs reward functions in a process of their own, so that one which hangs or crashes cannot take the run with it."""

import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from multiprocessing.connection import Pipe
from tempfile import TemporaryFile
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import escape_controls
from meshwright_train.finetune.objectives.rewards import RewardOptions
from meshwright_train.finetune.rewards.functions import Sample, Scores, TrainerState

_WORKER = "import sys, meshwright_train.finetune.rewards.worker as worker; worker.main(*map(int, sys.argv[1:]))"
_POLL_SECONDS = 1.0
_STANDARD_ERROR = 2


class _CallError(Exception):
    """A call gave no scores."""

    def __init__(self, reason: str, *, is_timeout: bool = False) -> None:
        super().__init__(reason)
        self.is_timeout = is_timeout


class RewardProcess:
    """Loads and checks the rewards at once. Close it when it is no longer needed.

    Args:
        rewards: By their labels, those that are no models.
        columns: The names of the rows' columns.
        max_new_tokens: The most tokens of an answer.
        seconds: The timeout of a call.
    """

    def __init__(
        self, rewards: dict[str, RewardOptions], columns: Collection[str], max_new_tokens: int, seconds: float
    ) -> None:
        self._labels = list(rewards)
        self._setup = list(rewards.values()), list(columns), max_new_tokens, seconds
        self._seconds = seconds
        self._process: subprocess.Popen[bytes] | None = None
        self._start(lambda: None)

    def score(
        self, label: str, groups: Sequence[tuple[str, list[Sample]]], state: TrainerState, on_wait: Callable[[], Any]
    ) -> Scores:
        """One reward's scores for all the samples, from one call, as in TRL.

        Args:
            label: Which reward.
            groups: The place of each row in its file, with its samples.
            state: How far the run is.
            on_wait: Called about once a second, until there is a result.

        Raises:
            UsageError: If it raises, hangs, crashes or is not finite. The message has the row.
        """
        samples = [sample for _, group in groups for sample in group]
        try:
            scores = self._call(label, samples, state, on_wait)
        except _CallError as error:
            raise self._blame_a_row(label, groups, state, on_wait, error) from None
        places = [where for where, group in groups for _ in group]
        for where, sample, value in zip(places, samples, scores.values, strict=True):
            if value is not None and not math.isfinite(value):
                reason = f"it gives no finite number for {sample.text!r:.200}. None would leave an answer out"
                raise _failure(label, where, reason)
        return scores

    def close(self) -> None:
        """End the process, and all that its functions have started."""
        if self._process is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process = None
        self._connection.close()
        self._stack_file.close()

    def _start(self, on_wait: Callable[[], Any]) -> None:
        self._connection, child_connection = Pipe()
        self._stack_file = TemporaryFile()  # noqa: SIM115
        descriptors = child_connection.fileno(), self._stack_file.fileno()
        with child_connection:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _WORKER, *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=descriptors,
                start_new_session=True,
            )
        try:
            problem = self._ask(self._setup, on_wait)
        except _CallError as error:
            problem = f"The rewards cannot be loaded: {error}. Mend their files."
        except BaseException:
            self.close()
            raise
        if problem is not None:
            self.close()
            raise UsageError(escape_controls(problem))

    def _call(self, label: str, samples: list[Sample], state: TrainerState, on_wait: Callable[[], Any]) -> Scores:
        if self._process is None:
            self._start(on_wait)
        reply = self._ask((self._labels.index(label), samples, state), on_wait)
        if not isinstance(reply, Scores):
            raise _CallError(reply)
        return reply

    def _ask(self, request: Any, on_wait: Callable[[], Any]) -> Any:
        assert self._process is not None
        with suppress(EOFError, ConnectionError):
            self._connection.send(request)
            # A process that the function has forked may keep the connection open.
            while not self._connection.poll(_POLL_SECONDS) and self._process.poll() is None:
                on_wait()
            if self._connection.poll():
                return self._connection.recv()
        self._stack_file.seek(0)
        stack = self._stack_file.read().decode(errors="replace")
        process = self._process
        self.close()
        if not stack:
            raise _CallError(f"its process ended with status {process.returncode}")
        frames = re.findall(r'File "(.*)", line (\d+)', stack)
        own_files = {(options.name or "").rpartition(":")[0] for options in self._setup[0]}
        place = next((f", at line {line} of {file}" for file, line in frames if file in own_files), "")
        raise _CallError(f"it hangs for objective.reward_seconds = {self._seconds:g}{place}", is_timeout=True)

    def _blame_a_row(
        self,
        label: str,
        groups: Sequence[tuple[str, list[Sample]]],
        state: TrainerState,
        on_wait: Callable[[], Any],
        error: _CallError,
    ) -> UsageError:
        """Call it again for one row at a time, for about as long as one call may take."""
        if len(groups) == 1:
            return _failure(label, groups[0][0], str(error))
        if self._process is None:
            self._start(on_wait)
        deadline = time.monotonic() + self._seconds
        for where, samples in groups:
            if time.monotonic() > deadline:
                break
            try:
                self._call(label, samples, state, on_wait)
            except _CallError as own_error:
                return _failure(label, where, str(own_error))
        advice = ". If it is only slow, raise that" if error.is_timeout else ""
        return _failure(label, f"{len(groups)} rows together, of which the first is {groups[0][0]}", f"{error}{advice}")


def _failure(label: str, where: str, reason: str) -> UsageError:
    problem = f"The reward {label} fails on the answers to {where}: {reason}. Mend it, and run the same command again."
    return UsageError(escape_controls(problem))
