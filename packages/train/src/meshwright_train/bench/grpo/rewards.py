"""The reward functions of `bench grpo`, which TRL and Meshwright call alike."""

from typing import Any

from meshwright_train.finetune.metrics.matching import final_number


def right(completions: list[Any], solution: list[str], **_: Any) -> list[float]:
    """1 for the right final number."""
    pairs = zip(completions, solution, strict=True)
    return [float(final_number(reply["content"]) == final_number(wanted)) for (reply,), wanted in pairs]


def right_and_short(completions: list[Any], solution: list[str], **_: Any) -> list[float]:
    """Less a little for each character, so that a group's rewards differ."""
    pairs = zip(right(completions, solution), completions, strict=True)
    return [reward - len(reply["content"]) / 10_000 for reward, (reply,) in pairs]
