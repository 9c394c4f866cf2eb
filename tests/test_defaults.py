"""With no setting changed, the commands train what the user means, and lose and leak nothing."""

import json
import os
import shutil
import signal
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest

import meshwright as mw
import meshwright_layers as ml
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright_checkpoint import Store
from meshwright_train.finetune.data.files import DataFile
from meshwright_train.finetune.data.selection import split_of
from meshwright_train.finetune.engine import micro_batches, tasks

QUICK = {"data__seq_len": 64, "data__batch_size": 2, "train__steps": 2, "precision__name": "32-true"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("base"), "llama", num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture
def train(command, base, files, tmp_path):
    def run(*flags, out="run", data=None, **settings):
        return command(
            "train", "--model", base, "--data", data or files[0], "--out", tmp_path / out, *flags, **QUICK | settings
        )

    return run


def chat(reply):
    return {"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": reply}]}


def stored_plan(out):
    return json.loads((out / "plan.json").read_text())


class TestLongExamples:
    @pytest.fixture
    def rows(self, tmp_path):
        return tiny.write_rows(tmp_path / "rows.jsonl", [chat("z" * 1500), *tiny.chats(20)])

    def test_none_within_the_context_is_cut(self, command, base, rows):
        found = command("data", "--model", base, "--data", rows, "--json")
        whole = command("data", "--model", base, "--data", rows, "--json", data__seq_len=2048)
        targets = [sorted(label for row in own for label in row["labels"] if label >= 0) for own in (found, whole)]
        assert targets[0] == targets[1]
        assert sorted(len(row["labels"]) for row in found) == [512] * (len(found) - 1) + [2048]

    def test_rows_grow_to_hold_most_examples(self, command, base, tmp_path):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [chat("z" * 700)] * 3 + [chat("z" * 3000)])
        done = command("data", "--model", base, "--data", rows)
        assert "rows of 1024 tokens" in done.stdout
        assert "Cut short at data.longest = 2048: 1 of 4" in done.stderr

    @pytest.mark.parametrize("framework", ["torch", slow("jax")])
    def test_one_widens_no_other_micro_batch(self, train, rows, tmp_path, monkeypatch, framework):
        shapes, settings = [], {"data__batch_size": 99, "framework": framework}

        def noting(batch, *rest):
            shapes.append(batch.labels.shape)
            return micro_batches.inputs_of(batch, *rest)

        train(out="wide", data=rows, **settings, data__seq_len=2048)
        monkeypatch.setattr(tasks, "inputs_of", noting)
        train(data=rows, **settings, data__seq_len="null")
        assert_same_log(log_of(tmp_path / "run"), log_of(tmp_path / "wide"))
        assert {shape for shape in shapes if shape[1] != 512} == {(1, 2048)}
        assert "Resuming" in train(data=rows, **settings, data__seq_len="null", train__steps=3).stderr


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("test.jsonl", "test"),
        ("gsm8k_test.jsonl.gz", "test"),
        ("data/test-00000-of-00002.parquet", "test"),
        ("Test/a.csv", "test"),
        ("messages_valid.jsonl", "validation"),
        ("held-out.jsonl", "validation"),
        ("dev/01.txt", "validation"),
        ("train.jsonl", "train"),
        ("test_results.txt", "train"),
        ("contest.txt", "train"),
    ],
)
def test_a_files_name_says_its_split(name, split):
    assert split_of(DataFile(f"/dev/test/{name}", 0, "", open), Path("/dev/test")) == split


def test_a_folders_held_out_splits_are_not_trained(train, command, files, tmp_path):
    (folder := tmp_path / "data").mkdir()
    shutil.copy(files[0], folder / "train.jsonl")
    shutil.copy(files[1], folder / "validation.jsonl")
    tiny.write_rows(folder / "test.jsonl", [chat("zzz")] * 50)
    train(data=folder, train__eval_every=1)
    train(out="named", data__eval=files[1], train__eval_every=1)
    assert_same_log(log_of(tmp_path / "run"), log_of(tmp_path / "named"), 0)
    found = command("eval", "--model", tmp_path / "run", "--data", folder, "--json", **QUICK)
    assert found["loss"] == pytest.approx(log_of(tmp_path / "run")[-1]["eval_loss"])


