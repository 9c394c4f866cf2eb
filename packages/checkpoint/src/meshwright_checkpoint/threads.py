"""Runs tasks on a few threads. Unlike concurrent.futures, it still works while the interpreter is exiting."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress


def run_in_threads(tasks: Iterable[Callable[[], object]], max_threads: int) -> None:
    """Return when all tasks are done. After an error no further task starts, and the first error is raised."""
    queue = list(tasks)[::-1]
    errors = list[BaseException]()

    def work() -> None:
        while not errors:
            try:
                task = queue.pop()
            except IndexError:
                return
            try:
                task()
            except BaseException as error:
                errors.append(error)

    started = []
    with suppress(RuntimeError):  # No thread can start, so this one does it all.
        for _ in range(min(max_threads, len(queue)) - 1):
            thread = threading.Thread(target=work, daemon=True)
            thread.start()
            started.append(thread)
    try:
        work()
    finally:
        queue.clear()
        for thread in started:
            thread.join()
    if errors:
        raise errors[0]
