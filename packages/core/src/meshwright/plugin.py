"""What core itself provides. It arrives through the same hooks as any other plugin."""

from collections.abc import Iterator

from meshwright.descriptions import Candidate, Command, Kernel
from meshwright.hooks import hookimpl

MESHWRIGHT_API = 1

_OPS = (
    "adapter_gradients",
    "attention",
    "gated_activation",
    "grouped_matmul",
    "linear_cross_entropy",
    "matmul",
    "norm",
    "quantized_matmul",
    "rotary",
    "decode_attention",
    "dequantize",
    "quantize",
    "scaled_matmul",
    "softmax",
)


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for op in _OPS:
        target = f"meshwright.ops._{op}:reference"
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
