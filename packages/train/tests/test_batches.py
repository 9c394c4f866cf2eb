"""Packing, and the batches of an epoch."""

import itertools

import numpy as np
import pytest

from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document


def documents(lengths):
    """Every token of document i is i + 1."""
    return [Document(np.full(n, i + 1, np.int32), np.arange(n) > 0) for i, n in enumerate(lengths)]


def test_no_label_crosses_a_boundary_and_padding_is_not_trained():
    (batch,) = PackedSequences.of(documents([5, 7]), 14, pad_id=2, pack=True, shuffle_seed=None).epoch(0, 1)
    assert batch.input_ids.tolist() == [[1] * 5 + [2] * 9]
    assert batch.segment_ids.tolist() == [[1] * 5 + [2] * 7 + [0] * 2]
    # The pad token is a real one too.
    assert batch.labels.tolist() == [[-100] + [1] * 4 + [-100] + [2] * 6 + [-100] * 2]
    assert batch.targets.tolist() == [[1] * 4 + [-100] + [2] * 6 + [-100] * 3]


@pytest.mark.parametrize(("pack", "shuffle"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.parametrize("seed", range(5))
def test_an_epoch_has_every_document_once_and_whole(seed, pack, shuffle):
    lengths = np.random.default_rng(seed).integers(2, 33, 200)
    sequences = PackedSequences.of(documents(lengths), 32, 0, pack=pack, shuffle_seed=seed if shuffle else None)

    def input_ids(epoch, batch_size):
        return np.concatenate([batch.input_ids for batch in sequences.epoch(epoch, batch_size)])

    first = input_ids(epoch=0, batch_size=7)
    second = input_ids(epoch=1, batch_size=7)
    assert np.bincount(first.ravel())[1:].tolist() == np.bincount(second.ravel())[1:].tolist() == lengths.tolist()
    assert np.array_equal(first, input_ids(epoch=0, batch_size=3))
    is_in_file_order = (np.diff(first[first > 0]) >= 0).all()
    assert np.array_equal(first, second) == is_in_file_order == (not shuffle)
    if pack and shuffle:
        assert len(sequences) < 1.15 * lengths.sum() / 32
    else:
        assert (len(sequences) < 200) == pack
