"""`meshwright quantize`."""

import json
import math
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright_layers import Pretrained
from meshwright_train.finetune.commands import quieten_libraries

_USED = ("model", "quant", "rotary", "seed", "framework", "out")


@click.command()
@plan_flags(None)
@json_flag
def quantize(plan: Plan, as_json: bool) -> None:
    """Write a model with its weights quantized, a tensor at a time, into the new folder --out.

    The format is the plan's [quant], as in --set quant.name=int8, or else nf4.
    """
    if plan.out is None or isinstance(plan.out, str):
        raise UsageError("The quantized model needs a new folder on this machine. Pass its path as --out.")
    if unused := sorted(plan.model_fields_set - set(_USED)):
        click.echo(f"Warning: these parts of the plan have no effect on quantize: {', '.join(unused)}.", err=True)
    quieten_libraries()
    own = {key: getattr(plan, key) for key in ("model", "framework", "rotary", "seed")}
    own |= {"device": "cpu", "precision": {"name": "32-true"}}
    # A run's model folder says how it was quantized in training.
    quant = plan.quant or Pretrained(Plan(**own)).plan.quant
    section = quant.model_dump(exclude={"train"}) if quant else {"name": "nf4"}
    section["name"] = section["name"].removesuffix("-training")  # What trained with rounding is now rounded for good.
    written = Pretrained(Plan(quant=section, **own)).save_quantized(plan.out)

    tensors = written.tensors
    errors = {each.name: _relative(each.squared_error, each.squared_norm) for each in tensors}
    report: dict[str, Any] = {
        "model": str(plan.out),
        "format": section["name"],
        "loads_in_transformers": written.why_ours is None,
        "bytes_before": written.bytes_before,
        "bytes_after": written.bytes_after,
        "bits_per_weight": 8 * sum(each.bytes for each in tensors) / sum(each.weights for each in tensors),
        "relative_error": _relative(
            sum(each.squared_error for each in tensors), sum(each.squared_norm for each in tensors)
        ),
        "relative_errors": errors,
    }
    if as_json:
        click.echo(json.dumps(report))
        return
    worst = max(errors, key=errors.__getitem__)
    click.echo(
        f"{len(tensors)} weights are now {report['format']}, at {report['bits_per_weight']:.2f} bits a number.\n"
        f"Size: {written.bytes_before / 1e6:,.1f} MB before, {written.bytes_after / 1e6:,.1f} MB after\n"
        f"Error, as a share of the norm: {report['relative_error']:.2%}, and at most {errors[worst]:.2%} in {worst}\n"
        f"The model is in {plan.out}"
    )
    click.echo(
        f"It loads only in Meshwright: {written.why_ours}."
        if written.why_ours
        else "It also loads in transformers, with bitsandbytes."
    )


def _relative(squared_error: float, squared_norm: float) -> float:
    return math.sqrt(squared_error / squared_norm) if squared_norm else 0.0
