"""The interface through which the baselines and our store are timed, and the two that need no framework."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import MeshwrightError
from meshwright.arrays import Array
from meshwright_checkpoint import Store

State = dict[str, Array]


@dataclass(frozen=True)
class Checkpointer:
    """One way to save and load a state: a baseline's, or ours.

    Attributes:
        save: Saves the state into a folder.
        make_target: Makes a state of the same shapes to load into.
        load: Loads a folder into such a target, and returns the loaded state.
        start_save: Starts a background save, and returns the function that waits for it.
        copy: Copies the state into a target, which is the least that a background save must do.
    """

    save: Callable[[Path], object]
    make_target: Callable[[], State]
    load: Callable[[Path, State], State]
    start_save: Callable[[Path], Callable[[], object]] | None = None
    copy: Callable[[State], object] | None = None


def our_store(
    state: State,
    make_target: Callable[[], State],
    copy: Callable[[State], object],
    block_until_ready: Callable[[State], object],
) -> Checkpointer:
    background_stores: dict[Path, Store] = {}

    def save(folder: Path) -> None:
        Store(folder).save(1, state)

    def load(folder: Path, target: State) -> State:
        Store(folder).restore(target)
        block_until_ready(target)
        return target

    def start_save(folder: Path) -> Callable[[], object]:
        if folder not in background_stores:  # One store serves all rounds, as it would a run.
            background_stores[folder] = Store(folder, background=True)
        store = background_stores[folder]
        store.save(1, state)
        return store.wait

    return Checkpointer(save, make_target, load, start_save, copy)


def plain_write(values: State) -> Checkpointer:
    def save(folder: Path) -> None:
        folder.mkdir()
        with (folder / "bytes").open("wb") as file:
            for value in values.values():
                file.write(value.data)
            file.flush()
            os.fsync(file.fileno())

    def make_target() -> State:
        return {name: np.ones_like(value) for name, value in values.items()}

    def load(folder: Path, target: State) -> State:
        with (folder / "bytes").open("rb") as file:
            for value in target.values():
                file.readinto(value.data)
        return target

    return Checkpointer(save, make_target, load)


def time_round(checkpointer: Checkpointer, folder: Path, values: State) -> dict[str, float]:
    """The seconds that each operation takes, by name. `values` is what a load must give."""
    seconds = {}

    def timed(operation: str, work: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = work(*args)
        seconds[operation] = time.perf_counter() - start
        return result

    folder.mkdir()
    checkpoint = folder / "saved"
    _drop_page_cache(folder)
    timed("save", checkpointer.save, checkpoint)
    _drop_page_cache(folder)
    for operation in ("cold_load", "warm_load"):
        loaded = timed(operation, checkpointer.load, checkpoint, checkpointer.make_target())
        if not all(np.array_equal(np.asarray(loaded[name]), value) for name, value in values.items()):
            raise MeshwrightError("A contender loaded other values than it saved.")
        del loaded
    if checkpointer.copy is not None:
        timed("copy", checkpointer.copy, checkpointer.make_target())
    if checkpointer.start_save is not None:
        wait = timed("held_up", checkpointer.start_save, folder / "background")
        wait()
    return seconds


def _drop_page_cache(folder: Path) -> None:
    """Finish all writes, and drop the files from the operating system's cache where it can be asked to."""
    os.sync()
    if not hasattr(os, "posix_fadvise"):
        return
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
