"""The interface between the supervisor and an executor: an attempt, its group of workers, and its outcome."""

import signal
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Literal

import cloudpickle

from meshwright_cluster.errors import PreemptionError
from meshwright_cluster.workers.messages import Assignment, Event, Order, Raised

_SIGNAL_POLL_SECONDS = 0.1


class Group(ABC):
    """The workers of one attempt, once they have started. Their events go to `Attempt.emit`."""

    size: int

    @abstractmethod
    def send(self, order: Order) -> None:
        """Send an order to every worker."""

    @abstractmethod
    def stop(self, grace_seconds: float, *, graceful: bool) -> None:
        """End all workers, as `agent.stop_workers` does."""

    @abstractmethod
    def check_health(self) -> None:
        """Return when every host has answered, or its workers have been emitted as lost."""

    def can_grow(self) -> bool:
        """Whether a larger group could start now."""
        return False


@dataclass
class Outcome:
    """How an attempt has ended.

    Attributes:
        kind: "returned" if every worker did, "lost" if one died or hung, and otherwise the kind of `raised`.
        results: The pickled results, by rank.
        raised: The error.
        rank: The worker that raised it. None if it is no worker's.
        signal: The first signal that asked the supervisor to stop.
        has_saved: Whether the workers have saved a checkpoint.
    """

    kind: Literal["returned", "failure", "mistake", "stopped", "regrouping", "lost"]
    results: list[bytes] = field(default_factory=list)
    raised: Raised | None = None
    rank: int | None = None
    signal: int | None = None
    has_saved: bool = False

    @classmethod
    def lost(cls, message: str) -> "Outcome":
        return cls("lost", raised=Raised.of(PreemptionError(message)))

    def error(self) -> Exception:
        assert self.raised is not None
        return self.raised.to_exception(self.rank)

    def unwrap(self) -> list[Any]:
        """Give the results, or raise the error. A signal that simply ended the workers has its usual effect here."""
        if self.kind == "returned":
            return list(map(cloudpickle.loads, self.results))
        if self.signal is not None and self.kind in ("lost", "regrouping"):
            signal.raise_signal(self.signal)
        raise self.error()


class EarlySignalError(Exception):
    """A signal to stop came while no worker ran."""


@dataclass
class Attempt:
    """One start or restart of a run's workers: all that an executor needs to make a group.

    Attributes:
        assignment: What the workers run.
        environ: Variables that overrule the host's own.
        signals: Those that the supervisor has received. It keeps adding to this list.
        events: What the workers have reported, each with its rank.
    """

    assignment: Assignment
    environ: dict[str, str]
    signals: list[int]
    events: SimpleQueue[tuple[int, Event]] = field(default_factory=SimpleQueue)

    def emit(self, rank: int, event: Event) -> None:
        self.events.put((rank, event))

    def stop_signal(self) -> int | None:
        """The first signal that has asked to stop. SIGUSR1 only asks for a save."""
        return next((number for number in self.signals if number != signal.SIGUSR1), None)

    def pause(self, seconds: float = 0.0) -> None:
        """Sleep, or raise EarlySignalError. Whoever waits for a group calls this, so that a signal can end the wait."""
        deadline = time.monotonic() + seconds
        while self.stop_signal() is None:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                return
            time.sleep(min(remaining, _SIGNAL_POLL_SECONDS))
        raise EarlySignalError
