"""Installs signal handlers for the length of a block."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handling_signals(numbers: Iterable[int], handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` with each of these signals. Outside the main thread, which alone can, it does nothing."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in numbers:
                previous = signal.signal(number, lambda received, frame: handle(received))
                stack.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield
