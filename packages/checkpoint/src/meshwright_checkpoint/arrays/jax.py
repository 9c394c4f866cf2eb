"""JAX arrays, global ones and random keys too."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import UsageError
from meshwright.modules.jax import is_abstract, is_key
from meshwright.state_map import Index, whole
from meshwright_checkpoint.arrays import Shard

_Bounds = tuple[tuple[int, ...], ...]


def describe(x: Any) -> tuple[tuple[int, ...], str]:
    if isinstance(x, jax.core.Tracer):
        raise UsageError("it is being traced. Save outside jit")
    bits = jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
    return tuple(bits.shape), bits.dtype.name


def kind(x: Any) -> str:
    if is_key(x):
        return "jax" if is_abstract(x) else f"key:{jax.random.key_impl(x)}"
    return "weak" if getattr(x, "weak_type", False) and not x.ndim else "jax"


def shards(x: Any) -> list[Shard]:
    if is_abstract(x) or x.is_deleted():
        raise UsageError("it is abstract, or was donated. Put the array that the step returned into the state")
    holders = defaultdict[_Bounds, set[int]](set)
    shape = describe(x)[0]
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        holders[_bounds(index, shape)].add(device.process_index)
    own = {_bounds(shard.index, shape): shard.data for shard in _bits(x).addressable_shards}

    def replica(bounds: _Bounds) -> tuple[int, int] | None:
        processes = sorted(holders[bounds])
        return None if x.is_fully_addressable else (processes.index(jax.process_index()), len(processes))

    return [Shard(_index(bounds), data, replica(bounds)) for bounds, data in own.items()]


def boxes(x: Any) -> list[Index]:
    shape = describe(x)[0]
    if not _is_placed(x):
        return [whole(shape)]
    indices = x.sharding.addressable_devices_indices_map(x.shape).values()
    return [_index(bounds) for bounds in dict.fromkeys(_bounds(index, shape) for index in indices)]


def fetcher(data: Any, *, aside: bool = False) -> Callable[[], Any]:
    return lambda: np.asarray(data)


def on_host(data: Any) -> bool:
    return bool(data.device.platform == "cpu")


def memory(x: Any) -> None:
    return None


def fill(x: Any, values: list[Any]) -> Any:
    shape = describe(x)[0]
    if _is_placed(x):
        parts = {_bounds(index, shape): value for index, value in zip(boxes(x), values, strict=True)}
        bits = jax.make_array_from_callback(shape, x.sharding, lambda index: parts[_bounds(index, shape)])
    else:  # jit may still move it to where the other arguments are.
        bits = jax.device_put(values[0])
    if not is_key(x):
        return bits
    # `key_impl` takes no abstract key, and JAX 0.10.0 cannot wrap by dtype.
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(jnp.zeros((), x.dtype)))


def create(value: Any, kind: str) -> Any:
    if jax.dtypes.canonicalize_dtype(value.dtype) != value.dtype:
        raise UsageError(f"it is {value.dtype}, which JAX would round. Switch jax_enable_x64 on")
    if kind == "weak":
        return jnp.asarray(value.item())
    if kind.startswith("key:"):
        return jax.random.wrap_key_data(jnp.asarray(value), impl=kind.removeprefix("key:"))
    return jax.device_put(value)


def detached(x: Any) -> Any:
    return x


def version(x: Any) -> bool:
    return not is_abstract(x) and x.is_deleted()


def _bits(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x) else x


def _is_placed(x: Any) -> bool:
    return x.sharding is not None and (is_abstract(x) or x.committed)


def _bounds(index: Any, shape: tuple[int, ...]) -> _Bounds:
    """A key's index lacks the axes of its bits."""
    padded = (*index, *[slice(None)] * len(shape))
    return tuple(part.indices(size)[:2] for part, size in zip(padded, shape, strict=False))


def _index(bounds: _Bounds) -> Index:
    return tuple(slice(*pair) for pair in bounds)
