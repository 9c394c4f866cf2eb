"""A transformer block: attention and an MLP."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from meshwright import UsageError, namespace
from meshwright.arrays import Array
from meshwright_layers.initializers import Initializer, lecun_normal, zeros
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.rotary import Rotary
from meshwright_layers.nn.transformer import Part, Rngs
from meshwright_layers.nn.transformer.dropout import checked_rate
from meshwright_layers.nn.transformer.norm import NormKind


class TransformerLayer(Part):
    """A transformer block: self-attention, perhaps cross-attention, and an MLP, each added to the residual stream.

    Its modules are `attention`, `cross_attention` and `mlp`. The norms before them are `attention_norm`,
    `cross_attention_norm` and `mlp.norm`, and those after them end in `_output_norm`.

    Args:
        features: The width of the residual stream.
        heads: The number of query heads.
        hidden: The MLP's width. By default, four times the features.
        layer_type: A "decoder" is causal, and an "encoder" is not.
        cross_attention: A decoder also attends to `memory`.
        kv_heads: For grouped-query attention: fewer key and value heads, each of which serves a group of query heads.
        head_dim: The features of a head. By default, `features / heads`.
        memory_features: The features of the `memory` that cross-attention reads, if they differ.
        fused_qkv: Self-attention computes its queries, keys and values with one linear layer.
        window: A decoder's sliding window: a query sees only so many keys, its own included.
        scale: What multiplies attention's scores. By default, `head_dim ** -0.5`.
        softcap: Soft-cap attention's scores, as `softcap * tanh(scores / softcap)`.
        rotary: Self-attention's rotary embedding (RoPE).
        relative_bias: For self-attention: True for a `RelativePositionBiases` of its own, or one to share.
        qk_norm: Apply an RMSNorm to each head of the queries and keys.
        activations: The MLP's, as in `LayerNormMLP`. ("silu", "linear") is SwiGLU.
        chunk: The MLP computes so many tokens of each sequence at a time, and saves none of their hidden features.
        norm: "layernorm" or "rmsnorm".
        eps: The epsilon that every norm adds to the variance.
        zero_centered: The norms around the branches multiply by `1 + weight`, and their weights start at 0.
        norm_position: "pre" normalizes each branch's input, "post" the sum, and "sandwich" its input and its output.
        residual_after_norm: A branch is added to its normalized input.
        dropout: The dropout rate on each branch's output.
        attention_dropout: The dropout rate on the attention probabilities.
        mlp_dropout: The dropout rate on the MLP's hidden features.
        drop_path: Stochastic depth: the rate at which a sample skips a branch.
        use_bias: Whether the linear layers have biases.
        use_qkv_bias: Overrides `use_bias` for the queries, keys and values.
        use_mlp_bias: Overrides `use_bias` for the MLP.
        scale_init: The weights' initializer in the norms around the branches. By default ones, or with `zero_centered`
            zeros.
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
        hidden: int | None = None,
        *,
        layer_type: Literal["encoder", "decoder"] = "encoder",
        cross_attention: bool = False,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        memory_features: int | None = None,
        fused_qkv: bool = False,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        rotary: Rotary | None = None,
        relative_bias: Any = False,
        qk_norm: bool = False,
        activations: str | Sequence[str] = ("gelu",),
        chunk: int | None = None,
        norm: NormKind = "layernorm",
        eps: float = 1e-6,
        zero_centered: bool = False,
        norm_position: Literal["pre", "post", "sandwich"] = "pre",
        residual_after_norm: bool = False,
        dropout: float = 0.0,
        attention_dropout: float = 0.0,
        mlp_dropout: float = 0.0,
        drop_path: float = 0.0,
        use_bias: bool = True,
        use_qkv_bias: bool | None = None,
        use_mlp_bias: bool | None = None,
        scale_init: Initializer | None = None,
        kernel_init: Initializer = lecun_normal,
        bias_init: Initializer = zeros,
        dropout_stream: str = "dropout",
        rngs: Rngs = None,
    ) -> None:
        super().__init__()
        if layer_type not in ("encoder", "decoder") or norm_position not in ("pre", "post", "sandwich"):
            raise UsageError(
                'layer_type must be "encoder" or "decoder", and norm_position "pre", "post" or "sandwich", '
                f"not {layer_type!r} and {norm_position!r}."
            )
        if layer_type == "encoder" and (cross_attention or window):
            raise UsageError('cross_attention and window are for layer_type="decoder". Set that, or remove them.')
        if memory_features and not cross_attention:
            raise UsageError("memory_features is for cross_attention=True. Set that, or remove it.")
        if residual_after_norm and norm_position == "post":
            raise UsageError('residual_after_norm needs a norm before each branch, and "post" has none. Remove one.')
        seeds = self.seeds(rngs)
        is_decoder = layer_type == "decoder"
        self.norm_position = norm_position
        self.residual_after_norm = residual_after_norm
        self.drop_path = checked_rate(drop_path)
        common = {"kernel_init": kernel_init, "bias_init": bias_init, "dropout_stream": dropout_stream, "rngs": seeds}

        if relative_bias is True:
            relative_bias = self.layer_class("RelativePositionBiases")(heads, bidirectional=not is_decoder, rngs=seeds)
        attention = partial(
            self.layer_class("MultiHeadAttention"),
            features,
            heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            scale=scale,
            softcap=softcap,
            qk_norm=qk_norm,
            eps=eps,
            dropout=attention_dropout,
            use_bias=use_bias if use_qkv_bias is None else use_qkv_bias,
            use_output_bias=use_bias,
            **common,
        )
        self.attention = attention(
            fused_qkv=fused_qkv, causal=is_decoder, window=window, rotary=rotary, relative_bias=relative_bias or None
        )
        self.cross_attention = attention(memory_features=memory_features) if cross_attention else None

        norm_options = {"eps": eps, "zero_centered": zero_centered, "scale_init": scale_init}
        self.mlp = self.layer_class("LayerNormMLP")(
            features,
            hidden or 4 * features,
            activations=activations,
            norm=None if norm_position == "post" else norm,
            return_norm=True,
            dropout=mlp_dropout,
            chunk=chunk,
            use_bias=use_bias if use_mlp_bias is None else use_mlp_bias,
            **norm_options,
            **common,
        )
        for name in _norm_names(norm_position, cross_attention):
            setattr(self, name, self.layer_class("LayerNorm")(features, norm=norm, **norm_options, rngs=seeds))
        self.dropout = self.layer_class("Dropout")(dropout, dropout_stream, seeds)

    def forward(
        self,
        x: Array,
        memory: Array | None = None,
        *,
        mask: Array | None = None,
        bias: Array | None = None,
        segment_ids: Array | None = None,
        positions: Array | None = None,
        memory_mask: Array | None = None,
        memory_segment_ids: Array | None = None,
        cache: KVCache | None = None,
        counts: Array | None = None,
    ) -> Any:
        """Apply the block to the residual stream.

        Args:
            x: The residual stream, (batch, length, features).
            memory: What cross-attention reads, such as an encoder's output: (batch, keys, memory_features).
            mask: For self-attention, booleans that broadcast to (batch, heads, queries, keys). True may attend.
            bias: Added to self-attention's scores, and broadcast likewise.
            segment_ids: For packed sequences, (batch, length). A token sees only its own document, whose positions
                start at 0.
            positions: Position ids for `rotary`, (batch, length). By default they count up, from where the cache ends.
            memory_mask: As `mask`, for cross-attention.
            memory_segment_ids: The documents of `memory`. A token then reads only the one that has its own segment id.
            cache: A KV cache, for a decoder's self-attention. It has no gradient.
            counts: With a cache, how many of each sequence's tokens are real, (batch,). The rest is padding.

        Returns:
            The new residual stream. With a `cache`, that and the next cache.
        """
        if self.cross_attention is None:
            is_misused = memory is not None or memory_mask is not None or memory_segment_ids is not None
        else:
            is_misused = memory is None
        if is_misused:
            raise UsageError("A layer takes a memory if it has cross_attention=True, and otherwise none.")
        normed = self._pre_norm("attention", x)
        branch = self.attention(
            normed, mask=mask, bias=bias, segment_ids=segment_ids, positions=positions, cache=cache, counts=counts
        )
        if cache is not None:
            branch, cache = branch
        x = self._add_branch("attention", x, branch, normed)
        if self.cross_attention is not None:
            normed = self._pre_norm("cross_attention", x)
            query_segment_ids = None if memory_segment_ids is None else segment_ids
            branch = self.cross_attention(
                normed, memory, mask=memory_mask, segment_ids=query_segment_ids, memory_segment_ids=memory_segment_ids
            )
            x = self._add_branch("cross_attention", x, branch, normed)
        x = self._add_branch("mlp", x, *self.mlp(x))
        return x if cache is None else (x, cache)

    def _add_branch(self, name: str, x: Array, branch: Array, normed: Array) -> Array:
        """Add the output of the branch `name` to the residual stream `x`. `normed` is what the branch was given."""
        if self.norm_position == "sandwich":
            branch = getattr(self, f"{name}_output_norm")(branch)
        branch = self.dropout(branch)
        branch = self.dropout.drop_path(branch, self.drop_path)
        branch = namespace(x).astype(branch, x.dtype)
        x = (normed if self.residual_after_norm else x) + branch
        if self.norm_position == "post":
            x = getattr(self, f"{name}_output_norm")(x)
        return self.as_residual(x)

    def _pre_norm(self, name: str, x: Array) -> Array:
        return x if self.norm_position == "post" else getattr(self, f"{name}_norm")(x)


def _norm_names(norm_position: str, has_cross_attention: bool) -> list[str]:
    """The norms that the layer holds itself. The one before the MLP is the MLP's."""
    attentions = ["attention", "cross_attention"] if has_cross_attention else ["attention"]
    names = []
    if norm_position != "post":
        names += [f"{branch}_norm" for branch in attentions]
    if norm_position != "pre":
        names += [f"{branch}_output_norm" for branch in (*attentions, "mlp")]
    return names
