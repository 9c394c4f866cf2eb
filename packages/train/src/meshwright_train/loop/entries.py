"""A manager's extensions, from its arguments and its plan, each with a name of its own and a trigger."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshwright import Plan, UsageError
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.loop.naming import merged
from meshwright_train.triggers import Trigger, as_trigger


@dataclass(slots=True)
class Entry:
    name: str
    extension: Extension
    trigger: Trigger
    runs_here: bool = True


def entries_for(given: Iterable[Any], plan: Plan | None, defaults: Iterable[type[Extension]]) -> list[Entry]:
    """In the order in which they run. Each of `defaults` is added unless there is one of its kind."""
    extensions = list(map(_as_extension, given))
    if plan is not None:
        extensions = _with_plan(extensions, plan)
    extensions += [kind() for kind in defaults if not any(isinstance(each, kind) for each in extensions)]
    uses = Counter[str]()
    entries = list[Entry]()
    for each in extensions:
        uses[each.name] += 1
        name = each.name if uses[each.name] == 1 else f"{each.name}-{uses[each.name]}"
        if hasattr(each.trigger, "state_dict") and any(each.trigger is entry.trigger for entry in entries):
            raise UsageError(f"{name} shares its trigger with another extension. Give each its own.")
        entries.append(Entry(name, each, as_trigger(each.trigger)))
    return sorted(entries, key=lambda entry: -entry.extension.priority)


def _as_extension(given: Any) -> Extension:
    if isinstance(given, type) or not callable(given):
        raise UsageError(f"{given!r} is no extension. Pass an instance of one, or a function of the manager.")
    extension = given if isinstance(given, Extension) else Function(given)
    extension.name = extension.name or type(given).__name__
    return extension


def _with_plan(given: list[Extension], plan: Plan) -> list[Extension]:
    extensions = merged(given, plan.train.extensions)
    if plan.train.eval_every is None:
        return extensions
    if not any(each.name == "evaluation" for each in extensions):
        raise UsageError("train.eval_every needs an Evaluator among the extensions. Add one, or remove the key.")
    return merged(extensions, {"evaluation": {"trigger": plan.train.eval_every}})
