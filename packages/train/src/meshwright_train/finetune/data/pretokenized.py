"""Parses pre-tokenized examples: `input_ids`, with their labels, loss masks and document boundaries."""

from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright_train.finetune.data.columns import LOSS_MASK_COLUMNS
from meshwright_train.finetune.data.formats.json_stream import parse_cell
from meshwright_train.finetune.data.records import Place, Tokens

_IGNORE_INDEX = -100


def parse(where: Place, columns: dict[str, Any]) -> Tokens:
    """Make a record of a pre-tokenized example, without its padding.

    Args:
        where: The example's place.
        columns: Its values, by the names that the row format "tokens" has for them.
    """
    vectors = {}
    for name, value in columns.items():
        parse_vector = _parse_mask if name in LOSS_MASK_COLUMNS else _parse_integers
        vectors[name] = parse_vector(where, value, name)
    token_count = len(vectors["input_ids"])
    seq_lengths = vectors.pop("seq_lengths", np.array([token_count]))
    _check_lengths(where, vectors, seq_lengths)
    not_padding = np.ones(token_count, bool)
    for name in vectors.keys() & {"segment_ids", "attention_mask"}:
        not_padding &= vectors[name] != 0
    vectors = {name: vector[not_padding] for name, vector in vectors.items()}
    loss_mask = _loss_mask(where, vectors)
    document_ids = np.repeat(np.arange(len(seq_lengths)), seq_lengths)[not_padding]
    return Tokens(where, vectors["input_ids"], loss_mask, _document_starts(vectors, document_ids))


def _check_lengths(where: Place, vectors: dict[str, Array], seq_lengths: Array) -> None:
    token_count = len(vectors["input_ids"])
    for name, vector in vectors.items():
        if len(vector) != token_count:
            raise UsageError(f"{where}: {name} has {len(vector)} items, and input_ids {token_count}. Mend the row.")
    if (seq_lengths < 0).any() or sum(seq_lengths.tolist()) != token_count:
        raise UsageError(f"{where}: seq_lengths should add up to the {token_count} items of input_ids. Mend the row.")


def _loss_mask(where: Place, vectors: dict[str, Array]) -> Array | None:
    """The tokens that every mask and the labels allow, or None if there is neither."""
    masks = [vectors[name] for name in LOSS_MASK_COLUMNS if name in vectors]
    if "labels" in vectors:
        has_label = vectors["labels"] != _IGNORE_INDEX
        if (has_label & (vectors["labels"] != vectors["input_ids"])).any():
            raise UsageError(f"{where}: each label should be its input id, unshifted, or -100. Mend the labels.")
        masks.append(has_label)
    return np.logical_and.reduce(masks) if masks else None


def _document_starts(vectors: dict[str, Array], document_ids: Array) -> tuple[int, ...]:
    """A document begins wherever `seq_lengths`, `segment_ids` or `position_ids` says so."""
    is_start = np.diff(document_ids) != 0
    if "segment_ids" in vectors:
        is_start |= np.diff(vectors["segment_ids"]) != 0
    if "position_ids" in vectors:
        is_start |= vectors["position_ids"][1:] == 0
    return tuple((np.flatnonzero(is_start) + 1).tolist())


def _parse_mask(where: Place, value: Any, name: str) -> Array:
    value = parse_cell(value, where, name)
    if not (isinstance(value, list) and all(item in (0, 1) for item in value)):
        raise UsageError(f"{where}: {name} should be a list of 0 and 1, since tokens are not weighted.")
    return np.array(value, bool)


def _parse_integers(where: Place, value: Any, name: str) -> Array:
    value = parse_cell(value, where, name)
    if not (isinstance(value, list) and all(isinstance(item, int) and abs(item) < 2**63 for item in value)):
        raise UsageError(f"{where}: {name} should be a list of integers.")
    return np.array(value, np.int64)
