"""The messages between a supervisor and its workers. Users' objects stay pickled until they have arrived."""

import io
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import cloudpickle

from meshwright import UsageError
from meshwright.errors import StoppedError, summary
from meshwright.registry import registry

#: What a worker is told: a signal to pass on, "grow" if a larger group is ready, or "done" when it may exit.
Order = int | Literal["grow", "done"]


def installed_plugins() -> dict[str, str]:
    """The working plugins by name, each described with its version."""
    return {plugin.name: str(plugin) for plugin in registry().plugins if plugin.error is None}


@dataclass(frozen=True)
class Assignment:
    """The first message to a worker: what to run, and the driver's settings to take on.

    Attributes:
        work: The function and its arguments, from `pack`.
        join: The framework whose process group is initialized first, if any.
        device: The plan's device.
        cache: The name of JAX's compilation cache, if one is to be kept.
        is_short: Whether the group is smaller than planned.
        plugins: The driver's plugins, which the worker must have too.
        argv: The driver's `sys.argv`.
        path: The driver's `sys.path`.
        prefixes: Where the driver's Python is installed.
        folder: The working directory. None leaves the worker's as it is.
    """

    work: bytes
    join: str | None = None
    device: str = "auto"
    cache: str | None = None
    is_short: bool = False
    plugins: dict[str, str] = field(default_factory=installed_plugins)
    argv: list[str] = field(default_factory=lambda: list(sys.argv))
    path: list[str] = field(default_factory=lambda: list(sys.path))
    prefixes: tuple[str, ...] = (sys.prefix, sys.base_prefix)
    folder: Path | None = field(default_factory=Path.cwd)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle drops the name of a function's file, without which a traceback shows no source."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return _code_with_filename, (value.co_filename, *self.dispatch_table[CodeType](value))
        return super().reducer_override(value)


def _code_with_filename(filename: str, make_code: Callable[..., CodeType], args: tuple[Any, ...]) -> CodeType:
    return make_code(*args).replace(co_filename=filename)


def pack(function: Callable[..., Any], *args: Any) -> bytes:
    """Pickle a call for the workers. A function that they could not import goes by value."""
    if not callable(function):
        raise UsageError(f"An executor runs a function, not {type(function).__name__}.")
    try:
        packed = io.BytesIO()
        _Pickler(packed).dump((function, args))
        return packed.getvalue()
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers ({summary(error)}). "
            "Make open files, locks and models inside the function."
        ) from error


@dataclass(frozen=True)
class Report:
    """A worker's heartbeat state, sent once a second.

    Attributes:
        beats: How many heartbeats it has had.
        is_watched: Whether its code sends heartbeats, so that their absence means a hang.
        is_excused: Whether it is compiling, saving or otherwise slow for a reason.
        has_saved: Whether it has saved a checkpoint.
        location: The function, file and line where its main thread is.
    """

    beats: int
    is_watched: bool
    is_excused: bool
    has_saved: bool
    location: str


@dataclass(frozen=True)
class Output:
    """A line that a worker has printed."""

    stream: Literal["stdout", "stderr"]
    line: str


@dataclass(frozen=True)
class Returned:
    """The function has returned this pickled value."""

    value: bytes


@dataclass(frozen=True)
class Raised:
    """The function has raised an exception.

    Attributes:
        kind: A "mistake" would only be made again, "stopped" follows a signal, and "regrouping" is no error at all.
        error: The pickled exception.
        text: Its summary, in case it cannot be unpickled.
        trace: Its traceback.
        raised_at: When, by the worker's clock.
    """

    kind: Literal["failure", "mistake", "stopped", "regrouping"]
    error: bytes
    text: str
    trace: str
    raised_at: float

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        trace = "".join(traceback.format_exception(error))
        return cls(_error_kind(error), _pickle_error(error), summary(error), trace, time.time())

    def to_exception(self, rank: int | None) -> Exception:
        try:
            error: Exception = cloudpickle.loads(self.error)
        except Exception:  # Its class may exist only on the worker.
            error = RuntimeError(self.text)
        if rank is not None:
            error.add_note(f"Raised in worker {rank}:\n{self.trace}")
        return error


@dataclass(frozen=True)
class Lost:
    """A worker has died or cannot be reached. `description` completes a sentence that begins with "Worker 3"."""

    description: str


@dataclass(frozen=True)
class Suspended:
    """A signal or a debugger has stopped the worker's process."""

    pid: int
    host: str


Event = Report | Output | Suspended | Returned | Raised | Lost


def _error_kind(error: BaseException) -> Literal["failure", "mistake", "stopped"]:
    if isinstance(error, StoppedError):
        return "stopped"
    return "mistake" if isinstance(error, UsageError) else "failure"


def _pickle_error(error: BaseException) -> bytes:
    """The error itself if it survives pickling, and otherwise a RuntimeError that names it."""
    if isinstance(error, Exception):
        with suppress(Exception):  # It holds something that cannot be pickled.
            data = bytes(cloudpickle.dumps(error))
            if str(cloudpickle.loads(data)) == str(error):
                return data
    return bytes(cloudpickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")))
