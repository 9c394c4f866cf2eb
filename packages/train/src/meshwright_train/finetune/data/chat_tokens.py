"""Tokenizes the turns of a chat, so that each reply follows the very tokens that it would follow at inference."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from meshwright.arrays import Array
from meshwright_train.finetune.data import tokenizing
from meshwright_train.finetune.data.chats import Turn


class TokenRun(NamedTuple):
    """Consecutive tokens that have one value in the loss mask.

    A run that brings images has the `turn` whose prompt it ends, and the count of that prompt's `pixel_values`.
    """

    ids: Array
    is_trained: bool
    turn: Turn | None = None
    pixel_values: int = 0


def tokenize_turns(
    tokenizer: Any, turns: Iterable[Turn], tokenize_with_images: Callable[[Turn], tuple[Array, int]] | None = None
) -> tuple[list[list[TokenRun]], frozenset[int]]:
    """Tokenize a chat's turns. They share a document for as long as each prompt begins with all its tokens.

    Args:
        tokenizer: A tokenizer of transformers.
        turns: The trained turns, in order.
        tokenize_with_images: Gives the tokens of a whole prompt that has images, and its count of pixel values.

    Returns:
        The runs of each document, and the ids that end the replies.
    """
    documents: list[list[TokenRun]] = []
    end_ids: set[int] = set()
    # The state of the last document.
    text = ""
    trailer = ""
    image_count = 0
    is_extendable = False

    def append_trailer() -> None:
        trailer_ids = tokenizing.encode_continuation(tokenizer, text, trailer) if trailer else None
        if trailer_ids is not None:
            documents[-1].append(TokenRun(trailer_ids, is_trained=False))

    def whole_prompt(turn: Turn) -> TokenRun:
        if tokenize_with_images is None or not turn.image_count:
            return TokenRun(tokenizing.encode(tokenizer, turn.prompt), is_trained=False)
        ids, pixel_values = tokenize_with_images(turn)
        return TokenRun(ids, is_trained=False, turn=turn, pixel_values=pixel_values)

    def rest_of_prompt(turn: Turn) -> TokenRun | None:
        """What the prompt adds to the last document. None if it does not begin with that one's tokens."""
        if not (is_extendable and turn.prompt.startswith(text)):
            return None
        if turn.image_count == image_count:
            ids = tokenizing.encode_continuation(tokenizer, text, turn.prompt[len(text) :])
            return None if ids is None else TokenRun(ids, is_trained=False)
        whole = whole_prompt(turn)
        known = np.concatenate([run.ids for run in documents[-1]])
        return whole._replace(ids=whole.ids[len(known) :]) if np.array_equal(whole.ids[: len(known)], known) else None

    for turn in turns:
        prompt = rest_of_prompt(turn)
        if prompt is None:
            append_trailer()
            documents.append([])
            prompt = whole_prompt(turn)
        reply_ids = tokenizing.encode_continuation(tokenizer, turn.prompt, turn.reply)
        # Where a token would reach from the prompt into the reply, later prompts have it, and this turn must not.
        is_extendable = reply_ids is not None
        if reply_ids is None:
            reply_ids = tokenizing.encode_detached(tokenizer, turn.reply)
        documents[-1] += [prompt, TokenRun(reply_ids, is_trained=True)]
        if turn.end_token:
            end_ids.update(reply_ids[-1:].tolist())
        text = turn.prompt + turn.reply
        trailer = turn.trailer
        image_count = turn.image_count
    append_trailer()
    return documents, frozenset(end_ids)
