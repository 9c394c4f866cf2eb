"""The sizes of a mesh's axes: as written, as resolved, and as split between fast and slow links."""

import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from meshwright import UsageError

#: Outermost first.
AXES = ("dp", "fsdp", "ep", "sp", "tp")


def read_sizes(sizes: Any) -> dict[str, int]:
    """From a mapping, or from text such as "dp:2,tp:4"."""
    if isinstance(sizes, str):
        pairs = [re.split("[:=]", item) for item in sizes.split(",") if item.strip()]
        if any(len(pair) != 2 for pair in pairs) or len({pair[0].strip() for pair in pairs}) < len(pairs):
            raise UsageError(f'The mesh {sizes!r} should name each axis once with its size, as in "dp:2,tp:4".')
        sizes = {axis.strip(): size for axis, size in pairs}
    if not isinstance(sizes, Mapping):
        raise UsageError(f'A mesh is sizes by name, such as "dp:2,tp:4", not {sizes!r}.')
    for axis, size in sizes.items():
        if not (str(axis).isidentifier() and re.fullmatch(r"-1|[1-9][0-9]*", str(size).strip())):
            raise UsageError(
                f"mesh.{axis} cannot be {size!r}: use a positive whole number, or -1 for what is left.",
                keys=[f"mesh.{axis}"],
            )
    read = {str(axis): int(size) for axis, size in sizes.items()}
    if len(open_ended := [f"mesh.{axis}" for axis, size in read.items() if size == -1]) > 1:
        raise UsageError(
            f"{' and '.join(open_ended)} are both -1, and only one axis can take what is left. Give a size."
        )
    return read


def resolve(sizes: Mapping[str, int], devices: int) -> dict[str, int]:
    """The sizes with -1 filled in. The usual axes are put in their order, and others keep their places."""
    usual = iter([axis for axis in AXES if axis in sizes])
    ordered = {(name := next(usual) if axis in AXES else axis): sizes[name] for axis in sizes}
    fixed = {axis: size for axis, size in ordered.items() if size > 1}
    product = math.prod(fixed.values())
    is_open = -1 in ordered.values()
    if devices % product or (product != devices and not is_open):
        fits = [
            f"mesh.{axis} to {choices(divisors(devices // rest) if is_open else [devices // rest])}"
            for axis, size in (fixed or ordered).items()
            if devices % (rest := product // size) == 0
        ]
        given = " and ".join(f"mesh.{axis} = {size}" for axis, size in (fixed or ordered).items())
        advice = f"Set {', or '.join(fits)}" if fits else f"Use sizes whose product divides {devices}"
        more = f", or use {'a multiple of ' * is_open}{product} devices (executor.workers)"
        raise UsageError(
            f"{given or 'An empty mesh'} cannot be laid over {devices} device{'s' * (devices > 1)}. {advice}{more}."
        )
    return {axis: devices // product if size == -1 else size for axis, size in ordered.items()}


def across_granules(sizes: Mapping[str, int], granules: int, dcn: Mapping[str, int] | None) -> dict[str, int]:
    """How many times each axis crosses the slow links between hosts or slices. They carry the outermost axes."""
    if dcn is not None:
        asked = {axis: dcn.get(axis, 1) for axis in {**sizes, **dcn}}
        rest = math.prod(size for size in asked.values() if size > 0)
        across = {axis: max(1, granules // rest) if size == -1 else size for axis, size in asked.items()}
        if math.prod(across.values()) != granules or any(sizes.get(axis, 1) % size for axis, size in across.items()):
            raise UsageError(
                f"sharding.dcn = {dict(dcn)} does not fit: its sizes must divide the mesh's, {dict(sizes)}, and "
                f"multiply to the {granules} host(s) or slice(s). Remove the key to have them chosen."
            )
        return {axis: across[axis] for axis in sizes}
    across = {}
    left = granules
    for axis, size in sizes.items():
        across[axis] = 1 if axis == "tp" else math.gcd(size, left)
        left //= across[axis]
    if left > 1:
        each = math.prod(sizes.values()) // granules
        raise UsageError(
            f"mesh.tp = {sizes['tp']} would cross the slow links between {granules} hosts or slices of {each} "
            f"device(s). Use {choices(divisors(each))}, or allow it with sharding.dcn."
        )
    return across


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def choices(values: Iterable[int]) -> str:
    *most, last = map(str, values)
    return f"{', '.join(most[:12])} or {last}" if most else last


def check_length(length: int, shards: int, what: str) -> None:
    if length % shards:
        nearest = f"{length - length % shards} or " * (length > shards) + str(length + -length % shards)
        raise UsageError(
            f"mesh.sp = {shards} does not divide {what}, {length}. "
            f"Use {choices(divisors(length))}, or a length of {nearest}."
        )


def outside_axes(axes: Iterable[str]) -> list[str]:
    """Those that belong to other plugins' strategies."""
    return [axis for axis in axes if axis not in AXES]
