"""Saves a loop, and resumes it."""

import logging
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

from meshwright import UsageError
from meshwright.options import Names
from meshwright_checkpoint import Autosave, PerProcess, Store
from meshwright_checkpoint.state import Late, Parts
from meshwright_train.extensions.base import Extension, as_names
from meshwright_train.extensions.log import Log
from meshwright_train.extensions.stopping import NotFiniteError
from meshwright_train.triggers import When
from meshwright_train.values import Values

_LOOP = "loop"
_MINUTES = 10
_log = logging.getLogger("meshwright.train")


@dataclass(eq=False)
class Snapshot(Extension):
    """Restores the newest step before the first, and saves at its trigger, at the end, on a signal and on an error.

    With no trigger it saves every 10 `minutes`. `keep`, `best`, `mode` and `background` are those of a `Store`, or
    `store` is one. `metrics` are noted beside each step. One that does not `resume` only saves at its trigger.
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
        for key in ("folder", "keep", "mode", "background") if self.store is not None else ():
            if getattr(self, key) != getattr(Snapshot, key):
                raise UsageError(f"{key} has no effect beside store. Give it to that Store instead.")
        if self.resume:
            self.restores = self.at_end = True
        elif self.trigger is None or self.minutes is not None:
            raise UsageError("A Snapshot that does not resume saves only at its trigger. Give it one, and no minutes.")
        else:
            self.priority += 1  # So that the one that resumes has this one's trigger as it is afterwards.
        self._autosave: Autosave | None = None
        self._error: BaseException | None = None

    def initialize(self, manager: Any) -> None:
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
                minutes = _MINUTES if self.trigger is None and self.minutes is None else self.minutes
                before_save = partial(self._settle, manager)
                self._autosave = Autosave(
                    self._store, self._state, minutes=minutes, before_save=before_save
                ).__enter__()
            else:
                self._newest = max(manager.process_group.broadcast(self._store.steps()), default=0)
        except BaseException:
            self._store.close()
            raise

    def __call__(self, manager: Any) -> None:
        if self._autosave is not None:
            self._refresh(manager)
            self._autosave.finished(manager.step, self._metrics(manager), save=True)
        elif manager.step > self._newest:  # A resumed run may take again a step that this folder has.
            self._settle(manager)
            self._store.save(manager.step, self._state, self._metrics(manager))

    def passed(self, manager: Any) -> None:
        if self._autosave is not None:
            self._refresh(manager)
            self._autosave.finished(manager.step, self._metrics(manager) if manager.values.is_ready() else None)

    def mark(self, manager: Any) -> None:
        """Note the state as it is, so that this step is saved if a later extension fails."""
        if self._autosave is not None:
            self._settle(manager)
            self._autosave.mark(manager.step)

    def on_error(self, manager: Any, error: BaseException) -> None:
        self._error = error

    def finalize(self, manager: Any) -> None:
        # Autosave saves after an Exception, and after nothing else that is raised.
        error = GeneratorExit() if isinstance(self._error, NotFiniteError) else self._error
        try:
            if self._autosave is not None:
                self._autosave.__exit__(type(error), error, None)
        finally:
            self._store.__exit__(type(error), error, None)

    def _metrics(self, manager: Any) -> dict[str, float | None]:
        if self.best is not None:
            manager.has(self.best)
        found = {key: manager.values.get(key) for key in (*as_names(self.metrics), *filter(None, [self.best]))}
        return {key: x if isinstance(x, int | float) else None for key, x in found.items()}

    def _settle(self, manager: Any) -> None:
        manager.flush()
        self._refresh(manager)

    def _refresh(self, manager: Any) -> None:
        loop = self._state[_LOOP]
        values = manager.values
        self._state.update(manager.state)
        loop["clock"] = {
            "elapsed_seconds": manager.elapsed_seconds,
            "values": Late(values.scalars),
            "unfinished": manager.unfinished,
        }
        own = {} if manager.unfinished is None else {key: x for key, x in values.items() if key not in values.shared}
        loop["own_values"] = PerProcess(own)
        loop["first"] = {it.name: _state_of(it.extension) for it in manager.entries if it.extension.first_only}

    def _restore(self, manager: Any) -> None:
        state = self._state
        loop = self._state[_LOOP]
        state.update(manager.state)
        if not (step := self._store.restore(state)):
            return
        manager.state.update({key: value for key, value in state.items() if key != _LOOP})
        clock = loop["clock"]
        manager.step = step
        manager.values = Values(step)
        manager.elapsed_seconds = clock.get("elapsed_seconds", 0.0)
        manager.unfinished = clock.get("unfinished")
        manager.values.update(clock.get("values", {}) | loop["own_values"].value)
        manager.values.shared = manager.values.keys() - loop["own_values"].value.keys()
        for entry in manager.entries:
            if entry.name in loop["first"]:
                entry.extension.load_state_dict(loop["first"][entry.name])
        if not manager.process_group.rank:
            _log.info("Resuming after step %d, from %s", step, self._store.folder)


def _state_of(extension: Extension) -> Any:
    """A log would wait for this step's values. It is cut back on a resume, so it may be taken later."""
    return Late(extension.state_dict) if isinstance(extension, Log) else extension.state_dict()


def _loop_state(manager: Any) -> Parts:
    """Extensions and triggers can be added and removed between a save and a resume."""
    entries = manager.entries
    return Parts(
        clock={},
        own_values=PerProcess({}),
        first={},
        batches=manager.batches.state,
        extensions=Parts({it.name: it.extension for it in entries if not it.extension.first_only}),
        triggers=Parts({it.name: it.trigger for it in entries if hasattr(it.trigger, "load_state_dict")}),
    )
