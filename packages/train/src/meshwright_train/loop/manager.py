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
    """Adds logging, evaluation and checkpoints to a training loop of your own, by running extensions after each step.

    Enter it, and iterate over it. A step ends when the loop's body does::

        with Manager({"model": model, "optimizer": optimizer}, loader, out="runs/own", epochs=3) as manager:
            for x, y in manager:
                ...
                manager.report(loss=loss)

    Args:
        state: What a snapshot holds beside the loop's own state. Its entries are replaced or filled on a resume.
        batches: One epoch's iterable, or a function of the finished steps. Without it, the loop gets that number.
        out: The folder or URL of the extensions' files.
        steps: The run's length. With neither this nor `epochs` it is one epoch, or if that has no known length,
            until `stop` or the batches' end.
        epochs: The run's length in epochs, which may be a fraction.
        steps_per_epoch: By default, the length of `batches`.
        extensions: Instances of `Extension`, or plain functions of the manager.
        defaults: Whether to add a `ProgressBar`, and with `out` a `Log`, unless there is one.
        plan: Gives `out`, `train.steps`, `train.epochs`, `train.eval_every` and `train.extensions`.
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
        if plan is not None and out is None:
            out = plan.out
        if plan is not None and steps is None and epochs is None:
            steps = plan.train.steps
            epochs = plan.train.epochs
        self.state = {} if state is None else state
        self.batches = Batches(batches)
        self.out = None if out is None else _resolve_out(out)
        self.steps_per_epoch = self.batches.length
        if steps_per_epoch is not None:
            self.steps_per_epoch = check_amount("steps_per_epoch", steps_per_epoch)
        self.steps = count_steps(steps, epochs, self.steps_per_epoch)
        #: The number of steps that have ended.
        self.step = 0
        #: What the current step has reported.
        self.values = Values(1)
        self.process_group = ProcessGroup()
        default_extensions: list[type[Extension]] = [Log, ProgressBar] if self.out else [ProgressBar]
        self.entries = entries_for(extensions, plan, default_extensions if defaults else [])
        #: While a step's extensions run, or after a resume in their midst: the names of those that have, and the next.
        self.unfinished: tuple[list[str], str | None] | None = None
        self._running_entry: Entry | None = None
        self._start_time = time.monotonic()
        self._is_stopped = False
        self._phase = "new"
        #: For each name that was asked for, whether any step has reported it.
        self._was_reported: dict[str, bool] = {}

    @property
    def epoch(self) -> float | None:
        """The epochs that have ended, as a fraction. None if their length is not known."""
        return self.step / self.steps_per_epoch if self.steps_per_epoch else None

    @property
    def elapsed_seconds(self) -> float:
        """The time since the run began, including that before a resume."""
        return time.monotonic() - self._start_time

    @elapsed_seconds.setter
    def elapsed_seconds(self, seconds: float) -> None:
        self._start_time = time.monotonic() - seconds

    @property
    def is_done(self) -> bool:
        """Whether the last step has ended."""
        return self._is_stopped or (self.steps is not None and self.step >= self.steps)

    @property
    def written_steps(self) -> int:
        """The number of steps for which all extensions have run."""
        return self.step if self.unfinished is None else self.step - 1

    @cached_property
    def console(self) -> Console:
        """A rich console on standard error. What it prints goes above the progress bar."""
        return Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)

    def report(self, values: Mapping[str, Any] | None = None, /, **more: Any) -> None:
        """Report metrics for this step. The host does not wait for the device.

        Args:
            values: Numbers, text, or arrays of samples, by name.
            **more: The same, as keywords.
        """
        if self.values.step == self.step and self._running_entry is None:
            self.values = Values(self.step + 1)
        for reported in (values or {}, more):
            for name, value in reported.items():
                self.values[name] = value

    def stop(self) -> None:
        """Make this step the last. Call it in every process."""
        self._is_stopped = True

    def has(self, name: str) -> bool:
        """Whether this step has reported a value.

        Args:
            name: The value's name. One that is asked for and never reported gives a warning at the end.
        """
        is_reported = name in self.values
        self._was_reported[name] = is_reported or self._was_reported.get(name, False)
        return is_reported

    def agreed(self, name: str) -> float | None:
        """Broadcast rank 0's value in this step to every process, or return None if it was not reported.

        Args:
            name: That of a single number, which all processes must have reported, or none.
        """
        if not self.has(name):
            return None
        value = self.values[name]
        if not isinstance(value, int | float):
            raise UsageError(f"{name} is no single number. Report its mean, or name an Accumulate's result.")
        if self.process_group.size > 1:
            value = self.process_group.broadcast(value)
        return float(value)

    def place(self, name: str, *, local: bool = False) -> Any:
        """The path or URL of an extension's file.

        Args:
            name: Relative to `out`, unless it is an absolute path or a URL.
            local: Whether to refuse a URL.
        """
        if is_url(name) or Path(name).is_absolute():
            location = name
        elif self.out:
            location = f"{self.out}/{name}"
        else:
            raise UsageError(f"An extension writes {name}, and the manager has no folder. Give it out.")
        if not is_url(location):
            return Path(location)
        if local:
            raise UsageError(f"{location} must be on a disk, and not at a URL. Give that extension an absolute path.")
        return location

    def __enter__(self) -> Self:
        if self._phase != "new":
            raise UsageError("A manager runs once. Make a new one, which resumes if it has a Snapshot.")
        self._phase = "running"
        self._start_time = time.monotonic()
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
                self._run_extensions(*self.unfinished)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        self._step_start_time = time.perf_counter()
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
        """Count a step and run the extensions, in a loop that does not iterate over the manager."""
        self._check_running()
        now = time.perf_counter()
        if self.values.step == self.step:
            self.values = Values(self.step + 1)
        self.step += 1
        if "seconds" not in self.values:
            self.values["seconds"] = now - self._step_start_time
        if tracing.listeners:
            tracing.record("step", self._step_start_time, now, {"step": self.step})
        heartbeat()
        self._run_extensions((), None)
        self._step_start_time = time.perf_counter()

    def mark(self) -> None:
        """Have a snapshot keep this step, should the calling extension fail in the long task that it now begins."""
        if self._running_entry is None:
            raise UsageError("mark is for an extension, while the manager calls it. A loop's own steps need none.")
        previous = self.unfinished
        caller = self._running_entry.name
        self.unfinished = ([name for name in self._done_names if name != caller], caller)
        try:
            for entry in self.entries:
                if (mark := getattr(entry.extension, "mark", None)) is not None:
                    mark(self)
        finally:
            self.unfinished = previous

    def flush(self) -> None:
        """Have every extension finish what it has put off, as before a snapshot."""
        for entry in self.entries:
            if entry.runs_here:
                entry.extension.flush(self)

    def __exit__(self, error_type: Any, error: BaseException | None, traceback: Any) -> None:
        self._phase = "ended"
        self._running_entry = None
        heartbeat_state.is_watched = False
        self._finalize_extensions(error)
        never_reported = [name for name, was_reported in self._was_reported.items() if not was_reported]
        if never_reported and error is None and not self.process_group.rank:
            _log.warning("An extension or a trigger looked for %s, which no step reported.", listing(never_reported))

    def _finalize_extensions(self, error: BaseException | None) -> None:
        """Call every extension, even if one fails. The first failure is raised, unless `error` ended the run."""
        initialized = {id(entry) for entry in self._initialized}
        extensions = [entry.extension for entry in self.entries if id(entry) in initialized]
        calls = {"finalize": ()} if error is None else {"on_error": (error,), "finalize": ()}
        first_failure = None
        for method, arguments in calls.items():
            for extension in extensions:
                try:
                    getattr(extension, method)(self, *arguments)
                except BaseException as failure:
                    if error is None and first_failure is None:
                        first_failure = failure
                    else:  # It must not hide the error that ended the run.
                        _log.warning("%s.%s failed too: %s", type(extension).__name__, method, summary(failure))
        if first_failure is not None:
            raise first_failure

    def _run_extensions(self, already_done: Iterable[str], due_name: str | None) -> None:
        """Run this step's extensions. A resume in their midst passes `unfinished` as the arguments."""
        self.unfinished = None
        self._done_names = list(already_done)
        owed_at_end: list[Entry] = []
        for entry in self.entries:
            if already_done and entry.name in self._done_names:
                continue
            has_fired = self._run_entry(entry, is_due=entry.name == due_name)
            if not has_fired and entry.extension.at_end:
                owed_at_end.append(entry)
            self._done_names.append(entry.name)
            while owed_at_end and self._is_stopped:  # An extension has made this step the last.
                self._run_entry(owed_at_end.pop(0), is_due=True)

    def _run_entry(self, entry: Entry, *, is_due: bool) -> bool:
        """Call the extension if it is due or its trigger fires, and return whether that was so."""
        extension = entry.extension
        self._running_entry = entry
        is_due = is_due or entry.trigger(self) or (extension.at_end and self.is_done)
        if entry.runs_here:
            if not is_due:
                extension.passed(self)
            elif tracing.listeners or tracing.annotators:
                with tracing.span(entry.name):
                    extension(self)
            else:
                extension(self)
        self._running_entry = None
        return is_due

    def _check_running(self) -> None:
        if self._phase != "running":
            raise UsageError("Use the manager in a `with` block.")


def _resolve_out(out: str | os.PathLike[str]) -> str | Path:
    return str(out).rstrip("/") if is_url(str(out)) else locate(Path(out))


def count_steps(steps: int | None, epochs: float | None, steps_per_epoch: int | None) -> int | None:
    """The run's length in steps, or None if it has none. Fractions of an epoch are computed exactly.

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
    check_amount("epochs", epochs)
    return math.ceil(Fraction(str(epochs)) * steps_per_epoch)
