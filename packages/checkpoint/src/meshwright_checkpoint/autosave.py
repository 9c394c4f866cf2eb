"""`Autosave`: saves a loop's state at intervals, on a signal, and when it fails."""

import logging
import operator
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from meshwright import MeshwrightError, UsageError
from meshwright.arrays import framework_of
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright_checkpoint.errors import SaveError, SignalError
from meshwright_checkpoint.folder import as_step, list_step
from meshwright_checkpoint.saving import AFTER_FAILURE, PATIENCE
from meshwright_checkpoint.signals import STOPPING, Signals
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.kinds import check_mutable
from meshwright_checkpoint.storage import reason
from meshwright_checkpoint.store import Store

# Seconds: the least after which a step is overdue, and the longest between two looks for a failed process.
_OVERDUE = 1.0
_LOOKS = 4.0
_log = logging.getLogger("meshwright.checkpoint")


@dataclass(frozen=True)
class _Mark:
    step: int
    snapshot: Snapshot
    metrics: dict[str, float]
    time: float


class Autosave:
    """A context around a loop, which calls `finished` after each step. Restore the state before it.

    It saves `every` so many steps, when so many `minutes` have passed since the last save, and at its end. SIGUSR1
    saves at the end of the step. SIGTERM and SIGINT do, and then raise `SignalError` in all processes. An exception
    saves the last finished step, unless the next one has begun to change the weights. When `finished` is about to
    save, it calls `before_save` in all processes, which may bring the state up to date.
    """

    def __init__(
        self,
        store: Store,
        state: Any,
        *,
        every: int | None = None,
        minutes: float | None = None,
        before_save: Callable[[], None] | None = None,
    ) -> None:
        if every is not None and (type(every) is not int or every < 1):
            raise UsageError(f"every must be a whole number of steps from 1, or None, not {every!r}.")
        if minutes is not None and not (isinstance(minutes, int | float) and minutes > 0):
            raise UsageError(f"minutes must be a positive number, or None, not {minutes!r}.")
        check_mutable(state)
        self._store = store
        self._state = state
        self._every = every
        self._minutes = minutes
        self._before_save = before_save
        self._signals: Signals | None = None

    def __enter__(self) -> Self:
        self._saver = saver = self._store._claimed()
        saver.begin()
        if self._store._restored is not None:
            saver.check_order(self._store._restored)
        # What cannot be saved is refused now, and not hours later.
        self._first_arrays = [weakref.ref(x) for x in _immutable_arrays(self._store._snapshot(self._state))]
        self._mark: _Mark | None = None
        self._saved_at = self._step_began = time.monotonic()
        self._step_seconds = 0.0
        self._rescuing = threading.Lock()
        self._was_rescued = False
        self._ended = threading.Event()
        if saver.peers.size > 1:
            threading.Thread(target=self._watch, args=(self._ended,), daemon=True).start()
        heartbeat_state.is_watched = True
        self._signals = Signals(speaks=not saver.peers.rank)
        return self

    def mark(self, step: int, metrics: Mapping[str, float | None] | None = None) -> None:
        """Note the state as that after `step` steps, for an exception in what precedes `finished`, like evaluation."""
        if self._signals is None:
            raise UsageError("Use an Autosave in a `with` block.")
        step = as_step(step)
        now = time.monotonic()
        if self._mark is None or self._mark.step != step:
            self._step_seconds = now - self._step_began
            self._step_began = now
        self._mark = _Mark(step, self._store._snapshot(self._state, held=True), self._store._numbers(metrics), now)

    def finished(self, step: int, metrics: Mapping[str, float | None] | None = None, *, save: bool = False) -> None:
        """The end of a step, in every process. With `save`, in any of them, it is saved whatever the interval."""
        self.mark(step, metrics)
        saver = self._saver
        mark = self._mark
        assert self._signals is not None
        assert mark is not None
        if mark.step != self._store._restored:
            heartbeat()
        saver.wait(only_if_done=True)
        is_late = self._minutes is not None and mark.time - self._saved_at >= 60 * self._minutes
        is_due = save or is_late or (self._every is not None and mark.step % self._every == 0)
        is_due = is_due and not saver.has(mark.step, mark.metrics)
        asked = saver.peers.exchange([*self._signals.take(), *["due"] * is_due] or None)
        if not (reasons := {each for own in asked for each in own or ()}):
            return
        if "due" in reasons or mark.step != saver.newest:
            if self._before_save is not None:
                self._before_save()
                self._mark = mark = replace(mark, snapshot=self._store._snapshot(self._state, held=True))
            self._save(mark)
        if signals := sorted(reasons - {"due"}):
            saver.wait()
            if stopping := [name for name in signals if name in STOPPING]:
                raise SignalError(f"Interrupted by {stopping[0]}. Step {mark.step} is saved in {self._store.folder}.")
            self._say(logging.INFO, f"{signals[0]}: step {mark.step} is saved, and the run goes on.")
        if "due" in reasons:
            saver.make_way()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._signals is not None
        try:
            if error is None:
                self._save_last()
            elif isinstance(error, Exception) and not isinstance(error, SaveError | SignalError):
                self._rescue(aside=False)
        finally:
            self._ended.set()
            heartbeat_state.is_watched = False
            self._mark = None
            signals = self._signals
            self._signals = None
            signals.close(passes_on=error is None)

    def _check_progress(self, mark: _Mark) -> None:
        first = [ref() for ref in self._first_arrays]
        now = _immutable_arrays(mark.snapshot)
        has_trained = mark.step > (self._store._restored or 0)
        if has_trained and now and len(now) == len(first) and all(map(operator.is_, now, first)):
            raise UsageError(
                f"After step {mark.step}, the state has the JAX arrays that it began with. Put each step's results "
                "into the dict that Autosave was given, as with state.update(...)."
            )

    def _save(self, mark: _Mark) -> None:
        self._check_progress(mark)
        self._saver.save(mark.step, mark.snapshot, mark.metrics, background=self._store._background)
        self._saved_at = time.monotonic()
        self._first_arrays = []
        self._store._restored = None

    def _save_last(self) -> None:
        saver = self._saver
        mark = self._mark
        saver.wait()
        if mark is not None and mark.step != saver.newest:
            if all(saver.peers.exchange(mark.snapshot.is_intact())):
                self._save(mark)
                saver.wait()
            else:
                self._say(logging.WARNING, f"Step {mark.step} was not saved, since the state has changed after it.")

    def _rescue(self, *, aside: bool) -> None:
        """Once, by whichever thread comes first. Whatever goes wrong here must not hide the failure that led to it."""
        with self._rescuing:
            saver = self._saver
            mark = self._mark
            if self._was_rescued or mark is None:
                return
            self._was_rescued = True
            saver.patience = AFTER_FAILURE + 3 * self._step_seconds
            try:
                try:
                    saver.wait()
                except SaveError as failure:
                    self._say(logging.WARNING, str(failure))
                if mark.step == saver.newest:
                    return
                aside = aside or saver.peers.size > 1
                mark.snapshot.note_failure(aside=aside)
                self._check_progress(mark)
                if not mark.snapshot.is_intact():
                    raise SaveError(f"The step after {mark.step} had begun to change the weights")
                saver.rescue(mark.step, mark.snapshot, mark.metrics, aside=aside)
                self._say(logging.WARNING, f"The last finished step, {mark.step}, is saved in {self._store.folder}.")
            except Exception as failure:
                _log.warning("No step was saved after the error. %s.", reason(failure))
            finally:
                saver.patience = PATIENCE

    def _watch(self, ended: threading.Event) -> None:
        """A process that fails starts to save. This one may be waiting for it in a collective, and must join in."""
        pause = _OVERDUE / 4
        while not ended.wait(pause):
            mark = self._mark
            pause = _OVERDUE / 4
            if mark is None or (waited := time.monotonic() - mark.time) < max(_OVERDUE, 2 * self._step_seconds):
                continue
            pause = min(_LOOKS, waited / 4)
            with suppress(MeshwrightError):
                if any(self._saver.rescue_token in name for name in list_step(self._saver.storage, mark.step).sizes):
                    self._rescue(aside=True)
                    return

    def _say(self, level: int, message: str) -> None:
        if not self._saver.peers.rank:
            _log.log(level, "%s", message)


def _immutable_arrays(snapshot: Snapshot) -> list[Any]:
    """A state's arrays, if all are JAX's. Then a step that replaces none of them has not reached the state."""
    snapshot.complete()
    shared = [entry.value for entry in snapshot.entries if entry.writer != "each"]
    return shared if all(framework_of(x) == "jax" for x in shared) else []
