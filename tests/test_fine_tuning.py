"""The commands end to end on tiny models, against transformers, peft and bitsandbytes."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from filelock import FileLock
from safetensors.torch import load_file

import tiny
from choosing import slow
from commands import log_of
from oracles import dequantized, loss_on, stock

pytestmark = pytest.mark.usefixtures("forked_workers")

F32 = {"precision__name": "32-true"}
SMALL = {"data__seq_len": 96, "data__batch_size": 3, "data__micro_batch_size": 2}
QLORA = {"quant__name": "nf4", "lora__rank": 4, "optimizer__lr": 0.01}


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", QLORA),
        slow("gpt2", QLORA | {"lora__train_modules": "ln_f", "model__remat": "full", "optimizer__weight_decay": 0.1}),
        slow("qwen3", {"lora__rank": 4, "lora__rank_stabilized": "true", "optimizer__lr": 0.003}),
        ("llama", {"optimizer__lr": 0.001, "schedule__warmup_steps": 4, "optimizer__weight_decay": 0.1}),
    ],
    ids=["llama-qlora", "gpt2-qlora", "qwen3-lora", "llama-full"],
)
def test_one_plan_gives_the_same_run_and_a_model_that_stock_readers_load(command, files, tmp_path, family, method):
    base, (train, held_out) = tiny.save(tmp_path / "base", family), files
    rows = command("data", "--model", base, "--data", held_out, "--json", **SMALL)
    for framework in ("torch", "jax"):
        out, flags = tmp_path / framework, ("--framework", framework, "--json")
        settings = F32 | SMALL | method | {"train__steps": 10, "data__eval": held_out, "train__eval_every": 4}
        result = command("train", "--model", base, "--data", train, "--out", out, *flags, **settings)
        assert result["eval_loss"] < 0.9 * result["eval_loss_before"]
        log = log_of(out)
        assert [line["step"] for line in log] == list(range(1, 11))
        assert [line["step"] for line in log if "eval_loss" in line] == [4, 8, 10]
        assert set(log[0]) == {"step", "loss", "grad_norm", "lr", "tokens", "seconds"}

        measured = command("eval", "--model", out / "model", "--data", held_out, *flags, **F32, **SMALL)["loss"]
        assert measured == pytest.approx(result["eval_loss"], rel=1e-5)
        if "lora__rank" in method:
            model = peft.PeftModel.from_pretrained(
                dequantized(stock(base)) if "quant__name" in method else stock(base), out / "model"
            )
        else:
            model = stock(out / "model")
        assert loss_on(model, rows) == pytest.approx(measured, rel=1e-4)
        command("export", out, "--to", "merged", "--out", out / "merged")
        assert loss_on(stock(out / "merged"), rows) == pytest.approx(measured, rel=1e-4)
    for one, other in zip(log_of(tmp_path / "torch"), log_of(tmp_path / "jax"), strict=True):
        assert (one["tokens"], one["lr"]) == (other["tokens"], other["lr"])
        assert one["loss"] == pytest.approx(other["loss"], rel=1e-4)
        assert one["grad_norm"] == pytest.approx(other["grad_norm"], rel=1e-3)


@pytest.mark.parametrize(
    "family", ["gemma2", "qwen3", "qwen2_moe", "mixtral", "phi3", "gpt_neox", "stablelm", "bloom", "granite"]
)
def test_other_families_train_as_in_transformers_with_packing_asked_for(command, files, tmp_path, family):
    base, out = tiny.save(tmp_path / "base", family), tmp_path / "out"
    flags, settings = ("--model", base, "--data", files[0], "--json"), F32 | SMALL | {"data__pack": "true"}
    rows = command("data", *flags, **settings)
    assert (max(max(row["segment_ids"]) for row in rows) > 1) == (family != "bloom")
    command("train", *flags, "--out", out, train__steps=1, **settings)
    model = stock(base)
    total, count = tiny.summed_loss(
        model, *([row[key] for row in rows[:3]] for key in ("input_ids", "segment_ids", "labels"))
    )
    (total / count).backward()
    norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).double().norm()
    (line,) = log_of(out)
    assert (line["tokens"], line["loss"], line["grad_norm"]) == pytest.approx(
        (count, total.item() / count, norm.item()), rel=1e-5
    )

    result = command("train", *flags, "--out", out / "qlora", train__steps=4, data__eval=files[0], **settings, **QLORA)
    command("export", out / "qlora", "--to", "merged", "--out", out / "merged")
    adapted = peft.PeftModel.from_pretrained(dequantized(stock(base)), out / "qlora/model")
    assert [loss_on(adapted, rows), loss_on(stock(out / "merged"), rows)] == pytest.approx(
        [result["eval_loss"]] * 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("framework", "method"),
    [
        ("torch", QLORA),
        ("jax", QLORA),
        ("torch", {"optimizer__lr": 0.001}),
        slow("jax", {"optimizer__lr": 0.001}),
        slow("torch", QLORA | {"executor__workers": 2, "mesh": "fsdp:2"}),
    ],
    ids=["torch-qlora", "jax-qlora", "torch-full", "jax-full", "torch-qlora-fsdp"],
)
def test_bf16_mixed_follows_f32(command, files, tmp_path, framework, method):
    flags = "--model", tiny.save(tmp_path / "base", "llama"), "--data", files[0], "--framework", framework
    for precision in ("32-true", "bf16-mixed"):
        command(
            "train", *flags, "--out", tmp_path / precision, precision__name=precision, train__steps=5, **SMALL, **method
        )
    full, mixed = ([line["loss"] for line in log_of(tmp_path / name)] for name in ("32-true", "bf16-mixed"))
    assert mixed == pytest.approx(full, rel=0.03)
    assert mixed != pytest.approx(full, rel=1e-5)


@pytest.fixture
def run(command, files, tmp_path):
    """A finished QLoRA run of a model with no template of its own, from a plan file."""
    tiny.save(tmp_path / "base", "llama", template=None)
    (tmp_path / "my template.jinja").write_text(tiny.TEMPLATE)
    (tmp_path / "plan.toml").write_text(
        'out = "run [red]"\n[model]\nname = "base"\n[quant]\n[lora]\n'
        '[precision]\nname = "32-true"\n[optimizer]\nlr = 0.01\n'
        '[data]\ntrain = "train.jsonl"\neval = "held-out.jsonl"\n'
        'chat_template = "my template.jinja"\n[train]\nsteps = 3\n'
    )
    result = command("train", tmp_path / "plan.toml")
    assert "run [red]" in result.stdout
    assert "tokens/s" in result.stderr
    return tmp_path / "run [red]"


def test_the_template_is_saved_with_the_model_and_its_export(command, run, files, tmp_path):
    assert "no chat template" in command("data", "--model", tmp_path / "base", "--data", files[0], status=2).stderr
    command("export", run, "--to", "merged", "--out", tmp_path / "merged")
    for folder in (run / "model", tmp_path / "merged"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny.TEMPLATE
    assert "<end>⟧" in command("data", "--model", run / "model", "--data", files[0]).stdout


def test_export_on_the_original_base_and_in_another_dtype(command, run, files, tmp_path):
    rows = command("data", "--model", run / "model", "--data", files[1], "--json")
    command("export", run, "--to", "merged", "--out", tmp_path / "original", "--base", "original")
    wanted = loss_on(peft.PeftModel.from_pretrained(stock(tmp_path / "base"), run / "model"), rows)
    assert loss_on(stock(tmp_path / "original"), rows) == pytest.approx(wanted, rel=1e-4)
    assert wanted != pytest.approx(log_of(run)[-1]["eval_loss"], rel=1e-3)
    command("export", run, "--to", "merged", "--out", tmp_path / "half", "--dtype", "bf16")
    assert {value.dtype for value in load_file(tmp_path / "half/model.safetensors").values()} == {torch.bfloat16}
    assert stock(tmp_path / "half").dtype == torch.bfloat16


def test_the_resolved_plan_repeats_the_run(command, run, tmp_path):
    command("train", run / "plan.json", "--out", tmp_path / "again")
    assert [line["loss"] for line in log_of(tmp_path / "again")] == [line["loss"] for line in log_of(run)]
    assert json.loads((run / "run.json").read_text())["versions"]["transformers"] == transformers.__version__


def test_an_adapter_trains_on_in_the_other_framework(command, run, tmp_path):
    flags = "--model", run / "model", "--framework", "jax", "--out", tmp_path / "more", "--json"
    result = command("train", tmp_path / "plan.toml", *flags)
    assert result["eval_loss_before"] == pytest.approx(log_of(run)[-1]["eval_loss"], rel=1e-5)
    assert result["eval_loss"] < result["eval_loss_before"]


def test_a_folder_that_holds_a_run_is_never_mixed_into(command, run, files, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}

    before = contents()
    assert "already finished" in command("train", tmp_path / "plan.toml").stderr
    assert "differs in optimizer.lr" in command("train", tmp_path / "plan.toml", optimizer__lr=0.5, status=2).stderr
    tiny.write_rows(files[0], tiny.chats(40, seed=5))
    assert "differs in the rows of data.train" in command("train", tmp_path / "plan.toml", status=2).stderr
    assert contents() == before
    (tmp_path / "log.jsonl").write_text("mine")
    assert "would overwrite" in command("train", tmp_path / "plan.toml", "--out", tmp_path, status=2).stderr


def test_two_live_runs_cannot_share_a_folder(command, run, tmp_path):
    with FileLock(run / ".lock"):
        assert "Another run is using" in command("train", tmp_path / "plan.toml", status=2).stderr
    with FileLock(run / "checkpoints/.lock"):
        flags = "--out", tmp_path / "other", f"--set=checkpoint.folder={run / 'checkpoints'}"
        assert "Another run is using" in command("train", tmp_path / "plan.toml", *flags, status=2).stderr


def test_a_run_with_no_checkpoint_starts_again_and_a_changed_base_is_another_run(command, run, tmp_path):
    losses = [line["loss"] for line in log_of(run)]
    shutil.rmtree(run / "model")
    shutil.rmtree(run / "checkpoints")
    command("train", tmp_path / "plan.toml", data__micro_batch_size=1)
    assert [line["loss"] for line in log_of(run)] == pytest.approx(losses, rel=1e-5)
    tiny.save(tmp_path / "base", "llama", template=None, initializer_range=0.1)
    assert "the model's weights" in command("train", tmp_path / "plan.toml", data__micro_batch_size=1, status=2).stderr


def test_a_document_keeps_its_own_rotary_frequencies_beside_a_long_one(command, tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    base = tiny.save(
        tmp_path / "base", "phi3", rope_parameters=rope, original_max_position_embeddings=32, sliding_window=None
    )
    data = tiny.write_rows(tmp_path / "d.jsonl", [{"text": "short one, 0123456789"}, {"text": "a long one " * 6}])
    flags, settings = ("--model", base, "--data", data, "--json"), F32 | {"data__seq_len": 128}
    wanted = loss_on(stock(base), command("data", *flags, **settings))
    assert command("eval", *flags, **settings)["loss"] == pytest.approx(wanted, rel=1e-5)
