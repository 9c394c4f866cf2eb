"""Core's own plugin: the reference kernels, torchrun and the accelerators arrive through the same hooks as any."""

from collections.abc import Iterator
from pathlib import Path

from meshwright.descriptions import Candidate, Command, Kernel
from meshwright.hooks import hookimpl

MESHWRIGHT_API = 1


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    # The op `norm` is the file `_norm.py`, which is not imported until its reference is needed.
    for file in sorted(Path(__file__).parent.glob("*/_[a-z]*.py")):
        op = file.stem.removeprefix("_")
        target = f"meshwright.{file.parent.name}.{file.stem}:reference"
        yield Kernel("reference", target, op=op, frameworks=("numpy", "torch", "jax"), priority=-100, opaque=False)


@hookimpl
def meshwright_launch_environments() -> Iterator[Candidate]:
    # First, since torchrun and our own executors may run inside a scheduler's job.
    yield Candidate("torchrun", "meshwright.world:from_torchrun", priority=100)


@hookimpl
def meshwright_accelerators() -> Iterator[Candidate]:
    for name, priority in (("cpu", -100), ("mps", 10), ("cuda", 20), ("tpu", 30)):
        yield Candidate(name, f"meshwright.accelerators:{name.upper()}", priority=priority)


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("plugins", "meshwright.cli.plugins:plugins", summary="List the plugins, and whether they run here.")
