"""Data through the commands."""

import json
import re
from pathlib import Path

import pytest

import tiny
from commands import log_of

SMALL = {"data__seq_len": 48, "data__batch_size": 4, "precision__name": "32-true"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("models") / "base", "llama")


def test_a_mixture_trains_and_its_held_out_share_is_evaluated(command, base, tmp_path):
    tiny.write_rows(tmp_path / "chats.jsonl", tiny.chats(30))
    (tmp_path / "sums.csv").write_text("Q;A\n" + "".join(f"{n}+{n}=;{2 * n}\n" for n in range(20)))
    sources = [
        {"path": "*.jsonl", "weight": 1},
        {"path": "sums.csv", "weight": 1, "columns": {"user": "q", "assistant": "a"}},
    ]
    (plan := tmp_path / "plan.json").write_text(json.dumps({"data": {"train": sources, "held_out": 0.2}, "out": "out"}))
    result = command("train", plan, "--model", base, "--json", **SMALL)
    rows = command("data", tmp_path / "out/plan.json", "--json")
    trained = sum(label != -100 for row in rows for label in row["labels"])
    assert sum(line["tokens"] for line in log_of(tmp_path / "out")) == trained
    assert command("eval", tmp_path / "out/plan.json", "--json")["loss"] == pytest.approx(result["eval_loss"])
    assert result["eval_loss"] < result["eval_loss_before"]
    assert "both set" in command("train", plan, "--model", base, data__eval=plan, data__held_out=0.1, status=2).stderr

    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert (
        command("data", "--model", base, "--data", tmp_path / "rows.json", "--json", data__shuffle=False, **SMALL)
        == rows
    )


def test_data_shows_targets_lengths_and_losses_and_no_text_drives_the_terminal(command, tmp_path, monkeypatch):
    base = tiny.save(tmp_path / "base", "llama", template=None)
    rows = [("[red]\x1b[2J:x:", "yes"), ("q", "z" * 60), ("z" * 60, "never"), ("q", "y")]
    (folder := tmp_path / "[b]").mkdir()
    tiny.write_rows(folder / "d.jsonl", [{"prompt": prompt, "completion": reply, "\x1b": 1} for prompt, reply in rows])
    held_out = tiny.write_rows(folder / "test.jsonl", tiny.chats(1))
    flags, settings = ("data", "--model", base, "--data", folder), SMALL | {"data__eval": held_out}
    result = command(*flags, "--samples", 9, **settings)
    for words in ("[red]\\x1b[2J:x:⟦yes</s>⟧", "least 3, median 16, 99% up to 66", "[b]\n  read     4\n"):
        assert words in result.stdout
    assert re.search(r"cut +1, by 14 tokens .*line 2\)\n +dropped +1, .*line 3\)", result.stdout)
    assert (result.stdout.count("Sample"), "\x1b" in result.output) == (3, False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    again = command(*flags, **settings)
    assert "\x1b[32m⟦y</s>⟧" in again.stdout
    assert again.stderr == result.stderr != ""


def test_the_examples_template_trains_tool_calls(command, base, tmp_path):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "price", "arguments": '{"of": "tea"}'}}]}
    row = {"messages": [{"role": "user", "content": "tea?"}, call], "tools": [{"name": "price"}]}
    flags = "data", "--model", base, "--data", tiny.write_rows(tmp_path / "d.jsonl", [row])
    assert "drops the name of the tool call" in command(*flags, status=2).stderr
    shown = command(*flags, data__chat_template=Path(__file__).parents[1] / "examples/chatml_with_tools.jinja").stdout
    assert '⟦<tool_call>{"name": "price", "arguments": {"of": "tea"}}</tool_call></s>⟧' in shown
