"""`meshwright bench finetune`: the speed and memory of a QLoRA step, beside transformers + peft + bitsandbytes.

A *variant* is what one line of a benchmark's report measures: Meshwright on one framework, or a baseline.
"""

import json
import operator
import os
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import click
from rich.console import Console
from rich.table import Table

from meshwright import UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.documents import ONE_AT_A_TIME, PADDED
from meshwright_train.bench.flags import frameworks_flag, load_together_flag, model_flag, profile_flag, take_turns_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import (
    BASELINE,
    TUNED_MALLOC,
    Config,
    prepared_config,
    report_header,
    run_variants,
)
from meshwright_train.bench.profiles import format_profile

_TUNED_ON_A_CPU: dict[str, dict[str, Any]] = {
    "allocator tuned": {"environment": TUNED_MALLOC},
    "that and torch.compile": {"environment": TUNED_MALLOC, "compile": True},
}
_TUNED_ON_A_GPU: dict[str, dict[str, Any]] = {
    "with Liger": {"liger": True},
    "with Liger's loss and torch.compile": {"liger": True, "compile": True},
}


class _Method(NamedTuple):
    """A way to train, and the name of its baseline."""

    name: str
    baseline: str
    nf4: bool
    lora: bool


_QLORA = _Method("NF4, LoRA rank 16", "transformers + peft + bitsandbytes", nf4=True, lora=True)
_LORA = _Method("LoRA rank 16", "transformers + peft", nf4=False, lora=True)
_FULL = _Method("all weights", "transformers", nf4=False, lora=False)


