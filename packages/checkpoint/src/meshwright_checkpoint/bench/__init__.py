"""`meshwright bench checkpoint`: saving and loading, beside torch's distributed checkpoint, Orbax and a plain write."""

import json
import shutil
import statistics
import tempfile
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import click
import numpy as np

from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright_checkpoint.bench.contenders import Contender, plain, take_turn

_COLUMNS = {"save": "save", "cold_load": "cold load", "warm_load": "warm load", "held_up": "held up", "copy": "copy"}
_PEERS = ("torch.distributed.checkpoint", "Orbax")


@click.command()
@click.option("--gigabytes", type=click.FloatRange(0, min_open=True), default=1.0, show_default=True)
@click.option("--tensors", type=click.IntRange(1), default=64, show_default=True, help="Of equal size, in f32.")
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Rounds timed, after one other.")
@click.option(
    "--folder", type=click.Path(exists=True, file_okay=False), default=".", help="On the disk to time. Default: here."
)
@json_flag
def checkpoint(gigabytes: float, tensors: int, rounds: int, folder: str, as_json: bool) -> None:
    """Time saving and loading a state that is in the host's memory. The contenders take turns."""
    require("torch", "jax", "orbax", extras="bench")
    rng = np.random.default_rng(0)
    rows = max(1, round(gigabytes * 1e9 / tensors / 4096))
    values = {f"w{number}": rng.random((rows, 1024), np.float32) for number in range(tensors)}
    contenders: dict[str, Contender] = {"plain write with fsync": plain(values)}
    for framework in ("torch", "jax"):
        contenders |= import_module(f"{__name__}.{framework}").contenders(values)
    turns: dict[str, list[dict[str, float]]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory(prefix="meshwright-bench-", dir=folder) as scratch:
        for number in range(rounds + 1):
            click.echo(f"round {number} of {rounds}", err=True)
            for name in rng.permutation(list(contenders)).tolist():
                turns[name].append(take_turn(contenders[name], place := Path(scratch, "turn").resolve(), values))
                shutil.rmtree(place)
    seconds = {
        name: {key: statistics.median(turn[key] for turn in rest) for key in first}
        for name, (first, *rest) in turns.items()
    }
    fastest = {key: min(seconds[peer][key] for peer in _PEERS) for key in ("save", "cold_load", "warm_load")}
    ratios = {
        name: {key: own[key] / best for key, best in fastest.items()} | {"held_up": own["held_up"] / own["copy"]}
        for name, own in seconds.items()
        if name.startswith("meshwright")
    }
    size = sum(value.nbytes for value in values.values())
    versions = {name: version(name) for name in ("torch", "jax", "orbax-checkpoint")}
    if as_json:
        click.echo(json.dumps({"bytes": size, "versions": versions, "seconds": seconds, "ratios": ratios}))
        return
    click.echo(f"{size / 1e9:.2f} GB in {tensors} tensors; " + ", ".join(map(" ".join, versions.items())))
    for title, table in ((f"Seconds, median of {rounds}", seconds), ("Over the faster peer, or the copy", ratios)):
        click.echo(f"\n{title:<34}" + "".join(f"{column:>11}" for column in _COLUMNS.values()))
        for name, row in table.items():
            click.echo(f"{name:<34}" + "".join(f"{row[key]:11.3f}" if key in row else " " * 11 for key in _COLUMNS))
