"""What a contender is, and how its turn is timed."""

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
class Contender:
    """`load` fills what `target` has made. `begin` starts a background save, and returns what waits for it."""

    save: Callable[[Path], object]
    target: Callable[[], State]
    load: Callable[[Path, State], State]
    begin: Callable[[Path], Callable[[], object]] | None = None
    copy: Callable[[State], object] | None = None


def ours(state: State, target: Callable[[], State], copy: Callable[[State], object], ready: Any) -> Contender:
    stores: dict[Path, Store] = {}

    def load(folder: Path, into: State) -> State:
        Store(folder).restore(into)
        ready(into)
        return into

    def begin(folder: Path) -> Callable[[], object]:
        """One store for all turns, as a run has."""
        store = stores[folder] = stores.get(folder) or Store(folder, background=True)
        store.save(1, state)
        return store.wait

    return Contender(lambda folder: Store(folder).save(1, state), target, load, begin, copy)


def plain(values: State) -> Contender:
    def save(folder: Path) -> None:
        folder.mkdir()
        with (folder / "bytes").open("wb") as file:
            for value in values.values():
                file.write(value.data)
            file.flush()
            os.fsync(file.fileno())

    def load(folder: Path, into: State) -> State:
        with (folder / "bytes").open("rb") as file:
            for value in into.values():
                file.readinto(value.data)
        return into

    return Contender(save, lambda: {name: np.ones_like(value) for name, value in values.items()}, load)


def take_turn(contender: Contender, folder: Path, values: State) -> dict[str, float]:
    seconds = {}

    def timed(key: str, work: Callable[..., Any], *args: Any) -> Any:
        start = time.perf_counter()
        result = work(*args)
        seconds[key] = time.perf_counter() - start
        return result

    folder.mkdir()
    _settle(folder)
    timed("save", contender.save, saved := folder / "saved")
    _settle(folder)
    for key in ("cold_load", "warm_load"):
        found = timed(key, contender.load, saved, contender.target())
        if not all(np.array_equal(np.asarray(found[name]), value) for name, value in values.items()):
            raise MeshwrightError("A contender loaded other values than it saved.")
        del found
    if contender.copy is not None:
        timed("copy", contender.copy, contender.target())
    if contender.begin is not None:
        timed("held_up", contender.begin, folder / "background")()
    return seconds


def _settle(folder: Path) -> None:
    """Finish all writes, and drop the files from the operating system's cache where it can be asked to."""
    os.sync()
    for path in folder.rglob("*") if hasattr(os, "posix_fadvise") else ():
        if path.is_file():
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
