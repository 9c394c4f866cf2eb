"""A whole transformer layer."""

from collections.abc import Sequence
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
    """Self-attention, perhaps cross-attention, and an MLP, each added to the residual stream.

    Its parts are `attention`, `cross_attention` and `mlp`. The norms before them are `attention_norm`,
    `cross_attention_norm` and `mlp.norm`, and those after them end in `_output_norm`. The arguments
    that are not explained here are those of `MultiHeadAttention` and `LayerNormMLP`.

    Args:
        hidden: the MLP's width. By default, four times the features.
        layer_type: a "decoder" is causal.
        cross_attention: a decoder also attends to `memory`.
        norm_position: "pre" normalizes each branch's input, "post" the sum, and "sandwich" its input and its output.
        residual_after_norm: a branch is added to its normalized input.
        relative_bias: True for a `RelativePositionBiases` of its own, or one to share.
        dropout: the rate on each branch's output. `attention_dropout` and `mlp_dropout` are those inside.
        drop_path: the rate at which a sample skips a branch.
        use_bias: for the linear layers. `use_qkv_bias` and `use_mlp_bias` override it.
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
        if relative_bias is True:
            relative_bias = self.kind("RelativePositionBiases")(heads, bidirectional=not is_decoder, rngs=seeds)
        linear = {"kernel_init": kernel_init, "bias_init": bias_init, "dropout_stream": dropout_stream, "rngs": seeds}
        both = {"kv_heads": kv_heads, "head_dim": head_dim, "scale": scale, "softcap": softcap, "qk_norm": qk_norm}
        both |= {"eps": eps, "dropout": attention_dropout, "use_output_bias": use_bias}
        both["use_bias"] = use_bias if use_qkv_bias is None else use_qkv_bias
        own = {"fused_qkv": fused_qkv, "causal": is_decoder, "window": window, "rotary": rotary}
        attention = self.kind("MultiHeadAttention")
        own["relative_bias"] = relative_bias or None
        self.attention = attention(features, heads, **own, **both, **linear)
        self.cross_attention = (
            attention(features, heads, memory_features=memory_features, **both, **linear) if cross_attention else None
        )
        norms = {"eps": eps, "zero_centered": zero_centered, "scale_init": scale_init}
        self.mlp = self.kind("LayerNormMLP")(
            features,
            hidden or 4 * features,
            activations=activations,
            norm=None if norm_position == "post" else norm,
            return_norm=True,
            dropout=mlp_dropout,
            chunk=chunk,
            use_bias=use_bias if use_mlp_bias is None else use_mlp_bias,
            **norms,
            **linear,
        )
        branches = ["attention", *["cross_attention"] * cross_attention]
        names = [f"{name}_norm" for name in branches if norm_position != "post"]
        for name in names + [f"{name}_output_norm" for name in (*branches, "mlp") if norm_position != "pre"]:
            setattr(self, name, self.kind("LayerNorm")(features, norm=norm, **norms, rngs=seeds))
        self.dropout = self.kind("Dropout")(dropout, dropout_stream, seeds)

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
        """The new stream, or with a `cache` that and the next cache. The `memory_` arguments are cross-attention's."""
        given = [it is not None for it in (memory, memory_mask, memory_segment_ids)]
        if any(given) if self.cross_attention is None else memory is None:
            raise UsageError("A layer takes a memory if it has cross_attention=True, and otherwise none.")
        rule = {"mask": mask, "bias": bias, "segment_ids": segment_ids, "positions": positions}
        x, cache = self.attend(x, **rule, cache=cache, counts=counts)
        if self.cross_attention is not None:
            rule = {"segment_ids": None if memory_segment_ids is None else segment_ids, "mask": memory_mask}
            normed = self._before("cross_attention", x)
            branch = self.cross_attention(normed, memory, memory_segment_ids=memory_segment_ids, **rule)
            x = self.added("cross_attention", x, branch, normed)
        x = self.added("mlp", x, *self.mlp(x))
        return x if cache is None else (x, cache)

    def attend(self, x: Array, *, cache: KVCache | None, **rule: Any) -> tuple[Array, KVCache | None]:
        """The stream after self-attention alone, and the next cache. It is for a subclass with another MLP."""
        branch = self.attention(normed := self._before("attention", x), cache=cache, **rule)
        branch, cache = (branch, None) if cache is None else branch
        return self.added("attention", x, branch, normed), cache

    def added(self, name: str, x: Array, branch: Array, normed: Array) -> Array:
        """The stream `x` with the output of the branch `name` added. `normed` is what the branch was given."""
        if self.norm_position == "sandwich":
            branch = getattr(self, f"{name}_output_norm")(branch)
        branch = namespace(x).astype(self.dropout.rows(self.dropout(branch), self.drop_path), x.dtype)
        x = (normed if self.residual_after_norm else x) + branch
        return self.as_stream(getattr(self, f"{name}_output_norm")(x) if self.norm_position == "post" else x)

    def _before(self, name: str, x: Array) -> Array:
        return x if self.norm_position == "post" else getattr(self, f"{name}_norm")(x)
