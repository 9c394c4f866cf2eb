"""One finding of `meshwright doctor`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """One entry of the doctor's report.

    Attributes:
        name: What was checked.
        status: Any "failed" makes the command's status 1.
        detail: What was found. For a warning or a failure, it also says what to do.
    """

    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
