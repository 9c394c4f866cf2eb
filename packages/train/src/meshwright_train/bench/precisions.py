"""`meshwright bench precisions`: a training step in every precision and weight format, beside the plain one."""

import json
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import click
import numpy as np
from rich.console import Console
from rich.table import Table

from meshwright import Plan, UsageError
from meshwright.accelerators.cpu import model_name
from meshwright.cli.plan_flags import json_flag
from meshwright.registry import registry
from meshwright_layers import Pretrained
from meshwright_train.bench.flags import frameworks_flag, model_flag
from meshwright_train.finetune.allocator import keep_freed_memory
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.data.batches import Batch
from meshwright_train.finetune.engine import Engine, global_settings

_VOCABULARY = 2048
_STEPS = 4
# After so long, an option's further steps are left out.
_PATIENCE_SECONDS = 10
_PLAIN = {"precision.name": "32-true"}
_LORA = {"lora.rank": 16}
# One needs a policy, one is another's spelling, and one is never meant for speed.
_UNTIMED_PRECISIONS = ("custom", "fp16-mixed", "64-true")


@click.command()
@model_flag
@frameworks_flag
@click.option("--layers", type=click.IntRange(1), default=3, show_default=True, help="How many of its blocks to keep.")
@click.option("--seq-len", type=click.IntRange(2), default=512, show_default=True, help="The tokens in a step.")
@click.option("--only", multiple=True, metavar="NAME", help="A precision or a quantizer. Default: all.")
@json_flag
def precisions(
    model: str, frameworks: tuple[str, ...], layers: int, seq_len: int, only: tuple[str, ...], as_json: bool
) -> None:
    """Time a step in each precision and with each quantizer, on random weights of a model's shape."""
    quieten_libraries()
    options = list(_options())
    if unknown := set(only) - {name for name, _, _ in options}:
        raise UsageError(f"--only {min(unknown)} names no precision or quantizer. `meshwright plugins` lists them.")
    options = [option for option in options if not only or option[0] in ("32-true", *only)]
    tokens = np.random.default_rng(0).integers(_VOCABULARY, size=(1, seq_len), dtype=np.int32)
    batch = Batch(tokens, tokens, np.ones_like(tokens))
    results: list[dict[str, Any]] = [{"name": name, "trains": trains} for name, trains, _ in options]
    with tempfile.TemporaryDirectory() as folder:
        config = {"num_hidden_layers": layers, "vocab_size": _VOCABULARY}
        random = Pretrained(Plan(framework=frameworks[0], model={"from_config": model, "config": config}))
        random.load()
        random.save(folder)
        for framework in frameworks:
            keep_freed_memory(framework)
            plan = Plan(framework=framework, model={"name": folder}, data={"batch_size": 1, "seq_len": seq_len})
            plain_seconds: dict[str, float] = {}
            for result, (name, trains, settings) in zip(results, options, strict=True):
                click.echo(f"Running {name} with {trains} in {framework}", err=True)
                seconds = _step_seconds(plan.replace(settings), batch)
                result[framework] = {
                    "seconds": seconds,
                    "speed_ratio": plain_seconds.setdefault(trains, seconds) / seconds,
                }
    if as_json:
        click.echo(json.dumps({"model": model, "processor": model_name(), "results": results}, indent=2))
    else:
        _print(f"{layers} blocks of {model}, {seq_len} tokens, {model_name()}", frameworks, results)


def _options() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, what trains, and its settings. The first for each that trains is the plain one."""
    yield "32-true", "all weights", _PLAIN
    for name in registry().names("precisions"):
        if name not in ("32-true", *_UNTIMED_PRECISIONS):
            yield name, "all weights", {"precision.name": name}
    yield "int8-training", "all weights", _PLAIN | {"quant.name": "int8-training"}
    yield "32-true", "LoRA", _PLAIN | _LORA
    for name in ("auto", "bf16-mixed"):
        yield name, "LoRA", _LORA | {"precision.name": name}
    for name in registry().names("quantizers"):
        if name != "int8-training":
            yield name, "LoRA", _LORA | {"quant.name": name}


def _step_seconds(plan: Plan, batch: Batch) -> float:
    """The fastest step after the first."""
    with global_settings(plan):
        pretrained = Pretrained(plan)
        engine = Engine.create(pretrained.load(), pretrained.plan)
        seconds: list[float] = []
        while len(seconds) < 2 or (len(seconds) < _STEPS and sum(seconds) < _PATIENCE_SECONDS):
            start = time.perf_counter()
            float(engine.apply(engine.accumulate(batch), 1e-5)["loss"])
            seconds.append(time.perf_counter() - start)
    return min(seconds[1:])


def _print(heading: str, frameworks: tuple[str, ...], results: list[dict[str, Any]]) -> None:
    table = Table("", "trains", box=None, pad_edge=False)
    for framework in frameworks:
        table.add_column(f"{framework}, ms", justify="right")
        table.add_column("x 32-true", justify="right")
    for result in results:
        figures = [result[framework] for framework in frameworks]
        cells = [cell for it in figures for cell in (f"{1000 * it['seconds']:,.0f}", f"{it['speed_ratio']:.2f}")]
        table.add_row(result["name"], result["trains"], *cells)
    console = Console(highlight=False, markup=False, width=120)
    console.print(heading, end="\n\n")
    console.print(table)
