"""`meshwright bench loop`: what a manager adds to a step, beside pytorch-pfn-extras and Lightning."""

import json
import statistics
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.needs import require_peers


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
    require_peers("torch", "pytorch_pfn_extras", "lightning")
    half = import_module(f"{__name__}.torch")
    seconds: dict[str, list[float]] = {name: [] for name in half.CONTENDERS}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds):
            for place, (name, contender) in enumerate(half.CONTENDERS.items()):
                seconds[name].append(half.seconds_a_step(contender, Path(folder, f"{number}-{place}"), steps))
        resident = half.resident_bytes(Path(folder, "long"), long)
    found: dict[str, Any] = {
        "microseconds": {name: 1e6 * statistics.median(own) for name, own in seconds.items()},
        "resident_bytes": resident,
        "versions": {name: version(name) for name in ("torch", "pytorch-pfn-extras", "lightning")},
    }
    if as_json:
        click.echo(json.dumps(found))
        return
    click.echo(", ".join(map(" ".join, found["versions"].items())) + f"; medians of {rounds} rounds of {steps:,} steps")
    ours = next(iter(found["microseconds"].values()))
    for name, time in found["microseconds"].items():
        click.echo(f"{name:<44} {time:8.1f} us a step  {time / ours:6.2f} x")
    click.echo(f"From step {long // 10:,} to {long:,}, memory grew by {(resident[-1] - resident[0]) / 1e6:.2f} MB.")
