"""What a tuned model learnt beside its weights: the tokens that end its replies, and how it was prompted."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt

from meshwright.options import Options
from meshwright_layers.hf.files.source import read_json, write_json

EOS = "eos_token_id"


class Prompting(Options):
    """How the training data put its prompts."""

    form: Literal["chat", "text"] | None = None
    system: str | None = None
    template_variables: dict[str, JsonValue] = Field(default_factory=dict)


class Habits(Options):
    """What `meshwright.json` keeps for generation."""

    stop_tokens: tuple[NonNegativeInt, ...] = ()
    prompting: Prompting | None = None


def token_ids(*settings: int | Iterable[int] | None) -> list[int]:
    """The ids in settings such as eos_token_id, each once.

    >>> token_ids(3, None, [1, 3])
    [3, 1]
    """
    lists = ([setting] if isinstance(setting, int) else setting or () for setting in settings)
    return list(dict.fromkeys(token for tokens in lists for token in tokens))


def with_stops(values: dict[str, Any], stop_tokens: Sequence[int]) -> dict[str, Any]:
    """A config that also stops at these tokens. They come first, since some readers take only one."""
    own = token_ids(values.get(EOS))
    if set(stop_tokens) <= set(own):
        return values
    tokens = token_ids(stop_tokens, own)
    return values | {EOS: tokens if tokens[1:] else tokens[0]}


def write_eos_token(folder: Path, tokenizer: Any, stop_tokens: Sequence[int], template: str | None) -> None:
    """Make a trained stop token the saved tokenizer's EOS, which is the one that llama.cpp reads.

    The EOS stays where another would change the tokens of a prompt: a template may print it, and an ordinary token
    that became special would be split from its neighbours.
    """
    added = [token for token in stop_tokens if token in tokenizer.added_tokens_decoder]
    if not added or tokenizer.eos_token_id in stop_tokens or "eos_token" in str(template or tokenizer.chat_template):
        return
    token = tokenizer.added_tokens_decoder[added[0]]
    config = folder / "tokenizer_config.json"
    write_json(config, (read_json(config) if config.exists() else {}) | {"eos_token": token.content})
    if (special := folder / "special_tokens_map.json").exists():
        write_json(special, read_json(special) | {"eos_token": token.content})
