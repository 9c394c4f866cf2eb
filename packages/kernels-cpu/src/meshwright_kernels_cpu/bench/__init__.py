"""`meshwright bench kernels cpu`: checks the kernels, and times them beside PyTorch's and bitsandbytes'."""

from importlib.metadata import version

import click

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright.installing import require
from meshwright.testing.benchmarks import print_report, print_times
from meshwright_kernels_cpu import library
from meshwright_kernels_cpu.support import OPS


@click.command()
@click.option("--op", "ops", type=click.Choice(OPS["torch"]), multiple=True, help="Default: all.")
@json_flag
def kernels(ops: tuple[str, ...], as_json: bool) -> None:
    """Check every CPU kernel against the reference, and time it beside its baselines, in bf16 if the CPU has that."""
    require("torch", "bitsandbytes", "meshwright_quant", extras="bench")
    if obstacle := library.obstacle("torch"):
        raise UsageError(f"The CPU kernels cannot run: {obstacle}.")
    report = {"versions": {name: version(name) for name in ("torch", "bitsandbytes")}}

    from meshwright_kernels_cpu.bench.torch.timing import measure

    print_report(report | measure(ops or OPS["torch"]), as_json, print_times)
