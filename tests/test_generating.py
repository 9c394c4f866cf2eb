"""`meshwright generate`, quantized caches, and training from a config."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

import meshwright as mw
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright.arrays import dtype_name
from meshwright.modules import backend, matrix_paths
from meshwright_layers import KVCache, Pretrained, generate
from meshwright_train.finetune.commands import answers
from oracles import dequantized, stock
from parts import FRAMEWORKS, arrays, layers, normal, numpy

pytestmark = pytest.mark.usefixtures("forked_workers")


def stock_answer(model, tokenizer, prompt, count):
    row = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    return model.generate(**row, max_new_tokens=count, pad_token_id=1)[0, row["input_ids"].shape[1] :].tolist()


def test_a_run_shows_its_answers_and_its_adapter_answers_as_in_peft(command, tmp_path, files):
    base, out = tiny.save(tmp_path / "base", "llama", intermediate_size=128), tmp_path / "run"
    settings = {"precision__name": "32-true", "generate__max_new_tokens": 8}
    method = {"quant__name": "nf4", "lora__rank": 4, "optimizer__lr": 0.01, "train__steps": 4, "data__seq_len": 64}
    job = "train", "--model", base, "--data", files[0], "--out", out
    result = command(*job, "--json", train__show="red", **settings, **method)
    tokenizer, model = tiny.tokenizer(), dequantized(stock(base))
    assert result["answer_before"] == tokenizer.decode(stock_answer(model, tokenizer, "red", 8)) + "..."
    model = peft.PeftModel.from_pretrained(model, out / "model")
    wanted = [stock_answer(model, tokenizer, prompt, 8) for prompt in ("red", "a longer {one}")]
    assert result["answer"] == tokenizer.decode(wanted[0]) + "..." != result["answer_before"]
    assert "\nPrompt: red\nBefore: " in command(*job, train__show="red", **settings, **method).stdout
    (tmp_path / "prompt.txt").write_text("a longer {one}", encoding="utf-16")
    job = "generate", "--model", out / "model", "--prompt", "red", "--prompt-file", tmp_path / "prompt.txt"
    for framework in FRAMEWORKS:
        assert [row["tokens"] for row in command(*job, "--framework", framework, "--json", **settings)] == wanted
    printed = "\n".join(f"--- Answer {i} ---\n{tokenizer.decode(tokens)}\n" for i, tokens in enumerate(wanted, 1))
    assert command(*job, **settings).stdout_bytes.decode() == printed


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_model_that_will_not_train_is_kept_in_the_products_dtype(command, tmp_path, framework, monkeypatch):
    base = tiny.save(tmp_path / "base", "llama")
    plan = mw.Plan(framework=framework, model={"name": base}, precision={"name": "bf16-mixed"})

    def kept(pretrained):
        found, matrices = backend(framework).parameters(pretrained.model), matrix_paths(pretrained.model)
        return {(dtype_name(found[path].value), found[path].trainable) for path in matrices}

    frozen = Pretrained(plan, trains=False)
    assert kept(frozen) == {("bfloat16", False)}
    assert kept(Pretrained(plan)) == {("float32", True)}
    rounding = plan.replace({"quant": {"name": "nf4", "train": True}})
    assert kept(Pretrained(rounding, trains=False)) == {("float32", True)}
    (answer,) = generate(frozen, "red", max_new_tokens=3)
    assert list(answer.tokens) == stock_answer(stock(base).bfloat16(), tiny.tokenizer(), "red", 3)
    for write in (frozen.save, frozen.export_merged):
        with pytest.raises(mw.UsageError, match="may have been rounded"):
            write(tmp_path / "saved")
    seen, load = [], Pretrained.load
    monkeypatch.setattr(Pretrained, "load", lambda self: seen.append(kept(self)) or load(self))
    job = "generate", "--model", base, "--prompt=red", "--max-new-tokens=3", "--framework", framework
    command(*job, precision__name="bf16-mixed")
    assert seen == [{("bfloat16", False)}]


@pytest.mark.slow
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_workers_print_what_one_does(command, tmp_path, framework):
    job = "generate", "--model", tiny.save(tmp_path, "llama"), "--prompt=a", "--prompt=bcd", "--framework", framework
    job += "--max-new-tokens=9", "--top-p=0.9", "--set=precision.name=32-true"
    assert command(*job, executor__workers=2).stdout == command(*job).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "There is no prompt"),
        (["--prompt", "x" * 300], "no room for an answer in this model's context of 256"),
        (["--prompt=x", "--top-p=2"], "generate.top_p cannot be 2"),
        (["--prompt=x", "--set=cache.quant=nf4-dq"], "cannot round a token at a time"),
        (["--prompt=x", "--set=cache.quant=int9"], "int8"),
        (["--prompt-file=nowhere.txt"], "nowhere.txt"),
    ],
)
def test_mistakes_exit_with_2(command, tmp_path, flags, words):
    tiny.config("llama").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert words in command("generate", "--model", tmp_path, *flags, status=2).stderr


def test_a_terminal_does_not_obey_a_models_text(monkeypatch):
    assert answers.printable(text := "a\x1b[2J\tb\n") == text
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert answers.printable(text) == "a\\x1b[2J\tb\n"


@pytest.mark.parametrize(
    ("framework", "name", "block_size", "bytes_a_head", "kind"),
    [
        ("torch", "int8", 8, 16 + 8, "dense"),
        ("torch", "nf4", 16, 8 + 4, "paged"),
        ("torch", "fp8", None, 16 + 4, "dense"),
        ("jax", "nf4", 8, 8 + 8, "paged"),
    ],
)
def test_a_quantized_cache_rounds_each_token_once(framework, name, block_size, bytes_a_head, kind):
    x, layer = normal(2, 6, 32), layers("torch").MultiHeadAttention(32, 2, causal=True, rngs=0)
    q, k, v = (getattr(layer, part)(torch.asarray(x)).detach().view(2, 6, 2, 16) for part in "qkv")
    k, v = (mw.quantize(it, name, **({"block_size": block_size} if block_size else {})).dequantize() for it in (k, v))
    mixed = torch.nn.functional.scaled_dot_product_attention(*(it.transpose(1, 2) for it in (q, k, v)), is_causal=True)
    wanted, layer = (
        numpy(layer.o(mixed.transpose(1, 2).flatten(2))),
        layers(framework).MultiHeadAttention(32, 2, causal=True, rngs=0),
    )
    cache = KVCache.empty([16, 16], name=kind, quant=name, block_size=block_size)
    for part in (slice(3), slice(3, 4), slice(4, 6)):
        y, cache = layer(arrays(framework, x[:, part]), cache=cache)
        np.testing.assert_allclose(numpy(y), wanted[:, part], atol=1e-5)
    assert cache.nbytes == 2 * 2 * 16 * 2 * bytes_a_head


@pytest.mark.parametrize("frameworks", [("torch",), slow(("torch", "jax"))])
def test_a_model_starts_from_a_config_learns_and_resumes(command, tmp_path, frameworks):
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    (tmp_path / "text.txt").write_text("to be or not to be, that is the question. " * 60)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = {"from_config": "llama", "config": sizes, "tokenizer": "words", "add_tokens": ["question"]}
    plan = {"model": model, "data": {"train": "text.txt", "seq_len": 32}, "optimizer": {"lr": 0.01}}
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"precision": {"name": "32-true"}}))
    for steps in (5, 60):
        for framework in frameworks:
            out = tmp_path / framework
            command("train", tmp_path / "plan.json", "--out", out, "--framework", framework, train__steps=steps)
    log = log_of(tmp_path / "torch")
    assert_same_log(log_of(out)[:10], log[:10])
    assert (log[0]["loss"], len(log)) == (pytest.approx(np.log(263), abs=0.1), 60)
    assert log[-1]["loss"] < 0.3
    flags = "--model", out / "model", "--no-chat", "--prompt=the question.", "--max-new-tokens=6"
    done = command("generate", tmp_path / "plan.json", *flags)
    assert "from_config has no effect" in done.stderr
    command("export", out, "--to=merged", "--step=60", "--out", tmp_path / "step")
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(it) for it in (out / "model", tmp_path / "step"))
    assert torch.equal(first.lm_head.weight, second.lm_head.weight)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    prompt = tokenizer("the question.", return_tensors="pt").input_ids
    assert len(tokenizer) - 1 in prompt
    answer = first.generate(prompt, max_new_tokens=6, do_sample=False)[0, prompt.shape[1] :]
    assert done.stdout == tokenizer.decode(answer) + "\n"
