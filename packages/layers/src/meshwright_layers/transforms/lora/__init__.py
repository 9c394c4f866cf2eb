"""LoRA (Hu et al., 2021, arXiv:2106.09685), DoRA and PiSSA: the adapter stage of `prepare`."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from meshwright import quantize
from meshwright.arrays import Array, dtype_name
from meshwright.linear import LinearLayout
from meshwright.modules import BASE, Base, LinearSite, Module, linear_sites, output_head
from meshwright.modules.keys import Key
from meshwright.modules.selection import matching
from meshwright.preparation import Preparation
from meshwright.runtime.seeds import generator
from meshwright_layers.keys import LORA
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora import pissa
from meshwright_layers.transforms.lora.initial_values import fill_magnitudes, fill_start, pissa_start, random_start
from meshwright_layers.transforms.lora.parts import (
    ADAPTER_PARAMETERS,
    LORA_A,
    LORA_B,
    PISSA_A,
    PISSA_B,
    TRAINED_ROLES,
    adapted_layout,
    adapter_shapes,
    has_adapter,
)
from meshwright_layers.transforms.lora.pissa import Start
from meshwright_layers.transforms.lora.targets import (
    fully_trained_paths,
    target_paths,
    tied_head,
    tied_names,
    unadapted_matrices,
)
from meshwright_layers.transforms.lora.tokens import add_token_rows

__all__ = ["LORA_A", "LORA_B", "SAVED_START", "add_adapters", "backend", "has_adapter", "tied_names"]

#: On a model that is about to take a saved adapter: gives the start that PiSSA took out of a layer, if that is known.
SAVED_START = Key[Callable[[LinearSite], Start | None] | None]("saved_start")

#: From the base layer, the new layout, the new arrays by attribute, the scale, the dropout and its seed.
LayerClass = Callable[[Module, LinearLayout, Mapping[str, Array], float, float, int], Module]


class Backend(Protocol):
    """A framework's adapted layers, and how to get a plain layer back."""

    @property
    def LoraLinear(self) -> LayerClass: ...
    @property
    def DoraLinear(self) -> LayerClass: ...
    def add_tied_head(self, model: Module, /) -> None: ...
    def mark_head(self, model: Module, layer: Module, /) -> None: ...
    def is_evaluating(self, model: Module, /) -> bool: ...
    def without_adapter(self, layer: Module, /) -> Module: ...
    def dense_layer(self, quantized: Module, weight: Array, dtype: str | None, /) -> Module: ...
    def unwrap(self, module: Module, /) -> None: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


def add_adapters(preparation: Preparation) -> Callable[[], None]:
    options = preparation.plan.lora
    if matching(options.targets or (), [name.removesuffix(".weight") for name in tied_names(preparation.model)]):
        backend(preparation.backend.NAME).add_tied_head(preparation.model)
    fully_trained = fully_trained_paths(preparation)
    preparation.keep_dense |= dict.fromkeys(fully_trained, "trained in full")
    targets = target_paths(preparation, fully_trained)
    install_token_rows = add_token_rows(preparation, fully_trained, targets)
    originals = _weights_to_decompose(preparation, targets) if options.is_pissa else {}

    def apply() -> None:
        unadapted = unadapted_matrices(preparation, targets)
        _install_adapters(preparation, targets)
        model = preparation.model
        sites = list(filter(has_adapter, linear_sites(model)))
        _initialize(preparation, sites, originals)
        trainable = fully_trained | _paths_of(sites, TRAINED_ROLES) | install_token_rows()
        preparation.backend.set_trainable(model, trainable)
        frozen = {path for path, parameter in preparation.backend.parameters(model).items() if not parameter.trainable}
        # Checkpoints hold PiSSA's start, so that a step can be exported without an SVD.
        BASE.set(model, Base(frozenset(frozen - _paths_of(sites, (PISSA_A, PISSA_B)))))
        LORA.set(model, options)
        for path in sorted(unadapted.keys() - fully_trained):
            preparation.left_alone(path, f"frozen, with no adapter: {unadapted[path]}")
        for path in sorted(fully_trained):
            preparation.changed(path, "trained in full")

    return apply


def _paths_of(sites: list[LinearSite], roles: tuple[str, ...]) -> set[str]:
    return {site.path_of(role) for site in sites for role in roles if role in site.layout.parameters}


