"""`meshwright eval`: a model's loss and metrics on a file."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import click

from meshwright import MeshwrightError, Plan, Run, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_train.finetune import loading
from meshwright_train.finetune.checkpoints import REFERENCE_KEY, WEIGHTS_KEY, former_settings, hub_commit
from meshwright_train.finetune.commands.results import with_trained_model
from meshwright_train.finetune.commands.workers import dry_run_flag, on_workers
from meshwright_train.finetune.engine.held_out import evaluate_loss
from meshwright_train.finetune.job import Job
from meshwright_train.finetune.objective_choice import check_rewards
from meshwright_train.finetune.objectives import ReferenceObjective
from meshwright_train.finetune.out_of_memory import explaining_out_of_memory
from meshwright_train.finetune.reference import ReferenceLogProbs
from meshwright_train.finetune.run_record import load_run_plan, read_record

_log = logging.getLogger("meshwright.train")


@click.command("eval")
@plan_flags("data.eval")
@json_flag
@dry_run_flag
def evaluate(plan: Plan, as_json: bool, dry_run: bool) -> None:
    """Evaluate a model on a file: its loss and perplexity, or its objective's metrics, such as reward accuracy.

    Without --model it takes the plan's result, if there is one. --model also takes a run's folder or a kept step.
    """
    with with_trained_model(plan) as (plan, run_dir):
        result = on_workers(_evaluate, plan, "eval", dry_run=dry_run, arguments=(_describe_run(run_dir),))
    if result is None:
        return
    if as_json:
        click.echo(json.dumps(result))
        return

    figures = []
    for name, value in result.items():
        is_negative_reward = name == "loss" and "reward" in result
        if name not in ("tokens", "examples") and value is not None and not is_negative_reward:
            figures.append(f"{name.replace('_', ' ')} {value:.{2 if name == 'perplexity' else 4}f}")
    unit = "examples" if "examples" in result else "tokens"
    click.echo(f"{'  '.join(figures)}  over {result[unit]:,} {unit}")


def _describe_run(run_dir: Path | None) -> dict[str, Any] | None:
    """What evaluation takes over from a run, as JSON values. None for SFT.

    That is its "objective", its "batch_size", any keys of its "sampling", and the plan's sections and the digest of its
    reference, if it has one.
    """
    if run_dir is None or not (run_dir / "plan.json").is_file():
        return None
    identity = (read_record(run_dir) or {}).get("identity", {})
    if identity.get("objective.name", "sft") == "sft":
        return None
    settings = {"model.revision": hub_commit(identity), "mesh": None, "sharding": None, "executor": None}
    plan = load_run_plan(run_dir, settings | former_settings(identity))
    stored = plan.to_dict()

    reference = None
    if isinstance(plan.objective, ReferenceObjective):
        reference = {name: stored.get(name) for name in ("model", "seed", "lora", "quant", "rotary")}
    if reference_name := stored["objective"].pop("reference", None):
        reference = {"model": {"name": reference_name}}
    return {
        "objective": stored["objective"],
        "batch_size": plan.data.batch_size,
        "sampling": {key: value for key, value in identity.items() if key.startswith("generate.")},
        "reference": reference,
        "reference_digest": identity.get(REFERENCE_KEY) or identity.get(WEIGHTS_KEY),
    }


def _evaluate(plan: Plan, run: Run, trained_by: dict[str, Any] | None) -> dict[str, Any]:
    """In every process."""
    job = _make_job(plan, trained_by)
    check_rewards(job.plan)
    if run.size > 1:
        job.agreed_inputs(run)
    with explaining_out_of_memory(job.plan, training=False):
        model, task = loading.load(job, ReferenceLogProbs({}))
        evaluation = evaluate_loss(model, job.plan, job.rows["eval"], task)
    if not math.isfinite(evaluation.loss):
        raise MeshwrightError(
            f"The loss is not finite ({evaluation.loss}). Check the model's weights, or try precision.name = "
            '"32-true".'
        )

    result: dict[str, Any] = {
        name: value if math.isfinite(value) else None for name, value in evaluation.metrics.items()
    }
    if job.plan.objective.name == "sft":
        result["perplexity"] = evaluation.perplexity
    if job.plan.objective.example != "text":
        result["examples"] = len(job.rows["eval"])
    return result | {"tokens": evaluation.tokens}


def _make_job(plan: Plan, trained_by: dict[str, Any] | None) -> Job:
    """A trained model is judged by its run's objective, if the data suit that, and against its run's reference."""
    expected_digest = None
    if trained_by is None:
        job = Job(plan, "eval")
    else:
        if "batch_size" not in plan.data.model_fields_set:  # KTO's loss depends on it.
            plan = plan.replace({"data.batch_size": trained_by["batch_size"]})
        if not plan.generate.model_fields_set:
            plan = plan.replace(trained_by["sampling"])
        job = Job(plan, "eval", trained_with=trained_by["objective"], reference=trained_by["reference"])
        expected_digest = trained_by["reference_digest"]

    objective = job.plan.objective
    if isinstance(objective, ReferenceObjective):
        _check_reference(job, None if objective.reference else expected_digest)
    return job


def _check_reference(job: Job, expected_digest: str | None) -> None:
    reference = job.open_reference()
    if reference is None:
        _log.warning("The model is its own reference, so every reward is 0. To compare, set objective.reference.")
        return
    name = reference.plan.model.origin
    if expected_digest is not None and expected_digest != reference.digests()["weights"]:
        raise UsageError(f"{name} has changed since the run began with it. Name the reference in objective.reference.")
    _log.info("The reference is %s", name)
