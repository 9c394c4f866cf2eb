"""The plan's [lora]."""

import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field

from meshwright.options import Names, Options
from meshwright_layers.options.values import as_json

_T = TypeVar("_T")

#: Tokens, each as its id or its text.
Tokens = tuple[int | str, ...]
#: In `lora.train_tokens` by module, the key for both the embeddings and the head.
ALL_TABLES = "*"
_MAX_TOKEN_ID = 2**30
_INIT = re.compile(r"random|pissa|pissa_niter_\d{1,3}")


def _as_token(item: Any) -> int | str:
    if isinstance(item, str) and re.fullmatch(r"\s*-?\d+\s*", item, re.ASCII):
        item = int(item)
    if isinstance(item, str) and item:
        return str(item)
    if isinstance(item, bool) or not hasattr(item, "__index__") or not 0 <= item < _MAX_TOKEN_ID:
        raise ValueError(f"it should be a list of token ids, from 0 to {_MAX_TOKEN_ID - 1:,}, or of tokens' texts")
    return int(item)


def _as_tokens(value: Any) -> Tokens:
    if isinstance(value, str):
        is_list_of_ids = re.fullmatch(r"\[[\d,\s]*]", value)
        parts = (value[1:-1] if is_list_of_ids else value).split(",")
        value = [part.strip() for part in parts if part.strip()]
    items = value if isinstance(value, Iterable) else [value]
    return tuple(dict.fromkeys(map(_as_token, items)))


