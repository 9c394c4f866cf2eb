"""A call as JSON, so that a job's script says all that it will do, and no pickle lies in a file."""

import json
import re
import runpy
import sys
from collections.abc import Callable
from inspect import isfunction
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import SecretStr

from meshwright import Plan, UsageError

_FUNCTION = "$function"


def describe(function: Callable[..., Any], plan: Plan | None, args: tuple[Any, ...]) -> dict[str, Any]:
    arguments = [_reference(x) if callable(x) else _as_json(x, f"Argument {i}") for i, x in enumerate(args, 1)]
    return {"function": _reference(function), "plan": plan and _given(plan), "arguments": arguments}


def make(call: dict[str, Any]) -> Any:
    """In a worker."""
    scripts: dict[str, dict[str, Any]] = {}

    def found(value: Any) -> Any:
        if not (isinstance(value, dict) and _FUNCTION in value):
            return value
        if (file := value.get("script")) is None:
            return resolve_name(value[_FUNCTION])
        if file not in scripts:
            scripts[file] = runpy.run_path(file, run_name="__mp_main__")
        return scripts[file][value[_FUNCTION]]

    plans = [] if call["plan"] is None else [Plan(**call["plan"])]
    return _as_json(found(call["function"])(*plans, *map(found, call["arguments"])), "The function's result")


def _as_json(value: Any, what: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{what} is not JSON, as it must be for a SLURM job ({error}). Use a file for it.") from None


def _reference(function: Any) -> dict[str, str]:
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or not isfunction(function) or getattr(module, name, None) is not function:
        raise UsageError(
            f"A SLURM job cannot import {name or function!r}. Define it at the top of a module or script, or start Ray "
            "in an allocation with `meshwright cluster up --slurm`, which takes any function."
        )
    if module.__name__ != "__main__":
        return {_FUNCTION: f"{module.__name__}:{name}"}
    if not re.search(rb"__name__\s*==\s*['\"]__main__", Path(file).read_bytes()):
        raise UsageError(f'Each worker of a SLURM job imports {file}. Put its work under `if __name__ == "__main__":`.')
    return {_FUNCTION: name, "script": str(Path(file).absolute())}


def _given(plan: Plan) -> dict[str, Any]:
    """Only the keys that were set, since a default and a choice may differ in meaning."""
    values = plan.model_dump(mode="json", include=plan.model_fields_set & Plan.model_fields.keys())
    for name, section in sorted((plan.model_extra or {}).items()):
        if secret := [key for key, value in section if isinstance(value, SecretStr)]:
            raise UsageError(f"{name}.{secret[0]} would stand in the job's script. Export it in your shell instead.")
        values[name] = section.model_dump(mode="json", exclude_unset=True)
    return values
