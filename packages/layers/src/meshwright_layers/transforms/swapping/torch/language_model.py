"""The swaps in a transformers language model that the probes of the whole model allow."""

from dataclasses import replace
from functools import partial
from typing import Any

from meshwright.modules import output_head
from meshwright.preparation import Preparation
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.transforms.swapping.swap import Swap, attention_settings, kernels_of
from meshwright_layers.transforms.swapping.torch import (
    attention,
    documents,
    head,
    hybrids,
    projections,
    rotary,
)
from meshwright_layers.transforms.swapping.torch.findings import Findings
from meshwright_layers.transforms.swapping.torch.probes import STAND_INS, ProbeResults, probe, without_warnings
from meshwright_layers.transforms.swapping.torch.root import install

# Keys of a config that make attention depend on a token's position, as Llama 4's do. A probe is too short to show that.
_POSITION_DEPENDENT_KEYS = "attention_chunk_size", "attn_temperature_tuning"


def find_swaps(preparation: Preparation) -> list[Swap]:
    model = preparation.model
    settings = attention_settings(preparation.plan)
    is_sequence_parallel = getattr(preparation.run, "length_shards", 1) > 1
    is_pipelined = getattr(preparation.run, "stages", 1) > 1
    may_swap = preparation.plan.kernels.swap
    results = probe(model, may_swap=may_swap, is_sequence_parallel=is_sequence_parallel, is_pipelined=is_pipelined)
    preparation.needs_all_blocks = results.needs_all_blocks
    findings = Findings(
        cannot_pack=results.cannot_pack,
        cannot_share_prefix=results.cannot_share_prefix,
        plain_head=results.plain_head,
        sees_future=results.sees_future,
        cannot_cache=results.cannot_cache,
        has_window=results.has_window,
    )
    if results.needs_full_sequence:
        preparation.needs_full_sequence = results.needs_full_sequence
    if obstacle := results.attention_obstacle or findings.cannot_pack:
        preparation.needs_full_sequence = f"it needs the attention op and packed rows, and {obstacle}"
    if any(getattr(model.config.get_text_config(), key, None) for key in _POSITION_DEPENDENT_KEYS):
        preparation.needs_full_sequence = "it cuts attention into chunks, or scales queries, by their place in the row"
        findings = replace(findings, cannot_cache=preparation.needs_full_sequence)
        findings = replace(findings, cannot_share_prefix=preparation.needs_full_sequence)

    swaps = _attention_swaps(model, settings, results.attention_obstacle)
    swaps += _inner_swaps(preparation, results)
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
    with without_warnings():  # transformers would warn of each tower that is not loaded.
        attention.use_op(model, settings)


def _dynamic_rotary_swaps(model: Any) -> list[Swap]:
    swaps = []
    for path, module in model.named_modules():
        if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_inv_freq"):
            add_hook = partial(module.register_forward_pre_hook, rotary.reset_dynamic_frequencies)
            swaps.append(Swap(path, None, "follows each batch's own length", add_hook))
    return swaps


def _inner_swaps(preparation: Preparation, results: ProbeResults) -> list[Swap]:
    """The swaps inside the modules that mix tokens: their functions, and fused projections."""
    model = preparation.model
    kernels = preparation.plan.kernels
    if not (kernels.swap and results.runs):
        return []
    swaps = hybrids.mask_swaps(model)
    for path, index, obstacle in results.stand_ins:
        stand_in = STAND_INS[index]
        if obstacle:
            swaps.append(Swap(path, stand_in.op, obstacle))
            continue
        use_op = partial(stand_in.install, model.get_submodule(path), getattr(kernels, stand_in.op))
        swaps.append(Swap(path, stand_in.op, f"the {stand_in.op} op", use_op))
    for path, names in results.fusable.items():
        siblings = projections.Siblings(names)
        swaps.append(Swap(path, None, str(siblings), partial(siblings.install, model.get_submodule(path))))
    if results.takes_seq_idx:
        pass_documents = partial(documents.TAKES_SEQ_IDX.set, model, True)
        swaps.append(Swap("", None, "convolutions and recurrent states restart at each document", pass_documents))
    return swaps
