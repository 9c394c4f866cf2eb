"""A tiny model, prompts and rewards for the tests of online objectives."""

import json

import transformers

import tiny
from commands import flags

#: A random model would seldom end an answer with only one.
STOP_TOKENS = [1, *range(200, 230)]
#: `recorded` also writes down the samples, so that TRL can be given the same ones.
FUNCTIONS = """
import json, pathlib

def even(completion_ids, kind, **others):
    shares = [sum(token % 2 == 0 for token in ids) / len(ids) for ids in completion_ids]
    return [0.3 if row_kind == "flat" else share for share, row_kind in zip(shares, kind)]

def partial(completion_ids, kind, **others):
    firsts = [0 if row_kind == "flat" else ids[0] for ids, row_kind in zip(completion_ids, kind)]
    return [None if first % 3 == 0 else first % 5 for first in firsts]

def recorded(prompts, completions, completion_ids, kind, **others):
    call = {"prompts": prompts, "completions": completions, "ids": completion_ids}
    with pathlib.Path(__file__).with_name("calls.jsonl").open("a") as file:
        print(json.dumps(call), file=file)
    return even(completion_ids, kind)
"""
SETTINGS = {
    "objective__name": "grpo",
    "objective__samples": 4,
    "generate__max_new_tokens": 12,
    "precision__name": "32-true",
    "optimizer__name": "sgd",
    "optimizer__lr": 0.1,
    "data__batch_size": 3,
    "data__seq_len": 64,
    "train__steps": 4,
}


def save_model(folder, family="mistral", **changes):
    tiny.save(folder, family, initializer_range=0.1, vocab_size=268, **changes)
    transformers.GenerationConfig(eos_token_id=STOP_TOKENS).save_pretrained(folder)
    return folder


def rows(count, start=0):
    """The answers to every third one all get the same reward."""
    return [
        {"prompt": [{"role": "user", "content": f"Say {'ab ' * (n % 4)}{n}"}], "kind": "flat" if n % 3 == 1 else "even"}
        for n in range(start, start + count)
    ]


def arguments(model, folder, out, examples=None, **settings):
    """The command line of a run in `folder / out`. A setting of None is left out."""
    functions = folder / "rewards.py"
    if not functions.exists():
        functions.write_text(FUNCTIONS)
    data = tiny.write_rows(folder / "prompts.jsonl", examples or rows(7))
    given = SETTINGS | {"objective__rewards": f"{functions}:even"} | settings
    given = {key: json.dumps(value) if isinstance(value, list) else value for key, value in given.items()}
    kept = {key: value for key, value in given.items() if value is not None}
    return ["train", f"--model={model}", f"--data={data}", f"--out={folder / out}", *flags(**kept)]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
