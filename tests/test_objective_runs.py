"""Runs of the objectives beyond SFT: the same on any mesh and after a kill, and what they leave and report."""

import gc
import json
import math
import os
import re
import shutil
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from sklearn.metrics import accuracy_score, f1_score

import forked
import preferences
import tiny
from choosing import slow
from commands import flags, log_of
from dying import killed_in_step_three
from meshwright.testing import installed
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine.example_task import ExampleTask
from meshwright_train.triggers import NoImprovement

pytestmark = pytest.mark.usefixtures("forked_workers")

# An epoch is three steps, of which the last has one example: fewer than there are workers.
SETTINGS = {
    "precision__name": "32-true",
    "optimizer__name": "sgd",
    "optimizer__lr": 0.03,
    "data__batch_size": 5,
    "data__seq_len": 128,
    "train__steps": 4,
}
LORA = {"lora__rank": 4}
QLORA = LORA | {"quant__name": "nf4", "quant__block_size": 16}
JAX = {"framework": "jax"}
NAMES = ["dpo", "simpo", "orpo", "kto", "reward", "classify", "distill"]


def workers(mesh, count=2):
    return {"executor__workers": count, "mesh": mesh}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny.save(folder / "mistral", "mistral", initializer_range=0.1, vocab_size=268)
    tiny.save(folder / "teacher", "llama", vocab_size=268)
    return folder


@pytest.fixture
def train(command, models, tmp_path):
    """Trains into tmp_path / out. Its `arguments` gives the command line instead."""

    def arguments(out, name, model="mistral", **settings):
        if not (models / model).exists():
            tiny.save(models / model, model, initializer_range=0.1)
        data = preferences.write(tmp_path / f"{name}.jsonl", name, 24 if name == "distill" else 11)
        held_out = preferences.write(tmp_path / f"{name}-held-out.jsonl", name, 7, seed=1)
        own = {"objective__name": name, "data__eval": held_out}
        if name == "distill":
            own |= {"objective__teacher": models / "teacher", "objective__teacher_quant": "int8"}
        given = {key: value for key, value in (SETTINGS | own | settings).items() if value is not None}
        return ["train", f"--model={models / model}", f"--data={data}", f"--out={tmp_path / out}", *flags(**given)]

    def run(out, name, status=0, **settings):
        return command(*arguments(out, name, **settings), status=status)

    run.arguments = arguments
    return run


def assert_same_run(found, wanted):
    """A reward is a difference of log-probabilities, and so has their rounding error, however small it is."""
    for line, other in zip(log_of(found), log_of(wanted), strict=True):
        assert line.keys() == other.keys()
        for key in line.keys() - {"seconds"}:
            assert line[key] == (None if other[key] is None else pytest.approx(other[key], rel=1e-4, abs=2e-5)), key


def describe(value):
    return ",".join(map(str, value.values())) or "all" if isinstance(value, dict) else None


LEGS = [
    ("dpo", LORA, [workers("sp:2"), JAX, {"data__micro_batch_size": 1}, workers("fsdp:2")]),
    ("classify", QLORA, [{"data__micro_batch_size": 1}, workers("tp:2"), JAX, {}]),
    ("kto", {}, [workers("dp:2"), {}, {"model__remat": "full"}, workers("pp:2")]),
    slow("distill", LORA, [workers("fsdp:2"), {}, {}, {}]),
]
EVERY_WAY = [
    slow(name, method, [framework | workers(mesh) for mesh in meshes])
    for name, method in zip(NAMES, [QLORA, {}, LORA, QLORA, {}, LORA, {}], strict=True)
    for framework, meshes in (({}, ["tp:2", "sp:2", "fsdp:2", "dp:2"]), (JAX, ["fsdp:2", "tp:2", "sp:2", "dp:2"]))
]
PIPELINED = [
    slow(name, method, [workers("pp:2"), workers("fsdp:2"), JAX | workers("pp:2"), workers("pp:2")])
    for name, method in zip(NAMES, [QLORA, {}, LORA, LORA, {}, LORA, {}], strict=True)
]


