"""Probes a transformers language model as a whole, on a proxy model: its attention, loss, packing and KV caches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from meshwright.errors import summary
from meshwright.modules import LABELS, output_head
from meshwright.preparation import Preparation
from meshwright_layers.models.calls import SCORER
from meshwright_layers.models.torch.proxy import proxy_of
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.transforms.swapping.swap import Swap, attention_settings, kernels_of
from meshwright_layers.transforms.swapping.torch import (
    attention,
    decoding,
    documents,
    head,
    hybrids,
    projections,
    rotary,
    stand_ins,
)
from meshwright_layers.transforms.swapping.torch.findings import Findings
from meshwright_layers.transforms.swapping.torch.root import install

_PROBE_SHAPE = (2, 16)
_FIRST_ORDINARY_TOKEN = 3  # Past the usual special tokens.
# Keys of a config that make attention depend on a token's position, as Llama 4's do. A probe is too short to show that.
_POSITION_DEPENDENT_KEYS = "attention_chunk_size", "attn_temperature_tuning"


@dataclass(frozen=True)
class _ProbeResults:
    """What the probes of a proxy model show.

    Attributes:
        attention_obstacle: Why the attention op cannot serve. None if it can.
        fused_head: How to fuse the head and the loss, or why not.
        findings: What the prepared model keeps.
        inner_swaps: The swaps inside the modules that mix tokens: their functions, and fused projections.
    """

    attention_obstacle: str | None
    fused_head: head.FusedHead | str
    findings: Findings
    inner_swaps: list[Swap]


def find_swaps(preparation: Preparation) -> list[Swap]:
    model = preparation.model
    settings = attention_settings(preparation.plan)
    with _without_warnings():
        results = _probe(preparation)
    findings = results.findings
    if obstacle := results.attention_obstacle or findings.cannot_pack:
        preparation.needs_full_sequence = f"it needs the attention op and packed rows, and {obstacle}"
    if any(getattr(model.config.get_text_config(), key, None) for key in _POSITION_DEPENDENT_KEYS):
        preparation.needs_full_sequence = "it cuts attention into chunks, or scales queries, by their place in the row"
        findings = replace(findings, cannot_cache=preparation.needs_full_sequence)
        findings = replace(findings, cannot_share_prefix=preparation.needs_full_sequence)

    swaps = _attention_swaps(model, settings, results.attention_obstacle)
    swaps += results.inner_swaps
    swaps += _dynamic_rotary_swaps(model)

    head_module: Any = output_head(model)
    head_path = next((path for path, module in model.named_modules() if module is head_module), "")
    findings = replace(findings, head_module=head_module)
    if isinstance(results.fused_head, str):
        swaps.append(Swap(head_path, "linear_cross_entropy", results.fused_head))
        if not isinstance(findings.plain_head, str):
            swaps.append(Swap("", None, "forward takes readout", partial(head.make_skippable, head_module)))
    else:
        findings = replace(
            findings,
            fused_head=results.fused_head,
            loss_function=model.loss_function,
            loss_kernel=kernels_of(preparation.plan).linear_cross_entropy,
        )
        make_skippable = partial(head.make_skippable, head_module)
        swaps.append(Swap(head_path, "linear_cross_entropy", str(results.fused_head), make_skippable))

    swaps.append(Swap("", None, "forward takes segment_ids and targets", partial(install, model, findings)))
    if findings.cannot_pack:
        swaps.append(Swap("", None, f"packing, because {findings.cannot_pack}"))
    return swaps


def _attention_swaps(model: Any, settings: AttentionOp, obstacle: str | None) -> list[Swap]:
    features = {"attention": "the attention op"}
    if settings.forget:
        features["attention.forget"] = "forgetful causal masking"
    if obstacle:
        return [Swap("", op, f"attention, because {obstacle}") for op in features]
    return [Swap("", op, detail, partial(_use_attention_op, model, settings)) for op, detail in features.items()]


def _use_attention_op(model: Any, settings: AttentionOp) -> None:
    with _without_warnings():  # transformers would warn of each tower that is not loaded.
        attention.use_op(model, settings)


def _dynamic_rotary_swaps(model: Any) -> list[Swap]:
    swaps = []
    for path, module in model.named_modules():
        if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_inv_freq"):
            add_hook = partial(module.register_forward_pre_hook, rotary.reset_dynamic_frequencies)
            swaps.append(Swap(path, None, "follows each batch's own length", add_hook))
    return swaps


def _probe(preparation: Preparation) -> _ProbeResults:
    try:
        input_ids = _random_tokens(preparation.model)
        proxy = _eager_proxy(preparation.model)
        inner_swaps = _probe_inner_swaps(preparation, proxy, input_ids)
    except Exception as error:
        reason = f"it does not run on synthetic weights ({summary(error)})"
        findings = Findings(cannot_pack=reason, cannot_share_prefix=reason, plain_head=reason, cannot_cache=reason)
        return _ProbeResults(reason, reason, findings, [])
    may_swap = preparation.plan.kernels.swap
    attention_obstacle = attention.probe(proxy, input_ids) if may_swap else "kernels.swap is off"
    is_scorer = LABELS.own(proxy) is not None
    probed_head = head.HeadProbe(SCORER, SCORER) if is_scorer else head.probe(proxy, input_ids)
    fused_head = probed_head.for_loss if may_swap else "kernels.swap is off"
    cannot_pack = documents.probe_packing(proxy, input_ids)
    if documents.TAKES_SEQ_IDX.get(proxy) and not cannot_pack:
        pass_documents = partial(documents.TAKES_SEQ_IDX.set, preparation.model, True)
        inner_swaps.append(Swap("", None, "convolutions and recurrent states restart at each document", pass_documents))
    cannot_share_prefix = cannot_pack or attention_obstacle or documents.probe_shared_prefix(proxy, input_ids)
    sees_future = documents.sees_future(proxy, input_ids)
    cache_obstacle = SCORER if is_scorer else attention_obstacle
    cannot_cache, has_window = (cache_obstacle, False) if cache_obstacle else decoding.probe(proxy, input_ids)
    is_sequence_parallel = getattr(preparation.run, "length_shards", 1) > 1
    if is_sequence_parallel and not (attention_obstacle or cannot_pack):
        attention.keep_tokens_apart(proxy)
        hybrids.keep_tokens_apart(proxy)
        preparation.needs_full_sequence = documents.probe_mixing(proxy, input_ids)
    findings = Findings(
        cannot_pack=cannot_pack,
        cannot_share_prefix=cannot_share_prefix,
        plain_head=probed_head.for_readout,
        sees_future=sees_future,
        cannot_cache=cannot_cache,
        has_window=has_window,
    )
    return _ProbeResults(attention_obstacle, fused_head, findings, inner_swaps)


@contextmanager
def _without_warnings() -> Iterator[None]:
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


def _probe_inner_swaps(preparation: Preparation, proxy: Any, input_ids: Tensor) -> list[Swap]:
    """Run the proxy model once, which must work, and watch its projections and the functions that have an op.

    A hybrid's proxy then uses the ops too, so that the later probes judge the model as it will be.
    """
    candidates = rotary.STAND_INS + hybrids.STAND_INS
    with torch.no_grad(), projections.watching(proxy) as fusable, stand_ins.watching(proxy, candidates) as verdicts:
        if not proxy(input_ids=input_ids, use_cache=False).logits.isfinite().all():
            raise FloatingPointError("its logits are not finite")
    kernels = preparation.plan.kernels
    if not kernels.swap:
        return []
    model = preparation.model
    swaps = hybrids.mask_swaps(model)
    for path, stand_in, obstacle in verdicts:
        if obstacle:
            swaps.append(Swap(path, stand_in.op, obstacle))
            continue
        use_op = partial(stand_in.install, model.get_submodule(path), getattr(kernels, stand_in.op))
        swaps.append(Swap(path, stand_in.op, f"the {stand_in.op} op", use_op))
        if stand_in in hybrids.STAND_INS:
            stand_in.install(proxy.get_submodule(path), stand_in.probed_kernel)
            documents.TAKES_SEQ_IDX.set(proxy, True)
    for path, siblings in fusable.items():
        swaps.append(Swap(path, None, str(siblings), partial(siblings.install, model.get_submodule(path))))
    return swaps
