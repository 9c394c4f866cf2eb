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

# A JSON object with this key stands for a function.
_FUNCTION_KEY = "$function"


def describe_call(function: Callable[..., Any], plan: Plan | None, args: tuple[Any, ...]) -> dict[str, Any]:
    """Serialize `function(plan, *args)`. Functions go by name, also among the arguments."""
    arguments = [
        _function_reference(argument) if callable(argument) else _as_json(argument, f"Argument {position}")
        for position, argument in enumerate(args, 1)
    ]
    return {
        "function": _function_reference(function),
        "plan": None if plan is None else _keys_that_were_set(plan),
        "arguments": arguments,
    }


def make_call(call: dict[str, Any]) -> Any:
    """Make the call that `describe_call` has described, in a worker."""
    globals_by_script: dict[str, dict[str, Any]] = {}

    def resolve(value: Any) -> Any:
        if not (isinstance(value, dict) and _FUNCTION_KEY in value):
            return value
        name = value[_FUNCTION_KEY]
        script = value.get("script")
        if script is None:
            return resolve_name(name)
        if script not in globals_by_script:
            globals_by_script[script] = runpy.run_path(script, run_name="__mp_main__")
        return globals_by_script[script][name]

    args = [] if call["plan"] is None else [Plan(**call["plan"])]
    function = resolve(call["function"])
    args += map(resolve, call["arguments"])
    return _as_json(function(*args), "The function's result")


def _as_json(value: Any, label: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UsageError(f"{label} is not JSON, as it must be for a SLURM job ({error}). Use a file for it.") from None


def _function_reference(function: Any) -> dict[str, str]:
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or not isfunction(function) or getattr(module, name, None) is not function:
        raise UsageError(
            f"A SLURM job cannot import {name or function!r}. Define it at the top of a module or script, or start Ray "
            "in an allocation with `meshwright cluster up --slurm`, which takes any function."
        )
    if module.__name__ != "__main__":
        return {_FUNCTION_KEY: f"{module.__name__}:{name}"}
    has_main_guard = re.search(rb"__name__\s*==\s*['\"]__main__", Path(file).read_bytes())
    if not has_main_guard:
        raise UsageError(f'Each worker of a SLURM job imports {file}. Put its work under `if __name__ == "__main__":`.')
    return {_FUNCTION_KEY: name, "script": str(Path(file).absolute())}


def _keys_that_were_set(plan: Plan) -> dict[str, Any]:
    """Defaults are left out, since a default and a choice may differ in meaning."""
    values = plan.model_dump(mode="json", include=plan.model_fields_set & Plan.model_fields.keys())
    sections = plan.model_extra or {}
    for name, section in sorted(sections.items()):
        for key, value in section:
            if isinstance(value, SecretStr):
                raise UsageError(f"{name}.{key} would stand in the job's script. Export it in your shell instead.")
        values[name] = section.model_dump(mode="json", exclude_unset=True)
    return values
