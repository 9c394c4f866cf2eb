"""The plan's sections and their keys, from which both its reference and its schema are made."""

import inspect
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

from docs.generate.checkout import describe, provided
from pydantic.json_schema import GenerateJsonSchema

from meshwright.options import Options

Schema = dict[str, Any]

# The order in which a plan is usually written. Other sections follow by name.
_FIRST = ["model", "data", "quant", "lora", "precision", "optimizer", "schedule", "train", "checkpoint", "mesh"]
_FIRST += ["sharding", "executor", "generate", "cache", "attention", "rotary", "kernels"]


@dataclass(frozen=True)
class Section:
    """`choices` has the class that each value of `name` selects, if it selects any."""

    name: str
    package: str
    options: type[Options]
    default: str | None
    choices: dict[str, type[Options]]

    @property
    def summary(self) -> str:
        """After its first sentence, an interface's docstring speaks to those who implement it."""
        text = describe(self.options)
        return re.split(r"(?<=\.) ", text)[0] if self.choices else text

    def variants(self, key: str) -> list[tuple[Schema, list[str]]]:
        """Each schema that the key has, with the choices in which it does."""
        found: list[tuple[Schema, list[str]]] = []
        for name, options in self.choices.items():
            if (own := schema_of(options)["properties"].get(key)) is None:
                continue
            schemas = [schema for schema, _ in found]
            if own not in schemas:
                found.append((own, [name]))
            else:
                found[schemas.index(own)][1].append(name)
        return found

    def chosen_keys(self) -> list[str]:
        """The keys of all its choices, but `name`."""
        keys = (key for options in self.choices.values() for key in options.model_fields if key != "name")
        return list(dict.fromkeys(keys))


@cache
def sections() -> list[Section]:
    found = []
    for entry, options in provided("sections"):
        own = entry.description
        choices = {each.description.name: kind for each, kind in provided(own.choices)} if own.choices else {}
        choices = dict(sorted(choices.items(), key=lambda pair: pair[0] != own.default))
        found.append(Section(own.name, entry.plugin.package, options, own.default, choices))
    return sorted(found, key=lambda it: (_FIRST.index(it.name) if it.name in _FIRST else len(_FIRST), it.name))


def extensions() -> dict[str, tuple[type, list[str]]]:
    """By their names in `train.extensions`: the class, and its keys."""
    found = {}
    for entry, kind in provided("extensions"):
        arguments = inspect.signature(kind).parameters.values()
        keys = [each.name for each in arguments if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        found[entry.description.name] = kind, [key for key in keys if key != "trigger"]
    return found


def alternatives(schema: Schema) -> list[Schema]:
    return [each for part in schema["anyOf"] for each in alternatives(part)] if "anyOf" in schema else [schema]


class _AsWritten(GenerateJsonSchema):
    """Describes keys by their attribute docstrings, and takes them as a plan's file may have them."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def model_schema(self, schema: Any) -> Schema:
        found = super().model_schema(schema)
        for key, own in found["properties"].items():
            own["description"] = describe(schema["cls"], key)
        return found | {"description": describe(schema["cls"])}

    def function_after_schema(self, schema: Any) -> Schema:
        """pydantic checks a validated list's length afterwards, and describes that as if it were a text's."""
        found = super().function_after_schema(schema)
        if least := schema.get("metadata", {}).get("pydantic_js_updates", {}).get("minLength"):
            for each in alternatives(found):
                each |= {"minItems": least} if each.get("type") == "array" else {}
        return found

    def function_before_schema(self, schema: Any) -> Schema:
        """A validator before a list is there to make one of text."""
        found = super().function_before_schema(schema)
        kinds = {each.get("type") for each in alternatives(found)}
        is_general = schema["function"]["function"].__name__ in vars(Options)
        if "array" in kinds and "string" not in kinds and not is_general:
            return {"anyOf": [found, {"type": "string"}]}
        return found


def _plain(node: Any, definitions: Schema) -> Any:
    """In draft 7, which editors know best, with no references and no nested alternatives."""
    if isinstance(node, list):
        return [_plain(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = definitions.get(node.get("$ref", "").rpartition("/")[2], {}) | node
    found: Schema = {}
    for word, value in sorted(node.items()):
        if word == "properties":
            found[word] = {key: _plain(own, definitions) for key, own in value.items()}
        elif word == "default":
            found |= {} if value is None else {word: value}
        elif word not in ("$ref", "$defs", "format", "title", "writeOnly"):
            found["items" if word == "prefixItems" else word] = _plain(value, definitions)
    if "anyOf" in found:
        each = alternatives(found)
        found["anyOf"] = [part for index, part in enumerate(each) if part not in each[:index]]
    return found


@cache
def schema_of(options: type[Options]) -> Schema:
    whole = options.model_json_schema(schema_generator=_AsWritten)
    found: Schema = _plain(whole, whole.get("$defs", {}))
    return found
