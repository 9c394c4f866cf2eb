"""The rewards of an online objective, the prompts that they get, and how their failures end a run."""

import json

import psutil
import pytest
import torch
import transformers

import rewarded
import tiny
from choosing import slow
from commands import log_of
from rewarded import lines_of

pytestmark = pytest.mark.usefixtures("forked_workers")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return rewarded.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(command, model, tmp_path):
    def run(*flags, out="out", status=0, **settings):
        return command(*rewarded.arguments(model, tmp_path, out, **settings), *flags, status=status)

    return run


def said(result):
    return " ".join(result.stderr.split())


FAULTS = {
    "1 / 0": "ZeroDivisionError: division by zero, at line 9",
    "re.fullmatch('(a+)+', 'a' * 99 + 'b')": "it hangs for objective.reward_seconds = 1, at line 9",
    "float('nan')": "it gives no finite number",
    "os._exit(7)": "its process ended with status 7",
}
FAULTY = """
import os, re, subprocess

def even(prompts, completion_ids, trainer_state, **others):
    print("A reward function may print.")
    rewards = [sum(ids) % 7 for ids in completion_ids]
    for index, prompt in enumerate(prompts):
        if prompt[0]["content"].endswith("4"):
            rewards[index] = {}
    return rewards
"""


@pytest.mark.parametrize(
    ("fault", "settings"),
    [*((fault, {}) for fault in FAULTS), ("1 / 0", {"executor__workers": 2}), slow("1 / 0", {"framework": "jax"})],
    ids=str,
)
def test_a_reward_that_fails_stops_the_run_with_its_row_and_loses_no_step(train, tmp_path, fault, settings):
    settings = settings | {"data__shuffle": False, "train__steps": 2, "objective__reward_seconds": 1}
    (tmp_path / "rewards.py").write_text(FAULTY.format(fault))
    errors = said(train(status=2, **settings))
    assert f"The reward even fails on the answers to {tmp_path}/prompts.jsonl, line 5: {FAULTS[fault]}" in errors
    assert "Traceback" not in errors
    assert [folder.name for folder in (tmp_path / "out" / "checkpoints").glob("step-*")] == ["step-1"]
    assert not [child for child in psutil.Process().children(True) if "rewards.worker" in " ".join(child.cmdline())]

    (tmp_path / "rewards.py").write_text(FAULTY.format("0.5"))
    assert train("--json", **settings)["steps"] == 2
    assert [line["step"] for line in log_of(tmp_path / "out")] == [1, 2]


TRL_STYLE = """
import asyncio, json, pathlib
import numpy as np

async def judged(prompts, completions, tests, label, trainer_state, log_metric, log_extra, **kwargs):
    await asyncio.sleep(0)
    seen = [prompts[0], completions[0], tests[0], label[0], sorted(kwargs)]
    seen += [trainer_state.global_step, trainer_state.max_steps]
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(seen))
    tests[0].clear()
    assert tests[1]
    log_metric("passed", 0.25)
    log_extra("verdict", ["fine"] * len(prompts))
    return np.arange(len(prompts)) % 2 == 0
"""


def test_a_function_gets_trls_arguments_and_built_in_rewards_are_added(train, tmp_path):
    (tmp_path / "judge.py").write_text(TRL_STYLE)
    examples = [{"question": "What is 3 + 4?", "answer": 7, "tests": [{"a": 1}], "label": 0, "weight": 0.3}]
    rewards = [f"{tmp_path}/judge.py:judged", "final_number", {"pattern": "[0-9]", "weight": 2}, {"max_tokens": 4}]
    train(examples=examples, objective__rewards=rewards, objective__samples=32, train__steps=2)
    prompt, completion, *others = json.loads((tmp_path / "seen.json").read_text())
    assert (prompt, type(completion)) == ("What is 3 + 4?", str)
    assert others == [[{"a": 1}], 0, ["answer", "completion_ids", "expected", "question", "weight"], 1, 2]

    line = log_of(tmp_path / "out")[0]
    means = [line[f"rewards/{name}"] for name in ("judged", "final_number", "pattern", "max_tokens")]
    assert line["reward"] == pytest.approx(sum(means) + means[2])
    assert (means[0], line["logged/passed"]) == (0.5, 0.25)
    assert means[3] < 0 < means[2]
    for sample in lines_of(tmp_path / "out" / "rollouts.jsonl"):
        assert sample["rewards"]["pattern"] == any(letter in "0123456789" for letter in sample["answer"])
        assert sample["finish"] == "stop" or sample["rewards"]["max_tokens"] == -1
        assert (sample["expected"], sample["extra"]) == ("7", {"verdict": "fine"})


