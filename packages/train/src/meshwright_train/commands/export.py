"""`meshwright export`."""

import json
from pathlib import Path
from typing import Any, Literal

import click

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag
from meshwright_layers import Pretrained
from meshwright_train.commands import quieten_libraries

_DTYPES = {"float32": "float32", "f32": "float32", "fp32": "float32", "bfloat16": "bfloat16", "bf16": "bfloat16"}
_DTYPES |= {"float16": "float16", "f16": "float16", "fp16": "float16"}


@click.command()
@click.argument("run_dir", type=Path)
@click.option(
    "--to", type=click.Choice(["merged"]), required=True, expose_value=False, help="A plain Hugging Face model."
)
@click.option("--out", type=Path, metavar="DIR", required=True, help="A new folder for the result.")
@click.option(
    "--base",
    type=click.Choice(["trained", "original"]),
    default="trained",
    show_default=True,
    help="The base as the adapter saw it, quantized if it was, or as it was published.",
)
@click.option(
    "--dtype",
    type=click.Choice(list(_DTYPES)),
    metavar="DTYPE",
    default="float32",
    show_default=True,
    help="Or bfloat16, or float16.",
)
@json_flag
def export(run_dir: Path, out: Path, base: Literal["trained", "original"], dtype: str, as_json: bool) -> None:
    """Write the model of a finished run with its adapter merged in, a tensor at a time."""
    quieten_libraries()
    model: dict[str, Any] = {"name": run_dir / "model"}
    if not model["name"].is_dir():
        if not any((run_dir / name).is_file() for name in ("adapter_config.json", "config.json")):
            raise UsageError(f"{run_dir} holds no trained model. Name the --out folder of a run that has finished.")
        model["name"] = run_dir
    elif (run_dir / "plan.json").is_file():
        trained = Plan.load(run_dir / "plan.json").model
        model |= {key: getattr(trained, key) for key in ("cache_dir", "offline", "trust_remote_code")}
    Pretrained(Plan(model=model, device="cpu", precision={"name": "32-true"})).export_merged(
        out, base=base, dtype=_DTYPES[dtype]
    )
    click.echo(json.dumps({"model": str(out.absolute())}) if as_json else f"The merged model is in {out}")
