"""`meshwright bench generate`: the speed of greedy decoding, with each variant in a new process."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

import click

from meshwright import MeshwrightError, UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, load_together_flag, model_flag, profile_flag, take_turns_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.predict import compare_answering
from meshwright_train.bench.processes import BASELINE, prepared_config, report_header, run_variants
from meshwright_train.bench.profiles import format_profile

_PROMPT_TOKENS = 32
_MIXED_PROMPTS = 256
_LLAMA_BENCH = "llama-batched-bench"
_LLAMA_ROUNDS = 5


@click.command()
@model_flag
@frameworks_flag
@click.option(
    "--tokens", type=click.IntRange(2), help="New tokens in an answer. Default: 64, or with --data up to 256."
)
@click.option("--rows", type=click.IntRange(1), help="The batch size, in prompts. Default: 1, or with --data 64.")
@click.option("--data", type=Path, metavar="FILE", help="Answer 256 of its rows instead, with unquantized weights.")
@click.option("--dense", is_flag=True, help="Leave the weights unquantized.")
@click.option(
    "--gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The same model, for llama.cpp."
)
@take_turns_flag
@load_together_flag
@profile_flag
@json_flag
def generate(
    model: str,
    frameworks: tuple[str, ...],
    tokens: int | None,
    rows: int | None,
    data: Path | None,
    dense: bool,
    gguf: Path | None,
    take_turns: bool,
    load_together: bool,
    profile: bool,
    as_json: bool,
) -> None:
    """Time greedy decoding in NF4 beside transformers + bitsandbytes, and with --gguf beside llama.cpp.

    With --data, the prompts and answers are of mixed lengths, and the peer is transformers' fastest batched form.
    """
    if data is not None:
        if gguf or take_turns or load_together or profile:
            raise UsageError("--data times one pass of each stack, and takes no --gguf, --profile or turns. Remove it.")
        settings = {"prompts": _MIXED_PROMPTS, "max_new_tokens": tokens or 256, "rows": rows or 64}
        compare_answering(model, data, frameworks, ["sorted", "continuous"], settings, as_json=as_json)
        return
    require_baselines("torch", "bitsandbytes")
    if gguf and not shutil.which(_LLAMA_BENCH):
        raise UsageError(f"--gguf needs llama.cpp's {_LLAMA_BENCH} on the PATH. Build it for this processor.")
    tokens = tokens or 64
    rows = rows or 1
    sizes = {"rows": rows, "seq_len": _PROMPT_TOKENS, "new_tokens": tokens}
    with prepared_config(model, frameworks, nf4=not dense, lora=False, profile=profile, **sizes) as config:
        baseline_name = "transformers" if dense else "transformers + bitsandbytes"
        variants = {baseline_name: config | {"role": BASELINE}}
        variants |= {f"meshwright, {framework}": config | {"role": framework} for framework in frameworks}
        measurements = run_variants(variants, take_turns, load_together)

    results: list[dict[str, Any]] = []
    for name, measurement in measurements.items():
        # The clock starts at the first token, and the first round warms up.
        throughput = rows * (tokens - 1) / statistics.median(measurement["seconds"][1:])
        results.append({"name": name, "tokens_per_second": throughput, **measurement})
    if gguf:
        results.append(_run_llama_bench(gguf, rows, tokens, config["threads"]))
    for result in results:
        result["speed_ratio"] = result["tokens_per_second"] / results[0]["tokens_per_second"]
    report = report_header(config, "bitsandbytes") | {"rows": rows, "dense": dense, "results": results}
    click.echo(json.dumps(report, indent=2) if as_json else _format_report(report))


def _run_llama_bench(gguf: Path, rows: int, tokens: int, threads: int) -> dict[str, Any]:
    sizes = ("-npp", _PROMPT_TOKENS, "-ntg", tokens, "-npl", ",".join([str(rows)] * _LLAMA_ROUNDS))
    context = rows * (_PROMPT_TOKENS + tokens)
    flags = ("-m", gguf.resolve(), *sizes, "-c", context, "-t", threads, "--output-format", "jsonl")
    process = subprocess.run([_LLAMA_BENCH, *map(str, flags)], capture_output=True, text=True, check=False)
    rates = [json.loads(line)["speed_tg"] for line in process.stdout.splitlines() if line.startswith("{")]
    if process.returncode or not rates:
        raise MeshwrightError(f"{_LLAMA_BENCH} failed with status {process.returncode}:\n{process.stderr[-3000:]}")
    return {"name": f"llama.cpp, {gguf.name}", "tokens_per_second": statistics.median(rates)}


def _format_report(report: dict[str, Any]) -> str:
    weights = report["dtype"] if report["dense"] else f"NF4, {report['dtype']}"
    batch = f"{report['rows']} row(s) after {_PROMPT_TOKENS} tokens"
    lines = [
        f"{report['model']}, {weights}, {batch}, on {report['hardware']}",
        format_versions(report["versions"]),
        "",
        f"{'':<32}tokens/s  x peer  same tokens",
    ]
    results = report["results"]
    for result in results:
        pairs = zip(result.get("tokens", ()), results[0]["tokens"], strict=False)
        same = sum(token == baseline_token for token, baseline_token in pairs)
        lines.append(
            f"{result['name']:<32}{result['tokens_per_second']:8.1f}{result['speed_ratio']:8.2f}{same or '':>13}"
        )
    for result in results:
        if "kernels" in result:
            lines.append(f"\nAn answer of {result['name']}:\n{format_profile(result['kernels'])}")
    return "\n".join(lines)
