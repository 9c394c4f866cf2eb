"""What this package registers."""

from collections.abc import Iterator
from functools import partial

from meshwright import hookimpl
from meshwright.accelerators import TPU
from meshwright.descriptions import Command, Kernel, Section, Transform
from meshwright_kernels_tpu import support

MESHWRIGHT_API = 1


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    kernel = partial(Kernel, frameworks=("jax",), requires=("jax",), unavailable=support.pallas_obstacle, checked=True)
    for op in support.OPS:
        module = "matmul" if op.endswith("matmul") else op
        target = f"meshwright_kernels_tpu.jax.{module}:{op}"
        # XLA fuses its own dense matmul with what surrounds it, so that one ranks above ours.
        priority = -50 if op == "matmul" else 45
        yield kernel("pallas", target, op=op, priority=priority, declines=support.pallas_declines)
    target = "meshwright_kernels_tpu.jax.splash:attention"
    yield kernel("splash", target, op="attention", priority=40, declines=support.splash_declines)


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("pallas", "meshwright_kernels_tpu.options:PallasOptions", optional=True, affects_result=False)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("blocks", "meshwright_kernels_tpu.options:apply_settings", stage="kernels", section="pallas")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    summary = "check and time the Pallas kernels."
    yield Command("bench kernels tpu", "meshwright_kernels_tpu.bench:kernels", summary=summary, rank=_rank)


def _rank() -> int:
    return 2 if TPU().count("jax") else 0
