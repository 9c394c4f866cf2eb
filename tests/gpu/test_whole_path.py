"""The commands on this machine's best device, with their default kernels. The most important come first.

The oracles are f32 on the CPU, and transformers. Without a GPU this rehearses them on the CPU, in `nox -s slow`.
"""

import re
import subprocess
import time

import numpy as np
import peft
import pytest
import torch

import kills
import meshwright as mw
import meshwright_layers as ml
import rewarded
import tiny
import tiny_hybrids
from commands import COMMAND, flags, log_of
from meshwright_checkpoint import Store
from oracles import dequantized, loss_on, stock

pytestmark = [pytest.mark.filterwarnings("error:.*is set aside"), *[pytest.mark.slow] * (not torch.cuda.is_available())]

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "max_position_embeddings": 512}
OWN_SIZES = {
    "mixtral": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 20},
    "qwen3_5_text": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
SETTINGS = {"data__seq_len": 512, "data__batch_size": 8, "train__steps": 8, "optimizer__lr": 0.0003}
METHODS = {"qlora": {"quant__name": "nf4", "lora__rank": 16}, "lora": {"lora__rank": 16}, "full": {}}
IN_F32_ON_THE_CPU = {"framework": "torch", "device": "cpu", "precision__name": "32-true"}
BOTH = pytest.mark.parametrize("framework", ["torch", "jax"])


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    """In place of the folder's own, which would interpret the kernels in the oracle's run too."""
    monkeypatch.delenv("MESHWRIGHT_INTERPRET", raising=False)


@pytest.fixture
def base(tmp_path):
    def save(family="llama"):
        if not (tmp_path / family).exists():
            maker = tiny_hybrids if family in tiny_hybrids.SETTINGS else tiny
            maker.save(tmp_path / family, family, **SIZES | OWN_SIZES.get(family, {}), initializer_range=0.05)
        return tmp_path / family

    return save


@pytest.fixture
def rows(tmp_path):
    return tiny.write_rows(tmp_path / "train.jsonl", tiny.chats(1200))


@pytest.fixture
def train(command, base, rows, tmp_path):
    def run(out, family="llama", **settings):
        command("train", "--model", base(family), "--data", rows, "--out", tmp_path / out, **SETTINGS | settings)
        return [line["loss"] for line in log_of(tmp_path / out) if "loss" in line]

    return run


@BOTH
@pytest.mark.parametrize("method", METHODS)
def test_it_trains_as_f32_does_and_transformers_agrees(train, command, base, files, tmp_path, method, framework):
    found = train("run", framework=framework, **METHODS[method])
    assert found == pytest.approx(train("oracle", **IN_F32_ON_THE_CPU, **METHODS[method]), rel=0.02)
    assert found[-1] < 0.9 * found[0]

    if method == "full":
        result = tmp_path / "run/model"
        theirs = stock(result)
    else:
        result = tmp_path / "run/model"
        theirs = peft.PeftModel.from_pretrained(
            dequantized(stock(base())) if method == "qlora" else stock(base()), result
        )
    held_out = command("data", "--model", result, "--data", files[1], "--json")
    ours = command("eval", "--model", result, "--data", files[1], "--json", framework=framework)
    assert ours["loss"] == pytest.approx(loss_on(theirs, held_out), rel=0.01)


@BOTH
def test_a_killed_run_ends_as_one_left_alone(base, rows, tmp_path, framework):
    settings = SETTINGS | METHODS["qlora"] | {"framework": framework, "train__steps": 24, "checkpoint__every": 2}
    job = [*COMMAND, "train", "--model", base(), "--data", rows, *flags(**settings), "--out"]
    with subprocess.Popen([*job, tmp_path / "killed"], stderr=subprocess.PIPE, text=True) as process:
        while not kills.saved(tmp_path / "killed"):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.kill()
    assert kills.saved(tmp_path / "killed") < 24
    assert "Resuming after step" in kills.finish([*job, tmp_path / "killed"])
    kills.finish([*job, tmp_path / "whole"])
    killed, whole = (tmp_path / name / "model/adapter_model.safetensors" for name in ("killed", "whole"))
    assert killed.read_bytes() == whole.read_bytes()


@BOTH
@pytest.mark.parametrize(
    ("settings", "slack"),
    [
        ({"precision.name": "32-true"}, 1e-3),
        ({}, 0.1),
        ({"quant.name": "nf4"}, 0.1),
        ({"cache.name": "paged", "cache.quant": "int8"}, 0.2),
    ],
    ids=["f32", "default", "nf4", "paged-int8"],
)
def test_each_generated_token_is_transformers_best(base, framework, settings, slack):
    """Up to rounding: `slack` is how far below the best logit it may lie."""
    assert_generates_the_best(base(), framework, settings, slack)


@BOTH
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2", "gpt_oss"])
def test_so_is_each_after_a_recurrent_state_or_with_sinks(base, framework, family):
    assert_generates_the_best(base(family), framework, {}, 0.1)


