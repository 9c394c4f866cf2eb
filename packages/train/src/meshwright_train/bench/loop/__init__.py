"""`meshwright bench loop`: what a manager adds to a step, beside pytorch-pfn-extras and Lightning."""

import json
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import click

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.needs import format_versions, require_baselines


@click.command()
@click.option("--steps", type=click.IntRange(100), default=10_000, show_default=True, help="Steps in a round.")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
@click.option(
    "--long", type=click.IntRange(100), default=1_000_000, show_default=True, help="Steps to watch memory for."
)
@json_flag
def loop(steps: int, rounds: int, long: int, as_json: bool) -> None:
    """Time steps that only report a tensor, with a log and a progress bar, and watch a long run's memory.

    Run it in a terminal, since a bar that is piped costs nothing.
    """
    require_baselines("torch", "pytorch_pfn_extras", "lightning")
    from meshwright_train.bench.loop.torch import VARIANTS, resident_bytes, seconds_per_step

    seconds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    with tempfile.TemporaryDirectory() as folder:
        for round_number in range(rounds):
            for index, (name, variant) in enumerate(VARIANTS.items()):
                out = Path(folder, f"{round_number}-{index}")
                seconds[name].append(seconds_per_step(variant, out, steps))
        resident = resident_bytes(Path(folder, "long"), long)
    microseconds = {name: 1e6 * statistics.median(samples) for name, samples in seconds.items()}
    versions = {name: version(name) for name in ("torch", "pytorch-pfn-extras", "lightning")}
    if as_json:
        click.echo(json.dumps({"microseconds": microseconds, "resident_bytes": resident, "versions": versions}))
        return
    click.echo(f"{format_versions(versions)}; medians of {rounds} rounds of {steps:,} steps")
    ours = next(iter(microseconds.values()))
    for name, time in microseconds.items():
        click.echo(f"{name:<44} {time:8.1f} us a step  {time / ours:6.2f} x")
    click.echo(f"From step {long // 10:,} to {long:,}, memory grew by {(resident[-1] - resident[0]) / 1e6:.2f} MB.")
