"""The plan's section [metrics]."""

from typing import Any

from pydantic import Field, field_validator

from meshwright.options import Options
from meshwright.registry import registry
from meshwright_train.finetune.user_functions import is_function, located


class MetricsOptions(Options):
    """Task metrics of the model's answers, for `predict`, and for each evaluation of `train`."""

    names: tuple[str, ...] = ()
    """The metrics: `exact_match`, `macro_f1`, `final_number`, `valid_json`, `rouge_l`, `chrf`, a plugin's, or a
    function as `file.py:name`. Absent, `predict` takes those that suit the expected answers, and `train` none."""
    rows: int = Field(512, gt=0)
    """In `train`, the most held-out rows that are answered. They are a fixed random sample."""

    @field_validator("names", mode="before")
    @classmethod
    def _locate_files(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [located(name.strip(), value) for name in value.split(",")]
        is_list = isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
        return [located(name, name) for name in value] if is_list else value

    @field_validator("names")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not is_function(name):
                registry().find("metrics", name)
        return tuple(dict.fromkeys(names))