def assert_generates_the_best(folder, framework, settings, slack):
    plan = mw.Plan(framework=framework, model={"name": str(folder)}).replace(settings)
    prompts = [np.random.default_rng(length).integers(4, 260, length).tolist() for length in (5, 40, 131)]
    answers = ml.generate(ml.Pretrained(plan, trains=False), prompts, max_new_tokens=24, temperature=0, ignore_eos=True)
    theirs = dequantized(stock(folder)) if "quant.name" in settings else stock(folder)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = theirs(torch.tensor([[*prompt, *answer.tokens]])).logits[0, len(prompt) - 1 : -1].detach()
        chosen = logits[range(24), answer.tokens]
        assert (logits.amax(1) - chosen).max() <= slack


@BOTH
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision__name": "32-true"}, 1e-3),
        ({"precision__name": "fp8-delayed"}, 0.05),
        ({"precision__name": "fp8-row"}, 0.05),
        ({"precision__name": "16-mixed", "precision__initial_scale": 256}, 0.02),
        ({"precision__name": "bf16-true"}, 0.05),
        ({"quant__name": "int8-training"}, 0.05),
        ({"model__remat": "full", "data__micro_batch_size": 3}, 0.02),
    ],
    ids=lambda it: next(iter(it.values())) if isinstance(it, dict) else "",
)
def test_other_ways_to_train_all_weights_follow_f32(train, framework, settings, tolerance):
    found = train("run", framework=framework, **settings)
    assert found == pytest.approx(train("oracle", **IN_F32_ON_THE_CPU), rel=tolerance)


@pytest.mark.parametrize(
    "settings", [{"sharding__offload": "true"}, {"train__compile": "true"}], ids=["offload", "compile"]
)
def test_pytorchs_own_options_follow_f32(train, settings):
    found = train("run", framework="torch", **settings)
    assert found == pytest.approx(train("oracle", **IN_F32_ON_THE_CPU), rel=0.02)


@pytest.mark.parametrize("name", ["sgd", "lion", "rmsprop", "adafactor", "muon"])
def test_optimizers_that_join_small_tensors_follow_the_cpu(train, name):
    settings = METHODS["lora"] | {"optimizer__name": name, "train__steps": 4}
    found = train("run", **IN_F32_ON_THE_CPU | {"device": "auto"}, **settings)
    assert found == pytest.approx(train("oracle", **IN_F32_ON_THE_CPU, **settings), rel=1e-3)


def test_f16_without_tritons_attention_follows_f32(train):
    found = train(
        "run", framework="torch", precision__name="16-mixed", kernels__attention="portable", **METHODS["lora"]
    )
    assert found == pytest.approx(train("oracle", **IN_F32_ON_THE_CPU, **METHODS["lora"]), rel=0.005)


@BOTH
def test_a_run_that_diverges_stops_with_finite_weights(command, base, rows, tmp_path, framework):
    settings = SETTINGS | {"framework": framework, "optimizer__lr": 1e30, "checkpoint__every": 1}
    for _ in range(2):
        errors = command("train", "--model", base(), "--data", rows, "--out", tmp_path / "run", status=1, **settings)
        assert re.search(r"is not finite \(\w+\) at step [23]", errors.stderr)
    store = Store(tmp_path / "run/checkpoints")
    saved = store.open(store.steps()[-1])
    names = [name for name in saved.shapes if name.startswith(("model/model", "optimizer/"))]
    assert names
    assert all(np.isfinite(saved.read(name)).all() for name in names)


@BOTH
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", METHODS["qlora"]),
        ("mixtral", {}),
        ("gemma2", METHODS["lora"]),
        ("qwen3", {"optimizer__name": "adamw-8bit"}),
        ("qwen3_5_text", METHODS["qlora"]),
        ("qwen3_5_text", {"model__remat": "full"}),
        ("lfm2", {}),
        ("gpt_oss", METHODS["lora"]),
    ],
    ids=[
        "mixtral-qlora",
        "mixtral-full",
        "gemma2-lora",
        "qwen3-8bit",
        "qwen3.5-qlora",
        "qwen3.5-full",
        "lfm2",
        "gpt-oss",
    ],
)
def test_other_families_follow_f32(train, framework, family, settings):
    if family == "mixtral":
        # Rounding sends some tokens to other experts. On an H200, that takes the seventh loss 5% from f32's, with
        # transformers' own modules too.
        settings = settings | {"train__steps": 6}
    found = train("run", family, framework=framework, **settings)
    assert found == pytest.approx(train("oracle", family, **IN_F32_ON_THE_CPU, **settings), rel=0.03)


@BOTH
def test_grpo_raises_its_reward(command, tmp_path, framework):
    model = rewarded.save_model(tmp_path / "model", "llama", **SIZES)
    settings = METHODS["qlora"] | {"framework": framework, "precision__name": None, "objective__samples": 16}
    settings |= {"optimizer__name": "adamw", "optimizer__lr": 0.003, "train__steps": 20, "objective__beta": 0.001}
    command(*rewarded.arguments(model, tmp_path, "run", rewarded.rows(1) * 3, **settings))
    rewards = [line["reward"] for line in log_of(tmp_path / "run")]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.1
