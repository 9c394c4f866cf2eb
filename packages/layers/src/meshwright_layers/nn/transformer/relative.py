"""T5's bias by relative position (Raffel et al., 2019, arXiv:1910.10683)."""

import math

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_layers.initializers import Initializer, normal
from meshwright_layers.nn.attention_op import Relative
from meshwright_layers.nn.transformer import Part, Rngs


class RelativePositionBiases(Part):
    """A learnt bias for each head and bucket of distances. Its state is `weight`, of (buckets, heads).

    Near distances have a bucket each, and far ones share buckets that grow up to `max_distance`.
    Unless it is `bidirectional`, all later keys fall into the query's own bucket.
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
        each = buckets // 2 if bidirectional else buckets
        if not 0 < each // 2 < max_distance:
            raise UsageError(f"{buckets} buckets do not suit a max_distance of {max_distance}. Use 32 and 128, or so.")
        self.heads = heads
        self.max_distance = max_distance
        self.by_distance = tuple(
            _bucket(abs(ahead), each, max_distance) + each * (ahead > 0) if bidirectional or ahead <= 0 else 0
            for ahead in range(-max_distance, max_distance + 1)
        )
        self.weight = self.parameter(embedding_init or normal(), (buckets, heads), self.seeds(rngs))

    def forward(self, queries: int, keys: int | None = None) -> Array:
        """The bias for so many queries and keys, (1, heads, queries, keys). The last ones align."""
        table = self.value(self.weight)
        keys = keys or queries
        xp = namespace(table)
        q, k = (xp.arange(size, device=xp.device_of(table)) for size in (queries, keys))
        return self.lookup(self.heads)(k - (q + keys - queries)[:, None])[None]

    def buckets(self, ahead: Array) -> Array:
        """The bucket of each key's position less its query's."""
        xp = namespace(ahead)
        most = self.max_distance
        return xp.asarray(self.by_distance, device=xp.device_of(ahead))[xp.clip(ahead, -most, most) + most]

    def lookup(self, heads: int) -> Relative:
        """The bias as a function of distances, for a process that computes so many of the heads."""
        table = self.value(self.weight)
        if heads != self.heads and active.run is not None:
            table = active.run.own_features(table, 1)
        return lambda ahead: namespace(ahead).moveaxis(table[self.buckets(ahead)], -1, -3)  # type: ignore[index]


def _bucket(distance: int, count: int, max_distance: int) -> int:
    if distance < (exact := count // 2):
        return distance
    # A distance on the edge between two buckets is in the further one, however the logarithms round.
    further = math.log(distance / exact) / math.log(max_distance / exact) * (count - exact) + 1e-9
    return min(count - 1, exact + int(further))
