"""Loads a user's own function, which a plan names as `file.py:name`."""

import hashlib
import sys
from collections.abc import Callable
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright.errors import suggest, summary
from meshwright.options import FileText, locate


def is_function(name: str) -> bool:
    """Whether a metric's or a reward's name is that of a user's function."""
    return ".py:" in name


def located(name: str, origin: str) -> str:
    """A function's file is relative to the plan that named it."""
    if not is_function(name):
        return str(name)
    file, _, function = name.rpartition(":")
    path = origin.folder / file if isinstance(origin, FileText) and not file.startswith("~") else file
    return f"{locate(path)}:{function}"


def load_function(address: str) -> Callable[..., Any]:
    """Run the file as a module, which may import those beside it, and take the function from it."""
    file, _, name = address.rpartition(":")
    path = Path(file)
    if not path.is_file():
        raise UsageError(f"{file} does not exist, so {name} cannot be loaded. Name a function as file.py:name.")
    spec = spec_from_file_location(f"meshwright_user_{hashlib.sha256(file.encode()).hexdigest()[:12]}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:  # It is a program, and can raise anything.
        raise UsageError(f"{file} cannot be loaded ({summary(error)}). Mend it.") from error
    functions: dict[str, Callable[..., Any]] = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise UsageError(f"{file} has no function {name}. {suggest(name, functions)}")
    return functions[name]