@click.command()
@model_flag
@click.option(
    "--data",
    type=Path,
    metavar="FILE",
    help="Plain text to train on, or with --documents a dataset. Default: Python's own help texts.",
)
@frameworks_flag
@click.option("--rows", type=click.IntRange(1), default=2, show_default=True, help="The batch size, in sequences.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="The sequence length.")
@click.option("--steps", type=click.IntRange(1), default=8, show_default=True, help="Steps timed, after the first.")
@click.option(
    "--in-a-row",
    type=click.IntRange(1),
    default=1,
    show_default=True,
    help="Time so many steps in the place of each one, with no wait between them, as a run on a GPU takes them.",
)
@click.option("--packed", is_flag=True, help="Pack four documents of random lengths into each sequence.")
@click.option(
    "--documents",
    is_flag=True,
    help="Pack the examples of --data, a dataset in any row format. The baseline takes each step's examples as a "
    "padded batch, and again one at a time. Ratios are to the fastest baseline.",
)
@click.option("--remat", is_flag=True, help="Use gradient checkpointing, in the baselines too.")
@click.option("--lora", is_flag=True, help="Train the LoRA adapter on unquantized weights.")
@click.option("--full", is_flag=True, help="Full fine-tuning: train all weights, unquantized.")
@click.option(
    "--tuned",
    is_flag=True,
    help="Also run the baseline tuned, and compiled too: with Liger on a GPU, and glibc's allocator set on a CPU.",
)
@click.option(
    "--unsloth",
    type=click.Path(exists=True, file_okay=False, resolve_path=True),
    help="On a GPU, also run Unsloth, which needs an older transformers: `pip install --target DIRECTORY unsloth`.",
)
@take_turns_flag
@load_together_flag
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
    if settings["documents"] and data is None:
        raise UsageError("--documents needs a dataset. Name one with --data.")
    if settings["documents"] and settings["packed"]:
        raise UsageError("--packed cuts a text into documents, and --documents takes a dataset's own. Give one.")
    require_baselines("torch", "peft", "bitsandbytes")
    if full:
        method = _FULL
    elif lora:
        method = _LORA
    else:
        method = _QLORA
    # A virtual machine gives idle memory back to its host, and so does a variant on a GPU. That makes the first step
    # after a wait slower.
    untimed = 1 if take_turns else 0
    settings |= {
        "data": None if data is None else str(data.absolute()),
        "nf4": method.nf4,
        "lora": method.lora,
        "steps": 1 + steps * (untimed + in_a_row),
        "untimed_in_a_turn": untimed,
        "timed_in_a_turn": in_a_row,
    }
    libraries = ["peft", "bitsandbytes"]
    with prepared_config(model, frameworks, **settings) as config:
        if tuned and config["has_gpu"]:
            require_baselines("liger_kernel")
            libraries.append("liger-kernel")
        variants = _variants(config, method.baseline, tuned, unsloth)
        measurements = run_variants(variants, take_turns, load_together, gauged=True)

    report = report_header(config, *libraries)
    report |= {key: config[key] for key in ("rows", "seq_len", "packed", "documents", "remat")}
    product_rate = statistics.median(rate for each in measurements.values() for rate in each["product_rates"])
    report |= {"flops_per_token": config["flops_per_token"], "product_rate": product_rate}
    report |= {"method": method.name, "results": _results(measurements, variants, config)}
    if as_json:
        click.echo(json.dumps(report, indent=2))
    else:
        _print(report)


def _variants(config: Config, baseline_name: str, tuned: bool, unsloth: str | None) -> dict[str, Config]:
    """By name. The first is the usual baseline."""
    baseline = config | {"role": BASELINE, "form": PADDED}
    tunings = {}
    if tuned:
        tunings = _TUNED_ON_A_GPU if config["has_gpu"] else _TUNED_ON_A_CPU
    if config["documents"]:
        variants = _unpacked_variants(baseline, baseline_name, tunings)
    else:
        variants = {baseline_name: baseline} | {f"  {name}": baseline | tuning for name, tuning in tunings.items()}
    if unsloth:
        variants["Unsloth"] = _with_unsloth(baseline, unsloth)
    return variants | {f"meshwright, {framework}": config | {"role": framework} for framework in config["frameworks"]}


def _unpacked_variants(baseline: Config, name: str, tunings: dict[str, dict[str, Any]]) -> dict[str, Config]:
    """The baseline in each form, and tuned. It is never compiled, since each micro-batch has another shape."""
    variants = {}
    for form in (PADDED, ONE_AT_A_TIME):
        in_form = baseline | {"form": form}
        variants[f"{name}, {form}"] = in_form
        for tuning_name, tuning in tunings.items():
            if not tuning.get("compile"):
                variants[f"  {form}, {tuning_name}"] = in_form | tuning
    return variants


def _with_unsloth(baseline: Config, folder: str) -> Config:
    if not baseline["has_gpu"]:
        raise UsageError("Unsloth needs a GPU, and PyTorch finds none here. Remove --unsloth.")
    environment = {
        "PYTHONPATH": os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")])),
        "UNSLOTH_DISABLE_STATISTICS": "1",
        "UNSLOTH_COMPILE_LOCATION": f"{baseline['scratch']}/unsloth",
    }
    return baseline | {"unsloth": True, "environment": environment}


def _results(
    measurements: dict[str, dict[str, Any]], variants: dict[str, Config], config: Config
) -> list[dict[str, Any]]:
    """Each variant's measurement, with its throughput and its ratios to the first, or with documents the fastest."""
    results = []
    for name, measurement in measurements.items():
        throughputs = _throughputs(measurement)
        product_rates = measurement["product_rates"][-len(throughputs) :]
        share = config["flops_per_token"] * statistics.median(map(operator.truediv, throughputs, product_rates))
        figures = {"tokens_per_second": statistics.median(throughputs), "share_of_product_rate": share}
        results.append({"name": name, **figures, **measurement})
    baseline = results[0]
    if config["documents"]:
        baselines = [result for result in results if variants[result["name"]]["role"] == BASELINE]
        baseline = max(baselines, key=lambda result: result["tokens_per_second"])
    for result in results:
        result["speed_ratio"] = result["tokens_per_second"] / baseline["tokens_per_second"]
        by_turn = list(map(operator.truediv, _throughputs(result), _throughputs(baseline)))
        result["speed_ratio_range"] = [min(by_turn), max(by_turn)]
        result["memory_ratio"] = result["peak_bytes"] / baseline["peak_bytes"]
    return results


def _throughputs(measurement: dict[str, Any]) -> list[float]:
    """The tokens/s in each turn but the first, which compiles and warms up."""
    return list(map(operator.truediv, measurement["tokens"][1:], measurement["seconds"][1:]))


def _print(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False, width=150)
    is_packed = report["packed"] or report["documents"]
    batch = f"{report['rows']} {'packed rows' if is_packed else 'rows'} of {report['seq_len']} tokens"
    remat = ", recomputed" if report["remat"] else ""
    console.print(f"{report['model']}, {report['method']}, {report['dtype']}, {batch}{remat}")
    console.print(
        f"{report['hardware']}: matrix products at {report['product_rate'] / 1e9:,.0f} GFLOP/s, "
        f"and a token needs {report['flops_per_token'] / 1e9:.2f} GFLOP"
    )
    console.print(format_versions(report["versions"]), end="\n\n")
    console.print(_table(report["results"]))
    for result in report["results"]:
        if "kernels" in result:
            console.print(f"\nA step of {result['name'].strip()}:\n{format_profile(result['kernels'])}")


def _table(results: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("", no_wrap=True)
    speed = ("tokens/s", "x peer", "by turn")
    for heading in (*speed, "first step", "peak MB", "x peer", "of rate", "first loss", "last loss"):
        table.add_column(heading, justify="right")
    for result in results:
        table.add_row(
            result["name"],
            f"{result['tokens_per_second']:,.0f}",
            f"{result['speed_ratio']:.2f}",
            "{:.2f} to {:.2f}".format(*result["speed_ratio_range"]),
            "" if result["seconds_to_first_step"] is None else f"{result['seconds_to_first_step']:.1f} s",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['memory_ratio']:.2f}",
            f"{result['share_of_product_rate']:.0%}",
            f"{result['losses'][0]:.3f}",
            f"{result['losses'][-1]:.3f}",
        )
    return table
