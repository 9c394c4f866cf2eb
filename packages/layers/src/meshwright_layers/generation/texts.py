"""Tokenizes prompts, and detokenizes a stream of tokens."""

import inspect
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_layers.hf.prompting import Prompting
from meshwright_layers.options import GenerateOptions

__all__ = ["opening_tokens"]

#: A text, a chat's messages, or token ids.
Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
# The earlier tokens that are decoded with each new one.
_TOKENS_BEFORE = 4
_MARK = "MESHWRIGHTMARKX"


def as_prompts(prompts: Any) -> list[Any]:
    """A list of prompts, from one prompt or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if not (hasattr(prompts, "__getitem__") and hasattr(prompts, "__len__") and len(prompts)):
        raise UsageError(f"There is no prompt in {prompts!r}. Give a text, a list of messages, or a list of those.")
    is_one_prompt = isinstance(prompts[0], Mapping | int | np.integer)
    return [prompts] if is_one_prompt else list(prompts)


def encode(
    tokenizer: Any, prompt: Any, options: GenerateOptions, template: str | None, tuned: Prompting | None = None
) -> list[int]:
    """A prompt's token ids.

    Whether a text is put as a chat is decided by the options, then by how the model was `tuned`, and then by whether it
    has a chat template.
    """
    tuned = tuned or Prompting()
    has_template = bool(template or tokenizer.chat_template)
    if isinstance(prompt, str):
        if not _wants_chat(options, tuned, has_template):
            return _encode_plain(tokenizer, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if _is_token_ids(prompt):
        return list(map(int, prompt))
    if not is_chat(prompt):
        raise UsageError(f"A prompt is a text, a list of messages with a role each, or token ids, not {prompt!r:.80}.")
    if not has_template:
        raise UsageError(
            "This prompt is a chat, but the model has no chat template. Set data.chat_template, use the model's "
            "Instruct version, or give plain text with no generate.chat, generate.system or "
            "generate.template_variables."
        )
    text = render_chat(tokenizer, list(prompt), options, template, tuned)
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return tokens or _encode_plain(tokenizer, "")


def _wants_chat(options: GenerateOptions, tuned: Prompting, has_template: bool) -> bool:
    if options.chat is not None:
        return options.chat
    if options.system is not None or options.template_variables:
        return True
    return has_template if tuned.form is None else tuned.form == "chat"


def _is_token_ids(prompt: Any) -> bool:
    if not hasattr(prompt, "__len__") or len(prompt) == 0:
        return False
    return all(isinstance(token, int | np.integer) for token in prompt)


def is_chat(prompt: Any) -> bool:
    if not isinstance(prompt, Sequence) or not prompt:
        return False
    return all(isinstance(message, Mapping) and "role" in message for message in prompt)


def render_chat(
    tokenizer: Any, messages: list[Any], options: GenerateOptions, template: str | None, tuned: Prompting
) -> str:
    """The text that the chat template makes of a prompt's messages."""
    system = _system_prompt(options, tuned)
    if system is not None and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    _check_variables(tokenizer, template, options.template_variables)
    variables = tuned.template_variables | options.template_variables
    if _needs_parts(tokenizer, template):
        messages = list(map(_with_parts, messages))
    is_prefilled = messages[-1]["role"] == "assistant"
    ending = {"continue_final_message": is_prefilled, "add_generation_prompt": not is_prefilled}
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **ending, **variables)
    except Exception as error:  # A template is a program, and can raise anything.
        raise UsageError(f"The chat template fails on this prompt ({summary(error)}). Mend the prompt.") from error
    return str(text)


def _needs_parts(tokenizer: Any, template: str | None) -> bool:
    """Whether the template shows a content only as a list of parts, as those of some vision-language models do."""

    def shows(message: Mapping[str, Any]) -> bool:
        with suppress(Exception):  # A template is a program, and can raise anything.
            return _MARK in tokenizer.apply_chat_template([message], chat_template=template, tokenize=False)
        return False

    question = {"role": "user", "content": _MARK}
    return not shows(question) and shows(_with_parts(question))


def _with_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    content = message.get("content")
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _system_prompt(options: GenerateOptions, tuned: Prompting) -> str | None:
    if options.system is None:
        return tuned.system
    if tuned.system is not None and not options.system:  # An empty one removes the one that the model was tuned with.
        return None
    return options.system


def _check_variables(tokenizer: Any, template: str | None, variables: Mapping[str, Any]) -> None:
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
    source = template or tokenizer.chat_template
    if not template and isinstance(source, dict):  # The tokenizer has several templates, by name.
        source = " ".join(source.values())
    words = set(re.findall(r"\w+", source))
    for name in variables:
        if name in reserved:
            raise UsageError(f"generate.template_variables cannot set {name!r}, which generation decides. Remove it.")
        if name not in words:
            raise UsageError(
                f"generate.template_variables has {name!r}, which the chat template never reads. Remove it."
            )


def opening_tokens(tokenizer: Any) -> list[int]:
    """The special tokens that a tokenizer puts before a text: its BOS, or nothing.

    Args:
        tokenizer: A transformers tokenizer.
    """
    bare = tokenizer("a", add_special_tokens=False)["input_ids"]
    full = tokenizer("a", add_special_tokens=True)["input_ids"]
    if not bare or bare[0] not in full:
        return []
    return list(full[: full.index(bare[0])])


def _encode_plain(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a text as it begins in training. An empty one is the start of a document."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    opening = opening_tokens(tokenizer)
    if tokens[: len(opening)] != opening:
        tokens = opening + tokens
    if tokens:
        return list(tokens)
    first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if first is None:
        raise UsageError("The prompt is empty, and this tokenizer has no token to start with. Give some text.")
    return [first]


class TextStream:
    """Incremental detokenization.

    It decodes each token after the tokens before it, which decide spaces, and holds back an incomplete character.
    """

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._context = prompt[-_TOKENS_BEFORE:]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that the token completes."""
        self._held.append(token)
        text = self.rest()
        if text.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        context_size = max(_TOKENS_BEFORE, len(self._held))
        self._context = (self._context + self._held)[-context_size:]
        self._held = []
        return text

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        before = self._decode(self._context)
        after = self._decode(self._context + self._held)
        if after.startswith(before):
            return after[len(before) :]
        # Byte tokens that begin inside a character spoil the run of bytes that they are in.
        return self._decode(self._held)

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
