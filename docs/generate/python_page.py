"""The Python references, for users and for the authors of plugins."""

import re
from collections.abc import Iterator
from typing import Any

import griffe
from docs.generate import exports
from docs.generate.checkout import ROOT, docstring, sources
from docs.generate.markdown import anchor, code, page, prose, table

_FOR_USERS = """\
# Python reference

These names are the public interface. A plugin's author has [more](plugin-api.md). Other modules and names may change
between releases."""
_FOR_PLUGINS = """\
# Plugin API

Beside the [Python reference](python.md), this is all that one of Meshwright's packages imports from another, so
[your plugin](../plugins.md) can do whatever ours do. These names may change in a minor release, so state the versions
that your package needs."""
_HEADINGS = {"Args:": "Argument", "Attributes:": "Attribute"}
_WIDTH = 110


def render_for_users() -> str:
    return _render(_FOR_USERS, exports.for_users())


def render_for_plugins() -> str:
    return _render(_FOR_PLUGINS, exports.for_plugins())


def _render(introduction: str, exported: exports.Exports) -> str:
    contents = [(f"[{module}]({anchor(module)})", ", ".join(map(code, items))) for module, items in exported.items()]
    parts = [introduction, table(("Module", "Names"), contents)]
    for module, items in exported.items():
        parts += [f"## {module}", _text(docstring(sources()[module]))]
        for name, item in items.items():
            parts += [f"### {name}", _declaration(name, item), _text(exports.description(item))]
            parts += _render_members(name, item)
    return page(*parts)


def _declaration(name: str, item: Any) -> str:
    source = f"[Source](../../{item.filepath.relative_to(ROOT).as_posix()})"
    if item.is_attribute:
        return source
    if item.is_function:
        return f"```py\n{_signature(name, item)}\n```\n\n{source}"
    constructor = exports.constructor(item)
    text = _signature(name, constructor) if constructor else name
    bases = [base.name for base in item.mro() if base.path in exports.public_paths() and base.name != "Options"]
    if bases:
        source += f". It extends {code(bases[0])}"
        if exports.is_options(item):
            section = bases[-1].lower()
            source += f", and its arguments are keys of [`[{section}]`](plan.md{anchor(section)})"
        source += "."
    return f"```py\nclass {text}\n```\n\n{source}"


def _render_members(name: str, item: griffe.Object) -> Iterator[str]:
    members = exports.members(item)
    rows = [(code(key), _on_one_line(docstring(it))) for key, it in members.items() if it.is_attribute]
    yield table(("Attribute", "Meaning"), rows)
    for key, member in members.items():
        if member.is_function:
            yield f"```py\n{_signature(f'{name}.{key}', member)}\n```\n\n{_text(docstring(member))}"


def _signature(name: str, function: griffe.Function) -> str:
    kinds = griffe.ParameterKind
    parts: list[str] = []
    for each in exports.parameters(function):
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(each.kind or kinds.keyword_only, "")
        if each.kind is kinds.keyword_only and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if stars or each.default is None else f" = {each.default}"
        parts.append(f"{stars}{each.name}{f': {each.annotation}' if each.annotation else ''}{default}")
    result = "" if function.name == "__init__" or not function.returns else f" -> {function.returns}"
    line = f"{name}({', '.join(parts)}){result}"
    return line if len(line) <= _WIDTH else "\n".join([f"{name}(", *(f"    {part}," for part in parts), f"){result}"])


def _text(text: str) -> str:
    """A docstring in Google's style, as Markdown."""
    if not text:
        return ""
    parts: list[str] = []
    for paragraph in re.split(r"\n\n+|\n(?=>>> )", text):
        heading, _, body = paragraph.partition("\n")
        if paragraph.startswith(">>> "):
            opening = parts.pop().removesuffix("```") if parts and parts[-1].startswith("```pycon") else "```pycon\n"
            parts.append(f"{opening}{paragraph}\n```")
        elif heading in _HEADINGS:
            (section,) = griffe.parse_google(griffe.Docstring(f"\n{paragraph}"), warnings=False)
            rows = [(code(each.name), _on_one_line(each.description)) for each in section.value]
            parts.append(table((_HEADINGS[heading], "Meaning"), rows))
        elif heading in ("Returns:", "Yields:", "Raises:"):
            parts.append(f"*{heading}* {_on_one_line(body)}")
        else:
            parts.append(paragraph if paragraph.startswith("    ") else prose(re.sub("::$", ":", paragraph)))
    return "\n\n".join(parts)


def _on_one_line(text: str) -> str:
    return prose(" ".join(text.split()))
