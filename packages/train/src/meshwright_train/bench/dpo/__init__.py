"""`meshwright bench dpo`: the speed and memory of DPO with LoRA, beside TRL, with the reference's time included."""

import json
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import BASELINE, prepared_config, report_header, run_variants


@click.command()
@model_flag
@click.option("--data", type=Path, metavar="FILE", required=True, help="Preference pairs, in any row format.")
@frameworks_flag
@click.option("--pairs", type=click.IntRange(1), help="Take only so many of the first pairs. Default: all.")
@click.option("--rows", type=click.IntRange(1), default=8, show_default=True, help="The batch size, in pairs.")
@click.option(
    "--seq-len", type=click.IntRange(2), default=1024, show_default=True, help="Where a prompt and answer are cut."
)
@click.option(
    "--tuned", is_flag=True, help="Also run TRL a pair at a time, which pads least, without gradient checkpointing."
)
@json_flag
def dpo(model: str, data: Path, frameworks: tuple[str, ...], tuned: bool, as_json: bool, **settings: Any) -> None:
    """Time an epoch of DPO (LoRA of rank 16 on every linear layer) beside TRL, with the reference's passes."""
    require_baselines("torch", "peft", "trl")
    with prepared_config(model, frameworks, data=str(data.absolute()), **settings) as config:
        variants = {"TRL": config | {"role": BASELINE}}
        if tuned:
            variants["  a pair at a time"] = variants["TRL"] | {"tuned": True}
        variants |= {f"meshwright, {framework}": config | {"role": framework} for framework in frameworks}
        measurements = run_variants(variants, take_turns=False, load_together=False)

    results = [
        {"name": name, "pairs_per_second": measurement["pairs"] / measurement["seconds"], **measurement}
        for name, measurement in measurements.items()
    ]
    for result in results:
        result["speed_ratio"] = result["pairs_per_second"] / results[0]["pairs_per_second"]
        result["memory_ratio"] = result["peak_bytes"] / results[0]["peak_bytes"]
    report = report_header(config, "peft", "trl") | {key: config[key] for key in ("rows", "seq_len")}
    report["results"] = results
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, width=120)
    batch = f"{report['rows']} pairs in a step, cut at {report['seq_len']} tokens"
    console.print(f"{report['model']}, DPO, LoRA rank 16, {report['dtype']}, {batch}")
    console.print(report["hardware"])
    console.print(format_versions(report["versions"]), end="\n\n")

    table = Table(box=None, pad_edge=False)
    table.add_column("", no_wrap=True)
    for heading in ("pairs", "pairs/s", "x peer", "peak MB", "x peer", "mean loss"):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        table.add_row(
            result["name"],
            f"{result['pairs']:,}",
            f"{result['pairs_per_second']:,.3f}",
            f"{result['speed_ratio']:.2f}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            f"{result['mean_loss']:.3f}",
        )
    console.print(table)
