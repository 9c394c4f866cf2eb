"""The root command. Subcommands come from plugins, and only the one that runs is imported."""

import atexit
import gc
import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from meshwright import __version__
from meshwright.errors import MeshwrightError, UsageError, suggest
from meshwright.files.facts import remembering_facts
from meshwright.installing import explain_import
from meshwright.redaction import redacted
from meshwright.registry import registry

__all__ = ["logging_to_stderr"]


class _PluginGroup(click.Group):
    """The registered commands whose names start with `prefix`."""

    def __init__(self, *args: Any, prefix: str = "", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prefix = prefix

    def summaries(self) -> dict[str, str]:
        """By the next word of a command's name, its summary, or those of all commands in that group."""
        by_word: dict[str, list[str]] = {}
        for entry in registry().entries("commands"):
            command = entry.description
            if command.name.startswith(self.prefix):
                word, _, subcommand = command.name.removeprefix(self.prefix).partition(" ")
                text = f"{subcommand}: {command.summary}" if subcommand else command.summary
                by_word.setdefault(word, []).append(text)
        return {word: " ".join(by_word[word]) for word in sorted(by_word)}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        lacks_command = not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names)
        if lacks_command:
            args = [*self._default_command(), *args]
        return super().parse_args(ctx, args)

    def _default_command(self) -> list[str]:
        """The word of this group's command of highest rank, or nothing if none has a rank."""
        ranked = [entry.description for entry in registry().entries("commands") if entry.description.rank]
        in_group = [command for command in ranked if command.name.rpartition(" ")[0] + " " == self.prefix]
        if not in_group:
            return []
        best = max(in_group, key=lambda command: command.rank())
        return [best.name.removeprefix(self.prefix)]

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.summaries())

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self.summaries().items()))

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = self.prefix + cmd_name
        if name in registry().names("commands"):
            command: click.Command = registry().find("commands", name).load()
            return command
        if cmd_name in self.summaries():
            return _PluginGroup(cmd_name, prefix=f"{name} ")
        if ctx.resilient_parsing:
            return None
        if error := registry().uninstalled("commands", name, f"`meshwright {name}`"):
            raise error
        raise registry().missing(name, f"There is no command {name!r}. {suggest(cmd_name, self.summaries())}")

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except MeshwrightError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(2 if isinstance(error, UsageError) else 1)
        except ModuleNotFoundError as error:
            if (message := explain_import(error)) is None:
                raise
            click.echo(f"Error: {message}", err=True)
            ctx.exit(2)


class _StderrHandler(logging.Handler):
    """Looks the stream up for each record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redacted(record.getMessage()), file=sys.stderr)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    """A context in which Meshwright's log goes to stderr, without secrets, as in a command or its worker.

    Args:
        level: The lowest level to print, such as `logging.INFO`.
    """
    logger = logging.getLogger("meshwright")
    former_handlers = logger.handlers
    former_propagate = logger.propagate
    logger.handlers = [_StderrHandler()]
    logger.propagate = False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers = former_handlers
        logger.propagate = former_propagate


@contextmanager
def _sparing_old_objects() -> Iterator[None]:
    """Imports make a million objects that live on. Python would scan them over and over, and again at exit."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 100 * old)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
        atexit.register(gc.freeze)


@click.group(cls=_PluginGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="meshwright-core")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Scale transformer training in PyTorch and JAX from one plan."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text, in a terminal that lacks its letters.
    ctx.with_resource(logging_to_stderr(logging.INFO))
    ctx.with_resource(remembering_facts())
    ctx.with_resource(_sparing_old_objects())
