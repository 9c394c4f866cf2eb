"""Applies a function to a stream of batches, in order: here while there are few, and then in other processes."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from meshwright import MeshwrightError, UsageError

_A = TypeVar("_A")
_B = TypeVar("_B")
#: Starting the processes takes about as long as this many batches do.
BATCHES_ALONE = 32
_MOST_PROCESSES = 16
_function: Callable[[Any], Any]


def in_order(function: Callable[[_A], _B], batches: Iterable[_A], processes: int | None) -> Iterator[_B]:
    """Only a few batches are held at a time. Of several mistakes in them, the earliest is raised."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = processes or min(cores, _MOST_PROCESSES)
    batches = iter(batches)
    yield from map(function, itertools.islice(batches, BATCHES_ALONE if processes > 1 else None))
    if (first := next(batches, None)) is None:
        return
    # A fork would copy the locks of the frameworks' threads.
    pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), _begin, (function,))
    waiting: deque[Future[_B]] = deque()
    try:
        for future in _submitted(pool, itertools.chain([first], batches)):
            waiting.append(future)
            if len(waiting) > 2 * processes:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except BrokenProcessPool as error:
        raise MeshwrightError(
            "A process that was tokenizing has died, most likely for lack of memory. Lower data.processes."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _submitted(pool: ProcessPoolExecutor, batches: Iterator[Any]) -> Iterator[Future[Any]]:
    try:
        yield from (pool.submit(_apply, batch) for batch in batches)
    except UsageError as error:  # It waits for its turn.
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _begin(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for name in ("SIGINT", "SIGUSR1"):  # They are sent to the whole group, and are the parent's to answer.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _apply(batch: Any) -> Any:
    return _function(batch)
