"""The attention op as a plan configures it, for our layers and for transformers' models alike.

What the op would need as an array of queries x keys, a relative bias or a forgetful mask, is made for a chunk of
queries at a time, and made again in the backward pass.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array
from meshwright.kernels.masks import DRAW_RANGE, query_states, uniform_draws
from meshwright.runtime.run import active
from meshwright_layers.nn.chunks import by_slices
from meshwright_layers.nn.documents import starts

#: The queries in a chunk, where an array of queries x keys has to be made.
QUERIES_AT_ONCE = 256

#: From each key's position less its query's, (..., queries, keys), to a bias of (..., heads, queries, keys).
Relative = Callable[[Array], Array]

# The op's arguments that have an integer for each query, and a `kv_` counterpart for each key.
_PER_TOKEN = ("segment_ids", "branch_ids", "positions")


@dataclass(frozen=True)
class AttentionOp:
    """`ops.attention`, with the plan's kernels and its [attention] section.

    Attributes:
        kernel: The kernel of the forward pass. None lets dispatch choose.
        backward: The kernel of the backward pass.
        decode: The kernel of `ops.decode_attention`.
        dtype: The dtype of attention's matmuls.
        softmax_dtype: The dtype that the scores are rounded to.
        forget: For forgetful causal masking, the least and the most of the keys to hide, as ratios.
    """

    kernel: str | None = None
    backward: str | None = None
    decode: str | None = None
    dtype: str | None = None
    softmax_dtype: str | None = None
    forget: tuple[float, float] | None = None

    def cast(self, *arrays: Array) -> list[Array]:
        """Cast to the dtype of attention's matmuls, which by default is that of the last array."""
        xp = namespace(arrays[0])
        dtype = arrays[-1].dtype if self.dtype is None else getattr(xp, self.dtype)
        return [xp.astype(x, dtype, copy=False) for x in arrays]

    def __call__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        is_cross: bool = False,
        relative: Relative | None = None,
        forget_seed: int | Array | None = None,
        sinks: Array | None = None,
        **arguments: Any,
    ) -> Array:
        """Attend. `arguments` are the op's others. Under `mesh.sp`, a mask or bias may be for whole sequences.

        Under `mesh.tp`, `sinks` may be those of all heads.
        """
        xp = namespace(q)
        dtype = v.dtype
        length = q.shape[1]
        q, k, v = self.cast(q, k, v)
        arguments = dict.fromkeys((*_PER_TOKEN, "mask", "bias")) | arguments
        arguments["sinks"] = local_sinks(sinks, q)
        for name in _PER_TOKEN:
            if arguments.get(f"kv_{name}") is None:
                arguments[f"kv_{name}"] = arguments[name]
        if relative is not None and arguments["branch_ids"] is not None and arguments["positions"] is None:
            raise UsageError("A relative bias over branches counts their positions. Pass positions with branch_ids.")
        if self.forget is None:
            forget_seed = None

        run = active.run
        builds_pair_arrays = relative is not None or forget_seed is not None
        has_pair_arrays = arguments["mask"] is not None or arguments["bias"] is not None
        needs_all_keys = builds_pair_arrays or has_pair_arrays or is_cross
        scope: Callable[[], Any] = nullcontext
        if needs_all_keys and run is not None and run.length_shards > 1 and run.framework == "torch":
            k, v = _gather_keys(q, k, v, arguments)
            scope = run.decoding  # The op must not gather them again.
            if forget_seed is not None:  # All shards of a sequence must draw one ratio.
                local_seed = xp.reshape(xp.asarray(forget_seed, device=q.device), (1, 1))
                all_seeds, _ = run.gather_sequence(local_seed)
                forget_seed = all_seeds[0, 0]

        def attend(q: Array, **overrides: Any) -> Array:
            kernels: Any = {"implementation": self.kernel, "backward_implementation": self.backward}
            with scope():
                return ops.attention(q, k, v, softmax_dtype=self.softmax_dtype, **kernels, **arguments | overrides)

        def attend_chunk(start: Any, q: Array, chunk_mask: Any, chunk_bias: Any, *chunk_ids: Any) -> Array:
            per_token = dict(zip(_PER_TOKEN, chunk_ids, strict=True))
            q_offset = arguments.get("q_offset", k.shape[1] - length) + start
            queries = xp.arange(q.shape[1], device=xp.device_of(q))
            keys = xp.arange(k.shape[1], device=xp.device_of(q))
            mask = arguments["mask"] if chunk_mask is None else _swap_heads_and_queries(chunk_mask)
            bias = arguments["bias"] if chunk_bias is None else _swap_heads_and_queries(chunk_bias)
            if relative is not None:
                if per_token["positions"] is None:
                    relative_bias = relative(keys - (queries + q_offset)[:, None])[None]
                else:
                    relative_bias = relative(arguments["kv_positions"][:, None] - per_token["positions"][..., None])
                bias = relative_bias if bias is None else bias + relative_bias
            if forget_seed is not None:
                key_segments = arguments["kv_segment_ids"]
                remembered = self._forgetful_mask(forget_seed, q.shape[0], queries + q_offset, keys, key_segments)
                mask = remembered if mask is None else mask & remembered
            return attend(q, mask=mask, bias=bias, q_offset=q_offset, **per_token)

        if not builds_pair_arrays:
            return xp.astype(attend(q), dtype, copy=False)
        per_query = [q, _by_query(arguments["mask"]), _by_query(arguments["bias"])]
        per_query += [arguments[name] for name in _PER_TOKEN]
        if length <= QUERIES_AT_ONCE:
            return xp.astype(attend_chunk(0, *per_query), dtype, copy=False)
        return xp.astype(by_slices(attend_chunk, QUERIES_AT_ONCE, *per_query), dtype, copy=False)

    def _forgetful_mask(self, seed: int | Array, batch: int, queries: Array, keys: Array, segment_ids: Any) -> Array:
        """Forgetful causal masking (Liu et al., 2022, arXiv:2210.13432). Each document's first key is always kept."""
        assert self.forget is not None
        xp = namespace(keys)
        least, most = self.forget
        sequences = xp.arange(batch, device=xp.device_of(keys))
        keys = xp.astype(keys, xp.int32)
        sequence_draws = xp.astype(uniform_draws(query_states(seed, sequences), keys[:1]), xp.float32)
        ratios = least + (most - least) * sequence_draws / DRAW_RANGE
        thresholds = xp.astype(ratios * DRAW_RANGE, xp.int32)[:, None, None]
        is_first = keys == 0 if segment_ids is None else starts(segment_ids)[:, None]
        is_kept = uniform_draws(query_states(seed, sequences, queries)[..., None], keys) >= thresholds
        return (is_kept | is_first)[:, None]


