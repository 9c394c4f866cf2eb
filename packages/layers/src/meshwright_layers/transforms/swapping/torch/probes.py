"""Probes a transformers language model as a whole, on a proxy model: its attention, loss, packing and KV caches."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor
from transformers.utils import logging

from meshwright.errors import summary
from meshwright.files.facts import file_stamps, recall, remember
from meshwright.modules import LABELS
from meshwright_layers.keys import DESCRIBED
from meshwright_layers.models.calls import SCORER
from meshwright_layers.models.torch.proxy import proxy_of
from meshwright_layers.transforms.swapping.torch import (
    attention,
    decoding,
    documents,
    head,
    hybrids,
    projections,
    rotary,
    stages,
    stand_ins,
)

#: Every function that has an op.
STAND_INS = rotary.STAND_INS + hybrids.STAND_INS

_PROBE_SHAPE = (2, 16)
_FIRST_ORDINARY_TOKEN = 3  # Past the usual special tokens.
# A probe that failed so may pass the next time.
_LACK_OF_MEMORY = re.compile("memory|alloc", re.IGNORECASE)


class ProbeResults(BaseModel):
    """What the probes show, as plain values. Those that are not listed here are as in `Findings`.

    Attributes:
        runs: Whether the proxy model runs at all.
        attention_obstacle: Why the attention op cannot serve. None if it can.
        fused_head: How to fuse the head and the loss, or why not.
        needs_full_sequence: Under sp, why a row cannot be split. None if it can.
        needs_all_blocks: Under pp, why the blocks cannot be split. None if they can.
        stand_ins: For each function that a module calls: the module's path, an index into `STAND_INS`, and why that
            cannot serve, or None.
        fusable: By their parent's path, the linear layers that share an input.
        takes_seq_idx: Whether it keeps documents apart by being given `seq_idx`.
    """

    runs: bool
    attention_obstacle: str | None
    fused_head: head.FusedHead | str
    plain_head: head.FusedHead | str
    cannot_pack: str | None
    cannot_share_prefix: str | None
    cannot_cache: str | None
    sees_future: bool = False
    has_window: bool = False
    needs_full_sequence: str | None = None
    needs_all_blocks: str | None = None
    stand_ins: list[tuple[str, int, str | None]] = []
    fusable: dict[str, tuple[str, ...]] = {}
    takes_seq_idx: bool = False


def probe(model: Any, *, may_swap: bool, is_sequence_parallel: bool, is_pipelined: bool) -> ProbeResults:
    """Probe a model, unless a command has probed the same one before."""
    description = _description_of(model)
    key = "probes", description, may_swap, is_sequence_parallel, is_pipelined
    if description is not None:
        with suppress(ValidationError):
            return ProbeResults.model_validate(recall(key))
    with without_warnings():
        results = _probe(model, may_swap=may_swap, is_sequence_parallel=is_sequence_parallel)
        if is_pipelined and results.runs:
            results.needs_all_blocks = stages.probe(_eager_proxy(model), _random_tokens(model))
    if description is not None and not _LACK_OF_MEMORY.search(results.model_dump_json()):
        remember(key, results.model_dump(mode="json"))
    return results


def _description_of(model: Any) -> object:
    """All that decides the results. None unless `Pretrained` has built the model, from transformers' own code."""
    if DESCRIBED.get(model) is None or not type(model).__module__.startswith("transformers."):
        return None
    config = model.config.to_dict()
    config.pop("_name_or_path", None)
    sources = file_stamps(Path(inspect.getfile(type(model))).parent, "*.py")
    return config, model.config._attn_implementation, repr(model), LABELS.own(model), sources


def _probe(model: Any, *, may_swap: bool, is_sequence_parallel: bool) -> ProbeResults:
    try:
        input_ids = _random_tokens(model)
        proxy = _eager_proxy(model)
        verdicts, fusable = _watch_one_pass(proxy, input_ids, may_swap=may_swap)
    except Exception as error:
        reason = f"it does not run on synthetic weights ({summary(error)})"
        lacks = "attention_obstacle", "fused_head", "plain_head", "cannot_pack", "cannot_share_prefix", "cannot_cache"
        return ProbeResults.model_validate({"runs": False} | dict.fromkeys(lacks, reason))
    attention_obstacle = attention.probe(proxy, input_ids) if may_swap else "kernels.swap is off"
    is_scorer = LABELS.own(proxy) is not None
    probed_head = head.HeadProbe(SCORER, SCORER) if is_scorer else head.probe(proxy, input_ids)
    cannot_pack = documents.probe_packing(proxy, input_ids)
    cannot_share_prefix = cannot_pack or attention_obstacle or documents.probe_shared_prefix(proxy, input_ids)
    sees_future = documents.sees_future(proxy, input_ids)
    cache_obstacle = SCORER if is_scorer else attention_obstacle
    cannot_cache, has_window = (cache_obstacle, False) if cache_obstacle else decoding.probe(proxy, input_ids)
    needs_full_sequence = None
    if is_sequence_parallel and not (attention_obstacle or cannot_pack):
        attention.keep_tokens_apart(proxy)
        hybrids.keep_tokens_apart(proxy)
        needs_full_sequence = documents.probe_mixing(proxy, input_ids)
    return ProbeResults(
        runs=True,
        attention_obstacle=attention_obstacle,
        fused_head=probed_head.for_loss if may_swap else "kernels.swap is off",
        plain_head=probed_head.for_readout,
        cannot_pack=cannot_pack,
        cannot_share_prefix=cannot_share_prefix,
        cannot_cache=cannot_cache,
        sees_future=sees_future,
        has_window=has_window,
        needs_full_sequence=needs_full_sequence,
        stand_ins=[(path, STAND_INS.index(stand_in), obstacle) for path, stand_in, obstacle in verdicts],
        fusable={path: siblings.names for path, siblings in fusable.items()},
        takes_seq_idx=bool(documents.TAKES_SEQ_IDX.get(proxy)) and not cannot_pack,
    )


@contextmanager
def without_warnings() -> Iterator[None]:
    """transformers' warnings about a proxy model, or one that lacks a part, would only confuse."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _random_tokens(model: Any) -> Tensor:
    vocab = model.get_input_embeddings().weight.shape[0]
    choices = max(1, min(100, vocab - _FIRST_ORDINARY_TOKEN))
    return _FIRST_ORDINARY_TOKEN + torch.randint(choices, _PROBE_SHAPE)


def _eager_proxy(model: Any) -> Any:
    proxy = proxy_of(model).eval()
    if proxy.config._attn_implementation not in ("eager", "sdpa"):
        proxy.set_attn_implementation("eager")
    proxy.set_experts_implementation("eager")  # The grouped matmuls need real strides.
    return proxy


def _watch_one_pass(
    proxy: Any, input_ids: Tensor, *, may_swap: bool
) -> tuple[list[stand_ins.Verdict], dict[str, projections.Siblings]]:
    """Run the proxy model once, which must work, and watch its projections and the functions that have an op.

    A hybrid's proxy then uses the ops too, so that the later probes judge the model as it will be.
    """
    with torch.no_grad(), projections.watching(proxy) as fusable, stand_ins.watching(proxy, STAND_INS) as verdicts:
        if not proxy(input_ids=input_ids, use_cache=False).logits.isfinite().all():
            raise FloatingPointError("its logits are not finite")
    for path, stand_in, obstacle in verdicts:
        if may_swap and not obstacle and stand_in in hybrids.STAND_INS:
            stand_in.install(proxy.get_submodule(path), stand_in.probed_kernel)
            documents.TAKES_SEQ_IDX.set(proxy, True)
    return verdicts, fusable
