"""Keeps packed documents apart, and finds out whether a model does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from meshwright.arrays.torch.host_copies import derived
from meshwright.errors import summary
from meshwright.runtime.run import active
from meshwright_layers.models.torch.proxy import same_states
from meshwright_layers.nn.documents import document_numbers, positions_in
from meshwright_layers.transforms.swapping.torch.masks import DOCUMENTS


def call_packed(model: Any, forward: Callable[..., Any], segment_ids: Tensor, **kwargs: Any) -> Any:
    """Call a model with positions that restart at each document, and masks that end there."""
    part = slice(None)
    if model.config._attn_implementation.startswith("meshwright"):
        # With no mask, transformers would look for the documents in the positions, and wait for the device to do so.
        kwargs["attention_mask"] = torch.ones_like(segment_ids)
    if active.run is not None and active.run.length_shards > 1:
        segment_ids, part = active.run.gather_sequence(segment_ids)
    # Padding stays at 0, since some kinds of rotary embedding follow the largest position.
    positions = positions_in(segment_ids) * (segment_ids != 0)
    token = DOCUMENTS.set((derived(document_numbers, segment_ids), part))
    try:
        return forward(**kwargs, position_ids=positions[:, part])
    finally:
        DOCUMENTS.reset(token)


def probe_packing(twin: Any, input_ids: Tensor) -> str | None:
    """Why documents cannot share a row of this model, or None."""
    row = input_ids[:1]
    split = input_ids.shape[1] // 2 - 1
    segment_ids = 1 + (torch.arange(row.shape[1]) >= split).long()[None]
    options = {"use_cache": False, "output_hidden_states": True}
    try:
        packed, influence = _influence(twin, lambda: call_packed(twin, twin, segment_ids, input_ids=row, **options))
        if influence(slice(split, None))[:split].any() or influence(slice(None, split))[split:].any():
            return "one document influences another in the same row"
        with torch.no_grad():
            alone = twin(input_ids=row[:, split:], **options)
    except Exception as error:
        return f"it fails on a packed row ({summary(error)})"
    # This also sees positions, and what is looked up by token id, through which no gradient flows.
    if not same_states(row, packed, alone, slice(split, None)):
        return "a document's logits depend on its place in the row"
    return None


def probe_mixing(twin: Any, input_ids: Tensor) -> str | None:
    """Why rows cannot be split, given a twin whose attention keeps tokens apart. None if they can."""
    split = input_ids.shape[1] // 2
    try:
        influence = _influence(twin, lambda: twin(input_ids=input_ids[:1], use_cache=False))[1](slice(split, None))
    except Exception as error:
        return f"it fails without attention ({summary(error)})"
    return "it mixes tokens outside attention too" if influence[:split].any() else None


def sees_future(twin: Any, input_ids: Tensor) -> bool:
    """Whether a token's logits depend on later tokens, as in an encoder."""
    split = input_ids.shape[1] // 2
    try:
        influence = _influence(twin, lambda: twin(input_ids=input_ids[:1], use_cache=False))[1](slice(None, split))
    except Exception:  # Not known, which is no ground to refuse the model.
        return False
    # Not "exactly zero": chunked scans leave rounding behind.
    return bool(influence[split:].sum() > 1e-4 * influence[:split].sum())


def _influence(twin: Any, run: Callable[[], Any]) -> tuple[Any, Callable[[slice], Tensor]]:
    """The output, and a function that gives each token's gradient size for the logits in a span."""
    leaves: list[Tensor] = []

    def hook(module: Any, args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with twin.get_input_embeddings().register_forward_hook(hook):
        output = run()
    logits = output.logits

    def influence(span: slice) -> Tensor:
        chosen = logits[:, span]
        (gradient,) = torch.autograd.grad(chosen, leaves[0], torch.randn_like(chosen), retain_graph=True)
        if not gradient.any():
            raise RuntimeError("no gradient reaches the embeddings")
        return gradient.reshape(logits.shape[1], -1).abs().sum(1)

    return output, influence
