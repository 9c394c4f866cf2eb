"""Sequence packing: keeps the documents of a packed sequence apart, and probes whether a model does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from meshwright.arrays.torch.host_copies import derived, host_value
from meshwright.errors import summary
from meshwright.modules.keys import Key
from meshwright.runtime.run import active
from meshwright_layers.nn.documents import document_numbers, has_several, positions_in
from meshwright_layers.transforms.swapping.torch.masks import DOCUMENTS, Branches, with_extras
from meshwright_layers.transforms.swapping.torch.states import RecordedPass

#: Set on a hybrid whose convolutions or recurrent layers use our ops, and take the documents as `seq_idx`.
TAKES_SEQ_IDX = Key[bool]("takes_seq_idx")

_INFLUENCES_ANOTHER = "one document influences another in the same row"
# What transformers' own recurrent layers say of `seq_idx`. The package that they then ask for would not help a probe.
_REFUSES_SEQ_IDX = "can't keep packed sequences apart"


def call_packed(
    model: Any, forward: Callable[..., Any], segment_ids: Tensor, branches: Branches | None = None, /, **kwargs: Any
) -> Any:
    """Call a model with positions and recurrent states that restart at each document, and masks that end there."""
    if model.config._attn_implementation.startswith("meshwright"):
        # With no mask, transformers would look for the documents in the positions, and wait for the device to do so.
        kwargs["attention_mask"] = torch.ones_like(segment_ids)
    shard = slice(None)
    if active.run is not None and active.run.length_shards > 1:
        segment_ids, shard = active.run.gather_sequence(segment_ids)
    numbers = derived(document_numbers, segment_ids)
    if TAKES_SEQ_IDX.get(model) and host_value(has_several, numbers):
        kwargs["seq_idx"] = numbers[:, shard]
    token = DOCUMENTS.set((numbers, shard))
    try:
        if branches is not None:
            with with_extras(branches=branches):
                return forward(**kwargs, position_ids=branches.positions.long())
        # Padding stays at 0, since some kinds of rotary embedding follow the largest position.
        positions = positions_in(segment_ids) * (segment_ids != 0)
        return forward(**kwargs, position_ids=positions[:, shard])
    finally:
        DOCUMENTS.reset(token)


def probe_packing(proxy: Any, input_ids: Tensor) -> str | None:
    """Why documents cannot share a sequence in this model. None if they can."""
    sequence = input_ids[:1]
    split = sequence.shape[1] // 2 - 1
    first = slice(None, split)
    second = slice(split, None)
    segment_ids = torch.ones_like(sequence)
    segment_ids[:, second] = 2
    options = {"use_cache": False, "output_hidden_states": True}
    try:
        run_packed = partial(call_packed, proxy, proxy, segment_ids, input_ids=sequence, **options)
        with _embeddings_as_leaves(proxy) as embeddings:
            packed = RecordedPass(proxy, sequence, run_packed)
        influence_on = partial(_influence, embeddings[0], packed.output.logits)
        if influence_on(second)[first].any() or influence_on(first)[second].any():
            return _INFLUENCES_ANOTHER
        # This also sees positions, and what is looked up by token id, through which no gradient flows.
        is_same_alone = packed.agrees_with(partial(proxy, input_ids=sequence[:, second], **options), second)
    except Exception as error:
        return _INFLUENCES_ANOTHER if _REFUSES_SEQ_IDX in str(error) else f"it fails on a packed row ({summary(error)})"
    return None if is_same_alone else "a document's logits depend on its place in the row"


@torch.no_grad()
def probe_shared_prefix(proxy: Any, input_ids: Tensor) -> str | None:
    """Why answers cannot share a prompt, given a proxy model that packs and uses the op. None if they can.

    A row with a prompt and two answers is compared with that prompt and the last answer alone.
    """
    if TAKES_SEQ_IDX.get(proxy):
        return "its convolutions or recurrent states would run on from one answer into the next"
    third = input_ids.shape[1] // 3
    row = input_ids[:1, : 3 * third]
    branch_ids = torch.arange(3).repeat_interleave(third)[None]
    branches = Branches(branch_ids, torch.arange(3 * third) - third * (branch_ids == 2))
    without_first = branch_ids[0] != 1
    options = {"use_cache": False, "output_hidden_states": True}
    try:
        run_shared = partial(call_packed, proxy, proxy, torch.ones_like(row), branches, input_ids=row, **options)
        run_alone = partial(proxy, input_ids=row[:, without_first], **options)
        is_same_alone = RecordedPass(proxy, row, run_shared).agrees_with(run_alone, without_first)
    except Exception as error:
        return f"it fails on a row with a shared prefix ({summary(error)})"
    return None if is_same_alone else "an answer depends on the answers before it in the row"


def probe_mixing(proxy: Any, input_ids: Tensor) -> str | None:
    """Why sequence parallelism cannot serve, given a proxy model whose ops keep tokens apart. None if it can."""
    split = input_ids.shape[1] // 2
    try:
        influence = _influence_on(proxy, input_ids[:1], slice(split, None))
    except Exception as error:
        return f"it fails without attention ({summary(error)})"
    return "it mixes tokens outside attention too" if influence[:split].any() else None


def sees_future(proxy: Any, input_ids: Tensor) -> bool:
    """Whether a token's logits depend on later tokens, as in an encoder."""
    split = input_ids.shape[1] // 2
    try:
        influence = _influence_on(proxy, input_ids[:1], slice(None, split))
    except Exception:  # Not known, which is no ground to refuse the model.
        return False
    # Not "exactly zero": chunked scans leave rounding behind.
    return bool(influence[split:].sum() > 1e-4 * influence[:split].sum())


def _influence_on(proxy: Any, sequence: Tensor, span: slice) -> Tensor:
    with _embeddings_as_leaves(proxy) as embeddings:
        logits = proxy(input_ids=sequence, use_cache=False).logits
    return _influence(embeddings[0], logits, span)


@contextmanager
def _embeddings_as_leaves(proxy: Any) -> Iterator[list[Tensor]]:
    """The list gets what the input embeddings give inside, as tensors that require a gradient."""
    embeddings: list[Tensor] = []

    def make_leaf(module: Any, args: Any, output: Tensor) -> Tensor:
        embeddings.append(output.detach().requires_grad_())
        return embeddings[-1].clone()

    with proxy.get_input_embeddings().register_forward_hook(make_leaf):
        yield embeddings


def _influence(embeddings: Tensor, logits: Tensor, span: slice) -> Tensor:
    """Each token's influence on the logits in a span: the size of the gradient at its embedding."""
    span_logits = logits[:, span]
    (gradient,) = torch.autograd.grad(span_logits, embeddings, torch.randn_like(span_logits), retain_graph=True)
    if not gradient.any():
        raise RuntimeError("no gradient reaches the embeddings")
    return gradient.reshape(logits.shape[1], -1).abs().sum(1)
