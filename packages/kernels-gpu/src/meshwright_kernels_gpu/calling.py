"""`triton_call`: a user's own Triton kernel, from either framework."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any

from meshwright import UsageError, namespace
from meshwright.accelerators import interpreting
from meshwright.arrays import Array, framework_of
from meshwright.errors import suggest
from meshwright_kernels_gpu.launching import Launch, Output, backend, innermost, is_constant, mode

_OPTIONS = ("num_warps", "num_stages", "num_ctas", "enable_fp_fusion")
# The parameters of jax-triton's own function, among which a kernel's keywords travel.
_RESERVED = {"kernel", "name", "debug", "out_shape", "compute_capability", "zeroed_outputs"}
_LARGEST_GRID = (2**31 - 1, 2**16 - 1, 2**16 - 1)

Grid = int | Sequence[int]


def triton_call(
    kernel: Any, /, *inputs: Any, outputs: Any, grid: Grid | Callable[[dict[str, Any]], Grid], **keywords: Any
) -> Any:
    """Run a `triton.jit` kernel on torch tensors or on JAX arrays, and return its outputs. They have no gradient.

    Args:
        kernel: The kernel. Its parameters are the inputs, then the outputs, then the keywords.
        inputs: Arrays, which it sees contiguous, and numbers.
        outputs: An `Output`, or an array that has the wanted shape and dtype, or a list of those.
        grid: Up to three numbers of programs, or a function that gives them from a dictionary with the keywords.
        keywords: The kernel's other arguments, and Triton's `num_warps`, `num_stages`, `num_ctas` and
            `enable_fp_fusion`. In JAX each value compiles a kernel of its own, so pass what varies as an input.

    Returns:
        The output, or a tuple of them if `outputs` is a list.

    Raises:
        UsageError: The arguments do not fit the kernel's parameters, or the arrays are not on one GPU.
    """
    if not hasattr(kernel, "arg_names"):
        raise UsageError(f"triton_call needs a function decorated with triton.jit, and this is {kernel!r}.")
    has_one_output = isinstance(outputs, Output) or not isinstance(outputs, list | tuple)
    if has_one_output:
        outputs = [outputs]
    output_specs = [_as_output(output) for output in outputs]
    checked_grid = (lambda arguments: _as_grid(grid(arguments))) if callable(grid) else _as_grid(grid)
    call = Launch(kernel, inputs, output_specs, checked_grid, keywords)
    _check_arguments(call)
    call.keywords.update(_defaults(call))
    first = _first_array(call)
    results = backend(framework_of(first)).run(call, first)
    return results[0] if has_one_output else tuple(results)


def _as_output(output: Any) -> Output:
    if not (hasattr(output, "shape") and hasattr(output, "dtype")):
        raise UsageError(f"Each of the outputs must be an Output(shape, dtype) or an array, not {output!r}.")
    return Output(tuple(output.shape), output.dtype, getattr(output, "zeroed", False))


def _as_grid(grid: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid if isinstance(grid, list | tuple) else [grid]))
    except TypeError:
        sizes = ()
    is_in_range = all(0 <= size <= limit for size, limit in zip(sizes, _LARGEST_GRID, strict=False))
    if not 0 < len(sizes) <= 3 or not is_in_range:
        raise UsageError(f"The grid must be one to three whole numbers, of at most {_LARGEST_GRID}, not {grid!r}.")
    return sizes


def _check_arguments(call: Launch) -> None:
    parameters = inspect.signature(innermost(call.kernel).fn).parameters
    names = list(parameters)
    count = len(call.inputs) + len(call.outputs)
    given = f"{call.name}({', '.join(names)}) was given {len(call.inputs)} input(s) and {len(call.outputs)} output(s)"
    if count > len(names) or any(name in call.keywords or is_constant(parameters[name]) for name in names[:count]):
        raise UsageError(f"{given}, which is too many. They fill its first parameters; give constants by keyword.")
    for name in call.keywords:
        if name not in (*names, *_OPTIONS):
            raise UsageError(f"{call.name} has no parameter {name!r}. {suggest(name, [*names[count:], *_OPTIONS])}")
        if name in _RESERVED:
            raise UsageError(f"A parameter called {name!r} cannot be passed from JAX. Rename it in {call.name}.")
        if getattr(call.keywords[name], "ndim", 0):
            raise UsageError(f"{name} is an array. Pass it among the inputs, before the outputs.")
    if missing := [name for name, value in _defaults(call).items() if value is inspect.Parameter.empty]:
        raise UsageError(f"{given}, and nothing for {', '.join(missing)}. Give those by keyword.")


def _defaults(call: Launch) -> dict[str, Any]:
    """The defaults of the parameters that no argument, autotuner or heuristic sets. jax-triton applies none itself."""
    kernel = call.kernel
    taken = set(call.keywords)
    while kernel is not innermost(kernel):
        if hasattr(kernel, "configs"):
            taken.update(key for config in kernel.configs for key in config.kwargs)
        else:
            taken.update(kernel.values)
        kernel = kernel.fn
    parameters = list(inspect.signature(kernel.fn).parameters.items())
    keyword_parameters = parameters[len(call.inputs) + len(call.outputs) :]
    return {name: parameter.default for name, parameter in keyword_parameters if name not in taken}


def _first_array(call: Launch) -> Array:
    """The first array among the inputs, after a check that all are on one device that can run the kernel."""
    arrays = [x for x in call.inputs if not isinstance(x, bool | int | float)]
    frameworks = sorted(set(map(framework_of, arrays)))
    if frameworks not in (["torch"], ["jax"]):
        given = " and ".join(frameworks) or "no"
        raise UsageError(f"{call.name} was given {given} arrays. Its inputs must hold torch tensors, or JAX arrays.")
    xp = namespace(arrays[0])
    devices = sorted({str(xp.device_of(x)) for x in arrays})
    if len(devices) > 1:
        raise UsageError(f"The inputs of {call.name} are on {' and '.join(devices)}. Move them to one device.")
    kind = xp.device_kind(arrays[0])
    if kind not in ("cuda", "meta") and mode.target is None and not (kind == "cpu" and interpreting()):
        raise UsageError(
            f"The inputs of {call.name} are on a {kind} device. Move them to a GPU, or set MESHWRIGHT_INTERPRET=1 "
            "to interpret the kernel on the CPU."
        )
    return arrays[0]
