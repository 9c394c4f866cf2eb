"""The base class of a plan's sections, and the field types that they share."""

import os
import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, ValidationInfo, field_validator

from meshwright.errors import UsageError, suggest

__all__ = [
    "MAY_CHANGE_ON_RESUME",
    "FileText",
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
    """Typed, frozen options that refuse unknown keys."""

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
        return value.split(",") if takes_numbers and isinstance(value, str) and _NUMBERS.fullmatch(value) else value

    @field_validator("*")
    @classmethod
    def _refuse_absurd_number(cls, value: Any, info: ValidationInfo) -> Any:
        """For a key that states no largest value: what 32 bits hold."""
        if any(hasattr(rule, "le") or hasattr(rule, "lt") for rule in cls.model_fields[str(info.field_name)].metadata):
            return value
        for number in value if isinstance(value, tuple) else [value]:
            if (most := _LARGEST.get(type(number))) is not None and abs(number) > most:
                raise ValueError(f"it should be at most {most:,} in size")
        return value


class FileText(str):
    """A string from a plan file. It knows the file's folder, in case it turns out to be a path."""

    folder: Path


def locate(path: str | Path) -> Path:
    """The absolute path: relative to the plan file that named it, or else to the working directory."""
    folder = path.folder if isinstance(path, FileText) else Path.cwd()
    return folder / os.path.expanduser(path)  # noqa: PTH111 - Path.expanduser raises for an unknown ~user


def is_url(text: str) -> bool:
    return re.match(r"[A-Za-z][\w+.:-]+://", text) is not None


def _to_path(value: Any) -> Path:
    if not isinstance(value, str | Path) or value == "":
        raise ValueError("it should be a path")
    if is_url(str(value)):
        raise ValueError("it should be a local path, and no URL")
    return locate(value)


def to_place(value: Any) -> Path | str:
    if isinstance(value, str) and is_url(value):
        return _to_path(value.removeprefix("file://")) if value.startswith("file://") else value.rstrip("/")
    return _to_path(value)


def _to_names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


PlanPath = Annotated[Path, BeforeValidator(_to_path)]
#: A path, or as text a URL.
PlanPlace = Annotated[Path | str, BeforeValidator(to_place)]
Names = Annotated[tuple[str, ...], BeforeValidator(_to_names)]

_O = TypeVar("_O", bound=Options)


def validate(options: type[_O], values: Mapping[str, Any], section: str) -> _O:
    """Build a section's options, or raise a `UsageError` with a line for each mistake."""
    try:
        return options.model_validate(values)
    except ValidationError as error:
        raise explain(error, options, section) from None


def explain(error: ValidationError, options: type[BaseModel], section: str = "") -> UsageError:
    """Put pydantic's findings in the plan's own terms."""
    prefix = f"{section}." if section else ""
    lines: list[str] = []
    keys: list[str | None] = []
    for problem in error.errors():
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if not problem["loc"]:  # A validator of the whole section has raised it.
            own_keys = getattr(problem.get("ctx", {}).get("error"), "keys", ())
            for line, key in zip_longest(reason.split("\n"), own_keys):
                lines.append(line)
                keys.append(key)
            continue
        field = str(problem["loc"][0])
        key = prefix + field
        if problem["type"] == "extra_forbidden":
            lines.append(f"The plan has no key {key}. {suggest(field, options.model_fields)}")
        elif problem["type"] == "missing":
            lines.append(f"The plan needs {key}.")
        else:
            is_secret = getattr(options.model_fields.get(field), "exclude", False)
            given = "that" if is_secret else repr(problem["input"])
            lines.append(f"{key} cannot be {given}: {' '.join(reason.splitlines())}.")
        keys.append(None if problem["type"] == "missing" else key)
    return UsageError("\n".join(lines), keys=keys)
