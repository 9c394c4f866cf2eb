"""Holds a kernel to its op's reference."""

import itertools
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from meshwright.kernels.comparison import Sample, compare
from meshwright.kernels.dispatch import DeclinedError, find_kernel
from meshwright.quantized import quantize
from meshwright.registry import registry
from meshwright.testing.cases import KernelCase, kernel_cases


def check_kernels(
    name: str,
    *,
    ops: Sequence[str] | None = None,
    frameworks: Sequence[str] | None = None,
    dtypes: Sequence[str] = ("float32", "bfloat16"),
    quantizer: str | None = None,
    device: str = "auto",
) -> list[str]:
    """`check_kernel` on the shared cases, for each op and installed framework that has a kernel of this name.

    A kernel must serve some case. Those that it declines are returned, with its reasons. `quantizer` is as in
    `kernel_cases`.
    """
    wanted = frameworks or ["numpy", *frameworks_here(None)]
    kernels = [entry.description for entry in registry().entries("kernels") if entry.description.name == name]
    pairs = [(it.op, each) for it in kernels if ops is None or it.op in ops for each in it.frameworks if each in wanted]
    assert pairs, f"No kernel named {name!r} is registered for these ops and frameworks. See `meshwright plugins`."
    declined = []
    for op, framework in pairs:
        reasons = []
        trials = list(itertools.product(kernel_cases(op, quantizer), dtypes))
        for case, dtype in trials:
            try:
                check_kernel(case, name, framework, dtype, device)
            except DeclinedError as error:
                reasons.append(f"{case}, {framework}, {dtype}: {error}")
            except Exception as error:
                error.add_note(f"In the {name} kernel on {case}, in {framework} and {dtype}.")
                raise
        assert len(reasons) < len(trials), f"Every case of {op} was declined, such as {reasons[0]}"
        declined += reasons
    return declined


def frameworks_here(given: Sequence[str] | None) -> Sequence[str]:
    """Those that are given, or else those that are installed."""
    return [name for name, top in (("torch", "torch"), ("jax", "flax")) if find_spec(top)] if given is None else given


def check_kernel(
    case: KernelCase, implementation: str, framework: str, dtype: str = "float32", device: str = "auto"
) -> None:
    """Assert that a kernel's results and gradients equal the reference's, given the same inputs."""

    arguments = dict(case.arguments)
    for name, options in case.quantized.items():
        arguments[name] = quantize(arguments[name], **options)
    op_file = sys.modules[find_kernel("reference", case.op, framework).load().__module__]
    sample = Sample(getattr(op_file, case.op), case.inputs, arguments, str(case))
    compare(sample, implementation, framework, dtype, device)
