"""The root command. Subcommands come from plugins, and only the one that runs is imported."""

import io
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from meshwright import __version__
from meshwright.errors import MeshwrightError, UsageError, suggest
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
        found: dict[str, list[str]] = {}
        for entry in registry().entries("commands"):
            if entry.description.name.startswith(self.prefix):
                word, _, rest = entry.description.name.removeprefix(self.prefix).partition(" ")
                found.setdefault(word, []).append(f"{rest}: " * bool(rest) + entry.description.summary)
        return {word: " ".join(found[word]) for word in sorted(found)}

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args or (args[0].startswith("-") and args[0] not in ctx.help_option_names):
            commands = [entry.description for entry in registry().entries("commands") if entry.description.rank]
            if own := [each for each in commands if each.name.rpartition(" ")[0] + " " == self.prefix]:
                args = [max(own, key=lambda each: each.rank()).name.removeprefix(self.prefix), *args]
        return super().parse_args(ctx, args)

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
        raise registry().uninstalled("commands", name, f"`meshwright {name}`") or registry().missing(
            name, f"There is no command {name!r}. {suggest(cmd_name, self.summaries())}"
        )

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


class _StandardError(logging.Handler):
    """Looks the stream up for each record, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print("Warning: " * (record.levelno >= logging.WARNING) + redacted(record.getMessage()), file=sys.stderr)


@contextmanager
def logging_to_stderr(level: int) -> Iterator[None]:
    """Print Meshwright's messages, as a command or its worker does."""
    logger = logging.getLogger("meshwright")
    former = logger.handlers, logger.propagate
    logger.handlers = [_StandardError()]
    logger.propagate = False
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.handlers, logger.propagate = former


@click.group(cls=_PluginGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="meshwright-core")
@click.pass_context
def main(ctx: click.Context) -> None:
    """Scale transformer training in PyTorch and JAX from one plan."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Users' text, in a terminal that lacks its letters.
    ctx.with_resource(logging_to_stderr(logging.INFO))
