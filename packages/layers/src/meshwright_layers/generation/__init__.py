"""Text generation from a loaded model. The backends only give logits: all that is decided from them is decided here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from meshwright import UsageError, heartbeat
from meshwright.arrays import Array
from meshwright.options import validate
from meshwright.runtime.run import active
from meshwright.runtime.seeds import generator
from meshwright_layers.generation.image_prompts import encode_with_images, has_image_parts, open_image
from meshwright_layers.generation.sampling import next_tokens
from meshwright_layers.generation.stopping import StopStrings
from meshwright_layers.generation.texts import Prompt, TextStream, as_prompts, encode
from meshwright_layers.hf.prompting import EOS, token_ids
from meshwright_layers.models.calls import SCORER
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

__all__ = ["Delta", "collected"]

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
    """

    index: int
    token: int
    text: str
    finish: Finish | None


@dataclass(frozen=True)
class Answer:
    """The completion that a model generated for one prompt.

    Attributes:
        text: The generated text, without a stop token or stop string.
        tokens: The generated token ids, with those of the stop token or stop string.
        finish: Why it ended: at a "stop" token or string, at the "length" that was asked for, or at the model's
            "context".
    """

    text: str
    tokens: tuple[int, ...]
    finish: Finish


class Decoding(Protocol):
    """A batch of sequences in a model's KV caches."""

    def feed(self, input_ids: Array, counts: Array) -> Array:
        """Append the first `counts` of each sequence's tokens, and give the f32 logits that follow, on the device."""


class Backend(Protocol):
    """How a framework decodes."""

    def check(self, pretrained: "Pretrained") -> None:
        """Refuse a plan whose [cache] or decoding kernel the model cannot use."""

    def can_batch(self, pretrained: "Pretrained", longest: int) -> bool:
        """Whether sequences of up to so many tokens may share a batch."""

    def start(self, model: Any, pretrained: "Pretrained", capacities: Sequence[int]) -> Decoding:
        """Empty caches for a loaded model."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def generate(
    pretrained: "Pretrained",
    prompts: Prompt | Sequence[Prompt],
    *,
    images: Any = (),
    chat_template: str | None = None,
    **settings: Any,
) -> list[Answer]:
    """Generate an answer for each prompt.

    On a mesh, every process must make the same call.

    Args:
        pretrained: The model and its tokenizer. It is loaded if that is still to do.
        prompts: One prompt or several. Each is a text, a list of chat messages, or token ids.
        images: One image or several, which each prompt is shown: paths, `data:` URLs, bytes, or images of Pillow's. A
            chat may instead have its own, as parts such as `{"type": "image", "path": "cat.png"}`.
        chat_template: A Jinja template to use in place of the tokenizer's.
        **settings: Keys of [generate], such as `max_new_tokens` and `temperature`, which override the plan's.

    Returns:
        The answers, in the order of the prompts.
    """
    return collected(stream(pretrained, prompts, images=images, chat_template=chat_template, **settings))


def stream(
    pretrained: "Pretrained",
    prompts: Prompt | Sequence[Prompt],
    *,
    images: Any = (),
    chat_template: str | None = None,
    **settings: Any,
) -> Iterator[Delta]:
    """Stream the answers of `generate`, a token at a time. It checks the prompts at once, before it loads weights.

    Args:
        pretrained: The model and its tokenizer. It is loaded if that is still to do.
        prompts: One prompt or several. Each is a text, a list of chat messages, or token ids.
        images: One image or several, which each prompt is shown: paths, `data:` URLs, bytes, or images of Pillow's. A
            chat may instead have its own, as parts such as `{"type": "image", "path": "cat.png"}`.
        chat_template: A Jinja template to use in place of the tokenizer's.
        **settings: Keys of [generate], such as `max_new_tokens` and `temperature`, which override the plan's.

    Returns:
        The tokens as they are generated. Those of a batch's answers are interleaved.
    """
    if pretrained.labels is not None:
        raise UsageError(f"This model cannot generate, because {SCORER}. Name a language model.")
    planned = pretrained.plan.generate.model_dump(exclude_unset=True)
    options = validate(GenerateOptions, planned | settings, "generate")
    given = [open_image(image, "The prompt") for image in (images if isinstance(images, list | tuple) else [images])]
    encoded = []
    image_arguments = {}
    for index, prompt in enumerate(as_prompts(prompts)):
        if given or has_image_parts(prompt):
            where = f"Prompt {index + 1}"
            tokens, image_arguments[index] = encode_with_images(
                pretrained, prompt, given, options, chat_template, where
            )
        else:
            tokens = encode(pretrained.tokenizer, prompt, options, chat_template, pretrained.prompting)
        _check_prompt(pretrained, index, tokens)
        encoded.append(tokens)
    if image_arguments:
        from .torch import refuse_cache_keys

        refuse_cache_keys(pretrained.plan, "the prompt has images")
    elif options.image_options:
        raise UsageError("generate.image_options would do nothing, since no prompt has an image. Remove the key.")
    if len(image_arguments) < len(encoded):
        backend(pretrained.framework).check(pretrained)
    return _in_batches(pretrained, _requests(pretrained, encoded, image_arguments, options), options)


def collected(deltas: Iterator[Delta]) -> list[Answer]:
    """Collect streamed tokens into answers, in the order of the prompts.

    Args:
        deltas: What `stream` gives.

    >>> collected(iter([Delta(0, 7, "Hi", None), Delta(0, 2, "", "stop")]))
    [Answer(text='Hi', tokens=(7, 2), finish='stop')]
    """
    by_prompt: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_prompt.setdefault(delta.index, []).append(delta)
    return [_answer(by_prompt[index]) for index in sorted(by_prompt)]


def _answer(deltas: list[Delta]) -> Answer:
    text = "".join(delta.text for delta in deltas)
    tokens = tuple(delta.token for delta in deltas)
    return Answer(text, tokens, deltas[-1].finish or "length")


def start_decoding(pretrained: "Pretrained", capacities: Sequence[int]) -> Decoding:
    """Empty KV caches of the plan's kind, with room for so many tokens in each sequence."""
    model = pretrained.model if pretrained.is_loaded else pretrained.load()
    return backend(pretrained.framework).start(model, pretrained, capacities)


