"""`meshwright bench grpo`: the samples a second and the memory of GRPO with LoRA, beside TRL."""

import json
from pathlib import Path
from typing import Any

import click

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, instruct_model_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import BASELINE, prepared_config, report_header, run_variants

_COUNT = click.IntRange(1)


@click.command()
@instruct_model_flag
@click.option("--data", type=Path, metavar="FILE", required=True, help="Problems whose answers end in a number.")
@frameworks_flag
@click.option("--steps", type=_COUNT, default=2, show_default=True)
@click.option("--rows", type=_COUNT, default=8, show_default=True, help="The batch size, in prompts.")
@click.option("--samples", type=click.IntRange(2), default=8, show_default=True, help="Answers to each prompt.")
@click.option("--max-new-tokens", type=_COUNT, default=256, show_default=True)
@click.option("--every-group", is_flag=True, help="Also run Meshwright with a reward under which no group is skipped.")
@click.option("--tuned", is_flag=True, help="Also run TRL without gradient checkpointing.")
@json_flag
def grpo(
    model: str, data: Path, frameworks: tuple[str, ...], every_group: bool, tuned: bool, as_json: bool, **settings: Any
) -> None:
    """Time whole steps of GRPO (LoRA of rank 16 on every linear layer) beside TRL. The right final number earns 1."""
    require_baselines("torch", "peft", "trl")
    with prepared_config(model, frameworks, data=str(data.absolute()), **settings) as config:
        variants = {"TRL": config | {"role": BASELINE}}
        if tuned:
            variants["  no recomputation"] = variants["TRL"] | {"tuned": True}
        for framework in frameworks:
            variants[f"meshwright, {framework}"] = config | {"role": framework}
            if every_group:
                variants[f"  every group, {framework}"] = config | {"role": framework, "every_group": True}
        measurements = run_variants(variants, take_turns=False, load_together=False)

    baseline = measurements["TRL"]
    sample_count = config["steps"] * config["rows"] * config["samples"]
    results = []
    for name, measurement in measurements.items():
        figures = {
            "samples_per_second": sample_count / sum(measurement["seconds"]),
            "speed_ratio": sum(baseline["seconds"]) / sum(measurement["seconds"]),
            "memory_ratio": measurement["peak_bytes"] / baseline["peak_bytes"],
        }
        results.append({"name": name, **figures, **measurement})
    report = report_header(config, "peft", "trl") | settings | {"results": results}
    click.echo(json.dumps(report, indent=2) if as_json else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    batch = f"{report['rows']} prompts with {report['samples']} samples of up to {report['max_new_tokens']} tokens"
    lines = [
        f"{report['model']}, GRPO, LoRA rank 16, {report['dtype']}, {report['steps']} steps of {batch}",
        report["hardware"],
        format_versions(report["versions"]),
        "",
        f"{'':<22}samples/s  x peer  peak MB  x peer  answer length  equal groups  seconds of each step",
    ]
    for result in report["results"]:
        speed = f"{result['samples_per_second']:9.3f}{result['speed_ratio']:8.2f}"
        memory = f"{result['peak_bytes'] / 1e6:9,.0f}{result['memory_ratio']:8.2f}"
        work = f"{result['answer_length']:15.0f}{result['equal_groups']:14.0%}"
        seconds = " ".join(f"{seconds:.1f}" for seconds in result["seconds"])
        lines.append(f"{result['name']:<22}{speed}{memory}{work}  {seconds}")
    return "\n".join(lines)
