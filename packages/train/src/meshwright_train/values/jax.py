"""Brings a JAX array to the host without waiting for the computation that makes it."""

from functools import partial
from typing import Any

import jax
import numpy as np

from meshwright import UsageError
from meshwright_train.values import PendingValue


def start_transfer(x: Any) -> PendingValue:
    """Of an array that is sharded over processes, each keeps its own samples."""
    if isinstance(x, jax.core.Tracer):
        raise UsageError("A value cannot be reported under jit. Return it from the step, and report it outside.")
    if x.is_fully_addressable:
        return _copy_async(x, is_shared=False)
    if x.is_fully_replicated:
        return _copy_async(x.addressable_data(0), is_shared=True)
    shards = [shard.data for shard in x.addressable_shards if shard.replica_id == 0]

    def wait() -> Any:
        samples = [np.ravel(_wait(shard)) for shard in shards]
        return np.concatenate([np.zeros(0), *samples])  # A process may have no shard of its own.

    return PendingValue(x.is_ready, wait)


def _copy_async(x: Any, *, is_shared: bool) -> PendingValue:
    x.copy_to_host_async()
    return PendingValue(lambda: x.is_deleted() or x.is_ready(), partial(_wait, x), is_shared)


def _wait(x: Any) -> Any:
    if x.is_deleted():
        raise UsageError("A reported array was donated to a later step. Report a copy, or a result of its own.")
    return np.asarray(x)
