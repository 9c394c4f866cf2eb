"""The backend for `flax.nnx.Module`."""

from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from meshwright.accelerators import cpu, host_memory
from meshwright.errors import UsageError
from meshwright.modules import Parameter, join, submodule
from meshwright.modules.jax.stock_layers import stock_layout as stock_layout
from meshwright.state_map import Index, whole

__all__ = [
    "Frozen",
    "Observed",
    "find_device",
    "has_bf16",
    "is_absent",
    "is_abstract",
    "is_key",
    "is_sharded",
    "own_spec",
    "parameters",
    "to_numpy",
    "variable",
    "variables",
    "wrap_call",
]

NAME = "jax"
CONTAINERS = (nnx.List,)


class Frozen(nnx.Variable[Any]):
    """A parameter that does not train. `nnx.grad` and `wrt=nnx.Param` pass over it."""


class Observed(nnx.Variable[Any]):
    """Its "gradient" is something that the backward pass measured. A training step stores the largest in it."""


def children(module: Any) -> dict[str, Any]:
    return {str(name): child for name, child in vars(module).items() if isinstance(child, nnx.Module)}


def variables(module: Any, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each parameter's path, the module that holds it, and its key there. A tied one recurs."""
    for key, item in vars(module).items():
        if isinstance(item, nnx.Param | Frozen):
            yield join(prefix, str(key)), module, key
        elif isinstance(item, nnx.Module):
            yield from variables(item, join(prefix, str(key)))


def parameters(module: Any) -> dict[str, Parameter]:
    found = {path: vars(owner)[key] for path, owner, key in variables(module)}
    known = set(map(id, found.values()))
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Param) and id(node) not in known:
            place = ".".join(map(str, path))
            raise UsageError(
                f"{place} is inside a plain list or dict, where it cannot be replaced. Use nnx.List or nnx.Dict."
            )
    return {path: Parameter(item.get_value(), isinstance(item, nnx.Param), id(item)) for path, item in found.items()}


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
    owner, _, name = path.rpartition(".")
    return {str(key): item for key, item in vars(submodule(module, owner)).items()}[name]


def is_sharded(value: Any) -> bool:
    sharding = None if isinstance(value, jax.core.Tracer) else getattr(value, "sharding", None)
    return isinstance(getattr(sharding, "mesh", None), jax.sharding.Mesh) and value.sharding.num_devices > 1


def fill(module: Any, path: str, read: Callable[[Index], Any], device: Any) -> None:
    """Give a parameter its value. `read` is asked only for the parts on this process's devices."""
    target = variable(module, path).get_value()

    @cache  # Replicas share one read.
    def part(bounds: tuple[tuple[int, ...], ...]) -> Any:
        return read(tuple(slice(*pair) for pair in bounds)).astype(target.dtype, copy=False)

    def at(index: Any) -> Any:
        return part(tuple(item.indices(size)[:2] for item, size in zip(index, target.shape, strict=True)))

    if is_sharded(target):
        assign(module, path, jax.make_array_from_callback(target.shape, target.sharding, at))
    else:
        assign(module, path, from_numpy(at(whole(target.shape)), device))
    part.cache_clear()


def wrap_call(module: Any, wrapper: Callable[..., Any]) -> None:
    """Make `module(...)` call `wrapper(module, former_call, ...)`, where `former_call` takes the module too."""
    # NNX rebuilds a module from its class under every transform, so the class must carry this.
    base: Any = type(module)
    object.__setattr__(module, "__class__", _wrapping(base, wrapper))


@cache
def _wrapping(base: Any, wrapper: Callable[..., Any]) -> Any:
    @wraps(base.__call__)
    def call(self: nnx.Module, *args: Any, **kwargs: Any) -> Any:
        return wrapper(self, base.__call__, *args, **kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call, "__module__": base.__module__})


