"""What core itself provides. It arrives through the same hooks as any other plugin."""

from collections.abc import Iterator

from meshwright.descriptions import Command, Kernel
from meshwright.hooks import hookimpl

MESHWRIGHT_API = 1

_OPS = ("attention", "gated_activation", "linear_cross_entropy", "norm", "quantized_matmul", "rotary")


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for op in _OPS:
        target = f"meshwright.ops._{op}:reference"
        yield Kernel("reference", target, op=op, frameworks=("numpy", "torch", "jax"), priority=-100)


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    yield Command("plugins", "meshwright.cli.plugins:plugins", summary="List the plugins, and whether they run here.")
