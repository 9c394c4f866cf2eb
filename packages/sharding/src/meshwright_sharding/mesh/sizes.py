"""The sizes of a mesh's axes: as written, as resolved, and as split between fast and slow links."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from meshwright import UsageError

#: The axes of our own strategies, outermost first.
AXES = ("pp", "dp", "fsdp", "ep", "sp", "tp")
_MOST_CHOICES_SHOWN = 12


def read_sizes(sizes: Any) -> dict[str, int]:
    """Read sizes by name from a mapping, or from text such as "dp:2,tp:4"."""
    if isinstance(sizes, str):
        sizes = _split_text(sizes)
    if not isinstance(sizes, Mapping):
        raise UsageError(f'A mesh is sizes by name, such as "dp:2,tp:4", not {sizes!r}.')
    for axis, size in sizes.items():
        if not (str(axis).isidentifier() and re.fullmatch(r"-1|[1-9][0-9]*", str(size).strip())):
            raise UsageError(
                f"mesh.{axis} cannot be {size!r}: use a positive whole number, or -1 for what is left.",
                keys=[f"mesh.{axis}"],
            )
    numbers = {str(axis): int(size) for axis, size in sizes.items()}
    open_ended = [f"mesh.{axis}" for axis, size in numbers.items() if size == -1]
    if len(open_ended) > 1:
        raise UsageError(
            f"{' and '.join(open_ended)} are both -1, and only one axis can take what is left. Give a size."
        )
    return numbers


def _split_text(text: str) -> dict[str, str]:
    pairs = [re.split("[:=]", item) for item in text.split(",") if item.strip()]
    has_repeats = len({pair[0].strip() for pair in pairs}) < len(pairs)
    if has_repeats or any(len(pair) != 2 for pair in pairs):
        raise UsageError(f'The mesh {text!r} should name each axis once with its size, as in "dp:2,tp:4".')
    return {axis.strip(): size for axis, size in pairs}


def resolve_sizes(sizes: Mapping[str, int], devices: int) -> dict[str, int]:
    """The sizes with -1 filled in. Our own axes are put in their order, and others keep their places."""
    our_axes = iter([axis for axis in AXES if axis in sizes])
    order = [next(our_axes) if axis in AXES else axis for axis in sizes]
    ordered = {axis: sizes[axis] for axis in order}
    fixed_devices = math.prod(size for size in ordered.values() if size > 1)
    is_open = -1 in ordered.values()
    fits = devices % fixed_devices == 0 if is_open else devices == fixed_devices
    if not fits:
        raise UsageError(_misfit_message(ordered, fixed_devices, devices))
    return {axis: devices // fixed_devices if size == -1 else size for axis, size in ordered.items()}


def _misfit_message(sizes: Mapping[str, int], fixed_devices: int, devices: int) -> str:
    """Says that the sizes do not fit the devices, and which change of one size would mend that."""
    is_open = -1 in sizes.values()
    shown = {axis: size for axis, size in sizes.items() if size > 1} or sizes
    remedies = []
    for axis, size in shown.items():
        other_axes = fixed_devices // size
        if devices % other_axes == 0:
            left = devices // other_axes
            remedies.append(f"mesh.{axis} to {choices(divisors(left) if is_open else [left])}")
    given = " and ".join(f"mesh.{axis} = {size}" for axis, size in shown.items()) or "An empty mesh"
    available = f"{devices} devices" if devices > 1 else "1 device"
    advice = f"Set {', or '.join(remedies)}" if remedies else f"Use sizes whose product divides {devices}"
    needed = f"a multiple of {fixed_devices}" if is_open else fixed_devices
    return f"{given} cannot be laid over {available}. {advice}, or use {needed} devices (executor.workers)."


def across_granules(sizes: Mapping[str, int], granules: int, dcn: Mapping[str, int] | None) -> dict[str, int]:
    """How many hosts or slices each axis spans. Without `dcn`, their slow links carry the outermost axes."""
    if dcn is not None:
        return _as_dcn_says(sizes, granules, dcn)
    across = {}
    left = granules
    for axis, size in sizes.items():
        across[axis] = 1 if axis == "tp" else math.gcd(size, left)
        left //= across[axis]
    if left > 1:
        per_granule = math.prod(sizes.values()) // granules
        raise UsageError(
            f"mesh.tp = {sizes['tp']} would cross the slow links between {granules} hosts or slices of {per_granule} "
            f"device(s). Use {choices(divisors(per_granule))}, or allow it with sharding.dcn."
        )
    return across


def _as_dcn_says(sizes: Mapping[str, int], granules: int, dcn: Mapping[str, int]) -> dict[str, int]:
    requested = {axis: dcn.get(axis, 1) for axis in {**sizes, **dcn}}
    fixed_granules = math.prod(size for size in requested.values() if size > 0)
    across = {axis: max(1, granules // fixed_granules) if size == -1 else size for axis, size in requested.items()}
    divides_mesh = all(sizes.get(axis, 1) % size == 0 for axis, size in across.items())
    if math.prod(across.values()) != granules or not divides_mesh:
        raise UsageError(
            f"sharding.dcn = {dict(dcn)} does not fit: its sizes must divide the mesh's, {dict(sizes)}, and "
            f"multiply to the {granules} host(s) or slice(s). Remove the key to have them chosen."
        )
    return {axis: across[axis] for axis in sizes}


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choices(values: Iterable[int]) -> str:
    """The values for a message, as in "1, 2 or 4"."""
    *others, last = map(str, values)
    return f"{', '.join(others[:_MOST_CHOICES_SHOWN])} or {last}" if others else last


def check_length(length: int, shards: int, label: str) -> None:
    """Refuse a sequence length that sp does not divide. `label` is what the error calls it."""
    if length % shards == 0:
        return
    below = length - length % shards
    above = below + shards
    nearest = f"{below} or {above}" if length > shards else above
    raise UsageError(
        f"mesh.sp = {shards} does not divide {label}, {length}. "
        f"Use {choices(divisors(length))}, or a length of {nearest}."
    )


def outside_axes(axes: Iterable[str]) -> list[str]:
    """Those of the axes that belong to other plugins' strategies."""
    return [axis for axis in axes if axis not in AXES]
