"""The plan's section [checkpoint]."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from meshwright.options import Options, is_url, locate


class CheckpointOptions(Options):
    enabled: bool = True
    folder: str | None = Field(None, min_length=1)
    every: int | None = Field(None, gt=0)
    minutes: float | None = Field(None, gt=0)
    keep: PositiveInt | Literal["all"] = 2
    best: Literal["eval_loss", "loss"] | None = None
    background: bool = True

    @field_validator("folder", mode="before")
    @classmethod
    def _locate(cls, value: Any) -> Any:
        is_path = isinstance(value, Path) or (isinstance(value, str) and value and not is_url(value))
        return str(locate(value)) if is_path else value

    @model_validator(mode="after")
    def _off_means_off(self) -> Self:
        if not self.enabled and (others := self.model_dump(exclude_defaults=True).keys() - {"enabled"}):
            raise ValueError(f"checkpoint.{min(others)} has no effect, since checkpoint.enabled is false. Remove one.")
        return self
