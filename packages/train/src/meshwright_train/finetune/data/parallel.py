"""An ordered parallel map over a stream of batches, which starts worker processes only once there are many."""

import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from typing import Any, TypeVar

from meshwright import MeshwrightError, UsageError
from meshwright_layers.hf.torchless import transformers_without_torch

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")
#: This many batches are done in the calling process. Starting the workers takes about as long as they do.
SERIAL_BATCHES = 16
_MAX_DEFAULT_PROCESSES = 16
# Set in each worker, so that the function is pickled once and not with every batch.
_worker_function: Callable[[Any], Any]
# What lasts as long as a worker does.
_worker_contexts = ExitStack()


def ordered_map(
    function: Callable[[_Batch], _Result], batches: Iterable[_Batch], processes: int | None, *, needs_torch: bool = True
) -> Iterator[_Result]:
    """Apply a function to each batch, and give the results in order. Of several errors, the earliest is raised.

    Args:
        function: What to apply. It must be picklable.
        batches: Its inputs, of which only a few are held at a time.
        processes: How many workers to start. None means one for each core, up to 16.
        needs_torch: Otherwise the workers import transformers without it.
    """
    processes = processes or min(_usable_cores(), _MAX_DEFAULT_PROCESSES)
    batches = iter(batches)
    serial_count = SERIAL_BATCHES if processes > 1 else None
    yield from map(function, itertools.islice(batches, serial_count))
    next_batch = next(batches, None)
    if next_batch is None:
        return
    context = multiprocessing.get_context("spawn")  # A fork would copy the locks of the frameworks' threads.
    arguments = (pickle.dumps(function), needs_torch)  # Unpickling it imports transformers, so that must wait.
    executor = ProcessPoolExecutor(processes, context, initializer=_initialize_worker, initargs=arguments)
    pending: deque[Future[_Result]] = deque()
    try:
        for future in _submit_all(executor, itertools.chain([next_batch], batches)):
            pending.append(future)
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
    except BrokenProcessPool as error:
        raise MeshwrightError(
            "A process that was tokenizing has died, most likely for lack of memory. Lower data.processes."
        ) from error
    finally:
        executor.shutdown(cancel_futures=True)


def _usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _submit_all(executor: ProcessPoolExecutor, batches: Iterator[Any]) -> Iterator[Future[Any]]:
    try:
        for batch in batches:
            yield executor.submit(_apply_in_worker, batch)
    except UsageError as error:  # An error in reading waits behind those that the earlier batches may have.
        failed: Future[Any] = Future()
        failed.set_exception(error)
        yield failed


def _initialize_worker(pickled_function: bytes, needs_torch: bool) -> None:
    global _worker_function
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    for name in ("SIGINT", "SIGUSR1"):  # They are sent to the whole group, and are the parent's to answer.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if not needs_torch:
        _worker_contexts.enter_context(transformers_without_torch())
    _worker_function = pickle.loads(pickled_function)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _apply_in_worker(batch: Any) -> Any:
    return _worker_function(batch)
