"""Text from a loaded model. The frameworks only give logits: all that is decided from them is decided here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from meshwright import UsageError, heartbeat
from meshwright.arrays import Array
from meshwright.options import validate
from meshwright.runtime.run import active
from meshwright.runtime.seeds import generator
from meshwright_layers.generation.sampling import next_tokens
from meshwright_layers.generation.stopping import StopStrings
from meshwright_layers.generation.texts import Prompt, TextStream, as_prompts, encode
from meshwright_layers.hf.prompting import EOS, token_ids
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

__all__ = ["Delta", "collected"]

Finish = Literal["stop", "length", "context"]


@dataclass(frozen=True)
class Delta:
    """A new token of the answer to prompt `index`, and the text that it completes. The last one says why it ends."""

    index: int
    token: int
    text: str
    finish: Finish | None


@dataclass(frozen=True)
class Answer:
    """What a model gave for one prompt.

    It ended at a "stop" token or string, which `tokens` has and `text` lacks, at its "length", or at the model's
    "context".
    """

    text: str
    tokens: tuple[int, ...]
    finish: Finish


class Decoding(Protocol):
    """A batch in a model's caches."""

    def feed(self, input_ids: Array, counts: Array) -> Array:
        """Append the first `counts` of each row's tokens, and give the f32 logits that follow them, on the device."""


def generate(
    pretrained: "Pretrained", prompts: Prompt | Sequence[Prompt], *, chat_template: str | None = None, **settings: Any
) -> list[Answer]:
    """An answer for each prompt: a text, a list of messages, or token ids. The settings are those of [generate].

    On a mesh, every process must make the same call.
    """
    return collected(stream(pretrained, prompts, chat_template=chat_template, **settings))


def stream(
    pretrained: "Pretrained", prompts: Prompt | Sequence[Prompt], *, chat_template: str | None = None, **settings: Any
) -> Iterator[Delta]:
    """As `generate`, a token at a time. It checks the prompts at once, and loads the model if that is still to do."""
    options = validate(GenerateOptions, pretrained.plan.generate.model_dump(exclude_unset=True) | settings, "generate")
    rows = [
        _checked(pretrained, i, encode(pretrained.tokenizer, prompt, options, chat_template, pretrained.prompting))
        for i, prompt in enumerate(as_prompts(prompts))
    ]
    import_module(f"{__name__}.{pretrained.framework}").check(pretrained)
    return _in_batches(pretrained, rows, options)


def collected(deltas: Iterator[Delta]) -> list[Answer]:
    by_prompt: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_prompt.setdefault(delta.index, []).append(delta)
    return [
        Answer("".join(it.text for it in own), tuple(it.token for it in own), own[-1].finish or "length")
        for _, own in sorted(by_prompt.items())
    ]


def start_decoding(pretrained: "Pretrained", capacities: Sequence[int]) -> Decoding:
    """Empty caches of the plan's kind, with room for so many tokens in each row."""
    half = import_module(f"{__name__}.{pretrained.framework}")
    decoding: Decoding = half.start(
        pretrained.model if pretrained.is_loaded else pretrained.load(), pretrained, capacities
    )
    return decoding


def check_window(pretrained: "Pretrained", has_window: bool) -> None:
    if (cache := pretrained.plan.cache).name == "sliding" and not (cache.window or has_window):
        raise UsageError('cache.name = "sliding" needs a window, and this model has none. Set cache.window.')


def _checked(pretrained: "Pretrained", index: int, tokens: list[int]) -> list[int]:
    config = pretrained.config.get_text_config()
    context = pretrained.context
    if context is not None and len(tokens) >= context:
        longer = ", or raise model.context, best with a [rotary] that stretches it" * hasattr(config, "rope_parameters")
        raise UsageError(
            f"Prompt {index + 1} has {len(tokens):,} tokens, which leaves no room for an answer in this model's "
            f"context of {context:,}. Shorten it{longer}."
        )
    if not 0 <= min(tokens) <= max(tokens) < config.vocab_size:
        raise UsageError(
            f"Prompt {index + 1} has a token that the model, with its {config.vocab_size} embeddings, lacks."
        )
    return tokens


@dataclass
class _Row:
    index: int
    prompt: list[int]
    random: np.random.Generator
    text: TextStream
    stops: StopStrings
    room: int
    taken: int = 0
    is_open: bool = True


def _in_batches(pretrained: "Pretrained", prompts: list[list[int]], options: GenerateOptions) -> Iterator[Delta]:
    rows = []
    seen = Counter[str]()
    for index, prompt in enumerate(prompts):
        # A prompt's draws follow from its tokens, and so do not depend on what else is in the batch.
        seen[name := f"answer to {prompt}"] += 1
        room = min(options.max_new_tokens, (pretrained.context or 2**62) - len(prompt))
        random = generator(pretrained.plan.seed, f"{name} {seen[name]}")
        text = TextStream(pretrained.tokenizer, prompt)
        rows.append(_Row(index, prompt, random, text, StopStrings(options.stop), room))
    half = import_module(f"{__name__}.{pretrained.framework}")
    longest = max(len(r.prompt) + r.room for r in rows)
    size = options.batch_size if half.can_batch(pretrained, longest) else 1
    if len(rows) > size:  # Rows of like length waste the least on padding.
        rows.sort(key=lambda row: len(row.prompt))
    for start in range(0, len(rows), size):
        yield from _batch(pretrained, rows[start : start + size], options)


def _batch(pretrained: "Pretrained", rows: list[_Row], options: GenerateOptions) -> Iterator[Delta]:
    decoding = start_decoding(pretrained, [len(row.prompt) + row.room - 1 for row in rows])
    counts = np.array([len(row.prompt) for row in rows], np.int32)
    input_ids = np.array([np.pad(row.prompt, (0, counts.max() - len(row.prompt)), "edge") for row in rows], np.int32)
    stops = () if options.ignore_eos else _stop_tokens(pretrained)
    precision = pretrained.plan.section("precision")
    while counts.any():
        with nullcontext() if precision is None else precision.evaluating():
            logits = decoding.feed(input_ids, counts)
        heartbeat()
        tokens = next_tokens(logits, options, [row.random if row.is_open else None for row in rows])
        tokens = tokens if active.run is None else active.run.broadcast(tokens)
        for row, token in zip(rows, tokens, strict=True):
            if row.is_open:
                row.taken += 1
                limit: Finish = "length" if row.room == options.max_new_tokens else "context"
                finish: Finish | None = "stop" if token in stops else limit if row.taken == row.room else None
                text = "" if finish == "stop" else row.text.add(token)
                text = row.stops.add(text + row.text.rest(), is_last=True) if finish else row.stops.add(text)
                finish = "stop" if row.stops.is_met else finish
                row.is_open = finish is None
                yield Delta(row.index, token, text, finish)
        input_ids = np.array(tokens, np.int32)[:, None]
        counts = np.array([row.is_open for row in rows], np.int32)


def _stop_tokens(pretrained: "Pretrained") -> set[int]:
    settings = pretrained.generation_settings or {EOS: getattr(pretrained.config.get_text_config(), EOS, None)}
    return set(token_ids(settings.get(EOS), pretrained.tokenizer.eos_token_id))
