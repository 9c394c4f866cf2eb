"""What makes two runs the same run, and where its checkpoints are."""

import re
from typing import Any

from meshwright import Plan
from meshwright.registry import registry
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained

WEIGHTS = "the model's weights"
# These decide speed, memory or length, or only say where something is whose contents are compared.
_FREE_SECTIONS: tuple[str, ...] = ("kernels", "triton", "pallas", "mesh", "sharding", "executor", "checkpoint", "train")
_FREE_SECTIONS += ("portable", "cache", "generate")
_FREE_KEYS = (
    *(f"data.{key}" for key in ("train", "eval", "chat_template", "micro_batch_size")),
    *(f"data.{key}" for key in ("held_out", "columns", "format", "processes", "chat", "template_variables")),
    *(f"model.{key}" for key in ("name", "revision", "cache_dir", "offline", "trust_remote_code", "remat")),
    *(f"model.{key}" for key in ("from_config", "tokenizer", "mlp_chunk")),
)


def model_identity(pretrained: Pretrained) -> dict[str, Any]:
    return {f"the model's {part}": digest for part, digest in pretrained.digests().items()}


def commit_in(identity: dict[str, Any]) -> str | None:
    """The commit that a run began with, if its model is a whole one from the Hub."""
    return identity[WEIGHTS] if re.fullmatch("[0-9a-f]{40}", str(identity.get(WEIGHTS))) else None


def plan_identity(plan: Plan) -> dict[str, Any]:
    """The keys that decide the result."""
    found: dict[str, Any] = {"seed": plan.seed}
    for name in (name for name in registry().names("sections") if name not in _FREE_SECTIONS):
        section = plan.section(name)
        found[f"[{name}]"] = None if section is None else "set"
        values = {} if section is None else section.model_dump(mode="json")
        found |= {f"{name}.{key}": value for key, value in values.items() if f"{name}.{key}" not in _FREE_KEYS}
    return found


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
