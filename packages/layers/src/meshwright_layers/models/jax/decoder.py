"""One configurable decoder for Flax NNX. It scans its layers, so each kind is traced once."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from meshwright import StateMap, ops
from meshwright.accelerators import accelerator_of
from meshwright.arrays.jax import bf16_as_bits, bf16_from_bits, device_kind
from meshwright.experts import balance_loss
from meshwright.modules import LABELS, SCORE
from meshwright.runtime.run import active
from meshwright.state_map import Piece
from meshwright_layers.jax import Dense, Dropout, LayerNorm, Stacked, TransformerLayer, shard_by_token
from meshwright_layers.kernels.jax.linear import linear
from meshwright_layers.models import calls
from meshwright_layers.models.jax.experts import SparseMLP
from meshwright_layers.models.jax.families import DecoderConfig
from meshwright_layers.models.jax.positions import branched_rotary_tables, check_learned_positions, default_positions
from meshwright_layers.models.jax.stacks import scan_layers
from meshwright_layers.models.jax.tables import Embedding
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.chunks.jax import rng_advanced
from meshwright_layers.nn.documents import starts
from meshwright_layers.nn.heads import Head, Readout, token_scores
from meshwright_layers.nn.token_rows import losses_with_columns
from meshwright_layers.nn.transformer import Streams
from meshwright_layers.nn.transformer.attention import Places, rotary_tables
from meshwright_layers.options import CacheOptions, KernelOptions

#: A cache for each window that the layers have, under that window or 0.
Caches = dict[int, KVCache]


def _stacked_block(config: DecoderConfig, layers: Stacked, norm: dict[str, Any]) -> Any:
    """One `TransformerLayer` that has the parameters of all layers."""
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
        activations=(config.activation, "linear") if config.gated else (config.activation,),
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
    """A causal language model, or with `labels` a scorer: one stacked `TransformerLayer`.

    It is built without weights; `Pretrained` fills them.
    """

    def __init__(self, config: DecoderConfig, seed: int = 0, labels: tuple[str, ...] | None = None) -> None:
        if labels is not None:
            LABELS.set(self, labels)
            config = replace(config, tied=False, names=(*config.names, (SCORE, SCORE)))
        self.config = config
        self.kernels = KernelOptions()
        self.dtype: Any = None
        #: With gradient checkpointing, what wraps a layer's function.
        self.recomputed: Callable[..., Any] | None = None
        #: The weight of the experts' balance loss.
        self.balance = 0.0
        self.deterministic = True
        unstacked = Stacked(Streams(seed))
        norm: Any = {"norm": config.norm, "eps": config.eps, "zero_centered": config.zero_centered}
        self.embed = Embedding(config.vocab, config.width)
        positions = Embedding(config.learned_positions, config.width) if config.learned_positions else None
        self.positions = nnx.data(positions)
        self.dropout = Dropout(config.residual_dropout or 0.0, "dropout", unstacked)
        self.dropout.is_fixed = config.residual_dropout is None
        self.layers = _stacked_block(config, Stacked(unstacked.seeds, (config.depth,)), norm)
        self.norm = LayerNorm(config.width, **norm, rngs=unstacked)
        head = None if config.tied or labels else Dense(config.width, config.vocab, use_bias=False, rngs=unstacked)
        self.head = nnx.data(head)
        if labels is not None:
            self.score = Dense(config.width, len(labels), use_bias=False, rngs=unstacked)
        self.token_rows: Any = nnx.data(None)  # For `lora.train_tokens`.
        #: Each parameter's path and number of axes, as they are before `prepare`.
        self.tensors = tuple(
            (".".join(map(str, path)), len(value.get_value().shape))
            for path, value in nnx.to_flat_state(nnx.state(self, nnx.Param))
        )

    def __call__(
        self,
        input_ids: Array,
        *,
        segment_ids: Array | None = None,
        branch_ids: Array | None = None,
        positions: Array | None = None,
        targets: Array | None = None,
        readout: Readout | None = None,
        scores: bool = False,
        return_balance_loss: bool = False,
    ) -> Any:
        """The logits, or what `targets`, `readout` or `scores` asks for.

        Args:
            input_ids: Token ids, (batch, length).
            segment_ids: Marks packed documents: each has its own positions, and sees no other.
            branch_ids: Within a segment, 0 for a shared prefix and 1, 2 and so on for its answers. An answer sees the
                prefix and itself.
            positions: With `branch_ids`, each token's position. Every answer goes on from the prefix's end.
            targets: The token that should follow each position, or -100 where the loss is masked. The result is each
                position's loss.
            readout: The result is `readout(final hidden states, head)`, and no logits are computed.
            scores: For a scorer, which takes nothing else: the result is f32 scores, (batch, length, labels).
            return_balance_loss: Return the result and the experts' weighted balance loss, or None if there is none.
                Otherwise that is added to each target's loss.
        """
        calls.check_branches(segment_ids, branch_ids, positions)
        calls.check_outputs(self, targets, readout, scores=scores, return_balance_loss=return_balance_loss)
        counted = None  # The tokens that count in the balance loss.
        if self.balance and not self.deterministic and (targets is not None or return_balance_loss):
            counted = jnp.ones(input_ids.shape, bool) if segment_ids is None else segment_ids != 0
        x, routing_totals = self._residual_stream(input_ids, segment_ids, branch_ids, positions, counted)
        if scores:
            result = token_scores(self.norm(x), self.score.weight[...])
        elif readout is not None:
            result = readout(jnp.asarray(self.norm(x), self.dtype), self._plain_head())
        else:
            result = self._logits_or_losses(x, targets)
        balance = None if routing_totals is None else self.balance * balance_loss(routing_totals.sum(0))
        if return_balance_loss:
            return result, balance
        return result if balance is None or targets is None else result + (targets >= 0) * balance

    def cannot_read_out(self) -> str | None:
        """Why it has no plain head to give a `readout`. None if it has."""
        if LABELS.get(self) is not None:
            return calls.SCORER
        return None if self.head is None or isinstance(self.head, Dense) else calls.REPLACED_HEAD

    def new_caches(self, capacities: Sequence[int], options: CacheOptions) -> Caches:
        """Empty KV caches, with room for so many tokens in each sequence."""
        windows = self.config.windows
        empty = KVCache.empty(capacities, options)
        return {window or 0: empty.replace(layers=windows.count(window)) for window in windows}

    def decode(self, input_ids: Array, counts: Array, caches: Caches) -> tuple[Array, Caches]:
        """The logits after the first `counts` of each sequence's new tokens, and the caches that have those too."""
        config = self.config
        any_cache = next(iter(caches.values()))
        positions = any_cache.taken(counts)[:, None] + jnp.arange(input_ids.shape[1])
        if config.learned_positions:  # Only padding can be beyond the table.
            positions = jnp.minimum(positions, config.learned_positions - 1)
        x = self._embed(input_ids, positions)
        rotation = rotary_tables(config.rotary, config.head_dim, x, cache=any_cache, counts=counts)
        dtype = self.layers.attention.attention_op.dtype or self.dtype or x.dtype
        sample = jnp.zeros((1, 1, config.kv_heads, config.head_dim), dtype)
        caches = {window: cache.allocated(sample, sample, window or None) for window, cache in caches.items()}
        x, caches, _ = self._run_layers(x, caches, None, positions=Places(rotation, None), counts=counts)
        last = jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)
        logits = self._logits_or_losses(last, None)[:, 0]
        return logits, {window: cache.replace(is_empty=False) for window, cache in caches.items()}

    def _residual_stream(
        self, input_ids: Array, segment_ids: Any, branch_ids: Any, positions: Any, counted: Array | None
    ) -> tuple[Array, Any]:
        """The residual stream after all layers, and each router's totals for the balance loss."""
        config = self.config
        if positions is None:
            positions = default_positions(input_ids.shape[1], segment_ids)
        positions = jnp.asarray(positions)
        check_learned_positions(config, positions, is_packed=segment_ids is not None)
        if segment_ids is not None:
            segment_ids = starts(jnp.asarray(segment_ids)).cumsum(axis=1)
        x = self._embed(input_ids, positions)
        forget_seed = self.dropout.next_seed(x) if self.layers.attention.attention_op.forget else None
        if branch_ids is None:
            places = Places(rotary_tables(config.rotary, config.head_dim, x, segment_ids), forget_seed)
        else:
            branch_ids = jnp.asarray(branch_ids)
            rotation = branched_rotary_tables(config, segment_ids, branch_ids, positions)
            places = Places(rotation, forget_seed, branch_ids, positions)
        x, _, routing_totals = self._run_layers(x, {}, counted, segment_ids=segment_ids, positions=places)
        return x, routing_totals

    def _embed(self, input_ids: Array, positions: Array) -> Array:
        config = self.config
        x = self.embed(input_ids, config.padding_id, self.token_rows)
        if config.embedding_scale is not None:
            x *= jnp.asarray(config.embedding_scale, x.dtype)
        if self.positions is not None:
            x += self.positions(positions)
        embedded: Array = shard_by_token(self.dropout(x))
        return embedded

    def _plain_head(self) -> Head:
        if reason := self.cannot_read_out():
            raise calls.readout_error(reason)
        weight = (self.embed if self.head is None else self.head).weight[...]
        if self.token_rows is not None and self.token_rows.head_role:
            weight = self.token_rows.in_head(weight)
        return Head(weight, softcap=self.config.logit_softcap)

    def _logits_or_losses(self, x: Array, targets: Array | None) -> Any:
        x = jnp.asarray(self.norm(x), self.dtype)
        softcap = self.config.logit_softcap
        token_rows = self.token_rows if self.token_rows is not None and self.token_rows.head_role else None
        if self.head is None or isinstance(self.head, Dense):
            weight = (self.embed if self.head is None else self.head).weight[...]
            if targets is not None:
                return self._fused_losses(x, weight, jnp.asarray(targets), token_rows)
            logits = linear(x, weight)
        else:
            logits = self.head(x)  # It is quantized, or has an adapter.
        if token_rows is not None:
            logits = logits.at[..., token_rows.tokens].set(token_rows.columns(x).astype(logits.dtype))
        if softcap is not None:
            logits = softcap * jnp.tanh(logits / softcap)
        return logits if targets is None else _cross_entropy(logits, targets)

    def _fused_losses(self, x: Array, weight: Array, targets: Array, token_rows: Any) -> Any:
        """The head and its loss as one op, which never holds all the logits."""
        options: Any = {"softcap": self.config.logit_softcap, "implementation": self.kernels.linear_cross_entropy}
        if token_rows is None:
            return ops.linear_cross_entropy(x, weight, targets, **options)
        return losses_with_columns(x, weight, targets, token_rows.tokens, token_rows.columns(x), **options)

    def _run_layers(
        self, x: Array, caches: Caches, counted: Array | None, **arguments: Any
    ) -> tuple[Array, Caches, Any]:
        """The residual stream after all layers, the caches, and each router's totals for the balance loss."""
        split: Any = nnx.split(self.layers, nnx.RngCount, ...)
        graph, rng_counts, state = split
        windows = self.config.windows
        uses_rng = False

        def one_layer(window: int | None, carry: Any, inputs: Any) -> Any:
            nonlocal uses_rng
            x, stowed_caches = carry
            caches = bf16_from_bits(stowed_caches)
            cache_index, counts_before, layer_state = inputs
            block = nnx.merge(graph, counts_before, layer_state, copy=True)
            block.attention.window = window
            x, caches = _attend(block, x, caches, cache_index, arguments)
            x, routing_totals = _feed_forward(block, x, counted)
            counts_after = nnx.state(block, nnx.RngCount)
            has_drawn = rng_advanced(counts_before, counts_after)
            uses_rng |= has_drawn
            return (x, bf16_as_bits(caches)), (routing_totals, counts_after if has_drawn else None)

        def checkpointed_layer(window: int | None, carry: Any, inputs: Any) -> Any:
            layer: Callable[..., Any] = partial(one_layer, window)
            if self.recomputed is not None and not caches:
                layer = self.recomputed(layer)
            return layer(carry, inputs)

        # Each layer's index among the layers that share its window, and so its cache.
        cache_indices = None
        if caches:
            cache_indices = jnp.asarray([windows[:i].count(window) for i, window in enumerate(windows)])
        unroll = self._should_unroll(x) and not caches
        (x, stowed_caches), (routing_totals, rng_counts) = scan_layers(
            checkpointed_layer, windows, (x, bf16_as_bits(caches)), (cache_indices, rng_counts, state), unroll=unroll
        )
        if uses_rng:
            nnx.update(self.layers, rng_counts)
        return x, bf16_from_bits(stowed_caches), routing_totals

    def _should_unroll(self, x: Array) -> bool:
        """A loop copies all that a layer saves into a stack and out again, which is a sixth of a step on a GPU.

        But only a loop keeps XLA from gathering a mesh's weights early, and from undoing gradient checkpointing.
        """
        has_mesh = active.run is not None and active.run.mesh is not None
        return accelerator_of(device_kind(x)).unrolls_layers and not has_mesh and self.recomputed is None

    def get_input_embeddings(self) -> nnx.Module:
        return self.embed

    def get_output_embeddings(self) -> nnx.Module | None:
        """The head, or None if it is the embedding table or the model is a scorer."""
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
            if not module.startswith("layers."):
                pieces.append(Piece(name, path))
                continue
            transposed = self.config.transposed and axes == 3
            # The name has a {} for the layer's number, and perhaps another for the expert's.
            stack_shape = (self.config.depth, self.config.experts)[: name.count("{}")]
            pieces += [Piece(name.format(*at), path, at, transposed=transposed) for at in np.ndindex(stack_shape)]
        return StateMap(pieces)


