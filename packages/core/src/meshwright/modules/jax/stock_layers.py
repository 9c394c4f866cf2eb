"""Flax's linear layers: `Linear`, `LinearGeneral` and `LoRALinear`."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from flax import nnx

from meshwright.linear import LinearLayout, kernel_layout

__all__ = ["PRODUCT_OPTIONS", "call_arguments", "stock_layout", "with_kernel", "with_product"]

#: The attributes by which a user changes a layer's product.
PRODUCT_OPTIONS = ("dot_general", "dot_general_cls", "promote_dtype", "preferred_element_type")

_DEFAULTS = inspect.signature(nnx.Linear.__init__).parameters


def stock_layout(module: Any) -> LinearLayout | None:
    """None for any other module, and for a `LinearGeneral` that has batch axes or sums over inner ones."""
    if not isinstance(module, nnx.Linear | nnx.LinearGeneral):
        return None
    call = inspect.unwrap(type(module).__call__)
    if call in (nnx.Linear.__call__, nnx.LoRALinear.__call__):
        in_axes = out_axes = 1
    elif isinstance(module, nnx.LinearGeneral) and call is nnx.LinearGeneral.__call__ and _sums_last_axes(module):
        in_axes = len(module.axis)
        out_axes = len(module.out_features)
    else:
        return None
    shape = tuple(module.kernel.get_value().shape)
    first = len(shape) - in_axes - out_axes
    layout = kernel_layout(shape[:first], shape[first:-out_axes], shape[-out_axes:], bias=module.bias is not None)
    return replace(layout, own_product=_has_own_product(module), own_adapter=call is nnx.LoRALinear.__call__)


def _sums_last_axes(layer: Any) -> bool:
    has_features = bool(layer.axis and layer.out_features)
    return has_features and not layer.batch_axis and sorted(layer.axis) == list(range(-len(layer.axis), 0))


def _has_own_product(layer: Any) -> bool:
    options = {name: getattr(layer, name, None) for name in PRODUCT_OPTIONS}
    stock = (None, _DEFAULTS["dot_general"].default, _DEFAULTS["promote_dtype"].default)
    return not all(any(value is default for default in stock) for value in options.values())


def with_product(
    layer: Any, layout: LinearLayout, product: Callable[[Any], Any], x: Any, out_sharding: Any = None
) -> Any:
    """What the layer computes, if `product` takes (..., in) to (..., out)."""
    y = layout.shaped_output(product(layout.flat_input(x)))
    if out_sharding is not None:
        y = jax.sharding.reshard(y, out_sharding)
    bias = None if layer.bias is None else layer.bias[...].astype(y.dtype)
    return _finished(layer, layout, x, y, bias)


def with_kernel(layer: Any, layout: LinearLayout, kernel: Any, x: Any, out_sharding: Any = None) -> Any:
    """What a layer with its own product computes, if this is its kernel."""
    bias = None if layer.bias is None else layer.bias[...]
    inputs, kernel, bias = layer.promote_dtype((x, kernel, bias), dtype=layer.dtype)
    count = len(layout.feature_shapes[1])
    summed = (tuple(range(inputs.ndim - count, inputs.ndim)), tuple(range(count)))
    options = {"precision": layer.precision, "out_sharding": out_sharding}
    if layer.preferred_element_type is not None:
        options["preferred_element_type"] = layer.preferred_element_type
    dot_general = layer.dot_general if layer.dot_general_cls is None else layer.dot_general_cls()
    y = (jax.lax.dot_general if dot_general is None else dot_general)(inputs, kernel, (summed, ((), ())), **options)
    return _finished(layer, layout, x, y, bias)


def _finished(layer: Any, layout: LinearLayout, x: Any, y: Any, bias: Any) -> Any:
    if bias is not None:
        y = y + jax.lax.expand_dims(bias, range(y.ndim - bias.ndim))
    return y + layer.lora(x) if layout.own_adapter else y


def call_arguments(*args: Any, out_sharding: Any = None, **kwargs: Any) -> tuple[Any, tuple[Any, ...], Any]:
    """A linear layer's input under whatever name, what follows it, and Flax's `out_sharding`."""
    x, *others = (*args, *kwargs.values())
    if others and (others[0] is None or isinstance(others[0], jax.P | jax.sharding.Sharding)):
        return x, (), others[0]
    return x, tuple(others), out_sharding
