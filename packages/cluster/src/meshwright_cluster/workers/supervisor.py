"""Fault tolerance: restarts a group of workers within its budgets. Each executor only says how a group is started."""

import logging
import secrets
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace

from meshwright.runtime.heartbeats import ATTEMPT, RUN
from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.options import Supervised
from meshwright_cluster.signals import handling_signals
from meshwright_cluster.workers.groups import Attempt, EarlySignalError, Group, Outcome
from meshwright_cluster.workers.messages import Assignment
from meshwright_cluster.workers.monitor import GroupMonitor

# The time for workers to exit: after their work, after an error, and when one is lost, so that no more can be saved.
_GRACE_AFTER_WORK_SECONDS = 30.0
_GRACE_AFTER_ERROR_SECONDS = 5.0
_GRACE_AFTER_LOSS_SECONDS = 0.5
_MAX_BACKOFF_DOUBLINGS = 6
# After an attempt that has lasted this long, the back-off begins again.
_BACKOFF_RESET_SECONDS = 600.0
_log = logging.getLogger("meshwright.cluster")


@dataclass
class Spent:
    """What a run has used of its budgets, and how many attempts it has started. A SLURM job stores it."""

    preemptions: int = 0
    failures: int = 0
    starts: int = 0


@dataclass
class Supervisor:
    """Runs attempts until one succeeds, or a budget is spent.

    Attributes:
        options: The executor, for its budgets and limits.
        start_group: Starts an attempt's workers, and frees their resources at its exit. It may raise PreemptionError.
        line_prefix: Goes before each captured line, formatted with the rank.
        spent: Updated in place.
        run_id: Tells the workers which run they belong to.
        translate_signal: Maps a signal that arrives to the one that the workers get.
        on_attempt: Called before each attempt, once it is counted.
    """

    options: Supervised
    start_group: Callable[[Attempt], AbstractContextManager[Group]]
    line_prefix: str = "[rank {}] "
    spent: Spent = field(default_factory=Spent)
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    translate_signal: Callable[[int], int] = int
    on_attempt: Callable[[], None] = lambda: None

    def supervise(self, assignment: Assignment) -> Outcome:
        """Return the last attempt's outcome."""
        if assignment.cache is None and (self.options.preemptions or self.options.failures):
            assignment = replace(assignment, cache=self.run_id)
        backoff_seconds = 0.0
        failures_in_a_row = 0
        interrupted_at = None
        with self._recording_signals() as signals:
            while True:
                environ = self.options.environment | {RUN: self.run_id, ATTEMPT: str(self.spent.starts)}
                self.spent.starts += 1
                self.on_attempt()
                began_at = time.monotonic()
                attempt = Attempt(assignment, environ, signals)
                outcome, interrupted_at = self._run_attempt(attempt, backoff_seconds, interrupted_at)
                outcome.signal = attempt.stop_signal()
                if outcome.signal is not None or outcome.kind in ("returned", "mistake"):
                    return outcome
                if outcome.kind == "regrouping":
                    backoff_seconds = 0.0
                    interrupted_at = None
                    continue
                if time.monotonic() - began_at >= _BACKOFF_RESET_SECONDS:
                    failures_in_a_row = 0
                backoff_seconds = self.options.backoff_seconds * 2 ** min(failures_in_a_row, _MAX_BACKOFF_DOUBLINGS)
                failures_in_a_row += 1
                if not self._spend_restart(outcome, backoff_seconds):
                    return outcome

    def _run_attempt(
        self, attempt: Attempt, delay_seconds: float, interrupted_at: float | None
    ) -> tuple[Outcome, float]:
        """Return how it ended, and when that was seen."""
        try:
            attempt.pause(delay_seconds)
            with self.start_group(attempt) as group:
                monitor = GroupMonitor(attempt, group, self.options.hang_seconds, self.line_prefix, interrupted_at)
                grace_seconds = _GRACE_AFTER_ERROR_SECONDS
                graceful = False
                try:
                    outcome = monitor.await_outcome()
                    outcome.has_saved = monitor.has_saved()
                    ended_at = time.monotonic()
                    graceful = outcome.kind in ("returned", "regrouping")
                    if graceful:
                        grace_seconds = _GRACE_AFTER_WORK_SECONDS
                    elif outcome.kind == "lost" and not attempt.signals:
                        grace_seconds = _GRACE_AFTER_LOSS_SECONDS
                finally:
                    group.stop(grace_seconds, graceful=graceful)
                    monitor.print_remaining_output()
                return outcome, ended_at
        except EarlySignalError:
            return Outcome.lost("A signal came before the workers had started."), time.monotonic()
        except PreemptionError as error:
            return Outcome.lost(str(error)), time.monotonic()

    def _spend_restart(self, outcome: Outcome, backoff_seconds: float) -> bool:
        """Count a restart, or return False if none is left. A stop by somebody else's signal is a preemption."""
        budget = "failures" if outcome.kind == "failure" else "preemptions"
        count = getattr(self.spent, budget) + 1
        limit = getattr(self.options, budget)
        if count > limit:
            if limit:
                _log.warning("executor.%s = %d is spent, so the workers are not started again.", budget, limit)
            return False
        setattr(self.spent, budget, count)
        assert outcome.raised is not None
        if outcome.kind == "failure":
            cause = f"Worker {outcome.rank} failed:\n{outcome.raised.trace}"
        else:
            cause = f"{outcome.error()} "
        _log.warning("%sStarting again in %g s (%d of %d %s).", cause, backoff_seconds, count, limit, budget)
        return True

    @contextmanager
    def _recording_signals(self) -> Iterator[list[int]]:
        """Workers that handle a signal, to save a checkpoint, get all the time they need, or until a second Ctrl-C."""
        signals: list[int] = []

        def record(number: int) -> None:
            if number == signal.SIGINT and number in signals:
                raise KeyboardInterrupt
            signals.append(self.translate_signal(number))

        with handling_signals((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), record):
            yield signals
