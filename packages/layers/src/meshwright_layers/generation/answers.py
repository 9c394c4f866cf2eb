"""Answers, and how they grow a token at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from meshwright_layers.generation.sampling import Drawn
from meshwright_layers.generation.stopping import StopStrings
from meshwright_layers.generation.texts import TextStream
from meshwright_layers.options import GenerateOptions

#: Why an answer ends.
Finish = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Delta:
    """One streamed token of an answer.

    Attributes:
        index: Which prompt it answers.
        token: The token's id.
        text: The text that this token completes. It is empty while a character, or what may be a stop string, is
            incomplete.
        finish: In an answer's last token, why it ends, as in `Answer`. Otherwise None.
        log_prob: If `log_probs` was asked for, the token's log-probability at the temperature, which is 1 in greedy
            decoding. Top-k, top-p, min-p and the repetition penalty do not change it.
        entropy: Likewise the entropy of that distribution, in nats.
    """

    index: int
    token: int
    text: str
    finish: Finish | None
    log_prob: float | None = None
    entropy: float | None = None


@dataclass(frozen=True)
class Answer:
    """The completion that a model generated for one prompt.

    Attributes:
        text: The generated text, without a stop token or stop string.
        tokens: The generated token ids, with those of the stop token or stop string.
        finish: Why it ended: at a "stop" token or string, at the "length" that was asked for, or at the model's
            "context".
        log_probs: If they were asked for, each token's `Delta.log_prob`.
        entropies: Likewise each token's `Delta.entropy`.
    """

    text: str
    tokens: tuple[int, ...]
    finish: Finish
    log_probs: tuple[float, ...] = field(default=(), repr=False)
    entropies: tuple[float, ...] = field(default=(), repr=False)


def in_order(deltas: Iterator[Delta]) -> Iterator[Answer]:
    """Collect streamed tokens into answers. Each is given once it and those of all earlier prompts have ended.

    Args:
        deltas: What `stream` gives, for prompts that are numbered from 0.
    """
    by_prompt: dict[int, list[Delta]] = {}
    index = 0
    for delta in deltas:
        by_prompt.setdefault(delta.index, []).append(delta)
        while index in by_prompt and by_prompt[index][-1].finish is not None:
            yield _answer(by_prompt.pop(index))
            index += 1
    for index in sorted(by_prompt):  # The stream was cut short.
        yield _answer(by_prompt[index])


def collected(deltas: Iterator[Delta]) -> list[Answer]:
    """Collect streamed tokens into answers, in the order of the prompts.

    Args:
        deltas: What `stream` gives.

    >>> collected(iter([Delta(0, 7, "Hi", None), Delta(0, 2, "", "stop")]))
    [Answer(text='Hi', tokens=(7, 2), finish='stop')]
    """
    return list(in_order(deltas))


def _answer(deltas: list[Delta]) -> Answer:
    text = "".join(delta.text for delta in deltas)
    tokens = tuple(delta.token for delta in deltas)
    log_probs = tuple(delta.log_prob for delta in deltas if delta.log_prob is not None)
    entropies = tuple(delta.entropy for delta in deltas if delta.entropy is not None)
    return Answer(text, tokens, deltas[-1].finish or "length", log_probs, entropies)


class GrowingAnswer:
    """Turns an answer's tokens into deltas, and says when it ends.

    Attributes:
        max_new_tokens: The most tokens that it may have, by the options and by the model's context.
    """

    def __init__(
        self, index: int, prompt: list[int], tokenizer: Any, options: GenerateOptions, context: int | None
    ) -> None:
        self.max_new_tokens = room_after(len(prompt), options, context)
        self._index = index
        self._limit: Finish = "length" if self.max_new_tokens == options.max_new_tokens else "context"
        self._text = TextStream(tokenizer, prompt)
        self._stop_strings = StopStrings(options.stop)
        self._generated = 0

    def add(self, drawn: Drawn, *, is_stop_token: bool) -> Delta:
        self._generated += 1
        finish: Finish | None = None
        if is_stop_token:
            finish = "stop"
        elif self._generated == self.max_new_tokens:
            finish = self._limit
        text = "" if is_stop_token else self._text.add(drawn.token)
        if finish is not None:
            text += self._text.rest()
        text = self._stop_strings.add(text, is_last=finish is not None)
        if self._stop_strings.is_met:
            finish = "stop"
        return Delta(self._index, drawn.token, text, finish, drawn.log_prob, drawn.entropy)


def room_after(prompt_length: int, options: GenerateOptions, context: int | None) -> int:
    """The most tokens that the answer to such a prompt may have."""
    return options.max_new_tokens if context is None else min(options.max_new_tokens, context - prompt_length)
