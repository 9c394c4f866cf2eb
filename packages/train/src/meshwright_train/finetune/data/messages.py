"""Normalizes messages, as OpenAI, ShareGPT and Anthropic spell them, into the shape that chat templates expect."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_layers.generation.images import image_of_part, is_image_part
from meshwright_train.finetune.data import extra_columns, loss_flags, thinking
from meshwright_train.finetune.data.chat_images import PARTS_KEY, ImagePart
from meshwright_train.finetune.data.columns import as_text
from meshwright_train.finetune.data.records import IMAGE_MARK, Message, WrittenObject, normalize_name

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_ROLE_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_STANDARD_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", *thinking.KEYS)
_KEY_ALIASES = {"from": "role", "speaker": "role", "value": "content", "text": "content"}
# The types of a content part that holds text or reasoning, and the keys under which it may have that.
_TEXT_PART_TYPES = ("text", "input_text", "output_text", *thinking.KEYS)
_TEXT_PART_KEYS = ("text", "value", "content", *thinking.KEYS)

#: Parses a value that may be JSON in a string. It is given the value, its place, and what an error calls it.
ParseJson = Callable[[Any, object, str], Any]


class _ContentParts(NamedTuple):
    """What a list of content parts holds."""

    text: str
    reasoning: str
    tool_calls: list[Any]
    tool_results: list[Message]
    #: Whether the parts are to be trained, with None for a part that has no loss flag.
    flags: set[bool | None]
    #: One for each `IMAGE_MARK` that the text was given.
    images: list[ImagePart]


def is_message(value: Any) -> bool:
    """Whether a value is an object with a role, and with content or tool calls, in any known spelling.

    Args:
        value: A JSON value.

    >>> is_message({"from": "human", "value": "Hello"}), is_message({"text": "Hello"})
    (True, False)
    """
    if not isinstance(value, dict):
        return False
    keys = set(map(_standard_spelling, value))
    return "role" in keys and ("content" in keys or "tool_calls" in keys)


def normalize(where: str, raw_message: Message, parse_json: ParseJson) -> Iterator[tuple[Message, bool]]:
    """Normalize one message.

    Args:
        where: The message's place.
        raw_message: The message as the file has it.
        parse_json: Reads JSON in a string.

    Yields:
        A message for each tool result in its content, and then the message itself, each with whether it is trained.
    """
    message = _with_standard_keys(where, raw_message)
    raw_role = normalize_name(str(message.get("role", "")))
    role = _ROLE_ALIASES.get(raw_role, raw_role)
    if role not in _ROLES:
        problem = f"the role {message['role']!r} is not known" if raw_role else "it has no role"
        raise UsageError(f"{where}: {problem}. {suggest(raw_role, _ROLES)}")
    extra_columns.refuse_media(message, where, remedy="Give an image as a part of the content")
    message.pop(PARTS_KEY, None)
    flags = loss_flags.read(message, where)
    message = {key: value for key, value in message.items() if normalize_name(key) not in flags}
    content, tool_calls = _pop_content_and_calls(where, message, raw_role, parse_json)

    if isinstance(content, list):
        parts = _parse_content_parts(where, content)
        content = parts.text
        tool_calls += parts.tool_calls
        if parts.images:
            message[PARTS_KEY] = parts.images
        if parts.reasoning:
            message.setdefault("reasoning_content", parts.reasoning)
        if False in parts.flags:
            if len(parts.flags) > 1:
                raise loss_flags.partly_trained_error(where, "a flag in its content")
            flags["content"] = False
        for tool_result in parts.tool_results:
            yield tool_result, False
        if parts.tool_results and not content and not tool_calls:
            return

    if role != "assistant":
        _refuse_training(where, role, flags)
    has_reasoning = role == "assistant" and not message.keys().isdisjoint(thinking.KEYS)
    if tool_calls:
        message["tool_calls"] = [_normalize_tool_call(where, call, parse_json) for call in tool_calls]
    elif content is None and not has_reasoning:
        raise UsageError(f"{where}: content should be text, and it is missing.")
    text = "" if content is None else as_text(content, where, "content")
    is_trained = role == "assistant" and all(flags.values())
    yield message | {"role": role, "content": text}, is_trained


def _standard_spelling(key: str) -> str:
    name = normalize_name(key)
    return _KEY_ALIASES.get(name, name)


def _with_standard_keys(where: str, raw_message: Message) -> Message:
    """A copy without empty values. A key that is not a standard one in some spelling stays as it is."""
    message: Message = {}
    for key, value in raw_message.items():
        name = key if key in _STANDARD_KEYS else _standard_spelling(key)
        if name not in _STANDARD_KEYS:
            name = key
        if value is None or value == []:
            continue
        if message.setdefault(name, value) != value:
            raise UsageError(f"{where}: it has its {name} twice, once as {key!r}. Remove one.")
    return message


def _pop_content_and_calls(where: str, message: Message, raw_role: str, parse_json: ParseJson) -> tuple[Any, list[Any]]:
    content = message.pop("content", None)
    calls = parse_json(message.pop("tool_calls", []), where, "tool_calls")
    if raw_role == "function_call":  # ShareGPT's role for a call, whose content is the call.
        calls = parse_json(content, where, "the call")
        content = ""
    tool_calls = list(calls) if isinstance(calls, list) else [calls]
    if function_call := message.pop("function_call", None):
        tool_calls.append(function_call)
    return content, tool_calls


def _refuse_training(where: str, role: str, flags: dict[str, bool]) -> None:
    for key, is_trained in flags.items():
        if is_trained and key != "weight":  # A weight of 1 is what a message has anyway.
            raise UsageError(
                f"{where}: {key} asks to train a {role} message, and only the assistant's are trained. "
                "Remove it, or give the row as input_ids and labels."
            )


def _parse_content_parts(where: str, raw_parts: list[Any]) -> _ContentParts:
    texts = []
    thoughts = []
    tool_calls = []
    tool_results = []
    images = []
    flags: set[bool | None] = set()
    for raw_part in raw_parts:
        if isinstance(raw_part, dict):
            part = {normalize_name(key): value for key, value in raw_part.items()}
        else:
            part = {"text": raw_part}
        part_flags = loss_flags.read(part, where)
        flags.add(all(part_flags.values()) if part_flags else None)
        part_type = str(part.get("type") or "text").lower()
        if part_type == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input") or {}}
            tool_calls.append({"id": part.get("id"), "type": "function", "function": function})
        elif part_type == "tool_result":
            tool_results.append(_tool_result_message(where, part))
        elif is_image_part(part):
            position = part.get("index")
            images.append(ImagePart(image_of_part(part), position if isinstance(position, int) else None))
            texts.append(IMAGE_MARK)
        elif part_type not in _TEXT_PART_TYPES:
            raise UsageError(
                f"{where}: a part of its content is of type {part_type!r}. Only text and images are read, so remove "
                "such rows."
            )
        elif part_type in thinking.KEYS:
            thoughts.append(_text_of_part(where, part))
        else:
            texts.append(_text_of_part(where, part))
    return _ContentParts("".join(texts), "".join(thoughts), tool_calls, tool_results, flags, images)


def _text_of_part(where: str, part: dict[str, Any]) -> str:
    extra_columns.refuse_media(part, where, remedy="Give an image a part of its own")
    for key in _TEXT_PART_KEYS:
        text = part.get(key)
        if isinstance(text, str):
            return text
    raise UsageError(f'{where}: a part of its content has no text. Write it as {{"type": "text", "text": "..."}}.')


def _tool_result_message(where: str, part: dict[str, Any]) -> Message:
    content = part.get("content") or ""
    message = {"role": "tool", "tool_call_id": part.get("tool_use_id")}
    if not isinstance(content, list):
        return message | {"content": as_text(content, where, "a tool's result")}
    parts = _parse_content_parts(where, content)
    return message | {"content": parts.text, PARTS_KEY: parts.images}


def _normalize_tool_call(where: str, call: Any, parse_json: ParseJson) -> dict[str, Any]:
    call = _with_lowercase_keys(call)
    function = _with_lowercase_keys(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where}: a tool call should be an object with a name and arguments.")
    # Files often hold the arguments as a JSON string, while most templates expect the object.
    raw_arguments = function.get("arguments") or {}
    arguments = parse_json(raw_arguments, where, "the arguments of a tool call")
    if isinstance(raw_arguments, str) and isinstance(arguments, dict):
        arguments = WrittenObject(arguments)
        arguments.as_written = raw_arguments
    if "function" not in call:  # It is flat, so the call's own keys are among the function's.
        call = {key: function.pop(key) for key in ("id", "type") if key in function}
    # The keys come in one order whatever the file's, since a template may print the whole object.
    function = {"name": None, "arguments": None} | function | {"arguments": arguments}
    first_keys = {"id": call["id"]} if "id" in call else {}
    return {**first_keys, "type": "function", **call, "function": function}


def _with_lowercase_keys(value: Any) -> Any:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else value