@pytest.mark.parametrize(("name", "method", "legs"), LEGS + EVERY_WAY + PIPELINED, ids=describe)
def test_a_run_moves_between_meshes_frameworks_and_micro_batches(train, tmp_path, name, method, legs):
    train("whole", name, **method, train__eval_every=1)
    for steps, leg in enumerate(legs, 1):
        errors = train("moved", name, **method, **leg, train__steps=steps).stderr
    assert "Resuming after step 3" in errors or legs[-1].get("executor__workers")
    assert_same_run(tmp_path / "moved", tmp_path / "whole")
    assert len({line["eval_loss"] for line in log_of(tmp_path / "whole")}) == 4


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("name", "model", "mesh"),
    [("dpo", "mistral", "fsdp:2,sp:2"), ("reward", "qwen3", "fsdp:2,tp:2"), ("orpo", "mixtral", "ep:2,dp:2")],
)
def test_two_axes_equal_one_device(train, models, tmp_path, name, model, mesh, framework):
    tiny.save(models / "mixtral", "mixtral", num_local_experts=4)
    train("one", name, model=model)
    train("four", name, model=model, framework=framework, **workers(mesh, 4))
    assert_same_run(tmp_path / "four", tmp_path / "one")


@pytest.mark.parametrize(
    "settings", [{"data__pack": False}, {"kernels__swap": False}, slow(JAX | {"data__pack": False})], ids=describe
)
def test_sharing_a_prompt_changes_no_result_and_saves_its_tokens(train, tmp_path, monkeypatch, settings):
    loss = ExampleTask.loss
    tokens = []

    def counting(task, model, inputs):
        if isinstance(inputs["segment_ids"], torch.Tensor):
            tokens.append(int((inputs["segment_ids"] != 0).sum()))
        return loss(task, model, inputs)

    train("repeated", "dpo", **settings)
    monkeypatch.setattr(ExampleTask, "loss", counting)
    train("shared", "dpo", data__eval=None, train__steps=3)
    monkeypatch.undo()
    train("shared", "dpo", data__eval=None)
    losses = [[line["loss"] for line in log_of(tmp_path / out)] for out in ("shared", "repeated")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)

    # A byte is a token. The prompt's last one is in both branches, and an answer's end token in none.
    template = len("_user\n_\n_assistant\n")
    pairs = preferences.pairs(11)
    assert sum(tokens) == sum(template + 1 + len("".join(pair.values())) for pair in pairs)


def test_a_model_with_convolutions_repeats_the_prompt(train, models, tmp_path):
    tiny.save(models / "lfm2", "lfm2", layer_types=["conv", "full_attention"])
    errors = train("run", "simpo", model="lfm2", train__steps=1, data__batch_size=11).stderr
    assert "A pair's prompt is computed" in errors

    model = transformers.AutoModelForCausalLM.from_pretrained(models / "lfm2")
    means = torch.tensor([answer_log_probs(model, pair, "mean") for pair in preferences.pairs(11)])
    wanted = torch.nn.functional.softplus(0.5 - 2 * (means[:, 0] - means[:, 1])).mean()
    assert log_of(tmp_path / "run")[0]["loss"] == pytest.approx(wanted.item(), rel=1e-4)


def test_the_balance_loss_is_added_to_the_loss_and_to_no_reward(train, tmp_path):
    train("run", "dpo", model="mixtral", model__balance_loss=0.5, train__steps=1)
    (line,) = log_of(tmp_path / "run")
    assert line["chosen_reward"] == pytest.approx(0, abs=1e-5)
    assert line["loss"] > math.log(2) + 0.4


def answer_log_probs(model, pair, reduction="sum"):
    """A stock model's, for the chosen and the rejected answer alone."""
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.encode(f"<start>user\n{pair['prompt']}<end>\n<start>assistant\n")
    log_probs = []
    for side in ("chosen", "rejected"):
        answer = tokenizer.encode(pair[side] + "<end>")
        with torch.no_grad():
            logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        log_probs.append(-torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction=reduction).item())
    return log_probs


