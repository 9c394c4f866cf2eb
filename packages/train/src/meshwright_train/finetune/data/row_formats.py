"""Parses an example into a record, by its row format: text, chat, prompt and completion, Alpaca, or token ids."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from meshwright import UsageError
from meshwright_train.finetune.data import limits, loss_flags, messages, pretokenized
from meshwright_train.finetune.data.columns import Columns, as_text
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.formats.json_stream import parse_cell
from meshwright_train.finetune.data.records import Chat, Example, Message, Notes, Place, Record, Text, kind_of


def records_of(example: Example, columns: Columns, notes: Notes) -> Iterator[Record]:
    """Parse an example. It gives one record, unless it is a long text, which comes in chunks.

    Args:
        example: The example, as its file holds it.
        columns: Selects its columns.
        notes: Told of what is skipped or empty.
    """
    where, value = example
    if not columns.mapping:
        value = _wrap_bare_value(value)
    if not isinstance(value, dict):
        kind = "null" if value is None else kind_of(value)
        raise UsageError(f'{where}: a row should be an object, such as {{"text": "..."}}, not {kind}.')
    selection = columns.select(where, value, notes)
    if not selection.is_trained:
        yield Text(where, "")
    elif selection.row_format == "text":
        yield from _parse_text(where, selection.columns)
    elif selection.row_format == "tokens":
        yield pretokenized.parse(where, selection.columns)
    else:
        yield _CHAT_PARSERS[selection.row_format](where, selection.columns, notes)


def _wrap_bare_value(value: Any) -> Any:
    """A list of messages or a string stands for an example with that one column."""
    if isinstance(value, list) and value and messages.is_message(value[0]):
        return {"messages": value}
    if isinstance(value, str):
        return {"text": value}
    return value


def _parse_text(where: Place, columns: dict[str, Any]) -> Iterable[Text]:
    text = as_text(columns["text"], where, "text")
    return plain.chunks(where, [text]) if len(text) > plain.CHUNK_LENGTH else [Text(where, text)]


def _parse_completion(where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
    prompt = _as_messages(where, columns, "prompt", role="user")
    completion = _as_messages(where, columns, "completion", role="assistant")
    chat = _parse_chat(where, columns | {"messages": prompt + completion}, notes, first_trained=len(prompt))
    has_messages = any(isinstance(columns[name], list | dict) for name in ("prompt", "completion"))
    if has_messages or chat.tools or columns.get("system"):
        return chat
    prompt_text = _prompt_text(where, columns, "prompt", notes)
    plain_text = Text(where, prompt_text + completion[0]["content"], len(prompt_text), is_splittable=False)
    return replace(chat, plain_text=plain_text, is_completion=True)


def _parse_exchange(where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
    question = _prompt_text(where, columns, "user", notes)
    answer = as_text(columns["assistant"], where, "assistant")
    return _parse_chat(where, columns | {"messages": _alternating_messages([question, answer])}, notes)


def _parse_alpaca(where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
    instruction = _prompt_text(where, columns, "instruction", notes)
    input_text = _optional_text(where, columns, "input")
    system = _optional_text(where, columns, "system")
    output = as_text(columns["output"], where, "output")
    history = parse_cell(columns.get("history") or [], where, "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"{where}: history should be a list of [instruction, output] pairs.")
    contents = [*itertools.chain.from_iterable(history), _paragraphs(instruction, input_text), output]
    chat = _parse_chat(where, columns | {"messages": _alternating_messages(contents), "system": system}, notes)
    if history or chat.tools:
        return chat
    input_section = f"### Input:\n{input_text}" if input_text else ""
    prompt = _paragraphs(system, f"### Instruction:\n{instruction}", input_section, "### Response:\n")
    return replace(chat, plain_text=Text(where, prompt + output, len(prompt), is_splittable=False))


def _parse_chat(where: Place, columns: dict[str, Any], notes: Notes, first_trained: int = 0) -> Chat:
    """No message of the file is trained before the one at index `first_trained`."""
    raw_messages = parse_cell(columns["messages"] or [], where, "messages")
    tools = parse_cell(columns.get("tools") or [], where, "tools")
    if not _is_list_of_objects(raw_messages):
        raise UsageError(
            f'{where}: messages should be a list of objects, such as {{"role": "user", "content": "..."}}.'
        )
    if len(raw_messages) > limits.MAX_MESSAGES:
        raise UsageError(f"{where}: this chat has more than {limits.MAX_MESSAGES:,} messages. Split it.")
    if not _is_list_of_objects(tools):
        raise UsageError(f"{where}: tools should be a list of objects.")
    system = None
    if columns.get("system"):
        system = {"role": "system", "content": as_text(columns["system"], where, "system")}
    normalized: list[Message] = []
    trained_indices = []
    for index, raw_message in enumerate(raw_messages):
        for message, is_trained in messages.normalize(f"{where}, message {index + 1}", raw_message, parse_cell):
            if system and not normalized and message != system:
                normalized.append(system)
            if is_trained and index >= first_trained:
                trained_indices.append(len(normalized))
            normalized.append(message)
    tools = [_normalize_tool(tool) for tool in tools]
    return Chat(where, normalized, trained_indices, tools or None, variables=_template_variables(where, columns))


_CHAT_PARSERS: dict[str, Callable[[Place, dict[str, Any], Notes], Chat]] = {
    "chat": _parse_chat,
    "completion": _parse_completion,
    "alpaca": _parse_alpaca,
    "exchange": _parse_exchange,
}


def _prompt_text(where: Place, columns: dict[str, Any], name: str, notes: Notes) -> str:
    """An empty prompt is allowed, with a warning."""
    text = as_text(columns[name], where, name)
    if not text.strip():
        notes.add(f"These rows have an empty {name}, and are trained as they are: {{}}.", where)
    return text


def _optional_text(where: Place, columns: dict[str, Any], name: str) -> str:
    return "" if columns.get(name) is None else as_text(columns[name], where, name)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _as_messages(where: Place, columns: dict[str, Any], name: str, role: str) -> list[Any]:
    value = columns[name]
    if isinstance(value, list):
        return value
    if messages.is_message(value):
        return [value]
    return [{"role": role, "content": as_text(value, where, name)}]


def _alternating_messages(contents: list[Any]) -> list[Message]:
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=False)]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _normalize_tool(tool: dict[str, Any]) -> dict[str, Any]:
    is_bare_function = "name" in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare_function else tool


def _template_variables(where: Place, columns: dict[str, Any]) -> dict[str, Any]:
    variables = parse_cell(columns.get("chat_template_kwargs") or {}, where, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UsageError(f'{where}: chat_template_kwargs should be an object, such as {{"enable_thinking": false}}.')
    if columns.get("enable_thinking") in (None, ""):
        return dict(variables)
    enable_thinking = loss_flags.parse_bool(columns["enable_thinking"])
    if enable_thinking is None:
        raise UsageError(f"{where}: enable_thinking should be true or false.")
    return {"enable_thinking": enable_thinking} | variables
