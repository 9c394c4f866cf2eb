"""The modules' `Backend` for `flax.nnx.Module`, and what else JAX plugins do with such modules."""

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.accelerators import cpu, host_memory
from meshwright.errors import UsageError
from meshwright.files.host_arrays import release_pages
from meshwright.modules import Parameter, join, submodule
from meshwright.modules.jax.offloaded import is_offloaded
from meshwright.modules.jax.stock_layers import stock_layout as stock_layout
from meshwright.state_map import Index, full_index

__all__ = [
    "Frozen",
    "Observed",
    "annotated_spec",
    "find_device",
    "has_bf16",
    "is_abstract",
    "is_compile_only",
    "is_key",
    "is_sharded",
    "parameters",
    "per_device_axes",
    "to_numpy",
    "variable",
    "variables",
    "wrap_call",
]
# The rest of `Backend`, through which plugins reach these. A type checker sees only what a module exports.
__all__.extend(["CONTAINERS", "NAME", "abstract", "assign", "can_call", "cast", "children", "device_of", "fill"])
__all__.extend(["free_bytes", "from_numpy", "kind_of", "local_devices", "move", "name_of", "set_child"])
__all__.extend(["set_trainable", "spec_of", "stock_layout"])

NAME = "jax"
CONTAINERS: tuple[type, ...] = (nnx.List,)


class Frozen(nnx.Variable[Any]):
    """A frozen parameter, which does not train. `nnx.grad` and `wrt=nnx.Param` pass over it."""


class Observed(nnx.Variable[Any]):
    """A variable whose "gradient" is a statistic of the backward pass, such as an amax. A step stores the largest."""


def children(module: Any) -> dict[str, Any]:
    return {str(name): child for name, child in vars(module).items() if isinstance(child, nnx.Module)}


def variables(module: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Iterate over a module's parameters, frozen ones too. A tied one recurs.

    Args:
        module: An NNX module.
        prefix: That module's own path, with which all others begin.

    Yields:
        A parameter's path, the module that holds it, and its key there.
    """
    for key, item in vars(module).items():
        if isinstance(item, nnx.Param | Frozen):
            yield join(prefix, str(key)), module, key
        elif isinstance(item, nnx.Module):
            yield from variables(item, join(prefix, str(key)))


def parameters(module: Any) -> dict[str, Parameter]:
    """All parameters of a module, frozen ones too, by path.

    Args:
        module: An NNX module. A parameter inside a plain list or dict raises a `UsageError`.
    """
    by_path = {path: vars(owner)[key] for path, owner, key in variables(module)}
    known = set(map(id, by_path.values()))
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param) and id(node) not in known:
            place = ".".join(map(str, path))
            raise UsageError(
                f"{place} is inside a plain list or dict, where it cannot be replaced. Use nnx.List or nnx.Dict."
            )
    return {path: Parameter(item.get_value(), isinstance(item, nnx.Param), id(item)) for path, item in by_path.items()}


def can_call(module: Any) -> bool:
    return callable(module)


def set_child(module: Any, name: str, child: Any) -> None:
    if isinstance(module, nnx.List):
        module[int(name)] = child
    else:
        setattr(module, name, child)


def assign(module: Any, path: str, value: Any) -> None:
    variable(module, path).set_value(value)


def variable(module: Any, path: str) -> Any:
    """The `nnx.Variable` at a path.

    Args:
        module: An NNX module.
        path: The variable's dotted path in it.
    """
    owner, _, name = path.rpartition(".")
    attributes = {str(key): item for key, item in vars(submodule(module, owner)).items()}
    return attributes[name]


def is_sharded(value: Any) -> bool:
    """Whether an array lies on a mesh of several devices, even if it is replicated there.

    Args:
        value: An array, which may be abstract. A traced one does not count as sharded.
    """
    sharding = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh) and value.sharding.num_devices > 1


def per_device_axes() -> tuple[str, ...]:
    """The mesh axes of the `shard_map` in which this code runs, if any. A pipeline's pp is none: a stage is a mesh."""
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis != "pp")


def fill(module: Any, path: str, read: Callable[[Index], Any], device: Any) -> None:
    target = variable(module, path).get_value()
    if is_offloaded(target):
        for layer in range(target.shape[0]):
            index = (slice(layer, layer + 1), *full_index(target.shape[1:]))
            target.array[index] = read(index)
            release_pages()
        return

    @cache  # Replicas share one read.
    def read_bounds(bounds: tuple[tuple[int, ...], ...]) -> Any:
        return read(tuple(slice(*pair) for pair in bounds)).astype(target.dtype, copy=False)

    def read_shard(index: Any) -> Any:
        return read_bounds(tuple(item.indices(size)[:2] for item, size in zip(index, target.shape, strict=True)))

    if is_sharded(target):
        assign(module, path, jax.make_array_from_callback(target.shape, target.sharding, read_shard))
    else:
        assign(module, path, from_numpy(read_shard(full_index(target.shape)), device))
    read_bounds.cache_clear()


def wrap_call(module: Any, wrapper: Callable[..., Any]) -> None:
    """Wrap a module's `__call__`, in place.

    Args:
        module: An NNX module. It gets a subclass of the same name as its class.
        wrapper: Called as `wrapper(module, former_call, ...)`, where `former_call` takes the module too.
    """
    # NNX rebuilds a module from its class under every transform, so the class must carry this.
    base: Any = type(module)
    object.__setattr__(module, "__class__", _wrapped_class(base, wrapper))


