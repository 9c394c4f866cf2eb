"""`meshwright generate`."""

import json
import logging
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from meshwright import Plan, Run, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.files.text import read_text
from meshwright.runtime.heartbeats import is_supervised
from meshwright_layers import Pretrained, stream
from meshwright_layers.generation import Delta, collected
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.commands.results import with_trained_model
from meshwright_train.finetune.commands.workers import on_workers
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.out_of_memory import explaining_memory

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags(None)
@click.option("--prompt", "prompts", metavar="TEXT", multiple=True, help="Give it again for a batch.")
@click.option("--prompt-file", "files", type=Path, metavar="FILE", multiple=True, help="A text file, as one prompt.")
@click.option("--system", metavar="TEXT", help="A system message before each prompt.")
@click.option("--chat/--no-chat", default=None, help="Default: a chat, if the model has a template.")
@click.option("--max-new-tokens", type=int, metavar="N", help="Default: 256.")
@click.option("--temperature", type=float, help="Default: 0, which is greedy, or 1 with --top-k or --top-p.")
@click.option("--top-k", type=int, metavar="K", help="Draw from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Draw from the likeliest tokens that sum to P.")
@json_flag
def generate(plan: Plan, prompts: tuple[str, ...], files: tuple[Path, ...], as_json: bool, **flags: Any) -> None:
    """Print a model's answer to each prompt, as it comes.

    Without --model it takes the plan's result, if there is one. --model also takes a run's folder or a kept step.
    """
    texts = [*prompts, *map(read_text, files)] or [*filter(None, [plan.train.show])]
    if not texts:
        raise UsageError("There is no prompt. Pass --prompt or --prompt-file.")
    plan = plan.replace({f"generate.{key}": value for key, value in flags.items() if value is not None})
    with with_trained_model(plan) as plan:
        result = on_workers(_generate, plan, arguments=(texts, not as_json))
    if result is not None and as_json:
        click.echo(json.dumps(result["answers"]))
    elif result is not None and not result["is_printed"]:
        for number, answer in enumerate(result["answers"]):
            click.echo(_heading(number, len(texts)) + printable(answer["text"]), color=True)


def _generate(plan: Plan, run: Run, prompts: list[str], streams: bool) -> dict[str, Any]:
    pretrained = Pretrained(plan, trains=False)
    deltas = stream(pretrained, prompts, chat_template=read_template(plan))
    streams = streams and run.size == 1 and not is_supervised()  # A worker's output is not the command's.
    with explaining_memory(pretrained.plan, training=False, generating=True):
        pretrained.load()
        start = time.perf_counter()
        answers = collected(_printed(deltas, len(prompts)) if streams else deltas)
    count = sum(len(answer.tokens) for answer in answers)
    seconds = time.perf_counter() - start
    _log.info("%d tokens in %.1f s", count, seconds)
    for finish, limit in (("length", "--max-new-tokens"), ("context", "the model's context")):
        if cut := sum(answer.finish == finish for answer in answers):
            _log.info("Cut off by %s: %d of %d.", limit, cut, len(answers))
    rows = [{"prompt": prompt, **asdict(answer)} for prompt, answer in zip(prompts, answers, strict=True)]
    return {"answers": rows, "is_printed": streams}


def _printed(deltas: Iterator[Delta], count: int) -> Iterator[Delta]:
    """The first answer that is not finished streams, and those after it wait."""
    waiting = [_heading(number, count) for number in range(count)]
    ended = set()
    current = 0
    for delta in deltas:
        waiting[delta.index] += printable(delta.text) + "\n" * (delta.finish is not None)
        ended |= {delta.index} if delta.finish else set()
        while current < count:
            click.echo(waiting[current], nl=False, color=True)
            waiting[current] = ""
            if current not in ended:
                break
            current += 1
        sys.stdout.flush()
        yield delta


def _heading(number: int, count: int) -> str:
    return "" if count == 1 else "\n" * bool(number) + f"--- Answer {number + 1} ---\n"
