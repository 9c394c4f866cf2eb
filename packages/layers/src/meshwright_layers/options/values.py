"""The types of values that several sections have, and how a flag's text becomes one."""

import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from meshwright.arrays import float_name
from meshwright.options import FileText


def split_commas(value: Any) -> Any:
    return value.strip("[]").split(",") if isinstance(value, str) else value


def _float_of_32_bits_or_fewer(text: str) -> str:
    name = float_name(text)
    if name == "float64":
        raise ValueError("it should be f32, bf16 or f16")
    return name


def as_json(value: Any) -> Any:
    """Parse text as JSON where it is JSON. A flag's value is text, and so is YAML's 1e-5."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return str(value) if isinstance(value, FileText) else value


def _as_strings(value: Any) -> Any:
    """Commas and spaces are part of a string, so only JSON makes a list of several."""
    if not isinstance(value, str):
        return value
    parsed = as_json(value)
    is_list = isinstance(parsed, list) and parsed and all(isinstance(item, str) for item in parsed)
    return parsed if is_list else [value]


Strings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_strings)]
Dtype = Annotated[str, AfterValidator(_float_of_32_bits_or_fewer)]
Ratio = Annotated[float, Field(ge=0, le=1)]
Factors = Annotated[tuple[Annotated[float, Field(gt=0)], ...], BeforeValidator(split_commas)]
