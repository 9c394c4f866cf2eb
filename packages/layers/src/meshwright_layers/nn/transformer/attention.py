"""Multi-head attention."""

from dataclasses import dataclass
from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array
from meshwright.linear import LayerAxes
from meshwright.runtime.run import active
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.attention_op import Attending
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.documents import lengths_in, positions_in
from meshwright_layers.nn.rotary import Rotary
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.options import KernelOptions


@dataclass(frozen=True)
class Places:
    """In place of `positions`, what a model has found once for all its layers."""

    rotation: tuple[Array, Array] | None
    forget_seed: Array | None


class MultiHeadAttention(Part):
    """Self- or cross-attention over (batch, length, features).

    Its layers are `q`, `k` and `v`, or with `fused_qkv` one `qkv` that has their rows in that order, and `o`.

    Args:
        kv_heads: fewer key and value heads, each of which serves a group of query heads.
        head_dim: features / heads by default.
        memory_features: those of what cross-attention reads, if they differ.
        causal, window, scale, softcap: as in `meshwright.ops.attention`.
        rotary: turns queries and keys by their positions.
        relative_bias: a `RelativePositionBiases`, which several layers may share.
        qk_norm: an RMSNorm over each head of the queries and keys, `q_norm` and `k_norm`, with this `eps`.
        dropout: the rate, on the probabilities.
        use_output_bias: `use_bias` by default.
    """

    def __init__(
        self,
        features: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        memory_features: int | None = None,
        fused_qkv: bool = False,
        causal: bool = False,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        rotary: Rotary | None = None,
        relative_bias: Any = None,
        qk_norm: bool = False,
        eps: float = 1e-6,
        dropout: float = 0.0,
        use_bias: bool = True,
        use_output_bias: bool | None = None,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        dropout_stream: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        self.check_sizes(features=features, heads=heads, kv_heads=kv_heads, head_dim=head_dim, window=window)
        self.features = features
        self.heads = heads
        self.kv_heads = kv_heads or heads
        self.head_dim = head_dim or features // heads
        self.memory_features = memory_features or features
        if heads % self.kv_heads or (head_dim is None and features % heads):
            raise UsageError(
                f"kv_heads must divide the {heads} heads, and those the {features} features unless head_dim is given."
            )
        if fused_qkv and memory_features:
            raise UsageError("fused_qkv projects one input, so it cannot come with memory_features. Remove one.")
        if getattr(relative_bias, "heads", None if relative_bias is not None else heads) != heads:
            raise UsageError(f"relative_bias must be a RelativePositionBiases of {heads} heads.")
        if rotary is not None:
            rotary.frequencies(self.head_dim)
        self.causal = causal or window is not None
        self.window = window
        self.scale = scale
        self.softcap = softcap
        self.rotary = rotary
        self.relative_bias = relative_bias
        self.fused_qkv = fused_qkv
        self.qk_norm = qk_norm
        self.kernels = KernelOptions()
        self.attending = Attending()
        seeds, dense, inner, kv_inner = self.seeds(rngs), self.kind("Dense"), *self._widths()
        options = {"use_bias": use_bias, "kernel_init": kernel_init, "bias_init": bias_init, "rngs": seeds}
        if fused_qkv:
            self.qkv = dense(features, inner + 2 * kv_inner, **options)
        else:
            self.q = dense(features, inner, **options)
            self.k, self.v = (dense(self.memory_features, kv_inner, **options) for _ in "kv")
        if qk_norm:
            norm = self.kind("LayerNorm")
            self.q_norm, self.k_norm = (norm(self.head_dim, norm="rmsnorm", eps=eps, rngs=seeds) for _ in "qk")
        options["use_bias"] = use_bias if use_output_bias is None else use_output_bias
        self.o = dense(inner, features, **options)
        self.dropout = self.kind("Dropout")(dropout, dropout_stream, seeds)

    def layer_axes(self) -> LayerAxes:
        """The logical axes of its linear layers, for sharding."""
        if self.fused_qkv:  # Its rows are not in the order of the heads, so tp gathers what it gives.
            return LayerAxes({"qkv": ("heads", None), "o": (None, "heads")}, heads=(self.heads, self.kv_heads))
        layers = {"q": ("heads", None), "k": ("kv_heads", None), "v": ("kv_heads", None), "o": (None, "heads")}
        return LayerAxes(layers, True, ("q_norm", "k_norm") * self.qk_norm, (self.heads, self.kv_heads))

    def forward(
        self,
        x: Array,
        memory: Array | None = None,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        segment_ids: Array | None = None,
        memory_segment_ids: Array | None = None,
        positions: Array | Places | None = None,
        cache: KVCache | None = None,
        counts: Array | None = None,
    ) -> Any:
        """The output, or with a `cache` the output and the next cache.

        Args:
            memory: what the keys and values are made of. By default it is `x`.
            mask: booleans that broadcast to (batch, heads, queries, keys). True may attend.
            bias: added to the scores, and broadcast likewise.
            segment_ids: (batch, length). A token sees only its own document, whose positions start at 0.
            memory_segment_ids: the same for `memory`.
            positions: (batch, length), for `rotary`. By default they count up, from where the cache ends.
            cache: for causal self-attention. It has no gradient.
            counts: (batch,). With a cache, how many of each row's tokens are real. The rest is padding.
        """
        self._check(x, memory, positions, cache, counts, (mask, bias, segment_ids), memory_segment_ids)
        xp = namespace(x)
        q, k, v = self._projections(x, memory)
        if isinstance(positions, Places):
            rotation = positions.rotation
            forget_seed = positions.forget_seed
        else:
            rotation = rotation_of(self.rotary, self.head_dim, x, segment_ids, positions, cache, counts)
            forgets = self.attending.forget is not None and self.causal and memory is None and cache is None
            forget_seed = self.dropout.next_seed(x) if forgets else None
        if self.rotary is not None and rotation is not None:
            options: Any = {"interleaved": self.rotary.interleaved, "implementation": self.kernels.rotary}
            q, k = (ops.rotary(y, *rotation, **options) for y in (q, k))
        rule: dict[str, Any] = {"window": self.window, "scale": self.scale, "softcap": self.softcap}
        rule["relative"] = None if self.relative_bias is None else self.relative_bias.lookup(q.shape[2])
        if cache is not None:
            mixed, cache = cache.attend(self.attending, q, k, v, counts, **rule)
        else:
            if self.dropout.rate and (seed := self.dropout.next_seed(x)) is not None:
                rule |= {"dropout": self.dropout.rate, "seed": seed}
            rule |= {"mask": self._for_own_heads(mask, q), "bias": self._for_own_heads(bias, q), "causal": self.causal}
            rule |= {"segment_ids": segment_ids, "kv_segment_ids": memory_segment_ids}
            mixed = self.attending(q, k, v, is_cross=memory is not None, forget_seed=forget_seed, **rule)
        y = self.project(self.o, xp.reshape(mixed, (*x.shape[:2], q.shape[2] * self.head_dim)))
        return y if cache is None else (y, cache)

    def _widths(self) -> tuple[int, int]:
        return self.heads * self.head_dim, self.kv_heads * self.head_dim

    def _projections(self, x: Array, memory: Array | None) -> list[Array]:
        if self.fused_qkv:
            fused = self.project(self.qkv, x)
            inner, kv_inner = self._widths()
            flat = [fused[..., :inner], fused[..., inner : inner + kv_inner], fused[..., inner + kv_inner :]]
        elif memory is None:
            flat = self.project_all([self.q, self.k, self.v], x)
        else:
            flat = [self.project(self.q, x), *self.project_all([self.k, self.v], memory)]
        q, k, v = (y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim) for y in flat)
        return [self.q_norm(q), self.k_norm(k), v] if self.qk_norm else [q, k, v]

    def _for_own_heads(self, pairs: Array | None, q: Array) -> Array | None:
        if pairs is None:
            return None
        pairs = pairs.reshape((1,) * (4 - pairs.ndim) + tuple(pairs.shape))
        return pairs if q.shape[2] == self.heads or active.run is None else active.run.own_features(pairs, 1)

    def _check(
        self, x: Array, memory: Any, positions: Any, cache: Any, counts: Any, rules: tuple[Any, ...], memory_ids: Any
    ) -> None:
        self.check_input(x, self.features, 3)
        self.check_input(x if memory is None else memory, self.memory_features, 3)
        if memory is not None and (self.fused_qkv or self.rotary is not None):
            raise UsageError("Cross-attention has no fused_qkv and no rotary. Build this layer without them.")
        if (memory is not None and rules[2] is not None) != (memory_ids is not None):
            raise UsageError("memory_segment_ids goes with memory and segment_ids. Give all three.")
        if positions is not None and self.rotary is None and not isinstance(positions, Places):
            raise UsageError("Only rotary reads positions, and this layer has none. Leave them out.")
        if cache is None and counts is not None:
            raise UsageError("counts is for a cache. Without one, mark padding with segment_ids or a mask.")
        if cache is not None and (memory is not None or not self.causal or any(it is not None for it in rules)):
            raise UsageError(
                "A cache serves causal self-attention, with no mask, bias or segment_ids. Mark padding with counts."
            )


def rotation_of(
    rotary: Rotary | None, head_dim: int, x: Array, segment_ids: Any, positions: Any, cache: KVCache | None, counts: Any
) -> tuple[Array, Array] | None:
    """The tables for these rows, of which this process may have a part."""
    if rotary is None:
        return None
    xp = namespace(x)
    lengths = None
    if cache is not None:
        before = cache.taken(x)[:, None]
        own = before + xp.arange(x.shape[1], device=xp.device_of(x))
        lengths = before + (x.shape[1] if counts is None else counts[:, None])
    elif positions is None or rotary.follows_length:
        ids = xp.zeros((1, x.shape[1]), dtype=xp.int32, device=xp.device_of(x)) if segment_ids is None else segment_ids
        ids, part = (ids, slice(None)) if active.run is None else active.run.gather_sequence(ids)
        own = positions_in(ids)[:, part]
        lengths = lengths_in(ids)[:, part] if rotary.follows_length else None
    if positions is None:
        return rotary.tables(own, head_dim, lengths)
    positions = xp.reshape(positions, (-1, x.shape[1]))
    return rotary.tables(positions, head_dim, None if lengths is None else lengths + positions - own)
