"""`meshwright eval`."""

import json
import math

import click

from meshwright import MeshwrightError, Plan
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_train.commands import quieten_libraries
from meshwright_train.engine import Engine, explaining_memory
from meshwright_train.job import Job


@click.command("eval")
@plan_flags("data.eval", writes=False)
@json_flag
def evaluate(plan: Plan, as_json: bool) -> None:
    """Measure a model's mean loss over the targets of a file.

    --model also takes a run's model folder; its base is then quantized as it was in training.
    """
    quieten_libraries()
    job = Job(plan, "eval")
    with explaining_memory(job.plan, training=False):
        result = Engine.create(job.pretrained.load(), job.plan, job.pretrained.device).evaluate(job.rows["eval"])
    if not math.isfinite(result.loss):
        raise MeshwrightError(
            f'The loss is not finite ({result.loss}). Check the model\'s weights, or try precision.name = "32-true".'
        )
    if as_json:
        click.echo(json.dumps({"loss": result.loss, "perplexity": result.perplexity, "tokens": result.tokens}))
    else:
        click.echo(f"loss {result.loss:.4f}  perplexity {result.perplexity:.2f}  over {result.tokens:,} tokens")
