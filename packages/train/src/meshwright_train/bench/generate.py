"""`meshwright bench generate`: greedy decoding, with each contender in a fresh process."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path
from typing import Any

import click

from meshwright import MeshwrightError, UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, model_flag, profile_flag, together_flag, turns_flag
from meshwright_train.bench.needs import require_peers
from meshwright_train.bench.processes import circumstances, race, set_up
from meshwright_train.bench.profiles import as_text

PROMPT = 32


@click.command()
@model_flag
@frameworks_flag
@click.option("--tokens", type=click.IntRange(2), default=64, show_default=True, help="New tokens in an answer.")
@click.option("--rows", type=click.IntRange(1), default=1, show_default=True, help="Prompts that are answered at once.")
@click.option("--dense", is_flag=True, help="Leave the weights unquantized.")
@click.option(
    "--gguf", type=click.Path(exists=True, dir_okay=False, path_type=Path), help="The same model, for llama-bench."
)
@turns_flag
@together_flag
@profile_flag
@json_flag
def generate(
    model: str,
    frameworks: tuple[str, ...],
    tokens: int,
    rows: int,
    dense: bool,
    gguf: Path | None,
    take_turns: bool,
    load_together: bool,
    profile: bool,
    as_json: bool,
) -> None:
    """Time greedy decoding in NF4 beside transformers + bitsandbytes, and with --gguf beside llama.cpp."""
    require_peers("torch", "bitsandbytes")
    if gguf and not shutil.which("llama-bench"):
        raise UsageError("--gguf needs llama.cpp's llama-bench on the PATH. conda-forge has it, as llama.cpp.")
    if gguf and rows > 1:
        raise UsageError("llama-bench decodes one row. Remove --gguf or --rows.")
    results: list[dict[str, Any]] = []
    sizes = {"rows": rows, "seq_len": PROMPT, "new": tokens}
    with set_up(model, frameworks, nf4=not dense, lora=False, profile=profile, **sizes) as work:
        roles = {"transformers" if dense else "transformers + bitsandbytes": "peer"}
        roles |= {f"meshwright, {name}": name for name in frameworks}
        contenders = {name: work | {"role": role} for name, role in roles.items()}
        for name, found in race(contenders, take_turns, load_together).items():
            rate = rows * (tokens - 1) / statistics.median(found["seconds"][1:])
            results.append({"name": name, "tokens_per_second": rate, **found})
    results += [_llama(gguf, tokens, work["threads"])] if gguf else []
    for result in results:
        result["speed_ratio"] = result["tokens_per_second"] / results[0]["tokens_per_second"]
    report = circumstances(work, "bitsandbytes") | {"rows": rows, "dense": dense, "results": results}
    click.echo(json.dumps(report, indent=2) if as_json else _text(report))


def _llama(gguf: Path, tokens: int, threads: int) -> dict[str, Any]:
    flags = "-m", gguf.resolve(), "-p", 0, "-d", PROMPT, "-n", tokens, "-t", threads, "-o", "json"
    done = subprocess.run(["llama-bench", *map(str, flags)], capture_output=True, text=True, check=False)
    if done.returncode:
        raise MeshwrightError(f"llama-bench failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    (found,) = json.loads(done.stdout)
    return {"name": f"llama.cpp, {found['model_type']}", "tokens_per_second": statistics.median(found["samples_ts"])}


def _text(report: dict[str, Any]) -> str:
    weights = report["dtype"] if report["dense"] else f"NF4, {report['dtype']}"
    lines = [f"{report['model']}, {weights}, {report['rows']} row(s) after {PROMPT} tokens, on {report['hardware']}"]
    lines += [", ".join(map(" ".join, report["versions"].items())), "", f"{'':<32}tokens/s  x peer  same tokens"]
    for it in report["results"]:
        same = sum(a == b for a, b in zip(it.get("tokens", ()), report["results"][0]["tokens"], strict=False))
        lines.append(f"{it['name']:<32}{it['tokens_per_second']:8.1f}{it['speed_ratio']:8.2f}{same or '':>13}")
    lines += [f"\nAn answer of {it['name']}:\n{as_text(it['kernels'])}" for it in report["results"] if "kernels" in it]
    return "\n".join(lines)
