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
from meshwright_quant.bench.measuring import BASELINE, PEAK_RESET, Workload, extra_bytes, time_in_turns


@click.command()
@click.option("--rows", type=click.IntRange(1), default=11008, show_default=True)
@click.option("--columns", type=click.IntRange(64), default=4096, show_default=True, help="A multiple of 64.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True, help="Rounds timed, after one other.")
@json_flag
def quantize(rows: int, columns: int, dtype: str, rounds: int, as_json: bool) -> None:
    """Time quantizing one weight to NF4 on the CPU. The implementations take turns, and must give the same bytes."""
    require("bitsandbytes", extras="bench")
    if columns % 64:
        raise UsageError("The formats are the same only for rows of whole blocks. Give --columns a multiple of 64.")
    workload = Workload(rows, columns, dtype)
    names = [BASELINE, "numpy", "torch"]
    if find_spec("jax"):
        names.append("jax")
    results = _measure(workload, names, rounds)
    versions = {name: version(name) for name in names}
    if as_json:
        click.echo(json.dumps({"bytes": workload.bytes, "versions": versions, "results": results}))
        return
    click.echo(f"{rows} x {columns} in {dtype}, {workload.bytes / 1e6:,.0f} MB; median of {rounds}\n")
    _print_table(results, versions)


def _measure(workload: Workload, names: list[str], rounds: int) -> dict[str, dict[str, float]]:
    seconds = time_in_turns(workload, names, rounds)
    results = {}
    for name in names:
        ratios = [ours / baseline for ours, baseline in zip(seconds[name], seconds[BASELINE], strict=True)]
        results[name] = {"seconds": statistics.median(seconds[name]), "time_ratio": statistics.median(ratios)}
        if Path(PEAK_RESET).exists():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
                extra = new_process.submit(extra_bytes, workload, name).result()
            results[name]["memory_ratio"] = extra / workload.bytes
    return results


def _print_table(results: dict[str, dict[str, float]], versions: dict[str, str]) -> None:
    click.echo(f"{'':<30}{'seconds':>9}{'x peer':>9}{'extra memory, x tensor':>25}")
    for name, result in results.items():
        library = name if name == BASELINE else f"meshwright, {name}"
        label = f"{library} {versions[name]}"
        memory = f"{result['memory_ratio']:.2f}" if "memory_ratio" in result else "only on Linux"
        click.echo(f"{label:<30}{result['seconds']:9.3f}{result['time_ratio']:9.2f}{memory:>25}")
