"""Runs a layer on each device's share, with the collectives written out.

Left to XLA, a reshape that joins rows and length would gather activations, a quantized weight would
travel dense, and every gathered weight would be kept for the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from meshwright.arrays import is_floating
from meshwright.modules.jax import Frozen
from meshwright.modules.jax.stock_layers import call_arguments
from meshwright_sharding.mesh.jax import is_per_shard, over_shards
from meshwright_sharding.placement import IN, OUT
from meshwright_sharding.specs import Spec, axes_in


@dataclass(frozen=True)
class Shards:
    """A layer's specs by path within it, and the dimension that tp cuts. It is static under `jit`.

    `feature_axes` has the number of axes that the features of its output span, and of its input.
    """

    run: Any
    specs: tuple[tuple[str, Spec], ...]
    cut: int | None
    feature_axes: tuple[int, int]

    def __deepcopy__(self, memo: Any) -> "Shards":
        return self

    def features(self, side: int) -> Spec:
        """The spec of the last axes of the output or input."""
        first = ("tp",) if self.cut == side else ()
        return (first, *[()] * (self.feature_axes[side] - 1))

    def tokens(self, x: Array) -> Spec:
        spec: Spec = self.run.fit(x.shape[: -self.feature_axes[IN]], "batch", "length")
        return tuple(tuple(axis for axis in axes if axis != "tp") for axes in spec)


def call_linear(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    x, others, out_sharding = call_arguments(*args, **kwargs)
    if is_per_shard() or others or out_sharding is not None:
        return call(layer, *args, **kwargs)
    x = jnp.asarray(x)
    how = layer.meshwright_shards
    tokens = how.tokens(x)

    def on_shard(part: Any, x: Array) -> Any:
        if how.cut == OUT:
            _as_column_part(part, how.run.mesh.sizes["tp"])
        y = call(part, x)
        return y[None] if how.cut == IN else y

    x_spec = (*tokens, *how.features(IN))
    y_spec = (*tokens, *how.features(OUT))
    if how.cut != IN:
        return _per_shard(layer, on_shard, (x,), (x_spec,), y_spec, [])
    # Summed outside, since the backward pass of a sum inside would be a second all-reduce.
    y = _per_shard(layer, on_shard, (x,), (x_spec,), (("tp",), *y_spec), [""])
    return y.sum(0)


def call_experts(layer: Any, call: Callable[..., Any], /, x: Array, chosen: Array, weights: Array) -> Any:
    """Every device along ep sees the tokens of all, and computes for its own experts.

    Shapes are static and no token is dropped, so an all-to-all would have to be padded to more than this.
    """
    if is_per_shard():
        return call(layer, x, chosen, weights)
    how = layer.meshwright_shards
    tokens = how.tokens(x)
    is_split = "ep" in axes_in(how.specs[0][1])
    gathers = is_split and bool(tokens) and "ep" in tokens[0]

    def on_shard(part: Any, *arrays: Array) -> Any:
        x, chosen, weights = lax.all_gather(arrays, "ep", tiled=True) if gathers else arrays
        if not is_split:
            return call(part, x, chosen, weights)[None]
        count = jax.tree.leaves(nnx.state(part, _WEIGHTS))[0].shape[0]
        y = call(part, x, chosen - lax.axis_index("ep") * count, weights)
        return (lax.psum_scatter(y, "ep", tiled=True) if gathers else lax.psum(y, "ep"))[None]

    spec = (*tokens, ())
    is_cut = how.cut is not None
    down = [layer.expert_layers()[2]] * is_cut
    return _per_shard(layer, on_shard, (x, chosen, weights), (spec,) * 3, (("tp",) * is_cut, *spec), down).sum(0)


_WEIGHTS = nnx.Any(nnx.Param, Frozen)


def _per_shard(
    layer: Any, on_shard: Any, arrays: Any, specs: tuple[Spec, ...], result: Spec, row_layers: list[str]
) -> Any:
    """`on_shard(this device's part of the layer, *arrays)`. tp cuts the input of the `row_layers`."""
    how: Shards = layer.meshwright_shards
    parts: Any = nnx.split(layer, _WEIGHTS, ...)
    graph, weights, others = parts
    values, structure = jax.tree.flatten(weights)
    paths = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(weights)]
    stored = dict(how.specs)
    # Inside a scan, the dimensions of the stack are gone. Weights arrive gathered over ZeRO's dp, and over
    # the axes of outside strategies.
    layouts = [
        tuple(
            tuple(axis for axis in axes if axis in ("fsdp", "ep", "tp"))
            for axes in stored[path][len(stored[path]) - value.ndim :]
        )
        for path, value in zip(paths, values, strict=True)
    ]
    modules: list[Any] = [module for _, module in nnx.iter_modules(layer)]
    dtype = next((module.dtype for module in modules if getattr(module, "dtype", None) is not None), None)
    drops = any(isinstance(module, nnx.Dropout) and module.rate and not module.deterministic for module in modules)

    def body(values: list[Array], others: Any, *arrays: Array) -> Any:
        values = [_whole(value, spec, dtype) for value, spec in zip(values, layouts, strict=True)]
        part = nnx.merge(graph, jax.tree.unflatten(structure, values), others, copy=True)
        for name in row_layers:
            _as_row_part(getattr(part, name) if name else part, how.run.mesh.sizes["tp"])
        if drops and (axes := axes_in(specs[0])):
            nnx.update(
                part,
                jax.tree.map(lambda key: jax.random.fold_in(key, lax.axis_index(axes)), nnx.state(part, nnx.RngKey)),
            )
        return on_shard(part, *arrays), nnx.state(part, nnx.RngCount) if drops else None

    gathers = any("fsdp" in axes_in(spec) for spec in layouts)
    function = jax.checkpoint(body) if gathers else body
    y, counts = over_shards(how.run.devices, function, (layouts, (), *specs), (result, ()))(values, others, *arrays)
    if drops:
        nnx.update(layer, counts)
    return y


def _as_column_part(layer: Any, tp: int) -> None:
    """A `LinearGeneral` shapes its bias by its sizes."""
    for _, module in nnx.iter_modules(layer):
        if isinstance(module, nnx.LinearGeneral):
            first, *others = module.out_features
            module.out_features = (first // tp, *others)


def _as_row_part(layer: Any, tp: int) -> None:
    """It has a part of the inputs, and only the first device adds the bias."""
    for _, module in nnx.iter_modules(layer):
        if isinstance(vars(module).get("in_features"), int):
            module.in_features //= tp  # type: ignore[attr-defined]
        if isinstance(bias := vars(module).get("bias"), nnx.Variable):
            bias.set_value(jnp.where(lax.axis_index("tp") == 0, bias.get_value(), 0))


def _whole(value: Array, spec: Spec, dtype: Any) -> Array:
    for dimension, axes in enumerate(spec):
        if "fsdp" in axes:
            value = _gathered(
                value, dimension, value.dtype, dtype if dtype is not None and is_floating(value) else value.dtype
            )
    return value


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _gathered(part: Array, dimension: int, stored: Any, travelling: Any) -> Any:
    """It travels in the dtype of the products, and its gradient is summed in its own."""
    return lax.all_gather(part.astype(travelling), "fsdp", axis=dimension, tiled=True)


def _scattered(dimension: int, stored: Any, travelling: Any, saved: None, gradient: Array) -> Any:
    if not jnp.issubdtype(stored, jnp.floating):
        return (None,)
    return (lax.psum_scatter(gradient.astype(stored), "fsdp", scatter_dimension=dimension, tiled=True),)


_gathered.defvjp(lambda *arguments: (_gathered(*arguments), None), _scattered)
