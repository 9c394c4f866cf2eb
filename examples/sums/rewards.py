"""A reward function, as TRL's GRPOTrainer takes it too."""

import re


def one_sentence(completions: list[str], **columns: object) -> list[float]:
    """1 for an answer that is a single finished sentence, and else 0."""
    return [float(re.fullmatch(r"[^.\n]+\.", completion.strip()) is not None) for completion in completions]
