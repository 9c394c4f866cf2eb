"""Tokenizes texts of any length in bounded memory, and finds places of a text among its tokens."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright_train.data.formats import plain
from meshwright_train.data.records import Place

Span = tuple[int, int]
#: A text and spans of its characters, or its tokens and spans of those.
Spanned = tuple[str, list[Span]]
Tokenized = tuple[Array, list[Span]]

_OPTIONS = {"add_special_tokens": False, "verbose": False, "return_attention_mask": False}
# How much of the text before decides the tokens at a join.
_CONTEXT = 128
# Texts that hardly any token reaches out of. After one, a text gets no space that it does not have.
_BARRIERS = ("0", "\n", "\U000f0000")


def with_spans(tokenizer: Any, texts: Sequence[Spanned]) -> Iterator[Tokenized]:
    """The tokens of each whole text. A span of characters becomes that of the tokens that have any of them.

    Args:
        tokenizer: A tokenizer of transformers.
        texts: The texts, each with its spans.
    """
    for is_long, group in itertools.groupby(texts, lambda each: _is_long(each[0])):
        run = list(group)
        yield from (_in_parts(tokenizer, *each) for each in run) if is_long else _at_once(tokenizer, run)


def ids_of(tokenizer: Any, text: str) -> Array:
    """The tokens of a text, with none added.

    Args:
        tokenizer: A tokenizer of transformers.
        text: The text.
    """
    if _is_long(text):
        return _in_parts(tokenizer, text, [])[0]
    return np.array(tokenizer(text, **_OPTIONS)["input_ids"], np.int32)


def following(tokenizer: Any, before: str, text: str) -> Array | None:
    """The tokens that a text adds to another. None if it would change the other's own.

    Args:
        tokenizer: A tokenizer of transformers.
        before: The text that is tokenized already.
        text: The text that follows it.
    """
    context = before[-_CONTEXT:]
    own = ids_of(tokenizer, context)
    joined = ids_of(tokenizer, context + text)
    return joined[len(own) :] if np.array_equal(joined[: len(own)], own) else None


def apart(tokenizer: Any, text: str) -> Array:
    """The tokens of a text in the middle of a document, of which none reaches into what is before it.

    Args:
        tokenizer: A tokenizer of transformers.
        text: The text.
    """
    tries = (following(tokenizer, barrier, text) for barrier in (*_BARRIERS, ""))
    return next(ids for ids in tries if ids is not None)


def _is_long(text: str) -> bool:
    return len(text) > plain.PART + 3 * plain.MARGIN


def _at_once(tokenizer: Any, texts: list[Spanned]) -> Iterator[Tokenized]:
    encoded = tokenizer([text for text, _ in texts], **_OPTIONS)
    for index, (text, spans) in enumerate(texts):
        ids = encoded["input_ids"][index]
        if spans == [(0, len(text))]:
            spans = [(0, len(ids))]
        elif tokenizer.is_fast:
            offsets = itertools.chain.from_iterable(encoded.encodings[index].offsets)
            first, after = np.fromiter(offsets, np.int64, 2 * len(ids)).reshape(-1, 2).T
            # A tokenizer that trims offsets gives a lone space the empty range at its end.
            first = np.minimum(first, after - 1)
            spans = [(int((after <= start).sum()), int((first < end).sum())) for start, end in spans]
        else:
            prefixes = ([tokenizer(text[:at], **_OPTIONS)["input_ids"] for at in span] for span in spans)
            spans = [(len(os.path.commonprefix([ids, a])), len(os.path.commonprefix([ids, b]))) for a, b in prefixes]
        yield np.array(ids, np.int32), spans


def _in_parts(tokenizer: Any, text: str, spans: list[Span]) -> Tokenized:
    """Each part is tokenized within its margins. A token across the join of two goes with the second."""
    pieces = []
    characters = np.array(spans, np.int64).reshape(-1, 2)
    tokens = np.zeros_like(characters)
    done = 0
    for part in plain.parts(Place(""), [text]):
        window = part.before + part.text + part.after
        edges = [(at, at) for at in (len(part.before), len(part.before) + len(part.text))]
        within = np.clip(characters - done + len(part.before), 0, len(window))
        ((ids, found),) = _at_once(tokenizer, [(window, [*edges, *map(tuple, within.tolist())])])
        start = found[0][0] if part.before else 0
        end = found[1][0] if part.after else len(ids)
        pieces.append(ids[start:end])
        tokens += np.clip(np.array(found[2:], np.int64).reshape(-1, 2), start, end) - start
        done += len(part.text)
    return np.concatenate(pieces), [(start, end) for start, end in tokens.tolist()]
