"""The short cuts of tokenizing give what a call of the tokenizer gives."""

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken

import tiny
from meshwright_train.finetune.data import tokenizing

PIECES = [*"abx \né", " x", "<start>", "<end>", "<", ">", "<wide>"]


class Shouting(transformers.PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        return super().__call__(text.upper(), **options)


def truncating():
    (tokenizer := tiny.tokenizer()).backend_tokenizer.enable_truncation(3)
    return tokenizer


def splitting():
    (tokenizer := tiny.tokenizer()).split_special_tokens = True
    return tokenizer


def stripping():
    (tokenizer := tiny.tokenizer()).add_tokens([AddedToken("<wide>", lstrip=True, rstrip=True, normalized=False)])
    return tokenizer


def shouting():
    return Shouting(tokenizer_object=tiny.tokenizer().backend_tokenizer)


@pytest.mark.parametrize("make", [tiny.tokenizer, truncating, splitting, stripping, shouting])
def test_a_continuation_has_the_tokens_that_it_adds_to_the_whole(make):
    tokenizer, oracle, rng = make(), make(), np.random.default_rng(0)
    for _ in range(200):
        before, text = ("".join(rng.choice(PIECES, rng.integers(12))) for _ in range(2))
        start, whole = (oracle(each, add_special_tokens=False).input_ids for each in (before, before + text))
        assert tokenizing.encode(tokenizer, before + text).tolist() == whole
        found = tokenizing.encode_continuation(tokenizer, before, text)
        wanted = whole[len(start) :] if whole[: len(start)] == start else None
        assert (None if found is None else found.tolist()) == wanted
