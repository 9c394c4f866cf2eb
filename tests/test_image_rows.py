"""Images in data files: each way of giving one trains the same, and a mistake names its row."""

import base64
import io
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
from PIL import Image
from transformers.image_utils import load_image

import image_chats
import meshwright as mw
import tiny
from data_files import marked, notes_of
from meshwright_layers.generation.images import ImageProcessing
from meshwright_train.finetune.data import parallel
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.dataset import Dataset, Layout
from meshwright_train.finetune.data.documents import Encoder
from meshwright_train.finetune.data.image_tokens import ImageEncoder
from meshwright_train.finetune.data.options import DataOptions
from meshwright_train.finetune.data.pieces import Share
from meshwright_train.finetune.data.reading import Reader

WHAT = {"type": "text", "text": "What?"}
REPLY = {"role": "assistant", "content": "red"}
IMAGE = "<image>" * 16 + "\n"
TRAINED = f"<start>user\n{IMAGE}What?<end>\n<start>assistant\n[red<end>]\n"


def chat(*parts, **columns):
    return {"messages": [{"role": "user", "content": [*parts, WHAT]}, REPLY], **columns}


@pytest.fixture(scope="module")
def processor(tmp_path_factory):
    folder = image_chats.save(tmp_path_factory.mktemp("llava"), "llava")
    return transformers.AutoProcessor.from_pretrained(folder), transformers.AutoConfig.from_pretrained(folder)


@pytest.fixture
def load(processor, tmp_path):
    processor, config = processor
    for seed, name in enumerate("ab"):
        image_chats.write_image(tmp_path / f"{name}.png", seed)

    def run(*rows, file=None, template=None, layout=None, seq_len=400, **options):
        file = file or tiny.write_rows(tmp_path / "d.jsonl", rows)
        options = DataOptions(train=file, **options)
        images = ImageEncoder(ImageProcessing(processor, options.image_options, "data.image_options"), config)
        encoder = Encoder(processor.tokenizer, template, 999, options, images)
        corpora = [Corpus(Reader(source), encoder, options.processes) for source in options.sources("train")]
        return Dataset(corpora, Layout(seq_len, pack=False, **layout or {}))

    run.marked = lambda dataset: marked(dataset, processor.tokenizer)
    return run


def test_each_way_of_giving_an_image_trains_the_same(load, tmp_path):
    path = tmp_path / "a.png"
    encoded = base64.b64encode(path.read_bytes()).decode()
    url = f"data:image/png;base64,{encoded}"
    turns = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "red"}]
    rows = [
        chat({"type": "image"}, images=["a.png"]),
        chat({"type": "image", "text": None, "index": 0}, image=str(path)),
        chat(image={"bytes": None, "path": "a.png"}),
        *(chat({"type": "image", key: "a.png"}) for key in ("image", "path", "url")),
        chat({"image": path.as_uri()}),
        chat({"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        chat({"type": "input_image", "image_url": url}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}),
        {"id": 7, "image": "a.png", "conversations": turns},
        {"prompt": "What?", "completion": "red", "image_path": "a.png"},
        {"instruction": "<image>What?", "output": "red", "images": '["a.png"]'},
    ]
    datasets = [load(row) for row in rows]
    mapped = {"q": "What?", "a": "red", "photo": "a.png"}
    datasets.append(load(mapped, columns={"user": "q", "assistant": "a", "images": "photo"}))
    embedded = {"prompt": "What?", "completion": "red", "images": [{"bytes": path.read_bytes(), "path": "gone.png"}]}
    pq.write_table(pa.Table.from_pylist([embedded]), tmp_path / "d.parquet")
    datasets.append(load(file=tmp_path / "d.parquet"))
    for dataset in datasets:
        assert load.marked(dataset) == [TRAINED]
        assert dataset.digest == datasets[0].digest
        assert np.array_equal(dataset.sequences.batch([0]).images[0].decode()[0], load_image(str(path)))
    assert load(chat(image="b.png")).digest != datasets[0].digest


def test_images_keep_their_order(load, tmp_path):
    row = chat(
        {"type": "image", "index": 1}, {"image": "a.png"}, {"type": "image", "index": 0}, images=["a.png", "b.png"]
    )
    (document,) = load(row).sequences.documents[0]
    assert [image.path[-5] for image in document.images.images] == ["b", "a", "a"]


def test_an_image_is_decoded_as_transformers_does(load, tmp_path):
    colours = Image.open(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    colours.save(tmp_path / "turned.jpg", exif=exif)
    Image.merge("RGBA", [*colours.split(), colours.split()[0]]).save(tmp_path / "clear.png")
    colours.convert("P").save(tmp_path / "palette.gif")
    colours.convert("L").save(tmp_path / "grey.webp")
    names = ["turned.jpg", "clear.png", "palette.gif", "grey.webp"]
    decoded = load(chat(images=names)).sequences.batch([0]).images[0].decode()
    assert decoded[0].size == colours.size[::-1]
    for name, image in zip(names, decoded, strict=True):
        assert np.array_equal(image, load_image(str(tmp_path / name)))


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (chat(image="gone.png"), "gone.png' is not there"),
        (chat(image="x" * 5000), "is not there"),
        (chat(image="."), "is no file"),
        (chat(image="cut.png"), "cut.png' is damaged"),
        (chat(image="d.jsonl"), "d.jsonl' is damaged, or is not JPEG"),
        (chat(image="huge.png"), "more than 89,478,485 pixels"),
        (chat(image="data:image/png;base64,AAAA"), "image 1 is damaged"),
        (chat(image="data:image/png;base64,A"), "no base64"),
        (chat(images=[None]), "should be a path"),
        (chat({"type": "image", "url": "https://example.invalid/a.png"}), "none is fetched. Download it"),
        (chat({"type": "image"}), r"1 placeholder\(s\) for images, and its column of images has 0"),
        (chat({"type": "image"}, images=["a.png", "b.png"]), r"1 placeholder\(s\).* has 2"),
        (chat({"image": "a.png"}, image="b.png"), r"0 placeholder\(s\).* has 1"),
        ({"prompt": "<image><image>", "completion": "red", "image": "a.png"}, r"2 placeholder\(s\).* has 1"),
        ({"prompt": "<image>What?", "completion": "red"}, "the placeholder <image>, and no image"),
        ({"prompt": "What?", "completion": "<image>", "image": "a.png"}, "token that this model keeps for images"),
        (chat({"image": "a.png"}, {"text": "<image>"}), "processor fails"),
        ({"prompt": "What?", "completion": [image_chats.message("assistant", "a.png")]}, "a reply has an image"),
        (chat({"type": "text", "text": "Look", "image": "a.png"}), "a part of its own"),
    ],
)
def test_a_mistake_names_its_row(load, tmp_path, row, words):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:300])
    if "pixels" in words:
        Image.new("1", (10_000, 9_000)).save(tmp_path / "huge.png")
    with pytest.raises(mw.UsageError, match=f"d.jsonl, line 2.*{words}"):
        load(chat(image="a.png"), row)


