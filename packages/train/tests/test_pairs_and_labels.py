"""Pairs and labelled examples, from the rows of a file to the packed arrays of a step."""

import csv
import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest

import meshwright as mw
import tiny
from data_files import usual_tokenizer
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.dataset import Layout
from meshwright_train.finetune.data.documents import Document, Encoder
from meshwright_train.finetune.data.example_dataset import ExampleDataset
from meshwright_train.finetune.data.examples import TokenizedExample
from meshwright_train.finetune.data.matching import suggested_kind
from meshwright_train.finetune.data.options import DataOptions
from meshwright_train.finetune.data.pieces import Share
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.engine.example_packing import Packing, collate, pack

USER = {"role": "user", "content": "q"}
GOOD = {"role": "assistant", "content": "yes"}
BAD = {"role": "assistant", "content": "no"}
SYSTEM = {"role": "system", "content": "s"}
PAIR = {"chosen": "yes", "rejected": "no"}
PROMPT = "<start>user\nq<end>\n<start>assistant\n"
ANSWERS = [PROMPT + "[yes<end>]\n", PROMPT + "[no<end>]\n"]


@pytest.fixture
def load(tmp_path):
    """Gives each example as a list of its documents, with the targets in brackets, and then its label."""
    names = (tmp_path / f"{number}.jsonl" for number in itertools.count())

    def read(*rows, kind="preference", path=None, seq_len=400, share=None, tokenizer=None, **options):
        options = DataOptions(train=path or tiny.write_rows(next(names), rows), **options)
        tokenizer = tokenizer or usual_tokenizer()
        readers = [Reader(source, example=kind) for source in options.sources("train")]
        read.suggested = suggested_kind(readers[0].raw_examples())
        corpora = [Corpus(reader, Encoder(tokenizer, None, 999, options)) for reader in readers]
        labels = sorted({label for corpus in corpora for label in corpus.labels})
        weights = tuple(source.weight for source in options.sources("train") if source.weight) or None
        layout = Layout(seq_len, pack=False, share=share, weights=weights)
        read.dataset = ExampleDataset(corpora, layout, "train", labels)
        return [
            [marked(document, tokenizer) for document in example.documents] + labels[example.label :][:1]
            for example in read.dataset.sequences.examples
        ]

    return read


def marked(document, tokenizer):
    groups = itertools.groupby(zip(document.loss_mask, document.tokens, strict=True), key=lambda pair: pair[0])
    texts = [(is_trained, tokenizer.decode([token for _, token in group])) for is_trained, group in groups]
    return "".join(f"[{text}]" if is_trained else text for is_trained, text in texts)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", **PAIR},
        {"Question": "q", "Chosen Response": "yes", "rejected_response": "no", "system": ""},
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "q", "chosen": GOOD, "rejected": BAD},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD], "source": "a made up set"},
        {"prompt": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD], "score_chosen": 8},
        {"prompt": [USER], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"messages": [USER, GOOD], "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"instruction": "q", "input": "", "output": "perhaps", **PAIR},
        {"instruction": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"instruction": "q", "chosen": [GOOD], "rejected": [BAD]},
        {
            "conversations": [{"from": "human", "value": "q"}],
            "chosen": {"from": "gpt", "value": "yes"},
            "rejected": {"from": "gpt", "value": "no"},
        },
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ],
)
def test_every_form_of_a_pair_gives_the_same_targets_in_json_and_in_a_table(load, tmp_path, row):
    assert load(row) == [ANSWERS]
    assert load.suggested == "preference"
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows([row, [v if isinstance(v, str) else json.dumps(v) for v in row.values()]])
    assert load(path=tmp_path / "pairs.csv") == [ANSWERS]


def test_replies_in_the_prompt_are_not_trained(load):
    start = [SYSTEM, USER, BAD, USER]
    earlier = "<start>system\ns<end>\n" + PROMPT + "no<end>\n"
    rows = [
        {"chosen": [*start, GOOD], "rejected": [*start, BAD]},
        {"prompt": start, **PAIR},
        {"prompt": [USER], "chosen": [*start, GOOD], "rejected": [*start, BAD]},
        {"instruction": "q", "system": "s", "history": [["q", "no"]], **PAIR},
    ]
    assert load(*rows) == [[earlier + answer for answer in ANSWERS]] * 4
    chat = {"messages": [*start, GOOD], "label": False}
    assert load(chat, kind="labelled_answer") == [[earlier + ANSWERS[0], "bad"]]