@pytest.mark.parametrize("name", [name if name == "kto" else slow(name) for name in NAMES])
def test_a_killed_run_resumes_exactly_with_the_reference_that_it_kept(command, train, tmp_path, name):
    settings = {
        "optimizer__name": "adamw",
        "optimizer__lr": 1e-3,
        "checkpoint__every": 1,
        "checkpoint__background": False,
    }
    train("calm", name, **settings)
    with pytest.raises((EOFError, ConnectionError)):
        forked.run(1, killed_in_step_three, train.arguments("killed", name, **settings))
    shutil.copytree(tmp_path / "killed", tmp_path / "damaged")
    (tmp_path / "damaged/reference.safetensors").write_bytes(b"half")

    for out in ("killed", "damaged"):
        errors = train(out, name, **settings).stderr
        assert "Resuming after step 2" in errors
        assert ("Computing the reference" in errors) == (out == "damaged" and name in ("dpo", "kto"))
        assert [line | {"seconds": 0} for line in log_of(tmp_path / out)] == [
            line | {"seconds": 0} for line in log_of(tmp_path / "calm")
        ]
        weights = [(tmp_path / folder / "model/model.safetensors").read_bytes() for folder in (out, "calm")]
        assert weights[0] == weights[1]


def test_dpo_after_sft_has_the_adapter_as_its_reference(command, train, models, tmp_path):
    train("sft", "sft", **LORA, optimizer__lr=0.3)
    arguments = train.arguments("dpo", "dpo", objective__name=None, optimizer__lr=0.1)
    done = command(*arguments, "--model", tmp_path / "sft/model")
    assert "Each row is a preference pair, so the objective is dpo" in done.stderr
    assert "Held-out reward accuracy: 0.0000 before" in done.stdout
    log = log_of(tmp_path / "dpo")
    assert log[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)

    def stock(out):
        model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / out / "model")
        return np.array([answer_log_probs(model, pair) for pair in preferences.pairs(7, seed=1)])

    rewards = 0.1 * (stock("dpo") - stock("sft"))
    margins = rewards[:, 0] - rewards[:, 1]
    wanted = {"loss": np.logaddexp(0, -margins).mean(), "reward_accuracy": (margins > 0).mean()}
    wanted |= {
        "reward_margin": margins.mean(),
        "chosen_reward": rewards[:, 0].mean(),
        "rejected_reward": rewards[:, 1].mean(),
    }
    assert {key: log[-1][f"eval_{key}"] for key in wanted} == pytest.approx(wanted, abs=2e-5)

    evaluate = "eval", "--data", tmp_path / "dpo-held-out.jsonl", "--json", "--set=precision.name=32-true"
    shutil.copytree(tmp_path / "dpo/model", tmp_path / "alone")
    for given in (
        ["dpo"],
        ["dpo/model"],
        ["alone", "--set=objective.name=dpo", f"--set=objective.reference={tmp_path / 'sft'}"],
    ):
        found = command(*evaluate, "--model", tmp_path / given[0], *given[1:])
        assert {key: found[key] for key in wanted} == pytest.approx(wanted, abs=2e-5)
    assert "its own reference" in command(*evaluate[:3], "--model", tmp_path / "alone").stderr

    train("sft", "sft", **LORA, optimizer__lr=0.3, train__steps=5)
    assert "has changed since the run began" in command(*evaluate, "--model", tmp_path / "dpo", status=2).stderr


def test_a_named_reference_is_gone_before_the_model_is_loaded(train, models, tmp_path, monkeypatch):
    load = Pretrained.load
    loaded = []

    def noting(pretrained):
        gc.collect()
        assert all(model() is None for model in loaded)
        model = load(pretrained)
        loaded.append(weakref.ref(model))
        return model

    monkeypatch.setattr(Pretrained, "load", noting)
    train("run", "dpo", objective__reference=models / "teacher", train__steps=1)
    assert len(loaded) == 2
    assert abs(log_of(tmp_path / "run")[0]["chosen_reward"]) > 0.1
    assert "the reference's weights" in train("run", "dpo", status=2, train__steps=2).stderr


