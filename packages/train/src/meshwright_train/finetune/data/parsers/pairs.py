"""The row formats of preference pairs: a prompt, with a chosen and a rejected answer."""

import json
import os
import re
import string
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from meshwright import UsageError
from meshwright_train.finetune.data import messages
from meshwright_train.finetune.data.columns import as_text
from meshwright_train.finetune.data.formats.json_stream import parse_cell
from meshwright_train.finetune.data.parsers import sft
from meshwright_train.finetune.data.records import Answers, Chat, Notes, Place, Text
from meshwright_train.finetune.data.row_formats import ExampleKind, RowFormat

_SIDES = ("chosen", "rejected")
_SUFFIXES = ("", "_response", "_messages", "_completion", "_output", "_answer")
_SPELLINGS = sft.SPELLINGS | {side: (*(side + suffix for suffix in _SUFFIXES), f"response_{side}") for side in _SIDES}
# A table's cell that holds messages, and no text.
_MESSAGES_CELL = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")


class _Pair(sft.BuiltIn):
    example: ClassVar[ExampleKind] = "preference"
    optional: ClassVar[tuple[str, ...]] = sft.CHAT_COLUMNS
    spellings = _SPELLINGS

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterator[Answers]:
        columns = {name: _parse_messages_cell(value, where, name) for name, value in columns.items()}
        chosen, rejected = (self.parse_side(where, columns, side, notes) for side in _SIDES)
        yield Answers(where, _after_common_start(chosen, rejected))

    def parse_side(self, where: Place, columns: dict[str, Any], side: str, notes: Notes) -> Chat:
        """The prompt and the chosen or the rejected answer, as SFT would read them."""
        raise NotImplementedError


class PromptPair(_Pair):
    """TRL's form. The answers may also be whole chats that repeat the prompt, as UltraFeedback's are."""

    required = ("prompt", *_SIDES)
    spellings = _SPELLINGS | {"prompt": ("prompt", "question", "query", "input")}

    def parse_side(self, where: Place, columns: dict[str, Any], side: str, notes: Notes) -> Chat:
        answer = _checked_answer(where, columns, side)
        if _is_whole_chat(where, answer, columns["prompt"]):
            return sft.parse_chat(where, columns | {"messages": answer}, notes)
        return sft.parse_completion(where, columns | {"completion": answer}, notes)


class AlpacaPair(_Pair):
    """An instruction, and perhaps an input and a history."""

    required = ("instruction", *_SIDES)
    optional = sft.Alpaca.optional

    def parse_side(self, where: Place, columns: dict[str, Any], side: str, notes: Notes) -> Chat:
        answer = _checked_answer(where, columns, side)
        if isinstance(answer, str):
            return sft.parse_alpaca(where, columns | {"output": answer}, notes)
        prompt = sft.parse_alpaca(where, columns | {"output": ""}, notes).messages[:-1]
        if _is_whole_chat(where, answer, prompt[-1:]):
            return sft.parse_chat(where, columns | {"messages": answer}, notes)
        return sft.parse_completion(where, columns | {"prompt": prompt, "completion": answer, "system": None}, notes)


class ChatPair(PromptPair):
    """ShareGPT's form: the chat so far, and two next messages."""

    required = ("messages", *_SIDES)

    def parse_side(self, where: Place, columns: dict[str, Any], side: str, notes: Notes) -> Chat:
        prompt = parse_cell(columns["messages"], where, "messages")
        if prompt == columns["chosen"]:  # It is a copy for SFT, and no prompt.
            return sft.parse_chat(where, columns | {"messages": columns[side]}, notes)
        return super().parse_side(where, columns | {"prompt": prompt}, side, notes)


