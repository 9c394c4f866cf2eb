"""What a cache of tokens must know of a tokenizer, as plain values."""

import hashlib
from typing import Any, NamedTuple

__all__ = ["TokenizerFacts"]


class TokenizerFacts(NamedTuple):
    """A tokenizer's fingerprint, and the tokens that may pad.

    Attributes:
        digest: It changes whenever the tokens of a text or a chat could.
        pad_token_id: Its padding token, if it has one.
        eos_token_id: Its EOS, if it has one.
    """

    digest: str
    pad_token_id: int | None
    eos_token_id: int | None

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerFacts":
        """The facts of a tokenizer as it is now.

        Args:
            tokenizer: A tokenizer of transformers.
        """
        one_text = tokenizer("a")["input_ids"]  # It shows what a text begins and ends with.
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        settings = type(tokenizer).__name__, tokenizer.special_tokens_map, tokenizer.split_special_tokens, one_text
        digest = hashlib.sha256(repr((rules, settings, tokenizer.chat_template)).encode()).hexdigest()
        return cls(digest, tokenizer.pad_token_id, tokenizer.eos_token_id)
