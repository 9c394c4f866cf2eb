"""`meshwright bench predict`: the rows a second of `predict`, beside transformers' batched `generate`."""

import json
from pathlib import Path
from typing import Any

import click

from meshwright.cli.plan_flags import json_flag
from meshwright_train.bench.flags import frameworks_flag, instruct_model_flag
from meshwright_train.bench.needs import format_versions, require_baselines
from meshwright_train.bench.processes import BASELINE, prepared_config, report_header, run_variants

#: The ways in which transformers batches prompts, with their names in a report.
FORMS = {"padded": "transformers", "sorted": "transformers, by length", "continuous": "transformers, continuous"}
_COUNT = click.IntRange(1)


@click.command()
@instruct_model_flag
@click.option("--data", type=Path, metavar="FILE", required=True, help="Rows of any kind that `predict` takes.")
@frameworks_flag
@click.option("--prompts", type=_COUNT, default=256, show_default=True, help="So many rows, drawn at random.")
@click.option("--max-new-tokens", type=_COUNT, default=256, show_default=True)
@click.option("--rows", type=_COUNT, default=64, show_default=True, help="The batch size of all, in prompts.")
@click.option("--tuned", is_flag=True, help="Also run transformers with the prompts sorted, and with generate_batch.")
@json_flag
def predict(model: str, data: Path, frameworks: tuple[str, ...], tuned: bool, as_json: bool, **settings: Any) -> None:
    """Time greedy answers to a file's rows, beside transformers on left-padded batches. No loading is timed."""
    compare_answering(model, data, frameworks, list(FORMS) if tuned else ["padded"], settings, as_json=as_json)


def compare_answering(
    model: str, data: Path, frameworks: tuple[str, ...], forms: list[str], settings: dict[str, Any], *, as_json: bool
) -> None:
    """Print the speed of each framework, as a ratio to the fastest of these `FORMS` of transformers."""
    require_baselines("torch")
    with prepared_config(model, frameworks, data=str(data.absolute()), **settings) as config:
        variants = {FORMS[form]: config | {"role": BASELINE, "form": form} for form in forms}
        variants |= {f"meshwright, {framework}": config | {"role": framework} for framework in frameworks}
        measurements = run_variants(variants, take_turns=False, load_together=False)

    baseline = min((measurements[FORMS[form]] for form in forms), key=lambda measurement: measurement["seconds"])
    results = []
    for name, measurement in measurements.items():
        pairs = zip(measurement["answers"], baseline["answers"], strict=True)
        figures = {
            "rows_per_second": len(measurement["answers"]) / measurement["seconds"],
            "speed_ratio": baseline["seconds"] / measurement["seconds"],
            "same_answers": sum(answer == baseline_answer for answer, baseline_answer in pairs),
        }
        results.append({"name": name, **figures, "peak_bytes": measurement["peak_bytes"]})
    report = report_header(config) | {"prompts": len(baseline["answers"]), "rows": config["rows"], "results": results}
    click.echo(json.dumps(report, indent=2) if as_json else _format_report(report))


def _format_report(report: dict[str, Any]) -> str:
    lines = [
        f"{report['model']}, {report['dtype']}, {report['prompts']} prompts, {report['rows']} at a time",
        report["hardware"],
        format_versions(report["versions"]),
        "",
        f"{'':<26}  rows/s  x peer  same answers  peak MB",
    ]
    for result in report["results"]:
        speed = f"{result['rows_per_second']:8.2f}{result['speed_ratio']:8.2f}"
        lines.append(f"{result['name']:<26}{speed}{result['same_answers']:14,}{result['peak_bytes'] / 1e6:9,.0f}")
    return "\n".join(lines)
