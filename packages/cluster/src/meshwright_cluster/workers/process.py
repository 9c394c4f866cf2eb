"""A worker's process. Its one argument is its end of the connection to its keeper."""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.files.cache import cache_folder, make_own, own_folders, remove_own
from meshwright.registry import registry
from meshwright.runtime.heartbeats import COMPILE_CACHE, Regrouping, heartbeat_state
from meshwright.world import detect
from meshwright_cluster.workers.messages import Assignment, Event, Raised, Report, Returned, installed_plugins

_GRACE = 5.0
_CACHE_DAYS = 14
# A thread that is in one of these modules or functions is compiling.
_COMPILERS = (
    *("jax._src.compiler:", "jax._src.interpreters.mlir:", "jax._src.interpreters.partial_eval:"),
    *("torch._dynamo.convert_frame:", "torch._inductor.compile_fx:compile_fx", "torch.utils.cpp_extension:"),
    *("triton.compiler.", "triton.runtime.autotuner:_bench", "meshwright.kernels.timing:"),
)
_has_ended = threading.Event()


def main() -> None:
    keeper = Connection(int(sys.argv[1]))
    sending = threading.Lock()
    done = threading.Event()
    os.set_inheritable(keeper.fileno(), False)

    def send(event: Event) -> None:
        with sending, suppress(OSError):
            keeper.send(event)

    assignment: Assignment = keeper.recv()
    threading.Thread(target=_obey, args=(keeper, done), daemon=True).start()
    threading.Thread(target=_report, args=(send,), daemon=True).start()
    cache = None
    try:
        cache = _settle_in(assignment)
        end: Event = Returned(cloudpickle.dumps(_work(assignment)))
    except BaseException as error:
        end = replace(Raised.of(error), kind="regrouping") if isinstance(error, Regrouping) else Raised.of(error)
    sys.stdout.flush()
    sys.stderr.flush()
    _has_ended.set()
    send(end)
    # All leave together, since a JAX process that loses its coordinator aborts.
    done.wait()
    if cache is not None and isinstance(end, Returned):
        remove_own(cache)


def _settle_in(assignment: Assignment) -> Path | None:
    """Take on the driver's folder and import path, as far as this host has them. Return the compile cache."""
    if assignment.folder is not None:
        with suppress(OSError):
            os.chdir(assignment.folder)
    if assignment.prefixes[0] == sys.prefix:
        sys.path[:] = dict.fromkeys([*assignment.path, *sys.path])
    else:  # The driver's libraries belong to another Python.
        sys.path += [entry for entry in assignment.path if not entry.startswith(assignment.prefixes)]
    sys.argv[:], heartbeat_state.is_short = assignment.argv, assignment.is_short
    if assignment.cache is None or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return None
    cache = cache_folder("jax") / assignment.cache
    for abandoned in own_folders(cache.parent, unused_days=_CACHE_DAYS):
        if abandoned != cache:
            remove_own(abandoned)
    with suppress(OSError):  # JAX says so if it cannot write there, and compiles all the same.
        make_own(cache)
    os.environ[COMPILE_CACHE] = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    return cache


def _work(assignment: Assignment) -> Any:
    own = installed_plugins()
    for name, wanted in assignment.plugins.items():
        if name not in own:
            raise registry().missing(name, f"A worker lacks the plugin {wanted}. Install it with an entry point.")
        if own[name] != wanted:
            raise UsageError(f"A worker has the plugin {own[name]}, and not {wanted}. Install the same on every host.")
    if extra := sorted(own.keys() - assignment.plugins.keys()):
        raise UsageError(f"Only a worker has the plugin {own[extra[0]]}. Install the same plugins on every host.")
    if assignment.join is not None:
        import_module(f"meshwright.runtime.process_group.{assignment.join}").join(assignment.device, detect())
    try:
        function, args = cloudpickle.loads(assignment.work)
    except ImportError as error:
        raise UsageError(
            f"A worker cannot import what the function needs ({summary(error)}). Install it on every host, or on Ray "
            'send its folder with runtime_env = {working_dir = "."}.'
        ) from error
    return function(*args)


def _report(send: Callable[[Event], None]) -> None:
    while True:
        frames = sys._current_frames()
        stack = [frame for top in frames.values() for frame, _ in traceback.walk_stack(top)]
        names = (f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame in stack)
        is_excused = bool(heartbeat_state.excuses) or any(name.startswith(_COMPILERS) for name in names)
        top = frames[threading.main_thread().ident or 0]
        place = f"{top.f_code.co_name} ({top.f_code.co_filename}:{top.f_lineno})"
        del frames, stack, names, top  # They would keep a step's tensors alive.
        send(Report(heartbeat_state.beats, heartbeat_state.is_watched, is_excused, heartbeat_state.has_saved, place))
        time.sleep(1)


def _obey(keeper: Connection, done: threading.Event) -> None:
    """If the keeper dies, even by SIGKILL, its end closes. Then this worker ends, with what it started."""
    try:
        while (order := keeper.recv()) != "done":
            if order == "grow":
                heartbeat_state.can_grow.set()
            else:
                _deliver(order)
    except (EOFError, OSError):
        os.killpg(0, signal.SIGKILL)
    done.set()


def _deliver(number: int) -> None:
    """A signal that the driver got. Unless the function handles it, a request to stop ends the worker."""
    handler = signal.getsignal(number)
    if callable(handler) and handler is not signal.default_int_handler:
        os.kill(os.getpid(), number)
    elif number != signal.SIGUSR1 and not _has_ended.is_set():
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
