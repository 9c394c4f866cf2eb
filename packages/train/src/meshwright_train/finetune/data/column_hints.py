"""Guesses a setting of `data.columns` for an example whose row format is not recognised, to suggest it in an error."""

import json
import re
import shlex
from typing import Any

from meshwright_train.finetune.data.records import escape_controls, normalize_name

_QUESTION_NAMES = ("question", "query", "problem", "input", "prompt", "instruction", "source", "text", "sentence")
#: Names of columns that may hold an answer, the likeliest first. Beside one, a text may be a question.
ANSWER_NAMES = (
    *("answer", "solution", "output", "response", "completion", "target", "summary", "category", "label_text"),
    *("label_name", "label", "labels", "class", "intent", "sentiment"),
)


def suggest_mapping(example: dict[str, Any]) -> str:
    """The end of a sentence that tells how to set `data.columns`, as flags and in a plan.

    Args:
        example: An example with at least one column.
    """
    mapping = _guess_mapping(example)
    table = ", ".join(f"{column} = {json.dumps(key, ensure_ascii=False)}" for column, key in mapping.items())
    flags = " ".join("--set " + shlex.quote(f"data.columns.{column}={key}") for column, key in mapping.items())
    return escape_controls(f"pass {flags} (in a plan, data.columns = {{ {table} }}).")


def _guess_mapping(example: dict[str, Any]) -> dict[str, str]:
    for key, value in example.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {"messages": key}
    key_by_name = {normalize_name(key): key for key in example}
    answer = next((key_by_name[name] for name in ANSWER_NAMES if name in key_by_name), None)
    question = next((key_by_name[name] for name in _QUESTION_NAMES if name in key_by_name), None)
    # Where the names do not tell, the first text is the question and the last one the answer.
    text_keys = [key for key, value in example.items() if isinstance(value, str) and not _is_id(key)]
    if not question:
        question = next((key for key in text_keys if key != answer), answer)
    if not question:
        question = next(iter(example))
    if not answer:
        answer = next((key for key in reversed(text_keys) if key != question), question)
    return {"text": question} if question == answer else {"prompt": question, "completion": answer}


def _is_id(key: str) -> bool:
    return re.search(r"(^|_)id$", normalize_name(key)) is not None
