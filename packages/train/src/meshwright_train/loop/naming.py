"""Builds the extensions that a plan names in `train.extensions`."""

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


def check_extension(label: str, settings: Mapping[str, Any]) -> None:
    """Validate a table of `train.extensions`.

    One that has only a trigger is not built, since it may be meant for an extension that the loop has already.
    """
    if settings.keys() - {"trigger"}:
        create_extension(label, settings)
    else:
        _find_class(label, settings)
    as_trigger(settings.get("trigger"))


def create_extension(label: str, settings: Mapping[str, Any]) -> Extension:
    """Build an extension from its table, whose keys are validated against the constructor's annotations."""
    extension_class = _find_class(label, settings)
    fields = _constructor_fields(extension_class)
    arguments = {key: value for key, value in settings.items() if key != "name"}
    if "trigger" not in fields:
        arguments.pop("trigger", None)
    options_class = create_model(label, __base__=_Arguments, **fields)
    options = validate(options_class, arguments, f"train.extensions.{label}")
    extension = extension_class(**{key: getattr(options, key) for key in arguments})
    extension.name = label
    if "trigger" in settings:
        extension.trigger = settings["trigger"]
    return extension


def merge_extensions(given: Sequence[Extension], tables: Mapping[str, Mapping[str, Any]]) -> list[Extension]:
    """Add a plan's extensions to those given. Where both have a name, the plan sets the given one's trigger."""
    first_by_name = {extension.name: extension for extension in reversed(given)}
    extensions = list(given)
    for label, settings in tables.items():
        if label not in first_by_name:
            extensions.append(create_extension(label, settings))
        elif other_keys := settings.keys() - {"trigger"}:
            raise UsageError(
                f"This loop has its own {label}, of which a plan can set only the trigger. Remove "
                f'train.extensions.{label}.{min(other_keys)}, or add another under a new key, with name = "{label}".'
            )
        elif settings:
            first_by_name[label].trigger = settings["trigger"]
    return extensions


def _find_class(label: str, settings: Mapping[str, Any]) -> type[Extension]:
    entry = registry().find("extensions", str(settings.get("name", label)))
    loaded = entry.load()
    if not (isinstance(loaded, type) and issubclass(loaded, Extension)):
        raise PluginError(f"In the plugin {entry.plugin}, {entry.description.name} is not a subclass of Extension.")
    return loaded


def _constructor_fields(extension_class: type[Extension]) -> dict[str, Any]:
    """Its arguments as pydantic's fields. The annotations of `__init__` must therefore resolve at run time."""
    annotations = get_type_hints(extension_class.__init__, include_extras=True)
    fields = {}
    for name, parameter in inspect.signature(extension_class).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        is_required = parameter.default is parameter.empty
        fields[name] = (annotations.get(name, Any), ... if is_required else None)
    return fields
