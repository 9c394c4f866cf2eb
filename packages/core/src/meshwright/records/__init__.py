"""`Record`: a dataclass that is a pytree in both frameworks."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any, Protocol, Self, dataclass_transform

import wrapt

from meshwright import trees
from meshwright.errors import UsageError, suggest


def static(**options: Any) -> Any:
    """Declare a static field of a `Record`: part of the tree's structure, and no leaf. Its value must be hashable.

    Args:
        **options: Those of `dataclasses.field`, such as `default`.
    """
    options["metadata"] = {**options.get("metadata", {}), "static": True}
    return dataclasses.field(**options)


@dataclass_transform(field_specifiers=(dataclasses.field, static))
class Record:
    """Base class of a dataclass that is a pytree in both PyTorch and JAX.

    Subclasses take the options of `dataclass`, but for `slots`. A framework may be imported before or after.

    >>> class Point(Record, frozen=True):
    ...     x: float
    ...     unit: str = static(default="m")
    >>> point = Point(1.0).replace(x=2.0)
    >>> point.to_state_dict(), Point.from_json(point.to_json()) == point
    ({'x': 2.0}, True)
    """

    def __init_subclass__(cls, **options: bool) -> None:
        super().__init_subclass__()
        if options.get("slots"):
            raise UsageError(f"{cls.__name__} is a Record, which cannot have slots. Remove that option.")
        dataclasses.dataclass(**options)(cls)
        for framework in ("jax", "torch"):
            wrapt.register_post_import_hook(partial(_register, cls, framework), framework)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed.

        Args:
            **changes: The new values, by field.
        """
        record: Any = self
        names = [field.name for field in dataclasses.fields(record)]
        for name in changes:
            if name not in names:
                raise UsageError(f"{type(self).__name__} has no field {name}. {suggest(name, names)}")
        changed: Self = dataclasses.replace(record, **changes)
        return changed

    def to_state_dict(self) -> dict[str, Any]:
        """Flatten the record: its leaves, by their dotted paths."""
        return trees.flatten(self)

    def from_state_dict(self, state: Mapping[str, Any]) -> Self:
        """Return a record with this one's structure and static fields, and other leaves.

        Args:
            state: A value for each path that `to_state_dict` gives.
        """
        return trees.unflatten(self, state)

    def to_json(self) -> str:
        """Serialize all fields as JSON, with each array's framework, dtype, shape and bits."""
        from meshwright.records.as_json import dumps

        return dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Deserialize a record. The classes in it must be defined already, since none is imported.

        Args:
            text: What `to_json` returned.
        """
        from meshwright.records.as_json import loads

        record = loads(text)
        if not isinstance(record, cls):
            raise UsageError(f"This JSON holds a {type(record).__name__}, and no {cls.__name__}.")
        return record


def split(record: Any) -> tuple[dict[str, Any], tuple[tuple[str, Any], ...]]:
    """A record's children by name, and its static fields as pairs."""
    children = {name: getattr(record, name) for name in trees.dynamic_fields(record)}
    names = [field.name for field in dataclasses.fields(record) if field.name not in children]
    return children, tuple((name, getattr(record, name)) for name in names)


def assemble(kind: Any, values: Mapping[str, Any]) -> Any:
    """Build a record without `__post_init__`, since transforms put tracers and placeholders into trees."""
    record = object.__new__(kind)
    for name, value in values.items():
        object.__setattr__(record, name, value)
    return record


class Backend(Protocol):
    """How a framework learns of a pytree."""

    def register(self, kind: type) -> None:
        """Register a subclass of `Record`."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def _register(kind: type, framework: str, module: Any) -> None:
    backend(framework).register(kind)
