"""Turns the mask that a transformers model asks for into the attention op's arguments.

Some models state their window or their chunks only in the mask, so nothing is assumed: a causal
rule with a window and segments is proposed, and used only if it equals the mask everywhere.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from transformers.masking_utils import and_masks, remap_positions_for_packed_sequence, sdpa_mask

from meshwright import UsageError
from meshwright.arrays.torch.host_copies import host_value
from meshwright.kernels.masks import visible
from meshwright_layers.models.calls import prefix_error
from meshwright_layers.nn.documents import has_several, positions_in

# The document numbers of the sequences in the running forward pass. They travel on inside the mask, which every model
# hands to its attention, while some drop any other argument. They are of whole sequences, and come with the shard of
# each sequence that this process has.
DOCUMENTS: ContextVar[tuple[Tensor | None, slice]] = ContextVar("documents", default=(None, slice(None)))
# What else the running forward pass has for its attention: a `forget_seed`, `branches`, or a generation's `caches`.
EXTRAS: ContextVar[dict[str, Any] | None] = ContextVar("extras", default=None)

_ALL = slice(None)
# How many queries' masks are compared at once.
_CPU_QUERIES_AT_ONCE = 128
_GPU_QUERIES_AT_ONCE = 512
# By a mask function's key, the window and the length.
_IS_ALWAYS_CAUSAL: dict[Hashable, bool] = {}


class Branches(NamedTuple):
    """Shared prefixes, for this process's shard of each sequence."""

    branch_ids: Tensor
    positions: Tensor


@dataclass(frozen=True)
class CausalRule:
    """Takes the place of a dense mask, with the arguments from which the attention op makes the same one."""

    window: int | None
    segment_ids: Tensor | None
    kv_segment_ids: Tensor | None
    forget_seed: int | None = None
    caches: Any = None
    branches: Branches | None = None
    #: That of the dense mask. transformers asks for it, to tell a finished mask from padding.
    ndim: ClassVar[int] = 4

    def __getitem__(self, index: Any) -> "CausalRule":
        """The rule for the last queries, as `mask[:, :, -n:, :]`. Gemma 4's later layers keep only those."""
        match index:
            case (batch, heads, slice(stop=None, step=None) as queries, keys) if batch == heads == keys == _ALL:
                if not queries.start:
                    return self
                if self.forget_seed is None and self.caches is None and self.branches is None:
                    return self._for_queries(queries)
        raise UsageError("This call cuts the attention op's mask. Remove logits_to_keep, or set kernels.swap = false.")

    def _for_queries(self, queries: slice) -> "CausalRule":
        """The op takes fewer queries than keys for the last ones."""
        if self.segment_ids is None:
            return self
        kv_segment_ids = self.segment_ids if self.kv_segment_ids is None else self.kv_segment_ids
        return replace(self, segment_ids=self.segment_ids[:, queries], kv_segment_ids=kv_segment_ids)


@contextmanager
def with_extras(**extras: Any) -> Iterator[None]:
    """Inside, each `CausalRule` carries these fields too."""
    token = EXTRAS.set((EXTRAS.get() or {}) | extras)
    try:
        yield
    finally:
        EXTRAS.reset(token)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def is_padding_mask_ours() -> bool:
    """Whether the running pass has segment ids or our caches. Its `attention_mask` is then all ones."""
    documents, _ = DOCUMENTS.get()
    return documents is not None or "caches" in (EXTRAS.get() or {})


@torch.compiler.disable  # type: ignore[untyped-decorator]
def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Tensor],
    attention_mask: CausalRule | Tensor | None = None,
    **arguments: Any,
) -> CausalRule | Tensor:
    """transformers' mask interface: a rule where one fits, and else the dense boolean mask."""
    if isinstance(attention_mask, CausalRule):  # A wrapper has made it for its language model.
        return attention_mask
    documents, shard = DOCUMENTS.get()
    extras = EXTRAS.get() or {}
    has_caches = "caches" in extras
    is_sharded = shard != slice(None)
    if is_padding_mask_ours():
        attention_mask = None
    if documents is not None and is_sharded:
        q_length = kv_length = documents.shape[1]
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "kv_length": kv_length}
    device = torch.device(arguments.get("device", "cpu"))
    window = arguments.get("local_size")
    if window is not None and window >= q_length and not has_caches:
        window = None
    is_shifted = q_length != kv_length or arguments.get("q_offset", 0) != 0 or arguments.get("kv_offset", 0) != 0
    padding_fits = attention_mask is None or attention_mask.shape == (batch_size, kv_length)
    may_be_a_rule = padding_fits and not (is_shifted or arguments.get("use_vmap") or device.type == "meta")

    if "branches" in extras:
        assert documents is not None
        # A position is never above its token's index in the document, so a rule that holds for indices covers them.
        if not (may_be_a_rule and _is_causal_in_documents(mask_function, documents, shard, window, arguments)):
            raise prefix_error("its mask is not causal with a window")
        return CausalRule(window, documents[:, shard] if is_sharded else documents, None, **extras)

    if may_be_a_rule and attention_mask is None and _is_always_causal(mask_function, window, device, arguments):
        if documents is None or not host_value(has_several, documents):
            return CausalRule(window, None, None, **extras)
        return CausalRule(window, documents[:, shard] if is_sharded else documents, None, **extras)

    if documents is not None:
        mask_function = _within_documents(mask_function, documents)
    dense_mask: Any = partial(sdpa_mask, batch_size=batch_size, mask_function=mask_function, **arguments)
    if may_be_a_rule:
        positions = torch.arange(q_length, device=device)
        segments = _guess_segments(mask_function, batch_size, positions)
        if not host_value(torch.any, _differs(dense_mask, positions, shard, segments, window)):
            if attention_mask is not None and not attention_mask.all():
                return CausalRule(window, segments, segments.masked_fill(~attention_mask.bool(), -1), **extras)
            return CausalRule(window, segments[:, shard] if host_value(torch.any, segments) else None, None, **extras)

    if has_caches:
        raise UsageError("This model's mask is not causal with a window, so it cannot use our caches.")
    if is_sharded:
        raise UsageError("This model's mask is not causal within documents, so mesh.sp cannot split its rows. Use 1.")
    mask: Tensor = dense_mask(q_length=q_length, attention_mask=attention_mask)
    return mask


