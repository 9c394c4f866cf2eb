"""Monitors one attempt's workers: relays their output and signals, detects a hang, and decides how it ended."""

import logging
import sys
import time
from contextlib import suppress
from queue import Empty
from typing import NamedTuple

from meshwright.errors import listing
from meshwright_cluster.workers.groups import Attempt, Group, Outcome
from meshwright_cluster.workers.messages import Event, Lost, Output, Raised, Report, Returned, Suspended

_POLL_SECONDS = 0.1
# The time for a worker's death to show itself behind the errors that it causes in the others.
_SETTLING_SECONDS = 0.3
# After one worker has returned, until the others are suspected of waiting for it.
_STRAGGLER_WARNING_SECONDS = 30.0
# For how many times `hang_seconds` a compiler may keep a whole process from reporting.
_EXCUSED_SILENCE_FACTOR = 4

_log = logging.getLogger("meshwright.cluster")


class _LastReport(NamedTuple):
    received_at: float
    report: Report


class GroupMonitor:
    """Follows a group's events until its outcome is known.

    Args:
        attempt: It has the events, and the signals to pass on.
        group: The workers.
        hang_seconds: The longest time without progress. 0 is no limit.
        line_prefix: Goes before each captured line, formatted with the rank.
        interrupted_at: When the previous attempt was seen to end, if this is a restart.
    """

    def __init__(
        self, attempt: Attempt, group: Group, hang_seconds: float, line_prefix: str, interrupted_at: float | None
    ) -> None:
        self._attempt = attempt
        self._group = group
        self._hang_seconds = hang_seconds
        self._line_prefix = line_prefix
        self._interrupted_at = interrupted_at
        self._endings: dict[int, Returned | Raised | Lost] = {}
        self._last_reports: dict[int, _LastReport] = {}
        # Requests to save from before this attempt are not passed on, unless one to stop is among them.
        signal_count = len(attempt.signals)
        self._forwarded_signals = signal_count if attempt.stop_signal() is None else 0
        self._has_offered_growth = False
        self._has_warned_of_straggler = False
        self._last_progress_at = self._last_ending_at = time.monotonic()

    def await_outcome(self) -> Outcome:
        while len(self._endings) < self._group.size and not self._has_fault():
            self._process_events(_POLL_SECONDS)
            if hang := self._detect_hang():
                return Outcome.lost(hang)
            self._offer_growth()
            self._warn_of_straggler()
        if self._has_fault() and not any(isinstance(ending, Lost) for ending in self._endings.values()):
            self._process_events(_SETTLING_SECONDS)
            self._group.check_health()
            self._process_events(0)
        return self._outcome()

    def has_saved(self) -> bool:
        return any(last.report.has_saved for last in self._last_reports.values())

    def print_remaining_output(self) -> None:
        with suppress(Empty):
            while True:
                rank, event = self._attempt.events.get_nowait()
                if isinstance(event, Output):
                    self._print(rank, event)

    def _has_fault(self) -> bool:
        return any(map(_is_fault, self._endings.values()))

    def _outcome(self) -> Outcome:
        for rank, ending in self._endings.items():
            if isinstance(ending, Lost):  # The other workers' errors are then only those of a broken collective.
                return Outcome.lost(f"Worker {rank} {ending.description}.")
        if raised := {rank: ending for rank, ending in self._endings.items() if isinstance(ending, Raised)}:
            # The earliest real error is the cause.
            rank = min(raised, key=lambda rank: (raised[rank].kind == "regrouping", raised[rank].raised_at))
            return Outcome(raised[rank].kind, raised=raised[rank], rank=rank)
        results = [ending.value for _, ending in sorted(self._endings.items()) if isinstance(ending, Returned)]
        return Outcome("returned", results)

    def _process_events(self, seconds: float) -> None:
        """Pass new signals on. Handle the events that come in that time, and then those that have piled up."""
        for number in self._attempt.signals[self._forwarded_signals :]:
            self._group.send(number)
            self._forwarded_signals += 1
        events = self._attempt.events
        deadline = time.monotonic() + seconds
        with suppress(Empty):
            while (remaining := deadline - time.monotonic()) > 0:
                self._handle(*events.get(timeout=remaining))
        for _ in range(events.qsize()):
            self._handle(*events.get())

    def _handle(self, rank: int, event: Event) -> None:
        if isinstance(event, Output):
            self._print(rank, event)
        elif isinstance(event, Report):
            self._record_report(rank, event)
        elif isinstance(event, Suspended):
            _log.warning(
                "Worker %d is stopped by a signal or a debugger, and the run waits for it. "
                "On %s, `kill -CONT %d` lets it go on.",
                rank,
                event.host,
                event.pid,
            )
        elif rank not in self._endings:
            self._endings[rank] = event
            self._last_ending_at = time.monotonic()

    def _print(self, rank: int, output: Output) -> None:
        with suppress(OSError):
            print(self._line_prefix.format(rank) + output.line, file=getattr(sys, output.stream), flush=True)

    def _record_report(self, rank: int, report: Report) -> None:
        now = time.monotonic()
        previous = self._last_reports.get(rank)
        has_new_beats = previous is not None and report.beats != previous.report.beats
        if rank not in self._endings and (report.is_excused or has_new_beats):
            self._last_progress_at = now
        if report.beats and self._interrupted_at is not None:
            _log.info("The work goes on, %.1f s after it stopped.", now - self._interrupted_at)
            self._interrupted_at = None
        self._last_reports[rank] = _LastReport(now, report)

    def _detect_hang(self) -> str | None:
        """Workers move in step, so one that is stuck stops all, and one that compiles or saves excuses all."""
        now = time.monotonic()
        working = {rank: last for rank, last in sorted(self._last_reports.items()) if rank not in self._endings}
        if not any(last.report.is_watched for last in working.values()):
            self._last_progress_at = now
            return None
        # One that is frozen is excused by no other, and by its own last report only for a time.
        silences = [_counted_silence(last, now) for last in working.values()]
        stalled_seconds = max(now - self._last_progress_at, *silences)
        if not self._hang_seconds or stalled_seconds <= self._hang_seconds:
            return None
        return self._describe_hang(working, now)

    def _describe_hang(self, working: dict[int, _LastReport], now: float) -> str:
        ranks_by_location: dict[str, list[str]] = {}
        for rank, last in working.items():
            is_silent = now - last.received_at > self._hang_seconds / 2
            location = "silent" if is_silent else f"in {last.report.location}"
            ranks_by_location.setdefault(location, []).append(str(rank))
        locations = "; ".join(f"{listing(ranks)} {location}" for location, ranks in ranks_by_location.items())
        return f"The workers hung for {self._hang_seconds:g} s (executor.hang_seconds): {locations}."

    def _offer_growth(self) -> None:
        if not self._has_offered_growth and self._group.can_grow():
            _log.info("More workers are free. The run will grow at its next checkpoint.")
            self._group.send("grow")
            self._has_offered_growth = True

    def _warn_of_straggler(self) -> None:
        running = set(range(self._group.size)) - self._endings.keys()
        if self._has_warned_of_straggler or not self._endings or not running:
            return
        if time.monotonic() - self._last_ending_at > _STRAGGLER_WARNING_SECONDS:
            message = "Worker %d has returned, and worker %d has not. It may be waiting for it in a collective."
            _log.warning(message, min(self._endings), min(running))
            self._has_warned_of_straggler = True


def _is_fault(ending: Returned | Raised | Lost) -> bool:
    return isinstance(ending, Lost) or (isinstance(ending, Raised) and ending.kind != "regrouping")


def _counted_silence(last: _LastReport, now: float) -> float:
    seconds = now - last.received_at
    return seconds / _EXCUSED_SILENCE_FACTOR if last.report.is_excused else seconds
