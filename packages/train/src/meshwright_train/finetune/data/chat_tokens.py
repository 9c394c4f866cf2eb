"""Tokenizes the turns of a chat, so that each reply follows the very tokens that it would follow at inference."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from meshwright.arrays import Array
from meshwright_train.finetune.data import tokenizing
from meshwright_train.finetune.data.chats import Turn


class TokenRun(NamedTuple):
    """Consecutive tokens that have one value in the loss mask."""

    ids: Array
    is_trained: bool


def tokenize_turns(tokenizer: Any, turns: Iterable[Turn]) -> tuple[list[list[TokenRun]], frozenset[int]]:
    """Tokenize a chat's turns. They share a document for as long as each prompt begins with all its tokens.

    Args:
        tokenizer: A tokenizer of transformers.
        turns: The trained turns, in order.

    Returns:
        The runs of each document, and the ids that end the replies.
    """
    documents: list[list[TokenRun]] = []
    end_ids: set[int] = set()
    # The state of the last document.
    text = ""
    trailer = ""
    is_extendable = False

    def append_trailer() -> None:
        trailer_ids = tokenizing.encode_continuation(tokenizer, text, trailer) if trailer else None
        if trailer_ids is not None:
            documents[-1].append(TokenRun(trailer_ids, is_trained=False))

    for turn in turns:
        prompt_ids = None
        if is_extendable and turn.prompt.startswith(text):
            prompt_ids = tokenizing.encode_continuation(tokenizer, text, turn.prompt[len(text) :])
        if prompt_ids is None:
            append_trailer()
            documents.append([])
            prompt_ids = tokenizing.encode(tokenizer, turn.prompt)
        reply_ids = tokenizing.encode_continuation(tokenizer, turn.prompt, turn.reply)
        # Where a token would reach from the prompt into the reply, later prompts have it, and this turn must not.
        is_extendable = reply_ids is not None
        if reply_ids is None:
            reply_ids = tokenizing.encode_detached(tokenizer, turn.reply)
        documents[-1] += [TokenRun(prompt_ids, is_trained=False), TokenRun(reply_ids, is_trained=True)]
        if turn.end_token:
            end_ids.update(reply_ids[-1:].tolist())
        text = turn.prompt + turn.reply
        trailer = turn.trailer
    append_trailer()
    return documents, frozenset(end_ids)
