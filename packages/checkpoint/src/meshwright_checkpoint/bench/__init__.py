"""`meshwright bench checkpoint`: saving and loading, beside torch's distributed checkpoint, Orbax and a plain write."""

import json
import shutil
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright_checkpoint.bench.baselines import Checkpointer, State, plain_write, time_round

_COLUMNS = {"save": "save", "cold_load": "cold load", "warm_load": "warm load", "held_up": "held up", "copy": "copy"}
_BASELINES = ("torch.distributed.checkpoint", "Orbax")
# By checkpointer, and then by operation.
_Table = dict[str, dict[str, float]]


@click.command()
@click.option(
    "--gigabytes", type=click.FloatRange(0, min_open=True), default=1.0, show_default=True, help="The state's size."
)
@click.option(
    "--tensors", type=click.IntRange(1), default=64, show_default=True, help="How many f32 tensors of equal size."
)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Timed rounds, after one warm-up.")
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    help="A folder on the disk to time. Default: the working directory.",
)
@json_flag
def checkpoint(gigabytes: float, tensors: int, rounds: int, folder: str, as_json: bool) -> None:
    """Benchmark saving and loading a state that is in the host's memory. Our store and the baselines take turns."""
    require("torch", "jax", "orbax", extras="bench")
    rng = np.random.default_rng(0)
    rows = max(1, round(gigabytes * 1e9 / tensors / 4096))
    values = {f"w{number}": rng.random((rows, 1024), np.float32) for number in range(tensors)}
    seconds = _median_seconds(values, rounds, folder, rng)
    ratios = _ratios(seconds)
    size = sum(value.nbytes for value in values.values())
    versions = {name: version(name) for name in ("torch", "jax", "orbax-checkpoint")}
    if as_json:
        click.echo(json.dumps({"bytes": size, "versions": versions, "seconds": seconds, "ratios": ratios}))
        return
    libraries = ", ".join(f"{name} {number}" for name, number in versions.items())
    click.echo(f"{size / 1e9:.2f} GB in {tensors} tensors; {libraries}")
    _print_table(f"Seconds, median of {rounds}", seconds)
    _print_table("Over the faster peer, or the copy", ratios)


def _checkpointers(values: State) -> dict[str, Checkpointer]:
    from . import torch

    checkpointers = {"plain write with fsync": plain_write(values)} | torch.checkpointers(values)

    from . import jax

    return checkpointers | jax.checkpointers(values)


def _median_seconds(values: State, rounds: int, folder: str, rng: np.random.Generator) -> _Table:
    """Time every checkpointer in each round, in a random order."""
    checkpointers = _checkpointers(values)
    timings: dict[str, list[dict[str, float]]] = {name: [] for name in checkpointers}
    with tempfile.TemporaryDirectory(prefix="meshwright-bench-", dir=folder) as scratch:
        round_folder = Path(scratch, "turn").resolve()
        for number in range(rounds + 1):
            click.echo(f"round {number} of {rounds}", err=True)
            for name in rng.permutation(list(checkpointers)).tolist():
                timings[name].append(time_round(checkpointers[name], round_folder, values))
                shutil.rmtree(round_folder)
    medians = {}
    for name, (warm_up, *timed) in timings.items():
        medians[name] = {operation: statistics.median(timing[operation] for timing in timed) for operation in warm_up}
    return medians


def _ratios(seconds: _Table) -> _Table:
    """Our times over the faster baseline's, and the time that a background save holds training up over a copy's."""
    operations = ("save", "cold_load", "warm_load")
    fastest = {operation: min(seconds[name][operation] for name in _BASELINES) for operation in operations}
    ratios = {}
    for name, ours in seconds.items():
        if name.startswith("meshwright"):
            ratios[name] = {operation: ours[operation] / fastest[operation] for operation in operations}
            ratios[name]["held_up"] = ours["held_up"] / ours["copy"]
    return ratios


def _print_table(title: str, table: _Table) -> None:
    headings = "".join(f"{heading:>11}" for heading in _COLUMNS.values())
    click.echo(f"\n{title:<34}{headings}")
    for name, row in table.items():
        cells = "".join(f"{row[operation]:11.3f}" if operation in row else " " * 11 for operation in _COLUMNS)
        click.echo(f"{name:<34}{cells}")
