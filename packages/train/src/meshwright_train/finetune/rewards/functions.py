"""The rewards that score an answer's text: a user's function in TRL's form, a metric, a pattern or a length limit."""

import asyncio
import copy
import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import listing
from meshwright_train.finetune.metrics import Metric, Prediction
from meshwright_train.finetune.metrics.scoreboard import load_metric
from meshwright_train.finetune.objectives.rewards import RewardOptions
from meshwright_train.finetune.user_functions import load_function

_OWN_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class Sample(NamedTuple):
    """An answer that is to be scored.

    Attributes:
        prompt: The row's text or messages.
        text: The whole answer, without special tokens.
        tokens: Its ids.
        columns: The row's columns.
        prediction: What `predict` would give a metric.
    """

    prompt: Any
    text: str
    tokens: tuple[int, ...]
    columns: dict[str, Any]
    prediction: Prediction


class TrainerState(NamedTuple):
    """A reward function's `trainer_state`: the steps that have ended, those that are planned, and the epochs."""

    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0


@dataclass
class Scores:
    """What a reward gave for some samples.

    Attributes:
        values: One for each, or None where the reward does not apply.
        metrics: What it passed to `log_metric`, by name.
        extras: What it passed to `log_extra`, by name.
    """

    values: list[float | None] = field(default_factory=list)
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[str]] = field(default_factory=dict)


Reward = Callable[[Sequence[Sample], TrainerState], Scores]


def load_reward(options: RewardOptions, columns: Collection[str], max_new_tokens: int) -> Reward:
    """A reward that is no model, for rows that have these columns."""
    if options.pattern is not None:
        pattern = re.compile(options.pattern, re.DOTALL)
        return _of_each(lambda sample: pattern.search(sample.text) is not None)
    if options.max_tokens is not None:
        return _of_each(partial(_length_penalty, options.max_tokens, max_new_tokens))
    assert options.name is not None
    if options.is_function:
        return _UserFunction(options.name, columns)
    metric = load_metric(options.name)
    if metric.needs_expected and "expected" not in columns:
        raise UsageError(
            f"The reward {options.name} compares with an expected answer, and no row has one. Put it in the column "
            "answer, or name its column in data.columns.completion."
        )
    return _of_each(partial(_metric_value, metric))


def _of_each(function: Callable[[Sample], Any]) -> Reward:
    return lambda samples, _: Scores([_as_number(function(sample)) for sample in samples])


def _length_penalty(soft_limit: int, hard_limit: int, sample: Sample) -> float:
    """DAPO's overlong punishment (arXiv:2503.14476)."""
    return min(0, soft_limit - len(sample.tokens)) / (hard_limit - soft_limit)


def _metric_value(metric: Metric, sample: Sample) -> Any:
    """The metric of this one row, with the sign that makes more better."""
    if metric.needs_expected and sample.prediction.expected is None:
        return None
    results = metric.result(metric.sums(sample.prediction), 1)
    value = results.get(metric.name, next(iter(results.values()), None))
    return -value if metric.mode == "min" and value is not None else value


class _UserFunction:
    """It is passed TRL's keyword arguments and the rows' columns: all with `**kwargs`, and else those that it names."""

    def __init__(self, address: str, columns: Collection[str]) -> None:
        self._function = load_function(address)
        self._columns = [column for column in columns if column not in _OWN_ARGUMENTS]
        # One loop for all calls, since a client that the function keeps is bound to it.
        self._event_loop = asyncio.new_event_loop()
        signature = inspect.signature(self._function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._names = [name for name in (*_OWN_ARGUMENTS, *self._columns) if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._names))
        except TypeError as error:
            raise UsageError(
                f"The reward {address.rpartition(':')[2]} cannot be called ({error}). It may take prompts, "
                f"completions, completion_ids, trainer_state, and the rows' columns: {listing(self._columns, 20)}."
            ) from None

    def __call__(self, samples: Sequence[Sample], state: TrainerState) -> Scores:
        scores = Scores()

        def log_metric(name: str, value: float) -> None:
            scores.metrics.setdefault(str(name), []).append(float(value))

        def log_extra(column: str, values: Sequence[Any]) -> None:
            scores.extras.setdefault(str(column), []).extend(map(str, values))

        # They are copies, since a group's samples share their row, and the function may change what it is given.
        arguments: dict[str, Any] = {
            column: [copy.deepcopy(sample.columns.get(column)) for sample in samples] for column in self._columns
        }
        arguments |= {
            "prompts": [copy.deepcopy(sample.prompt) for sample in samples],
            "completions": list(map(_completion_of, samples)),
            "completion_ids": [list(sample.tokens) for sample in samples],
            "trainer_state": state,
            "log_metric": log_metric,
            "log_extra": log_extra,
        }
        result = self._function(**{name: arguments[name] for name in self._names})
        if inspect.isawaitable(result):
            result = self._event_loop.run_until_complete(result)
        if result is None or isinstance(result, numbers.Number | str | dict):
            raise TypeError(f"it should give a list with a number for each completion, and gave {result!r:.80}")
        scores.values = list(map(_as_number, result))
        if len(scores.values) != len(samples):
            raise ValueError(f"it gave {len(scores.values)} rewards for {len(samples)} completions")
        return scores


def _completion_of(sample: Sample) -> Any:
    """In the form of its prompt."""
    return sample.text if isinstance(sample.prompt, str) else [{"role": "assistant", "content": sample.text}]


def _as_number(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__"):
        return math.nan  # It is refused as one that is not finite would be, with its row.
    return float(value)
