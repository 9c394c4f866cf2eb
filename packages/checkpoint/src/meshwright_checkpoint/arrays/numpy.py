"""The backend for NumPy arrays and scalars."""

from collections.abc import Callable
from typing import Any

import numpy as np

from meshwright.state_map import Index, full_index
from meshwright_checkpoint.arrays import Shard


def describe(x: Any) -> tuple[tuple[int, ...], str]:
    return x.shape, x.dtype.name


def kind(x: Any) -> str:
    return "scalar" if isinstance(x, np.generic) else "numpy"


def shards(x: Any, first_rank: int = 0) -> list[Shard]:
    return [Shard(full_index(x.shape), x)]


def local_boxes(x: Any) -> list[Index]:
    return [full_index(x.shape)]


def fetcher(data: Any, *, bypass_queue: bool = False) -> Callable[[], Any]:
    native_dtype = None if data.dtype.isnative else data.dtype.newbyteorder("=")
    return lambda: np.asarray(data, native_dtype)


def on_host(data: Any) -> bool:
    return True


def writable_view(x: Any) -> Any:
    return x if isinstance(x, np.ndarray) and x.flags.writeable and x.dtype.isnative else None


def fill(x: Any, values: list[Any]) -> Any:
    if isinstance(x, np.generic) or not x.flags.writeable:
        return create(values[0], kind(x))
    x[...] = values[0]
    return x


def create(value: Any, kind: str) -> Any:
    if kind == "bytes":
        return value.tobytes()
    return value[()] if kind == "scalar" else value


def detached(x: Any) -> Any:
    return x.copy() if x.flags.writeable else x


def version(x: Any) -> None:
    return None
