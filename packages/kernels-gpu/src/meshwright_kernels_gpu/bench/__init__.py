"""`meshwright bench kernels gpu`: checks and times the kernels on a GPU, or compiles them without one."""

from importlib import import_module
from importlib.metadata import version
from typing import Any

import click

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright.testing.benchmarks import print_report, print_times
from meshwright_kernels_gpu.chips import SHARED_KIB
from meshwright_kernels_gpu.support import INNER_OPS, OPS


@click.command()
@click.option("--op", "ops", type=click.Choice(sorted(OPS)), multiple=True, help="Default: all.")
@click.option("--compile", "offline", is_flag=True, help="Compile every tile instead, which needs no GPU.")
@click.option("--arch", type=click.Choice(list(SHARED_KIB)), multiple=True, help="To compile for. Default: all.")
@json_flag
def kernels(ops: tuple[str, ...], offline: bool, arch: tuple[str, ...], as_json: bool) -> None:
    """Check every Triton kernel against the reference, and time it beside PyTorch's own on this GPU."""
    require("torch", "triton", "meshwright_quant", extras="torch,gpu")
    if arch and not offline:
        raise UsageError("--arch is for --compile. Add that, or remove it.")
    report: dict[str, Any] = {"versions": {name: version(name) for name in ("torch", "triton")}}
    if offline:
        compiling = import_module(f"{__name__}.torch.compiling")
        report["binaries"] = []
        for name in arch or SHARED_KIB:
            click.echo(f"Compiling for {name}", err=True)
            report["binaries"] += compiling.binaries(name, ops or (*OPS, *INNER_OPS))
        report["failures"] = [
            f"{row['kernel']} {row['tile']}: {row['problem']}" for row in report["binaries"] if row["problem"]
        ]
    else:
        report |= import_module(f"{__name__}.torch.timing").measure(ops or OPS)
    print_report(report, as_json, _print_binaries if offline else print_times)


def _print_binaries(report: dict[str, Any]) -> None:
    """A Markdown table of the most over each kernel's tiles and variants."""
    rows = report["binaries"]
    names = list(dict.fromkeys(row["arch"] for row in rows))
    click.echo(f"{len(rows)} binaries. KiB of shared memory, and after a + the bytes spilled:\n")
    click.echo(
        f"| Kernel | {' | '.join(names)} | Instructions on {(shown := 'sm_90' if 'sm_90' in names else names[0])} |"
    )
    click.echo(f"|---|{'--:|' * len(names)}---|")
    for label in dict.fromkeys(row["label"] for row in rows):
        cells = []
        for name in names:
            own = [row for row in rows if (row["label"], row["arch"]) == (label, name) and "shared" in row]
            shared, spilled = (max((row[key] for row in own), default=0) for key in ("shared", "spilled"))
            cells.append(f"{-(-shared // 1024)}{f' +{spilled}' * bool(spilled)}" if own else "")
        used = [set(row.get("instructions", ())) for row in rows if (row["label"], row["arch"]) == (label, shown)]
        click.echo(f"| {label} | {' | '.join(cells)} | {', '.join(sorted(set.intersection(*used or [set()])))} |")
