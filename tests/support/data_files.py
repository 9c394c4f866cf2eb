"""For tests of the data pipeline, which they enter below the command."""

import itertools
from functools import cache

import tiny
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.dataset import Dataset, Layout
from meshwright_train.finetune.data.documents import Encoder
from meshwright_train.finetune.data.options import DataOptions
from meshwright_train.finetune.data.reading import Reader

usual_tokenizer = cache(tiny.tokenizer)


def dataset_of(train, *, tokenizer=None, template=None, vocab=999, seq_len=400, layout=None, **options):
    """By default each document has its own row, in the file's order."""
    options = DataOptions(train=train, **options)
    encoder = Encoder(tokenizer or usual_tokenizer(), template, vocab, options)
    corpora = [Corpus(Reader(source), encoder, options.processes) for source in options.sources("train")]
    return Dataset(corpora, Layout(seq_len, **{"pack": False} | (layout or {})))


def marked(dataset, tokenizer=None):
    """Each document as text, with its trained tokens in brackets."""
    decode = (tokenizer or usual_tokenizer()).decode
    return [
        "".join(
            ("[{}]" if trained else "{}").format(decode([int(token) for _, token in group]))
            for trained, group in itertools.groupby(zip(d.loss_mask, d.tokens, strict=True), key=lambda pair: pair[0])
        )
        for row in dataset.sequences.documents
        for d in row
    ]


def notes_of(dataset):
    return " ".join(sentence for corpus in dataset.corpora for sentence in corpus.notes.sentences())
