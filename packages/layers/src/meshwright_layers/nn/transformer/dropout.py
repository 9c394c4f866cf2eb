"""Dropout by a hash of a seed and each element's index, so that both frameworks have one arithmetic."""

from typing import Any

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright.kernels.masks import dropout_keep_mask, query_states
from meshwright.runtime.run import active


class Dropout:
    """Dropout with a rate and a stream of seeds. Each backend's subclass is also its framework's stock dropout."""

    rate: Any

    def next_seed(self, like: Array) -> Array | None:
        """An int32 scalar, or None in evaluation."""
        raise NotImplementedError

    def forward(self, x: Array, features: int | None = None) -> Array:
        """Drop elements. `features` is the full size of the last axis, of which this rank may have a shard."""
        seed = self.next_seed(x) if self.rate else None
        if seed is None:
            return x
        *leading, columns = (_indices(size, x) for size in (1, *x.shape))
        if features is not None and features != x.shape[-1] and active.run is not None:
            columns = active.run.feature_shard(_indices(features, x), 0)
        states = query_states(seed, *leading)[0][..., None]
        return _dropped(x, dropout_keep_mask(states, columns, self.rate), self.rate)

    def drop_path(self, x: Array, rate: float) -> Array:
        """Stochastic depth: drop whole samples (Huang et al., 2016, arXiv:1603.09382)."""
        seed = self.next_seed(x) if rate else None
        if seed is None:
            return x
        samples = _indices(x.shape[0], x)
        is_kept = dropout_keep_mask(query_states(seed, samples), samples, rate)
        is_kept = namespace(x).reshape(is_kept, (-1, *[1] * (x.ndim - 1)))
        return _dropped(x, is_kept, rate)


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UsageError(f"A rate of dropout must be in [0, 1), not {rate}.")
    return float(rate)


def _indices(size: int, like: Array) -> Array:
    xp = namespace(like)
    return xp.arange(size, dtype=xp.int32, device=xp.device_of(like))


def _dropped(x: Array, is_kept: Array, rate: float) -> Array:
    return namespace(x).where(is_kept, x / (1 - rate), 0.0)
