"""`meshwright bench data`: the time and memory of tokenizing and packing a file, as the file grows."""

import itertools
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.table import Table

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.needs import format_versions, require_baselines, sample_text
from meshwright_train.bench.whole_process import run_python

_EXAMPLE_CHARACTERS = (200, 900, 3000, 500, 1400)
_IMPORT_SCRIPT = "import torch; from transformers import LlamaForCausalLM"
# It only tokenizes, where ours also packs the sequences and takes their digest.
_BASELINE_SCRIPT = """
import os, sys, datasets, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
rows = datasets.load_dataset("json", data_files=sys.argv[2], split="train", cache_dir=sys.argv[3])
encode = lambda batch: tokenizer(batch["text"], return_attention_mask=False)
rows.map(encode, batched=True, num_proc=min(os.cpu_count(), 16), remove_columns="text")
"""


@click.command()
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True, metavar="NAME_OR_DIR")
@click.option("--data", "file", type=Path, help="A text that is repeated. Default: Python's help texts.")
@click.option("--megabytes", "sizes", type=click.IntRange(1), multiple=True, default=(64, 256, 1024), show_default=True)
@json_flag
def data(model: str, file: Path | None, sizes: tuple[int, ...], as_json: bool) -> None:
    """Time `meshwright data` on JSON Lines of each size, twice, and `datasets` on the smallest."""
    require_baselines("datasets")
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        # The first fetches and probes the model, which the others then know. It shows what a start costs with no data.
        for megabytes in (0, *sorted(sizes)):
            examples = Path(scratch, "rows.jsonl")
            _write_examples(examples, sample_text(file), megabytes * 10**6)
            ours = ["-m", "meshwright", "data", "--model", model, "--samples", "0", "--data", str(examples)]
            variants = {"meshwright": ours}
            if megabytes == min(sizes):
                variants["datasets"] = ["-c", _BASELINE_SCRIPT, model, str(examples), scratch]
            if megabytes == 0:
                variants["importing torch and a model"] = ["-c", _IMPORT_SCRIPT]
            for name, arguments in variants.items():
                click.echo(f"Running {name} on {megabytes} MB", err=True)
                first = run_python(arguments, Path(scratch))
                again = run_python(arguments, Path(scratch), {"HF_HUB_OFFLINE": "1"})
                measurement = {"seconds": first.seconds, "peak_bytes": first.peak_bytes, "seconds_again": again.seconds}
                results.append({"name": name, "megabytes": megabytes, **measurement})
    versions = {name: version(name) for name in ("tokenizers", "datasets")}
    if as_json:
        click.echo(json.dumps({"model": model, "versions": versions, "results": results}, indent=2))
    else:
        _print(f"{model}, {os.cpu_count()} cores, {format_versions(versions)}", results)


def _write_examples(path: Path, text: str, min_bytes: int) -> None:
    start = 0
    with path.open("wb") as file:
        for length in itertools.cycle(_EXAMPLE_CHARACTERS):
            start = (start + length) % max(1, len(text) - length)
            file.write(json.dumps({"text": text[start : start + length]}).encode() + b"\n")
            if file.tell() >= min_bytes:
                return


def _print(heading: str, results: list[dict[str, Any]]) -> None:
    table = Table("", box=None, pad_edge=False)
    for name in ("MB", "seconds", "peak MB", "second start"):
        table.add_column(name, justify="right")
    for result in results:
        table.add_row(
            result["name"],
            f"{result['megabytes']:,.0f}",
            f"{result['seconds']:,.1f}",
            f"{result['peak_bytes'] / 1e6:,.0f}",
            f"{result['seconds_again']:,.2f}",
        )
    console = Console(highlight=False, markup=False, width=120)
    console.print(heading, end="\n\n")
    console.print(table)
