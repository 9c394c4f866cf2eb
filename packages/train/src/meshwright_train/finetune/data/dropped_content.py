"""Detects content that a chat template drops, by appending a mark to each text and looking for it in the rendering."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright_train.finetune.data import thinking
from meshwright_train.finetune.data.records import Chat

_MARK = "MESHWRIGHTMARK{}X"
# A message's other keys, such as a name or a time, are metadata. A template shows them if it wants them.
_CONTENT_KEYS = (
    "content",
    "function_calls",
    "functions",
    "tools",
    "tool_plan",
    "tool_responses",
    "documents",
    "refusal",
)
# Keys that say what a thing is, or link a call to its result. Most templates rightly leave them out.
_STRUCTURE_KEYS = {"role", "type", "id", "tool_call_id"}


class _Slot(NamedTuple):
    """`container[key]` is a value that the model must see, and `description` is what an error calls it."""

    description: str
    container: Any
    key: Any


def is_empty_reply(message: dict[str, Any]) -> bool:
    """Whether a reply says nothing, calls nothing and has no reasoning.

    Args:
        message: An assistant's message.
    """
    reply = thinking.split(message, None)
    if reply.reasoning.strip() or reply.answer.strip():
        return False
    return not any(message.get(key) for key in (*_CONTENT_KEYS, *thinking.KEYS, "tool_calls") if key != "content")


def add_marks(chat: Chat) -> tuple[Chat, dict[str, str]]:
    """Mark each value of a chat that the model must see.

    Args:
        chat: A chat with a trained reply. It is not changed.

    Returns:
        The marked copy, and a description of each mark's value.
    """
    marked_chat = copy.deepcopy(chat)
    descriptions: dict[str, str] = {}
    for description, container, key in list(_content_slots(marked_chat)):
        mark = _MARK.format(len(descriptions))
        value = container[key]
        container[key] = {**value, mark: 0} if isinstance(value, dict) else value + mark
        descriptions[mark] = description
    return marked_chat, descriptions


def find_marks(text: str) -> set[str]:
    """The marks in a text, whatever case the template has given them.

    Args:
        text: A rendering of a marked chat.
    """
    return {mark.upper() for mark in re.findall(_MARK.format(r"\d+"), text, re.IGNORECASE)}


def first_lost_word(original: str, rendered: str) -> str | None:
    """The first word of a reply that its rendering lacks.

    Args:
        original: The example's text.
        rendered: What the template made of it.

    >>> first_lost_word("Well, yes.", "yes.<end>")
    'Well'
    """
    if original.strip() in rendered:
        return None
    rendered_words = {match[0] for match in re.finditer(r"\w+", rendered)}
    words = (match[0] for match in re.finditer(r"\w+", original))
    return next((word for word in words if word not in rendered_words and word not in rendered), None)


def dropped_error(chat: Chat, description: str) -> UsageError:
    """The error for a chat of which the template drops something.

    Args:
        chat: The chat.
        description: What is dropped.
    """
    return UsageError(
        f"{chat.where}: the chat template drops {description}, so the model would not see it. "
        "Set data.chat_template to one that renders it, such as chatml, or remove it from the data."
    )


def _content_slots(chat: Chat) -> Iterator[_Slot]:
    """Those of the messages up to the last trained one, and those of the tools."""
    for index, message in enumerate(chat.messages[: chat.trained_indices[-1] + 1]):
        for call in message.get("tool_calls", ()):
            function = call["function"]
            for key in ("name", "arguments"):
                if function[key] and isinstance(function[key], str | dict):
                    yield _Slot(f"the {key} of the tool call in message {index + 1}", function, key)
        keys = [key for key in _CONTENT_KEYS if key in message]
        # Templates hide the reasoning of earlier turns on purpose, and do so at inference too.
        if index in chat.trained_indices:
            reasoning_keys = [key for key in thinking.KEYS if message.get(key)]
            keys += reasoning_keys[:1]
        for key in keys:
            yield from _string_slots(f"the {key} of message {index + 1} ({message['role']})", message, key)
    for tool in chat.tools or ():
        function = tool.get("function", tool)
        for key in ("name", "description"):
            if isinstance(function, dict) and function.get(key) and isinstance(function[key], str):
                yield _Slot(f"the {key} of one of the row's tools", function, key)


def _string_slots(description: str, container: Any, key: Any) -> Iterator[_Slot]:
    """The strings that are not blank in `container[key]`, at any depth."""
    value = container[key]
    if isinstance(value, dict | list):
        inner_keys = value.keys() if isinstance(value, dict) else range(len(value))
        for inner_key in inner_keys:
            yield from _string_slots(description, value, inner_key)
    elif isinstance(value, str) and value.strip() and key not in _STRUCTURE_KEYS:
        yield _Slot(description, container, key)
