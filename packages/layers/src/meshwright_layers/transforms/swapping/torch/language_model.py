"""Probes a transformers language model as a whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from meshwright.errors import summary
from meshwright.modules import output_head
from meshwright.preparation import Preparation
from meshwright_layers.models.torch.proxy import twin_of
from meshwright_layers.transforms.swapping import Swap, attending_of, kernels_of
from meshwright_layers.transforms.swapping.torch import attention, decoding, documents, head, projections, rotary
from meshwright_layers.transforms.swapping.torch.root import Findings, install


def find_swaps(preparation: Preparation) -> list[Swap]:
    model = preparation.model
    kernels = kernels_of(preparation.plan)
    how = attending_of(preparation.plan)
    with _quiet():
        no_attention, fused, findings, parts = _probe(preparation)
    cannot_pack = findings.cannot_pack
    if why := no_attention or cannot_pack:
        preparation.whole_rows = f"it needs the attention op and packed rows, and {why}"
    head_module: Any = output_head(model)
    head_name = next((name for name, module in model.named_modules() if module is head_module), "")
    served = ("attention", "the attention op"), *[("attention.forget", "forgetful causal masking")] * bool(how.forget)
    if no_attention:
        swaps = [Swap("", op, f"attention, because {no_attention}") for op, _ in served]
    else:
        swaps = [Swap("", op, detail, partial(attention.use_op, model, how)) for op, detail in served]
    swaps += parts
    for name, module in model.named_modules():
        if getattr(module, "rope_type", None) == "dynamic" and hasattr(module, "original_inv_freq"):
            hook = partial(module.register_forward_pre_hook, rotary.forget_longer_rows)
            swaps.append(Swap(name, None, "follows each batch's own length", hook))
    # As Llama 4 does. Neither shows within a probe's few tokens.
    if any(
        getattr(model.config.get_text_config(), key, None)
        for key in ("attention_chunk_size", "attn_temperature_tuning")
    ):
        preparation.whole_rows = "it cuts attention into chunks, or scales queries, by their place in the row"
        findings = replace(findings, cannot_cache=preparation.whole_rows)
    if isinstance(fused, str):
        swaps.append(Swap(head_name, "linear_cross_entropy", fused))
    else:
        findings = replace(
            findings,
            fused=fused,
            head_module=head_module,
            loss_function=model.loss_function,
            kernel=kernels.linear_cross_entropy,
        )
        swaps.append(Swap(head_name, "linear_cross_entropy", str(fused), partial(head.make_skippable, head_module)))
    swaps.append(Swap("", None, "forward takes segment_ids and targets", partial(install, model, findings)))
    return [*swaps, Swap("", None, f"packing, because {cannot_pack}")] if cannot_pack else swaps


def _probe(preparation: Preparation) -> tuple[str | None, head.FusedHead | str, Findings, list[Swap]]:
    """Why not the attention op; the fused head, or why not; the rest; and the swaps inside attention modules."""
    model = preparation.model
    swap = preparation.plan.kernels.swap
    try:
        vocab = model.get_input_embeddings().weight.shape[0]
        input_ids = 3 + torch.randint(max(1, min(100, vocab - 3)), (2, 16))  # Past the usual special tokens.
        twin, parts = _runnable_twin(preparation, input_ids)
    except Exception as error:
        reason = f"it does not run on synthetic weights ({summary(error)})"
        return reason, reason, Findings(reason, cannot_cache=reason), []
    no_attention = attention.probe(twin, input_ids) if swap else "kernels.swap is off"
    fused = head.probe(twin, input_ids) if swap else "kernels.swap is off"
    cannot_pack = documents.probe_packing(twin, input_ids)
    sees_future = documents.sees_future(twin, input_ids)
    caching = (no_attention, False) if no_attention else decoding.probe(twin, input_ids)
    if getattr(preparation.run, "length_shards", 1) > 1 and not (no_attention or cannot_pack):
        attention.keep_tokens_apart(twin)
        preparation.whole_rows = documents.probe_mixing(twin, input_ids)
    return no_attention, fused, Findings(cannot_pack, sees_future, *caching), parts if swap else []


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers' warnings about the twin would only confuse."""
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _runnable_twin(preparation: Preparation, input_ids: Tensor) -> tuple[Any, list[Swap]]:
    twin = twin_of(preparation.model).eval()
    kernel = preparation.plan.kernels.rotary
    if twin.config._attn_implementation not in ("eager", "sdpa"):
        twin.set_attn_implementation("eager")
    twin.set_experts_implementation("eager")  # The grouped products need real strides.
    with torch.no_grad(), projections.watching(twin) as groups, rotary.watching(twin) as turning:
        if not twin(input_ids=input_ids, use_cache=False).logits.isfinite().all():
            raise FloatingPointError("its logits are not finite")
    own = preparation.model.get_submodule
    swaps = [Swap(path, "rotary", "the rotary op", partial(rotary.install, own(path), kernel)) for path in turning]
    return twin, swaps + [Swap(path, None, str(it), partial(it.install, own(path))) for path, it in groups.items()]
