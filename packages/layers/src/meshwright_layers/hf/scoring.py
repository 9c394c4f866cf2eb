"""What makes a model a scorer in its files: its labels, and the padding token that transformers skips."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshwright import UsageError
from meshwright_layers.hf.prompting import write_special_token

_CLASS_ENDING = "ForSequenceClassification"
# Special tokens that no text has, and those that may close a turn, a tool call or a document.
_UNUSED = re.compile(r"pad|unused|reserved", re.IGNORECASE)
_CLOSING = re.compile(r"end|eo[a-z]|stop|return|call|sep|unk|/", re.IGNORECASE)


@dataclass(frozen=True)
class ScoreHead:
    """A scorer's head.

    Attributes:
        labels: The name of each score.
        is_new: Whether it starts from random values, and not from files.
        stored_pad_id: The padding token that its files name, if they do.
    """

    labels: tuple[str, ...]
    is_new: bool = False
    stored_pad_id: int | None = None

    def label_keys(self) -> dict[str, Any]:
        """The labels, as a transformers config has them."""
        return {
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
        }

    @property
    def problem_type(self) -> str:
        """Unless one label is a regression, transformers' pipeline puts its score through a sigmoid."""
        return "regression" if len(self.labels) == 1 else "single_label_classification"


def checked_labels(labels: Sequence[str]) -> tuple[str, ...]:
    names = () if isinstance(labels, str) else tuple(labels)
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(f'The labels must be a list of different names, such as ["reward"], not {labels!r}.')
    return names


def head_of_config(config: Any) -> ScoreHead | None:
    """The head of a stored sequence classifier. None for a language model."""
    if not any(name.endswith(_CLASS_ENDING) for name in config.architectures or ()):
        return None
    labels = tuple(str(label) for _, label in sorted(config.id2label.items()))
    return ScoreHead(labels, stored_pad_id=pad_id_of(config))


def head_of_adapter(count: int, recorded: dict[str, Any], base_config: Any) -> ScoreHead:
    """The head of an adapter that has one.

    Args:
        count: The rows of its weight.
        recorded: The "scorer" of its meshwright.json. PEFT itself saves neither labels nor a padding token.
        base_config: The config of its base.
    """
    base_head = head_of_config(base_config)
    labels = tuple(recorded.get("labels") or (base_head.labels if base_head else ()))
    if len(labels) != count:
        labels = tuple(f"LABEL_{index}" for index in range(count))
    return ScoreHead(labels, stored_pad_id=recorded.get("pad_token_id", pad_id_of(base_config)))


def pad_id_of(config: Any) -> int | None:
    pad_id: int | None = getattr(config.get_text_config(), "pad_token_id", None)
    return pad_id


def classifier_class(config: Any) -> str:
    """The name of the family's sequence classifier. It raises if there is none."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    if own_code := getattr(config, "auto_map", {}).get("AutoModelForSequenceClassification"):
        return str(own_code.rpartition(".")[2])
    if config.model_type not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        raise UsageError(
            f"transformers has no sequence classifier of the {config.model_type} family, so nothing could load a "
            "reward model or classifier made of it. Name a model of another family."
        )
    return str(MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES[config.model_type])


def choose_pad_id(tokenizer: Any, stop_tokens: Collection[int], vocab: int) -> int | None:
    """A token that ends no document, since transformers scores the last token that is not padding.

    If the tokenizer has none, it is its own padding token or its EOS, without which batches could not be scored.

    Args:
        tokenizer: A transformers tokenizer.
        stop_tokens: The ids that are known to end a document.
        vocab: The rows of the model's embeddings.
    """
    template = str(tokenizer.chat_template or "")
    specials = {index: token.content for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    # Any chat template may be used later, so a token's name counts too. The last ones are the least likely to be used.
    spare = [index for index in sorted(specials, reverse=True) if specials[index] not in template]
    unused = [index for index in spare if _UNUSED.search(specials[index])]
    others = [index for index in spare if not _CLOSING.search(specials[index])]
    own = [tokenizer.pad_token_id] if tokenizer.pad_token_id in (*unused, *others) else []
    candidates = [index for index in (*own, *unused, *others, tokenizer.bos_token_id) if index not in stop_tokens]
    fallbacks = [tokenizer.pad_token_id, tokenizer.eos_token_id]
    return next((index for index in (*candidates, *fallbacks) if index is not None and index < vocab), None)


def write_pad_token(folder: Path, tokenizer: Any, pad_id: int | None) -> None:
    """Make it the saved tokenizer's padding token, unless it is an ordinary one, which would then split words."""
    if pad_id != tokenizer.pad_token_id and pad_id in tokenizer.added_tokens_decoder:
        write_special_token(folder, "pad_token", tokenizer.added_tokens_decoder[pad_id].content)