def test_plain_texts_are_trained_as_completions(load):
    assert load({"prompt": "q:", **PAIR}, chat=False) == [["q:[yes</s>]", "q:[no</s>]"]]
    whole = {"chosen": "Q: why? A: it is", "rejected": "Q: why? A: is it"}
    assert load(whole) == [["Q: why? A:[ it is</s>]", "Q: why? A:[ is it</s>]"]]
    mapped = {"prompt": "{a}", "chosen": "b.0", "rejected": "b.1"}
    assert load({"a": "q", "b": ["yes", "no"]}, columns=mapped) == [ANSWERS]


def test_a_pair_that_lost_its_prompt_is_refused_and_one_that_lost_an_answer_is_dropped(load):
    lost = {"chosen": "it is", "rejected": "it is not"}
    for rows, line in (([lost, {"prompt": "q", **PAIR}], 1), ([{"prompt": "q", **PAIR}, lost], 2)):
        with pytest.raises(mw.UsageError, match=f"line {line}: this pair has no prompt, and others do"):
            load(*rows)
    assert load({"prompt": "q", "chosen": "", "rejected": "no"}, {"prompt": "q", **PAIR}) == [ANSWERS]
    assert load.suggested == "preference"


def test_a_cut_never_leaves_two_equal_answers(load):
    rows = [
        {"prompt": "q", **PAIR},
        {"prompt": "q", "chosen": "same", "rejected": "same"},
        {"prompt": "q", "chosen": "same start, yes", "rejected": "same start, no"},
        {"prompt": "q", "chosen": "yes, at length", "rejected": "no"},
        {"prompt": "q" * 30, **PAIR},
        {"prompt": "q", "chosen": "yes", "rejected": " "},
    ]
    assert load(*rows, seq_len=28) == [ANSWERS, [PROMPT + "[yes, at ]", ANSWERS[1]]]
    (tally,) = load.dataset.tallies
    assert (tally.records, tally.equal, tally.cut, tally.dropped, load.dataset.corpora[0].skipped) == (5, 2, 1, 1, 1)
    assert [place[-6:] for place in tally.first_equal] == ["line 2", "line 3"]
    with pytest.raises(mw.UsageError, match=r"No pair of .* has two answers that differ"):
        load(*rows[1:3], seq_len=28)


def test_examples_are_held_out_and_mixed_whole(load, tmp_path):
    rows = [{"prompt": f"q{number}", **PAIR} for number in range(10)]
    kept, held = (load(*rows, share=Share(0.3, is_held)) for is_held in (False, True))
    assert len(held) == 3
    assert sorted(kept + held) == sorted(load(*rows))
    few = tiny.write_rows(tmp_path / "few.jsonl", [{"prompt": "qq", **PAIR}])
    sources = [{"path": few, "weight": 1}, {"path": tiny.write_rows(tmp_path / "many.jsonl", rows), "weight": 2}]
    assert sum("qq" in chosen for chosen, _ in load(path=sources)) == 5


def test_labels_as_files_spell_them(load):
    answers = [{"prompt": "q", "completion": "yes", "label": label} for label in (True, "FALSE", 1, "0.0")]
    assert [label for _, label in load(*answers, kind="labelled_answer")] == ["good", "bad"] * 2
    assert load.suggested == "labelled_answer"
    for rows in (answers[2:], answers[:1] * 3):  # They may be classes, or what was left for SFT.
        load(*rows, kind="labelled_answer")
        assert load.suggested == "text"

    texts = [{"text": "a", "label": label} for label in (7, 7.0, " 7 ", "7.00", "007")]
    assert [label for _, label in load(*texts, kind="labelled_text")] == ["7"] * 4 + ["007"]
    named = {"Sentence": "a", "label": 3, "label_text": "joy"}
    assert load(named, kind="labelled_text", tokenizer=tiny.tokenizer(adds_bos=True)) == [["<s>a", "joy"]]


