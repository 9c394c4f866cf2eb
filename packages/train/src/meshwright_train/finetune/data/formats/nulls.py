"""Tells a null that was written among a tool call's arguments from one that only pads an Arrow struct.

A struct has every field that any example has, and null in those that this one lacks.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import Place


class Struct(dict[str, Any]):
    """The fields of an Arrow struct that have a value.

    Attributes:
        all_fields: The names of all its fields, in their order.
        always_null: The names of those that have a value in no example, and so must have been written as null.
    """

    all_fields: tuple[str, ...]
    always_null: frozenset[str]


class NullRestorer:
    """Restores the null arguments of the tool calls in one file."""

    def __init__(self) -> None:
        self._function_by_argument: dict[str, str] = {}

    def restore(self, example: dict[str, Any], where: Place) -> None:
        """Put the written nulls back into an example's tool calls.

        Args:
            example: The example, which is changed in place.
            where: Its place.
        """
        for call in list(_nested_objects(example)):
            key = "input" if call.get("type") == "tool_use" else "arguments"
            arguments = call.get(key)
            if isinstance(arguments, Struct) and isinstance(call.get("name"), str):
                schema = _parameter_schema(example, call["name"])
                if schema is None:
                    self._claim(arguments.always_null, call["name"], where)
                call[key] = _with_nulls(arguments, schema)

    def _claim(self, null_arguments: frozenset[str], function: str, where: Place) -> None:
        """Without a schema, a null argument can be placed only if a single function could have it."""
        for name in sorted(null_arguments):
            if self._function_by_argument.setdefault(name, function) != function:
                raise UsageError(
                    f"{where}: some tool calls have the argument {name!r} as null, and the file cannot say which. "
                    "Store the arguments as JSON text, or give each row its tools."
                )


def _with_nulls(value: Any, schema: Any) -> Any:
    if isinstance(value, list):
        item_schema = schema.get("items") if isinstance(schema, dict) else None
        return [_with_nulls(item, item_schema) for item in value]
    if not isinstance(value, Struct):
        return value
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(properties, dict):
        required = schema.get("required") or ()
        may_be_null = {
            name
            for name, property_schema in properties.items()
            if name in required or name in value.always_null or _is_nullable(property_schema)
        }
    else:
        properties = {}
        may_be_null = set(value.always_null)
    names = (name for name in value.all_fields if name in value or name in may_be_null)
    return {name: _with_nulls(value.get(name), properties.get(name)) for name in names}


def _is_nullable(schema: Any) -> bool:
    return any(node.get("nullable") is True or "null" in str(node.get("type")) for node in _nested_objects(schema))


def _parameter_schema(example: dict[str, Any], function: str) -> dict[str, Any] | None:
    """The JSON schema of a function's parameters, if the example has it among its tools."""
    tools = next((value for key, value in example.items() if key.lower() in ("tools", "functions")), None)
    with suppress(ValueError, RecursionError):
        if isinstance(tools, str):
            tools = json.loads(tools)
        for tool in _nested_objects(tools):
            schema = tool.get("parameters") or tool.get("input_schema")
            if tool.get("name") == function and isinstance(schema, dict):
                return {"properties": {}} | schema
    return None


def _nested_objects(value: Any) -> Iterator[dict[str, Any]]:
    """Every object in a value, at any depth. Lists of integers, which may be long, are not searched."""
    if isinstance(value, dict):
        yield value
        for item in value.values():
            yield from _nested_objects(item)
    elif isinstance(value, list) and value and not isinstance(value[0], int):
        for item in value:
            yield from _nested_objects(item)
