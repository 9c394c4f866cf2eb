"""`Autosave`: saves a training loop's state at intervals, on a signal, and when the loop fails."""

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
from meshwright_checkpoint.folder import as_step, scan_step
from meshwright_checkpoint.saving import FAILURE_TIMEOUT_SECONDS, SAVE_TIMEOUT_SECONDS
from meshwright_checkpoint.signals import STOP_SIGNALS, SignalRecorder
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.state.kinds import check_mutable
from meshwright_checkpoint.storage import reason
from meshwright_checkpoint.store import Store

# A step is overdue after twice the last one's time, and at least this. Then another rank may have failed.
_MIN_OVERDUE_SECONDS = 1.0
_MAX_POLL_SECONDS = 4.0
# The reason for a save that no signal has asked for.
_DUE = "due"
_log = logging.getLogger("meshwright.checkpoint")


@dataclass(frozen=True)
class _Mark:
    """The state after a finished step, which can be saved for as long as its snapshot is intact."""

    step: int
    snapshot: Snapshot
    metrics: dict[str, float]
    time: float


class Autosave:
    """Automatic checkpointing for a training loop: at intervals, on a signal, on an exception, and at the end.

    Restore the state first. Then use it as a context manager around the loop, which calls `finished` after each step.

    SIGUSR1 saves at the end of the step. SIGTERM and SIGINT do too, and then raise `SignalError` in all processes. An
    exception saves the last finished step, unless the next one has begun to change the weights.

    Args:
        store: The store to save to.
        state: The mutable state that the loop updates, such as a dict with the model and the optimizer.
        every: Save at each multiple of this many steps.
        minutes: Save when this many minutes have passed since the last save.
        before_save: Called in all processes when `finished` is about to save. It may bring the state up to date.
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
        self._signals: SignalRecorder | None = None

    def __enter__(self) -> Self:
        self._saver = self._store._ensure_saver()
        self._saver.begin()
        if self._store._restored_step is not None:
            self._saver.check_order(self._store._restored_step)
        # This snapshot also refuses what cannot be saved now, and not hours later.
        snapshot = self._store._snapshot(self._state)
        self._initial_arrays = [weakref.ref(x) for x in _immutable_arrays(snapshot)]
        self._mark: _Mark | None = None
        self._saved_at = self._step_began_at = time.monotonic()
        self._step_seconds = 0.0
        self._rescue_lock = threading.Lock()
        self._has_tried_rescue = False
        self._exited = threading.Event()
        process_group = self._saver.process_group
        if process_group.size > 1:
            threading.Thread(target=self._watch_other_ranks, args=(self._exited,), daemon=True).start()
        heartbeat_state.is_watched = True
        self._signals = SignalRecorder(verbose=process_group.rank == 0)
        return self

    def mark(self, step: int, metrics: Mapping[str, float | None] | None = None) -> None:
        """Mark a step as done without saving it. An exception before `finished`, as in evaluation, then saves it.

        Args:
            step: The number of steps that the state has taken.
            metrics: Numbers to store with the checkpoint, by name.
        """
        if self._signals is None:
            raise UsageError("Use an Autosave in a `with` block.")
        step = as_step(step)
        now = time.monotonic()
        if self._mark is None or self._mark.step != step:
            self._step_seconds = now - self._step_began_at
            self._step_began_at = now
        snapshot = self._store._snapshot(self._state, lazy=True)
        self._mark = _Mark(step, snapshot, self._store._finite_metrics(metrics), now)

    def finished(self, step: int, metrics: Mapping[str, float | None] | None = None, *, save: bool = False) -> None:
        """End a step, and save a checkpoint if one is due or a signal has asked for one. Every process must call it.

        Args:
            step: The number of steps that the state has taken.
            metrics: Numbers to store with the checkpoint, by name.
            save: If true in any process, the step is saved whatever the interval.

        Raises:
            `SignalError` after the save, if SIGTERM or SIGINT has arrived.
        """
        self.mark(step, metrics)
        mark = self._mark
        assert mark is not None
        if mark.step != self._store._restored_step:
            heartbeat()
        self._saver.wait(only_if_done=True)
        reasons = self._reasons_to_save(mark, is_forced=save)
        if not reasons:
            return
        if _DUE in reasons or mark.step != self._saver.newest_step:
            if self._before_save is not None:
                self._before_save()
                self._mark = mark = replace(mark, snapshot=self._store._snapshot(self._state, lazy=True))
            self._save(mark)
        if signals := sorted(reasons - {_DUE}):
            self._answer_signals(signals, mark.step)
        if _DUE in reasons:
            self._saver.regroup_if_ready()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        assert self._signals is not None
        try:
            if error is None:
                self._save_last_step()
            elif isinstance(error, Exception) and not isinstance(error, SaveError | SignalError):
                self._rescue(bypass_queue=False)
        finally:
            self._exited.set()
            heartbeat_state.is_watched = False
            self._mark = None
            signals = self._signals
            self._signals = None
            signals.close(forward_pending=error is None)

    def _reasons_to_save(self, mark: _Mark, *, is_forced: bool) -> set[str]:
        """A collective that gives the names of the signals that any rank has received, and `_DUE` if a save is."""
        assert self._signals is not None
        is_due_by_time = self._minutes is not None and mark.time - self._saved_at >= 60 * self._minutes
        is_due_by_step = self._every is not None and mark.step % self._every == 0
        is_due = is_forced or is_due_by_time or is_due_by_step
        local_reasons = self._signals.take()
        if is_due and not self._saver.has_saved(mark.step, mark.metrics):
            local_reasons.append(_DUE)
        by_rank = self._saver.process_group.exchange(local_reasons or None)
        return {name for reasons in by_rank if reasons for name in reasons}

    def _answer_signals(self, signals: list[str], step: int) -> None:
        self._saver.wait()
        if stop_signals := [name for name in signals if name in STOP_SIGNALS]:
            raise SignalError(f"Interrupted by {stop_signals[0]}. Step {step} is saved in {self._store.folder}.")
        self._log_on_rank_zero(logging.INFO, f"{signals[0]}: step {step} is saved, and the run goes on.")

    def _check_state_was_updated(self, mark: _Mark) -> None:
        """Refuse a JAX loop that keeps its results outside the state, which would save the initial weights."""
        initial = [reference() for reference in self._initial_arrays]
        current = _immutable_arrays(mark.snapshot)
        has_trained = mark.step > (self._store._restored_step or 0)
        is_unchanged = len(current) == len(initial) and all(map(operator.is_, current, initial))
        if has_trained and current and is_unchanged:
            raise UsageError(
                f"After step {mark.step}, the state has the JAX arrays that it began with. Put each step's results "
                "into the dict that Autosave was given, as with state.update(...)."
            )

    def _save(self, mark: _Mark) -> None:
        self._check_state_was_updated(mark)
        self._saver.save(mark.step, mark.snapshot, mark.metrics, background=self._store._background)
        self._saved_at = time.monotonic()
        self._initial_arrays = []
        self._store._restored_step = None

    def _save_last_step(self) -> None:
        saver = self._saver
        mark = self._mark
        saver.wait()
        if mark is None or mark.step == saver.newest_step:
            return
        if all(saver.process_group.exchange(mark.snapshot.is_intact())):
            self._save(mark)
            saver.wait()
        else:
            message = f"Step {mark.step} was not saved, since the state has changed after it."
            self._log_on_rank_zero(logging.WARNING, message)

    def _rescue(self, *, bypass_queue: bool) -> None:
        """Try an emergency save once, on whichever thread comes first. Its own errors must not hide the loop's."""
        with self._rescue_lock:
            mark = self._mark
            if self._has_tried_rescue or mark is None:
                return
            self._has_tried_rescue = True
            self._saver.timeout_seconds = FAILURE_TIMEOUT_SECONDS + 3 * self._step_seconds
            try:
                self._save_after_failure(mark, bypass_queue=bypass_queue or self._saver.process_group.size > 1)
            except Exception as failure:
                _log.warning("No step was saved after the error. %s.", reason(failure))
            finally:
                self._saver.timeout_seconds = SAVE_TIMEOUT_SECONDS

    def _save_after_failure(self, mark: _Mark, *, bypass_queue: bool) -> None:
        try:
            self._saver.wait()
        except SaveError as failure:
            self._log_on_rank_zero(logging.WARNING, str(failure))
        if mark.step == self._saver.newest_step:
            return
        mark.snapshot.note_failure(bypass_queue=bypass_queue)
        self._check_state_was_updated(mark)
        if not mark.snapshot.is_intact():
            raise SaveError(f"The step after {mark.step} had begun to change the weights")
        self._saver.rescue(mark.step, mark.snapshot, mark.metrics, bypass_queue=bypass_queue)
        message = f"The last finished step, {mark.step}, is saved in {self._store.folder}."
        self._log_on_rank_zero(logging.WARNING, message)

    def _watch_other_ranks(self, exited: threading.Event) -> None:
        """Join the emergency save of a rank that has failed. The main thread may be waiting for it in a collective."""
        poll_seconds = _MIN_OVERDUE_SECONDS / 4
        while not exited.wait(poll_seconds):
            poll_seconds = _MIN_OVERDUE_SECONDS / 4
            mark = self._mark
            if mark is None:
                continue
            waited = time.monotonic() - mark.time
            if waited < max(_MIN_OVERDUE_SECONDS, 2 * self._step_seconds):
                continue
            poll_seconds = min(_MAX_POLL_SECONDS, waited / 4)
            with suppress(MeshwrightError):
                file_names = scan_step(self._saver.storage, mark.step).sizes
                if any(self._saver.rescue_token in name for name in file_names):
                    self._rescue(bypass_queue=True)
                    return

    def _log_on_rank_zero(self, level: int, message: str) -> None:
        if self._saver.process_group.rank == 0:
            _log.log(level, "%s", message)


def _immutable_arrays(snapshot: Snapshot) -> list[Any]:
    """A state's arrays, if all are JAX's. Then a step that replaces none of them has not reached the state."""
    snapshot.complete()
    shared = [entry.value for entry in snapshot.entries if entry.writer != "each"]
    return shared if all(framework_of(x) == "jax" for x in shared) else []
