"""Measures kernels when they are first needed, and keeps what was fastest on disk."""

import contextlib
import hashlib
import json
import logging
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from meshwright.errors import summary
from meshwright.files.atomic import atomic_file
from meshwright.files.cache import cache_folder

__all__ = ["fastest", "on_new_thread", "wall_seconds"]

_T = TypeVar("_T")
_log = logging.getLogger("meshwright.ops")


def on_new_thread(work: Callable[[], _T]) -> _T:
    """Do it on a new thread, to which no trace, autocast, checkpoint or `no_grad` of the caller extends."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def wall_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], *, calls: int = 10) -> float:
    """Of one call, when several are queued on the device together. A first one compiles, and does not count."""
    wait(call())
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def fastest(what: Any, candidates: Sequence[_T], seconds: Callable[[_T], float]) -> _T:
    """`what` holds all that the times depend on. It and the candidates must have the same `repr` in every process."""
    names = list(map(repr, candidates))
    file = cache_folder("tuning") / f"{hashlib.sha256(repr((what, names)).encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Then it is measured again.
        return candidates[names.index(json.loads(file.read_text("utf-8"))["fastest"])]
    times = dict(zip(names, map(seconds, candidates), strict=True))
    best = min(times, key=times.__getitem__)
    try:
        with atomic_file(file) as scratch:
            scratch.write_text(json.dumps({"what": repr(what), "seconds": times, "fastest": best}), encoding="utf-8")
    except OSError as error:
        _log.warning("What was tuned cannot be kept (%s). Set MESHWRIGHT_CACHE to another folder.", summary(error))
    return candidates[names.index(best)]
