"""A user's op as a `custom_vjp`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright.arrays import is_floating
from meshwright_train.custom_ops import ArraySpec, Op, gradient_specs


def apply(op: Op, arrays: Sequence[Any], options: dict[str, Any]) -> Any:
    def forward(*inputs: Any) -> Any:
        outputs = _run_pass(op, partial(op.run_forward, options=options), inputs, op.output_specs(inputs, options))
        return outputs, (inputs, outputs)

    def backward(residuals: Any, grad_outputs: Any) -> Any:
        inputs, outputs = residuals
        grad_outputs = [
            grad_output if is_floating(output) else jnp.zeros_like(output)
            for grad_output, output in zip(grad_outputs, outputs, strict=True)
        ]
        run_backward = partial(op.run_backward, input_count=len(inputs), options=options)
        gradients = iter(_run_pass(op, run_backward, [*inputs, *outputs, *grad_outputs], gradient_specs(inputs)))
        return tuple(next(gradients) if is_floating(x) else None for x in inputs)

    function = jax.custom_vjp(lambda *inputs: forward(*inputs)[0])
    function.defvjp(forward, backward)
    return function(*arrays)


def _run_pass(op: Op, function: Callable[[Any], Any], arrays: Sequence[Any], result_specs: list[ArraySpec]) -> Any:
    """Under the trace, or for a NumPy op as a callback on the host."""
    if not op.numpy:
        return function(arrays)

    def on_host(*host_arrays: Any) -> Any:
        return function([np.asarray(x) for x in host_arrays])

    shapes = [jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for spec in result_specs]
    return jax.pure_callback(on_host, shapes, *arrays, vmap_method="sequential")
