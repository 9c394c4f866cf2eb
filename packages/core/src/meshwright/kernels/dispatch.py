"""Chooses the kernel for a call, once for each kind of call."""

import operator
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.accelerators import accelerator_of
from meshwright.arrays import Array, dtype_name, framework_of, is_floating, namespace
from meshwright.descriptions import Call
from meshwright.errors import MeshwrightError, PluginError, UsageError, suggest
from meshwright.kernels.comparison import checking
from meshwright.kernels.first_use import failure, winner
from meshwright.registry import Entry, registry
from meshwright.runtime.run import shard_op

__all__ = ["deliberate", "find_kernel", "interpreting", "kernels_amiss"]


class DeclinedError(UsageError):
    """A kernel that was named cannot serve this call."""


@dataclass(frozen=True)
class Op:
    """An op's name, and the logical axes of its array arguments and results.

    An op that `crosses_shards` spreads itself over the mesh, and calls `run` on each shard.
    """

    name: str
    axes: Mapping[str, tuple[str, ...]]
    crosses_shards: bool = False

    def refuse(self, problem: str) -> UsageError:
        return UsageError(f"{self.name}: {problem}")

    def check_arrays(self, x: Array, *others: Array | None) -> None:
        """`x` must be floating, and the other arrays that are given must be of its framework."""
        framework = framework_of(x)
        for other in others:
            if other is not None and framework_of(other) != framework:
                raise self.refuse(f"it was given {framework} and {framework_of(other)} arrays. Use one kind.")
        if not is_floating(x):
            raise self.refuse(f"its input must be floating, not {dtype_name(x)}.")

    def broadcasting(self, name: str, x: Array, shape: tuple[int, ...]) -> Array:
        """`x` with as many axes as the shape to which it must broadcast."""
        own = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        if x.ndim > len(shape) or any(size not in (1, full) for size, full in zip(own, shape, strict=True)):
            raise self.refuse(f"{name} of shape {tuple(x.shape)} does not broadcast to the scores' {shape}.")
        return x.reshape(own)

    def run(self, implementation: str | None, features: Mapping[str, bool], x: Array, *args: Any, **kwargs: Any) -> Any:
        """Call the chosen kernel with checked arguments."""
        xp = namespace(x)
        framework = framework_of(x)
        used = " ".join([name for name, on in features.items() if on])
        width = operator.index(x.shape[-1])
        index = 0
        plain = True
        if framework == "torch":
            index = 0 if x.is_cpu else x.device.index or 0
            plain = xp.are_plain(x, *args, *kwargs.values())
            if xp.is_transformed():  # Only PyTorch's own operators have rules for vmap and forward mode.
                implementation = "reference"
        kernel = _choose(
            implementation, self.name, framework, xp.device_kind(x), dtype_name(x), width, used, index, plain
        )
        function = getattr(_Chosen, kernel)
        with xp.exact(x):
            return (
                shard_op(self.name, function) if kernel.startswith("opaque") and not self.crosses_shards else function
            )(x, *args, **kwargs)


@dataclass(frozen=True)
class Verdict:
    """The kernel that serves a call, why each one before it does not, and how any failed its check."""

    entry: Entry
    passed_over: dict[str, str]
    failures: list[str]


class _Chosen:
    """Holds the kernels in use as attributes: torch.compile can call a function only if it can name it."""


def interpreting() -> bool:
    """Whether the kernels for accelerators are to run on the CPU, in their interpreters."""
    return os.environ.get("MESHWRIGHT_INTERPRET", "0") not in ("", "0")


def _choose(
    name: str | None,
    op: str,
    framework: str,
    device: str,
    dtype: str,
    width: int,
    features: str,
    index: int,
    plain: bool,
) -> str:
    """The attribute of `_Chosen` that serves this kind of call."""
    key = name, op, framework, device, dtype, width, features, index, plain, checking.under_way, interpreting()
    if (found := (cache := registry().cache).get(key)) is None:
        call = Call(op, framework, device, dtype, width, frozenset(features.split()), index, plain)
        entry = _best(call) if name is None else _named(name, call)
        found = cache[key] = f"{'opaque' if entry.description.opaque else 'plain'}_{id(kernel := entry.load())}"
        setattr(_Chosen, found, kernel)
    return str(found)


