"""`meshwright train`."""

import json
import logging
import math
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from meshwright import Plan, Run, UsageError, report
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.modules import backend_of, linear_sites, named_state
from meshwright_train.commands.workers import on_workers
from meshwright_train.engine import Engine, explaining_memory
from meshwright_train.job import Job, check_trainable
from meshwright_train.loop import count_steps, run_steps
from meshwright_train.progress import show_progress
from meshwright_train.run_folder import RunFolder, claim, default_out

_log = logging.getLogger("meshwright.train")


@click.command()
@plan_flags("data.train")
@json_flag
def train(plan: Plan, as_json: bool) -> None:
    """Fine-tune a Hugging Face model: all its weights, or with [lora] an adapter."""
    if plan.train.eval_every is not None and plan.data.eval is None:
        raise UsageError("train.eval_every needs held-out data. Set data.eval, or remove the key.")
    try:
        result = on_workers(_train, plan)
    except KeyboardInterrupt:
        _log.warning("Interrupted, with no model saved. The same command starts again from step 1.")
        raise
    if result is not None and as_json:
        click.echo(json.dumps(result))
    elif result is not None:
        click.echo(f"Trained {result['steps']} steps. The model is in {result['model']}")
        if result["eval_loss"] is not None:
            click.echo(f"Held-out loss: {result['eval_loss_before']:.4f} before, {result['eval_loss']:.4f} after")


def _train(plan: Plan, run: Run) -> dict[str, Any]:
    """In every process. Rank 0 alone holds the folder, and writes to it."""
    job = Job(plan, "train", "eval")
    out = plan.out or default_out(plan.model.name)
    plan = job.plan.replace({"out": out} | ({"executor.workers": run.size} if plan.section("executor") else {}))
    check_trainable(plan)
    folder = RunFolder(plan, job.agreed_inputs(run))
    with ExitStack() as held:
        result: dict[str, Any] | None = run.on_first(lambda: held.enter_context(claim(out)) or folder.earlier_result())
        if result is not None:
            _log.info("This run has already finished.")
            return result
        with explaining_memory(plan, training=True):
            return _run(job, plan, folder, run)


def _run(job: Job, plan: Plan, folder: RunFolder, run: Run) -> dict[str, Any]:
    rows, held_out, steps = job.rows["train"], job.rows.get("eval"), count_steps(plan, job.rows["train"])
    _describe(job, steps, run)
    model = job.pretrained.load()
    run.on_first(folder.begin)
    engine, before = Engine.create(model, plan), None
    if held_out is not None:
        before = engine.evaluate(held_out).loss
        _log.info("Held-out loss before training: %.4f", before)
    taken = run_steps(engine, rows, held_out)
    for step in taken if run.rank else show_progress(taken, steps):
        if not run.rank:
            folder.append(step)
    del engine  # Its optimizer state, before the weights are copied out.
    result = {"steps": steps, "loss": step.loss, "eval_loss_before": before, "eval_loss": step.eval_loss}
    run.on_first(partial(folder.finish, result))
    job.pretrained.save(folder.model, chat_template=job.chat_template)
    return result | {"model": str(folder.model)}


def _describe(job: Job, steps: int, run: Run) -> None:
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
    if run.mesh is not None:
        _log.info("Mesh %s, over %d devices in %d process(es)", run.mesh, run.mesh.devices, run.size)
        kept = [note for note in report(model).notes if note.stage == "sharding" and not note.changed]
        for detail, count in Counter(note.detail for note in kept).items():
            _log.warning("%d x %s: %s.", count, next(note.name for note in kept if note.detail == detail), detail)
    _log.info(
        "Training %s parameters for %d steps of %d rows, from %d rows of %d tokens",
        *(f"{sum(sizes.values()):,}", steps, min(plan.data.batch_size, len(rows)), len(rows), rows.seq_len),
    )
    if plan.schedule.warmup_steps > steps:
        _log.warning("schedule.warmup_steps is more than the run's %d steps, so optimizer.lr is never reached.", steps)
    in_layers = {path for site in linear_sites(model) for path in site.parameter_paths()}
    pieces = named_state(model).by_live
    stacks = sorted(
        path for path in parameters.keys() - in_layers if parameters[path].value.ndim - len(pieces[path][0].at) > 2
    )
    if plan.lora is not None and stacks:
        _log.warning(
            "%d tensors such as %s are not linear layers, and are neither adapted nor quantized.",
            len(stacks),
            stacks[0],
        )