def _within_documents(mask_function: Callable[..., Tensor], documents: Tensor) -> Callable[..., Tensor]:
    """Mask each document as it would be alone: chunks count from its start."""

    def is_same_document(sequence: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return documents[sequence, query] == documents[sequence, key]

    from_document_start = remap_positions_for_packed_sequence(mask_function, positions_in(documents))
    return and_masks(from_document_start, is_same_document)


def _is_causal_in_documents(
    mask_function: Any, documents: Tensor, shard: slice, window: int | None, arguments: dict[str, Any]
) -> bool:
    if _is_always_causal(mask_function, window, documents.device, arguments):
        return True
    batch_size, length = documents.shape
    mask_function = _within_documents(mask_function, documents)
    dense_mask: Any = partial(sdpa_mask, batch_size=batch_size, mask_function=mask_function, **arguments)
    indices = torch.arange(length, device=documents.device)
    return not host_value(torch.any, _differs(dense_mask, indices, shard, documents, window))


def _guess_segments(mask_function: Callable[..., Tensor], batch_size: int, positions: Tensor) -> Tensor:
    """Segment ids, of which a new one begins wherever a token does not see the token before it."""
    sequences = torch.arange(batch_size, device=positions.device).view(-1, 1, 1, 1)
    queries = positions[1:].view(1, 1, -1, 1)
    first_head = torch.zeros_like(sequences[:1])
    sees_previous = mask_function(sequences, first_head, queries, queries - 1).expand(batch_size, 1, -1, 1)
    starts_segment = ~sees_previous[:, 0, :, 0]
    return torch.nn.functional.pad(starts_segment.cumsum(1), (1, 0))


def _is_always_causal(mask_function: Any, window: int | None, device: torch.device, arguments: dict[str, Any]) -> bool:
    """Whether a mask that holds no array is the causal rule. That is found once for each length."""
    function_key = _cache_key(mask_function)
    if function_key is None:
        return False
    length = arguments["kv_length"]
    key = (function_key, window, length)
    if key not in _IS_ALWAYS_CAUSAL:
        dense_mask: Any = partial(sdpa_mask, batch_size=1, mask_function=mask_function, **arguments)
        positions = torch.arange(length, device=device)
        one_segment = torch.zeros_like(positions)[None]
        _IS_ALWAYS_CAUSAL[key] = not _differs(dense_mask, positions, slice(None), one_segment, window)
    return _IS_ALWAYS_CAUSAL[key]


def _cache_key(value: Any) -> Hashable | None:
    """All that one of transformers' own mask functions depends on. None if it holds an array, or other code."""
    if isinstance(value, int):
        return value
    if isinstance(value, FunctionType) and value.__module__ == sdpa_mask.__module__:
        closure_key = _cache_key(tuple(cell.cell_contents for cell in value.__closure__ or ()))
        return None if closure_key is None else (value.__code__, closure_key)
    if isinstance(value, tuple):
        keys = tuple(map(_cache_key, value))
        return None if None in keys else keys
    return None


def _differs(
    dense_mask: Callable[..., Tensor], positions: Tensor, shard: slice, segments: Tensor, window: int | None
) -> Tensor:
    """Whether the model's mask differs from the causal rule, for any query of this process's shard."""
    step = _CPU_QUERIES_AT_ONCE if segments.is_cpu else _GPU_QUERIES_AT_ONCE
    differs = segments.new_zeros((), dtype=torch.bool)
    first, end, _ = shard.indices(len(positions))
    for start in range(first, end, step):
        span = slice(start, min(end, start + step))
        queries = positions[span]
        query_segments = segments[:, span]
        rule_mask: Any = visible(
            queries,
            positions,
            causal=True,
            window=window,
            segment_ids=query_segments,
            kv_segment_ids=segments,
            mask=None,
        )
        differs |= (dense_mask(q_length=len(queries), q_offset=start) != rule_mask).any()
    return differs
