"""FP8 training. In `prepare`, dense linear layers take the plan's recipe."""

import logging
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.linear import LinearLayout
from meshwright.modules import LinearSite
from meshwright.preparation import Preparation
from meshwright_quant import fake_quant
from meshwright_quant.fake_quant import AMAX, HISTORY, MX_BLOCK, SCALE, with_block_size
from meshwright_quant.fp8 import state
from meshwright_quant.fp8.context import prepared
from meshwright_quant.fp8.options import FP8
from meshwright_quant.fp8.recipes import DelayedScaling, Microscaling, Recipe
from meshwright_quant.layer_choice import choose_layers
from meshwright_quant.linear import layers_to_quantize

_log = logging.getLogger("meshwright.quant")


def convert_layers(preparation: Preparation) -> Callable[[], None]:
    """The transform: checks that some layer can take FP8, and returns the function that converts them."""
    options = preparation.plan.precision
    if not isinstance(options, FP8):
        return lambda: None
    quantized = _quantized_paths(preparation)
    sites, _ = _fp8_layers(preparation, quantized)
    if not sites:
        remedy = "Remove [quant], or leave it some layers with quant.ignore" if quantized else "Choose another"
        raise UsageError(f'precision.name = "{options.name}" found no dense linear layer to take FP8. {remedy}.')
    return lambda: _convert(preparation, options, quantized)


def _convert(preparation: Preparation, options: FP8, quantized: set[str]) -> None:
    framework = preparation.backend.NAME
    backend = fake_quant.backend(framework)
    recipe = options.recipe()
    is_native = not options.emulate and backend.has_fp8(preparation.device, isinstance(recipe, Microscaling))
    if not (is_native or options.emulate):
        _log.warning("This device has no product for %s, which is emulated: it rounds alike, but slower.", options.name)

    sites, skipped = _fp8_layers(preparation, quantized)
    for path, reason in skipped.items():
        preparation.left_alone(path, f"not in FP8: {reason}")
    distinct_sites = {id(site.module): site for site in sites}  # A shared layer is converted once.
    for site in distinct_sites.values():
        layout, initial_state = _layout_and_state(site.layout, recipe)
        backend.convert(site.module, layout, recipe, initial_state)
    detail = f"products in {options.name}" if is_native else f"products in {options.name}, emulated"
    for site in sites:
        for name in site.names:
            preparation.changed(name, detail)

    if recipe.has_delayed_state:
        state.backend(framework).update_after_optimizer_steps(preparation.model)
    prepared.ever = True


def _layout_and_state(layout: LinearLayout, recipe: Recipe) -> tuple[LinearLayout, dict[str, Array]]:
    """A layer's layout under the recipe, and the initial values of the state that it needs."""
    if isinstance(recipe, Microscaling):
        return with_block_size(layout, MX_BLOCK), {}
    if not isinstance(recipe, DelayedScaling):
        return layout, {}
    shape = (*layout.stack, 3)
    initial_state = {
        SCALE: np.ones(shape, np.float32),
        AMAX: np.zeros(shape, np.float32),
        HISTORY: np.zeros((*shape, recipe.history), np.float32),
    }
    return replace(layout, state=tuple((name, name) for name in initial_state)), initial_state


def _quantized_paths(preparation: Preparation) -> set[str]:
    if not preparation.plan.quant:
        return set()
    sites, _ = layers_to_quantize(preparation)
    return {site.path for site in sites}


def _fp8_layers(preparation: Preparation, quantized: set[str]) -> tuple[list[LinearSite], dict[str, str]]:
    """The layers that take FP8, and by path why the other matrices do not."""
    sites, skipped = choose_layers(preparation, "precision", frozen=False)
    for site in sites:
        if site.path in quantized or "weight" not in site.layout.parameters:
            skipped[site.parameter_paths()[0]] = "quantized"
        elif site.layout.grouped:
            skipped[site.parameter_paths()[0]] = "experts, which have no FP8 product"
    return [site for site in sites if site.parameter_paths()[0] not in skipped], skipped
