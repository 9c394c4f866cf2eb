"""One configurable decoder for Flax NNX. It scans its layers, so each kind is traced once."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from meshwright import StateMap, UsageError, ops
from meshwright.accelerators import accelerator_of
from meshwright.arrays.jax import device_kind, stowed, unstowed
from meshwright.experts import balance_loss
from meshwright.runtime.run import active
from meshwright.state_map import Piece
from meshwright_layers.jax import Dense, Dropout, LayerNorm, Stacked, TransformerLayer, by_token
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.models.jax.experts import SparseMLP
from meshwright_layers.models.jax.families import DecoderConfig
from meshwright_layers.models.jax.stacks import scan_layers
from meshwright_layers.models.jax.tables import Embedding
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.chunks.jax import moved_on
from meshwright_layers.nn.documents import positions_in, starts
from meshwright_layers.nn.token_rows import losses_with_columns
from meshwright_layers.nn.transformer import Streams
from meshwright_layers.nn.transformer.attention import Places, rotation_of
from meshwright_layers.options import CacheOptions, KernelOptions

#: A cache for each window that the layers have, under that window or 0.
Caches = dict[int, KVCache]


def _block(config: DecoderConfig, layers: Stacked, norm: dict[str, Any]) -> Any:
    block: Any = TransformerLayer(
        config.width,
        config.heads,
        config.mlp_width,
        layer_type="decoder",
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        fused_qkv=config.fused_qkv,
        scale=config.attention_scale,
        softcap=config.attention_softcap,
        rotary=config.rotary,
        qk_norm=config.qk_norm,
        activations=(config.activation, *["linear"] * config.gated),
        norm_position="sandwich" if config.sandwich else "pre",
        dropout=config.residual_dropout or 0.0,
        attention_dropout=config.attention_dropout,
        use_bias=config.output_bias,
        use_qkv_bias=config.qkv_bias,
        use_mlp_bias=config.mlp_bias,
        rngs=layers,
        **norm,
    )
    # `model.dropout` is the rate of the dropout that a family has, and adds none.
    block.mlp.dropout.is_fixed = True
    block.dropout.is_fixed = config.residual_dropout is None
    if config.experts:
        block.mlp = SparseMLP(config, layers, block.mlp.norm)
    return block


class Decoder(nnx.Module):
    """A causal language model: one stacked `TransformerLayer`. It is built without weights; `Pretrained` fills them."""

    def __init__(self, config: DecoderConfig, seed: int = 0) -> None:
        self.config = config
        self.kernels = KernelOptions()
        self.dtype: Any = None
        self.recomputed: Callable[..., Any] | None = None
        self.balance = 0.0
        self.deterministic = True
        single = Stacked(Streams(seed))
        norm: Any = {"norm": config.norm, "eps": config.eps, "zero_centered": config.zero_centered}
        self.embed = Embedding(config.vocab, config.width)
        self.positions = nnx.data(
            Embedding(config.learned_positions, config.width) if config.learned_positions else None
        )
        self.dropout = Dropout(config.residual_dropout or 0.0, "dropout", single)
        self.dropout.is_fixed = config.residual_dropout is None
        self.layers = _block(config, Stacked(single.seeds, (config.depth,)), norm)
        self.norm = LayerNorm(config.width, **norm, rngs=single)
        self.head = nnx.data(None if config.tied else Dense(config.width, config.vocab, use_bias=False, rngs=single))
        self.token_rows: Any = nnx.data(None)  # For `lora.train_tokens`.
        self.tensors = tuple(
            (".".join(map(str, path)), len(value.get_value().shape))
            for path, value in nnx.to_flat_state(nnx.state(self, nnx.Param))
        )

    def __call__(self, input_ids: Array, *, segment_ids: Array | None = None, targets: Array | None = None) -> Any:
        """The logits, or with `targets` (the token that should follow, or -100) each position's loss.

        `segment_ids` marks packed documents: each has its own positions, and sees no other.
        """
        if self.config.learned_positions and input_ids.shape[1] > self.config.learned_positions:
            raise UsageError(
                f"This model has {self.config.learned_positions} positions, and rows have {input_ids.shape[1]}."
            )
        counted = None
        if self.balance and targets is not None and not self.deterministic:
            counted = jnp.ones(input_ids.shape, bool) if segment_ids is None else segment_ids != 0
        if segment_ids is not None:
            segment_ids = starts(jnp.asarray(segment_ids)).cumsum(axis=1)
        positions = jnp.arange(input_ids.shape[1])[None] if segment_ids is None else positions_in(segment_ids)
        x = self._embedded(input_ids, positions)
        seed = self.dropout.next_seed(x) if self.layers.attention.attending.forget else None
        places = Places(rotation_of(self.config.rotary, self.config.head_dim, x, segment_ids, None, None, None), seed)
        x, _, totals = self._scan(x, {}, counted, segment_ids=segment_ids, positions=places)
        result = self._predict(x, targets)
        if totals is None or targets is None:
            return result
        return result + (targets >= 0) * self.balance * balance_loss(totals.sum(0))

    def new_caches(self, capacities: Sequence[int], options: CacheOptions) -> Caches:
        windows = self.config.windows
        empty = KVCache.empty(capacities, options)
        return {window or 0: empty.replace(layers=windows.count(window)) for window in windows}

    def decode(self, input_ids: Array, counts: Array, caches: Caches) -> tuple[Array, Caches]:
        """The logits after the first `counts` of each row's new tokens, and the caches that have those too."""
        config = self.config
        first = next(iter(caches.values()))
        x = self._embedded(input_ids, first.taken(counts)[:, None] + jnp.arange(input_ids.shape[1]))
        places = Places(rotation_of(config.rotary, config.head_dim, x, None, None, first, counts), None)
        dtype = self.layers.attention.attending.dtype or self.dtype or x.dtype
        like = jnp.zeros((1, 1, config.kv_heads, config.head_dim), dtype)
        caches = {window: cache.allocated(like, like, window or None) for window, cache in caches.items()}
        x, caches, _ = self._scan(x, caches, None, positions=places, counts=counts)
        last = jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)
        return self._predict(last, None)[:, 0], {key: cache.replace(is_empty=False) for key, cache in caches.items()}

    def _embedded(self, input_ids: Array, positions: Array) -> Array:
        config = self.config
        x = self.embed(input_ids, self.config.padding_id, self.token_rows)
        if config.embedding_scale is not None:
            x *= jnp.asarray(config.embedding_scale, x.dtype)
        if self.positions is not None and config.learned_positions:  # Only padding can be beyond the table.
            x += self.positions(jnp.minimum(positions, config.learned_positions - 1))
        embedded: Array = by_token(self.dropout(x))
        return embedded

    def _predict(self, x: Array, targets: Array | None) -> Any:
        x = jnp.asarray(self.norm(x), self.dtype)
        cap = self.config.logit_softcap
        rows = self.token_rows if self.token_rows is not None and self.token_rows.head_role else None
        if self.head is None or isinstance(self.head, Dense):
            weight = (self.embed if self.head is None else self.head).weight[...]
            if targets is not None:
                options: Any = {"softcap": cap, "implementation": self.kernels.linear_cross_entropy}
                if rows is None:
                    return ops.linear_cross_entropy(x, weight, jnp.asarray(targets), **options)
                return losses_with_columns(x, weight, jnp.asarray(targets), rows.tokens, rows.columns(x), **options)
            logits = linear(x, weight)
        else:
            logits = self.head(x)  # It is quantized, or has an adapter.
        if rows is not None:
            logits = logits.at[..., rows.tokens].set(rows.columns(x).astype(logits.dtype))
        logits = logits if cap is None else cap * jnp.tanh(logits / cap)
        if targets is None:
            return logits
        picked = jnp.take_along_axis(
            jax.nn.log_softmax(logits.astype(jnp.float32)), targets[..., None], -1, mode="clip"
        )
        return jnp.where(targets < 0, 0, -picked[..., 0])

    def _scan(self, x: Array, caches: Caches, counted: Array | None, **rule: Any) -> tuple[Array, Caches, Any]:
        """The stream after all layers, the caches, and each router's totals for the balance loss."""
        parts: Any = nnx.split(self.layers, nnx.RngCount, ...)
        structure = parts[0]
        windows = self.config.windows
        has_drawn = []

        def layer(window: int | None, carry: Any, own: Any) -> Any:
            x = carry[0]
            caches = unstowed(carry[1])
            place, draws, state = own
            block = nnx.merge(structure, draws, state, copy=True)
            block.attention.window = window
            cache = caches.get(window or 0)
            totals = None
            x, used = block.attend(x, cache=cache and cache.replace(layer=place), **rule)
            if cache is not None:
                caches = caches | {window or 0: used.replace(layer=None, is_empty=cache.is_empty)}
            if isinstance(block.mlp, SparseMLP):
                *branch, totals = block.mlp(x, counted)
            else:
                branch = block.mlp(x)
            x = block.added("mlp", x, *branch)
            has_drawn.append(moved_on(draws, draws := nnx.state(block, nnx.RngCount)))
            return (x, stowed(caches)), (totals, draws if has_drawn[-1] else None)

        def kept_as_planned(window: int | None, *args: Any) -> Any:
            own = partial(layer, window)
            return (own if self.recomputed is None or caches else self.recomputed(own))(*args)

        places = jnp.asarray([windows[:i].count(window) for i, window in enumerate(windows)]) if caches else None
        # A loop copies all that a layer keeps into a stack and out again, which is a sixth of a step on a GPU. But only
        # a loop keeps XLA from gathering a mesh's weights early, and from undoing recomputation.
        is_alone = active.run is None or active.run.mesh is None
        unroll = accelerator_of(device_kind(x)).unrolls_layers and is_alone and self.recomputed is None and not caches
        (x, kept), (totals, draws) = scan_layers(
            kept_as_planned, windows, (x, stowed(caches)), (places, *parts[1:]), unroll=unroll
        )
        if any(has_drawn):
            nnx.update(self.layers, draws)
        return x, unstowed(kept), totals

    def get_input_embeddings(self) -> nnx.Module:
        return self.embed

    def get_output_embeddings(self) -> nnx.Module | None:
        """The head, or None if it is the embedding table."""
        head: nnx.Module | None = self.head
        return head

    def tied_names(self) -> dict[str, str]:
        """The second name that transformers has for each tied weight, and the name that it has here."""
        names = dict(self.config.names)
        return {f"{names['head']}.weight": f"{names['embed']}.weight"} if self.config.tied else {}

    def state_map(self) -> StateMap:
        """Relates the checkpoint's names to the parameters that the model had before `prepare`."""
        names = dict(self.config.names)
        pieces = []
        for path, axes in self.tensors:
            module, _, role = path.rpartition(".")
            name = f"{names[module]}.{role}"
            if module.startswith("layers."):
                transposed = self.config.transposed and axes == 3
                stack = np.ndindex((self.config.depth, self.config.experts)[: name.count("{}")])
                pieces += [Piece(name.format(*at), path, at, transposed=transposed) for at in stack]
            else:
                pieces.append(Piece(name, path))
        return StateMap(pieces)
