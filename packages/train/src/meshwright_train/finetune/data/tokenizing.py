"""Tokenizes texts of any length in bounded memory, and finds places of a text among its tokens."""

import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.records import Place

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
        texts: Texts of at most a part's length, each with its spans.
    """
    if not texts:
        return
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


def ids_of(tokenizer: Any, text: str) -> Array:
    """The tokens of a text, with none added.

    Args:
        tokenizer: A tokenizer of transformers.
        text: The text.
    """
    if len(text) > plain.PART + plain.MARGIN:
        return np.concatenate(list(_in_parts(tokenizer, text)))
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


def _in_parts(tokenizer: Any, text: str) -> Iterator[Array]:
    """Each part is tokenized within its margins. A token across the join of two goes with the second."""
    for part in plain.parts(Place(""), [text]):
        edges = [(at, at) for at in (len(part.before), len(part.before) + len(part.text))]
        ((ids, ((start, _), (end, _))),) = with_spans(tokenizer, [(part.before + part.text + part.after, edges)])
        yield ids[start if part.before else 0 : end if part.after else None]