def set_trainable(module: Any, paths: set[str]) -> None:
    """Train these parameters, and freeze the others, by changing the variables' types."""
    places = [(path, owner, key, vars(owner)[key]) for path, owner, key in variables(module)]
    trained = {id(old) for path, _, _, old in places if path in paths}
    changed: dict[int, Any] = {}
    for _, owner, key, old in places:
        kind: Any = nnx.Param if id(old) in trained else Frozen
        if not isinstance(old, kind):
            set_child(
                owner, str(key), changed.setdefault(id(old), kind.from_metadata(old.get_value(), old.get_metadata()))
            )


def own_spec(holder: Any) -> Any:
    """The `PartitionSpec` that a variable was annotated with, as by `nnx.with_partitioning`, or None."""
    annotation = holder.get_metadata().get("out_sharding")
    if not annotation:
        return None
    if is_sharded(value := holder.get_value()):  # Flax has applied it, under axis rules that may have ended since.
        return value.sharding.spec
    if isinstance(annotation, jax.NamedSharding):
        return annotation.spec
    return nnx.get_partition_spec(holder).get_value()


def abstract(shape: tuple[int, ...], dtype: str) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def is_abstract(value: Any) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def is_absent(device: Any) -> bool:
    """Whether it is only a device of a topology, to compile for."""
    return bool(device.client.runtime_type == "compile_only_runtime")


def is_key(value: Any) -> bool:
    return bool(jnp.issubdtype(value.dtype, jax.dtypes.prng_key))


def cast(value: Any, dtype: str) -> Any:
    return abstract(value.shape, dtype) if is_abstract(value) else value.astype(dtype)


def from_numpy(value: Any, device: Any) -> Any:
    return jax.device_put(value, device)


def to_numpy(value: Any, at: tuple[int, ...] = ()) -> Any:
    """`value[at]`. If it is sharded over several processes, all must ask for it."""
    if is_sharded(value):
        return np.asarray(_gathered(value, at, value.sharding.mesh).addressable_data(0))
    return np.asarray(value[at] if at else value)


@partial(jax.jit, static_argnums=2)
def _gathered(value: Any, at: tuple[int, ...], mesh: Any) -> Any:
    return jax.lax.with_sharding_constraint(value[at], jax.NamedSharding(mesh, jax.P()))


def find_device(name: str) -> Any:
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
    """What this process could still allocate there. A device that cannot say shares the host's memory."""
    counts = device.memory_stats() or {}
    return int(counts["bytes_limit"] - counts["bytes_in_use"]) if "bytes_limit" in counts else host_memory.free_bytes()


def device_of(value: Any) -> Any:
    """None for an array on a mesh, beside which a new one must not be tied to a single device."""
    return None if isinstance(value, jax.core.Tracer) or is_sharded(value) else next(iter(jnp.asarray(value).devices()))


def kind_of(device: Any) -> str:
    return "cuda" if device.platform == "gpu" else str(device.platform)


def has_bf16(device: Any) -> bool:
    if device.platform == "gpu":
        major = str(device.compute_capability).partition(".")[0]
        return not major.isdigit() or int(major) >= 8
    return bool(device.platform == "tpu" or cpu.has_bf16())


def move(module: Any, device: Any) -> None:
    """Move what has values. Abstract arrays stay abstract, and a model on a mesh stays there."""
    state = nnx.state(module)
    if not any(map(is_sharded, jax.tree.leaves(state))) and not is_absent(device):
        nnx.update(module, jax.tree.map(lambda x: x if is_abstract(x) else jax.device_put(x, device), state))


def spec_of(value: Any) -> tuple[tuple[str, ...], ...]:
    """For each dimension, the mesh axes that split it."""
    spec: list[tuple[str, ...]] = [()] * value.ndim
    for dimension, axes in enumerate(getattr(getattr(value, "sharding", None), "spec", ())):
        spec[dimension] = (axes,) if isinstance(axes, str) else tuple(axes or ())
    return tuple(spec)
