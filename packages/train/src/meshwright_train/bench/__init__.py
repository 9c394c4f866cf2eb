"""`meshwright bench finetune`: the QLoRA step, ours and the usual stack's, each in a fresh process."""

import json
import statistics
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag, turns_flag
from meshwright_train.bench.needs import require_peers
from meshwright_train.bench.processes import circumstances, race, set_up

_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
_TUNED = {
    "allocator tuned": {"environment": _ALLOCATOR},
    "that and torch.compile": {"environment": _ALLOCATOR, "compile": True},
}


@click.command()
@model_flag
@click.option("--data", type=Path, metavar="FILE", help="Plain text to train on. Default: Python's own help texts.")
@frameworks_flag
@click.option("--rows", type=click.IntRange(1), default=2, show_default=True, help="Rows in a step.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=8, show_default=True, help="Steps timed, after the first.")
@click.option("--full", is_flag=True, help="Train all weights, unquantized.")
@click.option("--tuned", is_flag=True, help="Also run the peer with glibc's allocator tuned, and compiled too.")
@turns_flag
@json_flag
def finetune(
    model: str,
    data: Path | None,
    frameworks: tuple[str, ...],
    rows: int,
    seq_len: int,
    steps: int,
    full: bool,
    tuned: bool,
    take_turns: bool,
    as_json: bool,
) -> None:
    """Time QLoRA (NF4, rank 16 on every linear layer) beside transformers + peft + bitsandbytes."""
    contenders: list[tuple[str, str, Any]] = [("transformers" + " + peft + bitsandbytes" * (not full), "peer", {})]
    contenders += [(f"  {name}", "peer", settings) for name, settings in _TUNED.items() if tuned]
    require_peers("torch", "peft", "bitsandbytes")
    contenders += [(f"meshwright, {name}", name, {}) for name in frameworks]
    # A virtual machine gives idle memory back to its host, which makes the first step after a wait slower.
    in_a_turn, results = 2 if take_turns else 1, []
    sizes = {"rows": rows, "seq_len": seq_len, "steps": 1 + steps * in_a_turn, "steps_in_a_turn": in_a_turn}
    with set_up(model, frameworks, data=data and str(data), nf4=not full, lora=not full, **sizes) as work:
        each = {label: work | settings | {"role": role} for label, role, settings in contenders}
        for label, found in race(each, take_turns).items():
            rate = rows * seq_len / statistics.median(found.pop("seconds")[1:])
            share = rate * work["flops_per_token"] / work["product_rate"]
            results.append({"name": label, "tokens_per_second": rate, "share_of_product_rate": share, **found})
    for result in results:
        result["speed_ratio"] = result["tokens_per_second"] / results[0]["tokens_per_second"]
        result["memory_ratio"] = result["peak_bytes"] / results[0]["peak_bytes"]
    report = circumstances(work, "peft", "bitsandbytes")
    report |= {key: work[key] for key in ("rows", "seq_len", "flops_per_token", "product_rate")}
    report |= {"method": "all weights" if full else "NF4, LoRA rank 16", "results": results}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("", no_wrap=True)
    for heading in ("tokens/s", "x peer", "first step", "peak MB", "x peer", "of rate", "first loss", "last loss"):
        table.add_column(heading, justify="right")
    for result in report["results"]:
        table.add_row(
            result["name"],
            f"{result['tokens_per_second']:,.0f}",
            f"{result['speed_ratio']:.2f}",
            f"{result['seconds_to_first_step']:.1f} s",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            f"{result['share_of_product_rate']:.0%}",
            *(f"{result['losses'][at]:.3f}" for at in (0, -1)),
        )
    console = Console(highlight=False, markup=False, width=120)
    console.print(
        f"{report['model']}, {report['method']}, {report['dtype']}, {report['rows']} rows of {report['seq_len']} tokens"
    )
    console.print(
        f"{report['hardware']}: matrix products at {report['product_rate'] / 1e9:,.0f} GFLOP/s, "
        f"and a token needs {report['flops_per_token'] / 1e9:.2f} GFLOP"
    )
    console.print(", ".join(f"{name} {number}" for name, number in report["versions"].items()), end="\n\n")
    console.print(table)
