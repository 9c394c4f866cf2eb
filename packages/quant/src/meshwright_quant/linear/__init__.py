"""The quantization stage of `prepare`: dense linear layers become codes and scales, or round as they train."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from meshwright import UsageError, namespace, quantize
from meshwright.accelerators import cpu
from meshwright.arrays import Array, dtype_name
from meshwright.interfaces import Quantizer
from meshwright.linear import LinearLayout, quantized_parameters
from meshwright.modules import LinearSite, Module
from meshwright.preparation import Preparation
from meshwright_quant import fake_quant
from meshwright_quant.fake_quant.straight_through import Int8Matmuls, RoundedWeights
from meshwright_quant.formats.eight_bit import Int8Training
from meshwright_quant.layer_choice import choose_layers

_log = logging.getLogger("meshwright.quant")


class Backend(Protocol):
    """A framework's quantized linear layer."""

    @property
    def QuantizedLinear(self) -> Callable[[Any, LinearLayout, dict[str, Array], str | None], Module]:
        """The class. It takes the dense layer, the new layout, the quantized parts by role, and a kernel's name."""


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def layers_to_quantize(preparation: Preparation) -> tuple[list[LinearSite], dict[str, str]]:
    """The layers that [quant] selects, and by path why the other matrices are not among them."""
    return choose_layers(preparation, "quant", frozen=not preparation.plan.quant.train)


def quantize_layers(preparation: Preparation) -> Callable[[], None]:
    """The transform: checks the layers, and returns the function that quantizes them."""
    kernel = getattr(preparation.plan.section("kernels"), "quantized_matmul", None)
    sites, skipped = layers_to_quantize(preparation)
    if not sites:
        examples = "".join(f" {path} is {reason}." for path, reason in list(skipped.items())[-2:])
        raise UsageError(
            f"[quant] found no linear layer to quantize in this model.{examples} Change or remove the section."
        )
    if kernel and isinstance(preparation.plan.quant, Int8Training):
        raise UsageError("int8-training does not use the quantized_matmul op. Remove kernels.quantized_matmul.")
    for site in sites:
        _check_layer(preparation, site)
    return lambda: _quantize(preparation, kernel)


def _check_layer(preparation: Preparation, site: LinearSite) -> None:
    if set(site.layout.parameters) - {"weight", "bias"} or site.layout.quantizer:
        raise UsageError(f"{site.names[0]} is already quantized or adapted. Prepare a dense model.")
    weight = _weight(preparation, site)
    xp = namespace(weight)
    # The extremes show NaN and infinity, and finding them needs no memory.
    if xp.is_concrete(weight) and not (xp.isfinite(xp.min(weight)) and xp.isfinite(xp.max(weight))):
        raise UsageError(f"{site.names[0]}.weight holds NaN or infinity. Check where the model came from.")


def _quantize(preparation: Preparation, kernel: str | None) -> None:
    quantizer = preparation.plan.quant
    sites, skipped = layers_to_quantize(preparation)
    for path, reason in skipped.items():
        preparation.left_alone(path, reason)
    is_on_cpu = preparation.backend.kind_of(preparation.device) == "cpu"
    if isinstance(quantizer, Int8Training) and is_on_cpu and "avx512_vnni" not in cpu.features():
        _log.warning("This CPU has no product for int8-training, which is emulated: it rounds alike, but is no faster.")
    convert = _fake_quantized_layer if quantizer.train else _quantized_layer
    detail = _describe(quantizer)
    converted = {}  # By the dense layer's id, so that a shared one stays shared.
    while sites:  # Let go of each dense layer before the next is quantized.
        site = sites.pop(0)
        if id(site.module) not in converted:
            converted[id(site.module)] = convert(preparation, site, kernel)
        preparation.replace(site.path, converted[id(site.module)])
        for name in site.names:
            preparation.changed(name, detail)


def _describe(quantizer: Quantizer) -> str:
    blocks = f"in blocks of {quantizer.block_size}" if quantizer.block_size else "by rows"
    description = f"{quantizer.name} {blocks}"
    return f"rounded in each pass to {description}" if quantizer.train else description


def _weight(preparation: Preparation, site: LinearSite) -> Array:
    parameters = preparation.backend.parameters(site.module)
    return parameters[site.layout.parameters["weight"].path].value


def _fake_quantized_layer(preparation: Preparation, site: LinearSite, kernel: str | None) -> Module:
    """The same layer, which now rounds its dense weight in each pass."""
    quantizer = preparation.plan.quant
    layout = replace(site.layout, quantizer=quantizer)
    scheme: fake_quant.Scheme
    if isinstance(quantizer, Int8Training):
        scheme = Int8Matmuls()
    else:
        scheme = RoundedWeights(quantizer, kernel)
        layout = fake_quant.with_block_size(layout, quantizer.block_size or layout.in_features)
    fake_quant.backend(preparation.backend.NAME).convert(site.module, layout, scheme)
    return site.module


def _quantized_layer(preparation: Preparation, site: LinearSite, kernel: str | None) -> Module:
    """A new layer, with frozen codes and scales."""
    quantizer = preparation.plan.quant
    weight = _weight(preparation, site)
    if preparation.backend.is_abstract(weight):
        parts = _abstract_parts(preparation, site.layout)
    else:
        parts = quantize(site.layout.as_matrix(weight), quantizer).parts()
    layout = _quantized_layout(site.layout, quantizer)
    return backend(preparation.backend.NAME).QuantizedLinear(site.module, layout, parts, kernel)


def _abstract_parts(preparation: Preparation, layout: LinearLayout) -> dict[str, Array]:
    """For a layer that has no weight yet. Quantizing one row shows their shapes and dtypes."""
    one_row = quantize(np.zeros((1, layout.in_features), np.float32), preparation.plan.quant)
    parts = {}
    for role, part in one_row.parts().items():
        rows = (layout.out_features,) if part.ndim > 1 else ()  # A scale table has none, nor an array by column.
        parts[role] = preparation.backend.abstract((*layout.stack, *rows, part.shape[-1]), dtype_name(part))
    return parts


def _quantized_layout(dense: LinearLayout, quantizer: Quantizer) -> LinearLayout:
    parameters = quantized_parameters(quantizer)
    if "bias" in dense.parameters:
        parameters["bias"] = replace(dense.parameters["bias"], path="bias")
    return replace(dense, parameters=parameters, quantizer=quantizer)