def test_eval_repeats_a_runs_own_figures_unless_its_reference_has_changed(command, train, tmp_path):
    reference = tiny.save(tmp_path / "reference", "llama")
    rows = [row | {"label": int(row["label"])} for row in preferences.labelled_answers(12, seed=3)]
    held_out = tiny.write_rows(tmp_path / "numbers.jsonl", rows)
    train("run", "kto", objective__reference=reference, objective__beta=0.01, data__eval=held_out, train__steps=1)
    arguments = "eval", "--model", tmp_path / "run", "--data", held_out, "--set=precision.name=32-true"
    found = command(*arguments, "--json")
    for key in ("loss", "kl", "reward_margin"):
        assert found[key] == pytest.approx(log_of(tmp_path / "run")[-1][f"eval_{key}"], rel=1e-4)
    tiny.save(reference, "llama", initializer_range=0.1)
    assert "has changed since the run began" in command(*arguments, status=2).stderr


def test_data_shows_piped_pairs_and_counts_the_equal_ones(command, models, tmp_path):
    rows = [{"prompt": "why", "chosen": "so", "rejected": answer} for answer in ("[red]no", "so")]
    text = tiny.write_rows(tmp_path / "pairs.jsonl", rows).read_text()
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=(text,), daemon=True).start()
    shown = command("data", "--model", models / "mistral", "--data", tmp_path / "pipe").stdout
    assert shown.count("why") == 1
    assert re.search(r"Chosen.*\n⟦so<end>⟧\s+Rejected.*\n⟦\[red\]no<end>⟧", shown)
    assert "dropped  1, with two equal answers (first: line 2)" in shown


def test_early_stopping_wants_an_accuracy_to_rise():
    manager = types.SimpleNamespace(agreed=lambda key: values.pop(0))
    for key, fires in (("eval_reward_accuracy", [False, False, True]), ("eval_loss", [False, True, False])):
        values = [0.5, 0.6, 0.4]
        trigger = NoImprovement(key, 1)
        assert [trigger(manager) for _ in range(3)] == fires


@pytest.mark.parametrize("method", [LORA, slow({}), slow(LORA | JAX)], ids=describe)
def test_a_classifier_gives_its_metrics_and_the_same_answers_in_transformers(command, train, tmp_path, method):
    train(
        "run", "classify", **method, checkpoint__every=2, checkpoint__keep="all", optimizer__lr=0.2 if method else 0.01
    )
    command("export", tmp_path / "run", "--to=merged", "--step=4", "--out", tmp_path / "merged")
    assert str(tmp_path.parent) not in (tmp_path / "merged/README.md").read_text()
    rows = preferences.labelled_texts(40, seed=2)
    data = tiny.write_rows(tmp_path / "test.jsonl", rows)
    found = command("eval", "--model", tmp_path / "run", "--data", data, "--json", precision__name="32-true")

    classify = transformers.pipeline("text-classification", str(tmp_path / "merged"), top_k=None, batch_size=8)
    answers = classify([row["text"] for row in rows])
    labels = [row["label"] for row in rows]
    predicted = [scores[0]["label"] for scores in answers]
    chances = [
        next(s["score"] for s in scores if s["label"] == label) for scores, label in zip(answers, labels, strict=True)
    ]
    assert 0 < accuracy_score(labels, predicted) < 1
    assert found["accuracy"] == pytest.approx(accuracy_score(labels, predicted))
    assert found["macro_f1"] == pytest.approx(f1_score(labels, predicted, average="macro"))
    assert found["loss"] == pytest.approx(-np.log(chances).mean(), rel=1e-4)


