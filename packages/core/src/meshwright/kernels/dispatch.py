"""Kernel dispatch: chooses the kernel for a call of an op, once for each kind of call."""

import inspect
import operator
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from meshwright.accelerators import accelerator_of, interpreting
from meshwright.arrays import Array, dtype_name, framework_of, is_floating, namespace
from meshwright.descriptions import Call, Kernel
from meshwright.errors import MeshwrightError, PluginError, UsageError, suggest
from meshwright.kernels.comparison import first_use_checks
from meshwright.kernels.first_use import failure, fastest_kernel
from meshwright.redaction import redacted
from meshwright.registry import Entry, registry
from meshwright.runtime.run import shard_op

__all__ = ["find_kernel", "has_kernel", "select_kernel", "why_kernels_unavailable"]

# By op, the arguments that a kernel is given only when they are in use, and only if its signature names them. So a
# kernel that was written without them neither fails on them nor drops them into its `**kwargs`.
_OPT_IN_ARGUMENTS = {
    "attention": ("branch_ids", "positions"),
    "decode_attention": ("sinks",),
    "linear_cross_entropy": ("int16",),
}


class DeclinedError(UsageError):
    """A kernel that was named cannot serve this call."""


@dataclass(frozen=True)
class Op:
    """An op's identity, and what all ops share: checks of arguments, and the call of a kernel.

    Attributes:
        name: The op's name.
        axes: The logical axes of its array arguments and results, by which it is sharded.
        crosses_shards: Whether the op shards itself over the mesh, and calls `run` on each shard.
    """

    name: str
    axes: Mapping[str, tuple[str, ...]]
    crosses_shards: bool = False

    def error(self, problem: str) -> UsageError:
        return UsageError(f"{self.name}: {problem}")

    def check_arrays(self, x: Array, *others: Array | None) -> None:
        """`x` must be floating, and the other arrays that are given must be of its framework."""
        framework = framework_of(x)
        for other in others:
            if other is not None and framework_of(other) != framework:
                raise self.error(f"it was given {framework} and {framework_of(other)} arrays. Use one kind.")
        if not is_floating(x):
            raise self.error(f"its input must be floating, not {dtype_name(x)}.")

    def check_integers(self, name: str, x: Array | None, shape: tuple[int, ...]) -> None:
        """`x` must be None, or integers of this shape."""
        if x is not None and (tuple(x.shape) != shape or is_floating(x)):
            raise self.error(f"{name} must be integers of shape {shape}, not {x.dtype} {tuple(x.shape)}.")

    def check_floats(self, name: str, x: Array | None, shape: tuple[int, ...]) -> None:
        """`x` must be None, or floats of this shape."""
        if x is not None and (tuple(x.shape) != shape or not is_floating(x)):
            raise self.error(f"{name} must be floats of shape {shape}, not {x.dtype} {tuple(x.shape)}.")

    def broadcastable(self, name: str, x: Array, shape: tuple[int, ...]) -> Array:
        """Give `x` as many axes as the shape to which it must broadcast."""
        padded = (1,) * (len(shape) - x.ndim) + tuple(x.shape)
        if x.ndim > len(shape) or any(size not in (1, full) for size, full in zip(padded, shape, strict=True)):
            raise self.error(f"{name} of shape {tuple(x.shape)} does not broadcast to the scores' {shape}.")
        return x.reshape(padded)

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
            if kernel.startswith("opaque") and not self.crosses_shards:
                function = shard_op(self.name, function)
            return function(x, *args, **kwargs)


@dataclass(frozen=True)
class Selection:
    """The outcome of choosing a kernel for a kind of call.

    Attributes:
        entry: The kernel that serves.
        passed_over: By name, why each kernel before it does not.
        failures: A sentence for each kernel that failed to load, or failed its first-use check.
    """

    entry: Entry
    passed_over: dict[str, str]
    failures: list[str]


class _Chosen:
    """Holds the kernels in use as attributes: torch.compile can call a function only if it can name it."""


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
    unchecked = first_use_checks.are_skipped
    key = name, op, framework, device, dtype, width, features, index, plain, unchecked, interpreting()
    cache = registry().cache
    if (attribute := cache.get(key)) is None:
        call = Call(op, framework, device, dtype, width, frozenset(features.split()), index, plain)
        entry = _best(call) if name is None else _named(name, call)
        kernel = entry.load()
        prefix = "opaque" if entry.description.opaque else "plain"
        attribute = f"{prefix}_{id(kernel)}"
        cache[key] = attribute
        setattr(_Chosen, attribute, kernel)
    return str(attribute)


# What torch.compiler.assume_constant_result sets, which cannot be called without importing torch.
# A compiled graph then holds the chosen kernel and nothing of the choice.
_choose._dynamo_marked_constant = True  # type: ignore[attr-defined]


def has_kernel(op: str, framework: str, device: str, dtype: str) -> bool:
    """Whether a kernel other than the reference serves the plain calls of an op.

    Args:
        op: The op's name.
        framework: "numpy", "torch" or "jax".
        device: The kind of device, such as "cpu".
        dtype: The name of the input's dtype.
    """
    key = has_kernel, op, framework, device, dtype
    cache = registry().cache
    if key not in cache:
        selection = select_kernel(Call(op, framework, device, dtype, 64, frozenset()), timed=False)
        cache[key] = selection.entry.description.name != "reference"
    return bool(cache[key])


