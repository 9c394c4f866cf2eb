"""Partition rules: ordered pairs of a regular expression and a spec."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from meshwright import UsageError
from meshwright_sharding.logical_axes import LogicalAxes
from meshwright_sharding.specs import Spec, as_spec, automatic_spec, axes_in, with_ndim

#: In place of a spec, it stands for `automatic_spec`.
AUTO = "auto"


class PartitionRules:
    """Partition rules, which choose how each parameter is sharded from its name.

    Each pattern is searched in a parameter's dotted path, and the first match wins. A pattern that has a slash is
    also searched in the path with slashes for its dots, as in "up/kernel". Scalars are replicated.

    Args:
        rules: Pairs of a regular expression and a spec. For each dimension, a spec has a mesh axis, a logical axis,
            a list of them, or None. Dimensions that are left out are unsharded. The spec "auto" stands for
            `automatic_spec`.
        min_size: Arrays with fewer elements are replicated.

    >>> rules = PartitionRules([(r"mlp\\.up", ["mlp", "fsdp"]), (".*", [])])
    >>> rules.spec("layers.0.mlp.up.weight", (8, 4), {"fsdp": 2, "tp": 2})
    (('tp',), ('fsdp',))
    """

    def __init__(self, rules: Iterable[Sequence[Any]], *, min_size: int = 0) -> None:
        self.rules = tuple(map(_read_rule, rules))
        self.min_size = min_size
        self._patterns = [compile_pattern(pattern) for pattern, _ in self.rules]

    def __add__(self, later: "PartitionRules") -> "PartitionRules":
        """These rules, and then the later ones."""
        return PartitionRules(self.rules + later.rules, min_size=max(self.min_size, later.min_size))

    def first(self, *paths: str) -> int | None:
        """The position of the first rule that matches a parameter, or None if none does.

        Args:
            paths: The dotted paths by which the parameter is known. A match of any one counts.
        """
        return next((position for position, pattern in enumerate(self._patterns) if matches(pattern, *paths)), None)

    def asked(self, shape: Sequence[int], *paths: str) -> Spec | None:
        """The matching rule's spec as it is written, with an entry for every dimension. None for an automatic one.

        Args:
            shape: The parameter's shape.
            paths: The dotted paths by which the parameter is known.

        Raises:
            UsageError: If no rule matches, or the rule splits more dimensions than there are.
        """
        if not shape or math.prod(shape) < self.min_size:
            return ((),) * len(shape)
        position = self.first(*paths)
        if position is None:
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
        return with_ndim(spec, len(shape))

    def spec(self, path: str, shape: Sequence[int], mesh: Any, axes: LogicalAxes | None = None) -> Spec:
        """The mesh axes that split each dimension of a parameter.

        Args:
            path: The parameter's dotted path.
            shape: Its shape.
            mesh: A `Mesh`, or the sizes of the axes by name.
            axes: The mesh axes of the logical ones. By default, `LogicalAxes()`.
        """
        sizes = getattr(mesh, "sizes", mesh)
        requested = self.asked(shape, path)
        if requested is None:
            return automatic_spec(shape, sizes)
        return (axes or LogicalAxes()).resolve(requested, sizes)


def matches(pattern: re.Pattern[str], *paths: str) -> bool:
    """Whether the pattern is found in one of the dotted paths, or in its spelling with slashes."""
    with_slashes = [path.replace(".", "/") for path in paths] if "/" in pattern.pattern else []
    return any(map(pattern.search, (*paths, *with_slashes)))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise UsageError(f"{pattern!r} is no regular expression ({error})") from None


def _read_rule(rule: Any) -> tuple[str, Any]:
    if not isinstance(rule, list | tuple) or len(rule) != 2 or not isinstance(rule[0], str):
        raise UsageError(f"A partition rule is a pattern and a spec, not {rule!r}")
    pattern, written = rule
    if isinstance(written, str) and written == AUTO:
        return str(pattern), AUTO
    spec = as_spec(written)
    axes = axes_in(spec)
    if len(set(axes)) < len(axes):
        raise UsageError(f"The partition rule {pattern!r} names an axis twice. An axis can split only one dimension")
    return str(pattern), spec
