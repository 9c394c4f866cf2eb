"""A worker of the local executor. Its one argument is its end of the connection to the driver."""

import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

import cloudpickle

from meshwright.registry import registry

_GRACE = 5.0


def main() -> None:
    driver, done = Connection(int(sys.argv[1])), threading.Event()
    os.set_inheritable(driver.fileno(), False)
    sys.path[:], sys.argv[:], plugins, work = driver.recv()
    threading.Thread(target=_watch, args=(driver, done), daemon=True).start()
    try:
        _check_plugins(plugins)
        function, args = cloudpickle.loads(work)
        message = cloudpickle.dumps((0, function(*args), None))
    except BaseException as error:
        message = cloudpickle.dumps((time.time(), _portable(error), traceback.format_exc()))
    sys.stdout.flush()
    sys.stderr.flush()
    driver.send_bytes(message)
    done.wait()


def _check_plugins(wanted: dict[str, str]) -> None:
    for name in wanted.keys() - {plugin.name for plugin in registry().plugins if plugin.error is None}:
        raise registry().missing(name, f"A worker lacks the plugin {wanted[name]}. Install it with an entry point.")


def _watch(driver: Connection, done: threading.Event) -> None:
    """If the driver dies, even by SIGKILL, its end closes. Then this worker ends, with what it started."""
    try:
        while (message := driver.recv()) != "done":
            _deliver(message)
    except (EOFError, OSError):
        os.killpg(0, signal.SIGKILL)
    done.set()


def _deliver(number: int) -> None:
    """A signal that the driver got. Unless the function handles it, a request to stop ends the worker."""
    handler = signal.getsignal(number)
    if callable(handler) and handler is not signal.default_int_handler:
        os.kill(os.getpid(), number)
    elif number != signal.SIGUSR1:
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE)
        os.killpg(0, signal.SIGKILL)


def _portable(error: BaseException) -> BaseException:
    """The error itself, if it survives the journey."""
    try:
        if isinstance(error, Exception) and str(cloudpickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    except Exception:  # It holds something that cannot travel.
        pass
    return RuntimeError(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
