"""Shards and gathers pytrees of global JAX arrays."""

import logging
from typing import Any

import jax
import numpy as np

from meshwright.modules.jax import is_abstract, is_compile_only, is_key, is_sharded, to_numpy
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.jax import in_shard_map, in_stage, named_sharding
from meshwright_sharding.specs import Spec, axes_in, even_spec
from meshwright_sharding.trees import SpecChooser

_log = logging.getLogger("meshwright.sharding")
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


def distribute(x: Any, sharding: jax.NamedSharding) -> Any:
    """Shard an array that all processes have. Each puts the shards of its own devices."""
    if isinstance(x, jax.core.Tracer):
        return jax.lax.with_sharding_constraint(x, sharding.spec if in_stage() else sharding)
    if is_abstract(x) or is_compile_only(sharding.mesh.devices.flat[0]):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)
    if is_sharded(x) or sharding.is_fully_addressable:
        return jax.device_put(x, sharding)
    if is_key(x):
        return jax.random.wrap_key_data(distribute(jax.random.key_data(x), sharding), impl=jax.random.key_impl(x))
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def shard(tree: Any, mesh: Mesh, choose_spec: SpecChooser) -> Any:
    jax_mesh = mesh.for_jax()

    def place(keys: Any, x: Any) -> Any:
        if not isinstance(x, _ARRAYS):
            return x
        # An NNX variable holds its array as `value`, which is no part of the parameter's path.
        path = jax.tree_util.keystr(keys, simple=True, separator=".").removesuffix(".value")
        requested = choose_spec(path, x.shape)
        spec = even_spec(x.shape, requested, mesh.sizes)
        if dropped := set(axes_in(requested)) - set(axes_in(spec)):
            names = ", ".join(sorted(dropped))
            _log.warning("%s is replicated over %s, which divides no dimension of %s.", path, names, x.shape)
        return distribute(x, named_sharding(jax_mesh, spec))

    return jax.tree.map_with_path(place, tree)


def gather(tree: Any) -> Any:
    return jax.tree.map(_gather_leaf, tree)


def _gather_leaf(x: Any) -> Any:
    if not isinstance(x, jax.Array):
        return x
    if is_key(x):
        return jax.random.wrap_key_data(to_numpy(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    return to_numpy(x)


def constrain(x: Any, mesh: Mesh, spec: Spec) -> Any:
    return x if in_shard_map() else distribute(x, named_sharding(mesh.for_jax(), spec))
