"""`meshwright plan`."""

import gc
import json
from dataclasses import asdict, replace
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.accelerators.topologies import Topology, compile_offline
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.installing import needs_package
from meshwright_layers import Pretrained
from meshwright_train.finetune import compiling, half_precision
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.commands.forecasts import print_forecast
from meshwright_train.finetune.engine import global_settings
from meshwright_train.finetune.fitting import PRECISION
from meshwright_train.finetune.job import check_trainable, choose_micro_batch, choose_seq_len


@click.command("plan")
@plan_flags("data.train", uses_out=False)
@click.option(
    "--devices", type=click.IntRange(1, 2**20), metavar="N", help="Devices in all. Default: executor.workers."
)
@click.option(
    "--hardware",
    default="cpu",
    metavar="NAME",
    help="h100, a100, rtx4090, v5e and so on, or a TPU topology such as v5e:4x4. Default: this CPU.",
)
@click.option("--slices", type=click.IntRange(1, 256), default=1, metavar="N", help="Slices of that TPU topology.")
@click.option(
    "--memory", type=click.FloatRange(0, 1e6, min_open=True), metavar="GB", help="A device's memory, if not the usual."
)
@click.option("--search", is_flag=True, help="Rank the meshes, micro-batches and recomputation policies that fit.")
@click.option("--compile", "compiles", is_flag=True, help="Also compile the step for that topology. It needs no TPU.")
@json_flag
def plan_command(
    plan: Plan,
    devices: int | None,
    hardware: str,
    slices: int,
    memory: float | None,
    search: bool,
    compiles: bool,
    as_json: bool,
) -> None:
    """Say what training needs of each device, and whether it fits. Only the model's config is read."""
    topology = Topology.parse(hardware, slices) if ":" in hardware else None
    if topology is None and (compiles or slices > 1):
        raise UsageError(f"--{'compile' if compiles else 'slices'} needs a TPU topology, such as --hardware v5e:4x4.")
    if topology and devices not in (None, topology.devices):
        raise UsageError(f"{slices} x {topology} has {topology.devices} devices, and not {devices}. Remove --devices.")
    if compiles:
        compile_offline()
    quieten_libraries()
    gc.disable()  # Most of the time goes to importing the framework, and a quarter of that to collecting.
    try:
        found = forecast(plan, devices, topology or hardware, memory and memory * 1e9, search=search, compiles=compiles)
    finally:
        gc.enable()
    if as_json:
        click.echo(json.dumps(found))
    else:
        print_forecast(found)


def forecast(
    plan: Plan,
    devices: int | None,
    hardware: str | Topology,
    memory: float | None = None,
    *,
    search: bool = False,
    compiles: bool = False,
) -> dict[str, Any]:
    if plan.section("mesh") is None:
        raise UsageError(needs_package("`meshwright plan`", "sharding"))
    devices = devices or getattr(plan.section("executor"), "workers", 1)
    planning = plan.mesh.planner()
    if isinstance(hardware, Topology):
        devices = hardware.devices
        device = planning.find_hardware(hardware.generation, hardware.devices, memory)
        device = replace(device, linked=hardware.devices // hardware.slices)
    else:
        device = planning.find_hardware(hardware, devices, memory)
    if device.kind == "tpu" and plan.framework == "torch":
        raise UsageError(f'PyTorch does not run on a {device.name} here. Set framework = "jax".')
    if half_precision.is_open(plan) and half_precision.suits(device.kind, has_bf16=device.has_bf16):
        plan = plan.replace({PRECISION: half_precision.IN_F16})
    pretrained = Pretrained(plan.replace({"device": "cpu"} | ({"framework": "jax"} if device.kind == "tpu" else {})))
    plan = pretrained.plan.replace({"data.seq_len": choose_seq_len(plan.data.seq_len, pretrained)})
    check_trainable(plan)
    with global_settings(plan):
        planner = planning.Planner(pretrained.outline(has_bf16=device.has_bf16), plan, device, devices)
    found: dict[str, Any] = {}
    if search:
        if not (ranked := planner.search()):
            raise UsageError(
                f"No mesh of {devices} devices works for this model and plan. Without --search, it says why."
            )
        found["candidates"] = [asdict(item) for item in ranked if item.fits]
        plan = plan.replace(ranked[0].settings)
    shares = planner.shares(plan)
    micro_batch = choose_micro_batch(plan, shares.batch_shards, shares.length_shards, on_cpu=device.kind == "cpu")
    if compiles and isinstance(hardware, Topology):
        found["compiled"] = compiling.report(plan.replace({"data.micro_batch_size": micro_batch}), hardware)
    run = {
        "model": plan.model.origin,
        "framework": plan.framework,
        "hardware": device.name,
        "devices": devices,
        "memory_bytes": round(device.memory),
    }
    run |= {"seq_len": plan.data.seq_len, "batch_size": plan.data.batch_size, "batch_shards": shares.batch_shards}
    return (
        run
        | asdict(planner.forecast(shares, micro_batch, plan.model.remat))
        | {"parameters": planner.splits(shares)}
        | found
    )
