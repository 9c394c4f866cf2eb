"""The ops of hybrid models on a mesh: the gated delta rule, and the short convolution.

The delta rule needs whole sequences, so devices trade their part of the length for a part of the heads. The convolution
needs only a halo: the few tokens before each part.
"""

from collections.abc import Callable
from typing import Any

from meshwright.arrays import Array, namespace


def convolve_across_shards(
    all_gather: Callable[[Array, int], Array],
    rank: Any,
    on_shard: Callable[..., Array],
    x: Array,
    weight: Array,
    bias: Array | None,
    segment_ids: Array | None,
    **options: Any,
) -> Array:
    """This device's shard of the short convolution. `all_gather` joins the shards of the length, with a gradient."""
    xp = namespace(x)
    reach = weight.shape[1] - 1
    if reach == 0:
        return on_shard(x, weight, bias, segment_ids, **options)
    tail = min(reach, x.shape[1])
    halo = rank * tail + xp.arange(reach, device=xp.device_of(x))

    def with_halo(tokens: Array) -> Array:
        before_all = xp.zeros((tokens.shape[0], reach, *tokens.shape[2:]), dtype=tokens.dtype, device=xp.device_of(x))
        tails = xp.concat([before_all, all_gather(tokens[:, -tail:], 1)], axis=1)
        return xp.concat([tails[:, halo], tokens], axis=1)

    if segment_ids is not None:
        segment_ids = with_halo(segment_ids)
    return on_shard(with_halo(x), weight, bias, segment_ids, **options)[:, reach:]
