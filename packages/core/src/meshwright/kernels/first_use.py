"""The first-use check: on each device, a kernel is compared with the reference, and timed against its equals.

Each op's file says on which inputs, with `checked_on` and `timed_on`.
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from meshwright.arrays import Array
from meshwright.descriptions import Call
from meshwright.errors import summary
from meshwright.kernels.comparison import Sample, backend, compare, seconds_of
from meshwright.kernels.timing import fastest, on_new_thread
from meshwright.registry import Entry, registry
from meshwright.runtime.run import outside_run

#: Draws an f32 array from the standard normal distribution, given its sizes.
Normal = Callable[..., Array]
_Samples = Callable[[Call, Normal], Iterable[Sample]]
_S = TypeVar("_S", bound=_Samples)

#: A length for samples: some full tiles, and a partial one.
LENGTH = 144
_CHECKED_ON: dict[str, _Samples] = {}
_TIMED_ON: dict[str, _Samples] = {}


def checked_on(op: str) -> Callable[[_S], _S]:
    """Marks the function that yields small inputs of a call's kind, on which the op's kernels are checked."""
    return _registering_in(_CHECKED_ON, op)


def timed_on(op: str) -> Callable[[_S], _S]:
    """Marks the function that yields a large input of a call's kind, or none if that kind is not timed."""
    return _registering_in(_TIMED_ON, op)


def _registering_in(table: dict[str, _Samples], op: str) -> Callable[[_S], _S]:
    def add(samples: _S) -> _S:
        table[op] = samples
        return samples

    return add


def in_use(call: Call, **arguments: Any) -> dict[str, Any]:
    """Those of the optional arguments that are among the call's features."""
    return {name: value for name, value in arguments.items() if name in call.features}


def samples(call: Call) -> list[Sample]:
    """The samples on which a kernel is checked, before it serves this kind of call."""
    return _draw_samples(_CHECKED_ON, call)


def failure(entry: Entry, call: Call) -> str | None:
    """Check a kernel on small inputs of this kind, and say how it failed. Widths count by their power of two."""

    def check() -> str | None:
        try:
            for sample in samples(call):
                compare(sample, entry.description.name, call.framework, _dtype(call), _device(call))
        except Exception as error:
            return f"it failed its check against the reference on {_device(call)} ({summary(error)})"
        return None

    if not _has_device(call):
        return None
    cache = registry().cache
    key = ("failure", entry.description.name, replace(call, width=call.width.bit_length()))
    if key not in cache:
        with outside_run():
            cache[key] = on_new_thread(check)
    reason: str | None = cache[key]
    return reason


def fastest_kernel(entries: list[Entry], call: Call) -> Entry:
    """Time kernels on a typical input, forward and backward. Where nothing can be measured, the first is taken."""
    hardware = backend(call.framework).hardware(_device(call)) if _has_device(call) else None
    typical = _draw_samples(_TIMED_ON, call) if hardware else []
    if not typical:
        return entries[0]
    by_name = {entry.description.name: entry for entry in entries}

    def seconds(name: str) -> float:
        try:
            return seconds_of(typical[0], name, call.framework, _dtype(call), _device(call))
        except Exception:  # Such as memory that the model has taken.
            return float("inf")

    versions = [entry.plugin.version for entry in entries]
    key = (call.op, call.dtype, call.width, sorted(call.features), hardware, versions)
    with outside_run():
        best = on_new_thread(lambda: fastest(key, list(by_name), seconds))
    return by_name[best]


def _draw_samples(table: dict[str, _Samples], call: Call) -> list[Sample]:
    for entry in registry().entries("kernels"):
        if (entry.description.name, entry.description.op) == ("reference", call.op):
            entry.load()  # That imports the op's file, which fills the tables.
    if call.op not in table:
        return []
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape, np.float32)

    return list(table[call.op](call, normal))


def _has_device(call: Call) -> bool:
    """JAX also compiles for TPUs that this machine does not have."""
    return call.device != "tpu" or sys.modules["jax"].default_backend() == "tpu"


def _device(call: Call) -> str:
    return f"{call.device}:{call.index}"


def _dtype(call: Call) -> str:
    return "float32" if call.dtype.startswith("float8") else call.dtype
