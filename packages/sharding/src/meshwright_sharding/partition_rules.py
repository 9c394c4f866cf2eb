"""Partition rules: ordered pairs of a regular expression and a spec."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from meshwright import UsageError
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.specs import Spec, as_spec, automatic_spec, axes_in

AUTO = "auto"


class PartitionRules:
    """Each pattern is searched in a parameter's dotted path, and the first match wins.

    A pattern that has a slash is also searched in the path with slashes for its dots, as in "up/kernel".

    A spec has a mesh axis, a logical axis, a list of them or None for each dimension; those left out
    are unsharded. "auto" stands for `automatic_spec`. Scalars, and arrays of fewer than `min_size`
    elements, are replicated.

    >>> rules = PartitionRules([(r"mlp\\.up", ["mlp", "fsdp"]), (".*", [])])
    >>> rules.spec("layers.0.mlp.up.weight", (8, 4), {"fsdp": 2, "tp": 2})
    (('tp',), ('fsdp',))
    """

    def __init__(self, rules: Iterable[Sequence[Any]], *, min_size: int = 0) -> None:
        self.rules = tuple(map(_read, rules))
        self.min_size, self._patterns = min_size, [compile_pattern(pattern) for pattern, _ in self.rules]

    def __add__(self, later: "PartitionRules") -> "PartitionRules":
        """These rules, and then the later ones."""
        return PartitionRules(self.rules + later.rules, min_size=max(self.min_size, later.min_size))

    def first(self, *paths: str) -> int | None:
        """The position of the first rule that matches one of a parameter's paths."""
        return next((i for i, pattern in enumerate(self._patterns) if is_found(pattern, *paths)), None)

    def asked(self, shape: Sequence[int], *paths: str) -> Spec | None:
        """The spec as it is written, with an entry for every dimension. None for an automatic one."""
        if not shape or math.prod(shape) < self.min_size:
            return ((),) * len(shape)
        if (position := self.first(*paths)) is None:
            raise UsageError(
                f'No partition rule matches {paths[0]}. Add one, or end with (".*", []) to replicate the rest.'
            )
        pattern, spec = self.rules[position]
        if spec == AUTO:
            return None
        if any(spec[len(shape) :]):
            raise UsageError(
                f"The partition rule {pattern!r} has {len(spec)} entries, but {paths[0]} has shape {tuple(shape)}. "
                "Put a rule for it first."
            )
        return (*spec, *[()] * len(shape))[: len(shape)]

    def spec(self, path: str, shape: Sequence[int], mesh: Any, axes: LogicalAxes | None = None) -> Spec:
        """The mesh axes of each dimension. `mesh` is a `Mesh`, or sizes by name."""
        sizes = getattr(mesh, "sizes", mesh)
        asked = self.asked(shape, path)
        return automatic_spec(shape, sizes) if asked is None else (axes or LogicalAxes()).resolve(asked, sizes)


def is_found(pattern: re.Pattern[str], *paths: str) -> bool:
    """Whether the pattern is in one of the dotted paths, or in its spelling with slashes."""
    with_slashes = [path.replace(".", "/") for path in paths] if "/" in pattern.pattern else []
    return any(map(pattern.search, (*paths, *with_slashes)))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{pattern!r} is no regular expression ({error})") from None


def _read(rule: Any) -> tuple[str, Any]:
    if not isinstance(rule, list | tuple) or len(rule) != 2 or not isinstance(rule[0], str):
        raise UsageError(f"A partition rule is a pattern and a spec, not {rule!r}")
    if isinstance(rule[1], str) and rule[1] == AUTO:
        return str(rule[0]), AUTO
    spec = as_spec(rule[1])
    if len(set(axes_in(spec))) < len(axes_in(spec)):
        raise UsageError(f"The partition rule {rule[0]!r} names an axis twice. An axis can split only one dimension")
    return str(rule[0]), spec
