"""Checkpointing for a loop: saves it, and resumes it."""

import logging
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from meshwright import UsageError
from meshwright.options import Names
from meshwright_checkpoint import Autosave, PerProcess, Store
from meshwright_checkpoint.state import Late, Parts
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.log import Log
from meshwright_train.extensions.stopping import NotFiniteError
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager

# The key in a checkpoint of the loop's own state, beside the user's.
_LOOP = "loop"
_DEFAULT_MINUTES = 10
_log = logging.getLogger("meshwright.train")


@dataclass(eq=False)
class Snapshot(Extension):
    """Saves checkpoints, and resumes from the newest before the first step.

    It saves at its trigger, at the end, on a signal and on an error.

    Args:
        trigger: When it saves.
        folder: Relative to the manager's `out`.
        minutes: The time between saves. With neither this nor a trigger, it is 10.
        keep: How many of the newest checkpoints are kept, or None for all.
        best: The name of a metric, whose best checkpoint is kept too.
        mode: Whether the least or the greatest value of `best` is the best.
        background: Whether training goes on while a checkpoint is written.
        metrics: The names of the reported values that are recorded beside each checkpoint.
        resume: Whether it restores the run. Only one can. One that does not saves only at its trigger.
        store: A `Store` to use, in the place of `folder`, `keep`, `mode` and `background`.
    """

    name = "snapshot"
    priority = Extension.SNAPSHOT
    trigger: When = None
    _: KW_ONLY
    folder: str = "checkpoints"
    minutes: float | None = None
    keep: int | None = 2
    best: str | None = None
    mode: Literal["min", "max"] = "min"
    background: bool = True
    metrics: Names = ("loss", "eval_loss")
    resume: bool = True
    store: Store | None = None

    def __post_init__(self) -> None:
        if self.store is not None:
            for key in ("folder", "keep", "mode", "background"):
                if getattr(self, key) != getattr(Snapshot, key):
                    raise UsageError(f"{key} has no effect beside store. Give it to that Store instead.")
        if self.resume:
            self.restores = True  # The manager initializes an extension with this attribute first.
            self.at_end = True
        elif self.trigger is None or self.minutes is not None:
            raise UsageError("A Snapshot that does not resume saves only at its trigger. Give it one, and no minutes.")
        else:
            self.priority += 1  # So that the one that resumes has this one's trigger as it is afterwards.
        self._autosave: Autosave | None = None
        self._error: BaseException | None = None

    def initialize(self, manager: "Manager") -> None:
        if self.resume and sum(hasattr(entry.extension, "restores") for entry in manager.entries) > 1:
            raise UsageError("Only one Snapshot can resume the run. Give the others resume=False.")
        if _LOOP in manager.state:
            raise UsageError(f"The state has the key {_LOOP!r}, which a snapshot needs for itself. Rename it.")
        self._store = self.store or Store(
            manager.place(self.folder), keep=self.keep, best=self.best, mode=self.mode, background=self.background
        )
        self._state = {_LOOP: _loop_state(manager)}
        try:
            self._store.__enter__()
            if self.resume:
                self._restore(manager)
                self._autosave = self._start_autosave(manager)
            else:
                saved_steps = manager.process_group.broadcast(self._store.steps())
                self._newest_step = max(saved_steps, default=0)
        except BaseException:
            self._store.close()
            raise

    def __call__(self, manager: "Manager") -> None:
        if self._autosave is not None:
            self._refresh_state(manager)
            self._autosave.finished(manager.step, self._metrics(manager), save=True)
        elif manager.step > self._newest_step:  # A resumed run may take again a step that this folder has.
            self._prepare_to_save(manager)
            self._store.save(manager.step, self._state, self._metrics(manager))

    def passed(self, manager: "Manager") -> None:
        if self._autosave is not None:
            self._refresh_state(manager)
            metrics = self._metrics(manager) if manager.values.is_ready() else None
            self._autosave.finished(manager.step, metrics)

    def mark(self, manager: "Manager") -> None:
        """Capture the state as it is, so that this step is saved if a later extension fails.

        Args:
            manager: The loop's manager, whose own `mark` calls this.
        """
        if self._autosave is not None:
            self._prepare_to_save(manager)
            self._autosave.mark(manager.step)

    def on_error(self, manager: "Manager", error: BaseException) -> None:
        self._error = error

    def finalize(self, manager: "Manager") -> None:
        # Autosave saves after an Exception, and after nothing else that is raised.
        error = GeneratorExit() if isinstance(self._error, NotFiniteError) else self._error
        try:
            if self._autosave is not None:
                self._autosave.__exit__(type(error), error, None)
        finally:
            self._store.__exit__(type(error), error, None)

    def _start_autosave(self, manager: "Manager") -> Autosave:
        minutes = _DEFAULT_MINUTES if self.trigger is None and self.minutes is None else self.minutes
        before_save = partial(self._prepare_to_save, manager)
        return Autosave(self._store, self._state, minutes=minutes, before_save=before_save).__enter__()

    def _metrics(self, manager: "Manager") -> dict[str, float | None]:
        if self.best is not None:
            manager.has(self.best)  # So that it warns if no step reports it.
        names = list(as_names(self.metrics))
        if self.best:
            names.append(self.best)
        values = {name: manager.values.get(name) for name in names}
        return {name: value if isinstance(value, int | float) else None for name, value in values.items()}

    def _prepare_to_save(self, manager: "Manager") -> None:
        manager.flush()
        self._refresh_state(manager)

    def _refresh_state(self, manager: "Manager") -> None:
        self._state.update(manager.state)
        loop = self._state[_LOOP]
        values = manager.values
        loop["clock"] = {
            "elapsed_seconds": manager.elapsed_seconds,
            "values": Late(values.scalars),
            "unfinished": manager.unfinished,
        }
        local_values = {}
        if manager.unfinished is not None:  # The extensions that are still to run need them after a resume.
            local_values = {name: value for name, value in values.items() if name not in values.shared}
        loop["own_values"] = PerProcess(local_values)
        loop["first"] = {
            entry.name: _state_of(entry.extension) for entry in manager.entries if entry.extension.first_only
        }

    def _restore(self, manager: "Manager") -> None:
        loop = self._state[_LOOP]
        self._state.update(manager.state)
        step = self._store.restore(self._state)
        if not step:
            return
        manager.state.update({key: value for key, value in self._state.items() if key != _LOOP})
        clock = loop["clock"]
        local_values = loop["own_values"].value
        manager.step = step
        manager.elapsed_seconds = clock.get("elapsed_seconds", 0.0)
        manager.unfinished = clock.get("unfinished")
        manager.values = Values(step)
        manager.values.update(clock.get("values", {}) | local_values)
        manager.values.shared = manager.values.keys() - local_values.keys()
        for entry in manager.entries:
            if entry.name in loop["first"]:
                entry.extension.load_state_dict(loop["first"][entry.name])
        if not manager.process_group.rank:
            _log.info("Resuming after step %d, from %s", step, self._store.folder)


def _state_of(extension: Extension) -> Any:
    """A log would wait for this step's values. It is cut back on a resume, so it may be taken later."""
    return Late(extension.state_dict) if isinstance(extension, Log) else extension.state_dict()


def _loop_state(manager: "Manager") -> Parts:
    """The loop's own state. As `Parts`, extensions and triggers can be added and removed before a resume."""
    extensions = {entry.name: entry.extension for entry in manager.entries if not entry.extension.first_only}
    triggers = {entry.name: entry.trigger for entry in manager.entries if hasattr(entry.trigger, "load_state_dict")}
    return Parts(
        clock={},
        own_values=PerProcess({}),
        first={},  # The states of the extensions that run only in rank 0.
        batches=manager.batches.state,
        extensions=Parts(extensions),
        triggers=Parts(triggers),
    )
