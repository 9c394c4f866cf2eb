"""`meshwright bench formats`: size and perplexity of every weight format, beside bitsandbytes and torchao."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
import numpy as np

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright.errors import suggest
from meshwright.registry import registry
from meshwright_layers import Pretrained
from meshwright_train.bench.flags import model_flag
from meshwright_train.bench.needs import format_versions, read_tokens, require_baselines
from meshwright_train.finetune.commands import quieten_libraries

_LIBRARIES = ("torch", "bitsandbytes", "torchao")


@click.command()
@model_flag
@click.option("--data", type=Path, metavar="FILE", help="Plain text to measure on. Default: Python's own help texts.")
@click.option("--format", "names", multiple=True, metavar="NAME", help="A quantizer. Default: all that are installed.")
@click.option("--rows", type=click.IntRange(1), default=16, show_default=True, help="Sequences from the text's start.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="The sequence length.")
@json_flag
def formats(model: str, data: Path | None, names: tuple[str, ...], rows: int, seq_len: int, as_json: bool) -> None:
    """Measure each weight format's size and perplexity, in f32 on the CPU, beside the baselines that have it."""
    require_baselines(*_LIBRARIES)
    known = list(registry().names("quantizers"))
    if unknown := sorted(set(names) - set(known)):
        raise UsageError(f"No quantizer is called {unknown[0]!r}. {suggest(unknown[0], known)}")
    quieten_libraries()
    plan = Plan(framework="torch", device="cpu", model={"name": model}, precision={"name": "32-true"})
    tokens = read_tokens(Pretrained(plan).tokenizer, data, at_least=rows * seq_len)
    sequences = np.array(tokens[: rows * seq_len], np.int32).reshape(rows, -1)
    from meshwright_train.bench.formats.torch import Comparison

    comparison = Comparison(plan, sequences)
    results = []
    for name in (None, *(names or known)):
        label = name or "f32"
        click.echo(f"Measuring {label}", err=True)
        ours = comparison.measure_ours(name)
        baselines = comparison.measure_baselines(name)
        if baselines:
            best_perplexity = min(measurement["perplexity"] for measurement in baselines.values())
            for measurement in ours.values():
                measurement["ratio"] = measurement["perplexity"] / best_perplexity
        for library, measurement in (ours | baselines).items():
            results.append({"format": label, "by": library, **measurement})
    versions = {name: version(name) for name in _LIBRARIES}
    report = {"model": model, "rows": rows, "seq_len": seq_len, "results": results, "versions": versions}
    if as_json:
        click.echo(json.dumps(report))
    else:
        _print(report)


def _print(report: dict[str, Any]) -> None:
    versions = format_versions(report["versions"])
    click.echo(f"{report['model']}, {report['rows']} rows of {report['seq_len']} tokens; {versions}\n")
    click.echo(f"{'format':<15}{'by':<18}{'bits a weight':>14}{'model MB':>10}{'perplexity':>12}{'x best peer':>13}")
    for row in report["results"]:
        ratio = f"{row['ratio']:13.4f}" if "ratio" in row else ""
        click.echo(
            f"{row['format']:<15}{row['by']:<18}{row['bits_per_weight']:14.3f}{row['bytes'] / 1e6:10.1f}"
            f"{row['perplexity']:12.3f}{ratio}"
        )
