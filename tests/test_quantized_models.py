"""`meshwright quantize`, and models that are stored quantized. The oracle is transformers with bitsandbytes."""

import json

import bitsandbytes as bnb
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import meshwright as mw
import tiny
from commands import log_of
from meshwright_layers import Pretrained
from oracles import dequantized, loss_on, stock

KEYS = {"precision__name": "32-true", "data__seq_len": 64}


@pytest.fixture
def evaluate(command, files):
    def run(model, framework="torch", **settings):
        flags = "--model", model, "--data", files[1], "--framework", framework, "--json"
        return command("eval", *flags, **KEYS, **settings)["loss"]

    return run


@pytest.fixture
def oracle(command, files):
    def run(model, folder, **options):
        return loss_on(model, command("data", "--model", folder, "--data", files[1], "--json", **KEYS), **options)

    return run


def exactly(model):
    """Dequantized by bitsandbytes: in evaluation on a CPU, its own layers may round their inputs to bf16."""
    if model.config.quantization_config.load_in_8bit:
        return model.dequantize().float()
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, bnb.nn.Linear4bit)}
    assert layers
    for name, layer in layers.items():
        dense, state = torch.nn.Linear(layer.in_features, layer.out_features), layer.weight.quant_state
        # Its CPU kernel misreads blocks that span rows, so it is shown a block in each row.
        state.shape = torch.Size([dense.weight.numel() // state.blocksize, state.blocksize])
        dense.weight.data = bnb.functional.dequantize_4bit(layer.weight.data, state).reshape(dense.weight.shape)
        dense.bias = layer.bias
        model.set_submodule(name, dense)
    return model


@pytest.mark.parametrize(
    ("family", "settings", "frameworks"),
    [
        ("llama", {}, ("torch", "jax")),
        ("qwen3", {"quant__name": "fp4-dq", "quant__ignore": "down_proj"}, ("torch",)),
        ("llama", {"quant__name": "nf4-dq", "quant__fit": "true", "framework": "jax"}, ("jax",)),
        ("mixtral", {"quant__ignore": "experts"}, ("torch",)),
    ],
)
def test_what_is_written_loads_in_transformers(command, evaluate, oracle, tmp_path, family, settings, frameworks):
    base, out = tiny.save(tmp_path / "base", family), tmp_path / "out"
    report = command("quantize", "--model", base, "--out", out, "--json", **settings)
    assert report["loads_in_transformers"]
    assert report["bytes_after"] == sum(x.nbytes for x in load_file(out / "model.safetensors").values())
    wanted = evaluate(base, **{"quant__name": "nf4"} | {k: v for k, v in settings.items() if k != "framework"})
    assert wanted != pytest.approx(evaluate(base), rel=1e-4)
    assert oracle(stock(out), out, training=True) == pytest.approx(wanted, rel=1e-5)
    dense = exactly(stock(out))
    assert oracle(dense, out) == pytest.approx(wanted, rel=1e-5)
    for framework in frameworks:
        assert evaluate(out, framework) == pytest.approx(wanted, rel=1e-5)
    before, after = (model.model.layers[0].self_attn.q_proj.weight.detach() for model in (stock(base), dense))
    error = report["relative_errors"]["model.layers.0.self_attn.q_proj.weight"]
    assert error == pytest.approx(float((after - before).norm() / before.norm()), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"quant__name": "int8"}),
        ("llama", {"quant__name": "fp8", "quant__block_size": 40}),
        ("mixtral", {"quant__name": "nf4-dq"}),
    ],
)
def test_other_formats_load_here_and_fail_in_transformers(command, evaluate, tmp_path, family, settings):
    base, out = tiny.save(tmp_path / "base", family), tmp_path / "out"
    assert "loads only in Meshwright" in command("quantize", "--model", base, "--out", out, **settings).stdout
    wanted = evaluate(base, **settings)
    assert [evaluate(out, framework) for framework in ("torch", "jax")] == pytest.approx([wanted] * 2, rel=1e-5)
    with pytest.raises((RuntimeError, ValueError)):
        stock(out)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}),
        ("gpt2", {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "bnb_4bit_quant_storage": "bfloat16"}),
        ("qwen3", {"load_in_8bit": True, "llm_int8_skip_modules": ["lm_head", "o_proj"]}),
    ],
)
def test_what_bitsandbytes_quantized_loads(evaluate, oracle, tmp_path, family, options):
    base, out = tiny.save(tmp_path / "base", family), tmp_path / "out"
    stock(base, quantization_config=transformers.BitsAndBytesConfig(**options)).save_pretrained(out)
    tiny.tokenizer().save_pretrained(out)
    wanted = oracle(exactly(stock(out)), out)
    assert [evaluate(out, framework) for framework in ("torch", "jax")] == pytest.approx([wanted] * 2, rel=1e-5)
    model = Pretrained(mw.Plan(model={"name": out}, framework="torch")).load()
    assert (
        sum(name.endswith("codes") for name, _ in model.named_parameters())
        == {"llama": 14, "gpt2": 8, "qwen3": 12}[family]
    )


