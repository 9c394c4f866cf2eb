"""LoRA (Hu et al., 2021, arXiv:2106.09685): the adapter stage of `prepare`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.linear import LinearLayout, LinearParameter
from meshwright.modules import (
    BASE,
    LABELS,
    SCORE,
    Base,
    LinearSite,
    Module,
    backend_of,
    join,
    linear_sites,
    matrix_paths,
    named_state,
    submodule,
)
from meshwright.modules.selection import select
from meshwright.preparation import Preparation
from meshwright.runtime.seeds import generator
from meshwright_layers.keys import LORA
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora.tokens import add_token_rows

# The roles of an adapter's two matrices in a `LinearLayout`. They are also their names in PEFT's files.
LORA_A = "lora_A.weight"
LORA_B = "lora_B.weight"


class Backend(Protocol):
    """A framework's LoRA layer, and how to get a plain layer back."""

    @property
    def LoraLinear(self) -> Callable[[Module, LinearLayout, Array, Array, LoraOptions, int], Module]: ...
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
    fully_trained = _fully_trained_paths(preparation)
    preparation.keep_dense |= dict.fromkeys(fully_trained, "trained in full")
    targets = _target_paths(preparation, fully_trained)
    install_token_rows = add_token_rows(preparation, fully_trained, targets)

    def apply() -> None:
        unadapted = _unadapted_matrices(preparation, targets)
        trainable = fully_trained | _install_adapters(preparation, targets)
        trainable |= install_token_rows()
        model = preparation.model
        preparation.backend.set_trainable(model, trainable)
        parameters = preparation.backend.parameters(model)
        BASE.set(model, Base(frozenset(path for path, parameter in parameters.items() if not parameter.trainable)))
        LORA.set(model, preparation.plan.lora)
        for path in sorted(unadapted.keys() - fully_trained):
            preparation.left_alone(path, f"frozen, with no adapter: {unadapted[path]}")
        for path in sorted(fully_trained):
            preparation.changed(path, "trained in full")

    return apply


def has_adapter(site: LinearSite) -> bool:
    return LORA_A in site.layout.parameters


def initialize_adapters(model: Module, rank: int, seed: int, device: Any) -> None:
    """Give their initial values to the adapters of a model that was prepared without weights."""
    for site in filter(has_adapter, linear_sites(model)):
        a, b = _initial_values(site, rank, seed)
        backend_of(model).fill(model, site.path_of(LORA_A), a.__getitem__, device)
        backend_of(model).fill(model, site.path_of(LORA_B), b.__getitem__, device)


def tied_names(model: Module) -> dict[str, str]:
    """For each tied weight that the model holds only once: from its second name in transformers to its first."""
    names: dict[str, str] = model.tied_names() if hasattr(model, "tied_names") else {}
    return names


def _install_adapters(preparation: Preparation, targets: set[str]) -> set[str]:
    """Replace the target layers, and return the paths of the adapters' parameters."""
    options = preparation.plan.lora
    is_evaluating = backend(preparation.backend.NAME).is_evaluating(preparation.model)
    layers: dict[int, Module] = {}  # By the base layer's id, so that a shared layer gets one adapter.
    paths = set()
    for site in linear_sites(preparation.model):
        if site.path not in targets:
            continue
        if id(site.module) not in layers:
            layers[id(site.module)] = _lora_layer(preparation, site)
            if is_evaluating:
                layers[id(site.module)].eval()
        preparation.replace(site.path, layers[id(site.module)])
        paths |= {join(site.path, "lora_A"), join(site.path, "lora_B")}
        for name in site.names:
            preparation.changed(name, f"LoRA of rank {options.rank}, scaled by {options.scale:g}")
    return paths


def _lora_layer(preparation: Preparation, site: LinearSite) -> Module:
    module_backend = preparation.backend
    options = preparation.plan.lora
    seed = preparation.plan.seed
    base_weight = next(iter(module_backend.parameters(site.module).values())).value
    if module_backend.is_abstract(base_weight):
        a, b = (module_backend.abstract(shape, "float32") for shape in _shapes(site.layout, options.rank))
    else:
        device = module_backend.device_of(base_weight)
        a, b = (module_backend.from_numpy(value, device) for value in _initial_values(site, options.rank, seed))
    dropout_seed = int(generator(seed, f"{site.path} dropout").integers(2**31))
    layout = _adapted_layout(site.layout)
    return backend(module_backend.NAME).LoraLinear(site.module, layout, a, b, options, dropout_seed)


def _initial_values(site: LinearSite, rank: int, seed: int) -> tuple[Array, Array]:
    """A, uniform within 1 / sqrt(in) as in PEFT and seeded by its own name, and B, which is zero."""
    a_shape, b_shape = _shapes(site.layout, rank)
    bound = 1 / math.sqrt(site.layout.in_features)
    size_per_layer = math.prod(a_shape) // len(site.names)
    a = np.stack([generator(seed, join(name, LORA_A)).uniform(-bound, bound, size_per_layer) for name in site.names])
    return a.reshape(a_shape).astype(np.float32), np.zeros(b_shape, np.float32)