def _install_adapters(preparation: Preparation, targets: set[str]) -> None:
    """Replace the target layers by ones whose adapters have no values yet."""
    options = preparation.plan.lora
    lora_backend = backend(preparation.backend.NAME)
    is_evaluating = lora_backend.is_evaluating(preparation.model)
    head = output_head(preparation.model)
    layers: dict[int, Module] = {}  # By the base layer's id, so that a shared layer gets one adapter.
    for site in linear_sites(preparation.model):
        if site.path not in targets:
            continue
        if id(site.module) not in layers:
            layer = _adapted_layer(preparation, site)
            if is_evaluating:
                layer.eval()
            if site.module is head:
                lora_backend.mark_head(preparation.model, layer)
            layers[id(site.module)] = layer
        preparation.replace(site.path, layers[id(site.module)])
        detail = _describe(options, site.names[0])
        for name in site.names:
            preparation.changed(name, detail)


def _describe(options: LoraOptions, name: str) -> str:
    kind = "DoRA" if options.dora else "LoRA"
    description = f"{kind} of rank {options.rank_of(name)}, scaled by {options.scale_of(name):g}"
    return f"{description}, started by PiSSA" if options.is_pissa else description


def _adapted_layer(preparation: Preparation, site: LinearSite) -> Module:
    options = preparation.plan.lora
    name = site.names[0]
    shapes = adapter_shapes(site.layout, options.rank_of(name), options)
    arrays = {
        ADAPTER_PARAMETERS[role].path: preparation.backend.abstract(
            shape, "float32" if role in TRAINED_ROLES else "int32"
        )
        for role, shape in shapes.items()
    }
    dropout_seed = int(generator(preparation.plan.seed, f"{site.path} dropout").integers(2**31))
    lora_backend = backend(preparation.backend.NAME)
    layer_class = lora_backend.DoraLinear if options.dora else lora_backend.LoraLinear
    layout = adapted_layout(site.layout, list(shapes))
    return layer_class(site.module, layout, arrays, options.scale_of(name), options.dropout, dropout_seed)


def _weights_to_decompose(preparation: Preparation, targets: set[str]) -> dict[str, Array]:
    """The targets' dense weights by path, taken before they are quantized. The embeddings keep all of a tied head."""
    head = tied_head(preparation.model)
    parameters = preparation.backend.parameters(preparation.model)
    weights = {
        site.path: parameters[site.path_of("weight")].value
        for site in linear_sites(preparation.model)
        if site.path in targets and (head is None or site.path != head.path)
    }
    return {path: weight for path, weight in weights.items() if not preparation.backend.is_abstract(weight)}


def _initialize(preparation: Preparation, sites: list[LinearSite], originals: dict[str, Array]) -> None:
    """Give their initial values to the adapters of the layers that have weights."""
    modules = preparation.backend
    model = preparation.model
    options = preparation.plan.lora
    first_sites = {id(site.module): site for site in reversed(sites)}
    for site in first_sites.values():
        held = modules.parameters(site.module)[next(iter(site.layout.parameters.values())).path].value
        if modules.is_abstract(held):
            continue
        device = modules.device_of(held)
        if site.path in originals:
            start = _take_principal_part(preparation, site, originals.pop(site.path))
        else:
            start = random_start(site, options, preparation.plan.seed)
        fill_start(model, site, start, device)
        if options.dora:
            fill_magnitudes(model, site, options, device)


def _take_principal_part(preparation: Preparation, site: LinearSite, original: Array) -> Start:
    """Leave PiSSA's residual in the layer, and return the rest."""
    modules = preparation.backend
    options = preparation.plan.lora
    layout = site.layout
    weight = layout.as_matrix(modules.to_numpy(original))
    saved_start = SAVED_START.own(preparation.model)
    start = saved_start(site) if saved_start else None
    if start is None:
        start = pissa_start(site, options, preparation.plan.seed, lambda _, at: weight[at])
    residual = pissa.residual(weight, start, options.scale_of(site.names[0]))
    if "weight" in layout.parameters:
        values = {"weight": np.ascontiguousarray(layout.as_stored(residual), dtype_name(original))}
    else:
        assert layout.quantizer is not None
        values = quantize(residual, layout.quantizer).parts()
    for role, value in values.items():
        modules.fill(preparation.model, site.path_of(role), value.__getitem__, modules.device_of(original))
    return start
