"""Selects modules or parameters of a model by name, as `lora.targets` does.

A pattern is a full dotted name or its last parts, in which * stands for any text.
"""

import re
from collections.abc import Iterable

from meshwright.errors import UsageError, suggest

__all__ = ["matching", "select", "with_ancestors"]


def select(key: str, patterns: Iterable[str], candidates: dict[str, list[list[str]]], noun: str) -> set[str]:
    """Find the paths that patterns select.

    Args:
        key: The plan's key that holds the patterns, for errors.
        patterns: The patterns.
        candidates: By path, and for each layer of its stack, the names that select it. The layer's own comes last.
        noun: What errors call a candidate, such as "linear layer".

    Raises:
        UsageError: A pattern matches nothing, or only some layers of a stack are selected.

    >>> select("lora.targets", ["*_proj"], {"a": [["mlp.up_proj"]], "b": [["lm_head"]]}, "layer")
    {'a'}
    """
    known = {name for layers in candidates.values() for names in layers for name in names}
    suffixes = {suffix for name in known for suffix in _suffixes(name)}
    matched = set[str]()
    for pattern in patterns:
        matches = _matching(pattern, suffixes)
        if not matches:
            endings = {name.rpartition(".")[2] for name in known}
            advice = suggest(pattern, [ending for ending in endings if not ending.isdigit()])
            raise UsageError(f"{key} names {pattern!r}, which is no {noun} of this model. {advice}")
        matched |= matches
    selected = set()
    for path, layers in candidates.items():
        hits = [any(suffix in matched for name in names for suffix in _suffixes(name)) for names in layers]
        if not any(hits):
            continue
        if not all(hits):
            included = layers[hits.index(True)][-1]
            excluded = layers[hits.index(False)][-1]
            raise UsageError(
                f"{key} selects {included} but not {excluded}. "
                "Experts, and the layers that the JAX decoder scans, are one stack and must be alike: select it in all."
            )
        selected.add(path)
    return selected


def matching(patterns: Iterable[str], names: Iterable[str]) -> set[str]:
    """Find the names that patterns select. Unlike in `select`, a pattern may match nothing.

    Args:
        patterns: The patterns.
        names: Dotted names.

    >>> matching(["*_proj", "gate"], ["mlp.up_proj", "lm_head"])
    {'mlp.up_proj'}
    """
    suffixes = {name: _suffixes(name) for name in names}
    known = {suffix for own in suffixes.values() for suffix in own}
    matched = {suffix for pattern in patterns for suffix in _matching(pattern, known)}
    return {name for name, own in suffixes.items() if not matched.isdisjoint(own)}


def with_ancestors(name: str) -> list[str]:
    """The names of the modules around a module, outermost first, and then its own.

    Args:
        name: A dotted name.

    >>> with_ancestors("layers.0.mlp")
    ['layers', 'layers.0', 'layers.0.mlp']
    """
    parts = name.split(".")
    return [".".join(parts[:stop]) for stop in range(1, len(parts) + 1)]


def _matching(pattern: str, suffixes: set[str]) -> set[str]:
    if "*" not in pattern:
        return {pattern} & suffixes
    regex = re.compile(".*".join(map(re.escape, pattern.split("*"))))
    return set(filter(regex.fullmatch, suffixes))


def _suffixes(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
