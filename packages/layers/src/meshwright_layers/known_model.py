"""`KnownModel`: what preparing data asks of a `Pretrained`, answered from the cache and with no framework."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, NoReturn

import tokenizers

from meshwright import Plan
from meshwright.files.facts import file_stamps, recall, remember
from meshwright_layers.hf.description import Description
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.stored_model import Sources, find_sources
from meshwright_layers.hf.tokenizer_facts import TokenizerFacts
from meshwright_layers.hf.torchless import transformers_without_torch
from meshwright_layers.models.calls import rotary_obstacle
from meshwright_layers.pretrained import Pretrained

__all__ = ["KnownModel", "NotKnownError"]

_PLAIN_FACTS = ("context", "fixed_rotary_length", "vocab_size", "has_rotary", "device_kind")
# The parts of a plan that opening and preparing a model does not read.
_UNREAD = ("data", "objective", "out", "optimizer", "schedule", "checkpoint", "metrics", "executor")


class NotKnownError(Exception):
    """The answer needs the model itself."""


class KnownModel:
    """A language model that an earlier command has opened and probed. Its attributes are as in `Pretrained`.

    Args:
        plan: It names the model.
        sources: The model's files.
        facts: What `remember` has stored.
        closing: It is closed when the tokenizer is no longer needed.
    """

    labels = None

    def __init__(self, plan: Plan, sources: Sources, facts: dict[str, Any], closing: ExitStack) -> None:
        self.plan = plan
        self.context, self.fixed_rotary_length, self.vocab_size, self.has_rotary, self.device_kind = facts["plain"]
        self.tokenizer_facts = TokenizerFacts(*facts["tokenizer"])
        self._given_plan = plan
        self._sources = sources
        self._facts = facts
        self._closing = closing

    @classmethod
    def find(cls, plan: Plan, closing: ExitStack) -> "KnownModel | None":
        """The plan's model, if it was remembered with the same files and settings.

        Args:
            plan: It names the model.
            closing: It is closed when the tokenizer is no longer needed.
        """
        if plan.model.name is None or plan.model.trust_remote_code:
            return None
        sources = find_sources(plan)
        facts = recall(_key_of(plan, sources))
        return None if facts is None else cls(plan, sources, facts, closing)

    @staticmethod
    def store(plan: Plan, pretrained: Pretrained) -> None:
        """Remember a language model for `find`. One that scores, or has been given its vision tower, is left out.

        Args:
            plan: What it was opened with.
            pretrained: The model. It is prepared here, if it is not yet.
        """
        is_as_planned = pretrained.labels is None and pretrained.plan.model.vision == plan.model.vision
        if plan.model.name is None or plan.model.trust_remote_code or not is_as_planned:
            return
        tokenizer_facts = pretrained.tokenizer_facts
        if _decodes_as_its_backend(pretrained.tokenizer):
            remember(("decoder", tokenizer_facts.digest), pretrained.tokenizer.backend_tokenizer.to_str())
        facts = {
            "plain": [getattr(pretrained, name) for name in _PLAIN_FACTS],
            "tokenizer": tokenizer_facts,
            "cannot_pack": pretrained.cannot_pack(),
            "cannot_share_prefix": pretrained.cannot_share_prefix(1),
        }
        remember(_key_of(plan, find_sources(plan)), facts)

    @cached_property
    def tokenizer(self) -> Any:
        """transformers' tokenizer. Only this imports transformers."""
        self._closing.enter_context(transformers_without_torch())
        named, adapter, base = self._sources
        return Description(self._given_plan, named, base, None if adapter is None else adapter.changes).tokenizer

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of some tokens, special ones too.

        Args:
            tokens: Their ids.
        """
        if "tokenizer" in vars(self) or self._decoder is None:
            return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))
        return str(self._decoder.decode(tokens, skip_special_tokens=False))

    def cannot_pack(self) -> str | None:
        """As `Pretrained.cannot_pack`."""
        reason: str | None = self._facts["cannot_pack"]
        return reason

    def cannot_share_prefix(self, longest: int) -> str | None:
        """As `Pretrained.cannot_share_prefix`.

        Args:
            longest: The most tokens of a prompt with one answer.
        """
        too_long = rotary_obstacle(self.fixed_rotary_length) if longest > self.fixed_rotary_length else None
        return self._facts["cannot_share_prefix"] or too_long

    def use_images(self) -> NoReturn:
        """Raise `NotKnownError`."""
        raise NotKnownError

    @cached_property
    def _decoder(self) -> Any:
        rules = recall(("decoder", self.tokenizer_facts.digest))
        return None if rules is None else tokenizers.Tokenizer.from_str(rules)


def _key_of(plan: Plan, sources: Sources) -> object:
    settings = {name: value for name, value in plan.to_dict().items() if name not in _UNREAD}
    found = [sources.named, sources.base]
    if plan.model.tokenizer is not None:
        found.append(Source.find(plan.model.tokenizer, "main", plan.model))
    return "model", settings, [_stamp_of(source) for source in found if source is not None]


def _stamp_of(source: Source) -> object:
    if source.commit is not None:
        return source.name, source.commit, source.subfolder
    return file_stamps(source.folder, "*"), file_stamps(source.folder, "additional_chat_templates/*")


def _decodes_as_its_backend(tokenizer: Any) -> bool:
    """A tokenizer's class may do more than its rules say."""
    if not tokenizer.is_fast:
        return False
    tokens = [*tokenizer.all_special_ids, *range(0, len(tokenizer), 7)]
    text = tokenizer.decode(tokens, clean_up_tokenization_spaces=False)
    return bool(text == tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))
