"""Tokenizing a word at a time gives what the tokenizer gives, whatever its rules."""

from functools import partial

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from meshwright_train.finetune.data import tokenizing
from meshwright_train.finetune.data.words import WordCache

PIECES = [*"ab c.,'1 \n\t\r-é中\u0301\u00a0", "  ", "'s", " the", "<x>", "2345", "\n\n", " " + "long" * 20]
SPLIT = r"'s|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = partial(pre_tokenizers.ByteLevel, add_prefix_space=False)


def texts(seed):
    rng = np.random.default_rng(seed)
    return ["", " ", *("".join(rng.choice(PIECES, rng.integers(150))) for _ in range(400))]


def trained(*steps, added="<x>", normalizer=None):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.normalizer = pre_tokenizers.Sequence(list(steps)), normalizer
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    core.train_from_iterator(texts(0), trainer)
    core.add_tokens([added])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize(
    ("make", "takes_the_short_cut"),
    [
        (lambda: trained(BYTES()), True),
        (lambda: trained(pre_tokenizers.Digits(individual_digits=True), BYTES(), normalizer=normalizers.NFC()), True),
        (lambda: trained(pre_tokenizers.Split(Regex(SPLIT), "isolated"), BYTES(use_regex=False)), True),
        (lambda: trained(BYTES(use_regex=False)), False),
        (lambda: trained(BYTES(add_prefix_space=True)), False),
        (lambda: trained(BYTES(), added=AddedToken("<x>", rstrip=True)), False),
        (lambda: trained(BYTES(), normalizer=normalizers.Strip()), False),
        (lambda: trained(pre_tokenizers.Metaspace()), False),
    ],
)
def test_the_tokens_are_the_tokenizers_own(make, takes_the_short_cut, monkeypatch):
    monkeypatch.setattr("meshwright_train.finetune.data.words._MAX_WORDS", 4000)
    tokenizer, characters = make(), []

    def tokenize(batch):
        characters.extend(map(len, batch))
        return tokenizing.encode_all(tokenizer, batch)

    words = WordCache(tokenizer, tokenize)
    for batch in (texts(1), texts(2), texts(3), ["a the the the"]):
        characters.clear()
        assert [ids.tolist() for ids in words.encode(batch)] == tokenizer(batch, add_special_tokens=False).input_ids
    assert (sum(characters) < len(batch[0])) == takes_the_short_cut
