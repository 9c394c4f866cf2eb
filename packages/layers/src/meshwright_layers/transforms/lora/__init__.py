"""LoRA (Hu et al., 2021, arXiv:2106.09685): the adapter stage of `prepare`."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.linear import LinearLayout, LinearParameter
from meshwright.modules import BASE, Base, LinearSite, Module, join, linear_sites, matrix_paths, named_state, submodule
from meshwright.modules.selection import select
from meshwright.preparation import Preparation
from meshwright.runtime.seeds import generator
from meshwright_layers.keys import LORA
from meshwright_layers.transforms.lora.tokens import add_token_rows

A = "lora_A.weight"
B = "lora_B.weight"


def add_adapters(preparation: Preparation) -> Callable[[], None]:
    options = preparation.plan.lora
    backend = preparation.backend
    in_full = _trained_in_full(preparation)
    preparation.keep_dense |= dict.fromkeys(in_full, "trained in full")
    targets = _targets(preparation, in_full)
    add_rows = add_token_rows(preparation, in_full, targets)

    def apply() -> None:
        layer_class = preparation.half(__name__).LoraLinear
        done = {}
        trained = set(in_full)
        is_evaluating = preparation.half(__name__).is_evaluating(preparation.model)
        skipped = preparation.body_layers()[1]
        matrices = matrix_paths(preparation.model)
        for site in linear_sites(preparation.model):
            if site.path not in targets:
                skipped.setdefault(site.parameter_paths()[0], "not in lora.targets")
                continue
            for path in site.parameter_paths():
                skipped.pop(path, None)
            if id(site.module) not in done:
                layout = _adapted_layout(site.layout)
                base = next(iter(backend.parameters(site.module).values())).value
                if backend.is_abstract(base):
                    a, b = (backend.abstract(shape, "float32") for shape in _shapes(site.layout, options.rank))
                else:
                    fresh = fresh_values(site, options.rank, preparation.plan.seed)
                    a, b = (backend.from_numpy(value, backend.device_of(base)) for value in fresh)
                dropout_seed = int(generator(preparation.plan.seed, f"{site.path} dropout").integers(2**31))
                done[id(site.module)] = layer_class(site.module, layout, a, b, options, dropout_seed)
                if is_evaluating:
                    done[id(site.module)].eval()
            preparation.replace(site.path, done[id(site.module)])
            trained |= {join(site.path, "lora_A"), join(site.path, "lora_B")}
            for name in site.names:
                preparation.changed(name, f"LoRA of rank {options.rank}, scaled by {options.scale:g}")
        backend.set_trainable(preparation.model, trained | add_rows())
        frozen = (path for path, item in backend.parameters(preparation.model).items() if not item.trainable)
        BASE.set(preparation.model, Base(frozenset(frozen)))
        LORA.set(preparation.model, options)
        for path in sorted((skipped.keys() & matrices) - in_full):
            preparation.left_alone(path, f"frozen, with no adapter: {skipped[path]}")
        for path in sorted(in_full):
            preparation.changed(path, "trained in full")

    return apply


def fresh_values(site: LinearSite, rank: int, seed: int) -> tuple[Array, Array]:
    """A, uniform within 1 / sqrt(in) as in PEFT and drawn from its own name, and B, which is zero."""
    a_shape, b_shape = _shapes(site.layout, rank)
    bound = 1 / math.sqrt(site.layout.in_features)
    each = math.prod(a_shape) // len(site.names)
    a = np.stack([generator(seed, join(name, A)).uniform(-bound, bound, each) for name in site.names])
    return a.reshape(a_shape).astype(np.float32), np.zeros(b_shape, np.float32)


def tied_names(model: Module) -> dict[str, str]:
    """For a tied weight that the model holds only once: its second name in transformers, and its first."""
    aliases: dict[str, str] = model.tied_names() if hasattr(model, "tied_names") else {}
    return aliases


def _shapes(layout: LinearLayout, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (*layout.stack, rank, layout.in_features), (*layout.stack, layout.out_features, rank)


def _adapted_layout(base: LinearLayout) -> LinearLayout:
    parameters = {role: replace(item, path=f"base.{item.path}") for role, item in base.parameters.items()}
    parameters |= {A: LinearParameter("lora_A", None, -1), B: LinearParameter("lora_B", -2, None)}
    return replace(base, parameters=parameters, state=tuple((role, f"base.{path}") for role, path in base.state))


def _trained_in_full(preparation: Preparation) -> set[str]:
    """The parameters inside `lora.train_modules`, and those tied to them."""
    parameters = preparation.backend.parameters(preparation.model)
    aliases = tied_names(preparation.model)

    def ancestors(name: str) -> list[str]:
        names = [name, *(second for second, first in aliases.items() if first == name)]
        return [each.rsplit(".", up)[0] for each in names for up in range(each.count("."), 0, -1)]

    candidates = {
        path: [ancestors(piece.name) for piece in pieces]
        for path, pieces in named_state(preparation.model).by_live.items()
    }
    named = select("lora.train_modules", preparation.plan.lora.train_modules, candidates, "module with weights")
    identities = {parameters[path].identity for path in named}
    return {path for path, parameter in parameters.items() if parameter.identity in identities}


def _check_fusable(model: Module, site: LinearSite, targets: set[str]) -> None:
    parent = site.path.rpartition(".")[0]
    if len({join(parent, name) in targets for name in submodule(model, parent).expert_layers()[:2]}) > 1:
        raise UsageError(
            f"lora.targets selects only one of the gate and up layers beside {site.names[0]}, which PEFT could "
            "not load, since transformers fuses them. Name both, or neither."
        )


def _targets(preparation: Preparation, in_full: set[str]) -> set[str]:
    patterns = preparation.plan.lora.targets
    sites = linear_sites(preparation.model)
    if adapted := [site for site in sites if A in site.layout.parameters]:
        raise UsageError(f"{adapted[0].names[0]} already has an adapter. Prepare a model that has none.")
    if patterns is None:
        if not (body := {site.path for site in preparation.body_layers()[0]}):
            raise UsageError("[lora] found no linear layer to adapt in this model. Remove the section.")
        return body
    candidates = {site.path: [[name] for name in site.names] for site in sites}
    named = select("lora.targets", patterns, candidates, "linear layer")
    modules = {id(site.module) for site in sites if site.path in named}
    targets = {site.path for site in sites if id(site.module) in modules}  # A shared layer, in all its places.
    parameters = preparation.backend.parameters(preparation.model)
    for site in sites:
        if site.path in targets:
            if site.layout.grouped:
                _check_fusable(preparation.model, site, targets)
            own = set(site.parameter_paths())
            if own & in_full:
                raise UsageError(f"{site.names[0]} is in both lora.targets and lora.train_modules. Keep one.")
            shared = {parameters[path].identity for path in own}
            elsewhere = parameters.keys() - {p for s in sites if s.module is site.module for p in s.parameter_paths()}
            if tied := [path for path in elsewhere if parameters[path].identity in shared]:
                raise UsageError(
                    f"lora.targets names {site.names[0]}, whose weight is tied to {tied[0]}, so an adapter "
                    "could not be merged into it. Train it in full, with lora.train_modules."
                )
    return targets