@cache
def _wrapped_class(base: Any, wrapper: Callable[..., Any]) -> Any:
    @wraps(base.__call__)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, base.__call__, *args, **kwargs)

    metaclass = type(base)
    return metaclass(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def set_trainable(module: Any, paths: set[str]) -> None:
    """Train these parameters, and freeze the others, by changing the variables' types."""
    places = [(path, owner, key, vars(owner)[key]) for path, owner, key in variables(module)]
    trained = {id(old) for path, _, _, old in places if path in paths}
    changed: dict[int, Any] = {}
    for _, owner, key, old in places:
        kind: Any = nnx.Param if id(old) in trained else Frozen
        if not isinstance(old, kind):
            new = kind.from_metadata(old.get_value(), old.get_metadata())
            set_child(owner, str(key), changed.setdefault(id(old), new))  # Tied paths share one new variable.


def annotated_spec(parameter: Any) -> Any:
    """The `PartitionSpec` that a variable was annotated with, as by `nnx.with_partitioning`, or None.

    Args:
        parameter: An `nnx.Variable`.
    """
    annotation = parameter.get_metadata().get("out_sharding")
    if not annotation:
        return None
    value = parameter.get_value()
    if is_sharded(value):  # Flax has applied it, under axis rules that may have ended since.
        return value.sharding.spec
    if isinstance(annotation, jax.NamedSharding):
        return annotation.spec
    return nnx.get_partition_spec(parameter).get_value()


def abstract(shape: tuple[int, ...], dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def is_abstract(value: Any) -> bool:
    """Whether an array is a `jax.ShapeDtypeStruct`, which has no values.

    Args:
        value: An array.
    """
    return isinstance(value, jax.ShapeDtypeStruct)


def is_compile_only(device: Any) -> bool:
    """Whether a device is compile-only: it belongs to a topology that this machine does not have.

    Args:
        device: A JAX device.
    """
    return bool(device.client.runtime_type == "compile_only_runtime")


def is_key(value: Any) -> bool:
    """Whether an array holds PRNG keys.

    Args:
        value: A JAX array, which may be abstract.
    """
    return bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def cast(value: Any, dtype: str) -> Any:
    return abstract(value.shape, dtype) if is_abstract(value) else value.astype(dtype)


def from_numpy(value: Any, device: Any) -> Any:
    return jax.device_put(value, device)


def to_numpy(value: Any, at: tuple[int, ...] = ()) -> Any:
    """Convert an array to NumPy. If it is sharded over several processes, all must call this.

    Args:
        value: A JAX array.
        at: Indices along its leading axes, to convert only `value[at]`.
    """
    if is_offloaded(value):
        return np.asarray(value.array[at])
    if is_sharded(value):
        return np.asarray(_replicate(value, at, value.sharding.mesh).addressable_data(0))
    return np.asarray(value[at] if at else value)


@partial(jax.jit, static_argnums=2)
def _replicate(value: Any, at: tuple[int, ...], mesh: Any) -> Any:
    return jax.lax.with_sharding_constraint(value[at], jax.NamedSharding(mesh, jax.P()))


def find_device(name: str) -> Any:
    """This process's JAX device of that name, or a `UsageError` that lists those that there are.

    Args:
        name: As in the plan's `device`: "auto", "cpu", "cuda:1" and so on.
    """
    if name == "auto":
        return jax.local_devices()[0]
    kind, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=kind)[int(index or 0)]
    except (RuntimeError, IndexError):
        known = sorted({"cpu", *(f"{kind_of(device)}:{i}" for i, device in enumerate(jax.local_devices()))})
        raise UsageError(f'device = "{name}" is not available to JAX here. Use auto, {", ".join(known)}.') from None


def local_devices() -> list[Any]:
    return list(jax.local_devices())


def name_of(device: Any) -> str:
    return cpu.model_name() if device.platform == "cpu" else str(device.device_kind)


def free_bytes(device: Any) -> int:
    stats = device.memory_stats() or {}
    if "bytes_limit" not in stats:
        return host_memory.free_bytes()
    return int(stats["bytes_limit"] - stats["bytes_in_use"])


def device_of(value: Any) -> Any:
    """None for an array on a mesh, beside which a new one must not be tied to a single device."""
    if isinstance(value, jax.core.Tracer) or is_sharded(value) or is_offloaded(value):
        return None
    return next(iter(jnp.asarray(value).devices()))


def kind_of(device: Any) -> str:
    return "cuda" if device.platform == "gpu" else str(device.platform)


def has_bf16(device: Any) -> bool:
    """Whether a device has native bf16 matmuls.

    Args:
        device: A JAX device.
    """
    if device.platform == "gpu":
        major = str(device.compute_capability).partition(".")[0]
        return not major.isdigit() or int(major) >= 8
    return bool(device.platform == "tpu" or cpu.has_bf16())


def move(module: Any, device: Any) -> None:
    """Move what has values. Abstract arrays stay abstract, and a model on a mesh stays there."""
    state = nnx.state(module)
    if not any(map(is_sharded, jax.tree.leaves(state))) and not is_compile_only(device):
        nnx.update(module, jax.tree.map(lambda x: x if is_abstract(x) else jax.device_put(x, device), state))


def spec_of(value: Any) -> tuple[tuple[str, ...], ...]:
    """For each dimension, the mesh axes that split it."""
    spec: list[tuple[str, ...]] = [()] * value.ndim
    sharding = getattr(value, "sharding", None)
    for dimension, axes in enumerate(getattr(sharding, "spec", ())):
        spec[dimension] = (axes,) if isinstance(axes, str) else tuple(axes or ())
    return tuple(spec)
