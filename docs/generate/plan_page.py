"""The plan's reference."""

import json
from collections.abc import Iterator

from docs.generate.checkout import describe
from docs.generate.markdown import anchor, code, page, prose, table
from docs.generate.sections import Schema, Section, alternatives, extensions, schema_of, sections

from meshwright import Plan

_INTRODUCTION = """\
# The plan's keys

[Fine-tuning](../fine-tuning.md#plans) says how a plan is written, and how an editor checks it with
[the JSON Schema](plan.schema.json). Where a key has no default, its meaning says what holds without it."""
_HEADER = ("Key", "Takes", "Default", "Only with", "Meaning")
_KINDS = {"string": "text", "boolean": "true or false", "object": "table", "array": "list"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def render() -> str:
    contents = ", ".join(f"[{each.name}]({anchor(each.name)})" for each in sections())
    parts = [_INTRODUCTION, f"The sections are {contents}. These keys come before them:", _table(_keys(None))]
    for section in sections():
        parts += [f"## {section.name}", f"{prose(section.summary)} From `{section.package}`.", _names(section)]
        parts.append(_table(_keys(section)))
    rows = [
        (code(name), code(*keys), f"[{kind.__name__}](python.md{anchor(kind.__name__)})")
        for name, (kind, keys) in extensions().items()
    ]
    extra = "The tables of `train.extensions`. Each also takes a [`trigger`](../loop.md#triggers)."
    return page(*parts, "## Extensions", extra, table(("Name", "Keys", "Described as"), rows))


def undescribed() -> list[str]:
    found = [key for section in (None, *sections()) for key, own, *_ in _keys(section) if not own["description"]]
    found += [f"[{each.name}]" for each in sections() if not each.summary]
    found += [f"{each.name}.name" for each in sections() if each.choices and not describe(each.options, "name")]
    for section in sections():
        found += [f"{section.name}.name = {name}" for name, kind in section.choices.items() if not describe(kind)]
    return list(dict.fromkeys(found))


_Key = tuple[str, Schema, bool, list[str]]


def _keys(section: Section | None) -> Iterator[_Key]:
    """Each key's path and schema, whether it is required, and the choices that have it, unless all do."""
    if section is None or not section.choices:
        yield from _within(f"{section.name}." if section else "", schema_of(section.options if section else Plan))
        return
    for key in section.chosen_keys():
        for own, names in section.variants(key):
            required = section.choices[names[0]].model_fields[key].is_required()
            only_with = names if len(names) < len(section.choices) else []
            yield f"{section.name}.{key}", own, required, only_with
            for inner in _tables(own):
                yield from ((*inner_key[:3], only_with) for inner_key in _within(f"{section.name}.{key}.", inner))


def _within(prefix: str, schema: Schema, seen: list[Schema] | None = None) -> Iterator[_Key]:
    """A table that several keys take is listed under the first."""
    seen = [] if seen is None else seen
    for key, own in schema["properties"].items():
        yield prefix + key, own, key in schema.get("required", ()), []
        for inner in _tables(own):
            if inner["properties"] not in seen:
                seen.append(inner["properties"])
                yield from _within(f"{prefix}{key}.", inner, seen)


def _tables(schema: Schema) -> Iterator[Schema]:
    for each in alternatives(schema):
        if "properties" in each:
            yield each
        elif isinstance(each.get("items"), dict):
            yield from _tables(each["items"])


def _table(keys: Iterator[_Key]) -> str:
    rows = [
        (code(key), _takes(own), "required" if required else _default(own), code(*names), prose(own["description"]))
        for key, own, required, names in keys
    ]
    return table(_HEADER, rows)


def _names(section: Section) -> str:
    rows = []
    for options in dict.fromkeys(section.choices.values()):
        names = [name for name, each in section.choices.items() if each is options]
        mark = " (the default)" if names == [section.default] else ""
        rows.append((code(*names) + mark, prose(describe(options))))
    return table((code(f"{section.name}.name"), "Meaning"), rows)


def _default(schema: Schema) -> str:
    if (value := schema.get("default", [])) in ([], {}):
        return ""
    return code(value if isinstance(value, str) else json.dumps(value))


def _takes(schema: Schema) -> str:
    kinds = [_kind(each) for each in alternatives(schema) if each.get("type") != "null"]
    return " or ".join(dict.fromkeys(kinds))


def _kind(schema: Schema) -> str:
    if "enum" in schema or "const" in schema:
        return code(*map(str, schema.get("enum") or [schema["const"]]))
    kind = schema.get("type", "anything")
    bounds = [f"{sign} {schema[word]:g}" for word, sign in _BOUNDS.items() if abs(schema.get(word, 2**63)) < 2**63]
    return f"{_KINDS.get(kind, kind)} {', '.join(bounds)}".strip()
