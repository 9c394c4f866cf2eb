"""What this checkout's packages define, whatever else is installed and whether or not it can run here."""

import tomllib
from functools import cache
from itertools import takewhile
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import griffe

from meshwright.registry import Entry, Plugin, Registry

ROOT = Path(__file__).parents[2]


@cache
def _registry() -> Registry:
    found = Registry()
    for path in sorted(ROOT.glob("packages/*/pyproject.toml")):
        project = tomllib.loads(path.read_text(encoding="utf-8"))["project"]
        for name, target in project["entry-points"]["meshwright"].items():
            module = resolve_name(target)
            plugin = Plugin(name, project["name"], "")
            found.add(plugin, lambda module=module: module)  # type: ignore[misc]
            if plugin.error:
                raise plugin.error
    return found


def provided(kind: str) -> list[tuple[Entry, Any]]:
    """Everything of one kind, such as "sections", with its implementation."""
    return [(entry, resolve_name(entry.description.target)) for entry in _registry().entries(kind)]


@cache
def sources() -> griffe.ModulesCollection:
    """The packages' source, read and not imported."""
    packages = sorted(path.parent for path in ROOT.glob("packages/*/src/*/__init__.py"))
    loader = griffe.GriffeLoader(search_paths=[path.parent for path in packages], allow_inspection=False)
    for path in packages:
        loader.load(path.name, try_relative_path=False)
    return loader.modules_collection


def docstring(item: griffe.Object) -> str:
    """Its own docstring, or the `#:` comment above an attribute."""
    if item.docstring:
        return item.docstring.value
    if not item.is_attribute or not item.lineno:
        return ""
    above = map(str.strip, reversed(item.module.lines[: item.lineno - 1]))
    return " ".join(line[2:].strip() for line in reversed([*takewhile(lambda line: line.startswith("#:"), above)]))


def source_of(kind: type) -> griffe.Object | None:
    """None for another library's class."""
    if kind.__module__.partition(".")[0] not in sources().members:
        return None
    found: griffe.Object = sources()[f"{kind.__module__}.{kind.__qualname__}"]
    return found


def describe(kind: type, field: str | None = None) -> str:
    """A class's first paragraph, or the docstring that a field has in it or in its nearest base, on one line."""
    if field is None:
        source = source_of(kind)
        text = docstring(source).split("\n\n")[0].partition(">>>")[0] if source else ""
    else:
        members: list[Any] = [base.members.get(field) for base in map(source_of, kind.__mro__) if base]
        text = next(filter(None, (docstring(each) for each in members if each is not None)), "")
    return " ".join(text.split())
