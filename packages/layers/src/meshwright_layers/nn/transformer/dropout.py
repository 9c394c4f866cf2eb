"""Dropout by a hash of a seed and each element's place, so that both frameworks have one arithmetic."""

from typing import Any

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright.kernels.masks import keeps, query_states
from meshwright.runtime.run import active


class Dropout:
    """A rate, and a stream of seeds. The frameworks' halves are also their stock dropout modules."""

    rate: Any

    def next_seed(self, like: Array) -> Array | None:
        """An int32 scalar, or None in evaluation."""
        raise NotImplementedError

    def forward(self, x: Array, features: int | None = None) -> Array:
        """`features` is the whole size of the last axis, of which tp may have left this process a share."""
        if not self.rate or (seed := self.next_seed(x)) is None:
            return x
        xp = namespace(x)
        *places, last = (xp.arange(size, dtype=xp.int32, device=xp.device_of(x)) for size in (1, *x.shape))
        if features not in (None, x.shape[-1]) and active.run is not None:
            last = active.run.own_features(xp.arange(features, dtype=xp.int32, device=xp.device_of(x)), 0)
        return _dropped(x, keeps(query_states(seed, *places)[0][..., None], last, self.rate), self.rate)

    def rows(self, x: Array, rate: float) -> Array:
        """Drop whole samples (Huang et al., 2016, arXiv:1603.09382)."""
        if not rate or (seed := self.next_seed(x)) is None:
            return x
        xp = namespace(x)
        rows = xp.arange(x.shape[0], dtype=xp.int32, device=xp.device_of(x))
        return _dropped(x, xp.reshape(keeps(query_states(seed, rows), rows, rate), (-1, *[1] * (x.ndim - 1))), rate)


def checked_rate(rate: float) -> float:
    if not 0 <= rate < 1:
        raise UsageError(f"A rate of dropout must be in [0, 1), not {rate}.")
    return float(rate)


def _dropped(x: Array, is_kept: Array, rate: float) -> Array:
    return namespace(x).where(is_kept, x / (1 - rate), 0.0)
