"""Flax's own linear layers, `Linear`, `LinearGeneral` and `LoRALinear`: their layouts, and their forward pass."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

import jax
from flax import nnx

from meshwright.linear import LinearLayout, kernel_layout

__all__ = ["MATMUL_OPTIONS", "call_arguments", "call_with_kernel", "call_with_matmul", "stock_layout"]

#: The attributes by which a user changes a layer's matmul.
MATMUL_OPTIONS = ("dot_general", "dot_general_cls", "promote_dtype", "preferred_element_type")

_DEFAULTS = inspect.signature(nnx.Linear.__init__).parameters


def stock_layout(module: Any) -> LinearLayout | None:
    """The layout of one of Flax's linear layers.

    Args:
        module: Any NNX module.

    Returns:
        None for any other module, and for a `LinearGeneral` that has batch axes or sums over inner ones.
    """
    if not isinstance(module, nnx.Linear | nnx.LinearGeneral):
        return None
    call = inspect.unwrap(type(module).__call__)
    if call in (nnx.Linear.__call__, nnx.LoRALinear.__call__):
        in_axes = 1
        out_axes = 1
    elif isinstance(module, nnx.LinearGeneral) and call is nnx.LinearGeneral.__call__ and _sums_last_axes(module):
        in_axes = len(module.axis)
        out_axes = len(module.out_features)
    else:
        return None
    shape = tuple(module.kernel.get_value().shape)
    stack_axes = len(shape) - in_axes - out_axes
    layout = kernel_layout(
        shape[:stack_axes], shape[stack_axes:-out_axes], shape[-out_axes:], bias=module.bias is not None
    )
    return replace(
        layout, has_custom_matmul=_has_custom_matmul(module), has_builtin_lora=call is nnx.LoRALinear.__call__
    )


def _sums_last_axes(layer: Any) -> bool:
    has_features = bool(layer.axis and layer.out_features)
    return has_features and not layer.batch_axis and sorted(layer.axis) == list(range(-len(layer.axis), 0))


def _has_custom_matmul(layer: Any) -> bool:
    defaults = (None, _DEFAULTS["dot_general"].default, _DEFAULTS["promote_dtype"].default)

    def is_default(value: Any) -> bool:
        return any(value is default for default in defaults)

    return not all(is_default(getattr(layer, name, None)) for name in MATMUL_OPTIONS)


def call_with_matmul(
    layer: Any, layout: LinearLayout, matmul: Callable[[Any], Any], x: Any, out_sharding: Any = None
) -> Any:
    """Run a Flax layer's forward pass, with another function in the place of its matmul.

    Args:
        layer: The layer, for its bias and its adapter.
        layout: Its layout.
        matmul: Takes (..., in) to (..., out).
        x: The layer's input.
        out_sharding: Flax's argument of that name.
    """
    y = layout.shaped_output(matmul(layout.flat_input(x)))
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    bias = None if layer.bias is None else layer.bias[...].astype(y.dtype)
    return _add_bias_and_adapter(layer, layout, x, y, bias)


def call_with_kernel(layer: Any, layout: LinearLayout, kernel: Any, x: Any, out_sharding: Any = None) -> Any:
    """Run the forward pass of a Flax layer that has a custom matmul, with another weight.

    Args:
        layer: The layer, for its options, its bias and its adapter.
        layout: Its layout.
        kernel: The dense weight, as Flax stores it.
        x: The layer's input.
        out_sharding: Flax's argument of that name.
    """
    bias = None if layer.bias is None else layer.bias[...]
    inputs, kernel, bias = layer.promote_dtype((x, kernel, bias), dtype=layer.dtype)
    in_axes = len(layout.feature_shapes[1])
    contracting = (tuple(range(inputs.ndim - in_axes, inputs.ndim)), tuple(range(in_axes)))
    options = {"precision": layer.precision, "out_sharding": out_sharding}
    if layer.preferred_element_type is not None:
        options["preferred_element_type"] = layer.preferred_element_type
    dot_general = layer.dot_general if layer.dot_general_cls is None else layer.dot_general_cls()
    if dot_general is None:
        dot_general = jax.lax.dot_general
    y = dot_general(inputs, kernel, (contracting, ((), ())), **options)
    return _add_bias_and_adapter(layer, layout, x, y, bias)


def _add_bias_and_adapter(layer: Any, layout: LinearLayout, x: Any, y: Any, bias: Any) -> Any:
    if bias is not None:
        y = y + jax.lax.expand_dims(bias, range(y.ndim - bias.ndim))
    return y + layer.lora(x) if layout.has_builtin_lora else y


def call_arguments(*args: Any, out_sharding: Any = None, **kwargs: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """Parse the arguments of a call of a linear layer, whatever its class names them.

    Args:
        *args: The call's positional arguments. A sharding or None in the second place is the `out_sharding`.
        out_sharding: Flax's argument of that name.
        **kwargs: The call's other keywords, which count in their order.

    Returns:
        The input, the arguments that follow it, and the `out_sharding`.
    """
    x, *others = chain(args, kwargs.values())
    if others and (others[0] is None or isinstance(others[0], jax.P | jax.sharding.Sharding)):
        return x, (), others[0]
    return x, tuple(others), out_sharding
