"""A worker's process. Its one argument is its end of the connection to its agent.

It must import nothing heavy, not even NumPy, before it has set its environment.
"""

import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from meshwright import UsageError
from meshwright.errors import summary
from meshwright.files.cache import cache_folder, list_cache_folders, make_cache_folder, remove_cache_folder
from meshwright.registry import registry
from meshwright.runtime.heartbeats import COMPILE_CACHE, Regrouping, heartbeat_state
from meshwright.world import detect
from meshwright_cluster.workers.messages import Assignment, Event, Raised, Report, Returned, installed_plugins

# The time between SIGTERM and SIGKILL.
_GRACE_SECONDS = 5.0
_MAX_UNUSED_CACHE_DAYS = 14
# A thread is compiling if the `module:function` of one of its frames starts with one of these.
_COMPILER_FRAMES = (
    "jax._src.compiler:",
    "jax._src.interpreters.mlir:",
    "jax._src.interpreters.partial_eval:",
    "torch._dynamo.convert_frame:",
    "torch._inductor.compile_fx:compile_fx",
    "torch.utils.cpp_extension:",
    "triton.compiler.",
    "triton.runtime.autotuner:_bench",
    "meshwright.kernels.timing:",
)
_function_ended = threading.Event()


def main() -> None:
    agent = Connection(int(sys.argv[1]))
    os.set_inheritable(agent.fileno(), False)
    send_lock = threading.Lock()

    def send(event: Event) -> None:
        with send_lock, suppress(OSError):
            agent.send(event)

    assignment: Assignment = agent.recv()
    may_exit = threading.Event()
    threading.Thread(target=_follow_orders, args=(agent, may_exit), daemon=True).start()
    threading.Thread(target=_send_reports, args=(send,), daemon=True).start()
    cache = None
    try:
        _adopt_driver_settings(assignment)
        cache = _set_up_compilation_cache(assignment.cache)
        ending: Event = Returned(cloudpickle.dumps(_run(assignment)))
    except Regrouping as regrouping:
        ending = replace(Raised.of(regrouping), kind="regrouping")
    except BaseException as error:
        ending = Raised.of(error)
    sys.stdout.flush()
    sys.stderr.flush()
    _function_ended.set()
    send(ending)
    # All leave together, since a JAX process that loses its coordinator aborts.
    may_exit.wait()
    if cache is not None and isinstance(ending, Returned):
        remove_cache_folder(cache)


def _adopt_driver_settings(assignment: Assignment) -> None:
    """Take on the driver's working directory and import path, as far as this host has them."""
    if assignment.folder is not None:
        with suppress(OSError):
            os.chdir(assignment.folder)
    if assignment.prefixes[0] == sys.prefix:
        sys.path[:] = dict.fromkeys([*assignment.path, *sys.path])
    else:  # The driver's libraries belong to another Python.
        sys.path += [entry for entry in assignment.path if not entry.startswith(assignment.prefixes)]
    sys.argv[:] = assignment.argv
    heartbeat_state.is_short = assignment.is_short


def _set_up_compilation_cache(name: str | None) -> Path | None:
    """Give JAX a cache that a restart finds again, unless the user has set one. Return its folder."""
    if name is None or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return None
    cache = cache_folder("jax") / name
    for abandoned in list_cache_folders(cache.parent, unused_days=_MAX_UNUSED_CACHE_DAYS):
        if abandoned != cache:
            remove_cache_folder(abandoned)
    with suppress(OSError):  # JAX says so if it cannot write there, and compiles all the same.
        make_cache_folder(cache)
    os.environ[COMPILE_CACHE] = os.environ["JAX_COMPILATION_CACHE_DIR"] = str(cache)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    return cache


def _run(assignment: Assignment) -> Any:
    _check_plugins(assignment.plugins)
    if assignment.join is not None:
        _init_process_group(assignment.join, assignment.device)
    try:
        function, args = cloudpickle.loads(assignment.work)
    except ImportError as error:
        raise UsageError(
            f"A worker cannot import what the function needs ({summary(error)}). Install it on every host, or on Ray "
            'send its folder with runtime_env = {working_dir = "."}.'
        ) from error
    return function(*args)


def _check_plugins(on_driver: dict[str, str]) -> None:
    here = installed_plugins()
    for name, wanted in on_driver.items():
        if name not in here:
            raise registry().missing(name, f"A worker lacks the plugin {wanted}. Install it with an entry point.")
        if here[name] != wanted:
            raise UsageError(f"A worker has the plugin {here[name]}, and not {wanted}. Install the same on every host.")
    if extra := here.keys() - on_driver.keys():
        raise UsageError(f"Only a worker has the plugin {here[min(extra)]}. Install the same plugins on every host.")


def _init_process_group(framework: str, device: str) -> None:
    world = detect()
    assert world is not None  # The agent has set torchrun's variables.
    if framework == "torch":
        from meshwright.runtime.process_group.torch import join as join_in_torch

        join_in_torch(device, world)
    else:
        from meshwright.runtime.process_group.jax import join as join_in_jax

        join_in_jax(device, world)


def _send_reports(send: Callable[[Event], None]) -> None:
    while True:
        top_frames = sys._current_frames()
        frames = [frame for top in top_frames.values() for frame, _ in traceback.walk_stack(top)]
        names = (f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame in frames)
        is_excused = bool(heartbeat_state.unhurried_blocks) or any(name.startswith(_COMPILER_FRAMES) for name in names)
        main_frame = top_frames[threading.main_thread().ident or 0]
        location = f"{main_frame.f_code.co_name} ({main_frame.f_code.co_filename}:{main_frame.f_lineno})"
        del top_frames, frames, names, main_frame  # They would keep a step's tensors alive.
        send(Report(heartbeat_state.beats, heartbeat_state.is_watched, is_excused, heartbeat_state.has_saved, location))
        time.sleep(1)


def _follow_orders(agent: Connection, may_exit: threading.Event) -> None:
    """If the agent dies, even by SIGKILL, its end closes. Then this worker ends, with what it started."""
    try:
        while (order := agent.recv()) != "done":
            if order == "grow":
                heartbeat_state.can_grow.set()
            else:
                _forward_signal(order)
    except (EOFError, OSError):
        os.killpg(0, signal.SIGKILL)
    may_exit.set()


def _forward_signal(number: int) -> None:
    """Act on a signal that the driver got. Unless the function handles it, a request to stop ends the worker."""
    handler = signal.getsignal(number)
    if callable(handler) and handler is not signal.default_int_handler:
        os.kill(os.getpid(), number)
    elif number != signal.SIGUSR1 and not _function_ended.is_set():
        os.killpg(0, signal.SIGTERM)
        time.sleep(_GRACE_SECONDS)
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
