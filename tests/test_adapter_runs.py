"""Runs with each kind of adapter: the same in both frameworks, on meshes and after a stop, and what they leave."""

import peft
import pytest

import meshwright as mw
import preferences
import sharded
import tiny
from choosing import slow
from commands import assert_same_log, log_of
from meshwright.testing import assert_close
from oracles import loss_on, stock

pytestmark = pytest.mark.usefixtures("forked_workers")

SMALL = {"precision__name": "32-true", "data__seq_len": 96, "data__batch_size": 3}
SGD = {"optimizer__name": "sgd", "optimizer__lr": 0.03}
# The first pattern must stay the first, though it would be sorted last.
RANKS = '{"self_attn.q_proj": 2, "1\\\\..*": 3}'
LORA = {
    "dora": {"lora__dora": True, "lora__targets": "*_proj,lm_head", "lora__rank_pattern": RANKS},
    "pissa": {"lora__init": "pissa", "lora__targets": "*_proj,lm_head", "lora__train_tokens": "<end>,17"},
    "quantized": {"lora__dora": True, "lora__init": "pissa_niter_2", "quant__name": "nf4", "quant__block_size": 16},
}
JAX = {"framework": "jax"}


def workers(mesh):
    return {"executor__workers": 2, "mesh": mesh}


@pytest.fixture
def train(command, tmp_path):
    def run(out, steps, name, objective="sft", **settings):
        if not (tmp_path / "base").exists():
            tiny.save(tmp_path / "base", "qwen3" if name == "dora" else "llama", initializer_range=0.1)
        data = preferences.write(tmp_path / "data.jsonl", objective, 40 if objective in ("sft", "distill") else 11)
        flags = "--model", tmp_path / "base", "--data", data, "--out", tmp_path / out, "--json"
        settings |= {"objective__name": objective, "train__steps": steps, "data__eval": data, "train__eval_every": 1}
        return command("train", *flags, lora__rank=4, **SMALL | SGD | LORA[name] | settings)

    return run


@pytest.mark.parametrize(
    ("name", "legs"),
    [
        ("pissa", [{}, {}]),
        slow("dora", [{}, JAX, workers("tp:2"), {"model__remat": "full"}]),
        slow("pissa", [workers("fsdp:2"), JAX, {}]),
        slow("quantized", [JAX, workers("fsdp:2"), {}]),
    ],
)
def test_a_run_goes_on_anywhere_and_its_result_has_its_loss(command, train, tmp_path, name, legs):
    whole = train("whole", len(legs), name)
    for steps, leg in enumerate(legs, 1):
        train("moved", steps, name, **leg)
    assert_same_log(log_of(tmp_path / "moved"), log_of(tmp_path / "whole"))
    assert whole["eval_loss"] < whole["eval_loss_before"]

    rows = command("data", "--model", tmp_path / "base", "--data", tmp_path / "data.jsonl", "--json", **SMALL)
    if name != "quantized":
        adapted = peft.PeftModel.from_pretrained(stock(tmp_path / "base"), tmp_path / "moved/model")
        assert loss_on(adapted, rows) == pytest.approx(whole["eval_loss"], rel=1e-4)
    command("export", tmp_path / "moved", "--to", "merged", "--out", tmp_path / "merged")
    assert loss_on(stock(tmp_path / "merged"), rows) == pytest.approx(whole["eval_loss"], rel=1e-4)
    command("export", tmp_path / "moved", "--to", "merged", "--out", tmp_path / "kept", "--step", len(legs))
    assert loss_on(stock(tmp_path / "kept"), rows) == pytest.approx(whole["eval_loss"], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", ["dora", "pissa"])
def test_dpo_starts_level_with_its_reference_and_is_the_same_after_a_stop(train, tmp_path, framework, name):
    result = train("whole", 3, name, "dpo", framework=framework)
    assert result["eval_loss_before"] == pytest.approx(0.693147, abs=1e-4)
    assert result["eval_loss"] < 0.69
    train("stopped", 1, name, "dpo", framework=framework)
    (tmp_path / "stopped/reference.safetensors").unlink()
    train("stopped", 3, name, "dpo", framework=framework)
    assert_same_log(log_of(tmp_path / "stopped"), log_of(tmp_path / "whole"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dora", "pissa"])
def test_distillation_reads_an_adapted_head(train, tmp_path, name):
    """The oracle is the teacher: it is the base, so nothing differs at first."""
    settings = {"objective__teacher": tmp_path / "base"}
    assert train("level", 1, name, "distill", **settings)["eval_loss_before"] == pytest.approx(0, abs=1e-6)
    tiny.save(tmp_path / "teacher", "mistral")
    for framework in ("torch", "jax"):
        train(framework, 2, name, "distill", objective__teacher=tmp_path / "teacher", framework=framework)
    assert_same_log(log_of(tmp_path / "jax"), log_of(tmp_path / "torch"))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", ["dora", "pissa"])
def test_bf16_mixed_follows_f32(train, tmp_path, framework, name):
    train("full", 3, name)
    train("mixed", 3, name, framework=framework, precision__name="bf16-mixed")
    for line, other in zip(log_of(tmp_path / "mixed"), log_of(tmp_path / "full"), strict=True):
        assert (line["loss"], line["grad_norm"]) == pytest.approx((other["loss"], other["grad_norm"]), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_meshes_equal_one_device(tmp_path, framework):
    tiny.save(tmp_path / "llama", "llama", vocab_size=67, attention_bias=True)
    tiny.save(tmp_path / "qwen3", "qwen3", vocab_size=68)
    tiny.save(tmp_path / "gpt_oss", "gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    head = {"lora.rank": 4, "lora.targets": "*_proj,lm_head"}
    dora = head | {"lora.dora": True, "lora.train_tokens": (60, 3, 17), "sharding.min_size": 1}
    pissa = head | {"lora.init": "pissa", "lora.rank_pattern": {r"1\.self_attn\..*": 2}}
    cases = [sharded.Case("llama", mesh, mesh == "tp:2", dora) for mesh in ("tp:2", "fsdp:2", "sp:2")]
    cases += [sharded.Case("qwen3", "tp:2", False, dora), sharded.Case("qwen3", "tp:2", True, pissa)]
    cases += [sharded.Case("qwen3", "fsdp:2", False, pissa)]
    cases += [sharded.Case("gpt_oss", "ep:2", False, {"lora.init": "pissa", "lora.rank": 4})]
    plan = mw.Plan(framework=framework, executor={"workers": 2})
    for case, found in zip(cases, mw.launch(sharded.run_cases, plan, tmp_path, cases)[0], strict=True):
        assert not isinstance(found, Exception), f"{case}: {found}"
        wanted = sharded.measure(case.alone().plan(tmp_path, "torch"))
        for key in ("loss", "after"):
            assert found[key] == pytest.approx(wanted[key], rel=1e-4), (case, key)
        assert found["gradients"].keys() == wanted["gradients"].keys()
        for tensor, gradient in wanted["gradients"].items():
            assert_close(found["gradients"][tensor], gradient, 1e-4, 1e-7 * wanted["norm"], label=f"{case} {tensor}")