def test_a_reward_adapter_gives_the_same_scores_in_peft(command, train, tmp_path):
    train("run", "reward", **LORA)
    folder = tmp_path / "run/model"
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def score(pair, side):
        chat = [{"role": "user", "content": pair["prompt"]}, {"role": "assistant", "content": pair[side]}]
        return model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()

    found = command(
        "eval", "--model", folder, "--data", tmp_path / "reward-held-out.jsonl", "--json", precision__name="32-true"
    )
    for side in ("chosen", "rejected"):
        wanted = np.mean([score(pair, side) for pair in preferences.pairs(7, seed=1)])
        assert found[f"{side}_reward"] == pytest.approx(wanted, rel=1e-4)
        assert log_of(tmp_path / "run")[-1][f"eval_{side}_reward"] == pytest.approx(wanted, rel=1e-4)
    chats = preferences.write(tmp_path / "chats.jsonl", "sft", 2)
    assert "needs a language model" in command("eval", "--model", folder, "--data", chats, status=2).stderr


def test_default_learning_rates_and_another_objective_in_the_same_folder(train, tmp_path):
    defaults = {"optimizer__name": None, "optimizer__lr": None, "train__steps": 1, "data__eval": None}
    for out, method, lr in (("adapter", LORA, 1e-5), ("full", {}, 1e-6)):
        train(out, "simpo", **defaults, **method)
        assert log_of(tmp_path / out)[0]["lr"] == pytest.approx(lr)
    assert "objective.name" in train("full", "orpo", status=2, **defaults).stderr
    train("full", "simpo", **defaults | {"objective__name": None, "train__steps": 2})
    assert json.loads((tmp_path / "full/plan.json").read_text())["objective"]["name"] == "simpo"


def test_a_teacher_is_checked_and_counted(command, train, models):
    other = tiny.save(models / "other", "llama")
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(other)
    errors = train("run", "distill", model="other", status=2).stderr
    assert "objective.teacher has another tokenizer than the model" in errors
    short = tiny.save(models / "short", "gpt2", max_position_embeddings=24)
    assert "has only 24 positions" in train("run", "distill", objective__teacher=short, status=2).stderr
    assert "has only 24 positions" in train("run", "dpo", objective__reference=short, status=2).stderr
    assert "teacher_quant cannot be 'nf5'" in train("run", "distill", objective__teacher_quant="nf5", status=2).stderr

    settings = {"objective__name": "distill", "objective__teacher": models / "teacher", "precision__name": "32-true"}
    memory = command("plan", "--model", models / "mistral", "--json", **settings)["bytes_per_device"]
    teacher = transformers.AutoModelForCausalLM.from_pretrained(models / "teacher")
    assert memory["teacher"] == 4 * teacher.num_parameters()
    assert memory.pop("total") == pytest.approx(sum(memory.values()), abs=len(memory))


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_the_guides_objective_and_row_format_train(command, models, tmp_path, framework):
    guide = (Path(__file__).parent.parent / "docs/plugins.md").read_text("utf-8").partition("## An objective")[2]
    objective, _, row_format = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)[:3]
    assert len(objective.splitlines()) <= 30
    plugin = types.ModuleType("guide")
    exec(objective + row_format + "MESHWRIGHT_API = 1", vars(plugin))

    rows = [{"prompt": "q", "answer_a": "yes", "answer_b": "not at all", "winner": winner} for winner in "abb"]
    arguments = "train", "--model", models / "mistral", "--out", tmp_path / "run", "--framework", framework, "--data"
    settings = SETTINGS | {"objective__name": "short-dpo", "objective__alpha": 0.1}
    with installed(plugin):
        draw = tiny.write_rows(tmp_path / "draw.jsonl", [*rows, rows[0] | {"winner": "none"}])
        assert "line 4: winner should be a or b" in command(*arguments, draw, status=2, **settings).stderr
        command(*arguments, tiny.write_rows(tmp_path / "duels.jsonl", rows), **settings)
    log = log_of(tmp_path / "run")
    assert log[0]["loss"] == pytest.approx(np.logaddexp(0, [0.7, -0.7, -0.7]).mean(), rel=1e-5)
    assert log[0]["reward_accuracy"] == pytest.approx(2 / 3)
