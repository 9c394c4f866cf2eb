"""Brings messages, as OpenAI, ShareGPT and Anthropic spell them, into the shape that chat templates expect."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from meshwright import UsageError
from meshwright.errors import suggest
from meshwright_train.finetune.data import masks, meanings, thinking
from meshwright_train.finetune.data.columns import as_text
from meshwright_train.finetune.data.records import Message, WrittenObject, folded

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "ai", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_KEYS = {"from": "role", "speaker": "role", "value": "content", "text": "content"}
_KNOWN = ("role", "content", "name", "tool_calls", "tool_call_id", "function_call", *thinking.KEYS)
_TEXT_KEYS = ("text", "value", "content")

#: Gives the value of JSON in a string. It is told where that is, and what it is called.
Parse = Callable[[Any, object, str], Any]


class _Content(NamedTuple):
    """What a list of parts holds. `flags` are what they say about being trained, with None for no word on it."""

    text: str
    reasoning: str
    calls: list[Any]
    results: list[Message]
    flags: set[bool | None]


def is_message(value: Any) -> bool:
    keys = {_KEYS.get(name := folded(key), name) for key in value} if isinstance(value, dict) else set()
    return "role" in keys and bool(keys & {"content", "tool_calls"})


def clean(where: str, raw: Message, parse: Parse) -> Iterator[tuple[Message, bool]]:
    """One message, after any results of tools that it held, and whether each is to be trained.

    Args:
        where: The message's place.
        raw: The message as the file has it.
        parse: Reads JSON in a string.
    """
    message = _with_usual_keys(where, raw)
    given = folded(str(message.get("role", "")))
    if (role := _OTHER_ROLES.get(given, given)) not in _ROLES:
        problem = f"the role {message['role']!r} is not known" if given else "it has no role"
        raise UsageError(f"{where}: {problem}. {suggest(given, _ROLES)}")
    meanings.refuse_media(message, where)
    flags = masks.flags_of(message, where)
    message = {key: value for key, value in message.items() if folded(key) not in flags}
    content = message.pop("content", None)
    calls = parse(message.pop("tool_calls", []), where, "tool_calls")
    if given == "function_call":
        content, calls = "", parse(content, where, "the call")
    calls = [*(calls if isinstance(calls, list) else [calls]), *filter(None, [message.pop("function_call", None)])]
    if isinstance(content, list):
        parts = _parts(where, content)
        content = parts.text
        calls += parts.calls
        if parts.reasoning:
            message.setdefault("reasoning_content", parts.reasoning)
        if False in parts.flags and len(parts.flags) > 1:
            raise masks.partly_trained(where, "a flag in its content")
        if False in parts.flags:
            flags["content"] = False
        yield from ((result, False) for result in parts.results)
        if parts.results and not content and not calls:
            return
    # A weight of 1 is what a message has anyway.
    if role != "assistant" and (key := next((key for key in flags if flags[key] and key != "weight"), None)):
        raise UsageError(
            f"{where}: {key} asks to train a {role} message, and only the assistant's are trained. "
            "Remove it, or give the row as input_ids and labels."
        )
    if calls:
        message["tool_calls"] = [_call(where, call, parse) for call in calls]
    elif content is None and not (role == "assistant" and message.keys() & {*thinking.KEYS}):
        raise UsageError(f"{where}: content should be text, and it is missing.")
    text = as_text("" if content is None else content, where, "content")
    yield message | {"role": role, "content": text}, role == "assistant" and all(flags.values())


def _with_usual_keys(where: str, raw: Message) -> Message:
    message: Message = {}
    for key, value in raw.items():
        name = key if key in _KNOWN else _KEYS.get(folded(key), folded(key))
        name = name if name in _KNOWN else key
        if value is None or value == []:
            continue
        if message.setdefault(name, value) != value:
            raise UsageError(f"{where}: it has its {name} twice, once as {key!r}. Remove one.")
    return message


def _parts(where: str, parts: list[Any]) -> _Content:
    texts: list[str] = []
    thoughts: list[str] = []
    calls = []
    results = []
    flags: set[bool | None] = set()
    for raw in parts:
        part = {folded(key): value for key, value in raw.items()} if isinstance(raw, dict) else {"text": raw}
        said = masks.flags_of(part, where)
        flags.add(all(said.values()) if said else None)
        words = next((part[key] for key in (*_TEXT_KEYS, *thinking.KEYS) if isinstance(part.get(key), str)), None)
        kind = str(part.get("type") or "text").lower()
        if kind == "tool_use":
            function = {"name": part.get("name"), "arguments": part.get("input") or {}}
            calls.append({"id": part.get("id"), "type": "function", "function": function})
        elif kind == "tool_result":
            inner = part.get("content") or ""
            text = _parts(where, inner).text if isinstance(inner, list) else as_text(inner, where, "a tool's result")
            results.append({"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": text})
        elif kind not in ("text", "input_text", "output_text", *thinking.KEYS):
            raise UsageError(
                f"{where}: a part of its content is of type {kind!r}. Only text is trained, so remove such rows."
            )
        elif words is None:
            raise UsageError(
                f'{where}: a part of its content has no text. Write it as {{"type": "text", "text": "..."}}.'
            )
        else:
            (thoughts if kind in thinking.KEYS else texts).append(words)
    return _Content("".join(texts), "".join(thoughts), calls, results, flags)


def _call(where: str, call: Any, parse: Parse) -> dict[str, Any]:
    call = _lowered(call)
    function = _lowered(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UsageError(f"{where}: a tool call should be an object with a name and arguments.")
    # Files often hold the arguments as a JSON string, while most templates expect the object.
    written = function.get("arguments") or {}
    arguments = parse(written, where, "the arguments of a tool call")
    if isinstance(written, str) and isinstance(arguments, dict):
        arguments = WrittenObject(arguments)
        arguments.as_written = written
    outer = call if "function" in call else {key: function.pop(key) for key in ("id", "type") if key in function}
    # In one order whatever the file's, since a template may print the whole object.
    function = {"name": None, "arguments": None} | function | {"arguments": arguments}
    return dict.fromkeys({"id"} & outer.keys()) | {"type": "function"} | outer | {"function": function}


def _lowered(value: Any) -> Any:
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else value