@pytest.mark.parametrize("settings", [{}, slow({"framework": "jax"}), slow({"executor__workers": 2})], ids=str)
def test_a_reward_model_gives_transformers_scores(train, tmp_path, settings):
    torch.manual_seed(0)
    config = tiny.config("llama", num_labels=1, pad_token_id=1)
    scorer = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<start>", "<s>"))
    scorer.save_pretrained(tmp_path / "scorer")
    tokenizer.save_pretrained(tmp_path / "scorer")
    train(objective__rewards=[{"model": str(tmp_path / "scorer")}], train__steps=2, **settings)
    samples = lines_of(tmp_path / "out" / "rollouts.jsonl")
    assert len(samples) == 8
    for sample in samples:
        chat = [{"role": "user", "content": sample["prompt"]}, {"role": "assistant", "content": sample["answer"]}]
        wanted = scorer(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        assert sample["reward"] == pytest.approx(wanted, abs=1e-4)


def test_the_held_out_reward_picks_the_best_step_and_eval_gives_it_again(train, command, tmp_path):
    examples = [{"messages": [*row["prompt"], {"role": "assistant", "content": "7"}]} for row in rewarded.rows(30)]
    settings = {"objective__rewards": [{"pattern": "[a-z]"}, "final_number"], "data__held_out": 0.4}
    result = train("--json", examples=examples, **settings, checkpoint__best="reward", generate__temperature=0.9)
    rewards = [line["eval_reward"] for line in log_of(tmp_path / "out")]
    assert result["eval_reward"] == max(rewards) == -result["eval_loss"]
    run = f"--model={tmp_path / 'out'}"
    again = command("eval", run, "--json", data__train=tmp_path / "prompts.jsonl", data__held_out=0.4)
    assert (again["reward"], again["examples"]) == (result["eval_reward"], 12)


def test_a_runs_folder_alone_runs_no_code_and_a_resume_compares_the_sampling(train, command, tmp_path):
    train(train__steps=1)
    assert "differs in generate.top_p" in said(train(status=2, generate__top_p=0.5))
    assert "differs in the rewards" in said(train(status=2, objective__rewards=f"{tmp_path}/rewards.py:partial"))
    train(generate__batch_size=5, objective__reward_seconds=9, train__steps=2)
    (tmp_path / "rewards.py").write_text("raise SystemExit('This must not run.')")
    errors = said(command("eval", f"--model={tmp_path / 'out'}", f"--data={tmp_path / 'prompts.jsonl'}", status=2))
    assert "only run if a plan names it" in errors


def test_data_shows_the_prompts_and_drops_the_long_ones(command, model, tmp_path):
    rows = [{"prompt": "ab" * length, "solution": [length]} for length in (1, 2, 90, 400)]
    data = ["data", f"--model={model}", f"--data={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"]
    settings = {"objective__name": "grpo", "data__longest": 64, "data__shuffle": False, "generate__system": "Hi"}
    items = command(*data, "--json", **settings)
    assert [item["columns"] for item in items] == rows[:2]
    text = tiny.tokenizer().decode(items[0]["input_ids"])
    assert text == "<start>system\nHi<end>\n<start>user\nab<end>\n<start>assistant\n"
    shown = command(*data, **settings)
    assert "For the rewards, solution = [1]" in shown.stdout
    assert "no room for an answer within data.seq_len = 64: 1 of 3 rows" in said(shown)
    assert "fill the model's context, and are left out: line 4" in said(shown)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"objective__epsilon_high": 0.28}, "objective.epsilon_high would do nothing"),
        ({"objective__rewards": None}, "grpo needs a reward"),
        ({"objective__rewards": "exact_mach"}, "exact_match"),
        ({"objective__rewards": [{"pattern": "("}]}, "regular expression"),
        ({"objective__rewards": [{"pattern": "a", "max_tokens": 3}]}, "exactly one of"),
        ({"objective__rewards": [{"max_tokens": 12}]}, "would always be 0"),
        ({"objective__rewards": "final_number"}, "no row has one"),
        ({"objective__rewards": "nowhere.py:right"}, "does not exist"),
        ({"examples": [{"prompt": "Hello"}]}, "missing a required argument: 'kind'"),
        ({"generate__temperature": 0}, "Greedy decoding"),
        ({"objective__samples": 1}, "objective.samples"),
        ({"objective__name": None, "objective__rewards": None, "objective__samples": None}, 'name = "grpo"'),
    ],
    ids=str,
)
def test_a_mistake_is_refused_before_a_step(train, tmp_path, settings, words):
    assert words in said(train(status=2, **settings))
    assert not (tmp_path / "out").exists()
