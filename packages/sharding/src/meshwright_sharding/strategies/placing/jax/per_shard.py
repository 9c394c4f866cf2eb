"""Runs a layer inside `shard_map`, on each device's shard, with the collectives written out.

Left to XLA, a reshape that merges batch and length would all-gather activations, a quantized weight would
travel dense, and every gathered weight would be saved for the backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from meshwright.arrays import is_floating
from meshwright.modules.jax import Frozen
from meshwright.modules.jax.stock_layers import call_arguments
from meshwright.modules.keys import Key
from meshwright_sharding.mesh.jax import in_shard_map, jit_shard_map
from meshwright_sharding.placement import IN, OUT
from meshwright_sharding.specs import Axes, Spec, axes_in, only_axes, without_axis

if TYPE_CHECKING:
    from meshwright_sharding.runtime.jax import JaxMeshRun

_WEIGHTS = nnx.Any(nnx.Param, Frozen)


@dataclass(frozen=True)
class LayerSharding:
    """How one layer is sharded. It is static under `jit`.

    Attributes:
        specs: Each parameter's path within the layer, with its spec.
        tp_dim: The dimension of the weight that tp splits, if any.
        feature_ndims: How many axes the features of the layer's output span, and of its input.
    """

    run: "JaxMeshRun"
    specs: tuple[tuple[str, Spec], ...]
    tp_dim: int | None
    feature_ndims: tuple[int, int]

    def __deepcopy__(self, memo: Any) -> "LayerSharding":
        return self

    def feature_spec(self, side: int) -> Spec:
        """The spec of the last axes of the output or input."""
        first = ("tp",) if self.tp_dim == side else ()
        return (first, *[()] * (self.feature_ndims[side] - 1))

    def token_spec(self, x: Array) -> Spec:
        """The spec of the input's axes before its features."""
        token_shape = x.shape[: -self.feature_ndims[IN]]
        return without_axis(self.run.spec_for(token_shape, "batch", "length"), "tp")


#: On each layer that runs inside `shard_map`.
LAYER_SHARDING = Key[LayerSharding]("shards")