def test_an_adapter_trains_on_it_as_on_the_original(command, evaluate, oracle, files, tmp_path):
    base, quantized = tiny.save(tmp_path / "base", "llama", intermediate_size=128), tmp_path / "quantized"
    command("quantize", "--model", base, "--out", quantized)
    settings = KEYS | {"train__steps": 3, "optimizer__lr": 0.01, "data__train": files[0], "data__eval": files[1]}
    assert "Add [lora]" in command("train", "--model", quantized, "--out", tmp_path / "no", status=2, **settings).stderr
    command("train", "--model", base, "--out", tmp_path / "wanted", quant__name="nf4", lora__rank=4, **settings)
    command("train", "--model", quantized, "--out", run := tmp_path / "run", lora__rank=4, **settings)
    wanted = log_of(run)[-1]["eval_loss"]
    assert wanted == log_of(tmp_path / "wanted")[-1]["eval_loss"]
    assert evaluate(run / "model") == pytest.approx(wanted, rel=1e-5)
    assert oracle(peft.PeftModel.from_pretrained(dequantized(stock(base)), run / "model"), base) == pytest.approx(
        wanted, rel=1e-4
    )
    for flags in ([], ["--step=3"]):
        command("export", run, "--to", "merged", "--out", merged := tmp_path / f"merged{len(flags)}", *flags)
        assert oracle(stock(merged), base) == pytest.approx(wanted, rel=1e-4)


def test_mistakes_are_named_and_leave_nothing(command, files, tmp_path):
    base, out = tiny.save(tmp_path / "base", "llama"), tmp_path / "out"

    def error(*arguments, **settings):
        return " ".join(command(*arguments, status=2, **settings).stderr.split())

    command("quantize", "--model", base, "--out", out)
    assert "quantized already" in error("quantize", "--model", out, "--out", tmp_path / "again")
    assert "quantize it again" in error("eval", "--model", out, "--data", files[1], quant__name="int8")
    tensors, name = load_file(out / "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    save_file({key: x for key, x in tensors.items() if key != f"{name}.absmax"}, out / "model.safetensors")
    assert f"{name} cannot be read" in error("eval", "--model", out, "--data", files[1])
    config = json.loads((out / "config.json").read_text())
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "hqq"}}))
    assert "quantized by hqq" in error("eval", "--model", out, "--data", files[1])

    tensors = load_file(base / "model.safetensors")
    tensors[name][3, 4] = np.inf
    save_file(tensors, base / "model.safetensors")
    assert f"{name} in {base}: A weight that holds NaN" in error("quantize", "--model", base, "--out", tmp_path / "bad")
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["base", "out"]


def test_a_partly_quantized_model_takes_its_own_plan_and_the_other_frameworks_adapter(
    command, evaluate, files, tmp_path
):
    base, out, ignore = tiny.save(tmp_path / "base", "llama"), tmp_path / "out", "model.layers.1.mlp.down_proj"
    command("quantize", "--model", base, "--out", out, quant__ignore=ignore)
    assert evaluate(out, quant__ignore=ignore) == evaluate(out)
    command(
        "train", "--model", out, "--data", files[0], "--out", tmp_path / "run", lora__rank=2, train__steps=1, **KEYS
    )
    assert evaluate(tmp_path / "run/model", "jax") == pytest.approx(evaluate(tmp_path / "run/model"), rel=1e-5)