def _shapes(layout: LinearLayout, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of A and B."""
    return (*layout.stack, rank, layout.in_features), (*layout.stack, layout.out_features, rank)


def _adapted_layout(base: LinearLayout) -> LinearLayout:
    parameters = {
        role: replace(parameter, path=f"base.{parameter.path}") for role, parameter in base.parameters.items()
    }
    parameters[LORA_A] = LinearParameter("lora_A", None, -1)
    parameters[LORA_B] = LinearParameter("lora_B", -2, None)
    state = tuple((role, f"base.{path}") for role, path in base.state)
    return replace(base, parameters=parameters, state=state)


def _unadapted_matrices(preparation: Preparation, targets: set[str]) -> dict[str, str]:
    """For the report: why each matrix that gets no adapter does not, by its path."""
    _, reasons = preparation.body_layers()
    for site in linear_sites(preparation.model):
        if site.path in targets:
            for path in site.parameter_paths():
                reasons.pop(path, None)
        else:
            reasons.setdefault(site.parameter_paths()[0], "not in lora.targets")
    matrices = matrix_paths(preparation.model)
    return {path: reason for path, reason in reasons.items() if path in matrices}


def _fully_trained_paths(preparation: Preparation) -> set[str]:
    """The parameters inside `lora.train_modules`, those tied to them, and a scorer's head."""
    parameters = preparation.backend.parameters(preparation.model)
    first_names = tied_names(preparation.model)

    def enclosing_modules(name: str) -> list[str]:
        aliases = [name, *(second for second, first in first_names.items() if first == name)]
        return [alias.rsplit(".", levels)[0] for alias in aliases for levels in range(alias.count("."), 0, -1)]

    candidates = {
        path: [enclosing_modules(piece.name) for piece in pieces]
        for path, pieces in named_state(preparation.model).by_live.items()
    }
    selected = select("lora.train_modules", preparation.plan.lora.train_modules, candidates, "module with weights")
    if LABELS.own(preparation.model) is not None:
        selected.add(join(SCORE, "weight"))
    identities = {parameters[path].identity for path in selected}
    return {path for path, parameter in parameters.items() if parameter.identity in identities}


def _target_paths(preparation: Preparation, fully_trained: set[str]) -> set[str]:
    """The paths of the linear layers to adapt."""
    model = preparation.model
    patterns = preparation.plan.lora.targets
    sites = linear_sites(model)
    if adapted := [site for site in sites if has_adapter(site)]:
        raise UsageError(f"{adapted[0].names[0]} already has an adapter. Prepare a model that has none.")
    if patterns is None:
        body, _ = preparation.body_layers()
        if not body:
            raise UsageError("[lora] found no linear layer to adapt in this model. Remove the section.")
        return {site.path for site in body}
    candidates = {site.path: [[name] for name in site.names] for site in sites}
    selected = select("lora.targets", patterns, candidates, "linear layer")
    layer_ids = {id(site.module) for site in sites if site.path in selected}
    targets = {site.path for site in sites if id(site.module) in layer_ids}  # A shared layer, in all its places.
    identities = {path: parameter.identity for path, parameter in preparation.backend.parameters(model).items()}
    for site in sites:
        if site.path not in targets:
            continue
        if site.layout.grouped:
            _check_gate_and_up(model, site, targets)
        if site.path == SCORE and LABELS.own(model) is not None:
            raise UsageError(f"lora.targets selects {SCORE}, a scorer's head, which trains in full. Leave it out.")
        if fully_trained.intersection(site.parameter_paths()):
            raise UsageError(f"{site.names[0]} is in both lora.targets and lora.train_modules. Keep one.")
        _check_untied(site, sites, identities)
    return targets


def _check_gate_and_up(model: Module, site: LinearSite, targets: set[str]) -> None:
    parent = site.path.rpartition(".")[0]
    gate, up, _ = submodule(model, parent).expert_layers()
    if (join(parent, gate) in targets) != (join(parent, up) in targets):
        raise UsageError(
            f"lora.targets selects only one of the gate and up layers beside {site.names[0]}, which PEFT could "
            "not load, since transformers fuses them. Name both, or neither."
        )


def _check_untied(site: LinearSite, sites: list[LinearSite], identities: dict[str, int]) -> None:
    layer_identities = {identities[path] for path in site.parameter_paths()}
    layer_paths = {path for other in sites if other.module is site.module for path in other.parameter_paths()}
    if tied := [path for path in identities.keys() - layer_paths if identities[path] in layer_identities]:
        raise UsageError(
            f"lora.targets names {site.names[0]}, whose weight is tied to {tied[0]}, so an adapter "
            "could not be merged into it. Train it in full, with lora.train_modules."
        )
