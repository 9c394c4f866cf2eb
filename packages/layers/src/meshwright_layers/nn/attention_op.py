"""The attention op as a plan sets it, for our layers and for transformers' models alike.

What the op would need as an array of queries x keys, a relative bias or a forgetful mask, is made for a run of
queries at a time, and made again in the backward pass.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array
from meshwright.kernels.masks import DRAWS, draws, query_states
from meshwright.runtime.run import active
from meshwright_layers.nn.chunks import by_runs
from meshwright_layers.nn.documents import starts

QUERIES_AT_ONCE = 256

#: From each key's position less its query's, (..., queries, keys), to a bias of (..., heads, queries, keys).
Relative = Callable[[Array], Array]


@dataclass(frozen=True)
class Attending:
    """The plan's kernels for attention, and its [attention]."""

    kernel: str | None = None
    backward: str | None = None
    decode: str | None = None
    dtype: str | None = None
    softmax_dtype: str | None = None
    forget: tuple[float, float] | None = None

    def cast(self, *arrays: Array) -> list[Array]:
        """In the dtype of attention's products, which by default is that of the last."""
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
        **rule: Any,
    ) -> Array:
        """`rule` has the op's other arguments. A mask or bias of the whole rows' size serves split rows too."""
        xp = namespace(q)
        dtype = v.dtype
        run = active.run
        q, k, v = self.cast(q, k, v)
        rule = {"segment_ids": None, "mask": None, "bias": None} | rule
        if rule.get("kv_segment_ids") is None:
            rule["kv_segment_ids"] = rule["segment_ids"]
        forget_seed = None if self.forget is None else forget_seed
        is_paired = relative is not None or forget_seed is not None
        needs_all_keys = is_paired or is_cross or rule["mask"] is not None or rule["bias"] is not None
        gathers = needs_all_keys and run is not None and run.length_shards > 1 and run.framework == "torch"
        if gathers:
            k, v = _with_all_keys(q, k, v, rule)
        if gathers and run is not None and forget_seed is not None:  # All parts of a row have one ratio.
            forget_seed = run.gather_sequence(xp.reshape(xp.asarray(forget_seed, device=q.device), (1, 1)))[0][0, 0]

        def attend(q: Array, **changes: Any) -> Array:
            with run.decoding() if gathers and run is not None else nullcontext():
                kernels: Any = {"implementation": self.kernel, "backward_implementation": self.backward}
                return ops.attention(q, k, v, softmax_dtype=self.softmax_dtype, **kernels, **rule | changes)

        def attend_run(start: Any, q: Array, segment_ids: Array | None, *pairs: Array | None) -> Array:
            first = rule.get("q_offset", k.shape[1] - length) + start
            queries, keys = (xp.arange(x.shape[1], device=xp.device_of(q)) for x in (q, k))
            mask, bias = (rule[name] if x is None else _swapped(x) for name, x in zip(_PAIRS, pairs, strict=True))
            if relative is not None:
                added = relative(keys - (queries + first)[:, None])[None]
                bias = added if bias is None else bias + added
            if forget_seed is not None:
                kept = self._remembered(forget_seed, q.shape[0], queries + first, keys, rule["kv_segment_ids"])
                mask = kept if mask is None else mask & kept
            return attend(q, segment_ids=segment_ids, mask=mask, bias=bias, q_offset=first)

        if not is_paired:
            return xp.astype(attend(q), dtype, copy=False)
        length = q.shape[1]
        pairs = [None if x is None or x.shape[2] == 1 else _swapped(x) for x in (rule["mask"], rule["bias"])]
        if length <= QUERIES_AT_ONCE:
            return xp.astype(attend_run(0, q, rule["segment_ids"], *pairs), dtype, copy=False)
        return xp.astype(by_runs(attend_run, QUERIES_AT_ONCE, q, rule["segment_ids"], *pairs), dtype, copy=False)

    def _remembered(self, seed: int | Array, batch: int, queries: Array, keys: Array, segment_ids: Any) -> Array:
        """Forgetful causal masking (Liu et al., 2022, arXiv:2210.13432). Each document's first key is always kept."""
        assert self.forget is not None
        xp = namespace(keys)
        least, most = self.forget
        rows = xp.arange(batch, device=xp.device_of(keys))
        keys = xp.astype(keys, xp.int32)
        ratios = least + (most - least) * xp.astype(draws(query_states(seed, rows), keys[:1]), xp.float32) / DRAWS
        limits = xp.astype(ratios * DRAWS, xp.int32)[:, None, None]
        is_first = keys == 0 if segment_ids is None else starts(segment_ids)[:, None]
        return ((draws(query_states(seed, rows, queries)[..., None], keys) >= limits) | is_first)[:, None]


_PAIRS = "mask", "bias"


def _swapped(x: Array) -> Array:
    return namespace(x).permute_dims(x, (0, 2, 1, 3))


def _with_all_keys(q: Array, k: Array, v: Array, rule: dict[str, Any]) -> tuple[Array, Array]:
    """For a process that has a part of each row: whole keys and values. It edits the rule to suit."""
    assert active.run is not None
    xp = namespace(q)
    whole = active.run.gather_sequence
    own_keys = k.shape[1]
    own = whole(q[:1, :, 0, 0].detach())[1]
    k, _ = whole(k)
    v, _ = whole(v)
    length = q.shape[1] * active.run.length_shards
    rule["q_offset"] = own.start + k.shape[1] - length
    if rule["kv_segment_ids"] is not None:
        rule["kv_segment_ids"] = whole(rule["kv_segment_ids"])[0]
    for name in (name for name in _PAIRS if rule[name] is not None):
        x = rule[name][:, :, own] if rule[name].shape[2] == length else rule[name]
        if x.shape[3] == own_keys > 1:
            if x.shape[2] > 1:
                raise UsageError(
                    f"Under mesh.sp, this {name} has only this process's queries and keys. Give it for whole rows."
                )
            x = xp.moveaxis(whole(xp.moveaxis(x, 3, 1))[0], 1, 3)
        rule[name] = x
    return k, v
