"""Multi-head attention."""

from typing import Any

from meshwright import UsageError, namespace, ops
from meshwright.arrays import Array
from meshwright.linear import LayerAxes
from meshwright.runtime.run import active
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.documents import lengths_in, positions_in
from meshwright_layers.nn.rotary import Rotary
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.options import KernelOptions


class MultiHeadAttention(Part):
    """Multi-head self- or cross-attention over (batch, length, features).

    Its layers are `q`, `k` and `v`, or with `fused_qkv` one `qkv` that has their rows in that order, and `o`.

    Args:
        features: The size of the last axis of the input and the output.
        heads: The number of query heads.
        kv_heads: For grouped-query attention: fewer key and value heads, each of which serves a group of query heads.
        head_dim: The features of a head. By default, `features / heads`.
        memory_features: The features of the `memory` that cross-attention reads, if they differ.
        fused_qkv: Compute the queries, keys and values with one linear layer. It is for self-attention.
        causal: A query sees no later key.
        window: A sliding window: a query sees only so many keys, its own included. It implies `causal`.
        scale: What multiplies the scores. By default, `head_dim ** -0.5`.
        softcap: Soft-cap the scores, as `softcap * tanh(scores / softcap)`.
        rotary: The rotary embedding (RoPE), which rotates queries and keys by their positions.
        relative_bias: A `RelativePositionBiases`, which several layers may share.
        qk_norm: Apply an RMSNorm to each head of the queries and keys: `q_norm` and `k_norm`.
        eps: The epsilon of those norms.
        dropout: The dropout rate on the attention probabilities.
        use_bias: Whether the linear layers have biases.
        use_output_bias: Whether `o` has one. By default, `use_bias`.
        kernel_init: The initializer of the linear layers' weights.
        bias_init: The initializer of their biases.
        dropout_stream: The name of the stream in `rngs` that dropout draws from.
        rngs: Where the seeds come from: an integer, `Streams`, or in JAX `nnx.Rngs`. In PyTorch, None uses torch's own
            generator.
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
        if relative_bias is not None and getattr(relative_bias, "heads", None) != heads:
            raise UsageError(f"relative_bias must be a RelativePositionBiases of {heads} heads.")
        if rotary is not None:
            rotary.frequencies(self.head_dim)  # It raises if it does not suit the heads.
        self.causal = causal or window is not None
        self.window = window
        self.scale = scale
        self.softcap = softcap
        self.rotary = rotary
        self.relative_bias = relative_bias
        self.fused_qkv = fused_qkv
        self.qk_norm = qk_norm
        self.kernels = KernelOptions()
        self.attention_op = AttentionOp()

        seeds = self.seeds(rngs)
        dense = self.layer_class("Dense")
        q_width, kv_width = self._widths()
        options = {"use_bias": use_bias, "kernel_init": kernel_init, "bias_init": bias_init, "rngs": seeds}
        if fused_qkv:
            self.qkv = dense(features, q_width + 2 * kv_width, **options)
        else:
            self.q = dense(features, q_width, **options)
            self.k = dense(self.memory_features, kv_width, **options)
            self.v = dense(self.memory_features, kv_width, **options)
        if qk_norm:
            norm = self.layer_class("LayerNorm")
            self.q_norm = norm(self.head_dim, norm="rmsnorm", eps=eps, rngs=seeds)
            self.k_norm = norm(self.head_dim, norm="rmsnorm", eps=eps, rngs=seeds)
        options["use_bias"] = use_bias if use_output_bias is None else use_output_bias
        self.o = dense(q_width, features, **options)
        self.dropout = self.layer_class("Dropout")(dropout, dropout_stream, seeds)

    def layer_axes(self) -> LayerAxes:
        """The logical axes of its linear layers, for sharding."""
        heads = (self.heads, self.kv_heads)
        if self.fused_qkv:  # Its rows are not in the order of the heads, so tp gathers what it gives.
            return LayerAxes({"qkv": ("heads", None), "o": (None, "heads")}, heads=heads)
        layers = {"q": ("heads", None), "k": ("kv_heads", None), "v": ("kv_heads", None), "o": (None, "heads")}
        norms = ("q_norm", "k_norm") if self.qk_norm else ()
        return LayerAxes(layers, accepts_shards=True, between=norms, heads=heads)

    def forward(
        self,
        x: Array,
        memory: Array | None = None,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        segment_ids: Array | None = None,
        memory_segment_ids: Array | None = None,
        positions: Array | None = None,
        cache: KVCache | None = None,
        counts: Array | None = None,
    ) -> Any:
        """Attend from `x` to itself, or to `memory`.

        Args:
            x: The input, (batch, length, features).
            memory: For cross-attention, what the keys and values are made of: (batch, keys, memory_features).
            mask: Booleans that broadcast to (batch, heads, queries, keys). True may attend.
            bias: Added to the scores, and broadcast likewise.
            segment_ids: For packed sequences, (batch, length). A token sees only its own document, whose positions
                start at 0.
            memory_segment_ids: The same for `memory`.
            positions: Position ids for `rotary`, (batch, length). By default they count up, from where the cache ends.
            cache: A KV cache, for causal self-attention. It has no gradient.
            counts: With a cache, how many of each sequence's tokens are real, (batch,). The rest is padding.

        Returns:
            The output, in the shape of `x`. With a `cache`, the output and the next cache.
        """
        self._check_inputs(x, memory, positions, segment_ids, memory_segment_ids)
        has_masking = mask is not None or bias is not None or segment_ids is not None
        self._check_cache(cache, counts, is_cross=memory is not None, has_masking=has_masking)
        q, k, v = self._qkv(x, memory)

        rotation = _rotary_tables(self.rotary, self.head_dim, x, segment_ids, positions, cache, counts)
        forgets = self.attention_op.forget is not None and self.causal and memory is None and cache is None
        forget_seed = self.dropout.next_seed(x) if forgets else None
        if self.rotary is not None and rotation is not None:
            options: Any = {"interleaved": self.rotary.interleaved, "implementation": self.kernels.rotary}
            q = ops.rotary(q, *rotation, **options)
            k = ops.rotary(k, *rotation, **options)

        local_heads = q.shape[2]
        arguments: dict[str, Any] = {"window": self.window, "scale": self.scale, "softcap": self.softcap}
        arguments["relative"] = None if self.relative_bias is None else self.relative_bias.lookup(local_heads)
        if cache is not None:
            attended, cache = cache.attend(self.attention_op, q, k, v, counts, **arguments)
        else:
            dropout_seed = self.dropout.next_seed(x) if self.dropout.rate else None
            if dropout_seed is not None:
                arguments |= {"dropout": self.dropout.rate, "seed": dropout_seed}
            attended = self.attention_op(
                q,
                k,
                v,
                is_cross=memory is not None,
                forget_seed=forget_seed,
                mask=self._for_local_heads(mask, local_heads),
                bias=self._for_local_heads(bias, local_heads),
                causal=self.causal,
                segment_ids=segment_ids,
                kv_segment_ids=memory_segment_ids,
                **arguments,
            )
        attended = namespace(x).reshape(attended, (*x.shape[:2], local_heads * self.head_dim))
        y = self.project(self.o, attended)
        return y if cache is None else (y, cache)

    def _widths(self) -> tuple[int, int]:
        """The features of all query heads, and of all key or value heads."""
        return self.heads * self.head_dim, self.kv_heads * self.head_dim

    def _qkv(self, x: Array, memory: Array | None) -> list[Array]:
        """The queries, keys and values, each (batch, length, heads, head_dim)."""
        if self.fused_qkv:
            fused = self.project(self.qkv, x)
            q_width, kv_width = self._widths()
            v_start = q_width + kv_width
            flat = [fused[..., :q_width], fused[..., q_width:v_start], fused[..., v_start:]]
        elif memory is None:
            flat = self.project_all([self.q, self.k, self.v], x)
        else:
            flat = [self.project(self.q, x), *self.project_all([self.k, self.v], memory)]
        q, k, v = (y.reshape(*y.shape[:2], y.shape[2] // self.head_dim, self.head_dim) for y in flat)
        return [self.q_norm(q), self.k_norm(k), v] if self.qk_norm else [q, k, v]

    def _for_local_heads(self, mask_or_bias: Array | None, local_heads: int) -> Array | None:
        """With four axes, and under tensor parallelism with only this rank's heads."""
        if mask_or_bias is None:
            return None
        x = mask_or_bias.reshape((1,) * (4 - mask_or_bias.ndim) + tuple(mask_or_bias.shape))
        if local_heads == self.heads or active.run is None:
            return x
        return active.run.feature_shard(x, 1)

    def _check_inputs(self, x: Array, memory: Any, positions: Any, segment_ids: Any, memory_segment_ids: Any) -> None:
        self.check_input(x, self.features, 3)
        self.check_input(x if memory is None else memory, self.memory_features, 3)
        if memory is not None and (self.fused_qkv or self.rotary is not None):
            raise UsageError("Cross-attention has no fused_qkv and no rotary. Build this layer without them.")
        needs_memory_ids = memory is not None and segment_ids is not None
        if needs_memory_ids != (memory_segment_ids is not None):
            raise UsageError("memory_segment_ids goes with memory and segment_ids. Give all three.")
        if positions is not None and self.rotary is None:
            raise UsageError("Only rotary reads positions, and this layer has none. Leave them out.")

    def _check_cache(self, cache: KVCache | None, counts: Any, *, is_cross: bool, has_masking: bool) -> None:
        if cache is None and counts is not None:
            raise UsageError("counts is for a cache. Without one, mark padding with segment_ids or a mask.")
        if cache is not None and (is_cross or not self.causal or has_masking):
            raise UsageError(
                "A cache serves causal self-attention, with no mask, bias or segment_ids. Mark padding with counts."
            )


