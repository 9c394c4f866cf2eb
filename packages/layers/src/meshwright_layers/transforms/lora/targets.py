"""Which layers get an adapter, and which parameters train in full beside it."""

import logging
import re
from collections import defaultdict

from meshwright import UsageError
from meshwright.modules import (
    LABELS,
    SCORE,
    LinearSite,
    Module,
    backend_of,
    join,
    linear_sites,
    matrix_paths,
    named_state,
    output_head,
    submodule,
)
from meshwright.modules.selection import matching, select, with_ancestors
from meshwright.preparation import Preparation
from meshwright_layers.options import LoraOptions
from meshwright_layers.options.lora import pattern_matches
from meshwright_layers.transforms.lora.parts import has_adapter, is_fused_experts

_log = logging.getLogger("meshwright.layers")
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def tied_names(model: Module) -> dict[str, str]:
    """For each tied weight that the model holds only once: from its second name in transformers to its first."""
    names: dict[str, str] = model.tied_names() if hasattr(model, "tied_names") else {}
    return names


def tied_head(model: Module) -> LinearSite | None:
    """The head, if it is a module that shares its weight with another."""
    head = output_head(model)
    site = next((site for site in linear_sites(model) if site.module is head), None)
    if site is None or "weight" not in site.layout.parameters:
        return None
    parameters = backend_of(model).parameters(model)
    identity = parameters[site.path_of("weight")].identity
    return site if sum(parameter.identity == identity for parameter in parameters.values()) > 1 else None


def fully_trained_paths(preparation: Preparation) -> set[str]:
    """The parameters inside `lora.train_modules`, those tied to them, and a scorer's head."""
    parameters = preparation.backend.parameters(preparation.model)
    first_names = tied_names(preparation.model)

    def enclosing_modules(name: str) -> list[str]:
        aliases = [name, *(second for second, first in first_names.items() if first == name)]
        return [module for alias in aliases for module in with_ancestors(alias)[:-1]]

    candidates = {
        path: [enclosing_modules(piece.name) for piece in pieces]
        for path, pieces in named_state(preparation.model).by_live.items()
        if path not in preparation.exempt_paths()
    }
    selected = select("lora.train_modules", preparation.plan.lora.train_modules, candidates, "module with weights")
    selected |= preparation.train_in_full
    if LABELS.own(preparation.model) is not None:
        selected.add(join(SCORE, "weight"))
    identities = {parameters[path].identity for path in selected}
    return {path for path, parameter in parameters.items() if parameter.identity in identities}


def target_paths(preparation: Preparation, fully_trained: set[str]) -> set[str]:
    """The paths of the linear layers to adapt."""
    model = preparation.model
    options = preparation.plan.lora
    sites = linear_sites(model)
    if adapted := [site for site in sites if has_adapter(site)]:
        raise UsageError(f"{adapted[0].names[0]} already has an adapter. Prepare a model that has none.")
    targets = _default_targets(preparation) if options.targets is None else _named_targets(preparation, fully_trained)
    targeted = {site.path: site for site in sites if site.path in targets}
    _check_patterns(options, list(targeted.values()))
    for site in targeted.values():
        _check_one_size(options, site)
        if options.dora:
            _check_takes_dora(site)
        if site.layout.grouped and not is_fused_experts(model, site):
            _check_gate_and_up(model, options, site, targeted)
    return targets


def unadapted_matrices(preparation: Preparation, targets: set[str]) -> dict[str, str]:
    """For the report: why each matrix that gets no adapter does not, by its path."""
    _, reasons = preparation.body_layers()
    for site in linear_sites(preparation.model):
        if site.path in targets:
            for path in site.parameter_paths():
                reasons.pop(path, None)
        else:
            reasons.setdefault(site.parameter_paths()[0], _why_left_out(preparation, site) or "not in lora.targets")
    matrices = matrix_paths(preparation.model)
    return {path: reason for path, reason in reasons.items() if path in matrices}


def layer_groups(model: Module, options: LoraOptions) -> tuple[int, ...] | None:
    """A number for each layer of the JAX decoder, equal where [lora] treats them alike. None if no stack is mixed."""
    sites = linear_sites(model)
    names = [name for site in sites for name in site.names]
    targets = set(names) if options.targets is None else matching(options.targets, names)
    pieces = named_state(model).pieces
    modules = {module for piece in pieces for module in with_ancestors(piece.name)[:-1]}
    trained = matching(options.train_modules, modules)

    def treatment(name: str) -> tuple[object, ...]:
        size = (options.rank_of(name), options.alpha_of(name)) if name in targets else None
        return size, not trained.isdisjoint(with_ancestors(name))

    by_stack = defaultdict(set)
    by_layer = defaultdict(set)
    for piece in pieces:
        name = piece.name.removesuffix(".weight")
        if piece.at and (number := _NUMBER.search(name)):
            by_stack[piece.live].add(treatment(name))
            by_layer[int(number[0])].add((_NUMBER.sub("*", name), treatment(name)))
    if all(len(treatments) == 1 for treatments in by_stack.values()):
        return None
    layers = [by_layer[number] for number in range(max(by_layer) + 1)]
    return tuple(map(layers.index, layers))


