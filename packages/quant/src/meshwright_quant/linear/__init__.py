"""The quantization stage of `prepare`: dense linear layers become codes and scales."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshwright import UsageError, namespace, quantize
from meshwright.arrays import Array, dtype_name
from meshwright.interfaces import Quantizer
from meshwright.linear import LinearLayout, LinearParameter
from meshwright.modules import Backend, Module, matrix_paths
from meshwright.preparation import Preparation


def quantize_layers(preparation: Preparation) -> Callable[[], None]:
    quantizer, backend = preparation.plan.quant, preparation.backend
    implementation = getattr(preparation.plan.section("kernels"), "quantized_matmul", None)
    sites = preparation.body_layers()[0]
    if not sites:
        raise UsageError("[quant] found no linear layer to quantize in this model. Remove the section.")
    for site in sites:
        if set(site.layout.parameters) - {"weight", "bias"}:
            raise UsageError(f"{site.names[0]} is already quantized or adapted. Prepare a dense model.")
        weight = _weight(backend, site.module, site.layout)
        xp = namespace(weight)
        # The extremes show NaN and infinity, and finding them needs no memory.
        if xp.is_concrete(weight) and not (xp.isfinite(xp.min(weight)) and xp.isfinite(xp.max(weight))):
            raise UsageError(f"{site.names[0]}.weight holds NaN or infinity. Check where the model came from.")

    def apply() -> None:
        sites, skipped = preparation.body_layers()
        for path in sorted(skipped.keys() & matrix_paths(preparation.model)):
            preparation.left_alone(path, skipped[path])
        layer_class, done = preparation.half(__name__).QuantizedLinear, {}
        while sites:  # Let go of each dense layer before the next is quantized.
            site = sites.pop(0)
            if id(site.module) not in done:
                codes, scales = _encode(backend, _weight(backend, site.module, site.layout), site.layout, quantizer)
                layout = _quantized_layout(site.layout, quantizer)
                done[id(site.module)] = layer_class(site.module, layout, codes, scales, implementation)
            preparation.replace(site.path, done[id(site.module)])
            for name in site.names:
                preparation.changed(name, f"{quantizer.name} in blocks of {quantizer.block_size}")

    return apply


def _weight(backend: Backend, module: Module, layout: LinearLayout) -> Array:
    return backend.parameters(module)[layout.parameters["weight"].path].value


def _encode(backend: Backend, weight: Array, layout: LinearLayout, quantizer: Quantizer) -> tuple[Array, Array]:
    """Codes, and scales as integer bits: casts of a model's floats, FSDP2's too, then pass them by."""
    if backend.is_abstract(weight):
        codes, scales = quantizer.quantize(np.zeros((1, layout.in_features), np.float32))
        rows = (*layout.stack, layout.out_features)
        return backend.abstract((*rows, codes.shape[1]), dtype_name(codes)), backend.abstract(
            (*rows, scales.shape[1]), "int32"
        )
    xp = namespace(weight)
    quantized = quantize(xp.matrix_transpose(weight) if layout.transposed else weight, quantizer)
    return quantized.codes, xp.bitcast(quantized.scales, xp.int32)


def _quantized_layout(dense: LinearLayout, quantizer: Quantizer) -> LinearLayout:
    parameters = {role: LinearParameter(role, -2, -1, quantizer.block_size) for role in ("codes", "scales")}
    if "bias" in dense.parameters:
        parameters["bias"] = LinearParameter("bias", -1, None)
    return replace(dense, parameters=parameters, quantizer=quantizer)
