"""The extensions that a plan names in `train.extensions`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

from pydantic import ConfigDict, create_model

from meshwright import PluginError, UsageError
from meshwright.options import Options, validate
from meshwright.registry import registry
from meshwright_train.extensions.base import Extension
from meshwright_train.triggers import as_trigger


class _Arguments(Options):
    """The base of the options that are made from an extension's signature."""

    model_config = ConfigDict(arbitrary_types_allowed=True)


def check(label: str, settings: Mapping[str, Any]) -> None:
    """One that is given only a trigger may be meant for an extension that the loop has already."""
    if settings.keys() - {"trigger"}:
        create(label, settings)
    else:
        _kind(label, settings)
    as_trigger(settings.get("trigger"))


def create(label: str, settings: Mapping[str, Any]) -> Extension:
    kind = _kind(label, settings)
    hints = get_type_hints(kind.__init__, include_extras=True)
    fields: dict[str, Any] = {
        name: (hints.get(name, Any), ... if each.default is each.empty else None)
        for name, each in inspect.signature(kind).parameters.items()
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    given = {key: value for key, value in settings.items() if key != "name" and (key != "trigger" or key in fields)}
    options = validate(create_model(label, __base__=_Arguments, **fields), given, f"train.extensions.{label}")
    made = kind(**{key: getattr(options, key) for key in given})
    made.name = label
    if "trigger" in settings:
        made.trigger = settings["trigger"]
    return made


def merged(given: Sequence[Extension], named: Mapping[str, Mapping[str, Any]]) -> list[Extension]:
    """Where both have a name, the plan sets the trigger of the one that is given."""
    own = {each.name: each for each in reversed(given)}
    found = list(given)
    for label, settings in named.items():
        if label not in own:
            found.append(create(label, settings))
        elif others := settings.keys() - {"trigger"}:
            raise UsageError(
                f"This loop has its own {label}, of which a plan can set only the trigger. Remove "
                f'train.extensions.{label}.{min(others)}, or add another under a new key, with name = "{label}".'
            )
        elif settings:
            own[label].trigger = settings["trigger"]
    return found


def _kind(label: str, settings: Mapping[str, Any]) -> type[Extension]:
    entry = registry().find("extensions", str(settings.get("name", label)))
    if not (isinstance(kind := entry.load(), type) and issubclass(kind, Extension)):
        raise PluginError(f"In the plugin {entry.plugin}, {entry.description.name} is not a subclass of Extension.")
    return kind
