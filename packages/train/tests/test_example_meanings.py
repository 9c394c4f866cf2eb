"""An example is trained as it was meant, or the run stops and says why."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers

import meshwright as mw
import tiny
from data_files import dataset_of, marked, notes_of, usual_tokenizer
from meshwright_train.finetune.data.formats import plain
from meshwright_train.finetune.data.templates import read_template

USER = {"role": "user", "content": "q"}
GOOD = {"role": "assistant", "content": "good"}
BAD = {"role": "assistant", "content": "bad"}
PROMPT = "<start>user\nq<end>\n<start>assistant\n"
TRAINED = f"{PROMPT}[good<end>]\n"
CHAT = {"messages": [USER, GOOD]}
COMPLETION = {"prompt": "q", "completion": "good"}
END = 3
EOS = 1
CHATML = read_template(mw.Plan(data={"chat_template": "chatml"}))


@pytest.fixture
def load(tmp_path):
    def run(*examples, **options):
        run.dataset = dataset_of(tiny.write_rows(tmp_path / "d.jsonl", examples), **options)
        run.corpus = run.dataset.corpora[0]
        return marked(run.dataset, options.get("tokenizer"))

    return run


@pytest.mark.parametrize(
    ("example", "options", "wanted", "form"),
    [
        (COMPLETION, {}, TRAINED, "chat"),
        (COMPLETION, {"chat": False}, "q[good</s>]", "text"),
        (COMPLETION, {"tokenizer": tiny.tokenizer(None)}, "q[good</s>]", "text"),
        ({"prompt": PROMPT, "completion": "good"}, {}, TRAINED.strip(), "chat"),
        ({"prompt": PROMPT, "completion": "good<end>\n"}, {}, TRAINED.strip(), "chat"),
        (
            {"prompt": PROMPT, "completion": "good"},
            {"tokenizer": tiny.tokenizer(adds_bos=True)},
            "<s>" + TRAINED.strip(),
            "chat",
        ),
        ({"text": f"{PROMPT}good<end>"}, {}, f"<start>[{PROMPT[7:]}good<end></s>]", "chat"),
        ({"text": "good"}, {}, "g[ood</s>]", "text"),
    ],
)
def test_an_example_has_its_models_format_and_the_corpus_remembers_it(load, example, options, wanted, form):
    assert load(example, **options) == [wanted]
    assert load.corpus.prompting.habits()["prompting"] == {"form": form, "system": None, "template_variables": {}}
    assert load.corpus.prompting.end_tokens == ({END} if form == "chat" else set())


def test_a_system_message_is_remembered_if_all_chats_have_it(load):
    brief, other = ({**COMPLETION, "system": text} for text in ("Be brief.", "Go on."))
    for examples, wanted in (([brief, brief], "Be brief."), ([brief, other], None), ([brief, CHAT], None)):
        assert load(*examples)[0].startswith("<start>system\nBe brief.<end>")
        assert load.corpus.prompting.system == wanted


def test_template_variables_come_from_the_plan_and_the_example(load):
    template = "{{ mood }}" + tiny.TEMPLATE
    overriding = CHAT | {"chat_template_kwargs": {"mood": "own"}}
    for mood in ("glad", "sad"):
        assert load(CHAT, overriding, template=template, template_variables={"mood": mood}) == [
            mood + TRAINED,
            "own" + TRAINED,
        ]
        assert load.corpus.prompting.variables == {"mood": mood}
    assert load(overriding, template=template, columns={"messages": "messages"}) == ["own" + TRAINED]
    assert load.corpus.prompting.variables == {"mood": "own"}
    with pytest.raises(mw.UsageError, match="'modo', which the chat template does not read"):
        load(CHAT, template=template, template_variables={"modo": 1})


@pytest.mark.parametrize("end", ["<end>", "<end>\n", "</s>", "<end></s>"])
def test_a_reply_has_one_end_token(load, end):
    ended = GOOD | {"content": "good" + end}
    assert load({"messages": [USER, ended] * 2}) == [TRAINED * 2]
    assert load({"prompt": "q", "completion": "good</s>\n"}, {"text": "qgood</s>\n"}, chat=False) == ["q[good</s>]"] * 2


def test_a_prompt_keeps_its_tokens_where_one_would_reach_into_the_reply(load):
    template = (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content }}<end>{% endfor %}{{ 'a: ' if add_generation_prompt }}"
    )
    example = {"messages": [USER, GOOD | {"content": "xy"}, USER, GOOD]}
    assert load(example, template=template) == ["u: q<end>a: [xy<end>]", "u: q<end>a: xy<end>u: q<end>a: [good<end>]"]
    for (document,), end in zip(load.dataset.sequences.documents, (1, 3), strict=True):
        wanted = usual_tokenizer().apply_chat_template(
            example["messages"][:end], chat_template=template, add_generation_prompt=True
        )
        assert document.tokens[~document.loss_mask].tolist() == wanted["input_ids"]


@pytest.mark.parametrize(
    "example",
    [
        {"messages": [USER, GOOD | {"content": " "}]},
        {"messages": [USER, GOOD | {"content": "<end>"}]},
        {"messages": [USER]},
        {"prompt": "q", "completion": ""},
        {"prompt": PROMPT, "completion": ""},
        {"instruction": "q", "output": ""},
        {"input_ids": [5, 6], "labels": [-100, -100]},
        CHAT | {"weight": 0},
        CHAT | {"train": "false"},
    ],
)
def test_an_example_with_nothing_to_train_is_left_out_and_its_length_is_not_blamed(load, example):
    assert load(CHAT, example, example) == [TRAINED]
    assert "missing, empty or marked as not trained: 2 of the rows" in notes_of(load.dataset)
    assert load.dataset.tallies[0].dropped == 0
    with pytest.raises(mw.UsageError, match="each has a reply that is missing, empty or marked"):
        load(example)


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("train", "training", "Trainable", "loss", "label")),
        *({key: 0.0} for key in ("weight", "loss_weight", "loss_scale", "step_loss_mask", "loss_mask")),
        {"masked": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 2, "train": False}]},
        {"content": [{"type": "text", "value": "bad", "train": False}]},
    ],
    ids=str,
)
def test_a_reply_that_is_marked_is_not_trained(load, mark):
    assert load({"messages": [USER, BAD | mark, USER, GOOD | {"train": True}]}) == [f"{PROMPT}bad<end>\n{TRAINED}"]


@pytest.mark.parametrize("key", ["completion_mask", "assistant_masks", "loss_mask"])
def test_the_masks_and_bounds_of_pretokenized_examples_are_honoured(load, key):
    ids = usual_tokenizer()("pqrstu")["input_ids"]
    example = {"input_ids": ids, key: [0, 0, 1, 0, 1, 1]}
    assert load(example) == load(example, columns={"input_ids": "input_ids"}) == ["pq[r]s[tu]"]
    assert load(example | {"labels": [*ids[:5], -100]}) == ["pq[r]s[t]u"]
    assert load(example | {"seq_lengths": [3, 3]}, example | {"position_ids": [0, 1, 2] * 2}) == ["pq[r]", "s[tu]"] * 2


PAIR = {"chosen": {"from": "gpt", "value": "good"}, "rejected": {"from": "gpt", "value": "bad"}}


@pytest.mark.parametrize(
    ("example", "words"),
    [
        ({"messages": [USER, BAD | {"loss_weight": 0.5}]}, "loss_weight should be 0 or 1"),
        ({"messages": [USER | {"train": True}, GOOD]}, "asks to train a user message"),
        ({"messages": [USER, BAD | {"mask": 1}]}, "disagree"),
        (
            {"messages": [USER, BAD | {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": True}]}]},
            "only a part",
        ),
        ({"messages": [USER, BAD | {"content": [{"text": "a", "weight": 0}, {"text": "b"}]}]}, "only a part"),
        ({"input_ids": [5, 6], "loss_mask": [0, 0.5]}, "list of 0 and 1"),
        (CHAT | {"weight": 2}, "weight should be 0 or 1"),
        (COMPLETION | {"label": False}, "marks this answer as a bad one"),
        (CHAT | {"kto_tag": "False"}, "marks this answer as a bad one"),
        ({"conversations": [USER, BAD, USER], **PAIR}, "preference pair"),
        ({"prompt": "q", **PAIR}, "preference pair"),
        ({"input": CHAT, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, "preference pair"),
        ({"text": "q", "images": ["a.png"]}, "'images', which is not read"),
        ({"messages": [USER | {"audio": "a.wav"}, GOOD]}, "'audio', which is not read"),
        ({"text": "q", "label": 0}, r"data\.columns\.completion=label.*data\.columns\.text=text"),
        (CHAT | {"chat_template_kwargs": {"tokenize": True}}, "tokenize cannot be a variable"),
    ],
)
def test_what_cannot_be_honoured_is_refused(load, example, words):
    with pytest.raises(mw.UsageError, match=f"line 1.*{words}"):
        load(example)


def test_a_mapping_says_what_is_meant_but_trains_no_bad_answer_or_missing_image(load):
    columns = {"prompt": "prompt", "completion": "chosen"}
    example = {"prompt": "q", "weight": 72.5, "images": ["a.png"], **PAIR}
    assert load(example, columns=columns) == [TRAINED]
    assert "the model does not see, as data.columns omits them: images" in notes_of(load.dataset)
    for change, words in (({"label": False}, "a bad one"), ({"prompt": "<image>"}, "a.png' is not there")):
        with pytest.raises(mw.UsageError, match=words):
            load(example | change, columns=columns)


def test_what_is_harmless_is_passed_over(load):
    metadata = {"remarks": "fine", "timestamp": "2024-01-02", "name": "Ann", "meta": {"by": "x"}}
    parts = {"content": [{"type": "text", "value": "go"}, {"type": "text", "content": "od"}]}
    assert load({"messages": [USER | metadata, GOOD | metadata | parts], "label": True, "images": []}) == [TRAINED]


def calling(name, arguments, **more):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {"messages": [USER, call], **more}


def declaring(name, *required):
    parameters = {"properties": {key: {} for key in required}, "required": required}
    return json.dumps([{"name": name, "parameters": parameters}])


@pytest.mark.parametrize(
    "examples",
    [
        [calling("f", {"x": None})],
        [calling("f", {"x": None, "y": {"z": None}})],
        [
            calling("f", {"x": None}, tools=declaring("f", "x")),
            calling("f", {"x": 1}, tools=declaring("f", "x")),
            calling("g", {"y": 1}, tools=declaring("g", "y")),
        ],
    ],
)
def test_a_null_argument_in_parquet_stays_null(load, tmp_path, examples):
    pq.write_table(pa.Table.from_pylist(examples), tmp_path / "d.parquet")
    from_parquet = marked(dataset_of(tmp_path / "d.parquet", template=CHATML, seq_len=999))
    assert from_parquet == load(*examples, template=CHATML, seq_len=999)
    assert '"arguments": {"x": null' in from_parquet[0]


def test_a_null_in_parquet_that_could_be_another_calls_is_refused(tmp_path):
    pq.write_table(pa.Table.from_pylist([calling("f", {"x": None}), calling("g", {"y": 1})]), tmp_path / "d.parquet")
    with pytest.raises(mw.UsageError, match=r"row 2: .*'x' as null"):
        dataset_of(tmp_path / "d.parquet", template=CHATML)


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("d.jsonl", json.dumps({"q\x1b[2J": "a", "b\x9b": "c"}), {}),
        ("d.csv", "q\x1b[2J,b\x9b\na,c\n", {"text": "other"}),
        ("d.jsonl", json.dumps({"text\x1f": None}), {}),
        ("d.jsonl", json.dumps({"messages": [{"role": "\x1b[2J", "content": "a"}]}), {}),
    ],
)
def test_no_key_or_header_drives_the_terminal_through_an_error(tmp_path, name, content, columns):
    (tmp_path / name).write_text(content, encoding="utf-8")
    with pytest.raises(mw.UsageError) as error:
        dataset_of(tmp_path / name, columns=columns)
    assert str(error.value).isprintable()


def test_chatml_renders_tools_and_replaces_named_templates(load):
    tokenizer = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "{{ raise_exception('named') }}"})
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    (text,) = load(calling("f", {"x": 1}, tools=[{"name": "f"}]), template=CHATML, tokenizer=tokenizer)
    assert text.endswith('assistant\n[<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call><|im_end|>]\n')
    assert load.corpus.prompting.end_tokens == {tokenizer.convert_tokens_to_ids("<|im_end|>")}
    assert load(CHAT, template=CHATML)[0].endswith("assistant\n[good</s>]")
    assert load.corpus.prompting.end_tokens == {EOS}


def test_another_models_template_is_found_by_its_folder_or_its_name(tmp_path, monkeypatch):
    def read(setting):
        return read_template(mw.Plan(data={"chat_template": setting}).replace({"seed": 1}))

    monkeypatch.chdir(tmp_path)
    tiny.tokenizer().save_pretrained("new")
    named = {"tool_use": "{{ 1 }}", "default": tiny.TEMPLATE}
    tiny.tokenizer(named).save_pretrained("models/old", save_jinja_files=False)
    tiny.tokenizer(None).save_pretrained("base")
    assert read("new") == read("models/old") == read("new/chat_template.jinja") == tiny.TEMPLATE
    for setting, words in (("base", "holds no Jinja template"), ("a/gone.jinja", "does not exist"), ("a/b", "no file")):
        with pytest.raises(mw.UsageError, match=words):
            read(setting)


@pytest.mark.parametrize("tokenizer", [tiny.tokenizer(), transformers.ByT5Tokenizer(chat_template=tiny.TEMPLATE)])
@pytest.mark.parametrize("chat", [False, True])
def test_a_long_example_has_the_tokens_of_the_whole(load, monkeypatch, tmp_path, tokenizer, chat):
    prompt, completion = ("".join(np.random.default_rng(seed).choice([*"ab x\né"], 700)) for seed in (0, 1))
    digests = []
    for chunk_length in (plain.CHUNK_LENGTH, 37):
        monkeypatch.setattr(plain, "CHUNK_LENGTH", chunk_length)
        monkeypatch.setattr(plain, "MARGIN_LENGTH", 8)
        monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / str(chunk_length)))
        load({"prompt": prompt, "completion": completion}, tokenizer=tokenizer, chat=chat, seq_len=9999)
        digests.append(load.dataset.digest)
    assert digests[0] == digests[1]


MEASURE = """
import resource, sys
from data_files import dataset_of, usual_tokenizer
usual_tokenizer()
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
dataset_of(sys.argv[1], chat=sys.argv[2] == "True")
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // (2**20 if sys.platform == "darwin" else 2**10))
"""


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_an_example_of_15_mb_takes_little_memory(tmp_path, chat):
    file = tiny.write_rows(tmp_path / "d.jsonl", [{"prompt": "q", "completion": "word " * 3_000_000}])
    paths = os.pathsep.join([str(Path(tiny.__file__).parent), *sys.path])
    command = [sys.executable, "-c", MEASURE, file, str(chat)]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, check=True)
    assert int(result.stdout) < 600
