"""The kernels' suite: compares a kernel with its op's reference."""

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
    """Run `check_kernel` on the shared cases, for each op and framework that has a kernel of one name.

    Args:
        name: The kernels' name.
        ops: Only these ops. By default, all.
        frameworks: Only these frameworks. By default, NumPy and those that are installed.
        dtypes: The names of the inputs' dtypes.
        quantizer: As in `kernel_cases`.
        device: As in the plan's `device`.

    Returns:
        The cases that were declined, with the reasons. It is a failure if a kernel declines all of its op's.
    """
    frameworks = frameworks or ["numpy", *installed_frameworks()]
    kernels = [entry.description for entry in registry().entries("kernels") if entry.description.name == name]
    if ops is not None:
        kernels = [kernel for kernel in kernels if kernel.op in ops]
    pairs = [(kernel.op, framework) for kernel in kernels for framework in kernel.frameworks if framework in frameworks]
    assert pairs, f"No kernel named {name!r} is registered for these ops and frameworks. See `meshwright plugins`."
    declined = []
    for op, framework in pairs:
        reasons = []
        combinations = list(itertools.product(kernel_cases(op, quantizer), dtypes))
        for case, dtype in combinations:
            try:
                check_kernel(case, name, framework, dtype, device)
            except DeclinedError as error:
                reasons.append(f"{case}, {framework}, {dtype}: {error}")
            except Exception as error:
                error.add_note(f"In the {name} kernel on {case}, in {framework} and {dtype}.")
                raise
        assert len(reasons) < len(combinations), f"Every case of {op} was declined, such as {reasons[0]}"
        declined += reasons
    return declined


def installed_frameworks() -> list[str]:
    return [framework for framework, module in (("torch", "torch"), ("jax", "flax")) if find_spec(module)]


def check_kernel(
    case: KernelCase, implementation: str, framework: str, dtype: str = "float32", device: str = "auto"
) -> None:
    """Assert that a kernel's results and gradients equal the reference's, on one case.

    Args:
        case: The call.
        implementation: The kernel's name.
        framework: "numpy", "torch" or "jax".
        dtype: The name of the inputs' dtype, which sets the tolerance.
        device: As in the plan's `device`.
    """
    arguments = dict(case.arguments)
    for name, options in case.quantized.items():
        arguments[name] = quantize(arguments[name], **options)
    reference = find_kernel("reference", case.op, framework).load()
    op = getattr(sys.modules[reference.__module__], case.op)  # An op is in the file of its reference.
    sample = Sample(op, case.inputs, arguments, str(case))
    compare(sample, implementation, framework, dtype, device)
