"""What this package registers."""

from collections.abc import Iterator
from functools import partial

from meshwright import hookimpl
from meshwright.descriptions import Command, Kernel, Section, Transform
from meshwright_kernels_gpu import abilities

MESHWRIGHT_API = 1


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for framework in ("torch", "jax"):
        home = "entries.torch" if framework == "torch" else "entries"
        kernel = partial(Kernel, frameworks=(framework,), priority=50, checked=True)
        for op in (*abilities.OPS, *abilities.INNER_OPS):
            yield kernel(
                "triton",
                f"meshwright_kernels_gpu.{home}:{op}",
                op=op,
                requires=(framework, "triton"),
                unavailable=partial(abilities.triton_obstacle, framework),
                declines=abilities.triton_declines,
            )
        for name, (op, frameworks) in abilities.VENDORS.items():
            if framework in frameworks:
                yield kernel(
                    name,
                    f"meshwright_kernels_gpu.vendor.{framework}:{op}",
                    op=op,
                    requires=(framework, "triton") if name == "cutlass" else (framework,),
                    unavailable=abilities.vendor_obstacle,
                    declines=abilities.vendor_declines,
                )


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("triton", "meshwright_kernels_gpu.options:TritonOptions", optional=True)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("tiles", "meshwright_kernels_gpu.options:adopt", stage="kernels", section="triton")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    summary = "check and time the Triton kernels."
    yield Command("bench kernels gpu", "meshwright_kernels_gpu.bench:kernels", summary=summary, rank=lambda: 1)