def _rotary_tables(
    rotary: Rotary | None,
    head_dim: int,
    x: Array,
    segment_ids: Any = None,
    positions: Any = None,
    cache: KVCache | None = None,
    counts: Any = None,
) -> tuple[Array, Array] | None:
    """The rotary `cos` and `sin` for the sequences `x`, of which this rank may have a shard."""
    if rotary is None:
        return None
    xp = namespace(x)
    length = x.shape[1]
    document_lengths = None
    if cache is not None:
        cached = cache.taken(x)[:, None]
        default_positions = cached + xp.arange(length, device=xp.device_of(x))
        document_lengths = cached + (length if counts is None else counts[:, None])
    elif positions is None or rotary.follows_length:
        if segment_ids is None:
            segment_ids = xp.zeros((1, length), dtype=xp.int32, device=xp.device_of(x))
        local = slice(None)
        if active.run is not None:
            segment_ids, local = active.run.gather_sequence(segment_ids)
        default_positions = positions_in(segment_ids)[:, local]
        if rotary.follows_length:
            document_lengths = lengths_in(segment_ids)[:, local]
    if positions is None:
        return rotary.tables(default_positions, head_dim, document_lengths)
    positions = xp.reshape(positions, (-1, length))
    if document_lengths is not None:  # A document whose positions are shifted ends later by as much.
        document_lengths = document_lengths + positions - default_positions
    return rotary.tables(positions, head_dim, document_lengths)