# What torch.compiler.assume_constant_result sets, which cannot be called without importing torch.
# A compiled graph then holds the chosen kernel and nothing of the choice.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find_kernel(name: str, op: str, framework: str) -> Entry:
    """The kernel of that name for an op and a framework, or an error that says what there is."""
    kernels = [entry for entry in registry().entries("kernels") if entry.description.op == op]
    named = [entry for entry in kernels if entry.description.name == name]
    if not named:
        known = [entry.description.name for entry in kernels]
        raise registry().uninstalled("kernels", name, f"The {name} kernel") or registry().missing(
            name, f"There is no {op} kernel named {name!r}. {suggest(name, known)}"
        )
    for entry in named:
        if framework in entry.description.frameworks:
            return registry().unique("kernels", entry)
    serves = " and ".join(framework for entry in named for framework in entry.description.frameworks)
    raise UsageError(f"The {name} kernel for {op} takes {serves} arrays, not {framework}. Name another, or none.")


def _named(name: str, call: Call) -> Entry:
    entry = find_kernel(name, call.op, call.framework)
    if reason := _declines(entry, call) or _fails(entry, call):
        raise DeclinedError(f"The {name} kernel cannot serve this call of {call.op}: {reason}. Name another, or none.")
    return entry


def _best(call: Call) -> Entry:
    verdict = deliberate(call)
    for problem in verdict.failures:
        warnings.warn(f"{problem} Another kernel will serve {call.op}.", stacklevel=2)
    return verdict.entry


def deliberate(call: Call, *, timed: bool = True) -> Verdict:
    """Go through an op's kernels by priority, check those that have not served yet, and time those that are equals.

    Args:
        call: the kind of call.
        timed: False while the device has other work, since times are kept. The first of equals is then taken.
    """
    able: list[Entry] = []
    passed_over: dict[str, str] = {}
    failures: list[str] = []
    for entry in sorted(registry().entries("kernels"), key=lambda entry: -entry.description.priority):
        kernel = entry.description
        if kernel.op != call.op or call.framework not in kernel.frameworks:
            continue
        if able and not (
            kernel.checked and able[0].description.checked and kernel.priority == able[0].description.priority
        ):
            continue
        if reason := _declines(registry().unique("kernels", entry), call):
            passed_over[kernel.name] = reason
            continue
        try:
            if reason := _fails(entry, call):
                raise PluginError(f"The {kernel.name} kernel is set aside: {reason}.")
            able.append(entry)
        except PluginError as error:
            failures.append(str(error))
    if not able:
        reasons = [*failures, *(f"{name}: {reason}." for name, reason in passed_over.items())]
        raise PluginError(
            " ".join([f"No kernel can serve this call of {call.op}.", *reasons, "Run `meshwright plugins`."])
        )
    best = winner(able, call) if timed and len(able) > 1 else able[0]
    reason = "it was not the fastest" if timed else "a run first times it against its equal"
    passed_over |= {entry.description.name: reason for entry in able if entry is not best}
    return Verdict(best, passed_over, failures)


def kernels_amiss(framework: str, device: str) -> str | None:
    """What keeps Meshwright's own kernels for this kind of device from running, if anything does."""
    if (name := accelerator_of(device).kernels) is None:
        return None
    try:
        obstacle = find_kernel(name, "attention", framework).description.obstacle()
    except MeshwrightError as error:
        return f"Slower kernels will serve. {error}"
    return obstacle and f"Slower kernels will serve in the place of the {name} ones: {obstacle}"


def _fails(entry: Entry, call: Call) -> str | None:
    entry.load()
    return failure(entry, call) if entry.description.checked and not checking.under_way else None


def _declines(entry: Entry, call: Call) -> str | None:
    kernel = entry.description
    reason: str | None = kernel.obstacle() or (kernel.declines(call) if kernel.declines else None)
    return reason
