"""What this package registers."""

from collections.abc import Iterator
from functools import partial

from meshwright import hookimpl
from meshwright.descriptions import Command, Kernel
from meshwright_kernels_cpu import library, support

MESHWRIGHT_API = 1


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for framework, ops in support.OPS.items():
        module = "entries" if framework == "numpy" else f"entries.{framework}"
        for op in ops:
            yield Kernel(
                "cpu",
                f"meshwright_kernels_cpu.{module}:{op}",
                op=op,
                frameworks=(framework,),
                priority=30,
                requires=(framework,),
                unavailable=partial(library.obstacle, framework),
                declines=support.cpu_declines,
            )


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    summary = "check and time the CPU kernels."
    yield Command("bench kernels cpu", "meshwright_kernels_cpu.bench:kernels", summary=summary, rank=lambda: 0)
