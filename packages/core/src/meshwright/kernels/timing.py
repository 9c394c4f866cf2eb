"""Autotuning: times kernels when they are first needed, and caches the fastest on disk."""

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
    """Call a function on a new thread, to which no trace, autocast, checkpoint or `no_grad` of the caller extends.

    Args:
        work: The function. Its result is returned, and its error raised.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def wall_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], *, calls: int = 10) -> float:
    """Time one call, with several queued on the device together. A first one compiles, and does not count.

    Args:
        call: Launches the work, and returns its results.
        wait: Blocks until the device has computed such results.
        calls: How many are queued in each of three rounds. The median round counts.
    """
    wait(call())
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        rounds.append((time.perf_counter() - start) / calls)
    return statistics.median(rounds)


def fastest(key: Any, candidates: Sequence[_T], seconds: Callable[[_T], float]) -> _T:
    """Autotune: return the fastest candidate, from the cache on disk or else by timing them all.

    Args:
        key: All that the times depend on. Its `repr` must be the same in every process.
        candidates: Kernels' names, tile sizes or the like, with such a `repr` too.
        seconds: Times one candidate.
    """
    names = list(map(repr, candidates))
    digest = hashlib.sha256(repr((key, names)).encode()).hexdigest()
    file = cache_folder("tuning") / f"{digest[:32]}.json"
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # Then it is measured again.
        cached = json.loads(file.read_text("utf-8"))
        return candidates[names.index(cached["fastest"])]
    times = dict(zip(names, map(seconds, candidates), strict=True))
    best = min(times, key=times.__getitem__)
    try:
        with atomic_file(file) as scratch:
            scratch.write_text(json.dumps({"what": repr(key), "seconds": times, "fastest": best}), encoding="utf-8")
    except OSError as error:
        _log.warning("What was tuned cannot be kept (%s). Set MESHWRIGHT_CACHE to another folder.", summary(error))
    return candidates[names.index(best)]
