"""A run's checkpoint store, and its identity: all that decides the result, and so must be equal on a resume."""

import re
from typing import Any

from pydantic import TypeAdapter

from meshwright import Plan
from meshwright.descriptions import Section
from meshwright.options import Options
from meshwright.registry import registry
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained

#: The key of the base weights' commit or digest in an identity.
WEIGHTS_KEY = "the model's weights"
#: Likewise for a reference that the plan names. It is None for one that it does not.
REFERENCE_KEY = "the reference's weights"
# What the runs did that began before these keys existed, where that is not the key's default.
_FORMER_VALUES = {"model.wrapper": False, "lora.fused_experts": False, "quant.fused_experts": False}
# The same for a key that only `auto` has.
_FORMER_AUTO_VALUES = {"precision.int16": False}
_ANY: TypeAdapter[Any] = TypeAdapter(Any)


def model_identity(pretrained: Pretrained) -> dict[str, Any]:
    """The base model's part of an identity: the digests of its files."""
    return {f"the model's {name}": digest for name, digest in pretrained.digests().items()}


def hub_commit(identity: dict[str, Any]) -> str | None:
    """The commit that a run began with, if its model is a whole one from the Hub."""
    weights = str(identity.get(WEIGHTS_KEY))
    return weights if re.fullmatch("[0-9a-f]{40}", weights) else None


def former_settings(identity: dict[str, Any]) -> dict[str, Any]:
    """The keys that a run with this identity did not know, and that its plan needs to make the same model again."""
    sections = {key.partition(".")[0] for key in identity}
    former = _FORMER_VALUES | (_FORMER_AUTO_VALUES if identity.get("precision.name") == "auto" else {})
    return {key: value for key, value in former.items() if key not in identity and key.partition(".")[0] in sections}


def plan_identity(plan: Plan) -> dict[str, Any]:
    """The plan's part of an identity: the dotted keys that affect the result, and which sections are set."""
    identity: dict[str, Any] = {"seed": plan.seed}
    for name in _sections_affecting_result():
        section = plan.section(name)
        if section is None:
            identity[f"[{name}]"] = None
            continue
        identity[f"[{name}]"] = "set"
        for key, value in section.model_dump(mode="json").items():
            if _affects_result(section, key):
                identity[f"{name}.{key}"] = value
    return identity | _sampling_identity(plan)


def _sampling_identity(plan: Plan) -> dict[str, Any]:
    """An online objective's samples decide its result, and so do the keys that decide those."""
    if plan.objective.example != "prompt":
        return {}
    settings = plan.generate.model_dump(mode="json", exclude={"batch_size", "image_options"})
    identity = {f"generate.{key}": value for key, value in settings.items()}
    identity |= {"cache.quant": plan.cache.quant, "cache.window": plan.cache.window}
    return identity | {"the rewards": [reward.identity() for reward in plan.objective.rewards]}


def default_identity(plan: Plan) -> dict[str, Any]:
    """`plan_identity` with the default of each section and key, which is what a run did that did not know it."""
    identity: dict[str, Any] = {}
    for name, description in _sections_affecting_result().items():
        identity[f"[{name}]"] = None if description.optional else "set"
        section = plan.section(name)
        if section is None:
            continue
        for key, field in type(section).model_fields.items():
            if not field.is_required():
                identity[f"{name}.{key}"] = _ANY.dump_python(field.get_default(call_default_factory=True), mode="json")
        if description.choices:
            identity[f"{name}.name"] = description.default
    return identity


def _sections_affecting_result() -> dict[str, Section]:
    sections = {name: registry().find("sections", name).description for name in registry().names("sections")}
    return {name: section for name, section in sections.items() if section.affects_result}


def _affects_result(section: Options, key: str) -> bool:
    field = type(section).model_fields.get(key)
    if field is None or not isinstance(field.json_schema_extra, dict):
        return True
    return bool(field.json_schema_extra.get("affects_result", True))


def open_store(plan: Plan, identity: dict[str, Any]) -> Store:
    """The checkpoint store of a plan's run.

    Args:
        plan: It must have `out`.
        identity: What a checkpoint must agree with to be opened. An empty one accepts any checkpoint.
    """
    assert plan.out is not None
    options = plan.checkpoint
    return Store(
        options.folder or f"{plan.out}/checkpoints",
        keep=None if options.keep == "all" else options.keep,
        best=options.best,
        mode=options.mode or "min",
        background=options.background,
        identity=identity,
        random=_draws_random_numbers(plan),
    )


def _draws_random_numbers(plan: Plan) -> bool:
    has_lora_dropout = plan.lora and plan.lora.dropout
    has_forgetful_masks = plan.attention and plan.attention.forget
    return bool(plan.model.dropout or has_lora_dropout or has_forgetful_masks)
