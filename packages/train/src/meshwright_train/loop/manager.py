"""`Manager`: counts the steps of a user's own loop, and runs extensions after each."""

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from fractions import Fraction
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from rich.console import Console

from meshwright import Plan, UsageError
from meshwright.errors import listing, summary
from meshwright.options import is_url, locate
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright.runtime.process_group import ProcessGroup, current_group
from meshwright_train import tracing
from meshwright_train.extensions.base import Extension
from meshwright_train.extensions.log import Log
from meshwright_train.extensions.progress import ProgressBar
from meshwright_train.loop.batches import END, Batches
from meshwright_train.loop.entries import Entry, entries_for
from meshwright_train.triggers import check_amount
from meshwright_train.values import Values

_log = logging.getLogger("meshwright.train")


class Manager:
    """Enter it, and iterate over it. A step ends when the loop's body does::

        with Manager({"model": model, "optimizer": optimizer}, loader, out="runs/own", epochs=3) as manager:
            for x, y in manager:
                ...
                manager.report(loss=loss)

    Args:
        state: what a snapshot holds beside the loop's own state. Its entries are replaced or filled on a resume.
        batches: one epoch's iterable, or a function of the finished steps. Without it, the loop gets that number.
        out: the folder or URL of the extensions' files.
        steps, epochs: the run's length. By default one epoch, or without any length, until `stop` or the batches' end.
        steps_per_epoch: by default, the length of `batches`.
        extensions: those, or plain functions of the manager.
        defaults: add a `ProgressBar`, and with `out` a `Log`, unless there is one.
        plan: gives `out`, `train.steps`, `train.epochs`, `train.eval_every` and `train.extensions`.
    """

    def __init__(
        self,
        state: MutableMapping[str, Any] | None = None,
        batches: Any = None,
        *,
        out: str | os.PathLike[str] | None = None,
        steps: int | None = None,
        epochs: float | None = None,
        steps_per_epoch: int | None = None,
        extensions: Iterable[Extension | Callable[["Manager"], Any]] = (),
        defaults: bool = True,
        plan: Plan | None = None,
    ) -> None:
        if not isinstance(state, MutableMapping | None):
            raise UsageError(f'state is a {type(state).__name__}. Pass a dict, such as {{"model": model}}.')
        if plan is not None:
            out = plan.out if out is None else out
            steps, epochs = (plan.train.steps, plan.train.epochs) if steps is epochs is None else (steps, epochs)
        self.state = {} if state is None else state
        self.batches = Batches(batches)
        self.out = None if out is None else str(out).rstrip("/") if is_url(str(out)) else locate(Path(out))
        self.steps_per_epoch = self.batches.length
        if steps_per_epoch is not None:
            self.steps_per_epoch = check_amount("steps_per_epoch", steps_per_epoch)
        self.steps = count_steps(steps, epochs, self.steps_per_epoch)
        #: The steps that have ended, and what the one at hand has reported.
        self.step, self.values = 0, Values(1)
        usual: list[type[Extension]] = [Log, ProgressBar] if self.out else [ProgressBar]
        self.process_group = ProcessGroup()
        self.entries = entries_for(extensions, plan, usual if defaults else [])
        #: While a step's extensions run, or after a resume in their midst: the names of those that have, and the next.
        self.unfinished: tuple[list[str], str | None] | None = None
        self._running: Entry | None = None
        self._began = time.monotonic()
        self._is_stopped = False
        self._phase = "new"
        self._wanted: dict[str, bool] = {}

    @property
    def epoch(self) -> float | None:
        """The epochs that have ended, as a fraction. None if their length is not known."""
        return self.step / self.steps_per_epoch if self.steps_per_epoch else None

    @property
    def elapsed_seconds(self) -> float:
        """Since the run began, with those before a resume."""
        return time.monotonic() - self._began

    @elapsed_seconds.setter
    def elapsed_seconds(self, seconds: float) -> None:
        self._began = time.monotonic() - seconds

    @property
    def is_done(self) -> bool:
        """Whether the last step has ended."""
        return self._is_stopped or (self.steps is not None and self.step >= self.steps)

    @property
    def written_steps(self) -> int:
        """The steps of which all extensions have been told."""
        return self.step - (self.unfinished is not None)

    @cached_property
    def console(self) -> Console:
        """A rich console on standard error. What it prints goes above the progress bar."""
        return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

    def report(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Note numbers, or arrays of samples, for this step. The host does not wait for the device."""
        if self.values.step == self.step and self._running is None:
            self.values = Values(self.step + 1)
        for given in (values or {}, more):
            for name, value in given.items():
                self.values[name] = value

    def stop(self) -> None:
        """Make this step the last. Call it in every process."""
        self._is_stopped = True

    def has(self, name: str) -> bool:
        """Whether this step has reported it. A name that is asked for and never reported gives a warning."""
        found = name in self.values
        self._wanted[name] = found or self._wanted.get(name, False)
        return found

    def agreed(self, name: str) -> float | None:
        """Rank 0's value in this step, in every process, all of which must have reported it or none."""
        if not self.has(name):
            return None
        if not isinstance(value := self.values[name], int | float):
            raise UsageError(f"{name} is no single number. Report its mean, or name an Accumulate's result.")
        return float(self.process_group.broadcast(value) if self.process_group.size > 1 else value)

    def place(self, name: str, *, local: bool = False) -> Any:
        """The path or URL of an extension's file, whose name is relative to `out`. With `local`, a URL is refused."""
        place = name if is_url(name) or Path(name).is_absolute() else self.out and f"{self.out}/{name}"
        if not place:
            raise UsageError(f"An extension writes {name}, and the manager has no folder. Give it out.")
        if local and is_url(place):
            raise UsageError(f"{place} must be on a disk, and not at a URL. Give that extension an absolute path.")
        return place if is_url(place) else Path(place)

    def __enter__(self) -> Self:
        if self._phase != "new":
            raise UsageError("A manager runs once. Make a new one, which resumes if it has a Snapshot.")
        self._phase = "running"
        self._began = time.monotonic()
        self.process_group = current_group()
        self._initialized: list[Entry] = []
        try:
            # The snapshot that restores comes first, so that the others begin with their former state.
            for entry in sorted(self.entries, key=lambda entry: not hasattr(entry.extension, "restores")):
                entry.runs_here = not (entry.extension.first_only and self.process_group.rank)
                if entry.runs_here:
                    entry.extension.initialize(self)
                    self._initialized.append(entry)
            if self.unfinished is not None:
                self._finish_step(*self.unfinished)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._step_began = time.perf_counter()
        return self

    def __iter__(self) -> Iterator[Any]:
        self._check_running()
        while not self.is_done:
            if (batch := self.batches.take(self.step)) is END:
                if self.steps is not None:
                    raise UsageError(
                        f"The batches ran out after {self.step} of {self.steps} steps. Pass something that can be "
                        "iterated again, such as a list or a loader, and no iterator."
                    )
                return
            step = self.step
            yield batch
            if self.step == step:
                self.end_step()

    def end_step(self) -> None:
        """For a loop that does not iterate over the manager: raise the count, and run the extensions."""
        self._check_running()
        now = time.perf_counter()
        if self.values.step == self.step:
            self.values = Values(self.step + 1)
        self.step += 1
        if "seconds" not in self.values:
            self.values["seconds"] = now - self._step_began
        if tracing.listeners:
            tracing.record("step", self._step_began, now, {"step": self.step})
        heartbeat()
        self._finish_step((), None)
        self._step_began = time.perf_counter()

    def mark(self) -> None:
        """For an extension that is about to do something long: should it fail, a snapshot keeps this step."""
        if self._running is None:
            raise UsageError("mark is for an extension, while the manager calls it. A loop's own steps need none.")
        former = self.unfinished
        name = self._running.name
        self.unfinished = [done for done in self._done if done != name], name
        try:
            for entry in self.entries:
                if (mark := getattr(entry.extension, "mark", None)) is not None:
                    mark(self)
        finally:
            self.unfinished = former

    def flush(self) -> None:
        """Have every extension finish what it has put off, as before a snapshot."""
        for entry in self.entries:
            if entry.runs_here:
                entry.extension.flush(self)

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._phase = "ended"
        self._running = None
        heartbeat_state.is_watched = False
        first = error
        extensions = [entry.extension for entry in self.entries if any(entry is each for each in self._initialized)]
        for method in ("on_error", "finalize") if error is not None else ("finalize",):
            for extension in extensions:
                try:
                    getattr(extension, method)(self, *[error] * (method == "on_error"))
                except BaseException as failure:
                    if first is not None:  # It must not hide the error that ended the run.
                        _log.warning("%s.%s failed too: %s", type(extension).__name__, method, summary(failure))
                    first = first or failure
        if first is not error and first is not None:
            raise first
        unseen = [name for name, seen in self._wanted.items() if not seen]
        if unseen and error is None and not self.process_group.rank:
            _log.warning("An extension or a trigger looked for %s, which no step reported.", listing(unseen))

    def _run(self, entry: Entry, *, is_due: bool) -> bool:
        extension = entry.extension
        self._running = entry
        is_due = is_due or entry.trigger(self) or (extension.at_end and self.is_done)
        if entry.runs_here and not is_due:
            extension.passed(self)
        elif entry.runs_here and (tracing.listeners or tracing.annotators):
            with tracing.span(entry.name):
                extension(self)
        elif entry.runs_here:
            extension(self)
        self._running = None
        return is_due

    def _finish_step(self, done: Iterable[str], due: str | None) -> None:
        self.unfinished = None
        self._done = list(done)
        passed = list[Entry]()
        for entry in self.entries:
            if done and entry.name in self._done:
                continue
            if not self._run(entry, is_due=entry.name == due) and entry.extension.at_end:
                passed.append(entry)
            self._done.append(entry.name)
            while passed and self._is_stopped:  # An extension has made this step the last.
                self._run(passed.pop(0), is_due=True)

    def _check_running(self) -> None:
        if self._phase != "running":
            raise UsageError("Use the manager in a `with` block.")


def count_steps(steps: int | None, epochs: float | None, steps_per_epoch: int | None) -> int | None:
    """
    >>> count_steps(None, 0.07, 100)
    7
    """
    if steps is not None and epochs is not None:
        raise UsageError("Both steps and epochs are given. Remove one.")
    if steps is not None:
        return int(check_amount("steps", steps))
    if epochs is None:
        return steps_per_epoch
    if steps_per_epoch is None:
        raise UsageError("epochs needs the length of one. Pass batches that have a length, or steps_per_epoch.")
    return math.ceil(Fraction(str(check_amount("epochs", epochs))) * steps_per_epoch)
