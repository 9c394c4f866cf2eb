"""f16 mixed precision, which `auto` takes on a GPU without bf16: its matmuls are several times as fast as f32's."""

import math
from typing import Any

import numpy as np

from meshwright import Plan
from meshwright.accelerators import accelerator_of
from meshwright.modules import Module
from meshwright.registry import registry
from meshwright_train.finetune.data.batches import Epochs, PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine.held_out import HeldOutEvaluator
from meshwright_train.finetune.engine.tasks import Task, TokenTask
from meshwright_train.finetune.online.prompts import Prompts

F16_MIXED = "16-mixed"
_SEQUENCES_TRIED = 8


def is_auto(plan: Plan) -> bool:
    """Whether the plan leaves both the precision and the loss scale to the command."""
    precision = plan.section("precision")
    if precision is None:
        return "precision" in registry().names("sections")
    return bool(precision.name == "auto" and precision.loss_scale == "auto")


def prefers_f16(device_kind: str, *, has_bf16: bool) -> bool:
    """Whether a device has fast f16, and no bf16."""
    return accelerator_of(device_kind).has_fast_f16 and not has_bf16


def overflows(model: Module, task: Task, plan: Plan, rows: Epochs[Any]) -> bool:
    """Whether the loss on the first sequences, or the first batch of examples, is not finite.

    Some models that were trained in bf16 have activations beyond f16's range.
    """
    if isinstance(rows, Prompts):  # They are tried as texts, since sampling stops at logits that are not finite.
        prompts = rows.batch(range(min(len(rows), _SEQUENCES_TRIED)))
        texts = [prompt.tokens[: plan.data.seq_len] for prompt in prompts]
        documents = [[Document(tokens, np.arange(len(tokens)) > 0)] for tokens in texts]
        plan = plan.replace({"objective": {"name": "sft"}})
        return overflows(model, TokenTask(plan.objective), plan, PackedSequences(documents, plan.data.seq_len, 0, None))
    max_rows = _SEQUENCES_TRIED if plan.objective.example == "text" else 1
    evaluator = HeldOutEvaluator(model, task, rows, lambda: plan, max_rows)
    return not math.isfinite(evaluator.evaluate()["loss"])
