"""One finding of `meshwright doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """The detail of a warning or a failure says what to do."""

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
