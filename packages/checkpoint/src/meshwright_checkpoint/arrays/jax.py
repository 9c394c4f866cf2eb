"""The backend for JAX arrays, including global arrays and random keys."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from meshwright import UsageError
from meshwright.modules.jax import is_abstract, is_key
from meshwright.state_map import Index, full_index
from meshwright_checkpoint.arrays import Shard

# An index as (start, stop) pairs, which can be hashed.
_Bounds = tuple[tuple[int, ...], ...]


def describe(x: Any) -> tuple[tuple[int, ...], str]:
    if isinstance(x, jax.core.Tracer):
        raise UsageError("it is being traced. Save outside jit")
    data = jax.eval_shape(jax.random.key_data, x) if is_key(x) else x
    return tuple(data.shape), data.dtype.name


def kind(x: Any) -> str:
    if is_key(x):
        return "jax" if is_abstract(x) else f"key:{jax.random.key_impl(x)}"
    return "weak" if getattr(x, "weak_type", False) and not x.ndim else "jax"


def shards(x: Any, first_rank: int = 0) -> list[Shard]:
    if is_abstract(x) or x.is_deleted():
        raise UsageError("it is abstract, or was donated. Put the array that the step returned into the state")
    shape, _ = describe(x)
    processes_by_box = defaultdict[_Bounds, set[int]](set)
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        processes_by_box[_bounds(index, shape)].add(device.process_index)
    local_data = {_bounds(shard.index, shape): shard.data for shard in _raw_data(x).addressable_shards}

    def replica(bounds: _Bounds) -> tuple[int, int] | None:
        if x.is_fully_addressable:
            return None
        processes = sorted(processes_by_box[bounds])
        return processes.index(jax.process_index()), len(processes)

    return [Shard(_index(bounds), data, replica(bounds)) for bounds, data in local_data.items()]


def local_boxes(x: Any) -> list[Index]:
    shape, _ = describe(x)
    if not _is_placed(x):
        return [full_index(shape)]
    indices = x.sharding.addressable_devices_indices_map(x.shape).values()
    distinct = dict.fromkeys(_bounds(index, shape) for index in indices)
    return [_index(bounds) for bounds in distinct]


def fetcher(data: Any, *, bypass_queue: bool = False) -> Callable[[], Any]:
    return lambda: np.asarray(data)


def on_host(data: Any) -> bool:
    return bool(data.device.platform == "cpu")


def writable_view(x: Any) -> None:
    return None


def fill(x: Any, values: list[Any]) -> Any:
    shape, _ = describe(x)
    if _is_placed(x):
        by_box = {_bounds(index, shape): value for index, value in zip(local_boxes(x), values, strict=True)}
        data = jax.make_array_from_callback(shape, x.sharding, lambda index: by_box[_bounds(index, shape)])
    else:  # jit may still move it to where the other arguments are.
        data = jax.device_put(values[0])
    if not is_key(x):
        return data
    # `key_impl` takes no abstract key, and JAX 0.10.0 cannot wrap by dtype.
    impl = jax.random.key_impl(jnp.zeros((), x.dtype))
    return jax.random.wrap_key_data(data, impl=impl)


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


def _raw_data(x: Any) -> Any:
    return jax.random.key_data(x) if is_key(x) else x


def _is_placed(x: Any) -> bool:
    return x.sharding is not None and (is_abstract(x) or x.committed)


def _bounds(index: Any, shape: tuple[int, ...]) -> _Bounds:
    # A random key's index lacks the axes of its raw data.
    padded = (*index, *[slice(None)] * len(shape))
    return tuple(span.indices(size)[:2] for span, size in zip(padded, shape, strict=False))


def _index(bounds: _Bounds) -> Index:
    return tuple(slice(*pair) for pair in bounds)
