"""`meshwright bench fsdp`: our FSDP step, and the same model under `fully_shard` applied by hand."""

import json
import statistics
from functools import partial
from typing import Any

import click

from meshwright import Plan, Run
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import model_flag
from meshwright_train.finetune.commands.workers import on_workers


@click.command()
@model_flag
@click.option("--workers", type=click.IntRange(2), default=2, show_default=True)
@click.option("--precision", default="auto", show_default=True, metavar="NAME")
@click.option("--rows", type=click.IntRange(1), default=1, show_default=True, help="Sequences on each worker.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="The sequence length.")
@click.option("--steps", type=click.IntRange(2), default=20, show_default=True, help="Steps timed, after two others.")
@json_flag
def fsdp(model: str, workers: int, precision: str, rows: int, seq_len: int, steps: int, as_json: bool) -> None:
    """Time a step of full training under FSDP, beside PyTorch's fully_shard applied by hand."""
    plan = Plan(
        framework="torch",
        model={"name": model},
        precision={"name": precision},
        data={"seq_len": seq_len, "batch_size": rows * workers, "micro_batch_size": rows},
        executor={"workers": workers},
    )
    report = on_workers(partial(_measure, steps), plan)
    if report is None:
        return
    our_seconds, baseline_seconds = report["seconds"].values()
    ratios = [ours / baseline for ours, baseline in zip(our_seconds, baseline_seconds, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    report["ratio"] = median
    if as_json:
        click.echo(json.dumps(report))
        return
    click.echo(f"{model}, {report['dtype']}, {workers} x {report['device']}, {rows} x {seq_len} tokens on each")
    for name, seconds in report["seconds"].items():
        losses = report["losses"][name]
        click.echo(f"{name:<20} {statistics.median(seconds):8.3f} s a step   loss {losses[0]:.4f} to {losses[-1]:.4f}")
    click.echo(f"{median:.3f} x the time by hand (quartiles of {steps} pairs of steps: {low:.3f} and {high:.3f})")


def _measure(steps: int, plan: Plan, run: Run) -> dict[str, Any]:
    """In every process."""
    from meshwright_train.bench.fsdp.torch import measure

    return measure(plan, run, steps)
