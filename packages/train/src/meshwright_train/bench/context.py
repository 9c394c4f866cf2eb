"""`meshwright bench context`: the peak memory of a LoRA step as the sequence grows, each in a new process."""

import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import BASELINE, prepared_config, report_header, run_in_subprocess

_BASELINE_NAME = "transformers + peft"


@click.command()
@model_flag
@frameworks_flag
@click.option(
    "--seq-len", "lengths", type=click.IntRange(2), multiple=True, default=(1024, 2048, 4096, 8192), show_default=True
)
@json_flag
def context(model: str, frameworks: tuple[str, ...], lengths: tuple[int, ...], as_json: bool) -> None:
    """Measure a LoRA step's peak memory on one sequence, with gradient checkpointing, beside transformers + peft."""
    require_baselines("torch", "peft")
    results = []
    with prepared_config(model, frameworks, seq_len=max(lengths), nf4=False, lora=True, remat=True) as config:
        for length in sorted(lengths):
            peaks = {}
            for role in (BASELINE, *frameworks):
                name = _BASELINE_NAME if role == BASELINE else f"meshwright, {role}"
                click.echo(f"Running {name} at {length} tokens", err=True)
                measurement = run_in_subprocess(role, config | {"seq_len": length})
                peaks[role] = measurement["peak_bytes"]
                results.append(
                    {
                        "name": name,
                        "seq_len": length,
                        "peak_bytes": peaks[role],
                        "memory_ratio": peaks[role] / peaks[BASELINE],
                        "loss": measurement["losses"][0],
                    }
                )
    report = report_header(config, "peft") | {"results": results}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("", no_wrap=True)
    for heading in ("tokens", "peak MB", "x peer", "kB a further token", "loss"):
        table.add_column(heading, justify="right")
    previous_by_name: dict[str, dict[str, Any]] = {}
    for result in report["results"]:
        previous = previous_by_name.get(result["name"])
        previous_by_name[result["name"]] = result
        table.add_row(
            result["name"],
            f"{result['seq_len']:,}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            "" if previous is None else f"{_bytes_per_added_token(previous, result) / 1e3:,.0f}",
            f"{result['loss']:.4f}",
        )
    console = Console(highlight=False, markup=False, width=120)
    console.print(f"{report['model']}, LoRA rank 16, {report['dtype']}, blocks recomputed, on {report['hardware']}")
    console.print(format_versions(report["versions"]), end="\n\n")
    console.print(table)


def _bytes_per_added_token(shorter: dict[str, Any], longer: dict[str, Any]) -> float:
    added_tokens = max(1, longer["seq_len"] - shorter["seq_len"])
    return float((longer["peak_bytes"] - shorter["peak_bytes"]) / added_tokens)
