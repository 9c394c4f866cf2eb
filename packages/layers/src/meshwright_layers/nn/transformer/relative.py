"""T5's relative position bias (Raffel et al., 2019, arXiv:1910.10683)."""

import math

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_layers.initializers import Initializer, normal
from meshwright_layers.nn.attention_op import Relative
from meshwright_layers.nn.transformer import Part, Rngs


class RelativePositionBiases(Part):
    """T5's relative position bias, learnt for each head and bucket of distances.

    Its state is `weight`, of (buckets, heads). Near distances have a bucket each, and far ones share buckets that grow
    logarithmically.

    Args:
        heads: The number of attention heads.
        buckets: The number of buckets, for both directions together.
        max_distance: The distance from which all keys share the last bucket.
        bidirectional: Later keys get half of the buckets. Otherwise they all fall into the query's own bucket.
        embedding_init: The initializer of `weight`. By default, `normal(0.02)`.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
    """

    def __init__(
        self,
        heads: int,
        *,
        buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        embedding_init: Initializer | None = None,
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        self.check_sizes(heads=heads, buckets=buckets, max_distance=max_distance)
        per_direction = buckets // 2 if bidirectional else buckets
        if not 0 < per_direction // 2 < max_distance:
            raise UsageError(f"{buckets} buckets do not suit a max_distance of {max_distance}. Use 32 and 128, or so.")
        self.heads = heads
        self.max_distance = max_distance
        self.by_distance = tuple(
            _signed_bucket(ahead, per_direction, max_distance, bidirectional)
            for ahead in range(-max_distance, max_distance + 1)
        )
        self.weight = self.parameter(embedding_init or normal(), (buckets, heads), self.seeds(rngs))

    def forward(self, queries: int, keys: int | None = None) -> Array:
        """The bias as an array of (1, heads, queries, keys). The last query aligns with the last key.

        Args:
            queries: The number of queries.
            keys: The number of keys. By default, as many.
        """
        table = self.value(self.weight)
        keys = keys or queries
        xp = namespace(table)
        query_indices = xp.arange(queries, device=xp.device_of(table))
        key_indices = xp.arange(keys, device=xp.device_of(table))
        bias_of = self.lookup(self.heads)
        ahead = key_indices - (query_indices + keys - queries)[:, None]
        return bias_of(ahead)[None]

    def buckets(self, ahead: Array) -> Array:
        """The bucket of each key's position less its query's."""
        xp = namespace(ahead)
        by_distance = xp.asarray(self.by_distance, device=xp.device_of(ahead))
        return by_distance[xp.clip(ahead, -self.max_distance, self.max_distance) + self.max_distance]

    def lookup(self, heads: int) -> Relative:
        """The bias as a function of distances, for a rank that computes so many of the heads."""
        table: Array = self.value(self.weight)
        if heads != self.heads and active.run is not None:
            table = active.run.feature_shard(table, 1)
        return lambda ahead: namespace(ahead).moveaxis(table[self.buckets(ahead)], -1, -3)


def _signed_bucket(ahead: int, per_direction: int, max_distance: int, bidirectional: bool) -> int:
    """The bucket of a key that is so far ahead of its query. Those of later keys follow those of earlier ones."""
    if ahead <= 0:
        return _bucket(-ahead, per_direction, max_distance)
    return per_direction + _bucket(ahead, per_direction, max_distance) if bidirectional else 0


def _bucket(distance: int, count: int, max_distance: int) -> int:
    exact = count // 2
    if distance < exact:
        return distance
    # A distance on the edge between two buckets is in the further one, however the logarithms round.
    further = math.log(distance / exact) / math.log(max_distance / exact) * (count - exact) + 1e-9
    return min(count - 1, exact + int(further))
