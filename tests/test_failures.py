"""What the commands say when the input is wrong or the run goes wrong."""

import json
import re
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import tiny
from choosing import slow


@pytest.fixture
def weightless(tmp_path, monkeypatch, files):
    """Models whose weights are absent: an error about anything else came before they were wanted."""
    monkeypatch.chdir(tmp_path)
    for family in ("llama", "bloom", "gpt2"):
        tiny.config(family).save_pretrained(family)
        tiny.tokenizer().save_pretrained(family)
    (tmp_path / "empty.jsonl").touch()
    (tmp_path / "broken.jsonl").write_text('{"text": "a"}\n{"text": "b"}\n{"text": c}\n')


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--set optimizer.lr=1", "has no model.safetensors"),
        ("--set data.seq_length=8", r"no key data\.seq_length\. Did you mean seq_len\?"),
        ("--set optimiser.lr=1", r"Did you mean optimizer\?"),
        ("--set precision.name=bf16-mixd", r"Did you mean bf16-mixed\?"),
        ("--set lora.rank=0", r"lora\.rank cannot be"),
        ("--set lora.targets=q_prj", r"Did you mean q_proj\?"),
        ("--set self=1", "no key self"),
        ("--out train.jsonl", "cannot be written"),
        ("--set seed", "KEY=VALUE"),
        ("--set device=tpu", "not available"),
        ("--set quant.name=nf4", r"Add \[lora\]"),
        ("--set train.steps=1 --set train.epochs=1", "both set"),
        ("--set train.eval_every=1", r"Set data\.eval"),
        ("--set data.seq_len=4", r"No row .* within data\.seq_len = 4\. Raise that"),
        ("--set data.chat_template={%oops%}", "line 1: the chat template fails"),
        ("--set data.chat_template=gone.jinja", r"gone\.jinja does not exist"),
        ("--set data.eval=broken.jsonl", r"broken\.jsonl, line 3"),
        ("--data broken.jsonl", r"broken\.jsonl, line 3"),
        ("--data gone.jsonl", r"gone\.jsonl does not exist"),
        ("--data empty.jsonl", r"empty\.jsonl is empty"),
        ("--model nobody/nothing", "nobody/nothing"),
        ("--model .", "has no config.json"),
        ("--model gpt2 --set data.seq_len=300", "256 positions"),
        ("--model bloom --framework jax", "does not have the bloom family"),
        ("gone.toml", r"gone\.toml does not exist"),
    ],
)
def test_a_mistake_gets_status_2_and_a_short_message(command, weightless, tmp_path, flags, words):
    result = command(
        "train", "--model", "llama", "--data", "train.jsonl", "--out", "out", "--json", *flags.split(), status=2
    )
    message = result.stderr[result.stderr.index("Error: ") :]
    assert re.search(words, message)
    assert (result.stdout, message.count("\n"), (tmp_path / "out").exists()) == ("", 1, False)


def test_missing_flags_are_named(command, weightless):
    assert "--model" in command("train", "--data", "train.jsonl", status=2).stderr
    assert "data.eval" in command("eval", "--model", "llama", status=2).stderr
    assert "no trained model" in command("export", ".", "--to", "merged", "--out", "x", status=2).stderr


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_loss_that_is_not_finite_stops_the_run(command, files, tmp_path, framework):
    base, out = tiny.save(tmp_path / "base", "llama"), tmp_path / "out"
    flags = "--model", base, "--data", files[0], "--framework", framework
    error = command("train", *flags, "--out", out, optimizer__lr=1e30, train__steps=20, status=1).stderr
    step = int(re.search(r"is not finite .* at step (\d+).*Lower optimizer\.lr", error)[1])
    assert [json.loads(line)["step"] for line in (out / "log.jsonl").read_text().splitlines()] == list(range(1, step))
    assert not (out / "model").exists()

    tensors = {name: value.clone() for name, value in load_file(base / "model.safetensors").items()}
    tensors["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, base / "model.safetensors")
    assert "not finite" in command("eval", *flags, status=1).stderr
    assert "model.layers.1.mlp.up_proj.weight" in command("eval", *flags, quant__name="nf4", status=2).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_running_out_of_memory_names_the_settings_that_help(tmp_path, framework):
    """One activation of this step takes 34 GB, in a process that may have 16."""
    base = tiny.save(tmp_path / "base", "llama", intermediate_size=2**16, num_hidden_layers=1)
    (tmp_path / "long.txt").write_text("z" * 2**17)
    script = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34)); import meshwright.__main__"
    settings = ["data.seq_len=128", "data.batch_size=1024", "data.micro_batch_size=1024", "precision.name=32-true"]
    settings += ["model.remat=none"]
    flags = ["--model", base, "--data", tmp_path / "long.txt", "--out", tmp_path / "out", "--framework", framework]
    done = subprocess.run(
        [sys.executable, "-c", script, "train", *flags, *(f"--set={s}" for s in settings)],
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert done.returncode == 1
    assert re.search(r"Error: Out of memory.*micro_batch_size \(now 1024\).*model\.remat.*\[lora\]", done.stderr)
    assert "Traceback" not in done.stderr