def check_window(pretrained: "Pretrained", has_window: bool) -> None:
    """Refuse a sliding cache if neither the plan nor the model has a window."""
    cache = pretrained.plan.cache
    if cache.name == "sliding" and not (cache.window or has_window):
        raise UsageError('cache.name = "sliding" needs a window, and this model has none. Set cache.window.')


def _check_prompt(pretrained: "Pretrained", index: int, tokens: list[int]) -> None:
    config = pretrained.config.get_text_config()
    context = pretrained.context
    if context is not None and len(tokens) >= context:
        remedy = "Shorten it"
        if hasattr(config, "rope_parameters"):
            remedy += ", or raise model.context, best with a [rotary] that stretches it"
        raise UsageError(
            f"Prompt {index + 1} has {len(tokens):,} tokens, which leaves no room for an answer in this model's "
            f"context of {context:,}. {remedy}."
        )
    if min(tokens) < 0 or max(tokens) >= config.vocab_size:
        raise UsageError(
            f"Prompt {index + 1} has a token that the model, with its {config.vocab_size} embeddings, lacks."
        )


@dataclass
class _Request:
    """One prompt, and how far its answer has come."""

    index: int
    prompt: list[int]
    random: np.random.Generator
    text: TextStream
    stop_strings: StopStrings
    max_new_tokens: int
    #: Which limit `max_new_tokens` comes from.
    limit: Finish
    #: If the prompt has images, the other arguments of the model's first call.
    image_arguments: dict[str, Any] | None
    generated: int = 0
    is_open: bool = True

    def add(self, token: int, is_stop_token: bool) -> Delta:
        self.generated += 1
        finish: Finish | None = None
        if is_stop_token:
            finish = "stop"
        elif self.generated == self.max_new_tokens:
            finish = self.limit
        text = "" if is_stop_token else self.text.add(token)
        if finish is not None:
            text += self.text.rest()
        text = self.stop_strings.add(text, is_last=finish is not None)
        if self.stop_strings.is_met:
            finish = "stop"
        self.is_open = finish is None
        return Delta(self.index, token, text, finish)


