"""`meshwright bench kernels gpu`: checks and times the kernels on a GPU, or compiles them without one."""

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
        from meshwright_kernels_gpu.bench.torch import compiling

        report["binaries"] = []
        for name in arch or SHARED_KIB:
            click.echo(f"Compiling for {name}", err=True)
            report["binaries"] += compiling.binaries(name, ops or (*OPS, *INNER_OPS))
        report["failures"] = [
            f"{row['kernel']} {row['tile']}: {row['problem']}" for row in report["binaries"] if row["problem"]
        ]
    else:
        from meshwright_kernels_gpu.bench.torch import timing

        report |= timing.measure(ops or OPS)
    print_report(report, as_json, _print_binaries if offline else print_times)


def _print_binaries(report: dict[str, Any]) -> None:
    """Print a Markdown table, with the maximum over each kernel's tiles and variants."""
    binaries = report["binaries"]
    architectures = list(dict.fromkeys(binary["arch"] for binary in binaries))
    shown = "sm_90" if "sm_90" in architectures else architectures[0]
    click.echo(f"{len(binaries)} binaries. KiB of shared memory, and after a + the bytes spilled:\n")
    click.echo(f"| Kernel | {' | '.join(architectures)} | Instructions on {shown} |")
    click.echo(f"|---|{'--:|' * len(architectures)}---|")
    for label in dict.fromkeys(binary["label"] for binary in binaries):
        by_architecture: dict[str, list[Any]] = {name: [] for name in architectures}
        for binary in binaries:
            if binary["label"] == label:
                by_architecture[binary["arch"]].append(binary)
        cells = map(_memory_cell, by_architecture.values())
        instructions = _common_instructions(by_architecture[shown])
        click.echo(f"| {label} | {' | '.join(cells)} | {', '.join(instructions)} |")


def _memory_cell(binaries: list[dict[str, Any]]) -> str:
    compiled = [binary for binary in binaries if "shared" in binary]
    if not compiled:
        return ""
    shared = max(binary["shared"] for binary in compiled)
    spilled = max(binary["spilled"] for binary in compiled)
    shared_kib = -(-shared // 1024)
    return f"{shared_kib} +{spilled}" if spilled else str(shared_kib)


def _common_instructions(binaries: list[dict[str, Any]]) -> list[str]:
    used = [set(binary.get("instructions", ())) for binary in binaries]
    return sorted(set.intersection(*used)) if used else []
