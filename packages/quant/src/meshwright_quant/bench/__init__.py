"""`meshwright bench quantize`: the time and memory that NF4 takes on a CPU, beside bitsandbytes."""

import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import click

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright_quant.bench.contenders import PEAK_SWITCH, PEER, Work, extra_bytes, take_turns


@click.command()
@click.option("--rows", type=click.IntRange(1), default=11008, show_default=True)
@click.option("--columns", type=click.IntRange(64), default=4096, show_default=True, help="A multiple of 64.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Rounds timed, after one other.")
@json_flag
def quantize(rows: int, columns: int, dtype: str, rounds: int, as_json: bool) -> None:
    """Time quantizing one weight to NF4 on the CPU. The contenders take turns, and must give the same bytes."""
    require("bitsandbytes", extras="bench")
    if columns % 64:
        raise UsageError("The formats are the same only for rows of whole blocks. Give --columns a multiple of 64.")
    work = Work(rows, columns, dtype)
    names = [PEER, "numpy", "torch", *["jax"] * bool(find_spec("jax"))]
    turns = take_turns(work, names, rounds)
    results = {}
    for name in names:
        ratio = statistics.median(ours / theirs for ours, theirs in zip(turns[name], turns[PEER], strict=True))
        results[name] = {"seconds": statistics.median(turns[name]), "time_ratio": ratio}
        if Path(PEAK_SWITCH).exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                results[name]["memory_ratio"] = fresh.submit(extra_bytes, work, name).result() / work.bytes
    versions = {name: version(name) for name in names}
    if as_json:
        click.echo(json.dumps({"bytes": work.bytes, "versions": versions, "results": results}))
        return
    click.echo(f"{rows} x {columns} in {dtype}, {work.bytes / 1e6:,.0f} MB; median of {rounds}\n")
    click.echo(f"{'':<30}{'seconds':>9}{'x peer':>9}{'extra memory, x tensor':>25}")
    for name, row in results.items():
        label = f"{'' if name == PEER else 'meshwright, '}{name} {versions[name]}"
        memory = f"{row['memory_ratio']:.2f}" if "memory_ratio" in row else "only on Linux"
        click.echo(f"{label:<30}{row['seconds']:9.3f}{row['time_ratio']:9.2f}{memory:>25}")
