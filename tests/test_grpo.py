"""GRPO and RLOO: their gradients against TRL's, and their runs on any mesh and after a kill."""

import re
import runpy
import types
from pathlib import Path

import datasets
import numpy as np
import pytest
import transformers
import trl

import forked
import rewarded
import tiny
from choosing import slow
from commands import log_of
from dying import killed_in_step_three
from meshwright import hookimpl
from meshwright.descriptions import Choice
from meshwright.testing import installed
from meshwright_train.finetune import half_precision
from meshwright_train.finetune.objectives.online import GRPO, Rollouts
from meshwright_train.finetune.online.task import RolloutTask
from rewarded import lines_of

pytestmark = pytest.mark.usefixtures("forked_workers")

LORA = {"lora__rank": 4}
QLORA = LORA | {"quant__name": "nf4", "quant__block_size": 16}
JAX = {"framework": "jax"}
REUSED = {"objective__updates": 2, "objective__beta": 0.1}
RLOO = {"objective__name": "rloo"}
TRL_KEYS = {
    "objective__loss": "loss_type",
    "objective__scale_rewards": "scale_rewards",
    "objective__updates": "num_iterations",
    "objective__epsilon": "epsilon",
    "objective__epsilon_high": "epsilon_high",
    "objective__beta": "beta",
    "objective__mask_truncated": "mask_truncated_completions",
    "generate__temperature": "temperature",
}


def workers(mesh, count=2):
    return {"executor__workers": count, "mesh": mesh}


def describe(value):
    return ",".join(map(str, value.values())) or "plain" if isinstance(value, dict) else None


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rewarded.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(command, model, tmp_path):
    def run(out, model=model, **settings):
        command(*rewarded.arguments(model, tmp_path, out, **settings))
        return log_of(tmp_path / out)

    return run


def assert_same_run(found, wanted, tolerance=1e-4):
    for line, other in zip(log_of(found), log_of(wanted), strict=True):
        assert line.keys() == other.keys()
        for key in line.keys() - {"seconds"}:
            assert line[key] == pytest.approx(other[key], rel=tolerance, abs=tolerance / 50), key
    assert lines_of(found / "rollouts.jsonl") == lines_of(wanted / "rollouts.jsonl")


