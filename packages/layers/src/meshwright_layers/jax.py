"""Transformer layers as Flax NNX modules. `meshwright_layers.torch` has the same, with the same arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from meshwright.runtime.run import active
from meshwright_layers.initializers import Initializer
from meshwright_layers.nn import transformer
from meshwright_layers.nn.fused_projections.jax import WEIGHT_MATMUL, project
from meshwright_layers.nn.transformer import attention, dense, dropout, layer, mlp, norm, relative, softmax

__all__ = [
    "DenseGeneral",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "Softmax",
    "TransformerLayer",
]


@dataclass(frozen=True)
class Stacked:
    """In place of `rngs`: parameters are abstract, and they and the random streams have these leading axes."""

    seeds: transformer.Seeds
    stack: tuple[int, ...] = ()

    def next_seed(self, stream: str) -> Any:
        return self.seeds.next_seed(stream)


@dataclass(frozen=True)
class _FlaxSeeds:
    rngs: nnx.Rngs

    def next_seed(self, stream: str) -> Array:
        return jax.random.bits(self.rngs[stream](), (2,), jnp.uint32)


class Part(transformer.Part, nnx.Module):
    """The JAX backend of the layers."""

    forward: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args = tuple(map(_from_numpy, args))
        kwargs = {name: _from_numpy(x) for name, x in kwargs.items()}
        return self.forward(*args, **kwargs)

    def layer_class(self, name: str) -> Any:
        return globals()[name]

    def seeds(self, rngs: transformer.Rngs) -> transformer.Seeds:
        return _FlaxSeeds(rngs) if isinstance(rngs, nnx.Rngs) else super().seeds(rngs)

    def parameter(self, initializer: Initializer, shape: tuple[int, ...], seeds: transformer.Seeds) -> Any:
        if isinstance(seeds, Stacked):
            return nnx.Param(jax.ShapeDtypeStruct((*seeds.stack, *shape), jnp.float32))
        draw = partial(transformer.draw_values, initializer, shape)
        seed = jnp.asarray(seeds.next_seed("params")) + 0
        if isinstance(seed, jax.core.Tracer):  # So eval_shape draws nothing, and vmap each layer of a stack.
            abstract = jax.ShapeDtypeStruct(shape, jnp.float32)
            return nnx.Param(jax.pure_callback(draw, abstract, seed, vmap_method="sequential"))
        return nnx.Param(jnp.asarray(draw(seed)))

    def value(self, parameter: Any) -> Any:
        return None if parameter is None else parameter[...]

    def cast_for_matmul(self, x: Array) -> Array:
        return jnp.asarray(x, getattr(self, "dtype", None))

    def project(self, layer: Any, *inputs: Array) -> Any:
        return project([layer], *inputs)[0] if len(inputs) == 1 else checkpoint_name(layer(*inputs), WEIGHT_MATMUL)

    def project_all(self, layers: Sequence[Any], x: Array) -> list[Array]:
        return project(layers, x)

    def as_residual(self, x: Array) -> Any:
        return shard_by_token(x)


def _from_numpy(x: Any) -> Any:
    return jnp.asarray(x) if isinstance(x, np.ndarray) else x


def shard_by_token(x: Array) -> Any:
    """Keep an activation sharded along its batch and length, however the weights beside it are sharded."""
    return x if active.run is None else active.run.constrain(x, "batch", "length", None)


class Dropout(dropout.Dropout, nnx.Dropout):
    """Dropout whose stream has the given name as its tag, for `nnx.reseed` and `nnx.split_rngs`."""

    #: Whether `model.dropout` leaves its rate alone.
    is_fixed = False

    def __init__(self, rate: float, stream: str, seeds: transformer.Seeds) -> None:
        super().__init__(dropout.checked_rate(rate))
        key = jax.random.wrap_key_data(jnp.asarray(seeds.next_seed(stream)), impl="threefry2x32")
        keys = jax.random.split(key, getattr(seeds, "stack", ()))
        self.rngs: Any = nnx.RngStream(keys, tag=stream)

    def __call__(self, x: Array, features: int | None = None) -> Any:  # type: ignore[override]
        return self.forward(x, features)

    def next_seed(self, like: Array) -> Array | None:
        return None if self.deterministic else jax.random.randint(self.rngs(), (), 0, 2**31 - 1, jnp.int32)


class Dense(dense.Dense, Part):
    as_projection = dense.Dense.as_projection

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: The dtype of its matmuls, which a precision sets.
        self.dtype: Any = None


class DenseGeneral(dense.DenseGeneral, Part):
    __doc__ = dense.DenseGeneral.__doc__


class LayerNorm(norm.LayerNorm, Part):
    __doc__ = norm.LayerNorm.__doc__


class LayerNormDenseGeneral(dense.LayerNormDenseGeneral, Part):
    __doc__ = dense.LayerNormDenseGeneral.__doc__


class LayerNormMLP(mlp.LayerNormMLP, Part):
    __doc__ = mlp.LayerNormMLP.__doc__


class MultiHeadAttention(attention.MultiHeadAttention, Part):
    __doc__ = attention.MultiHeadAttention.__doc__


class RelativePositionBiases(relative.RelativePositionBiases, Part):
    __doc__ = relative.RelativePositionBiases.__doc__


class Softmax(softmax.Softmax, Part):
    __doc__ = softmax.Softmax.__doc__


class TransformerLayer(layer.TransformerLayer, Part):
    __doc__ = layer.TransformerLayer.__doc__