def test_a_run_beside_its_data_resumes_and_no_other_run_is_read(train, files, tmp_path):
    (folder := tmp_path / "data").mkdir()
    shutil.copy(files[0], folder)
    train(out="data/other", train__steps=3)
    for steps in (2, 3):
        train(out="data", data=folder, train__steps=steps)
    assert_same_log(log_of(folder), log_of(folder / "other"), 0)


def test_the_rate_follows_what_trains(train, tmp_path):
    train(out="all")
    train(out="adapter", lora__rank=2)
    assert [log_of(tmp_path / name)[0]["lr"] for name in ("all", "adapter")] == pytest.approx([2e-5, 2e-4])


def test_an_omitted_key_keeps_the_runs_value(train, tmp_path):
    own = {"optimizer__name": "sgd", "optimizer__momentum": 0.5, "optimizer__lr": 2e-4, "seed": 7}
    train(**own, checkpoint__keep="all", checkpoint__every=1)
    train(train__steps=5, data__seq_len="null", checkpoint__every=1)
    train(out="whole", train__steps=5, **own)
    assert_same_log(log_of(tmp_path / "run"), log_of(tmp_path / "whole"), 0)
    assert Store(tmp_path / "run/checkpoints").steps() == [1, 2, 3, 4, 5]
    errors = train(train__steps=6, optimizer__name="adamw", status=2).stderr
    assert "optimizer.name (was sgd, is adamw)" in errors
    assert "--restart" in errors
    train("--restart", optimizer__name="adamw")
    assert (len(log_of(tmp_path / "run")), len(log_of(tmp_path / "run/set-aside-1"))) == (2, 5)


def test_eval_and_generate_take_the_plans_result(command, base, files, tmp_path):
    (plan := tmp_path / "plan.json").write_text(
        json.dumps(
            {
                "out": "run",
                "model": {"name": str(base)},
                "data": {"train": str(files[0]), "eval": str(files[1]), "seq_len": 64},
                "lora": {"rank": 2},
                "optimizer": {"lr": 0.05},
                "precision": {"name": "32-true"},
                "train": {"epochs": 9, "eval_every": 1},
                "checkpoint": {"every": 1},
            }
        )
    )
    assert f"Using the model {base}" in command("eval", plan).stderr
    result = command("train", plan, "--json", train__steps=2)
    losses = [line["eval_loss"] for line in log_of(tmp_path / "run")]
    for flags, wanted in (
        ((), losses[1]),
        (("--model", base), result["eval_loss_before"]),
        (("--model", tmp_path / "run"), losses[1]),
        (("--model", tmp_path / "run/checkpoints/step-1"), losses[0]),
    ):
        assert command("eval", plan, *flags, "--json")["loss"] == pytest.approx(wanted, rel=1e-5)
    answer = "--prompt=red", "--max-new-tokens=6"
    done = command("generate", plan, *answer)
    assert "Using the trained model" in done.stderr
    assert done.stdout == command("generate", plan, "--model", tmp_path / "run/model", *answer).stdout
    (tmp_path / "run").rename(tmp_path / "moved")
    assert "Resuming after step 2" in command("train", tmp_path / "moved/plan.json", train__steps=3).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("is_linked", [False, True])
def test_more_steps_leave_the_users_files(train, tmp_path, is_linked):
    model = tmp_path / "run/model"
    if is_linked:
        for folder in ("run", "elsewhere"):
            (tmp_path / folder).mkdir()
        model.symlink_to(tmp_path / "elsewhere")
    settings = {"lora__rank": 2, "checkpoint__folder": model / "steps"}
    train(**settings)
    own = [model / name for name in ("README.md", "model.gguf", ".git/HEAD", "../.model-v1/notes")]
    for file in (*own, model / "adapter_config.json"):
        file.parent.mkdir(exist_ok=True)
        file.write_text("mine")
    before = (model / "adapter_model.safetensors").read_bytes()
    assert "Resuming after step 2" in train(**settings, train__steps=3).stderr
    assert {file.read_text() for file in (*own, model / "adapter_config.json.1")} == {"mine"}
    assert (model / "adapter_model.safetensors").read_bytes() != before
    assert (Store(model / "steps").steps(), model.is_symlink()) == ([2, 3], is_linked)
    assert not list((tmp_path / "run").glob(".meshwright-*"))