def test_what_would_lose_an_image_is_refused(load):
    text_only = image_chats.template("")
    with pytest.raises(mw.UsageError, match=r"line 1.*each image one placeholder"):
        load(chat(image="a.png"), template=text_only)
    with pytest.raises(mw.UsageError, match=r"line 1.*Remove data.chat = false"):
        load({"prompt": "What?", "completion": "red", "image": "a.png"}, chat=False)
    with pytest.raises(mw.UsageError, match=r"'do_rezise'.*do_resize"):
        load(chat(image="a.png"), image_options={"do_rezise": False})


def test_no_length_cuts_an_image(load):
    row = chat({"image": "a.png"})
    row["messages"] += chat({"image": "b.png"})["messages"]
    assert load.marked(load(row)) == [TRAINED * 2]
    length = len(load(row).sequences.documents[0][0].tokens)
    for seq_len in range(length // 2, length - 5, 7):
        dataset = load(row, seq_len=seq_len)
        assert load.marked(dataset) == [TRAINED.removesuffix("\n")]
        assert len(dataset.sequences.batch([0]).images[0].images) == dataset.tallies[0].cut == 1
    assert load(chat(images=["a.png", "b.png"]), chat(image="a.png"), seq_len=length // 2).tallies[0].dropped == 1

    row["messages"].pop()
    assert load.marked(load(row)) == [TRAINED]
    assert "an image after their last trained reply" in notes_of(load(row))


def test_a_changed_image_is_noticed_in_the_cache_and_in_a_step(load, tmp_path):
    file = tiny.write_rows(tmp_path / "d.jsonl", [chat(image="a.png")])
    before = load(file=file)
    os.utime(tmp_path / "a.png", (0, 0))
    assert load(file=file).digest == before.digest
    image_chats.write_image(tmp_path / "a.png", 9)
    with pytest.raises(mw.UsageError, match=r"line 1.*a.png' has changed"):
        before.sequences.batch([0]).images[0].decode()
    assert load(file=file).digest != before.digest


def test_the_cache_holds_no_pixels_and_an_embedded_file_once(load, tmp_path):
    buffer = io.BytesIO()
    Image.new("RGB", (500, 500), "red").save(buffer, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
    (corpus,) = load(chat(image=url), chat(image=url), chat(image="a.png")).corpora
    assert (corpus.folder / "image_contents").read_bytes() == buffer.getvalue()
    assert sum(file.stat().st_size for file in corpus.folder.iterdir()) < len(buffer.getvalue()) + 3000


def test_equal_words_with_other_images_are_split_and_a_folder_is_not_warned_of(load, tmp_path):
    tiny.write_rows(tmp_path / "d.jsonl", [chat(image="a.png"), chat(image="b.png")])
    dataset = load(file=tmp_path, layout={"share": Share(0.5, is_held=True)})
    assert len(dataset.sequences) == 1
    assert notes_of(dataset) == ""


@pytest.mark.slow
def test_several_processes_give_the_same_rows(load, tmp_path, monkeypatch):
    rows = [chat(image="ab"[number % 2] + ".png") if number % 3 else chat() for number in range(60)]
    monkeypatch.setattr(parallel, "SERIAL_BATCHES", 1)
    assert load(*rows, processes=2).digest == load(*rows, processes=1).digest
