"""The models that an objective consults beside the one that trains: a teacher, a named reference, or reward models."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.arrays import is_floating
from meshwright.modules import backend_of
from meshwright.registry import registry
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.records import escape_controls
from meshwright_train.finetune.objectives import TeacherObjective
from meshwright_train.finetune.objectives.online import OnlineObjective
from meshwright_train.finetune.run_record import has_finished_model, read_record

#: The keys of [model] that say how any model is fetched, and not what it is.
ACCESS_KEYS = ("token", "cache_dir", "offline", "trust_remote_code")
# The keys of [model] that still apply to a trained model. It already holds what the others did.
_STILL_NEEDED = (*ACCESS_KEYS, "remat", "mlp_chunk")


def plan_for(plan: Plan, model: Mapping[str, Any]) -> Plan:
    """The plan for another model on the same devices. A run's folder stands for its result.

    Args:
        plan: That of the model that trains.
        model: The other one's section [model].
    """
    folder = Path(model.get("name") or "")
    if folder.is_absolute() and has_finished_model(folder, read_record(folder) or {}):
        model = {**model, "name": folder / "model"}
    access = {key: getattr(plan.model, key) for key in ACCESS_KEYS if key in plan.model.model_fields_set}
    return plan.replace({"model": {**model, **access}, "lora": None, "rotary": None})


def download_models(plan: Plan) -> None:
    """Download the plan's model, and its objective's teacher, reference or reward models."""
    Pretrained.download(plan)
    names = [getattr(plan.objective, key, None) for key in ("teacher", "reference")]
    for name in filter(None, [*names, *_reward_model_names(plan)]):
        Pretrained.download(plan_for(plan, {"name": name}))


def consults_other_weights(plan: Plan) -> bool:
    """Whether a step has large weights in memory that are not the model's own."""
    has_teacher = isinstance(plan.objective, TeacherObjective)
    return has_teacher or copies_all_weights(plan) or bool(_reward_model_names(plan))


def copies_all_weights(plan: Plan) -> bool:
    """Whether the objective keeps the weights that the run began with, and those are more than an adapter."""
    return isinstance(plan.objective, OnlineObjective) and bool(plan.objective.beta) and plan.lora is None


def open_reward_models(plan: Plan) -> dict[str, Pretrained]:
    """The objective's reward models by their names in the plan, still without weights."""
    models = {}
    for name in _reward_model_names(plan):
        own_plan = plan_for(plan, {"name": name}).replace({"quant": None, "kernels.quantized_matmul": None})
        models[name] = Pretrained(own_plan, trains=False)
        if len(models[name].labels or ()) != 1:
            raise UsageError(
                f"{escape_controls(name)} in objective.rewards is no reward model, which gives one score. Train one "
                'with objective.name = "reward".'
            )
    return models


def _reward_model_names(plan: Plan) -> list[str]:
    rewards = plan.objective.rewards if isinstance(plan.objective, OnlineObjective) else ()
    return [reward.model for reward in rewards if reward.model is not None]


def open_teacher(plan: Plan, student: Pretrained) -> Pretrained | None:
    """The objective's teacher, still without weights, if it has one."""
    objective = plan.objective
    if not isinstance(objective, TeacherObjective):
        return None
    settings: dict[str, Any] = {"quant": None, "kernels.quantized_matmul": None}
    if objective.teacher_quant is not None:
        try:
            registry().find("quantizers", objective.teacher_quant)
        except UsageError as error:
            raise UsageError(f"objective.teacher_quant cannot be {objective.teacher_quant!r}. {error}") from None
        settings = {"quant": {"name": objective.teacher_quant}}
    teacher = Pretrained(plan_for(plan, {"name": objective.teacher}).replace(settings), trains=False)
    check_same_tokens(teacher, student, "objective.teacher")
    return teacher


def check_same_tokens(other: Pretrained, own: Pretrained, key: str) -> None:
    """Refuse a model that would read our token ids as other text, or that is no language model."""
    if other.labels is not None:
        raise UsageError(f"{key} is a reward model or a classifier. Name a language model.")
    other_ids = other.tokenizer.get_vocab()
    for token, token_id in sorted(own.tokenizer.get_vocab().items(), key=lambda item: item[1]):
        if other_ids.get(token) != token_id:
            raise UsageError(
                f"{key} has another tokenizer than the model: its id {token_id} is not {escape_controls(repr(token))}. "
                "Name a model of the same family."
            )


def check_context(other: Pretrained, length: int, key: str) -> None:
    """Refuse a model whose table of positions is too short. Rotary ones have no such end."""
    if other.context is not None and other.context < length and not other.has_rotary:
        raise UsageError(
            f"{key} has only {other.context} positions, and documents may have {length} tokens. Set data.seq_len = "
            f"{other.context}."
        )


def other_weight_bytes(
    pretrained: Pretrained, others: Iterable[Pretrained], mesh_sizes: Mapping[str, int], *, has_bf16: bool
) -> int:
    """About what other models, and any copy of the initial weights, take of each device.

    Args:
        pretrained: The model that trains.
        others: Those that its objective consults.
        mesh_sizes: The size of each of the mesh's axes.
        has_bf16: Whether the device computes in bf16.
    """
    total = sum(_weight_bytes(other, mesh_sizes, has_bf16=has_bf16) for other in others)
    if copies_all_weights(pretrained.plan):
        total += _weight_bytes(pretrained, mesh_sizes, has_bf16=has_bf16, trains=True)
    return total


def _weight_bytes(other: Pretrained, mesh_sizes: Mapping[str, int], *, has_bf16: bool, trains: bool = False) -> int:
    """Weights that do not train are kept in the matmuls' dtype."""
    model = other.outline(has_bf16=has_bf16)
    compute = other.plan.precision.policy(has_bf16=has_bf16).compute
    compute_itemsize = 2 if compute == "bfloat16" else np.dtype(compute).itemsize
    values = {parameter.identity: parameter.value for parameter in backend_of(model).parameters(model).values()}
    total = 0
    for value in values.values():
        is_cast = is_floating(value) and not trains
        itemsize = min(value.dtype.itemsize, compute_itemsize) if is_cast else value.dtype.itemsize
        total += math.prod(value.shape) * itemsize
    return total // math.prod(mesh_sizes.get(axis, 1) for axis in ("pp", "fsdp", "tp", "ep"))


def with_model_folder(plan: Plan, folder: Path, *, for_training: bool = False) -> Plan:
    """The plan for a trained model. One that trains on may have another adapter or context."""
    if for_training:
        return plan.replace(
            {"model.name": folder, "model.revision": None, "model.subfolder": None, "model.from_config": None}
        )
    options = {key: getattr(plan.model, key) for key in _STILL_NEEDED if key in plan.model.model_fields_set}
    return plan.replace({"model": {"name": folder, **options}, "lora": None, "rotary": None})
