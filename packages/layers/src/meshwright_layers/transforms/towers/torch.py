"""Freezes the towers that a PyTorch wrapper holds, or lets them train, and lets the model take images."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from meshwright import UsageError
from meshwright.modules import linear_sites
from meshwright.preparation import IS_CONDITIONAL, Preparation
from meshwright_layers.models.torch.peft_names import unloadable_layers
from meshwright_layers.models.torch.towers import find_towers
from meshwright_layers.models.torch.wrapper_calls import take_images
from meshwright_layers.models.towers import TOWERS, Towers, is_within


def set_up_towers(preparation: Preparation) -> Callable[[], None]:
    model = preparation.model
    towers = TOWERS.get(model) or _towers_of_own_model(preparation)
    if towers is None:
        return lambda: None
    held = [path for path in preparation.backend.parameters(model) if towers.holds(path)]
    frozen = _frozen_paths(preparation, towers, held)
    preparation.absent |= set(towers.absent)
    preparation.exempt["quantization"] = dict.fromkeys(held, "part of a tower or a projector")
    preparation.exempt["adapters"] = dict.fromkeys(frozen, "model.vision does not train it")
    if preparation.plan.lora is not None:
        preparation.exempt["adapters"] |= dict.fromkeys(_unloadable_paths(model), "PEFT could not load its adapter")
    if preparation.plan.model.loads_towers:
        if not held:
            raise UsageError("model.vision needs a vision tower, and this model has none. Remove the key.")
        _check_mesh(preparation, towers)
    if preparation.plan.lora is not None and preparation.plan.model.vision in ("projector", "all"):
        preparation.train_in_full |= _projector_paths(preparation, towers, held)
        _check_tower_targets(preparation, towers)
    attentions = [(config, config._attn_implementation) for config in _tower_configs(model, towers)]

    def apply() -> None:
        TOWERS.set(model, towers)
        # The attention op's masks are those of text, and the swap has set it for every part of the model.
        for config, attention in attentions:
            config._attn_implementation_internal = attention
        for path in frozen:
            model.get_parameter(path).requires_grad_(False)
        for path, module in model.named_modules():
            if path in towers.absent:
                preparation.changed(path, "not loaded, since text does not use it")
            elif path in towers.paths:
                IS_CONDITIONAL.set(module, True)
                if all(parameter in frozen for parameter in held if is_within(parameter, [path])):
                    module.train = partial(_keep_evaluating, module.eval())
                    preparation.changed(path, "frozen, as model.vision does not train it")
        take_images(model, towers)

    return apply


def _towers_of_own_model(preparation: Preparation) -> Towers | None:
    """None for one that takes no text alone, such as a bare backbone. All its parts are then treated alike."""
    try:
        return find_towers(preparation.model)
    except UsageError:
        if preparation.plan.model.vision is not None:
            raise
        return None


def _named_in_full(preparation: Preparation) -> tuple[str, ...]:
    """A stored adapter names its modules in full, and those train whatever `model.vision` is."""
    lora = preparation.plan.lora
    return () if lora is None else (*(lora.targets or ()), *lora.train_modules)


def _frozen_paths(preparation: Preparation, towers: Towers, held: list[str]) -> set[str]:
    vision = preparation.plan.model.vision
    if vision == "projector" and not towers.projectors:
        raise UsageError('model.vision = "projector" finds no projector in this model. Set it to "frozen" or "all".')
    trained = {"projector": towers.projectors, "all": towers.paths}.get(vision, ())
    named = [name for name in _named_in_full(preparation) if towers.holds(name)]
    frozen = {path for path in held if not is_within(path, trained) or is_within(path, towers.for_audio)}
    return {path for path in frozen if not is_within(path, named)}


def _unloadable_paths(model: nn.Module) -> list[str]:
    sites = {site.path: site for site in linear_sites(model)}
    return [path for layer in unloadable_layers(model, sites) for path in sites[layer].parameter_paths()]


def _projector_paths(preparation: Preparation, towers: Towers, held: list[str]) -> set[str]:
    """The parameters that train in full beside an adapter. PEFT saves whole modules, so lone parameters stay frozen."""
    modules = [path for path in towers.projectors if path not in held]
    adapted = preparation.plan.lora.targets or ()
    return {path for path in held if is_within(path, modules) and not is_within(path, adapted)}


def _check_tower_targets(preparation: Preparation, towers: Towers) -> None:
    patterns = preparation.plan.lora.targets
    if preparation.plan.model.vision != "all" or patterns is None:
        return
    sites = [site for site in linear_sites(preparation.model) if towers.holds(site.path)]
    names = [name for site in sites if not is_within(site.path, towers.projectors) for name in site.names]
    if names and not any(fnmatchcase(f".{name}", f"*.{pattern}") for name in names for pattern in patterns):
        raise UsageError(
            f'model.vision = "all" trains the tower, and lora.targets names none of its layers, such as {names[0]}. '
            'Add some, or set model.vision = "projector".'
        )


def _check_mesh(preparation: Preparation, towers: Towers) -> None:
    sizes = getattr(getattr(preparation.run, "mesh", None), "sizes", {})
    has_experts = any(site.layout.grouped and towers.holds(site.path) for site in linear_sites(preparation.model))
    for axis in ("tp", "sp", "ep") if has_experts else ("tp", "sp"):
        if sizes.get(axis, 1) > 1:
            raise UsageError(f"mesh.{axis} = {sizes[axis]} cannot split a vision tower. Use mesh.dp or mesh.fsdp.")


def _tower_configs(model: nn.Module, towers: Towers) -> list[Any]:
    """The configs that only the towers read."""
    configs = {path: vars(module).get("config") for path, module in model.named_modules()}
    of_text = {id(config) for path, config in configs.items() if not towers.holds(path)}
    distinct = {id(config): config for config in configs.values() if id(config) not in of_text}
    return [config for config in distinct.values() if hasattr(config, "_attn_implementation")]


def _keep_evaluating(module: nn.Module, mode: bool = True) -> nn.Module:
    """Takes the place of `train`: a frozen tower's batch norms must not follow the data."""
    return nn.Module.train(module, False)
