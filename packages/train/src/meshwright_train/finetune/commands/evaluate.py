"""`meshwright eval`: a model's loss and perplexity on a file."""

import json
import math
from typing import Any

import click

from meshwright import MeshwrightError, Plan, Run
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_train.finetune.commands.results import with_trained_model
from meshwright_train.finetune.commands.workers import dry_run_flag, on_workers
from meshwright_train.finetune.engine.held_out import evaluate_loss
from meshwright_train.finetune.job import Job
from meshwright_train.finetune.out_of_memory import explaining_out_of_memory


@click.command("eval")
@plan_flags("data.eval")
@json_flag
@dry_run_flag
def evaluate(plan: Plan, as_json: bool, dry_run: bool) -> None:
    """Evaluate a model: its mean loss and perplexity over the targets of a file.

    Without --model it takes the plan's result, if there is one. --model also takes a run's folder or a kept step.
    """
    with with_trained_model(plan) as plan:
        result = on_workers(_evaluate, plan, "eval", dry_run=dry_run)
    if result is None:
        return
    if as_json:
        click.echo(json.dumps(result))
    else:
        click.echo("loss {loss:.4f}  perplexity {perplexity:.2f}  over {tokens:,} tokens".format(**result))


def _evaluate(plan: Plan, run: Run) -> dict[str, Any]:
    """In every process."""
    job = Job(plan, "eval")
    if run.size > 1:
        job.agreed_inputs(run)
    with explaining_out_of_memory(job.plan, training=False):
        result = evaluate_loss(job.pretrained.load(), job.plan, job.rows["eval"])
    if not math.isfinite(result.loss):
        raise MeshwrightError(
            f'The loss is not finite ({result.loss}). Check the model\'s weights, or try precision.name = "32-true".'
        )
    return {"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}
