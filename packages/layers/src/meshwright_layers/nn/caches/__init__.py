"""KV caches: dense, sliding or paged, perhaps quantized, and split over heads or slots. One logic serves them all.

A row's token t goes to slot t, or in a sliding cache to slot t modulo the window. Slots lie in pages, and
without paging a row has one. A mesh splits the slots of each page.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any, Self

import numpy as np

from meshwright import QuantizedArray, Record, UsageError, namespace, ops, static
from meshwright.arrays import Array, framework_of, widen
from meshwright.interfaces import Quantizer
from meshwright.options import validate
from meshwright.runtime.run import active
from meshwright_layers.nn.attention_op import QUERIES_AT_ONCE, Attending, Relative
from meshwright_layers.options import CacheOptions

Stored = Array | QuantizedArray


class KVCache(Record, frozen=True, eq=False):
    """The keys and values that an attention layer has seen. Make one with `KVCache.empty`.

    A layer takes it and returns the next. In PyTorch the two share their arrays, so use only the newer.
    `lengths` is (layers, batch), and `keys` and `values` are (layers, pages, slots, kv_heads, head_dim).
    """

    options: CacheOptions = static()
    quantizer: Quantizer | None = static()
    #: Each row's room: as numbers until the arrays are made, and then as one of them.
    sizes: tuple[int, ...] = static()
    capacities: Array = None
    layers: int = static(default=1)
    #: The slots of a sliding cache's ring, and of a page on all devices.
    ring: int | None = static(default=None)
    page_size: int = static(default=0)
    is_empty: bool = static(default=True)
    keys: Stored | None = None
    values: Stored | None = None
    lengths: Array | None = None
    pages: Array | None = None
    layer: Array | None = None

    @classmethod
    def empty(cls, capacities: Sequence[int], options: CacheOptions | None = None, **settings: Any) -> Self:
        """With room for so many tokens in each row. The settings are the keys of a plan's [cache].

        Its arrays are made when a layer first uses it. A row that outgrows its room gives NaN.
        """
        sizes = np.asarray(capacities)
        if sizes.ndim != 1 or not sizes.size or sizes.dtype.kind not in "iu" or sizes.min() < 1:
            raise UsageError(f"A cache needs a positive capacity for each row, as in [128] * batch, not {capacities}.")
        given = {} if options is None else options.model_dump(exclude_unset=True)
        options = validate(CacheOptions, given | settings, "cache")
        return cls(options, options.quantizer(), tuple(sizes.tolist()))

    @property
    def nbytes(self) -> int:
        """The size of the keys and values that this process can address."""
        stored = [x for x in (self.keys, self.values) if x is not None]
        return sum(
            x.nbytes for it in stored for x in (it.parts().values() if isinstance(it, QuantizedArray) else (it,))
        )

    def window(self, own: int | None) -> int | None:
        """The window that it gives a layer which has this one of its own."""
        return min(filter(None, (own, self.options.window)), default=None)

    def taken(self, like: Array) -> Array:
        """How many tokens each row has been given."""
        xp = namespace(like)
        if self.lengths is None:
            return xp.zeros(len(self.sizes), dtype=xp.int32, device=xp.device_of(like))
        return self.lengths[self._layer]

    def allocated(self, k: Array, v: Array, window: int | None) -> Self:
        """With arrays for keys and values like these, if it has none."""
        if self.keys is not None:
            return self
        xp = namespace(k)
        options = self.options
        shards, shard = _shards()
        sizes = np.array(self.sizes)
        window = self.window(window)
        ring = window if window and options.name != "dense" and window < sizes.max() else None
        slots = np.minimum(sizes, ring or sizes)
        size = options.page_size if options.name == "paged" else int(slots.max())
        size += -size % shards
        counts = -(-slots // size)
        # A row's spare entries point to its last page. They are never written, and masked when they are read.
        table = (counts.cumsum() - counts)[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        lead = self.layers, int(counts.sum()), size if shard is None else size // shards

        def zeros(x: Array) -> Array:
            return xp.zeros((*lead, *x.shape[2:]), dtype=x.dtype, device=xp.device_of(k))

        def integers(values: Any) -> Array:
            return xp.asarray(np.array(values, np.int32), device=xp.device_of(k))

        return self.replace(
            keys=_mapped(zeros, self._stored(k[:1, :1])),
            values=_mapped(zeros, self._stored(v[:1, :1])),
            lengths=integers(np.zeros((self.layers, len(sizes)))),
            capacities=integers(sizes if options.name == "paged" else np.full_like(sizes, sizes.max())),
            pages=integers(table) if options.name == "paged" else None,
            ring=ring,
            page_size=size,
            sizes=(),
        )._placed()

    def attend(
        self,
        how: Attending,
        q: Array,
        k: Array,
        v: Array,
        counts: Array | None = None,
        *,
        window: int | None = None,
        relative: Relative | None = None,
        **scoring: Any,
    ) -> tuple[Array, Self]:
        """Causal attention of new tokens, and the cache that has them too. `counts` says how many of each row are real.

        A quantized cache rounds the new keys and values before they are used, so how a text is fed changes nothing.
        """
        xp = namespace(q)
        dtype = v.dtype
        rows = len(self.sizes) or self.capacities.shape[0]
        if q.shape[0] != rows or (counts is not None and tuple(counts.shape) != (rows,)):
            raise UsageError(f"This cache has {rows} rows, so the input and its counts must have as many.")
        if (run := active.run) is not None and run.framework == "torch" and run.length_shards > 1:
            raise UsageError("Under mesh.sp, use a cache inside `with run.decoding()`, and give it whole rows.")
        q, k, v = how.cast(*(xp.stop_gradient(x) for x in (q, k, v)))
        cache = self.allocated(k, v, window)
        window = self.window(window)
        before = cache.taken(q)
        stored = (cache._stored(k), cache._stored(v))
        after = before + (q.shape[1] if counts is None else xp.astype(counts, xp.int32))
        fits = after <= cache.capacities
        if xp.is_concrete(fits) and xp.device_kind(fits) == "cpu" and not xp.all(fits):
            raise UsageError(f"A row of this cache would have {int(xp.max(after))} tokens. Make it with more room.")
        is_one_step = q.shape[1] == 1 and relative is None and _shards()[1] is None and not cache.is_empty
        if not is_one_step:
            k, v = (x.dequantize(q.dtype) if isinstance(x, QuantizedArray) else x for x in stored)
            if cache.is_empty:
                output = how(q, k, v, causal=True, window=window, relative=relative, **scoring)
            else:
                output = cache._attend_to_both(how, q, k, v, window, relative, scoring)
        cache = cache._with(stored, before, after)
        if is_one_step:
            output = cache._decode(how, q, window, scoring)
        return xp.astype(xp.where(fits[:, None, None, None], output, xp.nan), dtype, copy=False), cache

    @property
    def _layer(self) -> Any:
        return 0 if self.layer is None else self.layer

    def _stored(self, x: Array) -> Stored:
        if (quantizer := self.quantizer) is None:
            return x
        return QuantizedArray(*quantizer.quantize(x), x.shape[-1], quantizer)

    def _placed(self) -> Self:
        if (run := active.run) is None or run.framework != "jax":
            return self
        axes = None, "batch" if self.pages is None else None, "kv_length", "kv_heads", None
        keys, values = (
            _mapped(lambda x: run.constrain(x, *axes, mode="decode"), it) for it in (self.keys, self.values)
        )
        small = {name: getattr(self, name) for name in ("capacities", "lengths", "pages")}
        whole = {name: run.constrain(x, *[None] * x.ndim) for name, x in small.items() if x is not None}
        return self.replace(keys=keys, values=values, **whole)

    def _with(self, new: tuple[Stored, Stored], before: Array, after: Array) -> Self:
        """The new tokens, written to their slots."""
        xp = namespace(before)
        half = import_module(f"{__name__}.{framework_of(before)}")
        rows, tokens = (xp.arange(size, device=xp.device_of(before)) for size in new[0].shape[:2])
        positions = before[:, None] + tokens
        ends = after[:, None]
        is_written = (positions < ends) & (ends <= self.capacities[:, None])
        if self.ring is not None:
            is_written = is_written & (positions >= ends - self.ring)
            positions = positions % self.ring
        page = xp.broadcast_to(rows[:, None], positions.shape)
        slot = positions % self.page_size
        if self.pages is not None:
            page = self.pages[page, xp.clip(positions // self.page_size, 0, self.pages.shape[1] - 1)]
        shards, shard = _shards()
        if shard is not None:
            own = self.page_size // shards
            is_written = is_written & (slot // own == shard)
            slot = slot % own
        keys, values = (
            _mapped(lambda whole, x: half.put(whole, self._layer, page, slot, is_written, x), old, fresh)
            for old, fresh in zip((self.keys, self.values), new, strict=True)
        )
        lengths = half.put_row(self.lengths, self._layer, after)
        return self.replace(keys=keys, values=values, lengths=lengths, is_empty=False)._placed()

    def _decode(self, how: Attending, q: Array, window: int | None, scoring: dict[str, Any]) -> Array:
        """Keys are turned before they are stored, so their order in a ring does not matter."""
        lengths = self.taken(q)
        kernel = how.decode
        if self.ring is not None:
            lengths = namespace(q).clip(lengths, 0, self.ring)
            window = None
        if _shards()[0] > 1:
            if kernel not in (None, "portable", "reference"):
                raise UsageError(
                    f"The {kernel} kernel cannot read a cache that is split along its length. Remove "
                    "kernels.decode_attention, or set sharding.decode_axes = { kv_length = [] }."
                )
            kernel = kernel or "portable"
        k, v = (_mapped(lambda x: x[self._layer], it) for it in (self.keys, self.values))
        return ops.decode_attention(q, k, v, lengths, pages=self.pages, window=window, implementation=kernel, **scoring)

    def _attend_to_both(
        self, how: Attending, q: Array, k: Array, v: Array, window: int | None, relative: Any, scoring: dict[str, Any]
    ) -> Array:
        """To the slots and the new tokens, by their positions. A process that has some of the slots does those."""
        xp = namespace(q)
        run = active.run
        shards, shard = _shards()
        before = self.taken(q)[:, None]
        own = self.page_size if shard is None else self.page_size // shards
        count = 1 if self.pages is None else self.pages.shape[1]
        page, slot, token = (xp.arange(size, device=xp.device_of(q)) for size in (count, own, q.shape[1]))
        slots = xp.reshape(page[:, None] * self.page_size + slot + (shard or 0) * own, (1, -1))
        held = slots if self.ring is None else slots + (before - 1 - slots) // self.ring * self.ring
        is_held = (slots < before) & (slots < (self.ring or 2**30))
        fresh = before + token
        places = xp.concat([xp.where(is_held, held, 2**30), xp.full_like(fresh, 2**30) if shard else fresh], axis=1)

        def rows(stored: Stored | None, new: Array) -> Array:
            old = _mapped(lambda x: x[self._layer] if self.pages is None else x[self._layer][self.pages], stored)
            old = old.dequantize(q.dtype) if isinstance(old, QuantizedArray) else old
            return xp.concat([xp.reshape(old, (q.shape[0], -1, *new.shape[2:])), new], axis=1)

        k = rows(self.keys, k)
        v = rows(self.values, v)
        outputs = []
        scoring = scoring | {"return_lse": True, "softmax_dtype": how.softmax_dtype, "implementation": how.kernel}
        for start in range(0, q.shape[1], QUERIES_AT_ONCE):
            part = slice(start, start + QUERIES_AT_ONCE)
            ahead = places[:, None] - fresh[:, part, None]
            mask = ((ahead <= 0) & (ahead > -(window or 2**30)))[:, None]
            with nullcontext() if run is None else run.decoding():
                output, lse = ops.attention(q[:, part], k, v, mask=mask, bias=relative and relative(ahead), **scoring)
            if shard is not None and run is not None:
                both = run.gather_cache_shards(xp.concat([widen(output), lse[..., None]], axis=-1))
                shares = xp.exp(both[..., -1:] - xp.max(both[..., -1:], axis=0))
                output = xp.astype(xp.sum(both[..., :-1] * shares, axis=0) / xp.sum(shares, axis=0), q.dtype)
            outputs.append(output)
        return xp.concat(outputs, axis=1)


def _shards() -> tuple[int, int | None]:
    return (1, None) if active.run is None else active.run.cache_shards()


def _mapped(function: Callable[..., Array], *stored: Any) -> Any:
    """Applied to dense arrays, or to the codes and to the scales of quantized ones."""
    if not isinstance(first := stored[0], QuantizedArray):
        return function(*stored)
    codes = function(*(x.codes for x in stored))
    scales = function(*(x.scales for x in stored))
    return QuantizedArray(codes, scales, first.in_features, first.quantizer)
