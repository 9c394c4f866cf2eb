"""The plan's JSON Schema."""

import json

from docs.generate.checkout import describe
from docs.generate.sections import Schema, Section, alternatives, extensions, schema_of, sections

from meshwright import Plan

_TEXT = {"type": "string"}


def render() -> str:
    keys = schema_of(Plan)["properties"] | {section.name: _section(section) for section in sections()}
    whole = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A Meshwright plan", "type": "object"}
    return json.dumps(whole | {"properties": keys, "additionalProperties": False}, indent=1) + "\n"


def _section(section: Section) -> Schema:
    found = _choices(section) if section.choices else dict(schema_of(section.options))
    found["properties"] = {key: _as_written(f"{section.name}.{key}", own) for key, own in found["properties"].items()}
    # Null leaves a section out, and is how an editor reads YAML's "lora:".
    kinds = ["object", "null", *["string"] * hasattr(section.options, "parse")]
    return found | {"type": kinds, "additionalProperties": False}


def _as_written(key: str, schema: Schema) -> Schema:
    """Adds the forms that a table's validator takes, and its type does not show."""
    if key == "executor.environment":
        return schema | {"additionalProperties": {"type": ["string", "number"]}}
    if key == "sharding.dcn":
        return schema | {"anyOf": [*alternatives(schema), _TEXT]}
    if key == "train.extensions":
        return {"description": schema["description"]} | _extensions()
    return schema


def _choices(section: Section) -> Schema:
    """Every choice's keys, so that an editor offers them, and then what each `name` allows of those."""
    name = {"description": describe(section.options, "name"), "enum": [*section.choices], "default": section.default}
    keys: Schema = {"name": name}
    differing = [key for key in section.chosen_keys() if len(section.variants(key)) > 1]
    for key in section.chosen_keys():
        first = section.variants(key)[0][0]
        keys[key] = {"description": first["description"]} if key in differing else first
    rules = []
    for options in dict.fromkeys(section.choices.values()):
        own = schema_of(options)
        names = [name for name, each in section.choices.items() if each is options]
        then: Schema = {"properties": {key: own["properties"][key] for key in differing if key in own["properties"]}}
        then["required"] = [key for key in own.get("required", ()) if key != "name"]
        if section.name != "executor":  # Which only warns of another's keys, so that one plan serves all.
            then["propertyNames"] = {"enum": [*own["properties"]]}
        when = {"properties": {"name": {"enum": names}}} | ({} if section.default in names else {"required": ["name"]})
        rules.append({"if": when, "then": {word: value for word, value in then.items() if value}})
    return {"description": section.summary, "properties": keys, "allOf": rules}


def _extensions() -> Schema:
    """Names, or a table of tables. One under a label that is no extension's name has a `name`."""
    names = {"enum": [*extensions()]}
    rules = []
    labels = {}
    for name, (kind, keys) in extensions().items():
        own = {"propertyNames": {"enum": ["name", "trigger", *keys]}}
        rules.append({"if": {"properties": {"name": {"const": name}}, "required": ["name"]}, "then": own})
        labels[name] = {"description": describe(kind), "if": {"required": ["name"]}, "else": own}
    each = {"type": ["object", "boolean", "null"], "properties": {"name": names}, "allOf": rules}
    return {
        "type": ["object", "array", "string"],
        "items": names,
        "properties": labels,
        "additionalProperties": {"required": ["name"]},
        "allOf": [{"additionalProperties": each}],
    }
