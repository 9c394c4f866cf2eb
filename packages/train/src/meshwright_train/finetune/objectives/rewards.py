"""The entries of `objective.rewards`."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, field_validator, model_validator

from meshwright.options import ModelName, Options, explain
from meshwright.registry import registry
from meshwright_train.finetune.user_functions import is_function, located

_KINDS = ("name", "pattern", "max_tokens", "model")


class RewardOptions(Options):
    """One of the rewards in `objective.rewards`. It has one of `name`, `pattern`, `max_tokens` and `model`."""

    name: str | None = None
    """A metric of `predict`, such as `final_number`, or a reward function as `file.py:name`."""
    pattern: str | None = Field(None, min_length=1)
    """A regular expression, in which `.` matches a newline too. The reward is 1 if the answer has a match, else 0."""
    max_tokens: int | None = Field(None, ge=0)
    """A soft length limit. The reward is 0 up to so many tokens, and falls to -1 at `generate.max_new_tokens`."""
    model: ModelName | None = None
    """A reward model, on the Hub, in a folder, or as a run's folder. The reward is its score."""
    weight: float = 1.0
    """Multiplies it in the sum of the rewards. With 0, it is only logged."""

    @field_validator("name", mode="before")
    @classmethod
    def _locate_file(cls, name: Any) -> Any:
        if isinstance(name, str) and not is_function(name):
            registry().find("metrics", name)
        return located(name, name) if isinstance(name, str) else name

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"it should be a regular expression ({error})") from None
        return pattern

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError("the table should have exactly one of name, pattern, max_tokens and model.")
        return self

    @property
    def is_function(self) -> bool:
        """Whether it runs the user's code."""
        return is_function(self.name or "")

    def identity(self) -> dict[str, Any]:
        """What a resumed run compares. A function may have moved or been mended, and a model is known by its digest."""
        values = self.model_dump(mode="json", exclude_none=True)
        if self.name is not None:
            values["name"] = PurePath(self.name).name
        return values | {"model": True} if self.model else values


def labels_of(rewards: Sequence[RewardOptions]) -> list[str]:
    """The rewards' names in the log. One that is taken gets its place in the list.

    >>> labels_of([RewardOptions(name="a.py:right"), RewardOptions(pattern="x"), RewardOptions(pattern="y")])
    ['right', 'pattern', 'pattern_3']
    """
    labels: list[str] = []
    for place, reward in enumerate(rewards, 1):
        kind = next(kind for kind in _KINDS if getattr(reward, kind) is not None)
        label = reward.name.rpartition(":")[2] if reward.name else kind
        labels.append(f"{label}_{place}" if label in labels else label)
    return labels


def _to_rewards(value: Any) -> Any:
    if isinstance(value, str):
        value = [located(name.strip(), value) for name in value.split(",")]
    items = value if isinstance(value, list | tuple) else [value]
    tables = (item if isinstance(item, RewardOptions | Mapping) else {"name": item} for item in items)
    try:
        return tuple(map(RewardOptions.model_validate, tables))
    except ValidationError as error:
        reason = str(explain(error, RewardOptions))[:-1].replace("The plan", "the table")
        raise ValueError(f"in a reward, {reason}") from None


#: The type of `objective.rewards`.
RewardList = Annotated[
    tuple[RewardOptions, ...], BeforeValidator(_to_rewards, json_schema_input_type=str | list[str | RewardOptions])
]