def _why_left_out(preparation: Preparation, site: LinearSite) -> str | None:
    """Why a layer is not among the default targets, though it could be."""
    options = preparation.plan.lora
    if not options.fused_experts and is_fused_experts(preparation.model, site):
        return "lora.fused_experts is false"
    return "PEFT has no DoRA for experts" if options.dora and site.layout.grouped else None


def _default_targets(preparation: Preparation) -> set[str]:
    body, _ = preparation.body_layers()
    if preparation.plan.lora.dora and any(site.layout.grouped for site in body):
        _log.warning("The experts get no adapter, since PEFT has no DoRA for them. To adapt them, remove lora.dora.")
    targets = {site.path for site in body if _why_left_out(preparation, site) is None}
    if not targets:
        raise UsageError("[lora] found no linear layer to adapt in this model. Remove the section.")
    return targets


def _named_targets(preparation: Preparation, fully_trained: set[str]) -> set[str]:
    model = preparation.model
    options = preparation.plan.lora
    sites = linear_sites(model)
    candidates = {
        site.path: [[name] for name in site.names]
        for site in preparation.linear_sites()
        if options.fused_experts or not is_fused_experts(model, site)
    }
    selected = select("lora.targets", options.targets, candidates, "linear layer")
    layer_ids = {id(site.module) for site in sites if site.path in selected}
    targeted = [site for site in sites if id(site.module) in layer_ids]  # A shared layer, in all its places.
    identities = {path: parameter.identity for path, parameter in preparation.backend.parameters(model).items()}
    for site in targeted:
        if site.path == SCORE and LABELS.own(model) is not None:
            raise UsageError(f"lora.targets selects {SCORE}, a scorer's head, which trains in full. Leave it out.")
        if fully_trained.intersection(site.parameter_paths()):
            raise UsageError(
                f"{site.names[0]} is in lora.targets, and trains in full: by lora.train_modules, by a tie to one of "
                "those, or for the tokens of model.add_tokens. Keep one."
            )
        if site.module is not output_head(model):
            _check_untied(site, sites, identities)
    return {site.path for site in targeted}


def _check_patterns(options: LoraOptions, targeted: list[LinearSite]) -> None:
    names = [name for site in targeted for name in site.names]
    for key, patterns in (("rank_pattern", options.rank_pattern), ("alpha_pattern", options.alpha_pattern)):
        for pattern in patterns:
            if not any(pattern_matches(pattern, name) for name in names):
                raise UsageError(
                    f"lora.{key} has {pattern!r}, which matches no layer that gets an adapter. It is a regular "
                    f"expression for the last parts of a name such as {names[0]}."
                )


def _sizes(options: LoraOptions, site: LinearSite) -> dict[tuple[int, float], str]:
    """Each rank and alpha that a stack has, with a name that has it."""
    return {(options.rank_of(name), options.alpha_of(name)): name for name in site.names}


def _check_one_size(options: LoraOptions, site: LinearSite) -> None:
    first, *others = _sizes(options, site).values()
    if others:
        raise UsageError(
            f"lora.rank_pattern or lora.alpha_pattern treats {first} and {others[0]} differently, which are one "
            "stack. Give all of a layer's experts the same, and open a model for JAX with Pretrained."
        )


def _check_takes_dora(site: LinearSite) -> None:
    if site.layout.grouped:
        raise UsageError(
            f"lora.targets selects {site.names[0]}, and PEFT has no DoRA for experts. Name other layers, as with "
            "self_attn.*_proj, or remove lora.dora."
        )
    if site.layout.has_builtin_lora:
        raise UsageError(f"{site.names[0]} has a LoRA of its own, which DoRA's norm would miss. Remove lora.dora.")


def _check_gate_and_up(model: Module, options: LoraOptions, site: LinearSite, targeted: dict[str, LinearSite]) -> None:
    parent = site.path.rpartition(".")[0]
    gate, up, _ = (targeted.get(join(parent, name)) for name in submodule(model, parent).expert_layers())
    if (gate is None) != (up is None):
        raise UsageError(
            f"lora.targets selects only one of the gate and up layers beside {site.names[0]}, which PEFT could "
            "not load, since transformers fuses them. Name both, or neither."
        )
    if site is gate and up is not None and _sizes(options, site).keys() != _sizes(options, up).keys():
        raise UsageError(
            f"{site.names[0]} and {up.names[0]} differ in rank or alpha, which PEFT could not load, since "
            "transformers fuses them. Give both the same."
        )


def _check_untied(site: LinearSite, sites: list[LinearSite], identities: dict[str, int]) -> None:
    layer_identities = {identities[path] for path in site.parameter_paths()}
    layer_paths = {path for other in sites if other.module is site.module for path in other.parameter_paths()}
    if tied := [path for path in identities.keys() - layer_paths if identities[path] in layer_identities]:
        raise UsageError(
            f"lora.targets names {site.names[0]}, whose weight is tied to {tied[0]}, so an adapter "
            "could not be merged into it. Train it in full, with lora.train_modules."
        )
