"""What this package registers."""

from collections.abc import Iterator
from functools import partial

from meshwright import hookimpl
from meshwright.descriptions import Command, Kernel, Section, Transform
from meshwright_kernels_gpu import support

MESHWRIGHT_API = 1


@hookimpl
def meshwright_kernels() -> Iterator[Kernel]:
    for framework in ("torch", "jax"):
        module = "entries.torch" if framework == "torch" else "entries"
        kernel = partial(Kernel, frameworks=(framework,), priority=50, checked=True)
        for op in (*support.OPS, *support.INNER_OPS):
            yield kernel(
                "triton",
                f"meshwright_kernels_gpu.{module}:{op}",
                op=op,
                requires=(framework, "triton"),
                unavailable=partial(support.triton_obstacle, framework),
                declines=support.triton_declines,
            )
        for name, (op, frameworks) in support.VENDORS.items():
            if framework in frameworks:
                yield kernel(
                    name,
                    f"meshwright_kernels_gpu.vendor.{framework}:{op}",
                    op=op,
                    requires=(framework, "triton") if name == "cutlass" else (framework,),
                    unavailable=support.vendor_obstacle,
                    declines=support.vendor_declines,
                )


@hookimpl
def meshwright_sections() -> Iterator[Section]:
    yield Section("triton", "meshwright_kernels_gpu.options:TritonOptions", optional=True, affects_result=False)


@hookimpl
def meshwright_transforms() -> Iterator[Transform]:
    yield Transform("tiles", "meshwright_kernels_gpu.options:apply_settings", stage="kernels", section="triton")


@hookimpl
def meshwright_commands() -> Iterator[Command]:
    summary = "check and time the Triton kernels."
    yield Command("bench kernels gpu", "meshwright_kernels_gpu.bench:kernels", summary=summary, rank=lambda: 1)
