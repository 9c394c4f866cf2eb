"""`meshwright quantize`: writes a model with quantized weights."""

import json
import math
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_layers import Pretrained
from meshwright_train.finetune.commands import quieten_libraries

_USED_SECTIONS = ("model", "quant", "rotary", "seed", "framework", "out")


@click.command()
@plan_flags(None)
@json_flag
def quantize(plan: Plan, as_json: bool) -> None:
    """Write a model with its weights quantized, a tensor at a time, into the new folder --out.

    The format is the plan's [quant], as in --set quant.name=int8, or else nf4.
    """
    if plan.out is None or isinstance(plan.out, str):
        raise UsageError("The quantized model needs a new folder on this machine. Pass its path as --out.")
    if unused := sorted(plan.model_fields_set - set(_USED_SECTIONS)):
        click.echo(f"Warning: these parts of the plan have no effect on quantize: {', '.join(unused)}.", err=True)
    quieten_libraries()
    sections = {key: getattr(plan, key) for key in ("model", "framework", "rotary", "seed")}
    sections |= {"device": "cpu", "precision": {"name": "32-true"}}
    quant = _quant_section(plan, sections)
    written = Pretrained(Plan(quant=quant, **sections)).save_quantized(plan.out)

    tensors = written.tensors
    total_bytes = sum(tensor.bytes for tensor in tensors)
    total_weights = sum(tensor.weights for tensor in tensors)
    squared_error = sum(tensor.squared_error for tensor in tensors)
    squared_norm = sum(tensor.squared_norm for tensor in tensors)
    errors = {tensor.name: _relative_error(tensor.squared_error, tensor.squared_norm) for tensor in tensors}
    report = {
        "model": str(plan.out),
        "format": quant["name"],
        "loads_in_transformers": written.why_not_bitsandbytes is None,
        "bytes_before": written.bytes_before,
        "bytes_after": written.bytes_after,
        "bits_per_weight": 8 * total_bytes / total_weights,
        "relative_error": _relative_error(squared_error, squared_norm),
        "relative_errors": errors,
    }
    if as_json:
        click.echo(json.dumps(report))
        return
    worst = max(errors, key=lambda name: errors[name])
    click.echo(
        f"{len(tensors)} weights are now {report['format']}, at {report['bits_per_weight']:.2f} bits a number.\n"
        f"Size: {written.bytes_before / 1e6:,.1f} MB before, {written.bytes_after / 1e6:,.1f} MB after\n"
        f"Error, as a share of the norm: {report['relative_error']:.2%}, and at most {errors[worst]:.2%} in {worst}\n"
        f"The model is in {plan.out}"
    )
    if written.why_not_bitsandbytes:
        click.echo(f"It loads only in Meshwright: {written.why_not_bitsandbytes}.")
    else:
        click.echo("It also loads in transformers, with bitsandbytes.")


def _quant_section(plan: Plan, other_sections: dict[str, Any]) -> dict[str, Any]:
    """The plan's [quant], or else the one that a run's model folder was trained with, or else NF4."""
    quant = plan.quant or Pretrained(Plan(**other_sections)).plan.quant
    if not quant:
        return {"name": "nf4"}
    section: dict[str, Any] = quant.model_dump(exclude={"train"})
    section["name"] = section["name"].removesuffix("-training")  # What trained with rounding is now rounded for good.
    return section


def _relative_error(squared_error: float, squared_norm: float) -> float:
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
