"""The row formats of supervised fine-tuning: text, chat, prompt and completion, Alpaca, and token ids."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, ClassVar

from meshwright import UsageError
from meshwright_train.finetune.data import chat_images, limits, loss_flags, messages, pretokenized
from meshwright_train.finetune.data.columns import LOSS_MASK_COLUMNS, as_text
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.formats.json_stream import parse_cell
from meshwright_train.finetune.data.records import Chat, Message, Notes, Place, Record, Text
from meshwright_train.finetune.data.row_formats import RowFormat

#: The columns that any chat may have.
CHAT_COLUMNS = ("system", "tools", "chat_template_kwargs", "enable_thinking")
#: The names that files have for a column.
SPELLINGS: dict[str, tuple[str, ...]] = {
    "messages": ("messages", "conversations", "conversation"),
    "completion": ("completion", "response"),
    "output": ("output", "response"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "images": (
        *("images", "image", "image_paths", "image_path"),
        *("image_files", "image_file", "image_urls", "image_url"),
    ),
    "assistant_masks": ("assistant_masks", "assistant_mask", "assistant_tokens_mask"),
    "loss_mask": (
        *("loss_mask", "loss_masks", "loss_weights", "loss_weight"),
        *("label_mask", "target_mask", "response_mask", "action_mask"),
    ),
}


class BuiltIn(RowFormat):
    """A row format that is parsed into records, and into which the others are rewritten."""

    spellings: ClassVar[dict[str, tuple[str, ...]]] = SPELLINGS

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        """One record, or the chunks of a long text."""
        raise NotImplementedError


class TokenIds(BuiltIn):
    required = ("input_ids",)
    optional = ("labels", "attention_mask", "segment_ids", "position_ids", "seq_lengths", *LOSS_MASK_COLUMNS)

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        return [pretokenized.parse(where, columns)]


class Messages(BuiltIn):
    required = ("messages",)
    optional = (*CHAT_COLUMNS, "images")

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        return [parse_chat(where, columns, notes)]


class Completion(BuiltIn):
    required = ("prompt", "completion")
    optional = (*CHAT_COLUMNS, "images")

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        return [parse_completion(where, columns, notes)]


class Alpaca(BuiltIn):
    required = ("instruction", "output")
    optional = ("input", "history", *CHAT_COLUMNS, "images")

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        return [parse_alpaca(where, columns, notes)]


class Exchange(BuiltIn):
    required = ("user", "assistant")
    optional = (*CHAT_COLUMNS, "images")

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        question = _prompt_text(where, columns, "user", notes)
        answer = as_text(columns["assistant"], where, "assistant")
        return [parse_chat(where, columns | {"messages": _alternating_messages([question, answer])}, notes)]


class PlainText(BuiltIn):
    required = ("text",)

    def records(self, where: Place, columns: dict[str, Any], notes: Notes) -> Iterable[Record]:
        text = as_text(columns["text"], where, "text")
        return plain.chunks(where, [text]) if len(text) > plain.CHUNK_LENGTH else [Text(where, text)]


def parse_completion(where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
    prompt = as_messages(where, columns, "prompt", role="user")
    completion = as_messages(where, columns, "completion", role="assistant")
    chat = parse_chat(where, columns | {"messages": prompt + completion}, notes, first_trained=len(prompt))
    has_messages = any(isinstance(columns[name], list | dict) for name in ("prompt", "completion"))
    if has_messages or chat.tools or columns.get("system"):
        return chat
    prompt_text = _prompt_text(where, columns, "prompt", notes)
    plain_text = Text(where, prompt_text + completion[0]["content"], len(prompt_text), is_splittable=False)
    return replace(chat, plain_text=plain_text, is_completion=True)


def parse_alpaca(where: Place, columns: dict[str, Any], notes: Notes) -> Chat:
    instruction = _prompt_text(where, columns, "instruction", notes)
    input_text = _optional_text(where, columns, "input")
    system = _optional_text(where, columns, "system")
    output = as_text(columns["output"], where, "output")
    history = parse_cell(columns.get("history") or [], where, "history")
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise UsageError(f"{where}: history should be a list of [instruction, output] pairs.")
    contents = [*itertools.chain.from_iterable(history), _paragraphs(instruction, input_text), output]
    chat = parse_chat(where, columns | {"messages": _alternating_messages(contents), "system": system}, notes)
    if history or chat.tools:
        return chat
    input_section = f"### Input:\n{input_text}" if input_text else ""
    prompt = _paragraphs(system, f"### Instruction:\n{instruction}", input_section, "### Response:\n")
    return replace(chat, plain_text=Text(where, prompt + output, len(prompt), is_splittable=False))


def parse_chat(where: Place, columns: dict[str, Any], notes: Notes, first_trained: int = 0) -> Chat:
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
    images = chat_images.attach(where, normalized, _image_column(where, columns))
    variables = _template_variables(where, columns)
    return Chat(where, normalized, trained_indices, tools or None, variables=variables, images=images)


def _image_column(where: Place, columns: dict[str, Any]) -> list[Any]:
    """It has one image or a list, which in a table's cell is JSON."""
    images = columns.get("images")
    if isinstance(images, str) and images.lstrip().startswith(('["', "[{", "[]", "{")):
        images = parse_cell(images, where, "images")
    if images in (None, "", {}):
        return []
    return images if isinstance(images, list) else [images]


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


def as_messages(where: Place, columns: dict[str, Any], name: str, role: str) -> list[Any]:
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
