"""`meshwright bench finetune`: the QLoRA step, ours and the usual stack's, each in a fresh process."""

import json
import os
import statistics
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag, profile_flag, together_flag, turns_flag
from meshwright_train.bench.needs import require_peers
from meshwright_train.bench.processes import circumstances, race, set_up
from meshwright_train.bench.profiles import as_text

_ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**32), "MALLOC_TRIM_THRESHOLD_": str(2**34)}
_TUNED_ON_A_CPU: dict[str, dict[str, Any]] = {
    "allocator tuned": {"environment": _ALLOCATOR},
    "that and torch.compile": {"environment": _ALLOCATOR, "compile": True},
}
_TUNED_ON_A_GPU: dict[str, dict[str, Any]] = {
    "with Liger": {"liger": True},
    "with Liger's loss and torch.compile": {"liger": True, "compile": True},
}
# What each is called, its peer, and its settings.
_METHODS = {
    "qlora": ("NF4, LoRA rank 16", "transformers + peft + bitsandbytes", {"nf4": True, "lora": True}),
    "lora": ("LoRA rank 16", "transformers + peft", {"nf4": False, "lora": True}),
    "full": ("all weights", "transformers", {"nf4": False, "lora": False}),
}


@click.command()
@model_flag
@click.option("--data", type=Path, metavar="FILE", help="Plain text to train on. Default: Python's own help texts.")
@frameworks_flag
@click.option("--rows", type=click.IntRange(1), default=2, show_default=True, help="Rows in a step.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="Tokens in a row.")
@click.option("--steps", type=click.IntRange(1), default=8, show_default=True, help="Steps timed, after the first.")
@click.option(
    "--in-a-row",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Time so many steps in the place of each one, with no wait between them, as a run on a GPU takes them.",
)
@click.option("--packed", is_flag=True, help="Make each row four documents of random lengths.")
@click.option("--remat", is_flag=True, help="Recompute each block in the backward pass, in every contender.")
@click.option("--lora", is_flag=True, help="Train the adapter on unquantized weights.")
@click.option("--full", is_flag=True, help="Train all weights, unquantized.")
@click.option(
    "--tuned",
    is_flag=True,
    help="Also run the peer tuned, and compiled too: with Liger on a GPU, and glibc's allocator set on a CPU.",
)
@click.option(
    "--unsloth",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="On a GPU, also run Unsloth, which needs an older transformers: `pip install --target DIRECTORY unsloth`.",
)
@turns_flag
@together_flag
@profile_flag
@json_flag
def finetune(
    model: str,
    data: Path | None,
    frameworks: tuple[str, ...],
    steps: int,
    in_a_row: int,
    lora: bool,
    full: bool,
    tuned: bool,
    unsloth: str | None,
    take_turns: bool,
    load_together: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Time QLoRA (NF4, rank 16 on every linear layer) beside transformers + peft + bitsandbytes."""
    if lora and full:
        raise UsageError("--lora and --full are two ways to train. Give one.")
    if unsloth and full:
        raise UsageError("--unsloth is timed with adapters only. Remove it, or --full.")
    require_peers("torch", "peft", "bitsandbytes")
    method, peer, weights = _METHODS["full" if full else "lora" if lora else "qlora"]
    # A virtual machine gives idle memory back to its host, and so does a contender on a GPU. That makes the first step
    # after a wait slower.
    untimed = int(take_turns)
    settings |= {"steps": 1 + steps * (untimed + in_a_row), "untimed_in_a_turn": untimed, "timed_in_a_turn": in_a_row}
    results = []
    with set_up(model, frameworks, data=data and str(data), **weights, **settings) as work:
        uses_liger = tuned and work["has_gpu"]
        if uses_liger:
            require_peers("liger_kernel")
        contenders = {peer: work | {"role": "peer"}}
        if tuned:
            for name, tuning in (_TUNED_ON_A_GPU if work["has_gpu"] else _TUNED_ON_A_CPU).items():
                contenders[f"  {name}"] = contenders[peer] | tuning
        if unsloth:
            contenders["Unsloth"] = _with_unsloth(contenders[peer], unsloth)
        contenders |= {f"meshwright, {name}": work | {"role": name} for name in frameworks}
        for label, found in race(contenders, take_turns, load_together).items():
            rate = work["rows"] * work["seq_len"] / statistics.median(found["seconds"][1:])
            share = rate * work["flops_per_token"] / work["product_rate"]
            results.append({"name": label, "tokens_per_second": rate, "share_of_product_rate": share, **found})
    for result in results:
        result["speed_ratio"] = result["tokens_per_second"] / results[0]["tokens_per_second"]
        result["memory_ratio"] = result["peak_bytes"] / results[0]["peak_bytes"]
    report = circumstances(work, "peft", "bitsandbytes", *(["liger-kernel"] if uses_liger else []))
    report |= {key: work[key] for key in ("rows", "seq_len", "packed", "remat", "flops_per_token", "product_rate")}
    report |= {"method": method, "results": results}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _with_unsloth(peer: dict[str, Any], folder: str) -> dict[str, Any]:
    if not peer["has_gpu"]:
        raise UsageError("Unsloth needs a GPU, and PyTorch finds none here. Remove --unsloth.")
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": f"{peer['scratch']}/unsloth",
    }
    return peer | {"unsloth": True, "environment": environment}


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
            "" if result["seconds_to_first_step"] is None else f"{result['seconds_to_first_step']:.1f} s",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            f"{result['share_of_product_rate']:.0%}",
            *(f"{result['losses'][at]:.3f}" for at in (0, -1)),
        )
    console = Console(highlight=False, markup=False, width=120)
    rows = f"{report['rows']} {'packed rows' if report['packed'] else 'rows'} of {report['seq_len']} tokens"
    console.print(
        f"{report['model']}, {report['method']}, {report['dtype']}, {rows}{', recomputed' if report['remat'] else ''}"
    )
    console.print(
        f"{report['hardware']}: matrix products at {report['product_rate'] / 1e9:,.0f} GFLOP/s, "
        f"and a token needs {report['flops_per_token'] / 1e9:.2f} GFLOP"
    )
    console.print(", ".join(f"{name} {number}" for name, number in report["versions"].items()), end="\n\n")
    console.print(table)
    for result in report["results"]:
        if "kernels" in result:
            console.print(f"\nA step of {result['name'].strip()}:\n{as_text(result['kernels'])}")
