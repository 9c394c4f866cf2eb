"""Runs a chat template, and gives it the messages in the shapes that it was written for."""

import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_train.finetune.data.records import Chat, Message, Place, WrittenObject, inert

#: Stands for a text, to see where a template puts it. It is in capitals, which is what some templates make of names.
MARK = "MESHWRIGHTMARKX"
QUESTION: Message = {"role": "user", "content": "?"}
#: A row for probes that must not depend on the data.
SAMPLE = Chat(Place("A chat of one question"), [QUESTION], [])

# Some templates print today's date. A fixed one keeps a run's tokens the same on any day.
_DATE = datetime(2025, 1, 1)
_FIELDS = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTwxXyYzZ"]
_REPLACEMENTS = "".join(f"|replace('{field}', '{_DATE.strftime(field)}')" for field in _FIELDS)
_FIXED_CLOCK = (
    "{%- macro strftime_now(format) -%}{{ format|replace('%-d', '1')|replace('%-m', '1')"
    + _REPLACEMENTS
    + " }}{%- endmacro %}\n"
)
# Some of DeepSeek's templates render tool calls only beside `content=None`, a key that transformers removes.
_RESTORED_NULLS = (
    "{%- set restored = namespace(messages=[]) -%}{%- for message in messages -%}"
    "{%- set is_bare_call = message.tool_calls and not message.content -%}"
    "{%- set restored.messages = restored.messages + [dict(message, content=none) if is_bare_call else message] -%}"
    "{%- endfor -%}{%- set messages = restored.messages -%}\n"
)


def sample_call(count: int = 1) -> Message:
    """A reply that calls a tool so many times. Mistral's templates want ids of nine characters."""
    function = {"name": "sample", "arguments": {MARK: 0}}
    calls = [{"id": f"{number:09}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@dataclass(frozen=True)
class _Dialect:
    """The ways in which templates disagree about a message."""

    content_in_parts: bool = False
    arguments_as_text: bool = False
    null_beside_calls: bool = False

    def spelt(self, message: Message) -> Message:
        message = dict(message)
        if self.arguments_as_text and "tool_calls" in message:
            message["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        if self.content_in_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message


class Template:
    """One Jinja template, with the tokenizer whose special tokens it may use."""

    def __init__(self, tokenizer: Any, text: str) -> None:
        self._tokenizer = tokenizer
        self.text = text
        self._program = _FIXED_CLOCK + text if "strftime_now" in text else text

    def render(self, chat: Chat, messages: list[Message], *, prompt: bool = False) -> str:
        """The text of some messages.

        Args:
            chat: The row, for its tools, its variables and its place.
            messages: What to render, in the place of the row's own.
            prompt: Whether to end with the generation prompt.
        """
        return self._run(self._dialect, chat, messages, prompt=prompt)

    def _run(self, dialect: _Dialect, chat: Chat, messages: list[Message], *, prompt: bool = False) -> str:
        _check_names(type(self._tokenizer).apply_chat_template, chat.variables, chat.where)
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(dialect.spelt, messages)),
                tools=chat.tools,
                chat_template=_RESTORED_NULLS + self._program if dialect.null_beside_calls else self._program,
                add_generation_prompt=prompt,
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise UsageError(
                f"{chat.where}: the chat template fails on this row ({inert(summary(error))}). "
                "Mend the row, or set data.chat_template."
            ) from error
        return text

    @cached_property
    def _dialect(self) -> _Dialect:
        question = [{"role": "user", "content": MARK}]
        kinds = _Dialect(), _Dialect(content_in_parts=True)
        usual = next((each for each in kinds if self._shows(each, question)), kinds[0])
        for_calls = [
            replace(usual, null_beside_calls=null, arguments_as_text=text)
            for null in (False, True)
            for text in (False, True)
        ]
        return next((each for each in for_calls if self._shows(each, [QUESTION, sample_call()])), usual)

    def _shows(self, dialect: _Dialect, messages: list[Message]) -> bool:
        """Whether the mark is rendered, and neither as Python prints an object nor as JSON within JSON."""
        with suppress(UsageError):
            text = self._run(dialect, SAMPLE, messages)
            return MARK in text and f"'{MARK}'" not in text and f'\\"{MARK}' not in text
        return False


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    is_written = isinstance(arguments, WrittenObject)
    text = arguments.as_written if is_written else json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


@cache
def _reserved(method: Any) -> frozenset[str]:
    return frozenset({"messages", *inspect.signature(method).parameters} - {"documents"})


def _check_names(method: Any, variables: Mapping[str, Any], where: Place) -> None:
    if taken := sorted(variables.keys() & _reserved(method)):
        raise UsageError(
            f"{where}: {taken[0]} cannot be a variable of the chat template. "
            "Remove it from data.template_variables or chat_template_kwargs."
        )