def train_with_trl(model, folder, calls, settings):
    """On the samples that we drew, with plain SGD. Returns the trainer."""
    kind = "RLOO" if settings.get("objective__name") == "rloo" else "GRPO"
    options = {"beta": 0.0} | {TRL_KEYS[key]: value for key, value in settings.items() if key in TRL_KEYS}
    config = getattr(trl, f"{kind}Config")(
        folder / "trl",
        **options,
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=12,
        reward_weights=[1, 0.25],
        shuffle_dataset=False,
        max_steps=4,
        optim="sgd",
        learning_rate=0.1,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    functions = runpy.run_path(folder / "rewards.py")
    dataset = datasets.Dataset.from_list(rewarded.rows(12))
    rewards = [functions["recorded"], functions["partial"]]
    trainer = getattr(trl, f"{kind}Trainer")(str(model), rewards, config, dataset)
    samples = (call["ids"] for call in calls)
    trainer._generate_single_turn = lambda *_: next(samples) if kind == "RLOO" else (next(samples), None, None)
    trainer.train()
    return trainer


CLIPPED = REUSED | {"objective__epsilon": 0.05, "objective__epsilon_high": 0.08, "generate__temperature": 0.8}
MASKED_RLOO = RLOO | CLIPPED | {"objective__mask_truncated": True, "objective__beta": 0.02}
VARIANTS = [
    {},
    CLIPPED | {"objective__loss": "grpo", "objective__mask_truncated": True},
    {"objective__loss": "dr_grpo", "objective__scale_rewards": "none"},
    {"objective__scale_rewards": "batch", "objective__mask_truncated": True, "objective__beta": 0.5},
    MASKED_RLOO,
    RLOO,
]


@pytest.mark.parametrize(
    "settings",
    [*VARIANTS[:-1], slow(VARIANTS[-1]), *(slow(JAX | each, when=each != VARIANTS[1]) for each in VARIANTS)],
    ids=describe,
)
def test_on_the_same_samples_the_gradients_are_trls(train, model, tmp_path, settings):
    """Under SGD, what the weights have moved by is the sum of the four steps' gradients."""
    rewards = [f"{tmp_path}/rewards.py:recorded", {"name": f"{tmp_path}/rewards.py:partial", "weight": 0.25}]
    own = {"objective__rewards": rewards, "data__shuffle": False, "optimizer__clip_norm": 0}
    log = train("ours", examples=rewarded.rows(12), **own, **settings)
    calls = lines_of(tmp_path / "calls.jsonl")
    trainer = train_with_trl(model, tmp_path, calls, settings)
    assert lines_of(tmp_path / "calls.jsonl") == calls * 2

    start, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
        for folder in (model, tmp_path / "ours" / "model")
    )
    for name, weight in trainer.model.state_dict().items():
        assert (ours[name] - weight).norm() < 1e-4 * (weight - start[name]).norm(), name
    their_names = {"reward": "reward", "reward_std": "reward_std", "rewards/partial": "rewards/partial/mean"}
    their_names |= {"answer_length": "completions/mean_length", "truncated": "completions/clipped_ratio"}
    if not settings.get("objective__mask_truncated"):  # TRL then leaves the cut answers out.
        their_names["entropy"] = "entropy"
    for line, theirs in zip(log, trainer.state.log_history, strict=False):
        if not MASKED_RLOO.items() <= settings.items():  # There TRL adds a constant for each answer that is masked.
            assert line["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
        for key, name in their_names.items():
            assert name not in theirs or line[key] == pytest.approx(theirs[name], rel=1e-4), key
    assert 0 < log[0]["truncated"] < 1
    if "objective__updates" in settings:
        assert log[0]["clip_ratio"] == 0 < log[1]["clip_ratio"] < 1


def test_the_advantages_are_those_of_the_definition():
    rewards = np.array([[1, 0, 0, 0], [0.1, 0.1, 0.1, np.nan], [np.nan, np.nan, 2, np.nan]])
    lengths = np.full((3, 4), 5)
    values = GRPO(name="grpo").weigh(Rollouts([], None, lengths, None, lengths < 0, rewards, 5), None)
    assert values["advantages"][0] == pytest.approx([1.4997, -0.4999, -0.4999, -0.4999], abs=1e-4)
    assert not values["advantages"][1:].any()
    assert values["weights"].tolist() == [[1 / 60] * 4, [0] * 4, [0] * 4]


EVERY_WAY = [
    slow(method, [framework | workers(mesh) for mesh in meshes])
    for method in (QLORA | REUSED, REUSED, LORA | RLOO | REUSED, {})
    for framework, meshes in (({}, ["tp:2", "sp:2", "fsdp:2", "dp:2"]), (JAX, ["fsdp:2", "tp:2", "sp:2", "dp:2"]))
]
EVERY_WAY += [
    slow(method, [workers("pp:2"), JAX | workers("pp:2"), workers("pp:2"), {}]) for method in (QLORA | REUSED, REUSED)
]


@pytest.mark.parametrize(
    ("method", "legs"),
    [
        (QLORA | REUSED, [workers("fsdp:2"), JAX, workers("tp:2"), {"data__micro_batch_size": 1}]),
        slow({}, [workers("dp:2"), {"model__remat": "full"}, workers("fsdp:2"), {"kernels__swap": False}]),
        *EVERY_WAY,
    ],
    ids=describe,
)
def test_a_run_moves_between_meshes_frameworks_and_micro_batches(train, tmp_path, method, legs):
    """Without a KL term, the third step's only group has equal rewards. It must still update the momentum."""
    examples = rewarded.rows(6) + rewarded.rows(1, start=7)
    held_out = tiny.write_rows(tmp_path / "held-out.jsonl", rewarded.rows(5, start=20))
    settings = method | {"examples": examples, "data__eval": held_out, "data__shuffle": False}
    settings["optimizer__momentum"] = 0.9
    log = train("whole", **settings, train__eval_every=1)
    for steps, leg in enumerate(legs, 1):
        train("moved", **settings, **leg, train__steps=steps)
    assert_same_run(tmp_path / "moved", tmp_path / "whole")
    assert len({line["eval_entropy"] for line in log}) == 4
    assert (log[2]["grad_norm"] == 0) == ("objective__beta" not in method)


@pytest.mark.parametrize("framework", [{}, slow(JAX)], ids=describe)
def test_a_killed_run_equals_a_calm_one(train, model, tmp_path, framework):
    """It dies before the third update of a batch, so its samples come from the checkpoint."""
    settings = LORA | REUSED | framework | {"objective__updates": 3, "train__steps": 5, "generate__top_p": 0.9}
    settings |= {"checkpoint__every": 1, "checkpoint__background": False}
    train("calm", **settings)
    with pytest.raises((EOFError, ConnectionError)):
        forked.run(1, killed_in_step_three, rewarded.arguments(model, tmp_path, "killed", **settings))
    assert len(log_of(tmp_path / "killed")) == 2
    omitted = dict.fromkeys(["objective__name", "objective__rewards", "objective__samples", "generate__top_p", *REUSED])
    train("killed", **settings | omitted)
    assert_same_run(tmp_path / "killed", tmp_path / "calm", tolerance=0)
    weights = [(tmp_path / out / "model" / "adapter_model.safetensors").read_bytes() for out in ("killed", "calm")]
    assert weights[0] == weights[1]
    assert [line["step"] for line in lines_of(tmp_path / "calm" / "rollouts.jsonl")] == [1] * 4 + [4] * 4


def test_a_prompt_is_computed_once_and_a_group_of_equal_rewards_not_at_all(train, tmp_path, monkeypatch):
    loss = RolloutTask.loss
    passes = []

    def counting(task, model, inputs):
        passes.append(int((inputs["segment_ids"] != 0).sum()))
        return loss(task, model, inputs)

    monkeypatch.setattr(RolloutTask, "loss", counting)
    settings = {"data__batch_size": 1, "data__shuffle": False, "train__steps": 2, "objective__samples": 256}
    log = train("out", **settings)
    prompt = tiny.tokenizer().apply_chat_template(rewarded.rows(1)[0]["prompt"], add_generation_prompt=True)
    assert passes == [len(prompt["input_ids"]) - 1 + log[0]["tokens"]]
    assert passes[0] > 1024  # The usual micro-batch.
    assert [line["equal_groups"] for line in log] == [0, 1]


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_the_samplers_log_probs_are_the_trainers(train, monkeypatch, framework):
    weigh = GRPO.weigh
    differences = []

    def comparing(objective, rollouts, models):
        differences.append(np.abs(models.policy() - rollouts.log_probs).max())
        return weigh(objective, rollouts, models)

    monkeypatch.setattr(GRPO, "weigh", comparing)
    train("out", framework=framework, **QLORA, generate__temperature=0.7, optimizer__lr=1)
    assert len(differences) == 4
    assert 0 < max(differences) < 2e-5


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_hybrid_repeats_its_prompt_and_learns(train, tmp_path, framework):
    hybrid = rewarded.save_model(tmp_path / "hybrid", "lfm2", layer_types=["conv", "full_attention"])
    log = train("out", model=hybrid, framework=framework, **REUSED, train__steps=2, data__shuffle=False)
    assert log[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert log[0]["clip_ratio"] == 0
    assert log[1]["loss"] < log[0]["loss"]


def test_without_packing_the_run_is_the_same(train, tmp_path):
    train("packed", **RLOO, **REUSED, train__steps=2)
    train("apart", **RLOO, **REUSED, train__steps=2, data__pack=False)
    assert_same_run(tmp_path / "apart", tmp_path / "packed")


def test_f16_is_tried_on_the_prompts_and_a_step_with_nothing_to_learn_is_not_skipped(train, monkeypatch):
    monkeypatch.setattr(half_precision, "prefers_f16", lambda *_, **__: True)
    log = train("out", **LORA, precision__name=None, data__batch_size=1, data__shuffle=False, train__steps=2)
    assert log[1]["loss_scale"] > 1
    assert (log[1]["grad_norm"], log[1].get("skipped")) == (0, None)


def test_the_guides_online_objective_raises_the_reward(train):
    guide = (Path(__file__).parent.parent / "docs/plugins.md").read_text("utf-8")
    (source,) = (block for block in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "BestOfN" in block)
    plugin = types.ModuleType("guide")
    exec(source + "MESHWRIGHT_API = 1", vars(plugin))
    plugin.meshwright_objectives = hookimpl(lambda: [Choice("best-of-n", plugin.BestOfN)])
    settings = {"objective__samples": 16, "optimizer__name": "adamw", "optimizer__lr": 0.01, "train__steps": 8}
    with installed(plugin):
        log = train("out", examples=rewarded.rows(1) * 3, objective__name="best-of-n", **settings)
    assert log[-1]["reward"] > log[0]["reward"] + 0.2
