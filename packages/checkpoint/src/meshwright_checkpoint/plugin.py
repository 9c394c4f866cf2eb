"""What this package registers."""

from collections.abc import Iterator

from meshwright import hookimpl
from meshwright.descriptions import Command, Scheme, Section

MESHWRIGHT_API = 1


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("checkpoint", "meshwright_checkpoint.options:CheckpointOptions", affects_result=False)


@hookimpl
def meshwright_storages() -> Iterator[Scheme]:
    yield Scheme("file", "meshwright_checkpoint.storage.local:LocalStorage")
    yield Scheme("fsspec", "meshwright_checkpoint.storage.remote:FsspecStorage")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("checkpoint list", "meshwright_checkpoint.commands:list_steps", summary="show a run's steps.")
    yield Command("checkpoint verify", "meshwright_checkpoint.commands:verify", summary="check every byte.")
    yield Command("bench checkpoint", "meshwright_checkpoint.bench:checkpoint", summary="time saving and loading.")
