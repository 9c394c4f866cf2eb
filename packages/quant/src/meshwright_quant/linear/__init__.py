"""The quantization stage of `prepare`: dense linear layers become codes and scales, or round as they train."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshwright import UsageError, namespace, quantize
from meshwright.arrays import Array, dtype_name
from meshwright.interfaces import Quantizer
from meshwright.linear import LinearLayout, LinearParameter
from meshwright.modules import Backend, LinearSite
from meshwright.preparation import Preparation
from meshwright_quant.fake_quant import in_blocks_of
from meshwright_quant.fake_quant.straight_through import Int8Products, RoundedWeights
from meshwright_quant.formats.eight_bit import Int8Training
from meshwright_quant.layer_choice import choose_layers


def layers_to_quantize(preparation: Preparation) -> tuple[list[LinearSite], dict[str, str]]:
    return choose_layers(preparation, "quant", frozen=not preparation.plan.quant.train)


def quantize_layers(preparation: Preparation) -> Callable[[], None]:
    quantizer = preparation.plan.quant
    backend = preparation.backend
    kernel = getattr(preparation.plan.section("kernels"), "quantized_matmul", None)
    sites, skipped = layers_to_quantize(preparation)
    if not sites:
        why = "".join(f" {path} is {reason}." for path, reason in list(skipped.items())[-2:])
        raise UsageError(f"[quant] found no linear layer to quantize in this model.{why} Change or remove the section.")
    if kernel and isinstance(quantizer, Int8Training):
        raise UsageError("int8-training does not use the quantized_matmul op. Remove kernels.quantized_matmul.")
    for site in sites:
        if set(site.layout.parameters) - {"weight", "bias"} or site.layout.quantizer:
            raise UsageError(f"{site.names[0]} is already quantized or adapted. Prepare a dense model.")
        weight = _weight(backend, site)
        xp = namespace(weight)
        # The extremes show NaN and infinity, and finding them needs no memory.
        if xp.is_concrete(weight) and not (xp.isfinite(xp.min(weight)) and xp.isfinite(xp.max(weight))):
            raise UsageError(f"{site.names[0]}.weight holds NaN or infinity. Check where the model came from.")

    def apply() -> None:
        sites, skipped = layers_to_quantize(preparation)
        for path, reason in skipped.items():
            preparation.left_alone(path, reason)
        blocks = f"in blocks of {quantizer.block_size}" if quantizer.block_size else "by rows"
        done = {}
        while sites:  # Let go of each dense layer before the next is quantized.
            site = sites.pop(0)
            if id(site.module) not in done:
                done[id(site.module)] = (_rounding if quantizer.train else _frozen)(preparation, site, kernel)
            preparation.replace(site.path, done[id(site.module)])
            for name in site.names:
                preparation.changed(name, f"{'rounded in each pass to ' * quantizer.train}{quantizer.name} {blocks}")

    return apply


def _weight(backend: Backend, site: LinearSite) -> Array:
    return backend.parameters(site.module)[site.layout.parameters["weight"].path].value


def _rounding(preparation: Preparation, site: LinearSite, kernel: str | None) -> object:
    quantizer = preparation.plan.quant
    half = preparation.half("meshwright_quant.fake_quant")
    layout = replace(site.layout, quantizer=quantizer)
    if isinstance(quantizer, Int8Training):
        half.convert(site.module, layout, Int8Products())
    else:
        layout = in_blocks_of(quantizer.block_size or layout.in_features, layout)
        half.convert(site.module, layout, RoundedWeights(quantizer, kernel))
    return site.module


def _frozen(preparation: Preparation, site: LinearSite, kernel: str | None) -> object:
    quantizer = preparation.plan.quant
    backend = preparation.backend
    layout = site.layout
    weight = _weight(backend, site)
    if backend.is_abstract(weight):
        row = quantize(np.zeros((1, layout.in_features), np.float32), quantizer).parts()
        parts = {
            role: backend.abstract((*layout.stack, *[layout.out_features] * (x.ndim - 1), x.shape[-1]), dtype_name(x))
            for role, x in row.items()
        }
    else:
        parts = quantize(layout.as_matrix(weight), quantizer).parts()
    return preparation.half(__name__).QuantizedLinear(site.module, _quantized_layout(layout, quantizer), parts, kernel)


def _quantized_layout(dense: LinearLayout, quantizer: Quantizer) -> LinearLayout:
    block = quantizer.block_size
    parameters = {
        "codes": LinearParameter("codes", -2, -1, block or 1),
        "scales": LinearParameter("scales", -2, -1 if block else None, block or 1),
    }
    if quantizer.has_scale_table:
        parameters["scale_table"] = LinearParameter("scale_table", None, None)
    if "bias" in dense.parameters:
        parameters["bias"] = replace(dense.parameters["bias"], path="bias")
    return replace(dense, parameters=parameters, quantizer=quantizer)