def _requests(
    pretrained: "Pretrained", prompts: list[list[int]], image_arguments: dict[int, Any], options: GenerateOptions
) -> list[_Request]:
    requests = []
    repeats = Counter[str]()
    for index, prompt in enumerate(prompts):
        # A prompt's draws follow from its tokens, and so do not depend on what else is in the batch.
        purpose = f"answer to {prompt}"
        repeats[purpose] += 1
        random = generator(pretrained.plan.seed, f"{purpose} {repeats[purpose]}")
        room = min(options.max_new_tokens, (pretrained.context or 2**62) - len(prompt))
        limit: Finish = "length" if room == options.max_new_tokens else "context"
        text = TextStream(pretrained.tokenizer, prompt)
        stop_strings = StopStrings(options.stop)
        requests.append(_Request(index, prompt, random, text, stop_strings, room, limit, image_arguments.get(index)))
    return requests


def _in_batches(pretrained: "Pretrained", requests: list[_Request], options: GenerateOptions) -> Iterator[Delta]:
    for request in requests:
        if request.image_arguments is not None:
            yield from _decode_batch(pretrained, [request], options)
    requests = [request for request in requests if request.image_arguments is None]
    if not requests:
        return
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    batch_size = options.batch_size if backend(pretrained.framework).can_batch(pretrained, longest) else 1
    if len(requests) > batch_size:  # Prompts of like length waste the least on padding.
        requests.sort(key=lambda request: len(request.prompt))
    for start in range(0, len(requests), batch_size):
        yield from _decode_batch(pretrained, requests[start : start + batch_size], options)


def _start(pretrained: "Pretrained", requests: list[_Request]) -> Decoding:
    if requests[0].image_arguments is not None:
        from .torch import start_with_images

        model = pretrained.model if pretrained.is_loaded else pretrained.load()
        return start_with_images(model, pretrained.device, requests[0].image_arguments)
    # An answer's last token is never fed.
    return start_decoding(pretrained, [len(request.prompt) + request.max_new_tokens - 1 for request in requests])


def _decode_batch(pretrained: "Pretrained", requests: list[_Request], options: GenerateOptions) -> Iterator[Delta]:
    decoding = _start(pretrained, requests)
    counts = np.array([len(request.prompt) for request in requests], np.int32)
    padded = [np.pad(request.prompt, (0, counts.max() - len(request.prompt)), "edge") for request in requests]
    input_ids = np.array(padded, np.int32)
    stop_tokens = () if options.ignore_eos else _stop_tokens(pretrained)
    precision = pretrained.plan.section("precision")
    while counts.any():
        with nullcontext() if precision is None else precision.evaluating():
            logits = decoding.feed(input_ids, counts)
        heartbeat()
        tokens = next_tokens(logits, options, [request.random if request.is_open else None for request in requests])
        if active.run is not None:
            tokens = active.run.broadcast(tokens)
        for request, token in zip(requests, tokens, strict=True):
            if request.is_open:
                yield request.add(token, is_stop_token=token in stop_tokens)
        input_ids = np.array(tokens, np.int32)[:, None]
        counts = np.array([request.is_open for request in requests], np.int32)


def _stop_tokens(pretrained: "Pretrained") -> set[int]:
    if pretrained.generation_settings:
        eos = pretrained.generation_settings.get(EOS)
    else:
        eos = getattr(pretrained.config.get_text_config(), EOS, None)
    return set(token_ids(eos, pretrained.tokenizer.eos_token_id))