def _as_train_tokens(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return _as_tokens(value)
    by_table = {table: _as_tokens(tokens) for table, tokens in value.items()}
    return {table: tokens for table, tokens in by_table.items() if tokens} or ()


def _checked_patterns(patterns: dict[str, _T]) -> dict[str, _T]:
    for pattern in patterns:
        try:
            _compiled(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r} is no regular expression ({error.msg}). Any text is .*, and not *") from None
    return patterns


def _checked_init(init: str) -> str:
    if not _INIT.fullmatch(init):
        raise ValueError('it should be "random", "pissa", or with a number of iterations such as "pissa_niter_4"')
    return init


_Rank = Annotated[int, Field(gt=0, lt=2**31, strict=True)]
_Alpha = Annotated[float, Field(gt=0, strict=True)]
_Ranks = Annotated[dict[str, _Rank], BeforeValidator(as_json), AfterValidator(_checked_patterns)]
_Alphas = Annotated[dict[str, _Alpha], BeforeValidator(as_json), AfterValidator(_checked_patterns)]


class LoraOptions(Options):
    """LoRA: low-rank adapters that train beside frozen weights. Without this section, it is full fine-tuning."""

    rank: int = Field(16, gt=0)
    """The LoRA rank of each adapter (PEFT's `r`)."""
    alpha: float | None = Field(None, gt=0)
    """LoRA's alpha: the update is scaled by alpha / rank. Left out, it is twice each layer's rank."""
    targets: Names | None = Field(None, min_length=1)
    """The linear layers to adapt (PEFT's `target_modules`), by their names or the last parts of those: `q_proj`,
    `attn.c_proj`, `*_proj`, `lm_head`. Left out, it is every linear layer but the head.
    """
    dropout: float = Field(0.0, ge=0, lt=1)
    """LoRA dropout: the dropout rate on the adapter's input."""
    rank_stabilized: bool = False
    """Rank-stabilized LoRA (rsLoRA): scale by alpha / sqrt(rank) instead."""
    rank_pattern: _Ranks = Field(default_factory=dict)
    """Other ranks for some layers, by regular expressions for the last parts of their names. The first match counts."""
    alpha_pattern: _Alphas = Field(default_factory=dict)
    """Other alphas for some layers, matched as in `rank_pattern`."""
    dora: bool = False
    """DoRA (PEFT's `use_dora`): also train the length of each row of an adapted weight. Experts get no adapter then."""
    init: Annotated[str, AfterValidator(_checked_init)] = "random"
    """How an adapter starts (PEFT's `init_lora_weights`): "random" is a random A and a zero B. "pissa" is the weight's
    largest singular vectors, which leave the base, and "pissa_niter_4" finds those by 4 steps of a randomized SVD.
    """
    fused_experts: bool = True
    """Whether experts that a checkpoint stores as one tensor, as gpt-oss's, may get adapters."""
    train_modules: Names = ()
    """Modules to train in full (PEFT's `modules_to_save`), with the weights that are tied to them. They are not
    quantized or adapted.
    """
    train_tokens: Annotated[Tokens | dict[str, Tokens], BeforeValidator(_as_train_tokens)] = ()
    """The tokens, as ids or as text, whose rows of the embeddings and of the head train (PEFT's
    `trainable_token_indices`). The other rows stay frozen. A table gives each module its own: `{embed_tokens = [5]}`.
    """

    def __hash__(self) -> int:
        """NNX hashes what a module records, and a dictionary has no hash."""
        return hash((self.rank, self.alpha, self.targets, self.dropout))

    @property
    def effective_alpha(self) -> float:
        return 2.0 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        """The scale of the layers that no pattern matches."""
        return self.effective_alpha / self.divisor(self.rank)

    @property
    def is_pissa(self) -> bool:
        return self.init.startswith("pissa")

    @property
    def tokens_by_table(self) -> dict[str, Tokens]:
        """`train_tokens`, by patterns for the modules."""
        if isinstance(self.train_tokens, dict):
            return self.train_tokens
        return {ALL_TABLES: self.train_tokens} if self.train_tokens else {}

    def divisor(self, rank: int) -> float:
        """What alpha is divided by: the rank, or its square root (Kalajdzievski, 2023, arXiv:2312.03732).

        Args:
            rank: A layer's rank.
        """
        return math.sqrt(rank) if self.rank_stabilized else rank

    def rank_of(self, name: str) -> int:
        """A layer's rank.

        Args:
            name: The layer's full name.
        """
        return _first_match(self.rank_pattern, name, self.rank)

    def alpha_of(self, name: str) -> float:
        """A layer's alpha.

        Args:
            name: The layer's full name.
        """
        default = 2.0 * self.rank_of(name) if self.alpha is None else self.alpha
        return _first_match(self.alpha_pattern, name, default)

    def scale_of(self, name: str) -> float:
        """What a layer's update is multiplied by.

        Args:
            name: The layer's full name.
        """
        return self.alpha_of(name) / self.divisor(self.rank_of(name))

    def with_tokens(self, more: Iterable[int | str] | Mapping[str, Tokens]) -> Tokens | dict[str, Tokens]:
        """A value for `train_tokens` that has its tokens, and then others.

        Args:
            more: Tokens for both the embeddings and the head, or by module.
        """
        by_table = dict(self.tokens_by_table)
        for table, tokens in (more if isinstance(more, Mapping) else {ALL_TABLES: more}).items():
            by_table[table] = tuple(dict.fromkeys((*by_table.get(table, ()), *tokens)))
        shared = by_table.get(ALL_TABLES, ())
        return shared if all(set(tokens) <= set(shared) for tokens in by_table.values()) else by_table


def pattern_matches(pattern: str, name: str) -> bool:
    r"""Whether a key of `rank_pattern` or `alpha_pattern` matches a layer's name, as in PEFT.

    >>> [pattern_matches(key, "layers.0.q_proj") for key in ("q_proj", "proj", r"\d\..*", "^q_proj")]
    [True, False, True, False]
    """
    return _compiled(pattern).fullmatch(name) is not None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(?:.*\.)?(?:{pattern})")


def _first_match(patterns: Mapping[str, _T], name: str, default: _T) -> _T:
    return next((value for pattern, value in patterns.items() if pattern_matches(pattern, name)), default)
