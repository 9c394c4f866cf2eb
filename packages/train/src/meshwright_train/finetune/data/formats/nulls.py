"""Tells a null that was written among a tool call's arguments from one that only pads an Arrow struct.

A struct has every field that any row has, and null in those that this one lacks.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data.records import Place


class Struct(dict[str, Any]):
    """The fields that have a value. `every` has all the fields, and `unset` those that have a value in no row."""

    every: tuple[str, ...]
    unset: frozenset[str]


class Arguments:
    """Goes through the rows of one file."""

    def __init__(self) -> None:
        self._callers: dict[str, str] = {}

    def restore(self, row: dict[str, Any], where: Place) -> None:
        """Put the written nulls back into a row's calls.

        Args:
            row: The row, which is changed.
            where: Its place.
        """
        for call in list(_objects(row)):
            key = "input" if call.get("type") == "tool_use" else "arguments"
            arguments = call.get(key)
            if isinstance(arguments, Struct) and isinstance(call.get("name"), str):
                schema = _schema(row, call["name"])
                if schema is None:
                    self._claim(arguments.unset, call["name"], where)
                call[key] = _restored(arguments, schema)

    def _claim(self, fields: frozenset[str], function: str, where: Place) -> None:
        for name in sorted(fields):
            if self._callers.setdefault(name, function) != function:
                raise UsageError(
                    f"{where}: some tool calls have the argument {name!r} as null, and the file cannot say which. "
                    "Store the arguments as JSON text, or give each row its tools."
                )


def _restored(value: Any, schema: Any) -> Any:
    if isinstance(value, list):
        return [_restored(item, schema.get("items") if isinstance(schema, dict) else None) for item in value]
    if not isinstance(value, Struct):
        return value
    declared = schema.get("properties") if isinstance(schema, dict) else None
    if isinstance(declared, dict):
        required = schema.get("required") or ()
        written = {
            name for name, kind in declared.items() if name in required or name in value.unset or _is_nullable(kind)
        }
    else:
        declared = {}
        written = set(value.unset)
    kept = (name for name in value.every if name in value or name in written)
    return {name: _restored(value.get(name), declared.get(name)) for name in kept}


def _is_nullable(schema: Any) -> bool:
    return any(each.get("nullable") is True or "null" in str(each.get("type")) for each in _objects(schema))


def _schema(row: dict[str, Any], function: str) -> dict[str, Any] | None:
    """That of a function's parameters, if the row has it among its tools."""
    tools = next((value for key, value in row.items() if key.lower() in ("tools", "functions")), None)
    with suppress(ValueError, RecursionError):
        for tool in _objects(json.loads(tools) if isinstance(tools, str) else tools):
            schema = tool.get("parameters") or tool.get("input_schema")
            if tool.get("name") == function and isinstance(schema, dict):
                return {"properties": {}} | schema
    return None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict) or (isinstance(value, list) and value and not isinstance(value[0], int)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)