def find_kernel(name: str, op: str, framework: str) -> Entry:
    """Look a kernel up by name, or raise an error that says which there are.

    Args:
        name: The kernel's name, such as "triton".
        op: The op's name.
        framework: "numpy", "torch" or "jax".
    """
    kernels = [entry for entry in registry().entries("kernels") if entry.description.op == op]
    named = [entry for entry in kernels if entry.description.name == name]
    if not named:
        if error := registry().uninstalled("kernels", name, f"The {name} kernel"):
            raise error
        known = [entry.description.name for entry in kernels]
        raise registry().missing(name, f"There is no {op} kernel named {name!r}. {suggest(name, known)}")
    for entry in named:
        if framework in entry.description.frameworks:
            return registry().unique("kernels", entry)
    serves = " and ".join(framework for entry in named for framework in entry.description.frameworks)
    raise UsageError(f"The {name} kernel for {op} takes {serves} arrays, not {framework}. Name another, or none.")


def _named(name: str, call: Call) -> Entry:
    entry = find_kernel(name, call.op, call.framework)
    if reason := _declines(entry, call) or _lacks_arguments(entry, call) or _fails(entry, call):
        raise DeclinedError(f"The {name} kernel cannot serve this call of {call.op}: {reason}. Name another, or none.")
    return entry


def _best(call: Call) -> Entry:
    selection = select_kernel(call)
    for problem in selection.failures:
        warnings.warn(f"{problem} Another kernel will serve {call.op}.", stacklevel=2)
    return selection.entry


def select_kernel(call: Call, *, timed: bool = True) -> Selection:
    """Select the kernel for a kind of call: go by priority, run first-use checks, and time kernels of equal priority.

    Args:
        call: The kind of call.
        timed: False while the device has other work, since times are cached. The first of equals is then taken.

    Returns:
        The registry's `entry` of the kernel that serves, by name why the ones before it were `passed_over`, and the
        `failures` of those that are broken.

    Raises:
        PluginError: No kernel can serve.
    """
    usable: list[Entry] = []
    passed_over: dict[str, str] = {}
    failures: list[str] = []
    for entry in _by_priority(call):
        kernel = entry.description
        if usable and not _are_timed_together(kernel, usable[0].description):
            continue
        if reason := _declines(registry().unique("kernels", entry), call):
            passed_over[kernel.name] = reason
            continue
        try:
            if reason := _lacks_arguments(entry, call):
                passed_over[kernel.name] = reason
                continue
            reason = _fails(entry, call)
        except PluginError as error:
            failures.append(str(error))
            continue
        if reason:
            failures.append(redacted(f"The {kernel.name} kernel is set aside: {reason}."))
        else:
            usable.append(entry)
    if not usable:
        declined = [f"{name}: {reason}." for name, reason in passed_over.items()]
        sentences = [f"No kernel can serve this call of {call.op}.", *failures, *declined, "Run `meshwright plugins`."]
        raise PluginError(" ".join(sentences))
    best = fastest_kernel(usable, call) if timed and len(usable) > 1 else usable[0]
    reason = "it was not the fastest" if timed else "a run first times it against its equal"
    passed_over |= {entry.description.name: reason for entry in usable if entry is not best}
    return Selection(best, passed_over, failures)


def _by_priority(call: Call) -> list[Entry]:
    """The kernels for the call's op and framework, best first."""
    entries = [
        entry
        for entry in registry().entries("kernels")
        if entry.description.op == call.op and call.framework in entry.description.frameworks
    ]
    return sorted(entries, key=lambda entry: -entry.description.priority)


def _are_timed_together(kernel: Kernel, other: Kernel) -> bool:
    return kernel.checked and other.checked and kernel.priority == other.priority


def why_kernels_unavailable(framework: str, device: str) -> str | None:
    """Explain what keeps Meshwright's own kernels for a kind of device from running.

    Args:
        framework: "torch" or "jax".
        device: The kind of device, such as "cuda".

    Returns:
        The text of a warning. None if they can run, or if there are none for that device.
    """
    if (name := accelerator_of(device).kernels) is None:
        return None
    try:
        obstacle = find_kernel(name, "attention", framework).description.obstacle()
    except MeshwrightError as error:
        return f"Slower kernels will serve. {error}"
    if not obstacle:
        return None
    return f"Slower kernels will serve in the place of the {name} ones: {obstacle}"


def _fails(entry: Entry, call: Call) -> str | None:
    """Load a kernel, and say how it fails its first-use check, if it does."""
    entry.load()
    if not entry.description.checked or first_use_checks.are_skipped:
        return None
    return failure(entry, call)


def _lacks_arguments(entry: Entry, call: Call) -> str | None:
    """Say which opt-in arguments of the call a kernel's signature does not name, if any. It may load the kernel."""
    in_use = [name for name in _OPT_IN_ARGUMENTS.get(call.op, ()) if name in call.features]
    if not in_use:
        return None
    kernel = entry.load()
    try:
        parameters = set(inspect.signature(kernel).parameters)
    except ValueError:  # A compiled function may have no signature.
        parameters = set()
    missing = [name for name in in_use if name not in parameters]
    return f"it does not take {' or '.join(missing)}" if missing else None


def _declines(entry: Entry, call: Call) -> str | None:
    kernel: Kernel = entry.description
    if obstacle := kernel.obstacle():
        return obstacle
    return kernel.declines(call) if kernel.declines else None
