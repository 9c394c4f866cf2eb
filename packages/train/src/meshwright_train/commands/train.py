"""`meshwright train`."""

import json
import logging
import math
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.modules import backend_of, linear_sites, matrix_paths
from meshwright_train.commands import quieten_libraries
from meshwright_train.engine import Engine, explaining_memory
from meshwright_train.job import Job
from meshwright_train.loop import count_steps, run_steps
from meshwright_train.progress import show_progress
from meshwright_train.run_folder import RunFolder, claim, default_out

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags("data.train")
@json_flag
def train(plan: Plan, as_json: bool) -> None:
    """Fine-tune a Hugging Face model: all its weights, or with [lora] an adapter."""
    quieten_libraries()
    if plan.train.eval_every is not None and plan.data.eval is None:
        raise UsageError("train.eval_every needs held-out data. Set data.eval, or remove the key.")
    job = Job(plan, "train", "eval")
    out = plan.out or default_out(plan.model.name)
    plan = job.plan.replace({"out": out})
    if plan.section("quant") is not None and plan.lora is None:
        raise UsageError(
            "Quantized weights cannot be trained. Add [lora], as with --set lora.rank=16, or remove [quant]."
        )
    digests = {f"the rows of data.{key}": rows.digest() for key, rows in job.rows.items()}
    with claim(out):
        folder = RunFolder(plan, {"the model's weights": job.pretrained.identity(), **digests})
        if (result := folder.earlier_result()) is not None:
            _log.info("This run has already finished.")
        else:
            try:
                with explaining_memory(plan, training=True):
                    result = _run(job, plan, folder)
            except KeyboardInterrupt:
                _log.warning("Interrupted, with no model saved. The same command starts again from step 1.")
                raise
    if as_json:
        click.echo(json.dumps(result))
        return
    click.echo(f"Trained {result['steps']} steps. The model is in {result['model']}")
    if result["eval_loss"] is not None:
        click.echo(f"Held-out loss: {result['eval_loss_before']:.4f} before, {result['eval_loss']:.4f} after")


def _run(job: Job, plan: Plan, folder: RunFolder) -> dict[str, Any]:
    rows, held_out, steps = job.rows["train"], job.rows.get("eval"), count_steps(plan, job.rows["train"])
    _describe(job, steps)
    model = job.pretrained.load()
    folder.begin()
    engine, before = Engine.create(model, plan, job.pretrained.device), None
    if held_out is not None:
        before = engine.evaluate(held_out).loss
        _log.info("Held-out loss before training: %.4f", before)
    for step in show_progress(run_steps(engine, rows, held_out), steps):
        folder.append(step)
    del engine  # Its optimizer state, before the weights are copied out.
    result = {"steps": steps, "loss": step.loss, "eval_loss_before": before, "eval_loss": step.eval_loss}
    folder.finish(result)
    job.pretrained.save(folder.model, chat_template=job.chat_template)
    return result | {"model": str(folder.model)}


def _describe(job: Job, steps: int) -> None:
    plan, model, rows = job.plan, job.pretrained.model, job.rows["train"]
    backend = backend_of(model)
    parameters = backend.parameters(model)
    sizes = {item.identity: math.prod(item.value.shape) for item in parameters.values() if item.trainable}
    compute = plan.precision.policy(has_bf16=backend.has_bf16(job.pretrained.device)).compute
    quant = f", {plan.quant.name} weights" if plan.quant else ""
    _log.info(
        "%s on %s (%s), %s products%s",
        plan.model.name,
        plan.framework,
        backend.kind_of(job.pretrained.device),
        compute,
        quant,
    )
    _log.info(
        "Training %s parameters for %d steps of %d rows, from %d rows of %d tokens",
        *(f"{sum(sizes.values()):,}", steps, min(plan.data.batch_size, len(rows)), len(rows), rows.seq_len),
    )
    if plan.schedule.warmup_steps > steps:
        _log.warning("schedule.warmup_steps is more than the run's %d steps, so optimizer.lr is never reached.", steps)
    in_layers = {path for site in linear_sites(model) for path in site.parameter_paths()}
    stacks = sorted(path for path in matrix_paths(model) - in_layers if parameters[path].value.ndim > 2)
    if plan.lora is not None and stacks:
        _log.warning(
            "%d tensors such as %s are not linear layers, and are neither adapted nor quantized.",
            len(stacks),
            stacks[0],
        )
