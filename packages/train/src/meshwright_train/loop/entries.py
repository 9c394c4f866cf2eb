"""Collects a manager's extensions from its arguments and its plan, and gives each a unique name and a trigger."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshwright import Plan, UsageError
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.loop.naming import merge_extensions
from meshwright_train.triggers import Trigger, as_trigger


@dataclass(slots=True)
class Entry:
    """An extension in a manager's list.

    Attributes:
        name: Unique in that list, and its key in snapshots.
        extension: What is run.
        trigger: When it is called.
        runs_here: Whether this process runs it. Every process asks the trigger all the same.
    """

    name: str
    extension: Extension
    trigger: Trigger
    runs_here: bool = True


def entries_for(given: Iterable[Any], plan: Plan | None, defaults: Iterable[type[Extension]]) -> list[Entry]:
    """The entries in the order in which they run. Each of `defaults` is added unless there is one of its class."""
    extensions = [_as_extension(extension) for extension in given]
    if plan is not None:
        extensions = _apply_plan(extensions, plan)
    for default in defaults:
        if not any(isinstance(extension, default) for extension in extensions):
            extensions.append(default())
    name_counts = Counter[str]()
    entries: list[Entry] = []
    for extension in extensions:
        name_counts[extension.name] += 1
        count = name_counts[extension.name]
        name = extension.name if count == 1 else f"{extension.name}-{count}"
        is_stateful = hasattr(extension.trigger, "state_dict")
        if is_stateful and any(extension.trigger is entry.trigger for entry in entries):
            raise UsageError(f"{name} shares its trigger with another extension. Give each its own.")
        entries.append(Entry(name, extension, as_trigger(extension.trigger)))
    return sorted(entries, key=lambda entry: -entry.extension.priority)


def _as_extension(given: Any) -> Extension:
    if isinstance(given, type) or not callable(given):
        raise UsageError(f"{given!r} is no extension. Pass an instance of one, or a function of the manager.")
    extension = given if isinstance(given, Extension) else Function(given)
    extension.name = extension.name or type(given).__name__
    return extension


def _apply_plan(given: list[Extension], plan: Plan) -> list[Extension]:
    extensions = merge_extensions(given, plan.train.extensions)
    if plan.train.eval_every is None:
        return extensions
    if not any(extension.name == "evaluation" for extension in extensions):
        raise UsageError("train.eval_every needs an Evaluator among the extensions. Add one, or remove the key.")
    return merge_extensions(extensions, {"evaluation": {"trigger": plan.train.eval_every}})