class WholePair(_Pair):
    """Two whole chats, or two whole texts, whose common start is the prompt."""

    required = _SIDES

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterator[Answers]:
        texts = [_parse_messages_cell(columns[side], where, side) for side in _SIDES]
        if not all(isinstance(text, str) for text in texts):
            yield from super().records(where, columns, notes)
            return
        if any(columns.get(name) for name in sft.CHAT_COLUMNS):
            raise UsageError(
                f"{where}: this pair has a system prompt or tools, and no prompt. Name it in data.columns."
            )
        # The answers begin with a whole word and its space, as their tokens do.
        prompt = os.path.commonprefix(texts).rstrip(string.ascii_letters + string.digits).rstrip()
        if not prompt:
            raise UsageError(
                f"{where}: this pair has no prompt, and chosen and rejected do not begin with one. Add it, or name its "
                "column in data.columns."
            )
        yield Answers(where, tuple(Text(where, text, len(prompt), is_splittable=False) for text in texts))

    def parse_side(self, where: Place, columns: dict[str, Any], side: str, notes: Notes) -> Chat:
        if not isinstance(columns[side], list):
            raise UsageError(f"{where}: without a prompt, chosen and rejected should both be chats, or both be texts.")
        return sft.parse_chat(where, columns | {"messages": columns[side]}, notes)


class OpenAIPair(RowFormat):
    """The form of OpenAI's preference fine-tuning."""

    example: ClassVar[ExampleKind] = "preference"
    required = ("input", "preferred_output", "non_preferred_output")

    def parse(self, columns: Mapping[str, Any]) -> Mapping[str, Any]:
        request = columns["input"]
        if isinstance(request, str) and request.lstrip().startswith("{"):  # A table's cell.
            request = json.loads(request)
        if not (isinstance(request, dict) and isinstance(request.get("messages"), list)):
            raise ValueError('input should be an object with a list of "messages".')
        return {
            "prompt": request["messages"],
            "tools": request.get("tools"),
            "chosen": columns["preferred_output"],
            "rejected": columns["non_preferred_output"],
        }


def _parse_messages_cell(value: Any, where: Place, name: str) -> Any:
    is_cell = name in (*_SIDES, "prompt") and isinstance(value, str) and _MESSAGES_CELL.match(value)
    return parse_cell(value, where, name) if is_cell else value


def _checked_answer(where: Place, columns: dict[str, Any], side: str) -> str | list[Any]:
    answer = columns[side]
    if messages.is_message(answer):
        return [answer]
    return answer if isinstance(answer, list) else as_text(answer, where, side)


def _is_whole_chat(where: Place, answer: str | list[Any], prompt: Any) -> bool:
    """Whether an answer repeats its prompt. One that brings another prompt is refused."""
    if not isinstance(answer, list) or not answer:
        return False
    prompt_messages = sft.as_messages(where, {"prompt": prompt}, "prompt", role="user")
    if answer[: len(prompt_messages)] == prompt_messages:
        return bool(prompt_messages)
    asked, answered = (
        sft.parse_chat(where, {"messages": each}, Notes()).messages for each in (prompt_messages, answer)
    )
    if not (asked and answered) or asked[-1]["role"] != "user" or answered[0]["role"] == "assistant":
        return False

    repeated = {" ".join(message["content"].split()) for message in answered}
    if not all(" ".join(message["content"].split()) in repeated for message in asked):
        raise UsageError(
            f"{where}: this pair has a prompt, and its answers begin with another. Remove one, or name only chosen "
            "and rejected in data.columns."
        )
    return True


def _after_common_start(chosen: Chat, rejected: Chat) -> tuple[Chat, Chat]:
    """The messages that both begin with are the prompt, so no reply among them is trained."""
    longest_prompt = min(len(chosen.messages), len(rejected.messages)) - 1
    start = 0
    while start < longest_prompt and chosen.messages[start] == rejected.messages[start]:
        start += 1

    def without_prompt(chat: Chat) -> Chat:
        if start < len(chat.messages) and chat.messages[start]["role"] != "assistant":
            raise UsageError(
                f"{chat.where}: chosen and rejected should be two replies to one prompt, and message {start + 1} is "
                f"from the {chat.messages[start]['role']}. Mend the row, or remove it."
            )
        return replace(chat, trained_indices=[index for index in chat.trained_indices if index >= start])

    return without_prompt(chosen), without_prompt(rejected)
