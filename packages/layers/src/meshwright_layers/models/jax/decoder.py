"""One configurable decoder for Flax NNX. It scans its layers, so each kind is traced once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from meshwright import StateMap
from meshwright.accelerators import accelerator_of
from meshwright.arrays.jax import device_kind
from meshwright.experts import balance_loss
from meshwright.modules import LABELS, SCORE
from meshwright.modules.jax import parameters
from meshwright.modules.keys import FUSED_LINEAR
from meshwright.runtime.run import active
from meshwright.state_map import Piece
from meshwright_layers.jax import Dense, Dropout, Stacked, shard_by_token
from meshwright_layers.models import calls
from meshwright_layers.models.jax import head
from meshwright_layers.models.jax.config import DecoderConfig
from meshwright_layers.models.jax.parts import Tokens, prefixed
from meshwright_layers.models.jax.parts.attention import Attention
from meshwright_layers.models.jax.positions import check_learned_positions, default_positions, rotary_tables, rotations
from meshwright_layers.models.jax.recomputing import recomputing_cheap_ops
from meshwright_layers.models.jax.stacks import Pass, for_stages, run_spans, spans
from meshwright_layers.models.jax.tables import Embedding
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.documents import starts, without_padding
from meshwright_layers.nn.fused_projections.jax import is_large
from meshwright_layers.nn.heads import Readout, token_scores
from meshwright_layers.nn.transformer import Streams
from meshwright_layers.options import KernelOptions

#: The name of the head in checkpoints.
HEAD_NAME = "lm_head"
_NAMES = {"embed": "embed_tokens", "norm": "norm", "layers": "layers.{}"}


class Decoder(nnx.Module):
    """A causal language model, or with `labels` a scorer.

    Its stacks of layers are `layers`, `layers_1` and so on. It is built without weights; `Pretrained` fills them.
    """

    #: Its stacks may hold `Offloaded` weights.
    fetches_offloaded_layers = True

    def __init__(self, config: DecoderConfig, seed: int = 0, labels: tuple[str, ...] | None = None) -> None:
        if labels is not None:
            LABELS.set(self, labels)
            config = replace(config, tied=False)
        self.config = config
        self.seed = seed
        self.kernels = KernelOptions()
        self.dtype: Any = None
        #: With gradient checkpointing, what wraps a layer's function.
        self.recomputed: Callable[..., Any] | None = None
        #: The weight of the experts' balance loss.
        self.balance = 0.0
        self.deterministic = True
        unstacked = Stacked(Streams(seed))
        self.embed = Embedding(config.vocab, config.width)
        positions = Embedding(config.learned_positions, config.width) if config.learned_positions else None
        self.positions = nnx.data(positions)
        self.dropout = Dropout(config.embedding_dropout or 0.0, "dropout", unstacked)
        self.dropout.is_fixed = config.embedding_dropout is None
        layer_inputs = None if config.layer_inputs is None else config.layer_inputs.build(config, unstacked)
        self.layer_inputs: Any = nnx.data(layer_inputs)
        self.spans = for_stages(spans(config.layers), config.stages)
        for path, numbers in self._stack_paths():
            setattr(self, path, config.layers[numbers[0]].build(config, Stacked(unstacked.seeds, (len(numbers),))))
        self.norm = config.new_norm(unstacked)
        has_head = not (config.tied or labels)
        self.head: Any = nnx.data(
            Dense(config.width, config.vocab, use_bias=False, rngs=unstacked) if has_head else None
        )
        if labels is not None:
            self.score = Dense(config.width, len(labels), use_bias=False, rngs=unstacked)
        self.token_rows: Any = nnx.data(None)  # For `lora.train_tokens`.
        #: Each parameter's path and shape, as they are before `prepare`.
        self.tensors = tuple(sorted((path, parameter.value.shape) for path, parameter in parameters(self).items()))

    def __call__(
        self,
        input_ids: Array,
        *,
        segment_ids: Array | None = None,
        branch_ids: Array | None = None,
        positions: Array | None = None,
        targets: Array | None = None,
        temperature: float = 1.0,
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
            temperature: With `targets`, it divides the logits.
            readout: The result is `readout(final hidden states, head)`, and no logits are computed.
            scores: For a scorer, which takes nothing else: the result is f32 scores, (batch, length, labels).
            return_balance_loss: Return the result and the experts' weighted balance loss, or None if there is none.
                Otherwise that is added to each target's loss.
        """
        calls.check_branches(segment_ids, branch_ids, positions)
        calls.check_outputs(self, targets, readout, scores=scores, return_balance_loss=return_balance_loss)
        calls.check_temperature(temperature, targets)
        tokens = self._tokens(input_ids, segment_ids, branch_ids, positions)
        if self.balance and not self.deterministic and (targets is not None or return_balance_loss):
            tokens = replace(
                tokens, counted=jnp.ones(input_ids.shape, bool) if segment_ids is None else segment_ids != 0
            )
        x, layer_inputs = self._embed(input_ids, tokens.positions)
        is_fused = bool(FUSED_LINEAR.own(self)) and is_large(x) and self.kernels.matmul != "reference"
        if is_fused and targets is not None and segment_ids is not None:
            x = without_padding(x, jnp.asarray(segment_ids))
        stacks = self.stacks()
        if any(isinstance(stack.attention, Attention) and stack.attention.attention_op.forget for stack in stacks):
            tokens = replace(tokens, forget_seed=self.dropout.next_seed(x))
        recomputed = self.recomputed or (recomputing_cheap_ops if is_fused else None)
        run = Pass(tokens, layer_inputs, recomputed, self._should_unroll(x))
        x, _, routing_totals = run_spans(self.spans, stacks, x, None, run)
        if scores:
            result = token_scores(self.norm(x), self.score.weight[...])
        elif readout is not None:
            result = head.read_out(self, self._final_states(x), readout)
        elif targets is not None:
            result = head.losses(self, self._final_states(x), jnp.asarray(targets), temperature)
        else:
            result = head.logits(self, self._final_states(x))
        balance = None if routing_totals is None else self.balance * balance_loss(routing_totals)
        if return_balance_loss:
            return result, balance
        return result if balance is None or targets is None else result + (targets >= 0) * balance

    def stacks(self) -> list[Any]:
        """The stacks of layers, in the order of their first layers."""
        return [getattr(self, path) for path, _ in self._stack_paths()]

    def cannot_share_prefix(self) -> str | None:
        """Why it cannot take `branch_ids`. None if it can."""
        if len(self.config.attentions) < self.config.depth:
            return "some of its layers carry a state along the row, from one answer into the next"
        return None

    def new_caches(self, empty: KVCache) -> tuple[Any, ...]:
        """Each stack's cache, with the rows of an empty one: a `KVCache`, or a recurrent state's arrays by name."""
        token = jnp.zeros((1, 1), jnp.int32)
        dtype = self.dtype or self._embed(token, token)[0].dtype
        return tuple(
            getattr(self, path).attention.new_cache(empty.replace(layers=len(numbers)), dtype)
            for path, numbers in self._stack_paths()
        )

    def decode(self, input_ids: Array, counts: Array, lengths: Array, caches: Sequence[Any]) -> tuple[Array, list[Any]]:
        """The logits after the first `counts` of each sequence's new tokens, and the caches that have those too.

        `lengths` says how many tokens each sequence has in the `caches` before.
        """
        config = self.config
        positions = lengths[:, None] + jnp.arange(input_ids.shape[1])
        if config.learned_positions:  # Only padding can be beyond the table.
            positions = jnp.minimum(positions, config.learned_positions - 1)
        x, layer_inputs = self._embed(input_ids, positions)
        new_lengths = (lengths + counts)[:, None]
        tables = rotations(config, lambda rotary, head_dim: rotary.tables(positions, head_dim, new_lengths))
        run = Pass(Tokens(positions, tables, counts=counts), layer_inputs)
        x, updated, _ = run_spans(self.spans, self.stacks(), x, caches, run)
        last = jnp.take_along_axis(x, jnp.maximum(counts - 1, 0)[:, None, None], axis=1)
        return head.logits(self, self._final_states(last))[:, 0], updated

    def _tokens(self, input_ids: Array, segment_ids: Any, branch_ids: Any, positions: Any) -> Tokens:
        if branch_ids is not None:
            if reason := self.cannot_share_prefix():
                raise calls.prefix_error(reason)
            branch_ids = jnp.asarray(branch_ids)
        if positions is None:
            positions = default_positions(input_ids.shape[1], segment_ids)
        positions = jnp.asarray(positions)
        check_learned_positions(self.config, positions, is_packed=segment_ids is not None)
        if segment_ids is not None:
            segment_ids = starts(jnp.asarray(segment_ids)).cumsum(axis=1)
        tables = rotations(self.config, partial(rotary_tables, positions, segment_ids, branch_ids))
        return Tokens(positions, tables, segment_ids, branch_ids)

    def _embed(self, input_ids: Array, positions: Array) -> tuple[Array, Array | None]:
        """The first residual stream, and the layers' own inputs if they have any."""
        config = self.config
        x = self.embed(input_ids, config.padding_id, self.token_rows)
        if config.embedding_scale is not None:
            x *= jnp.asarray(config.embedding_scale, x.dtype)
        if self.positions is not None:
            x += self.positions(positions)
        x = shard_by_token(self.dropout(x))
        return x, None if self.layer_inputs is None else self.layer_inputs(input_ids, x)

    def _final_states(self, x: Array) -> Array:
        return jnp.asarray(self.norm(x), self.dtype)

    def _stack_paths(self) -> Iterator[tuple[str, range]]:
        """Each stack's path, and the numbers of its layers."""
        for place, numbers in enumerate(numbers for span in self.spans for numbers in span):
            yield f"layers_{place}" if place else "layers", numbers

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
        if not self.config.tied or self.head is not None:
            return {}
        return {f"{HEAD_NAME}.weight": f"{self._outer_names()['embed']}.weight"}

    def state_map(self) -> StateMap:
        """Relates the checkpoint's names to the parameters that the model had before `prepare`."""
        config = self.config
        outer_names = self._outer_names()
        stacks = dict(self._stack_paths())
        pieces = []
        for path, shape in self.tensors:
            stack, _, inner_path = path.partition(".")
            if stack not in stacks:
                pieces.append(Piece(_name_of(path, outer_names), path))
                continue
            numbers = stacks[stack]
            name = f"{outer_names['layers']}.{_name_of(inner_path, config.layers[numbers[0]].all_names())}"
            transposed = config.transposed and len(shape) == 3
            # The name has a {} for the layer's number, and perhaps another for the expert's.
            for at in np.ndindex(shape[: name.count("{}")]):
                pieces.append(Piece(name.format(numbers[at[0]], *at[1:]), path, at, transposed=transposed))
        if config.tied and self.head is not None:  # `prepare` has made a layer of the tied head.
            pieces.append(Piece(f"{HEAD_NAME}.weight", "head.weight"))
        return StateMap(pieces)

    def _outer_names(self) -> dict[str, str]:
        config = self.config
        names = _NAMES | dict(config.names)
        if config.layer_inputs is not None:
            names |= prefixed("layer_inputs", config.layer_inputs.all_names())
        return {path: f"{config.prefix}.{name}" for path, name in names.items()} | {"head": HEAD_NAME, SCORE: SCORE}


def _name_of(path: str, names: dict[str, str]) -> str:
    """A parameter's name, from a table that has its own or else its module's."""
    module, _, role = path.rpartition(".")
    return names[path] if path in names else f"{names[module]}.{role}"
