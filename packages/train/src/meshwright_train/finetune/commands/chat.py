"""`meshwright chat`: a conversation with a model in the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import click

from meshwright import Plan, Run, UsageError
from meshwright.cli.plan_flags import plan_flags
from meshwright.runtime.heartbeats import is_supervised
from meshwright_layers import Pretrained, stream
from meshwright_layers.generation import ContextError, Delta, sampling_settings
from meshwright_train.finetune.commands.answers import printable
from meshwright_train.finetune.commands.results import with_trained_model
from meshwright_train.finetune.commands.workers import on_workers
from meshwright_train.finetune.data.records import Message
from meshwright_train.finetune.data.templates import read_template
from meshwright_train.finetune.out_of_memory import explaining_out_of_memory

_MAX_NEW_TOKENS = 1024
_FILTERS = ("top_k", "top_p", "min_p")
# Keys of a generation_config.json that are not followed, each with the value at which it does nothing.
_UNFOLLOWED = {"num_beams": 1, "no_repeat_ngram_size": 0, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_HELP = "/clear begins anew, and /exit or Ctrl-D leaves. Ctrl-C ends an answer. A last backslash continues a line."
_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags(None)
@click.option("--system", metavar="TEXT", help="The system message. Default: the one that the model was tuned with.")
@click.option("--max-new-tokens", type=int, metavar="N", help=f"Default: {_MAX_NEW_TOKENS}.")
@click.option("--temperature", type=float, help="0 is greedy. Default: as in the model's generation_config.json.")
@click.option("--top-k", type=int, metavar="K", help="Sample from the K likeliest tokens.")
@click.option("--top-p", type=float, metavar="P", help="Nucleus sampling: from the likeliest tokens that sum to P.")
def chat(plan: Plan, **flags: Any) -> None:
    """Talk to a model, which remembers the conversation, and samples as its generation_config.json says.

    Each line of standard input is a message. Without --model it takes the plan's result, if there is one. --model also
    takes a run's folder or a kept step.
    """
    plan = plan.replace({f"generate.{key}": value for key, value in flags.items() if value is not None})
    executor = plan.section("executor")
    if executor is not None and (executor.is_remote or (executor.workers or 1) > 1):
        _log.info("A chat reads this terminal, so it runs in this process alone.")
        plan = plan.replace({"mesh": None, "sharding": None})
    with with_trained_model(plan.replace({"executor": None} if executor is not None else {})) as (plan, _):
        on_workers(_chat, plan)


def _chat(plan: Plan, run: Run) -> dict[str, Any]:
    if run.size > 1 or is_supervised():
        raise UsageError("A chat reads this terminal, so it needs one process. Start it without a launcher.")
    pretrained = Pretrained(plan, trains=False)
    settings: dict[str, Any] = _settings(pretrained) | {"chat_template": read_template(plan)}
    tuned_on_text = pretrained.prompting is not None and pretrained.prompting.form == "text"
    if tuned_on_text or plan.generate.chat is False:
        raise UsageError("This model is prompted with plain text, and has no turns. Use `meshwright generate`.")
    stream(pretrained, [{"role": "user", "content": "Hello"}], **settings)  # This checks, before the weights are read.

    with explaining_out_of_memory(pretrained.plan, training=False, generating=True):
        pretrained.load()
        history: list[Message] = []
        for text in _messages():
            if text.strip() == "/clear":
                history.clear()
            elif text.strip():
                _take_turn(pretrained, history, text, settings)
    return {}


def _settings(pretrained: Pretrained) -> dict[str, Any]:
    """The model's own sampling, for the keys that the plan and the flags leave open."""
    given: dict[str, Any] = pretrained.plan.generate.model_dump(exclude_unset=True)
    own = sampling_settings(pretrained.generation_settings)
    if given.get("temperature") == 0:
        own = {key: value for key, value in own.items() if key not in _FILTERS}
    for key, idle_value in _UNFOLLOWED.items():
        if (pretrained.generation_settings or {}).get(key) not in (None, idle_value):
            _log.warning("The model's generation_config.json sets %s, which is not followed.", key)
    return {"max_new_tokens": _MAX_NEW_TOKENS} | own | given


def _messages() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        with suppress(ImportError):
            import readline  # noqa: F401 - It gives `input` line editing and the arrow keys.
        click.echo(_HELP, err=True)
    lines: list[str] = []
    while True:
        try:
            line = input(("... " if lines else ">>> ") if is_terminal else "").removesuffix("\r")
        except EOFError:
            return
        if not lines and line.strip() in ("/exit", "/quit", "/bye"):
            return
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines = []


def _take_turn(pretrained: Pretrained, history: list[Message], text: str, settings: dict[str, Any]) -> None:
    """Print the answer, and add both messages to the history. One that cannot be answered leaves it as it was."""
    question = {"role": "user", "content": text.encode(errors="replace").decode()}
    try:
        deltas = _stream_what_fits(pretrained, history, question, settings)
    except UsageError as error:
        _log.warning("%s", error)
        return
    reply = ""
    finish = None
    with suppress(KeyboardInterrupt):
        for delta in deltas:
            reply += delta.text
            finish = delta.finish
            click.echo(printable(delta.text), nl=False, color=True)
    click.echo()
    if finish in ("length", "context"):
        _log.info("Cut off by %s.", "--max-new-tokens" if finish == "length" else "the model's context")
    history += [question, {"role": "assistant", "content": reply}]


def _stream_what_fits(
    pretrained: Pretrained, history: list[Message], question: Message, settings: dict[str, Any]
) -> Iterator[Delta]:
    """The oldest turns are forgotten until the conversation fits the context."""
    for start in range(0, len(history), 2):
        with suppress(ContextError):
            deltas = stream(pretrained, [*history[start:], question], **settings)
            break
    else:
        start = len(history)
        deltas = stream(pretrained, [question], **settings)
    if start:
        _log.info("The context is full, so the oldest %d messages are forgotten.", start)
        del history[:start]
    return deltas
