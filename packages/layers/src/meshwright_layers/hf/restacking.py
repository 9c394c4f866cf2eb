"""Builds the JAX decoder again, with the stacks of layers that a plan calls for."""

from typing import Any

from meshwright import Plan
from meshwright.modules import backend_of
from meshwright.modules.keys import Key
from meshwright_layers.keys import DESCRIBED, SCORING_PAD_ID
from meshwright_layers.models import Blueprint
from meshwright_layers.models.towers import TOWERS
from meshwright_layers.transforms.lora.targets import layer_groups

_CARRIED_KEYS: tuple[Key[Any], ...] = (DESCRIBED, SCORING_PAD_ID, TOWERS)


def restacked(blueprint: Blueprint, plan: Plan, stages: int) -> Blueprint:
    """The model, with stacks whose layers [lora] treats alike, and that a pipeline's stages can share."""
    if backend_of(blueprint.model).NAME != "jax":
        return blueprint
    from meshwright_layers.models.jax import for_stages, regrouped

    rebuilt = blueprint
    groups = None if plan.lora is None else layer_groups(blueprint.model, plan.lora)
    if groups is not None:
        rebuilt = regrouped(rebuilt, groups)
    if stages > 1:
        rebuilt = for_stages(rebuilt, stages)
    for key in _CARRIED_KEYS:
        if (value := key.own(blueprint.model)) is not None:
            key.set(rebuilt.model, value)
    return rebuilt
