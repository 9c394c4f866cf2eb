"""`meshwright bench fsdp`: our FSDP step, and the same model under `fully_shard` applied by hand."""

import json
import statistics
from functools import partial
from importlib import import_module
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
@click.option("--rows", type=click.IntRange(1), default=1, show_default=True, help="Rows on each worker.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(2), default=20, show_default=True, help="Steps timed, after two others.")
@json_flag
def fsdp(model: str, workers: int, precision: str, rows: int, seq_len: int, steps: int, as_json: bool) -> None:
    """Time a step of full training under FSDP, beside PyTorch's fully_shard applied by hand."""
    data = {"seq_len": seq_len, "batch_size": rows * workers, "micro_batch_size": rows}
    sections = {
        "model": {"name": model},
        "precision": {"name": precision},
        "data": data,
        "executor": {"workers": workers},
    }
    if (found := on_workers(partial(_measure, steps), Plan(framework="torch", **sections))) is None:
        return
    ratios = [ours / theirs for ours, theirs in zip(*found["seconds"].values(), strict=True)]
    low, found["ratio"], high = statistics.quantiles(ratios, method="inclusive")
    if as_json:
        click.echo(json.dumps(found))
        return
    click.echo(f"{model}, {found['dtype']}, {workers} x {found['device']}, {rows} x {seq_len} tokens on each")
    for name, seconds in found["seconds"].items():
        first, *_, last = found["losses"][name]
        click.echo(f"{name:<20} {statistics.median(seconds):8.3f} s a step   loss {first:.4f} to {last:.4f}")
    click.echo(
        f"{found['ratio']:.3f} x the time by hand (quartiles of {steps} pairs of steps: {low:.3f} and {high:.3f})"
    )


def _measure(steps: int, plan: Plan, run: Run) -> dict[str, Any]:
    found: dict[str, Any] = import_module(f"{__name__}.torch").measure(plan, run, steps)
    return found
