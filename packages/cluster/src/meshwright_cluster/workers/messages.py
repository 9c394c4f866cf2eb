"""What passes between a supervisor and its workers. Users' objects stay pickled until they reach their end."""

import io
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import cloudpickle

from meshwright import UsageError
from meshwright.errors import StoppedError, summary
from meshwright.registry import registry

#: A signal to pass on, word that a larger group is ready, or leave to exit.
Order = int | Literal["grow", "done"]


def installed_plugins() -> dict[str, str]:
    return {plugin.name: str(plugin) for plugin in registry().plugins if plugin.error is None}


@dataclass(frozen=True)
class Assignment:
    """`cache` names JAX's compile cache, if one is to be kept. With `is_short`, the group is smaller than planned."""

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
            return _code_in, (value.co_filename, *self.dispatch_table[CodeType](value))
        return super().reducer_override(value)


def _code_in(file: str, make: Callable[..., CodeType], parts: tuple[Any, ...]) -> CodeType:
    return make(*parts).replace(co_filename=file)


def pack(function: Callable[..., Any], *args: Any) -> bytes:
    if not callable(function):
        raise UsageError(f"An executor runs a function, not {type(function).__name__}.")
    try:
        _Pickler(packed := io.BytesIO()).dump((function, args))
        return packed.getvalue()
    except Exception as error:
        raise UsageError(
            f"The function or its arguments cannot be sent to the workers ({summary(error)}). "
            "Make open files, locks and models inside the function."
        ) from error


@dataclass(frozen=True)
class Report:
    """Sent once a second. `place` is where the main thread is."""

    beats: int
    is_watched: bool
    is_excused: bool
    has_saved: bool
    place: str


@dataclass(frozen=True)
class Output:
    stream: Literal["stdout", "stderr"]
    line: str


@dataclass(frozen=True)
class Returned:
    value: bytes


@dataclass(frozen=True)
class Raised:
    """A "mistake" would only be made again, and "stopped" follows a signal. "regrouping" is no error at all."""

    kind: Literal["failure", "mistake", "stopped", "regrouping"]
    error: bytes
    text: str
    trace: str
    moment: float

    @classmethod
    def of(cls, error: BaseException) -> "Raised":
        kind: Any = "mistake" if isinstance(error, UsageError) else "failure"
        trace = "".join(traceback.format_exception(error))
        return cls(
            "stopped" if isinstance(error, StoppedError) else kind, _portable(error), summary(error), trace, time.time()
        )

    def rebuilt(self, rank: int | None) -> Exception:
        try:
            error: Exception = cloudpickle.loads(self.error)
        except Exception:  # Its class may exist only on the worker.
            error = RuntimeError(self.text)
        if rank is not None:
            error.add_note(f"Raised in worker {rank}:\n{self.trace}")
        return error


@dataclass(frozen=True)
class Lost:
    """`how` goes on from "Worker 3"."""

    how: str


@dataclass(frozen=True)
class Suspended:
    """A signal or a debugger has stopped the worker's process."""

    pid: int
    host: str


Event = Report | Output | Suspended | Returned | Raised | Lost


def _portable(error: BaseException) -> bytes:
    """The error itself, if it survives the journey."""
    try:
        if isinstance(error, Exception) and str(cloudpickle.loads(data := cloudpickle.dumps(error))) == str(error):
            return bytes(data)
    except Exception:  # It holds something that cannot travel.
        pass
    return bytes(cloudpickle.dumps(RuntimeError(f"{type(error).__name__}: {error}")))