def test_a_sigterm_while_the_model_is_written_says_so(train, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ml.Pretrained, "save", lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM))
        assert "SIGTERM while the model was written. The same command goes on" in train(status=1).stderr
    train()
    assert (tmp_path / "run/model/config.json").exists()


def test_a_urls_secrets_reach_no_file_and_no_terminal(train, command, base, files, tmp_path, monkeypatch):
    monkeypatch.setenv("MESHWRIGHT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=files[0].parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://ann:hush1@127.0.0.1:{server.server_port}/{files[0].name}?X-Amz-Signature=hush2"
        results = [train(data=url, data__seq_len=32), command("data", "--model", base, "--data", url)]
        results.append(train(out="none", data=url.replace(".jsonl", "-absent.jsonl"), status=2))
        server.shutdown()
    results.append(train(out="none", data=url, status=2))
    assert not any("hush" in done.stdout + done.stderr for done in results)
    written = [file for name in ("run", "cache") for file in (tmp_path / name).rglob("*") if file.is_file()]
    assert not [file for file in written if b"hush" in file.read_bytes()]
    assert "ann:***@" in stored_plan(tmp_path / "run")["data"]["train"]


def test_a_flag_gives_a_list_of_numbers():
    assert mw.Plan().replace({"optimizer.betas": "0.9, 0.95"}).optimizer.betas == (0.9, 0.95)


def numeric_keys():
    schema = json.loads((Path(__file__).parents[1] / "docs/reference/plan.schema.json").read_text())

    def within(node, fixed):
        node = schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node
        for inner in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from within(inner, fixed)
        if "then" in node:
            yield from within(node["then"], fixed)
        name = node.get("properties", {}).get("name", {})
        named = {"name": choices[0]} if (choices := name.get("enum") or [*filter(None, [name.get("const")])]) else {}
        for key, own in node.get("properties", {}).items():
            if {"integer", "number"} & {str(kind.get("type")) for kind in own.get("anyOf", [own])}:
                yield fixed, named, key

    return [found for section, node in schema["properties"].items() for found in within(node, section)]


def test_every_number_has_a_range():
    keys, random = numeric_keys(), np.random.default_rng(0)
    assert len(keys) > 80
    for section, named, key in keys:
        if section == "executor" and key not in type(mw.Plan(executor=named).executor).model_fields:
            continue  # It is another executor's, and is left out with a warning.
        for value in (10 ** int(random.integers(39, 400)), -(10**40), 1e308, "inf", "nan"):
            with pytest.raises(mw.UsageError):
                mw.Plan(**{section: named | {key: value}})
    for settings in ({"data.seq_len": 10**12}, {"train.epochs": 1e9}, {"data.batch_size": 2**31}):
        with pytest.raises(mw.UsageError, match=next(iter(settings))):
            mw.Plan().replace(settings)


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_base_learns_to_end_its_replies_and_every_result_stops_there(train, command, tmp_path, framework):
    (data := tmp_path / "chats.jsonl").write_text((json.dumps(chat("Yes.")) + "\n") * 8)
    settings = {"lora__rank": 8, "optimizer__lr": 0.02, "train__steps": 40}
    train(data=data, framework=framework, **settings)
    (end,) = stored_plan(tmp_path / "run")["lora"]["train_tokens"]
    for model in ("run", "run/checkpoints/step-40"):
        (answer,) = command("generate", "--model", tmp_path / model, "--prompt", "Go on.", "--json")
        assert (answer["text"], answer["tokens"][-1], answer["finish"]) == ("Yes.", end, "stop")
    command("export", tmp_path / "run", "--to", "merged", "--step", "40", "--out", tmp_path / "merged")
    assert end in json.loads((tmp_path / "merged/generation_config.json").read_text())["eos_token_id"]
