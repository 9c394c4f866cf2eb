"""Tokenizes texts a word at a time, and remembers the words. Most of a tokenizer's time goes into finding them.

That is right only for a byte-level BPE in which nothing reaches across the space before a word.
"""

import itertools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from meshwright.arrays import Array

# A space after a printable character.
_WORD_START = re.compile(r" (?<=[!-~] )")
# The same in a vocabulary, where a byte-level BPE writes a space so.
_WORD_START_IN_A_TOKEN = re.compile(r"[!-~]Ġ")
_MAX_WORDS = 2**18
_LONGEST_WORD = 64
# With less text, the checks would take longer than they save.
_FEWEST_CHARACTERS = 2**17
_AWKWARD_TEXT = "It's  a   b 's , of 1 22 4444 3.5 x\n y \n\n z\t w \r\n -- e\u0301 \u0301 中 (A) / b/ \u00a0 c . "


class WordCache:
    """Gives the tokens that its tokenizer would. It takes the short cut only once that has agreed on a whole batch.

    Args:
        tokenizer: A tokenizer of transformers.
        tokenize: Gives each text's ids from that tokenizer, with no special tokens added.
    """

    def __init__(self, tokenizer: Any, tokenize: Callable[[list[str]], list[list[int]]]) -> None:
        self._tokenizer = tokenizer
        self._tokenize = tokenize
        self._is_right: bool | None = None
        # By a word without the space before it, the bytes of its tokens with that space.
        self._tokens: dict[str, bytes] = {}

    def encode(self, texts: list[str]) -> list[Array]:
        """Each text's token ids."""
        if self._is_right is None and sum(map(len, texts)) >= _FEWEST_CHARACTERS:
            self._is_right = _keeps_words_apart(self._tokenizer) and self._agrees_on([*texts, _AWKWARD_TEXT])
        if self._is_right:
            return self._by_words(texts)
        return [np.array(ids, np.int32) for ids in self._tokenize(texts)]

    def _agrees_on(self, texts: list[str]) -> bool:
        return [ids.tolist() for ids in self._by_words(texts)] == self._tokenize(texts)

    def _by_words(self, texts: Sequence[str]) -> list[Array]:
        known = self._tokens
        if len(known) > _MAX_WORDS:
            known.clear()
        split_texts = [_WORD_START.split(text) for text in texts]
        openings = [words.pop(0) for words in split_texts]  # No space comes before those.
        new_words = list(set(itertools.chain.from_iterable(split_texts)).difference(known))
        known.update(zip(new_words, self._as_bytes([f" {word}" for word in new_words]), strict=True))
        joined = [
            b"".join([opening, *map(known.__getitem__, words)])
            for opening, words in zip(self._as_bytes(openings), split_texts, strict=True)
        ]
        for word in new_words:
            if len(word) > _LONGEST_WORD:
                del known[word]
        return [np.frombuffer(tokens, np.int32) for tokens in joined]

    def _as_bytes(self, texts: list[str]) -> list[bytes]:
        return [np.array(ids, np.int32).tobytes() for ids in self._tokenize(texts)]


def _keeps_words_apart(tokenizer: Any) -> bool:
    """Whether its rules allow the short cut. Its patterns for splitting are left to the comparison."""
    if not tokenizer.is_fast:
        return False
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    model = rules["model"]
    pre_tokenizer = rules["pre_tokenizer"] or {"type": None}
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    kinds = {step["type"] for step in steps}
    if model["type"] != "BPE" or "ByteLevel" not in kinds or kinds - {"ByteLevel", "Digits", "Split"}:
        return False
    if model["dropout"] or any(step.get("add_prefix_space") for step in steps):
        return False
    if rules["normalizer"] not in (None, {"type": "NFC"}):
        return False
    if any(token["lstrip"] or token["rstrip"] or " " in token["content"] for token in rules["added_tokens"]):
        return False
    return not _WORD_START_IN_A_TOKEN.search("\n".join(model["vocab"]))
