"""Follows one start of a group: relays its output and signals, detects a hang, and decides how it ended."""

import logging
import signal
import sys
import time
from contextlib import suppress
from queue import Empty

from meshwright.errors import listing
from meshwright_cluster.workers.groups import Group, Outcome, Start
from meshwright_cluster.workers.messages import Event, Lost, Output, Raised, Report, Returned, Suspended

# Seconds: between two looks, and for a death to show itself behind its peers' errors.
_LOOK = 0.1
_SETTLING = 0.3
# After one worker has returned, until the others are suspected of waiting for it.
_PATIENCE = 30.0
# How many times the limit a compiler may keep a whole process from answering.
_LENIENCE = 4

_log = logging.getLogger("meshwright.cluster")


class Watch:
    """`mark` goes before each captured line. `since` is when the former start was seen to end."""

    def __init__(self, start: Start, group: Group, hang_seconds: float, mark: str, since: float | None) -> None:
        self._start = start
        self._group = group
        self._hang_seconds = hang_seconds
        self._mark = mark
        self._since = since
        self._ends: dict[int, Returned | Raised | Lost] = {}
        self._reports: dict[int, tuple[float, Report]] = {}
        # Requests to save from before this start are not passed on, unless one to stop is among them.
        self._passed_on = len(start.signals) if set(start.signals) <= {signal.SIGUSR1} else 0
        self._has_offered = self._has_warned = False
        self._moved = self._last_end = time.monotonic()

    def outcome(self) -> Outcome:
        while len(self._ends) < self._group.size and not self._faults():
            self._take(_LOOK)
            if hang := self._hang():
                return Outcome.lost(hang)
            if not self._has_offered and self._group.can_grow():
                _log.info("More workers are free. The run will grow at its next checkpoint.")
                self._group.tell("grow")
                self._has_offered = True
            self._suspect_waiting()
        if self._faults() and not any(isinstance(end, Lost) for end in self._ends.values()):
            self._take(_SETTLING)
            self._group.call_roll()
            self._take(0)
        return self._verdict()

    def has_saved(self) -> bool:
        return any(report.has_saved for _, report in self._reports.values())

    def print_the_rest(self) -> None:
        with suppress(Empty):
            while True:
                if isinstance((item := self._start.events.get_nowait())[1], Output):
                    self._note(*item)

    def _faults(self) -> dict[int, Raised | Lost]:
        return {
            rank: end
            for rank, end in self._ends.items()
            if isinstance(end, Lost) or (isinstance(end, Raised) and end.kind != "regrouping")
        }

    def _verdict(self) -> Outcome:
        for rank, end in self._faults().items():
            if isinstance(end, Lost):  # Its peers' errors are then only those of a broken collective.
                return Outcome.lost(f"Worker {rank} {end.how}.")
        if raised := {rank: end for rank, end in self._ends.items() if isinstance(end, Raised)}:
            rank = min(raised, key=lambda each: (raised[each].kind == "regrouping", raised[each].moment))
            return Outcome(raised[rank].kind, raised=raised[rank], rank=rank)
        return Outcome("returned", [end.value for _, end in sorted(self._ends.items()) if isinstance(end, Returned)])

    def _take(self, seconds: float) -> None:
        """What comes in that time, and then what has piled up."""
        for number in self._start.signals[self._passed_on :]:
            self._group.tell(number)
            self._passed_on += 1
        events = self._start.events
        deadline = time.monotonic() + seconds
        with suppress(Empty):
            while (left := deadline - time.monotonic()) > 0:
                self._note(*events.get(timeout=left))
        for _ in range(events.qsize()):
            self._note(*events.get())

    def _note(self, rank: int, event: Event) -> None:
        now = time.monotonic()
        if isinstance(event, Output):
            with suppress(OSError):
                print(self._mark.format(rank) + event.line, file=getattr(sys, event.stream), flush=True)
        elif isinstance(event, Report):
            former = self._reports.get(rank, (0, event))[1]
            if rank not in self._ends and (event.is_excused or event.beats != former.beats):
                self._moved = now
            if event.beats and self._since is not None:
                _log.info("The work goes on, %.1f s after it stopped.", now - self._since)
                self._since = None
            self._reports[rank] = now, event
        elif isinstance(event, Suspended):
            _log.warning(
                "Worker %d is stopped by a signal or a debugger, and the run waits for it. "
                "On %s, `kill -CONT %d` lets it go on.",
                *(rank, event.host, event.pid),
            )
        elif rank not in self._ends:
            self._ends[rank], self._last_end = event, now

    def _hang(self) -> str | None:
        """Workers move in step, so one that is stuck stops all, and one that compiles or saves excuses all."""
        now = time.monotonic()
        limit = self._hang_seconds
        working = {rank: each for rank, each in sorted(self._reports.items()) if rank not in self._ends}
        if not any(report.is_watched for _, report in working.values()):
            self._moved = now
            return None
        # One that is frozen is excused by no other, and by its own last word only for a time.
        silences = [(now - heard) / (_LENIENCE if report.is_excused else 1) for heard, report in working.values()]
        if not limit or max(now - self._moved, *silences) <= limit:
            return None
        places: dict[str, list[str]] = {}
        for rank, (heard, report) in working.items():
            places.setdefault("silent" if now - heard > limit / 2 else f"in {report.place}", []).append(str(rank))
        where = "; ".join(f"{listing(ranks)} {place}" for place, ranks in places.items())
        return f"The workers hung for {limit:g} s (executor.hang_seconds): {where}."

    def _suspect_waiting(self) -> None:
        waiting = set(range(self._group.size)) - self._ends.keys()
        if self._ends and waiting and not self._has_warned and time.monotonic() - self._last_end > _PATIENCE:
            message = "Worker %d has returned, and worker %d has not. It may be waiting for it in a collective."
            _log.warning(message, min(self._ends), min(waiting))
            self._has_warned = True