def local_sinks(sinks: Array | None, q: Array) -> Array | None:
    """The attention sinks of the heads that `q` has, which under `mesh.tp` in PyTorch may be only this rank's."""
    if sinks is None or active.run is None or sinks.shape[0] == q.shape[2]:
        return sinks
    return active.run.feature_shard(sinks, 0)


def _swap_heads_and_queries(x: Array) -> Array:
    return namespace(x).permute_dims(x, (0, 2, 1, 3))


def _by_query(x: Array | None) -> Array | None:
    """A mask or bias with the queries on its second axis, to be cut into chunks. None if all queries share it."""
    if x is None or x.shape[2] == 1:
        return None
    return _swap_heads_and_queries(x)


def _gather_keys(q: Array, k: Array, v: Array, arguments: dict[str, Any]) -> tuple[Array, Array]:
    """All-gather the keys and values, for a rank that has a shard of each sequence. It edits `arguments` to suit."""
    assert active.run is not None
    xp = namespace(q)
    gather = active.run.gather_sequence
    local_keys = k.shape[1]
    local_queries = gather(q[:1, :, 0, 0].detach())[1]
    k, _ = gather(k)
    v, _ = gather(v)
    full_length = q.shape[1] * active.run.length_shards
    arguments["q_offset"] = local_queries.start + k.shape[1] - full_length
    for name in _PER_TOKEN:
        if arguments[f"kv_{name}"] is not None:
            arguments[f"kv_{name}"], _ = gather(arguments[f"kv_{name}"])
    for name in ("mask", "bias"):
        x = arguments[name]
        if x is None:
            continue
        if x.shape[2] == full_length:
            x = x[:, :, local_queries]
        if x.shape[3] == local_keys and local_keys > 1:
            if x.shape[2] > 1:
                raise UsageError(
                    f"Under mesh.sp, this {name} has only this process's queries and keys. Give it for whole rows."
                )
            x, _ = gather(xp.moveaxis(x, 3, 1))
            x = xp.moveaxis(x, 1, 3)
        arguments[name] = x
    return k, v