@pytest.mark.parametrize(
    ("kind", "row", "words"),
    [
        ("text", {"prompt": "q", **PAIR}, 'suits objective.name = "dpo" .or simpo, orpo, reward'),
        ("text", {"prompt": "q", "completion": "a", "label": False}, 'suit objective.name = "kto"'),
        ("text", {"text": "q", "category": "a"}, "objective.name=classify"),
        ("preference", {"messages": [USER, GOOD]}, 'needs a preference pair. It suits objective.name = "sft"'),
        ("preference", {"prompt": "q", "completion": "a", "label": True}, 'suits objective.name = "kto"'),
        ("labelled_answer", {"prompt": "q", **PAIR}, 'suits objective.name = "dpo"'),
        ("labelled_answer", {"text": "q", "label": True}, 'suits objective.name = "classify"'),
        ("labelled_text", {"review": "q", "stars": 3}, "hold its text and label in data.columns"),
        ("preference", {"prompt": "q", "chosen": "a", "rejected": None}, "rejected is empty"),
        ("preference", {"prompt": None, **PAIR}, "prompt is empty"),
        ("preference", {"passage": "what is asked", **PAIR}, "is 'passage' this pair's prompt"),
        ("preference", {"chosen": [USER, GOOD], "rejected": [USER | {"content": "r"}, BAD]}, "replies to one prompt"),
        ("preference", {"chosen": [USER, GOOD], "rejected": "no"}, "both be chats"),
        ("preference", {"input": "q", "preferred_output": [GOOD], "non_preferred_output": [BAD]}, "input should be"),
        ("preference", {"prompt": "q", **PAIR, "images": ["a.png"]}, "'images', which is not read"),
        ("labelled_answer", {"prompt": "q", "completion": "a", "label": 3}, "true for a good answer"),
        ("preference", PAIR, "do not begin with one"),
        ("preference", {"prompt": "r", "chosen": [USER, GOOD], "rejected": [USER, BAD]}, "begin with another"),
        ("labelled_text", {"text": "q", "label": 1, "label_text": None}, "label_text is empty"),
        ("labelled_text", {"text": "q", "label": 0.73}, "a measurement"),
        ("labelled_text", {"text": "q", "labels": [1, 2]}, "one class"),
        ("labelled_text", {"text": "q", "label": ""}, "should be a class"),
    ],
)
def test_a_row_that_does_not_suit_is_refused_with_what_would(load, kind, row, words):
    with pytest.raises(mw.UsageError, match=f"line 1.*{words}"):
        load(row, kind=kind)


def test_an_example_is_never_mismatched_with_itself_or_always_with_its_neighbour(load):
    load(*({"prompt": f"{n}", "completion": f"{n}", "label": True} for n in range(9)), kind="labelled_answer")
    batch = load.dataset.sequences.batch(range(9)).mismatched()
    texts = [marked(example.documents[0], usual_tokenizer()) for example in batch.examples]
    answers = [int(text.partition("[")[2][0]) for text in texts]
    assert [text.split("\n")[1][0] for text in texts] == list("012345678")
    assert sorted(answers) == list(range(9))
    distances = {(answer - prompt) % 9 for prompt, answer in enumerate(answers)}
    assert 0 not in distances
    assert len(distances) > 1


def random_pair(rng):
    prompt = rng.integers(5, 99, rng.integers(1, 90))

    def document():
        tokens = np.concatenate([prompt, rng.integers(5, 99, rng.integers(1, 90))])
        loss_mask = (np.arange(len(tokens)) >= len(prompt)) & (rng.random(len(tokens)) < 0.8)
        loss_mask[rng.integers(len(prompt), len(tokens))] = True
        return Document(tokens, loss_mask)

    return TokenizedExample(tuple(tuple(document() for _ in range(rng.integers(1, 3))) for _ in range(2)))


@pytest.mark.parametrize("seed", range(24))
def test_each_packed_target_has_the_context_that_it_has_alone(seed):
    rng = np.random.default_rng(seed)
    examples = [random_pair(rng) for _ in range(rng.integers(1, 10))]
    plan = mw.Plan(data={"batch_size": 9, "seq_len": 96, "micro_batch_size": int(rng.integers(1, 4))})
    shards = {"batch_shards": int(rng.integers(1, 4)), "length_shards": int(rng.integers(1, 4))}
    run = SimpleNamespace(framework=("torch", "jax")[seed % 2], **shards)
    packing = Packing(0, packs=seed % 3 > 0, shares_prefix=seed % 3 > 1)

    found = []
    for micro_batch in pack(examples, packing, plan, run):
        arrays = collate(micro_batch, packing, 2, run)
        sequences, length = arrays["input_ids"].shape
        assert sequences % run.batch_shards == length % run.length_shards == 0
        assert packing.packs or arrays["segment_ids"].max() == 1
        branches = arrays.get("branch_ids", np.zeros_like(arrays["input_ids"]))
        for row, column in np.argwhere(arrays["targets"] >= 0):
            sees = (arrays["segment_ids"][row] == arrays["segment_ids"][row, column]) & (np.arange(length) <= column)
            sees &= np.isin(branches[row], [0, branches[row, column]])
            if packing.shares_prefix:
                assert arrays["positions"][row, sees].tolist() == list(range(sees.sum()))
            place, answer = divmod(arrays["answer_ids"][row, column], 2)
            tokens = [*arrays["input_ids"][row, sees], arrays["targets"][row, column]]
            found.append((micro_batch.examples[place], answer, tokens))

    wanted = [
        (index, answer, list(document.tokens[: position + 1]))
        for index, example in enumerate(examples)
        for answer, documents in enumerate(example.answers)
        for document in documents
        for position in np.flatnonzero(document.loss_mask)
    ]
    assert sorted(found) == sorted(wanted)
