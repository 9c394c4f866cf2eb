"""Checks that a template drops nothing that the model was meant to see."""

import copy
import re
from collections.abc import Iterator
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data import thinking
from meshwright_train.finetune.data.records import Chat

_MARK = "MESHWRIGHTMARK{}X"
# A message's other keys, such as a name or a time, are about it. A template shows them if it wants them.
_SAID = ("content", "function_calls", "functions", "tools", "tool_plan", "tool_responses", "documents", "refusal")
# Keys that say what a thing is, or link a call to its result. Most templates rightly leave them out.
_STRUCTURE = {"role", "type", "id", "tool_call_id"}


def is_empty(message: dict[str, Any]) -> bool:
    """Whether a reply says nothing, calls nothing and has no reasoning."""
    reply = thinking.split(message, None)
    others = (key for key in (*_SAID, *thinking.KEYS, "tool_calls") if key != "content")
    return not (reply.reasoning.strip() or reply.answer.strip() or any(map(message.get, others)))


def marked(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """A copy in which each thing that the row supplies has a mark, and what to call each mark's thing."""
    copied = copy.deepcopy(chat)
    names: dict[str, str] = {}
    for what, holder, key in list(_supplied(copied)):
        mark = _MARK.format(len(names))
        value = holder[key]
        holder[key] = {**value, mark: 0} if isinstance(value, dict) else value + mark
        names[mark] = what
    return copied, names


def marks_in(text: str) -> set[str]:
    """The marks that a text has, in whatever case."""
    return {mark.upper() for mark in re.findall(_MARK.format(r"\d+"), text, re.IGNORECASE)}


def lost_word(said: str, rendered: str) -> str | None:
    """The first word of a reply that its rendering lacks.

    Args:
        said: The row's text.
        rendered: What the template made of it.
    """
    if said.strip() in rendered:
        return None
    whole_words = {word[0] for word in re.finditer(r"\w+", rendered)}
    words = (word[0] for word in re.finditer(r"\w+", said))
    return next((word for word in words if word not in whole_words and word not in rendered), None)


def dropped(chat: Chat, what: str) -> UsageError:
    """The refusal of a row.

    Args:
        chat: The row.
        what: The part of it that the template drops.
    """
    return UsageError(
        f"{chat.where}: the chat template drops {what}, so the model would not see it. "
        "Set data.chat_template to one that renders it, such as chatml, or remove it from the data."
    )


def _supplied(chat: Chat) -> Iterator[tuple[str, Any, Any]]:
    """Each text up to the last trained turn: what to call it, and the container and key that hold it."""
    for index, message in enumerate(chat.messages[: chat.trained[-1] + 1]):
        for call in message.get("tool_calls", ()):
            function = call["function"]
            for key in ("name", "arguments"):
                if function[key] and isinstance(function[key], str | dict):
                    yield f"the {key} of the tool call in message {index + 1}", function, key
        # Templates hide the reasoning of earlier turns on purpose, and do so at inference too.
        reasoning = [key for key in thinking.KEYS if message.get(key)][:1] if index in chat.trained else []
        for key in (key for key in (*_SAID, *reasoning) if key in message):
            for place in _strings(message, key):
                yield f"the {key} of message {index + 1} ({message['role']})", *place
    for tool in chat.tools or ():
        function = tool.get("function", tool)
        for key in ("name", "description"):
            if isinstance(function, dict) and function.get(key) and isinstance(function[key], str):
                yield f"the {key} of one of the row's tools", function, key


def _strings(holder: Any, key: Any) -> Iterator[tuple[Any, Any]]:
    value = holder[key]
    if isinstance(value, dict | list):
        for inner in value if isinstance(value, dict) else range(len(value)):
            yield from _strings(value, inner)
    elif isinstance(value, str) and value.strip() and key not in _STRUCTURE:
        yield holder, key
