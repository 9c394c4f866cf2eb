"""From prompts to tokens, and from tokens back to text."""

import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.errors import summary
from meshwright_layers.hf.prompting import Prompting
from meshwright_layers.options import GenerateOptions

__all__ = ["opening_tokens"]

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]
_TOKENS_BEFORE = 4


def as_prompts(prompts: Any) -> list[Any]:
    """One prompt, or several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    if not (hasattr(prompts, "__getitem__") and hasattr(prompts, "__len__") and len(prompts)):
        raise UsageError(f"There is no prompt in {prompts!r}. Give a text, a list of messages, or a list of those.")
    return [prompts] if isinstance(prompts[0], Mapping | int | np.integer) else list(prompts)


def encode(
    tokenizer: Any, prompt: Any, options: GenerateOptions, template: str | None, tuned: Prompting | None = None
) -> list[int]:
    """The options decide how a prompt is put, then how the model was `tuned`, and then whether it has a template."""
    tuned = tuned or Prompting()
    has_template = bool(template or tokenizer.chat_template)
    wants_chat = options.chat
    if wants_chat is None:
        is_usual = has_template if tuned.form is None else tuned.form == "chat"
        wants_chat = is_usual or options.system is not None or bool(options.template_variables)
    if isinstance(prompt, str):
        if not wants_chat:
            return _plain(tokenizer, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if hasattr(prompt, "__len__") and len(prompt) and all(isinstance(token, int | np.integer) for token in prompt):
        return list(map(int, prompt))
    if not (isinstance(prompt, Sequence) and prompt and all(isinstance(it, Mapping) and "role" in it for it in prompt)):
        raise UsageError(f"A prompt is a text, a list of messages with a role each, or token ids, not {prompt!r:.80}.")
    if not has_template:
        raise UsageError(
            "This prompt is a chat, but the model has no chat template. Set data.chat_template, use the model's "
            "Instruct version, or give plain text with no generate.chat, generate.system or "
            "generate.template_variables."
        )
    system = options.system
    if tuned.system is not None:
        system = tuned.system if system is None else system or None
    if system is not None and prompt[0]["role"] != "system":
        prompt = [{"role": "system", "content": system}, *prompt]
    _check_variables(tokenizer, template, options.template_variables)
    variables = tuned.template_variables | options.template_variables
    goes_on = prompt[-1]["role"] == "assistant"
    ending = {"continue_final_message": goes_on, "add_generation_prompt": not goes_on}
    try:
        text = tokenizer.apply_chat_template(
            list(prompt), chat_template=template, tokenize=False, **ending, **variables
        )
    except Exception as error:  # A template is a program, and can raise anything.
        raise UsageError(f"The chat template fails on this prompt ({summary(error)}). Mend the prompt.") from error
    tokens: list[int] = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return tokens or _plain(tokenizer, "")


def _check_variables(tokenizer: Any, template: str | None, variables: Mapping[str, Any]) -> None:
    own = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
    named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"": tokenizer.chat_template}
    words = set(re.findall(r"\w+", template or " ".join(named.values())))
    for name in variables:
        if name in own:
            raise UsageError(f"generate.template_variables cannot set {name!r}, which generation decides. Remove it.")
        if name not in words:
            raise UsageError(
                f"generate.template_variables has {name!r}, which the chat template never reads. Remove it."
            )


def opening_tokens(tokenizer: Any) -> list[int]:
    """What the tokenizer puts before a text: its BOS, or nothing."""
    bare, full = (tokenizer("a", add_special_tokens=add)["input_ids"] for add in (False, True))
    return list(full[: full.index(bare[0])]) if bare and bare[0] in full else []


def _plain(tokenizer: Any, text: str) -> list[int]:
    """As a text begins in training. An empty one is the start of a document."""
    tokens = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    opening = opening_tokens(tokenizer)
    if tokens := tokens if tokens[: len(opening)] == opening else opening + tokens:
        return list(tokens)
    if (first := tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id) is None:
        raise UsageError("The prompt is empty, and this tokenizer has no token to start with. Give some text.")
    return [first]


class TextStream:
    """Each token's text. It decodes after the tokens before, which decide spaces, and holds back half a character."""

    def __init__(self, tokenizer: Any, prompt: list[int]) -> None:
        self._tokenizer = tokenizer
        self._given = prompt[-_TOKENS_BEFORE:]
        self._held = list[int]()

    def add(self, token: int) -> str:
        self._held.append(token)
        if (text := self.rest()).endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._given = (self._given + self._held)[-max(_TOKENS_BEFORE, len(self._held)) :]
        self._held = []
        return text

    def rest(self) -> str:
        before, after = (
            self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
            for tokens in (self._given, self._given + self._held)
        )
        if after.startswith(before):
            return str(after[len(before) :])
        # Byte tokens that begin inside a character spoil the run of bytes that they are in.
        return str(self._tokenizer.decode(self._held, clean_up_tokenization_spaces=False))
