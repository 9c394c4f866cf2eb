"""Tokenizes texts of any length in bounded memory, and maps spans of their characters to spans of their tokens."""

import itertools
import os
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.records import Place

#: A start and an end, which is not included.
Span = tuple[int, int]
#: A text, and spans of its characters.
TextWithSpans = tuple[str, list[Span]]
#: Token ids, and spans of them.
IdsWithSpans = tuple[Array, list[Span]]

_TOKENIZER_OPTIONS = {"add_special_tokens": False, "verbose": False, "return_attention_mask": False}
# How many characters before a boundary decide the tokens at it.
_CONTEXT_LENGTH = 128
# Some tokenizers reserve thousands, and each is searched for.
_MOST_SEPARATORS = 32
# Texts that hardly any token reaches out of. After one, a text gets no space that it does not have.
_BARRIERS = ("0", "\n", "\U000f0000")


def encode(tokenizer: Any, text: str) -> Array:
    """Tokenize a text, and add no special tokens.

    Args:
        tokenizer: A tokenizer of transformers.
        text: The text, of any length.
    """
    if len(text) > plain.CHUNK_LENGTH + plain.MARGIN_LENGTH:
        return np.concatenate(list(_encode_in_chunks(tokenizer, text)))
    return encode_all(tokenizer, [text])[0]


def encode_all(tokenizer: Any, texts: list[str]) -> list[Array]:
    """Tokenize a batch of texts, and add no special tokens.

    Args:
        tokenizer: A tokenizer of transformers.
        texts: Texts of at most a chunk's length.
    """
    if _is_only_its_backend(tokenizer):
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]
    return [np.array(tokenizer(text, **_TOKENIZER_OPTIONS)["input_ids"], np.int32) for text in texts]


def encode_with_spans(tokenizer: Any, texts: Sequence[TextWithSpans]) -> Iterator[IdsWithSpans]:
    """Tokenize a batch of texts. A span of characters becomes that of the tokens that have any of them.

    Args:
        tokenizer: A tokenizer of transformers.
        texts: Texts of at most a chunk's length, each with its spans.
    """
    if not texts:
        return
    encoded = tokenizer([text for text, _ in texts], **_TOKENIZER_OPTIONS)
    for index, (text, spans) in enumerate(texts):
        ids = encoded["input_ids"][index]
        if tokenizer.is_fast:
            token_spans = _spans_from_offsets(encoded.encodings[index].offsets, spans)
        else:
            token_spans = [
                (_count_prefix_tokens(tokenizer, text[:start], ids), _count_prefix_tokens(tokenizer, text[:end], ids))
                for start, end in spans
            ]
        yield np.array(ids, np.int32), token_spans


def encode_continuation(tokenizer: Any, before: str, text: str) -> Array | None:
    """Tokenize a text as the continuation of another.

    Args:
        tokenizer: A tokenizer of transformers.
        before: The text that is tokenized already.
        text: The text that follows it.

    Returns:
        The tokens that it adds, or None if it would change the other's own.
    """
    context = before[-_CONTEXT_LENGTH:]
    context = context[max([0, *map(context.rfind, _separators(tokenizer))]) :]
    context_ids = encode(tokenizer, context)
    all_ids = encode(tokenizer, context + text)
    if not np.array_equal(all_ids[: len(context_ids)], context_ids):
        return None
    return all_ids[len(context_ids) :]


def encode_detached(tokenizer: Any, text: str) -> Array:
    """Tokenize a text for the middle of a document, so that no token reaches into what is before it.

    Args:
        tokenizer: A tokenizer of transformers.
        text: The text.
    """
    attempts = (encode_continuation(tokenizer, barrier, text) for barrier in (*_BARRIERS, ""))
    return next(ids for ids in attempts if ids is not None)


def _is_only_its_backend(tokenizer: Any) -> bool:
    """Whether calling it would add nothing but time. A call also brings the backend's settings in line."""
    if not (tokenizer.is_fast and _has_stock_methods(tokenizer.__class__)):
        return False
    backend = tokenizer.backend_tokenizer
    is_plain = backend.truncation is None and backend.padding is None
    return is_plain and bool(backend.encode_special_tokens == tokenizer.split_special_tokens)


@cache
def _has_stock_methods(kind: type) -> bool:
    owners = [base.__name__ for base in kind.__mro__ if vars(base).keys() & {"__call__", "_encode_plus"}]
    return set(owners) <= {"TokenizersBackend", "PreTrainedTokenizerBase"}


@lru_cache(4)
def _separators(tokenizer: Any) -> list[str]:
    """Its first added tokens that are split off before all else. What precedes one changes nothing after it."""
    if not tokenizer.is_fast or tokenizer.split_special_tokens:
        return []
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if not (token.normalized or token.single_word)][:_MOST_SEPARATORS]


def _spans_from_offsets(offsets: list[Span], spans: list[Span]) -> list[Span]:
    flat_offsets = np.fromiter(itertools.chain.from_iterable(offsets), np.int64, 2 * len(offsets))
    token_starts, token_ends = flat_offsets.reshape(-1, 2).T
    # A tokenizer that trims offsets gives a lone space the empty range at its end.
    token_starts = np.minimum(token_starts, token_ends - 1)
    return [(int((token_ends <= start).sum()), int((token_starts < end).sum())) for start, end in spans]


def _count_prefix_tokens(tokenizer: Any, prefix: str, ids: Any) -> int:
    """How many of a text's `ids` lie within a prefix of it, for a tokenizer that gives no offsets."""
    prefix_ids = tokenizer(prefix, **_TOKENIZER_OPTIONS)["input_ids"]
    return len(os.path.commonprefix([ids, prefix_ids]))


def _encode_in_chunks(tokenizer: Any, text: str) -> Iterator[Array]:
    """Each chunk is tokenized within its margins. A token across the boundary of two goes with the second."""
    for chunk in plain.chunks(Place(""), [text]):
        start = len(chunk.margin_before)
        end = start + len(chunk.text)
        with_margins = chunk.margin_before + chunk.text + chunk.margin_after
        ids, (at_start, at_end) = next(encode_with_spans(tokenizer, [(with_margins, [(start, start), (end, end)])]))
        first_token = at_start[0] if chunk.margin_before else 0
        end_token = at_end[0] if chunk.margin_after else len(ids)
        yield ids[first_token:end_token]
