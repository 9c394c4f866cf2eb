"""Files as people save them. Each gives what the clean one does, or a message with its place."""

import csv
import gzip
import io
import json
import os
import re
import shlex
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import data_files
import meshwright as mw
import tiny
from data_files import marked, notes_of, usual_tokenizer
from meshwright.files import text as text_files
from meshwright_train.finetune.data import limits


def dataset_of(train, **options):
    """These tests are about reading, which plain text shows best, so a prompt is a chat only under their template."""
    return data_files.dataset_of(train, chat="template" in options, **options)


PAIRS = [("007", "1.50"), ('He said "no"; twice, é🙂', "a\nb\n\nc"), ("NA", "TRUE"), (" 2024-01-02", "x\u2028\ty ")]
EXAMPLES = [{"prompt": prompt + ":", "completion": completion} for prompt, completion in PAIRS]
WANTED = [f"{prompt}:[{completion}</s>]" for prompt, completion in PAIRS]
LINES = [json.dumps(example, ensure_ascii=False) for example in EXAMPLES]


def table(delimiter=",", header=("prompt", "completion"), more=(), **dialect):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n", **dialect)
    writer.writerows([header, *([*example.values(), *more] for example in EXAMPLES)])
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    def run(name, content, **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        run.dataset = dataset_of(tmp_path / name, **options)
        return marked(run.dataset, options.get("tokenizer"))

    return run


SAVED = {
    "lines.jsonl": "\n".join(LINES),
    "blank.ndjson": "\n \n" + "\n\n".join(LINES) + "\n\n",
    "joined.jsonl": "\n\ufeff".join(LINES),
    "commas.json": ",\n".join(LINES) + ",",
    "list.JSON": json.dumps(EXAMPLES),
    "pretty.json": json.dumps(EXAMPLES, indent=2),
    "pretty.jsonl": "".join(json.dumps(example, indent=2) for example in EXAMPLES),
    "wrapped.json": json.dumps({"version": 1, "data": EXAMPLES}, indent=2),
    "capitals.jsonl": "\n".join(LINES).replace('"prompt"', '"Prompt "').replace('"completion"', '"COMPLETION"'),
    "rows.txt": "\n".join(LINES),
    "no-suffix": json.dumps(EXAMPLES, indent=2),
    "plain.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";", quoting=csv.QUOTE_ALL),
    "titled.csv": "Text\nMade on Monday, by the team\n\n" + table(";"),
    "padded.csv": "Title,,,\n,,,\n" + table(header=("Prompt", " Completion", "", ""), more=("", "")) + ",,,\n\n",
    "pipes.csv": table("|"),
    "tabs.tsv": table("\t"),
    "tabs.csv": table("\t", quoting=csv.QUOTE_ALL),
    "unicode-text.txt": table("\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_examples(load, name, monkeypatch):
    for encoding, newline in (
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("utf-8", "\r"),
        ("utf-16-le", "\n"),
        ("utf-32", "\n"),
    ):
        assert load(name, SAVED[name].replace("\n", newline).encode(encoding)) == WANTED
    assert load(f"{name}.gz", gzip.compress(SAVED[name].encode())) == WANTED
    if "json" in name.lower():  # Examples, letters and line ends that straddle blocks.
        monkeypatch.setattr(text_files, "_BLOCK_BYTES", 5)
        assert load(name, SAVED[name].replace("\n", "\r\n")) == WANTED


@pytest.mark.parametrize("seed", range(30))
def test_random_cells_stay_the_text_that_they_were(load, seed):
    rng = np.random.default_rng(seed)
    letters = [*'ab,;\t"\n |é0.\\', "text", '""']
    pairs = [["".join(rng.choice(letters, rng.integers(1, 7))) + end for end in ":z"] for _ in range(6)]
    delimiter = rng.choice([*",;\t"])
    quoting = int(rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([["prompt", "completion"], *pairs])
    assert load("d.csv", text.getvalue()) == [f"{prompt}[{completion}</s>]" for prompt, completion in pairs]


def test_what_is_passed_over_is_named(load):
    assert load("d.csv", "Title\n" + table(header=("prompt", "completion", "id"), more=[1]) * 2 + "q,,2") == WANTED * 2
    for words in (
        "above the header.*line 1",
        "repeat the header.*line 10",
        "not trained on: id",
        "empty .*: 1 of .*line 18",
    ):
        assert re.search(words, notes_of(load.dataset))


def test_a_tsv_that_quotes_nothing_keeps_its_quotation_marks(load):
    assert load("d.tsv", 'prompt\tcompletion\n"No" she said\t"yes"\n') == ['"No" she said["yes"</s>]']
    assert load("d.tsv", 'prompt\tcompletion\nq\t"yes"\n') == ['q["yes"</s>]']
    assert "quotation marks are trained" in notes_of(load.dataset)


def test_row_formats_are_not_mistaken_for_one_another(load):
    assert load("d.csv", "prompt,completion,text\nq,y,\n,,pq\nq,,other\n") == ["q[y</s>]", "p[q</s>]"]
    assert load("d.txt", "Text, and more\n") == ["T[ext, and more\n</s>]"]


def test_a_typed_table_and_numbers_in_json(load):
    assert load("d.csv", 'prompt, completion\nq, "y, z"\n') == ["q[y, z</s>]"]
    examples = '{"prompt": "q", "completion": 1.50}\n{"prompt": 12345678901234567890, "completion": true}'
    assert load("d.jsonl", examples) == ["q[1.50</s>]", "12345678901234567890[true</s>]"]


BAD = [
    ("d.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: this is not JSON"),
    ("d.jsonl", '{"text": "a"\n{"text": "b"}', "line 2: this is not JSON .* row from line 1"),
    ("d.json", '[\n{"text": "a"},\n{text}\n]', "line 3: this is not JSON"),
    ("d.json", '[\n{"text": "a"},\n', "line 3: the list from line 1 has no ]"),
    ("d.json", '[{"text": "a"}, {"text": null}]', "row 2: text is empty"),
    ("d.json", '[\n{"text": "a"},\n{"text": NaN}]', "line 3: text is empty"),
    ("d.jsonl", b'{"text": "a"}\n{"text": "\xe9"}', "line 2: this is not UTF-8"),
    ("d.jsonl", b'{"text": "a"}\n1.50', "line 2: a row should be an object, such as .*, not float"),
    ("d.jsonl", b'{"text": "a\0"}', "line 1: it has NUL bytes"),
    ("d.jsonl", '{"text": "\\ud800"}', "line 1: .* half of a character"),
    ("d.jsonl", '{"text": "a", "text": "b"}', "line 1: the key 'text' is given twice"),
    ("d.jsonl", '{"text": "a", "Text": "b"}', "line 1: 'Text' is there twice"),
    ("d.jsonl", '{"text": ["a"]}', "line 1: text should be text"),
    ("d.jsonl", "3", "line 1: a row should be an object"),
    ("d.jsonl", '{"messages": [{"role": "asistant", "content": "a"}]}', "message 1: .*Did you mean assistant"),
    ("d.jsonl", '{"messages": [{"role": "user"}]}', "message 1: content should be text"),
    ("d.jsonl", '{"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}', "of type 'video_url'"),
    ("d.jsonl", '{"input_ids": [5, 6, 7], "labels": [6, 7, -100]}', "line 1: each label should be its input id"),
    ("d.jsonl", '{"input_ids": [5, -1]}', "line 1 gives the token -1"),
    ("d.jsonl", '{"text": "a", "x": ' + "[" * 64 + "]" * 64 + "}", "line 1: .* nested more than 64"),
    ("d.jsonl", '{"text": "a"}\n{"x": ' + "[" * 10**6, "line 2: .* nested more than 64"),
    ("d.jsonl", json.dumps({"messages": [{"role": "user", "content": ""}] * 2001}), "more than 2,000 messages"),
    ("d.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 99)[:-9], "is damaged or cut short"),
    ("d.json", "[]", "is empty"),
    ("d.txt", " \n", "is empty"),
    ("d.csv", "text\n\n", "is empty"),
    ("d.csv", "prompt,completion\n\na,b, c\n", "line 3: this row has 3 cells, and the header has 2"),
    ("d.csv", 'text,id\n"a\nb",1\n2 rows\n', "line 4: this row has 1 cells"),
    ("d.csv", 'text,id\na,1\n"b,2\nc,3\n', "line 3: a quoted cell"),
    ("d.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
    ("d.csv", "How do I pay?,billing\nWhere is it?,post\n", "line 2: .* add a header line"),
    ("d.csv", "messages\n\"[{'role': 'user'}]\"\n", "line 2: messages should be JSON"),
    ("d.csv", "file,kind\na.txt,text\nb.png,image\n", "line 2: this row is of no known form"),
    ("d.parquet", "text\na", "cannot be read as Parquet"),
    ("d.xlsx", "PK", "not read. Save it as"),
    ("d.bin", bytes(8), 'data.format to "uint16"'),
    ("d.npy", bytes(200), "is no .npy file"),
]


@pytest.mark.parametrize(("name", "content", "words"), BAD, ids=[words for _, _, words in BAD])
def test_a_bad_file_is_refused_with_its_place(load, name, content, words):
    with pytest.raises(mw.UsageError, match=f"{name}.*{words}"):
        load(name, content)


@pytest.mark.parametrize(
    ("name", "start", "more"),
    [("d.jsonl", '{"text": "a"}\n{"text": "', "b"), ("d.csv", 'text\n"', "b\n"), ("d.tsv", "text\n", "b")],
)
def test_an_endless_example_is_refused_before_the_rest_is_read(load, name, start, more):
    """The byte at the end would give another error."""
    content = gzip.compress((start + more * (5 * limits.MAX_CHARACTERS // 2 // len(more))).encode() + b"\xff", 1)
    with pytest.raises(mw.UsageError, match="line 2: this row has more than 16,777,216 characters"):
        load(name + ".gz", content)


CALLS = "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
TEMPLATE = "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<start>{{ m.role[0] }}:"
TEMPLATE += "{{ m.content }}" + CALLS + "<end>{% endfor %}{{ '<start>a:' if add_generation_prompt }}"
TURNS = [("system", "S"), ("user", "Q\n\nI"), ("assistant", "A")]
CHAT = [{"role": role, "content": text} for role, text in TURNS]


@pytest.mark.parametrize(
    "example",
    [
        {"messages": CHAT, "text": "other", "prompt": "other"},
        CHAT,
        {"Messages": [{"Role": role.upper(), "Content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {"conversations": [{"from": "Human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}], "system": "S"},
        {"messages": json.dumps(CHAT), "system": "S"},
        {"system": "S", "instruction": "Q", "input": "I", "output": "A", "text": "other"},
        {"system": "S", "instruction": "Q", "context": "I", "response": "A"},
        {"system": "S", "user": "Q\n\nI", "assistant": "A"},
        {"prompt": CHAT[:2], "completion": "A"},
    ],
)
def test_every_row_format_of_a_chat_is_recognised(load, example):
    for text in (json.dumps(example), json.dumps([example], indent=1)):
        assert load("d.json", text, template=TEMPLATE) == ["<start>s:S<end><start>u:Q\n\nI<end><start>a:[A<end>]"]


def test_alpaca_without_a_template_is_plain_text(load):
    examples = [{"instruction": "Q", "input": given, "output": "A"} for given in ("", "I")]
    assert load("d.json", json.dumps(examples), tokenizer=tiny.tokenizer(None)) == [
        f"### Instruction:\nQ\n\n{given}### Response:\n[A</s>]" for given in ("", "### Input:\nI\n\n")
    ]


FUNCTION = {"name": "f", "arguments": '{"x": 1}'}


@pytest.mark.parametrize(
    ("call", "result"),
    [
        ({"role": "assistant", "tool_calls": [{"id": "1", "function": FUNCTION}]}, {"role": "tool", "content": "R"}),
        ({"role": "assistant", "content": None, "function_call": FUNCTION}, {"role": "tool", "content": "R"}),
        ({"from": "function_call", "value": json.dumps(FUNCTION)}, {"from": "observation", "value": "R"}),
        (
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"x": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "R"}]},
        ),
    ],
)
def test_every_spelling_of_a_tool_call_is_trained(load, call, result):
    example = {"messages": [{"role": "user", "content": "Q"}, call, result, CHAT[2]], "tools": '[{"name": "f"}]'}
    assert load("d.jsonl", json.dumps(example), template=TEMPLATE) == [
        'f<start>u:Q<end><start>a:[f{"x": 1}<end>]<start>t:R<end><start>a:[A<end>]'
    ]


def test_parquet_has_no_trace_of_the_other_examples_fields(tmp_path):
    calls = ({"function": {"name": "f", "arguments": arguments}} for arguments in ({"x": 1}, {"y": "z"}))
    examples = [{"messages": [CHAT[1], {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    pq.write_table(pa.Table.from_pylist(examples), tmp_path / "d.parquet")
    wanted = marked(dataset_of(tiny.write_rows(tmp_path / "d.jsonl", examples), template=TEMPLATE))
    assert marked(dataset_of(tmp_path / "d.parquet", template=TEMPLATE)) == wanted


@pytest.mark.parametrize("name", ["d.jsonl", "d.csv"])
def test_the_mapping_that_an_error_suggests_works(load, name):
    example = {"id": "7", "The Question": "Q", "Answer": "A"}
    text = json.dumps(example) if name == "d.jsonl" else "Title\nid;The Question;Answer\n7;Q;A"
    with pytest.raises(mw.UsageError, match="no known form") as error:
        load(name, text)
    flags = shlex.split(re.search(r"pass (.*) \(in a plan", str(error.value))[1])[1::2]
    columns = dict(flag.removeprefix("data.columns.").split("=") for flag in flags)
    assert load(name, text, columns=columns) == ["Q[A</s>]"]


def test_a_mapping_takes_paths_and_texts(load):
    example = json.dumps({"q": "{Q}", "n": 2, "answers": {"text": ["A", "B"]}})
    columns = {"system": "{{S}}{n}", "user": "{q}?", "assistant": "answers.text.1"}
    assert load("d.jsonl", example, columns=columns, template=TEMPLATE) == [
        "<start>s:{S}2<end><start>u:{Q}?<end><start>a:[B<end>]"
    ]
    with pytest.raises(mw.UsageError, match=r"line 1: data\.columns names 'anwsers'.*Did you mean answers"):
        load("d.jsonl", example, columns={"text": "anwsers"})
    columns = {"system": "Be brief.", "user": "q", "assistant": "a"}
    assert load("d.csv", "q,a\nQ,A", columns=columns, template=TEMPLATE)[0].startswith("<start>s:Be brief.<end>")
    with pytest.raises(mw.UsageError, match="has no columns"):
        load("d.md", "# Title", columns={"text": "q"})


def test_folders_and_globs(tmp_path):
    root = tmp_path / "a [b]"
    for name in ("2.txt", "10.md", "in/3.txt", "README.md", ".hidden.txt", ".git/x.txt", "photo.png"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f">{name}")
    (root / "empty.csv").touch()
    (root / "in/loop").symlink_to(root)
    dataset = dataset_of(root)
    assert marked(dataset) == [">[2.txt</s>]", ">[10.md</s>]", ">[in/3.txt</s>]"]
    assert re.search(r"README\.md.*photo\.png.*empty\.csv", notes_of(dataset))
    assert marked(dataset_of(root / "**/*.txt")) == [">[2.txt</s>]", ">[in/3.txt</s>]"]
    assert marked(dataset_of([root / "in/*.txt", root / "*.md"])) == [">[in/3.txt</s>]", ">[10.md</s>]"]
    for place, words in (("*.jsonl", "matches no file"), ("*.png", "no file to train on"), ("gone", "does not exist")):
        with pytest.raises(mw.UsageError, match=words):
            dataset_of(root / place)


def test_a_pipe_and_a_folder_at_a_url(tmp_path):
    import fsspec

    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=(gzip.compress(SAVED["lines.jsonl"].encode()),), daemon=True).start()
    assert marked(dataset_of(pipe)) == WANTED
    for text in ("xy", "xz"):
        fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{n}.txt": f"{text}{n}".encode() for n in (1, 2)})
        for end in ("", "/*.txt"):
            assert marked(dataset_of(f"memory://{tmp_path.name}{end}")) == [f"x[{text[1]}{n}</s>]" for n in (1, 2)]


def test_shards_of_token_ids_give_what_their_texts_do(tmp_path, monkeypatch):
    monkeypatch.setattr("meshwright_train.finetune.data.formats.shards._TOKENS_PER_CHUNK", 4)
    texts = ["one two three", "xyz", "and the last"]
    wanted = marked(dataset_of(tiny.write_rows(tmp_path / "d.jsonl", [{"text": text} for text in texts]), seq_len=6))
    documents = [[*usual_tokenizer()(text)["input_ids"], 1] for text in texts]
    ids = np.concatenate(documents)
    np.save(tmp_path / "d.npy", ids.astype(">i8"))
    ids.astype("<u4").tofile(tmp_path / "raw.bin")
    header = np.pad(np.int32([20240520, 1, len(ids)]), (0, 253)).tobytes()
    (tmp_path / "headed.bin.gz").write_bytes(gzip.compress(header + ids.astype("<u2").tobytes()))
    pq.write_table(pa.table({"input_ids": documents}), tmp_path / "d.parquet")
    for name, kind in (("d.npy", None), ("raw.bin", "uint32"), ("headed.bin.gz", None), ("d.parquet", None)):
        assert marked(dataset_of(tmp_path / name, format=kind, seq_len=6)) == wanted
    np.save(tmp_path / "matrix.npy", ids[:12].reshape(2, 6))
    assert marked(dataset_of(tmp_path / "matrix.npy")) == wanted[:2]
    (tmp_path / "d.npy").write_bytes((tmp_path / "d.npy").read_bytes()[:-8])
    with pytest.raises(mw.UsageError, match="its header says"):
        dataset_of(tmp_path / "d.npy")


def test_a_dataset_of_the_datasets_library(tmp_path, monkeypatch):
    """The library looks for a folder of that name before it asks the Hub."""
    import datasets

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    examples = datasets.Dataset.from_dict({"text": ["p", "q", "r"], "label": [1, 0, 1]}, features)
    (tmp_path / "owner/name").mkdir(parents=True)
    examples.to_parquet("owner/name/test.parquet")
    examples.save_to_disk("saved")
    source = {"path": "hf://datasets/owner/name"}
    columns = {"prompt": "text", "completion": "label"}
    wanted = ["p[yes</s>]", "q[no</s>]", "r[yes</s>]"]
    assert marked(dataset_of(source | {"split": "test"}, columns=columns)) == wanted
    assert marked(dataset_of(source | {"split": "test[1:]"}, columns=columns)) == wanted[1:]
    assert marked(dataset_of("saved", columns=columns)) == marked(dataset_of("owner", columns=columns)) == wanted
    with pytest.raises(mw.UsageError, match=r"Unknown split.*test"):
        dataset_of(source)
