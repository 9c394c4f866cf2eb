"""Watches a group of workers, and starts it again within its budgets. Each executor only says how a group is made."""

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
from meshwright_cluster.signals import handling
from meshwright_cluster.workers.groups import EarlySignalError, Group, Outcome, Start
from meshwright_cluster.workers.messages import Assignment
from meshwright_cluster.workers.watching import Watch

# Seconds for workers to exit: after their work, after an error, and when one is lost, so that no more can be saved.
_LEAVING = 30.0
_GRACE = 5.0
_AFTER_LOSS = 0.5
# The back-off doubles this often, and begins again after a start that lasted so long.
_DOUBLINGS = 6
_STEADY = 600.0
_log = logging.getLogger("meshwright.cluster")


@dataclass
class Spent:
    """What a run has used of its budgets."""

    preemptions: int = 0
    failures: int = 0
    starts: int = 0


@dataclass
class Supervisor:
    """`make` may raise PreemptionError. `mark` goes before each captured line.

    `translate` maps a signal that arrives to the one that the workers get.
    """

    options: Supervised
    make: Callable[[Start], AbstractContextManager[Group]]
    mark: str = "[rank {}] "
    spent: Spent = field(default_factory=Spent)
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    translate: Callable[[int], int] = int
    on_start: Callable[[], None] = lambda: None

    def supervise(self, assignment: Assignment) -> Outcome:
        if assignment.cache is None and (self.options.preemptions or self.options.failures):
            assignment = replace(assignment, cache=self.run)
        pause = 0.0
        in_a_row = 0
        ended = None
        with self._noting_signals() as signals:
            while True:
                environ = self.options.environment | {RUN: self.run, ATTEMPT: str(self.spent.starts)}
                self.spent.starts += 1
                self.on_start()
                began = time.monotonic()
                start = Start(assignment, environ, signals)
                outcome, ended = self._attempt(start, pause, ended)
                outcome.signal = next((number for number in signals if number != signal.SIGUSR1), None)
                if outcome.signal is not None or outcome.kind in ("returned", "mistake"):
                    return outcome
                if outcome.kind == "regrouping":
                    pause = 0.0
                    ended = None
                    continue
                in_a_row = in_a_row + 1 if time.monotonic() - began < _STEADY else 1
                pause = self.options.backoff_seconds * 2 ** min(in_a_row - 1, _DOUBLINGS)
                if not self._spend(outcome, pause):
                    return outcome

    def _attempt(self, start: Start, pause: float, since: float | None) -> tuple[Outcome, float]:
        """How it ended, and when that was seen."""
        try:
            start.pause(pause)
            with self.make(start) as group:
                watch = Watch(start, group, self.options.hang_seconds, self.mark, since)
                grace = _GRACE
                gently = False
                try:
                    outcome = replace(watch.outcome(), has_saved=watch.has_saved())
                    seen = time.monotonic()
                    gently = outcome.kind in ("returned", "regrouping")
                    if gently:
                        grace = _LEAVING
                    elif outcome.kind == "lost" and not start.signals:
                        grace = _AFTER_LOSS
                finally:
                    group.stop(grace, gently=gently)
                    watch.print_the_rest()
                return outcome, seen
        except EarlySignalError:
            return Outcome.lost("A signal came before the workers had started."), time.monotonic()
        except PreemptionError as error:
            return Outcome.lost(str(error)), time.monotonic()

    def _spend(self, outcome: Outcome, pause: float) -> bool:
        """Whether the budget allows another start. Workers that another's signal has stopped count as preempted."""
        budget = "failures" if outcome.kind == "failure" else "preemptions"
        spent = getattr(self.spent, budget) + 1
        most = getattr(self.options, budget)
        if spent > most:
            if most:
                _log.warning("executor.%s = %d is spent, so the workers are not started again.", budget, most)
            return False
        setattr(self.spent, budget, spent)
        assert outcome.raised is not None
        lead = (
            f"Worker {outcome.rank} failed:\n{outcome.raised.trace}" if budget == "failures" else f"{outcome.error()} "
        )
        _log.warning("%sStarting again in %g s (%d of %d %s).", lead, pause, spent, most, budget)
        return True

    @contextmanager
    def _noting_signals(self) -> Iterator[list[int]]:
        """Workers that handle a signal, to save a checkpoint, get all the time they need, or until a second Ctrl-C."""
        signals: list[int] = []

        def note(number: int) -> None:
            if number == signal.SIGINT and number in signals:
                raise KeyboardInterrupt
            signals.append(self.translate(number))

        with handling((signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), note):
            yield signals
