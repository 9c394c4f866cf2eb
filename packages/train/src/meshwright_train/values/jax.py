"""Brings a JAX array to the host without waiting for the computation that makes it."""

from functools import partial
from typing import Any

import jax
import numpy as np

from meshwright import UsageError
from meshwright_train.values import Arriving


def hold(x: Any) -> Any:
    """Of an array that is split between processes, each keeps its own samples."""
    if isinstance(x, jax.core.Tracer):
        raise UsageError("A value cannot be reported under jit. Return it from the step, and report it outside.")
    if x.is_fully_addressable:
        return _arriving(x, is_shared=False)
    if x.is_fully_replicated:
        return _arriving(x.addressable_data(0), is_shared=True)
    parts = [shard.data for shard in x.addressable_shards if shard.replica_id == 0]
    return Arriving(x.is_ready, lambda: np.concatenate([np.zeros(0), *(np.ravel(_wait(part)) for part in parts)]))


def _arriving(x: Any, *, is_shared: bool) -> Arriving:
    x.copy_to_host_async()
    return Arriving(lambda: x.is_deleted() or x.is_ready(), partial(_wait, x), is_shared)


def _wait(x: Any) -> Any:
    if x.is_deleted():
        raise UsageError("A reported array was donated to a later step. Report a copy, or a result of its own.")
    return np.asarray(x)
