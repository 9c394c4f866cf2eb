"""Checks that a plan's keys for evaluation and checkpoints agree with each other, before a run starts."""

from meshwright import Plan, UsageError
from meshwright_train.finetune.sources import open_reader


def check_loop_options(plan: Plan) -> None:
    """Refuse keys of the loop that contradict each other. It reads no file, unless it must look for held-out data."""
    _check_evaluation_options(plan)
    is_online = plan.objective.example == "prompt"
    if not (plan.metrics.names or is_online) and plan.metrics.model_dump(exclude_defaults=True):
        raise UsageError("metrics.rows needs metrics.names. Set that, or remove the key.")
    if "snapshot" in plan.train.extensions:
        if not plan.checkpoint.enabled:
            raise UsageError("train.extensions.snapshot has no effect, since checkpoint.enabled is false. Remove one.")
        if plan.checkpoint.every is not None:
            raise UsageError("train.extensions.snapshot and checkpoint.every are both set. Remove one.")


def _check_evaluation_options(plan: Plan) -> None:
    if plan.data.eval is not None and plan.data.held_out is not None:
        raise UsageError("data.eval and data.held_out are both set. Remove one.")
    extensions = plan.train.extensions
    watching_eval_loss = [
        f"train.extensions.{name}"
        for name in ("plateau", "early_stopping")
        if name in extensions and extensions[name].get("key", "eval_loss") == "eval_loss"
    ]
    needing_held_out = []
    if plan.train.eval_every is not None:
        needing_held_out.append("train.eval_every")
    if (plan.checkpoint.best or "").startswith("eval_"):
        needing_held_out.append(f'checkpoint.best = "{plan.checkpoint.best}"')
    if plan.metrics.names:
        needing_held_out.append("metrics.names")
    elif plan.metrics.model_dump(exclude_defaults=True) and plan.objective.example == "prompt":
        needing_held_out.append("metrics.rows")
    if "evaluation" in extensions:
        needing_held_out.append("train.extensions.evaluation")
    needing_held_out += watching_eval_loss
    if needing_held_out and not _has_held_out_data(plan):
        raise UsageError(
            f"{needing_held_out[0]} needs held-out data. Set data.eval or data.held_out, or remove the key."
        )
    evaluates_during_run = plan.train.eval_every is not None or "trigger" in extensions.get("evaluation", {})
    if watching_eval_loss and not evaluates_during_run:
        raise UsageError(f"{watching_eval_loss[0]} needs evaluations during the run. Set train.eval_every.")


def _has_held_out_data(plan: Plan) -> bool:
    if plan.data.eval is not None or plan.data.held_out is not None:
        return True
    return any(open_reader(plan, "train", source).has_validation for source in plan.data.sources("train"))
