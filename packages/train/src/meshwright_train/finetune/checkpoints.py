"""What makes two runs the same run, and where its checkpoints are."""

import re
from typing import Any

from pydantic_core import to_jsonable_python

from meshwright import Plan
from meshwright.descriptions import Section
from meshwright.options import Options
from meshwright.registry import registry
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained

WEIGHTS = "the model's weights"


def model_identity(pretrained: Pretrained) -> dict[str, Any]:
    return {f"the model's {part}": digest for part, digest in pretrained.digests().items()}


def commit_in(identity: dict[str, Any]) -> str | None:
    """The commit that a run began with, if its model is a whole one from the Hub."""
    return identity[WEIGHTS] if re.fullmatch("[0-9a-f]{40}", str(identity.get(WEIGHTS))) else None


def plan_identity(plan: Plan) -> dict[str, Any]:
    """The keys that decide the result."""
    found: dict[str, Any] = {"seed": plan.seed}
    for name in _deciding_sections():
        section = plan.section(name)
        found[f"[{name}]"] = None if section is None else "set"
        if section is not None:
            values = section.model_dump(mode="json")
            found |= {f"{name}.{key}": value for key, value in values.items() if _affects_result(section, key)}
    return found


def identity_without_settings(plan: Plan) -> dict[str, Any]:
    """What `plan_identity` would be if the plan said nothing of a section or key: what a run did without it."""
    found: dict[str, Any] = {}
    for name, description in _deciding_sections().items():
        found[f"[{name}]"] = None if description.optional else "set"
        section = plan.section(name)
        if section is None:
            continue
        for key, field in type(section).model_fields.items():
            if not field.is_required():
                found[f"{name}.{key}"] = to_jsonable_python(field.get_default(call_default_factory=True))
        if description.choices:
            found[f"{name}.name"] = description.default
    return found


def _deciding_sections() -> dict[str, Section]:
    sections = {name: registry().find("sections", name).description for name in registry().names("sections")}
    return {name: section for name, section in sections.items() if section.affects_result}


def _affects_result(section: Options, key: str) -> bool:
    extra = getattr(type(section).model_fields.get(key), "json_schema_extra", None)
    return not isinstance(extra, dict) or bool(extra.get("affects_result", True))


def open_store(plan: Plan, identity: dict[str, Any]) -> Store:
    options = plan.checkpoint
    assert plan.out is not None
    return Store(
        options.folder or f"{plan.out}/checkpoints",
        keep=None if options.keep == "all" else options.keep,
        best=options.best,
        background=options.background,
        identity=identity,
        random=bool(
            plan.model.dropout or (plan.lora and plan.lora.dropout) or (plan.attention and plan.attention.forget)
        ),
    )
