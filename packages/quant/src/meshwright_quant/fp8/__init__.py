"""FP8 training. In `prepare`, dense linear layers take the plan's recipe."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshwright import UsageError
from meshwright.modules import LinearSite
from meshwright.preparation import Preparation
from meshwright_quant.fake_quant import AMAX, HISTORY, MX_BLOCK, SCALE, in_blocks_of
from meshwright_quant.fp8.choices import FP8
from meshwright_quant.fp8.context import prepared
from meshwright_quant.fp8.recipes import DelayedScaling, Microscaling
from meshwright_quant.layer_choice import choose_layers
from meshwright_quant.linear import layers_to_quantize

_log = logging.getLogger("meshwright.quant")


def convert_layers(preparation: Preparation) -> Callable[[], None]:
    options = preparation.plan.precision
    if not isinstance(options, FP8):
        return lambda: None
    quantized = {site.path for site in layers_to_quantize(preparation)[0]} if preparation.plan.quant else set()
    if not _layers(preparation, quantized)[0]:
        remedy = "Remove [quant], or leave it some layers with quant.ignore" if quantized else "Choose another"
        raise UsageError(f'precision.name = "{options.name}" found no dense linear layer to take FP8. {remedy}.')

    def apply() -> None:
        recipe = options.recipe()
        half = preparation.half("meshwright_quant.fake_quant")
        is_native = not options.emulate and half.has_fp8(preparation.device, isinstance(recipe, Microscaling))
        if not (is_native or options.emulate):
            _log.warning(
                "This device has no product for %s, which is emulated: it rounds alike, but slower.", options.name
            )
        sites, skipped = _layers(preparation, quantized)
        for path, reason in skipped.items():
            preparation.left_alone(path, f"not in FP8: {reason}")
        for site in {id(site.module): site for site in sites}.values():
            layout = site.layout
            state = {}
            if isinstance(recipe, Microscaling):
                layout = in_blocks_of(MX_BLOCK, layout)
            if isinstance(recipe, DelayedScaling):
                zeros = np.zeros((*layout.stack, 3), np.float32)
                state = {SCALE: zeros + 1, AMAX: zeros, HISTORY: np.repeat(zeros[..., None], recipe.history, axis=-1)}
                layout = replace(layout, state=tuple((name, name) for name in state))
            half.convert(site.module, layout, recipe, state)
        for name in (name for site in sites for name in site.names):
            preparation.changed(name, f"products in {options.name}{'' if is_native else ', emulated'}")
        if isinstance(recipe, DelayedScaling):
            preparation.half(__name__).follow_optimizers(preparation.model)
        prepared.ever = True

    return apply


def _layers(preparation: Preparation, quantized: set[str]) -> tuple[list[LinearSite], dict[str, str]]:
    sites, skipped = choose_layers(preparation, "precision", frozen=False)
    for site in sites:
        if site.path in quantized or "weight" not in site.layout.parameters:
            skipped[site.parameter_paths()[0]] = "quantized"
        elif site.layout.grouped:
            skipped[site.parameter_paths()[0]] = "experts, which have no FP8 product"
    return [site for site in sites if site.parameter_paths()[0] not in skipped], skipped
