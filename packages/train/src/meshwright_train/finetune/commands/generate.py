"""`meshwright generate`: a model's answers to prompts."""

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
from meshwright_layers.generation.images import locate_image
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.commands.results import with_trained_model
from meshwright_train.finetune.commands.workers import on_workers
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.out_of_memory import explaining_out_of_memory

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags(None)
@click.option("--prompt", "prompts", metavar="TEXT", multiple=True, help="A prompt. Repeat it for a batch.")
@click.option("--prompt-file", "files", type=Path, metavar="FILE", multiple=True, help="A text file, as one prompt.")
@click.option("--image", "images", metavar="FILE", multiple=True, help="An image for each prompt. Repeatable.")
@click.option("--system", metavar="TEXT", help="A system message before each prompt.")
@click.option("--chat/--no-chat", default=None, help="Default: a chat, if the model has a template.")
@click.option("--max-new-tokens", type=int, metavar="N", help="Default: 256.")
@click.option("--temperature", type=float, help="Default: 0, which is greedy, or 1 with --top-k or --top-p.")
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Nucleus sampling: from the likeliest tokens that sum to P.")
@json_flag
def generate(
    plan: Plan, prompts: tuple[str, ...], files: tuple[Path, ...], images: tuple[str, ...], as_json: bool, **flags: Any
) -> None:
    """Generate a model's answer to each prompt, and stream it.

    Without --model it takes the plan's result, if there is one. --model also takes a run's folder or a kept step.
    """
    texts = [*prompts, *map(read_text, files)]
    if not texts and plan.train.show:
        texts = [plan.train.show]
    if not texts:
        raise UsageError("There is no prompt. Pass --prompt or --prompt-file.")
    sources = [locate_image(image, Path.cwd(), "--image") for image in images]
    # They may go to workers, whose arguments are JSON and whose working folder is another.
    located = [
        str(source) if isinstance(source, Path) else image for image, source in zip(images, sources, strict=True)
    ]
    plan = plan.replace({f"generate.{key}": value for key, value in flags.items() if value is not None})
    with with_trained_model(plan) as (plan, _):
        result = on_workers(_generate, plan, arguments=(texts, located, not as_json))
    if result is None:
        return
    if as_json:
        click.echo(json.dumps(result["answers"]))
    elif not result["is_printed"]:
        for index, answer in enumerate(result["answers"]):
            click.echo(_heading(index, len(texts)) + printable(answer["text"]), color=True)


def _generate(plan: Plan, run: Run, prompts: list[str], images: list[str], may_stream: bool) -> dict[str, Any]:
    """In every process."""
    pretrained = Pretrained(plan, trains=False)
    deltas = stream(pretrained, prompts, images=images, chat_template=read_template(plan))
    streams = may_stream and run.size == 1 and not is_supervised()  # A worker's output is not the command's.
    with explaining_out_of_memory(pretrained.plan, training=False, generating=True):
        pretrained.load()
        start = time.perf_counter()
        answers = collected(_print_while_generating(deltas, len(prompts)) if streams else deltas)
    token_count = sum(len(answer.tokens) for answer in answers)
    _log.info("%d tokens in %.1f s", token_count, time.perf_counter() - start)
    for finish_reason, limit in (("length", "--max-new-tokens"), ("context", "the model's context")):
        if truncated := sum(answer.finish == finish_reason for answer in answers):
            _log.info("Cut off by %s: %d of %d.", limit, truncated, len(answers))
    with_prompts = [{"prompt": prompt, **asdict(answer)} for prompt, answer in zip(prompts, answers, strict=True)]
    return {"answers": with_prompts, "is_printed": streams}


def _print_while_generating(deltas: Iterator[Delta], prompt_count: int) -> Iterator[Delta]:
    """Passes the deltas on. The first answer that is not finished streams, and those after it wait."""
    unprinted = [_heading(index, prompt_count) for index in range(prompt_count)]
    finished = set()
    streaming = 0
    for delta in deltas:
        unprinted[delta.index] += printable(delta.text)
        if delta.finish is not None:
            unprinted[delta.index] += "\n"
            finished.add(delta.index)
        while streaming < prompt_count:
            click.echo(unprinted[streaming], nl=False, color=True)
            unprinted[streaming] = ""
            if streaming not in finished:
                break
            streaming += 1
        sys.stdout.flush()
        yield delta


def _heading(index: int, prompt_count: int) -> str:
    if prompt_count == 1:
        return ""
    blank_line = "\n" if index else ""
    return f"{blank_line}--- Answer {index + 1} ---\n"
