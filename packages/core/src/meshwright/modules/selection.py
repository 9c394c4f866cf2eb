"""Selects parts of a model by name. A pattern is a whole name or its last parts, in which * stands for any text."""

import re
from collections.abc import Iterable

from meshwright.errors import UsageError, suggest

__all__ = ["select", "with_ancestors"]


def select(key: str, patterns: Iterable[str], candidates: dict[str, list[list[str]]], what: str) -> set[str]:
    """The paths that the patterns select. Each path has, for each layer, the names that select it."""
    known = {name for layers in candidates.values() for names in layers for name in names}
    tails = {tail for name in known for tail in _tails(name)}
    wanted = set[str]()
    for pattern in patterns:
        if not (found := _matching(pattern, tails)):
            endings = {name.rpartition(".")[2] for name in known}
            advice = suggest(pattern, [ending for ending in endings if not ending.isdigit()])
            raise UsageError(f"{key} names {pattern!r}, which is no {what} of this model. {advice}")
        wanted |= found
    selected = set()
    for path, layers in candidates.items():
        hits = [any(tail in wanted for name in names for tail in _tails(name)) for names in layers]
        if any(hits) and not all(hits):
            raise UsageError(
                f"{key} selects {layers[hits.index(True)][-1]} but not {layers[hits.index(False)][-1]}. "
                "Experts, and the layers that the JAX decoder scans, are one stack and must be alike: select it in all."
            )
        if any(hits):
            selected.add(path)
    return selected


def with_ancestors(name: str) -> list[str]:
    return [name.rsplit(".", up)[0] for up in range(name.count("."), -1, -1)]


def _matching(pattern: str, tails: set[str]) -> set[str]:
    if "*" not in pattern:
        return {pattern} & tails
    return set(filter(re.compile(".*".join(map(re.escape, pattern.split("*")))).fullmatch, tails))


def _tails(name: str) -> list[str]:
    return [name.split(".", cut)[-1] for cut in range(name.count(".") + 1)]
