"""The token cache, mixtures and the held-out split."""

import os
import shutil
import time
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
import transformers

import meshwright as mw
import tiny
from data_files import dataset_of, marked, usual_tokenizer
from meshwright.files.cache import make_cache_folder
from meshwright_train.finetune.data import corpus, parallel, pieces
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.pieces import Share


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/data"


def write_texts(path, letter, count, length=1):
    return tiny.write_rows(path, [{"text": f"{letter}{number:04}" * length} for number in range(count)])


def ids_of(dataset):
    return [document.tokens.tolist() for sequence in dataset.sequences.documents for document in sequence]


def test_a_source_is_tokenized_again_only_when_its_tokens_could_differ(tmp_path, cache, monkeypatch):
    file = tiny.write_rows(tmp_path / "d.jsonl", tiny.chats(5))
    tokenize = Mock(wraps=corpus.tokenize)
    monkeypatch.setattr(corpus, "tokenize", tokenize)

    def is_tokenized(**options):
        tokenize.reset_mock()
        dataset_of(file, **options)
        return tokenize.called

    first = dataset_of(file)
    assert not is_tokenized(seq_len=99, layout={"shuffle_seed": 1, "pack": True}, tokenizer=tiny.tokenizer())
    assert is_tokenized(template=tiny.TEMPLATE + " ")
    assert is_tokenized(tokenizer=tiny.tokenizer(adds_bos=True))
    os.truncate(first.corpora[0].folder / "tokens", 8)
    assert is_tokenized()
    before = file.stat()
    file.write_text(file.read_text().replace("user", "USER"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert is_tokenized()
    assert dataset_of(file).digest == first.digest


def test_unused_and_unfinished_entries_are_evicted(tmp_path, cache):
    old, used = (dataset_of(write_texts(tmp_path / f"{name}.jsonl", name, 2)).corpora[0].folder for name in "ab")
    for path in cache.glob(f"{old.name}*"):
        os.utime(path, (0, time.time() - 31 * 24 * 3600))
    make_cache_folder(cache / "killed.partial")
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{')
    with pytest.raises(mw.UsageError):
        dataset_of(tmp_path / "bad.jsonl")
    assert not old.exists()
    assert used.exists()
    assert not list(cache.glob("*.partial"))


def test_only_what_we_wrote_is_removed_from_the_cache(tmp_path, cache):
    ours = dataset_of(write_texts(tmp_path / "a.jsonl", "a", 2)).corpora[0].folder
    copy = shutil.copytree(ours, cache / ("f" * 32))
    (cache / "link").symlink_to(copy)
    names = "imagenet/1.jpg", "imagenet.lock", "download.partial/part", "notes.txt", f"{ours.name}/notes.txt"
    for name in names:
        (cache / name).parent.mkdir(exist_ok=True)
        (cache / name).write_text("mine")
    for path in cache.rglob("*"):
        os.utime(path, (0, 0))
    dataset_of(write_texts(tmp_path / "b.jsonl", "b", 2))
    assert [(cache / name).read_text() for name in names] == ["mine"] * len(names)
    assert not (ours / "tokens").exists()
    assert (cache / "link/tokens").exists()
    assert not (cache / "notes.lock").exists()
    assert len(dataset_of(tmp_path / "a.jsonl").sequences) == 2
    assert (ours / "notes.txt").exists()


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch, caplog):
    file = write_texts(tmp_path / "d.jsonl", "a", 2)
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(file))
    assert len(dataset_of(file).sequences) == 2
    assert "tokens are not kept" in caplog.text


def test_several_processes_give_what_one_does_and_the_earliest_mistake(tmp_path, monkeypatch):
    monkeypatch.setattr(parallel, "SERIAL_BATCHES", 1)
    monkeypatch.setattr(corpus, "_RECORDS_PER_BATCH", 3)
    examples = [*tiny.chats(40), *({"text": "word " * count} for count in (1, 30_000, 2))]
    one, two = (dataset_of(tiny.write_rows(tmp_path / f"{n}.jsonl", examples), processes=n) for n in (1, 2))
    assert one.digest == two.digest
    assert one.tallies[0].records == 43
    file = tmp_path / "bad.jsonl"
    file.write_text('{"text": "a"}\n' * 7 + '{"input_ids": [5000]}\n' * 3 + "{")
    with pytest.raises(mw.UsageError, match="line 8 gives the token 5000"):
        dataset_of(file, processes=2)


@pytest.mark.parametrize("kind", ["plain", "with BOS", "without offsets"])
@pytest.mark.parametrize("letters", ["ab x\né🙂", "ab"])
def test_a_long_text_has_the_tokens_of_the_whole(tmp_path, monkeypatch, kind, letters):
    monkeypatch.setattr(plain, "CHUNK_LENGTH", 37)
    monkeypatch.setattr(plain, "MARGIN_LENGTH", 8)
    monkeypatch.setattr(corpus, "_RECORDS_PER_BATCH", 3)
    tokenizer = transformers.ByT5Tokenizer() if kind == "without offsets" else tiny.tokenizer(adds_bos=kind != "plain")
    text = "".join(np.random.default_rng(0).choice([*letters], 2000))
    (tmp_path / "d.txt").write_text(text, encoding="utf-8")
    wanted = tokenizer(text)["input_ids"]
    if kind != "without offsets":  # That tokenizer adds its EOS itself.
        wanted.append(tokenizer.eos_token_id)
    for file in (tmp_path / "d.txt", tiny.write_rows(tmp_path / "d.jsonl", [{"text": text}])):
        dataset = dataset_of(file, tokenizer=tokenizer, seq_len=10**4)
        assert ids_of(dataset) == [wanted]
        assert dataset.targets == len(wanted) - 1


@pytest.mark.parametrize("seed", [None, 0, 1])
def test_cached_sequences_are_those_made_in_memory(tmp_path, seed):
    texts = ["z" * count for count in np.random.default_rng(seed or 0).integers(1, 90, 99)]
    tokenized = [np.array([*usual_tokenizer()(text)["input_ids"], 1]) for text in texts]
    piece_ids = [ids[start : start + 32] for ids in tokenized for start in range(0, len(ids) - 1, 32)]
    documents = [Document(ids, np.arange(len(ids)) > 0) for ids in piece_ids]
    in_memory = PackedSequences.of(documents, 32, 0, pack=True, shuffle_seed=seed)
    file = tiny.write_rows(tmp_path / "d.jsonl", [{"text": text} for text in texts])
    dataset = dataset_of(file, seq_len=32, layout={"pack": True, "shuffle_seed": seed})
    for cached, wanted in zip(dataset.sequences.epoch(1, 5), in_memory.epoch(1, 5), strict=True):
        np.testing.assert_equal(vars(cached), vars(wanted))


@pytest.mark.parametrize("window", [16, pieces.WINDOW])
def test_a_mixture_has_its_weights_throughout_and_leaves_nothing_out(tmp_path, monkeypatch, window):
    monkeypatch.setattr(pieces, "WINDOW", window)
    sources = [write_texts(tmp_path / "p.jsonl", "p", 200), write_texts(tmp_path / "q.jsonl", "q", 7, length=3)]
    documents = ids_of(dataset_of(sources, layout={"weights": (1.0, 3.0)}))
    for stretch in (documents, documents[: len(documents) // 3], documents[-len(documents) // 3 :]):
        tokens_of_second_source = sum(len(ids) for ids in stretch if len(ids) > 6)
        assert tokens_of_second_source / sum(map(len, stretch)) == pytest.approx(0.75, abs=0.01)
    counts = Counter(map(tuple, documents))
    assert len(counts) == 207
    assert set(counts.values()) == {1, 32, 33}  # 3 x 1,200 tokens are 32.1 times 112.
    with pytest.raises(mw.UsageError, match=r"repeat .*q\.jsonl"):
        dataset_of(sources, layout={"weights": (1.0, 1000.0)})


def both_sides(file, share, **options):
    """The documents that are trained, and those that are held out."""
    return [marked(dataset_of(file, layout={"share": Share(share, is_held)}, **options)) for is_held in (False, True)]


def test_the_held_out_share_is_apart_from_the_rest_even_where_examples_repeat(tmp_path):
    file = write_texts(tmp_path / "d.jsonl", "p", 200)
    train, held_out = both_sides(file, 0.1)
    assert len(held_out) == 20
    assert sorted(train + held_out) == marked(dataset_of(file))
    file.write_text("\n".join(reversed(file.read_text().splitlines() * 2)))
    _, held_out_of_doubled = both_sides(file, 0.1)
    assert sorted(held_out_of_doubled) == sorted(held_out * 2)


def test_an_example_stays_on_one_side_and_a_text_file_does_not(tmp_path, monkeypatch):
    train, held_out = both_sides(write_texts(tmp_path / "d.jsonl", "p", 10, length=4), 0.2, seq_len=5)
    assert (len(train), len(held_out)) == (32, 8)
    assert set(train).isdisjoint(held_out)
    (tmp_path / "d.txt").write_text("z" * 4999)
    train, held_out = both_sides(tmp_path / "d.txt", 0.1, seq_len=5)
    assert (len(train), len(held_out)) == (900, 100)
    monkeypatch.setattr(pieces, "WINDOW", 16)
    _, held_out = both_sides(tmp_path / "d.txt", 0.2, seq_len=5)
    assert len(held_out) == pytest.approx(200, abs=3)
    with pytest.raises(mw.UsageError, match="at least two different rows"):
        both_sides(write_texts(tmp_path / "d.jsonl", "p", 1), 0.5)
