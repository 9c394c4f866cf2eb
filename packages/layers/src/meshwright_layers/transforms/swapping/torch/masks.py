"""Turns the mask that a transformers model asks for into the attention op's arguments.

Some models state their window or their chunks only in the mask, so nothing is assumed: a causal
rule with a window and segments is proposed, and used only if it equals the mask everywhere.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import and_masks, remap_positions_for_packed_sequence, sdpa_mask

from meshwright import UsageError
from meshwright.arrays.torch.host_copies import host_value
from meshwright.kernels.masks import visible
from meshwright_layers.nn.documents import has_several, positions_in

# The documents of the rows in the running forward pass. They travel on inside the mask, which
# every model hands to its attention, while some drop any other argument. They are of whole
# rows, and come with the part of each row that this process has.
DOCUMENTS: ContextVar[tuple[Tensor | None, slice]] = ContextVar("documents", default=(None, slice(None)))
# What else the running forward pass has for its attention: a `forget_seed`, or the `caches` of a generation.
EXTRAS: ContextVar[dict[str, Any] | None] = ContextVar("extras", default=None)
# The queries that are compared at once, on a CPU and elsewhere.
_CPU_QUERIES = 128
_GPU_QUERIES = 512
_VERDICTS: dict[Hashable, bool] = {}


@dataclass(frozen=True)
class CausalRule:
    window: int | None
    segment_ids: Tensor | None
    kv_segment_ids: Tensor | None
    forget_seed: int | None = None
    caches: Any = None


@contextmanager
def with_extras(**extras: Any) -> Iterator[None]:
    token = EXTRAS.set(extras)
    try:
        yield
    finally:
        EXTRAS.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: Tensor | None = None,
    **arguments: Any,
) -> CausalRule | Tensor:
    """transformers' mask interface: a rule where one fits, and else the dense boolean mask."""
    documents, part = DOCUMENTS.get()
    extras = EXTRAS.get() or {}
    if documents is not None or "caches" in extras:
        attention_mask = None  # It is our own, and hides nothing.
    if documents is not None and part != slice(None):
        q_length = kv_length = documents.shape[1]
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "kv_length": kv_length}
    device = torch.device(arguments.get("device", "cpu"))
    shifted = q_length != kv_length or arguments.get("q_offset", 0) != 0 or arguments.get("kv_offset", 0) != 0
    padding_fits = attention_mask is None or attention_mask.shape == (batch_size, kv_length)
    may_be_a_rule = padding_fits and not (shifted or arguments.get("use_vmap") or device.type == "meta")
    window = arguments.get("local_size")
    window = None if window is None or (window >= q_length and "caches" not in extras) else window
    if may_be_a_rule and attention_mask is None and _is_always_causal(mask_function, window, device, arguments):
        if documents is None or not host_value(has_several, documents):
            return CausalRule(window, None, None, **extras)
        return CausalRule(window, documents if part == slice(None) else documents[:, part], None, **extras)
    if documents is not None:
        # Each document is masked as it would be alone: chunks count from its start.
        mask_function = remap_positions_for_packed_sequence(mask_function, positions_in(documents))
        mask_function = and_masks(mask_function, lambda row, _, q, k: documents[row, q] == documents[row, k])
    dense: Any = partial(sdpa_mask, batch_size=batch_size, mask_function=mask_function, **arguments)
    if may_be_a_rule:
        positions = torch.arange(q_length, device=device)
        rows = torch.arange(batch_size, device=device).view(-1, 1, 1, 1)
        later = positions[1:].view(1, 1, -1, 1)
        joined = mask_function(rows, torch.zeros_like(rows[:1]), later, later - 1).expand(batch_size, 1, -1, 1)
        segments = torch.nn.functional.pad((~joined[:, 0, :, 0]).cumsum(1), (1, 0))
        if not host_value(torch.any, _differs(dense, positions, part, segments, window)):
            if attention_mask is not None and not attention_mask.all():
                return CausalRule(window, segments, segments.masked_fill(~attention_mask.bool(), -1), **extras)
            return CausalRule(window, segments[:, part] if host_value(torch.any, segments) else None, None, **extras)
    if "caches" in extras:
        raise UsageError("This model's mask is not causal with a window, so it cannot use our caches.")
    if part != slice(None):
        raise UsageError("This model's mask is not causal within documents, so mesh.sp cannot split its rows. Use 1.")
    mask: Tensor = dense(q_length=q_length, attention_mask=attention_mask)
    return mask


def _is_always_causal(mask_function: Any, window: int | None, device: torch.device, arguments: dict[str, Any]) -> bool:
    """Whether a mask that holds no array is the causal rule. That is found once for each length."""
    if (recipe := _recipe(mask_function)) is None:
        return False
    length = arguments["kv_length"]
    if (key := (recipe, window, length)) not in _VERDICTS:
        dense: Any = partial(sdpa_mask, batch_size=1, mask_function=mask_function, **arguments)
        positions = torch.arange(length, device=device)
        _VERDICTS[key] = not _differs(dense, positions, slice(None), torch.zeros_like(positions)[None], window)
    return _VERDICTS[key]


def _recipe(part: Any) -> Hashable | None:
    """All that one of transformers' own mask functions depends on. None if it holds an array, or other code."""
    if isinstance(part, int):
        return part
    if isinstance(part, FunctionType) and part.__module__ == sdpa_mask.__module__:
        held = _recipe(tuple(cell.cell_contents for cell in part.__closure__ or ()))
        return None if held is None else (part.__code__, held)
    if isinstance(part, tuple):
        recipes = tuple(map(_recipe, part))
        return None if None in recipes else recipes
    return None


def _differs(
    dense: Callable[..., Tensor], positions: Tensor, part: slice, segments: Tensor, window: int | None
) -> Tensor:
    step = _CPU_QUERIES if segments.is_cpu else _GPU_QUERIES
    differs = segments.new_zeros((), dtype=torch.bool)
    first, last, _ = part.indices(len(positions))
    for start in range(first, last, step):
        queries = positions[start : min(last, start + step)]
        own = segments[:, start : min(last, start + step)]
        proposed: Any = visible(
            queries, positions, causal=True, window=window, segment_ids=own, kv_segment_ids=segments, mask=None
        )
        differs |= (dense(q_length=len(queries), q_offset=start) != proposed).any()
    return differs
