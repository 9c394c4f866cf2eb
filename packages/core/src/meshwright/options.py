"""Options: the base class of a plan's sections, and the field types that they share."""

import os
import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from meshwright.errors import UsageError, suggest

__all__ = [
    "MAY_CHANGE_ON_RESUME",
    "FileText",
    "ModelName",
    "Names",
    "Options",
    "PlanPath",
    "PlanPlace",
    "explain",
    "is_url",
    "locate",
    "to_place",
    "validate",
]

#: The `json_schema_extra` of a key that a resumed run may change.
MAY_CHANGE_ON_RESUME: dict[str, Any] = {"affects_result": False}
_LARGEST = {int: 2**31 - 1, float: 3e38}
_NUMBERS = re.compile(r"[-+.\deE, ]+")


class Options(BaseModel):
    """Base class of a plan's sections: a frozen pydantic model that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, hide_input_in_errors=True)
    #: Sets of keys of which only one may be given. One that overrides a plan's file removes the others from it.
    alternatives: ClassVar[tuple[tuple[str, ...], ...]] = ()

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_as_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and "bool" not in str(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError("true and false are not values of this key")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _split_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """A flag gives a list as numbers between commas."""
        annotation = str(cls.model_fields[str(info.field_name)].annotation)
        takes_numbers = "tuple[" in annotation and not re.search(r"\bstr\b|Path", annotation)
        if takes_numbers and isinstance(value, str) and _NUMBERS.fullmatch(value):
            return value.split(",")
        return value

    @field_validator("*")
    @classmethod
    def _refuse_absurd_number(cls, value: Any, info: ValidationInfo) -> Any:
        """For a key that states no largest value: what 32 bits hold."""
        constraints = cls.model_fields[str(info.field_name)].metadata
        if any(hasattr(constraint, "le") or hasattr(constraint, "lt") for constraint in constraints):
            return value
        items = value if isinstance(value, tuple) else [value]
        for item in items:
            largest = _LARGEST.get(type(item))
            if largest is not None and abs(item) > largest:
                raise ValueError(f"it should be at most {largest:,} in size")
        return value


class FileText(str):
    """A string from a plan file. It knows the file's folder, in case it turns out to be a path."""

    folder: Path


def locate(path: str | Path) -> Path:
    """Make a path absolute, and expand its `~`.

    Args:
        path: A `FileText` is relative to the plan file that named it, and any other to the working directory.
    """
    folder = path.folder if isinstance(path, FileText) else Path.cwd()
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown ~user


def is_url(text: str) -> bool:
    """Whether a text is a URL, and no local path.

    Args:
        text: Such as "s3://bucket/run" or "runs/first".
    """
    return re.match(r"[A-Za-z][\w+.:-]+://", text) is not None


def _to_path(value: Any) -> Path:
    if not isinstance(value, str | Path) or value == "":
        raise ValueError("it should be a path")
    if is_url(str(value)):
        raise ValueError("it should be a local path, and no URL")
    return locate(value)


def to_place(value: Any) -> Path | str:
    """Normalize a location: an absolute `Path` if it is local, and otherwise the URL without a last slash.

    Args:
        value: A path or a URL. A `file://` URL is local. Anything else raises a `ValueError`.
    """
    if not (isinstance(value, str) and is_url(value)):
        return _to_path(value)
    if value.startswith("file://"):
        return _to_path(value.removeprefix("file://"))
    return value.rstrip("/")


def _to_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _to_model_name(name: Any) -> Any:
    """A name is a folder if there is one, or if it is written as a path."""
    if hasattr(name, "__fspath__"):
        return str(locate(name))
    if not isinstance(name, str):
        return name
    is_written_as_path = name.startswith((".", "/", "~"))
    if is_written_as_path or (name and os.path.lexists(locate(name))):
        return str(locate(name).resolve())
    return str(name) if isinstance(name, FileText) else name


#: The type of a key that names a model on the Hub, or a folder, which is relative to the plan's file.
ModelName = Annotated[str, Field(min_length=1), BeforeValidator(_to_model_name)]
#: The type of a key that holds a local path, which is relative to the plan's file.
PlanPath = Annotated[Path, BeforeValidator(_to_path)]
#: The type of a key that holds such a path or, as text, a URL.
PlanPlace = Annotated[Path | str, BeforeValidator(to_place)]
#: The type of a key that holds names: a list, or one text with commas.
Names = Annotated[tuple[str, ...], BeforeValidator(_to_names)]

_O = TypeVar("_O", bound=Options)


def validate(options: type[_O], values: Mapping[str, Any], section: str) -> _O:
    """Build a section's options, or raise a `UsageError` with a line for each mistake.

    Args:
        options: The section's class.
        values: Its keys and their values.
        section: Its name in the plan, for errors.
    """
    try:
        return options.model_validate(values)
    except ValidationError as error:
        raise explain(error, options, section) from None


def explain(error: ValidationError, options: type[BaseModel], section: str = "") -> UsageError:
    """Turn pydantic's error into a `UsageError` in the plan's own terms, with a line for each mistake.

    Args:
        error: What validation raised.
        options: The class that was validated.
        section: Its name in the plan, with which the keys begin.
    """
    lines: list[str] = []
    keys: list[str | None] = []
    for problem in error.errors():
        for line, key in _explain_problem(problem, options, section):
            lines.append(line)
            keys.append(key)
    return UsageError("\n".join(lines), keys=keys)


def _explain_problem(problem: Any, options: type[BaseModel], section: str) -> list[tuple[str, str | None]]:
    """The lines for one of pydantic's errors, each with the key that it is about, if the plan has that key."""
    reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
    if not problem["loc"]:  # A validator of the whole section has raised it.
        raised = problem.get("ctx", {}).get("error")
        return list(zip_longest(reason.split("\n"), getattr(raised, "keys", ())))
    field = str(problem["loc"][0])
    key = f"{section}.{field}" if section else field
    if problem["type"] == "extra_forbidden":
        return [(f"The plan has no key {key}. {suggest(field, options.model_fields)}", key)]
    if problem["type"] == "missing":
        return [(f"The plan needs {key}.", None)]
    is_secret = getattr(options.model_fields.get(field), "exclude", False)
    given = "that" if is_secret else repr(problem["input"])
    return [(f"{key} cannot be {given}: {' '.join(reason.splitlines())}.", key)]
