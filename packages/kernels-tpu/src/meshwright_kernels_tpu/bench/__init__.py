"""`meshwright bench kernels tpu`: checks and times the kernels on a TPU, or compiles them without one."""

from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import click

from meshwright import UsageError
from meshwright.accelerators.topologies import GENERATIONS, compile_offline
from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright.testing.benchmarks import print_report, print_times
from meshwright_kernels_tpu.support import OPS


@click.command()
@click.option("--op", "ops", type=click.Choice(OPS), multiple=True, help="Default: all.")
@click.option("--compile", "offline", is_flag=True, help="Compile them at real sizes instead, which needs no TPU.")
@click.option("--bundles", is_flag=True, help="Count attention's instruction bundles instead, beside JAX's kernels'.")
@click.option("--generation", type=click.Choice(list(GENERATIONS)), multiple=True, help="For those two. Default: all.")
@json_flag
def kernels(ops: tuple[str, ...], offline: bool, bundles: bool, generation: tuple[str, ...], as_json: bool) -> None:
    """Check every Pallas kernel against the reference, and time it beside JAX's own on this TPU."""
    require("jax", "meshwright_quant", extras="tpu")
    if bundles and (offline or ops):
        raise UsageError("--bundles counts attention alone. Remove --compile and --op.")
    if generation and not (offline or bundles):
        raise UsageError("--generation is for --compile and --bundles. Add one of those, or remove it.")
    if offline or bundles:
        compile_offline()
    generations = generation or tuple(GENERATIONS)
    if bundles:
        from meshwright_kernels_tpu.bench.jax.bundles import count_bundles

        report = count_bundles(generations)
        print_results = _print_bundles
    elif offline:
        from meshwright_kernels_tpu.bench.jax.compiling import compile_all

        report = compile_all(generations, ops or OPS)
        print_results = _print_programs
    else:
        from meshwright_kernels_tpu.bench.jax.timing import measure

        report = measure(ops or OPS)
        print_results = print_times
    versions = {name: version(name) for name in ("jax", "libtpu") if find_spec(name)}
    print_report(report | {"versions": versions}, as_json, print_results)


def _print_programs(report: dict[str, Any]) -> None:
    for generation, names in report["compiled"].items():
        click.echo(f"{generation}: {len(names)} programs compile.")


def _print_bundles(report: dict[str, Any]) -> None:
    """Print a Markdown table."""
    rows = report["bundles"]
    names = [key for key in rows[0] if key not in ("generation", "mask")]
    click.echo("Static bundles, which are not timings:\n")
    click.echo(f"| | Mask | {' | '.join(names)} |")
    click.echo(f"|---|---|{'--:|' * len(names)}")
    for row in rows:
        counts = [f"{row[name]:,}" for name in names]
        click.echo(f"| {row['generation']} | {row['mask']} | {' | '.join(counts)} |")