def call_linear(layer: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    x, other_arguments, out_sharding = call_arguments(*args, **kwargs)
    if in_shard_map() or other_arguments or out_sharding is not None:
        return call(layer, *args, **kwargs)
    x = jnp.asarray(x)
    sharding = LAYER_SHARDING.of(layer)

    def on_shard(local_layer: Any, x: Array) -> Any:
        if sharding.tp_dim == OUT:
            _make_column_parallel(local_layer, sharding.run.mesh.sizes["tp"])
        y = call(local_layer, x)
        return y[None] if sharding.tp_dim == IN else y

    tokens = sharding.token_spec(x)
    x_spec = (*tokens, *sharding.feature_spec(IN))
    y_spec = (*tokens, *sharding.feature_spec(OUT))
    if sharding.tp_dim != IN:
        return _map_over_shards(layer, on_shard, (x,), (x_spec,), y_spec, row_parallel=[])
    # Summed outside, since the backward pass of a sum inside would be a second all-reduce.
    return _map_over_shards(layer, on_shard, (x,), (x_spec,), (("tp",), *y_spec), row_parallel=[""]).sum(0)


def call_experts(layer: Any, call: Callable[..., Any], /, x: Array, chosen: Array, weights: Array) -> Any:
    """Every device along ep sees the tokens of all, and computes for its own experts.

    Shapes are static and no token is dropped, so an all-to-all would have to be padded to more than this.
    """
    if in_shard_map():
        return call(layer, x, chosen, weights)
    sharding = LAYER_SHARDING.of(layer)
    tokens = sharding.token_spec(x)
    _, first_weight_spec = sharding.specs[0]
    splits_experts = "ep" in axes_in(first_weight_spec)
    gathers_tokens = splits_experts and bool(tokens) and "ep" in tokens[0]

    def on_shard(local_layer: Any, *arrays: Array) -> Any:
        x, chosen, weights = lax.all_gather(arrays, "ep", tiled=True) if gathers_tokens else arrays
        if not splits_experts:
            return call(local_layer, x, chosen, weights)[None]
        local_experts = jax.tree.leaves(nnx.state(local_layer, _WEIGHTS))[0].shape[0]
        y = call(local_layer, x, chosen - lax.axis_index("ep") * local_experts, weights)
        y = lax.psum_scatter(y, "ep", tiled=True) if gathers_tokens else lax.psum(y, "ep")
        return y[None]

    spec = (*tokens, ())
    down = layer.expert_layers()[-1]
    partial_axes: Axes = () if sharding.tp_dim is None else ("tp",)
    row_parallel = [down] if partial_axes else []
    partial_sums = _map_over_shards(
        layer, on_shard, (x, chosen, weights), (spec, spec, spec), (partial_axes, *spec), row_parallel=row_parallel
    )
    return partial_sums.sum(0)


def _map_over_shards(
    layer: Any, on_shard: Any, arrays: Any, in_specs: tuple[Spec, ...], out_spec: Spec, *, row_parallel: list[str]
) -> Any:
    """Call `on_shard(this device's part of the layer, *arrays)`.

    `row_parallel` names the children whose input tp splits, with "" for the layer itself.
    """
    sharding = LAYER_SHARDING.of(layer)
    split: Any = nnx.split(layer, _WEIGHTS, ...)
    graph, weights, other_state = split
    values, structure = jax.tree.flatten(weights)
    weight_specs = _weight_specs(sharding, weights)
    modules: list[Any] = [module for _, module in nnx.iter_modules(layer)]
    dtype = next((module.dtype for module in modules if getattr(module, "dtype", None) is not None), None)
    has_dropout = any(
        isinstance(module, nnx.Dropout) and module.rate and not module.deterministic for module in modules
    )
    input_axes = axes_in(in_specs[0])

    def body(values: list[Array], other_state: Any, *arrays: Array) -> Any:
        values = [_gather_over_fsdp(value, spec, dtype) for value, spec in zip(values, weight_specs, strict=True)]
        local_layer = nnx.merge(graph, jax.tree.unflatten(structure, values), other_state, copy=True)
        for name in row_parallel:
            _make_row_parallel(getattr(local_layer, name) if name else local_layer, sharding.run.mesh.sizes["tp"])
        if has_dropout and input_axes:
            _fold_device_into_keys(local_layer, input_axes)
        y = on_shard(local_layer, *arrays)
        rng_counts = nnx.state(local_layer, nnx.RngCount) if has_dropout else None
        return y, rng_counts

    gathers_weights = any("fsdp" in axes_in(spec) for spec in weight_specs)
    function = jax.checkpoint(body) if gathers_weights else body
    mapped = jit_shard_map(sharding.run.jax_mesh, function, (weight_specs, (), *in_specs), (out_spec, ()))
    y, rng_counts = mapped(values, other_state, *arrays)
    if has_dropout:
        nnx.update(layer, rng_counts)
    return y


def _weight_specs(sharding: LayerSharding, weights: Any) -> list[Spec]:
    """The spec with which each leaf of the weights enters `shard_map`.

    Inside a scan, the dimensions of the stack are gone. Weights arrive gathered over ZeRO's dp, and over the axes
    of outside strategies.
    """
    stored = dict(sharding.specs)
    paths = [".".join(map(str, path)) for path, _ in nnx.to_flat_state(weights)]
    specs = []
    for path, value in zip(paths, jax.tree.leaves(weights), strict=True):
        stack_ndim = len(stored[path]) - value.ndim
        specs.append(only_axes(stored[path][stack_ndim:], ("fsdp", "ep", "tp")))
    return specs


def _fold_device_into_keys(layer: Any, axes: Axes) -> None:
    """Devices that have different parts of the input must draw different dropout masks."""
    keys = nnx.state(layer, nnx.RngKey)
    nnx.update(layer, jax.tree.map(lambda key: jax.random.fold_in(key, lax.axis_index(axes)), keys))


def _make_column_parallel(layer: Any, tp: int) -> None:
    """The layer has a part of the outputs. A `LinearGeneral` must know, since it shapes its bias by its sizes."""
    for _, module in nnx.iter_modules(layer):
        if isinstance(module, nnx.LinearGeneral):
            first, *others = module.out_features
            module.out_features = (first // tp, *others)


def _make_row_parallel(layer: Any, tp: int) -> None:
    """The layer has a part of the inputs, and only the first device adds the bias."""
    for _, module in nnx.iter_modules(layer):
        if isinstance(vars(module).get("in_features"), int):
            module.in_features //= tp  # type: ignore[attr-defined]
        bias = vars(module).get("bias")
        if isinstance(bias, nnx.Variable):
            bias.set_value(jnp.where(lax.axis_index("tp") == 0, bias.get_value(), 0))


def _gather_over_fsdp(value: Array, spec: Spec, compute_dtype: Any) -> Array:
    for dimension, axes in enumerate(spec):
        if "fsdp" in axes:
            sent_dtype = compute_dtype if compute_dtype is not None and is_floating(value) else value.dtype
            value = _all_gather(value, dimension, value.dtype, sent_dtype)
    return value


@partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _all_gather(shard: Array, dimension: int, stored_dtype: Any, sent_dtype: Any) -> Any:
    """The weight travels in the compute dtype, and its gradient is reduced in the stored one."""
    return lax.all_gather(shard.astype(sent_dtype), "fsdp", axis=dimension, tiled=True)


def _all_gather_forward(*arguments: Any) -> Any:
    return _all_gather(*arguments), None


def _reduce_scatter(dimension: int, stored_dtype: Any, sent_dtype: Any, saved: None, gradient: Array) -> Any:
    if not jnp.issubdtype(stored_dtype, jnp.floating):
        return (None,)
    return (lax.psum_scatter(gradient.astype(stored_dtype), "fsdp", scatter_dimension=dimension, tiled=True),)


_all_gather.defvjp(_all_gather_forward, _reduce_scatter)
