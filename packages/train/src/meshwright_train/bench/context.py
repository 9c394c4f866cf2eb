"""`meshwright bench context`: the memory of a LoRA step as rows grow, each in a fresh process."""

import json
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag
from meshwright_train.bench.needs import require_peers
from meshwright_train.bench.processes import circumstances, in_fresh_process, set_up

PEER = "transformers + peft"


@click.command()
@model_flag
@frameworks_flag
@click.option(
    "--seq-len", "lengths", type=click.IntRange(2), multiple=True, default=(1024, 2048, 4096, 8192), show_default=True
)
@json_flag
def context(model: str, frameworks: tuple[str, ...], lengths: tuple[int, ...], as_json: bool) -> None:
    """Measure the peak memory of one row's LoRA step, with recomputation, beside transformers + peft."""
    require_peers("torch", "peft")
    results: list[dict[str, Any]] = []
    with set_up(model, frameworks, seq_len=max(lengths), nf4=False, lora=True, remat=True) as work:
        for length in sorted(lengths):
            for role in ("peer", *frameworks):
                name = PEER if role == "peer" else f"meshwright, {role}"
                click.echo(f"Running {name} at {length} tokens", err=True)
                found = in_fresh_process(role, work | {"seq_len": length})
                peer = found if role == "peer" else results[-1 - frameworks.index(role)]
                own = {"peak_bytes": found["peak_bytes"], "memory_ratio": found["peak_bytes"] / peer["peak_bytes"]}
                results.append({"name": name, "seq_len": length, **own, "loss": found["losses"][0]})
    report = circumstances(work, "peft") | {"results": results}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    table = Table(box=None, pad_edge=False)
    before = dict[str, Any]()
    table.add_column("", no_wrap=True)
    for heading in ("tokens", "peak MB", "x peer", "kB a further token", "loss"):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        last = before.get(result["name"])
        before[result["name"]] = result
        slope = last and (result["peak_bytes"] - last["peak_bytes"]) / max(1, result["seq_len"] - last["seq_len"])
        table.add_row(
            result["name"],
            f"{result['seq_len']:,}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            "" if slope is None else f"{slope / 1e3:,.0f}",
            f"{result['loss']:.4f}",
        )
    console = Console(highlight=False, markup=False, width=120)
    console.print(f"{report['model']}, LoRA rank 16, {report['dtype']}, blocks recomputed, on {report['hardware']}")
    console.print(", ".join(f"{name} {number}" for name, number in report["versions"].items()), end="\n\n")
    console.print(table)