def _attend(block: Any, x: Array, caches: Caches, cache_index: Any, arguments: dict[str, Any]) -> tuple[Array, Caches]:
    """One layer's attention branch, with its own layer of the cache for its window."""
    key = block.attention.window or 0
    cache = caches.get(key)
    if cache is None:
        x, _ = block.attend(x, cache=None, **arguments)
        return x, caches
    x, updated = block.attend(x, cache=cache.replace(layer=cache_index), **arguments)
    # A scan's carry must keep its static fields.
    return x, caches | {key: updated.replace(layer=None, is_empty=cache.is_empty)}


def _feed_forward(block: Any, x: Array, counted: Array | None) -> tuple[Array, Array | None]:
    """One layer's MLP branch, and its router's totals if it has experts."""
    routing_totals = None
    if isinstance(block.mlp, SparseMLP):
        branch, normed, routing_totals = block.mlp(x, counted)
    else:
        branch, normed = block.mlp(x)
    return block.add_branch("mlp", x, branch, normed), routing_totals


def _cross_entropy(logits: Array, targets: Array) -> Array:
    log_probs = jax.nn.log_softmax(logits.astype(jnp.float32))
    log_probs = jnp.take_along_axis(log_probs, targets[..., None], -1, mode="clip")
    return jnp.where(targets < 0, 0, -log_probs[..., 0])
