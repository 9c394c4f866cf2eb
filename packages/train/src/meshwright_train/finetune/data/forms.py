"""Makes records of a row, whichever of the known forms it has."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data import limits, masks, messages
from meshwright_train.finetune.data.columns import MASKS, Columns, as_text
from meshwright_train.finetune.data.formats import json_rows, plain
from meshwright_train.finetune.data.records import Chat, Message, Notes, Place, Record, Row, Text, Tokens

_IGNORE = -100


def records_of(row: Row, columns: Columns, notes: Notes) -> Iterator[Record]:
    """One, unless it is a long text, which comes in parts."""
    where, value = row
    if not isinstance(value, dict) and not columns.mapping:
        is_chat = isinstance(value, list) and value and messages.is_message(value[0])
        value = {"messages": value} if is_chat else {"text": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        kind = "null" if value is None else type(value).__name__
        raise UsageError(f'{where}: a row should be an object, such as {{"text": "..."}}, not {kind}.')
    form, parts, is_trained = columns.pick(where, value, notes)
    if not is_trained:
        yield Text(where, "")
    elif form != "text":
        yield _MAKERS[form](where, parts, notes)
    elif len(text := as_text(parts["text"], where, "text")) > plain.PART:
        yield from plain.parts(where, [text])
    else:
        yield Text(where, text)


def _parse(value: Any, where: object, name: str) -> Any:
    """A table can hold a list or an object only as JSON in a cell."""
    if not isinstance(value, str):
        return value
    try:
        parsed, end = json_rows.decode(text := value.strip(), 0, where)
    except json.JSONDecodeError:
        end = -1
    if end != len(text):
        raise UsageError(f"{where}: {name} should be JSON, and {text[:40]!r} is not. Write it with json.dumps.")
    return parsed


def _filled(where: Place, value: Any, name: str, notes: Notes) -> str:
    if not (text := as_text(value, where, name)).strip():
        notes.add(f"These rows have an empty {name}, and are trained as they are: {{}}.", where)
    return text


def _completion(where: Place, parts: dict[str, Any], notes: Notes) -> Record:
    prompt = _turns(parts["prompt"], where, "user")
    completion = _turns(parts["completion"], where, "assistant")
    chat = _chat(where, parts | {"messages": prompt + completion}, notes, first_trained=len(prompt))
    has_messages = any(isinstance(parts[key], list | dict) for key in ("prompt", "completion"))
    if has_messages or chat.tools or parts.get("system"):
        return chat
    question = _filled(where, parts["prompt"], "prompt", notes)
    text = Text(where, question + completion[0]["content"], len(question), whole=False)
    return replace(chat, plain=text, is_completion=True)


def _turns(value: Any, where: Place, role: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if messages.is_message(value):
        return [value]
    return [{"role": role, "content": as_text(value, where, "prompt" if role == "user" else "completion")}]


def _exchange(where: Place, parts: dict[str, Any], notes: Notes) -> Record:
    turns = _filled(where, parts["user"], "user", notes), as_text(parts["assistant"], where, "assistant")
    return _chat(where, parts | {"messages": _alternating(turns)}, notes)


def _alpaca(where: Place, parts: dict[str, Any], notes: Notes) -> Record:
    instruction = _filled(where, parts["instruction"], "instruction", notes)
    given, system = ("" if parts.get(key) is None else as_text(parts[key], where, key) for key in ("input", "system"))
    output = as_text(parts["output"], where, "output")
    history = _parse(parts.get("history") or [], where, "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"{where}: history should be a list of [instruction, output] pairs.")
    turns = *(turn for pair in history for turn in pair), "\n\n".join(filter(None, (instruction, given))), output
    chat = _chat(where, parts | {"messages": _alternating(turns), "system": system}, notes)
    if history or chat.tools:
        return chat
    sections = system, f"### Instruction:\n{instruction}", given and f"### Input:\n{given}", "### Response:\n"
    prompt = "\n\n".join(filter(None, sections))
    return replace(chat, plain=Text(where, prompt + output, len(prompt), whole=False))


def _alternating(turns: tuple[Any, ...]) -> list[Message]:
    return [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]


def _chat(where: Place, parts: dict[str, Any], notes: Notes, first_trained: int = 0) -> Chat:
    given = _parse(parts["messages"] or [], where, "messages")
    tools = _parse(parts.get("tools") or [], where, "tools")
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        raise UsageError(
            f'{where}: messages should be a list of objects, such as {{"role": "user", "content": "..."}}.'
        )
    if len(given) > limits.MESSAGES:
        raise UsageError(f"{where}: this chat has more than {limits.MESSAGES:,} messages. Split it.")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise UsageError(f"{where}: tools should be a list of objects.")
    system = [{"role": "system", "content": as_text(parts["system"], where, "system")}] if parts.get("system") else []
    clean = list[Message]()
    trained = []
    for index, raw in enumerate(given):
        for message, is_trained in messages.clean(f"{where}, message {index + 1}", raw, _parse):
            if not clean and message not in system:
                clean += system
            if is_trained and index >= first_trained:
                trained.append(len(clean))
            clean.append(message)
    tools = [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool for tool in tools
    ]
    return Chat(where, clean, trained, tools or None, variables=_variables(where, parts))


def _variables(where: Place, parts: dict[str, Any]) -> dict[str, Any]:
    variables = _parse(parts.get("chat_template_kwargs") or {}, where, "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UsageError(f'{where}: chat_template_kwargs should be an object, such as {{"enable_thinking": false}}.')
    if parts.get("enable_thinking") in (None, ""):
        return dict(variables)
    if (flag := masks.as_flag(parts["enable_thinking"])) is None:
        raise UsageError(f"{where}: enable_thinking should be true or false.")
    return {"enable_thinking": flag} | variables


def _tokens(where: Place, parts: dict[str, Any], notes: Notes) -> Record:
    vectors = {name: (_mask if name in MASKS else _vector)(where, value, name) for name, value in parts.items()}
    ids = vectors["input_ids"]
    lengths = vectors.pop("seq_lengths", np.array([len(ids)]))
    if odd := [name for name, vector in vectors.items() if len(vector) != len(ids)]:
        raise UsageError(f"{where}: {odd[0]} has {len(vectors[odd[0]])} items, and input_ids {len(ids)}. Mend the row.")
    if (lengths < 0).any() or sum(lengths.tolist()) != len(ids):
        raise UsageError(f"{where}: seq_lengths should add up to the {len(ids)} items of input_ids. Mend the row.")
    kept = np.ones(len(ids), bool)
    for name in vectors.keys() & {"segment_ids", "attention_mask"}:
        kept &= vectors[name] != 0
    vectors = {name: vector[kept] for name, vector in vectors.items()}
    ids = vectors["input_ids"]
    trained = [vectors[name] for name in MASKS if name in vectors]
    if "labels" in vectors:
        trained.append(vectors["labels"] != _IGNORE)
        if (trained[-1] & (vectors["labels"] != ids)).any():
            raise UsageError(f"{where}: each label should be its input id, unshifted, or -100. Mend the labels.")
    is_start = np.diff(np.repeat(np.arange(len(lengths)), lengths)[kept]) != 0
    if "segment_ids" in vectors:
        is_start |= np.diff(vectors["segment_ids"]) != 0
    if "position_ids" in vectors:
        is_start |= vectors["position_ids"][1:] == 0
    starts = tuple((np.flatnonzero(is_start) + 1).tolist())
    return Tokens(where, ids, np.logical_and.reduce(trained) if trained else None, starts)


def _mask(where: Place, value: Any, name: str) -> Array:
    value = _parse(value, where, name)
    if not (isinstance(value, list) and all(item in (0, 1) for item in value)):
        raise UsageError(f"{where}: {name} should be a list of 0 and 1, since tokens are not weighted.")
    return np.array(value, bool)


def _vector(where: Place, value: Any, name: str) -> Array:
    value = _parse(value, where, name)
    if not (isinstance(value, list) and all(isinstance(item, int) and abs(item) < 2**63 for item in value)):
        raise UsageError(f"{where}: {name} should be a list of integers.")
    return np.array(value, np.int64)


_MAKERS = {"tokens": _tokens, "chat": _chat, "completion": _completion, "alpaca": _alpaca, "exchange": _exchange}
