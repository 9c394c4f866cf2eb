"""`meshwright plan`: an estimate of the memory that training needs on each device."""

import gc
import json
from dataclasses import asdict, replace
from typing import Any

import click

from meshwright import Plan, UsageError
from meshwright.accelerators.topologies import Topology, compile_offline
from meshwright.cli.plan_flags import json_flag, plan_flags
from meshwright.installing import needs_package
from meshwright.runtime.starting import MeshSection
from meshwright_layers import Pretrained
from meshwright_train.finetune import half_precision
from meshwright_train.finetune.commands import quieten_libraries
from meshwright_train.finetune.commands.forecasts import print_forecast
from meshwright_train.finetune.compiling import compiler_report
from meshwright_train.finetune.data.batches import padded_length
from meshwright_train.finetune.defaults import choose_micro_batch_size, choose_seq_len
from meshwright_train.finetune.engine import global_settings
from meshwright_train.finetune.fitting import MICRO_BATCH, PRECISION
from meshwright_train.finetune.images import ImageMemory, sample_images
from meshwright_train.finetune.job import check_trainable
from meshwright_train.finetune.other_models import (
    consults_other_weights,
    open_reward_models,
    open_teacher,
    other_weight_bytes,
)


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
@click.option(
    "--search", is_flag=True, help="Rank the meshes, micro-batch sizes and gradient checkpointing policies that fit."
)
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
    """Estimate the memory that training needs on each device, and whether it fits. No weights are read.

    For a vision-language model, the first rows of the data show whether there are images, and how large.
    """
    topology = Topology.parse(hardware, slices) if ":" in hardware else None
    if topology is None and (compiles or slices > 1):
        flag = "--compile" if compiles else "--slices"
        raise UsageError(f"{flag} needs a TPU topology, such as --hardware v5e:4x4.")
    if topology and devices not in (None, topology.devices):
        raise UsageError(f"{slices} x {topology} has {topology.devices} devices, and not {devices}. Remove --devices.")
    if compiles:
        compile_offline()
    quieten_libraries()
    memory_bytes = None if memory is None else memory * 1e9
    gc.disable()  # Most of the time goes to importing the framework, and a quarter of that to collecting.
    try:
        report = forecast(plan, devices, topology or hardware, memory_bytes, search=search, compiles=compiles)
    finally:
        gc.enable()
    if as_json:
        click.echo(json.dumps(report))
    else:
        print_forecast(report)


def forecast(
    plan: Plan,
    devices: int | None,
    hardware: str | Topology,
    memory: float | None = None,
    *,
    search: bool = False,
    compiles: bool = False,
) -> dict[str, Any]:
    """The report of `meshwright plan`, as its JSON value.

    Args:
        plan: The user's plan.
        devices: How many devices there are in all. None takes `executor.workers`, and a topology has its own count.
        hardware: A device's name, or a TPU topology.
        memory: A device's bytes, if they are not the usual ones.
        search: Whether to rank all settings, and to report on the best.
        compiles: Whether to compile the step too, if the hardware is a topology.
    """
    mesh: MeshSection | None = plan.section("mesh")
    if mesh is None:
        raise UsageError(needs_package("`meshwright plan`", "sharding"))
    planning = mesh.planner()
    if isinstance(hardware, Topology):
        devices = hardware.devices
        device = planning.find_hardware(hardware.generation, devices, memory)
        device = replace(device, linked=devices // hardware.slices)
    else:
        devices = devices or getattr(plan.section("executor"), "workers", 1)
        device = planning.find_hardware(hardware, devices, memory)

    pretrained = Pretrained(_plan_for_device(plan, device))
    pixel_values, image_length = sample_images(pretrained)
    seq_len = choose_seq_len(plan.data.seq_len, pretrained)
    if plan.data.seq_len is None:
        seq_len = padded_length(image_length, seq_len, pretrained.context or 2 * image_length)
    plan = pretrained.plan.replace({"data.seq_len": seq_len})
    check_trainable(plan)
    if compiles and plan.objective.name != "sft":
        raise UsageError(f"--compile knows only the step of sft, and not that of {plan.objective.name}. Remove it.")
    if plan.objective.output == "scores":  # The labels are in the data, and so few that their count hardly matters.
        pretrained.use_score_head(pretrained.labels or ["score"])
    with global_settings(plan):
        other_bytes = _other_bytes(pretrained, device, devices)
        device = replace(device, memory=device.memory - other_bytes)
        planner = planning.Planner(pretrained.outline(has_bf16=device.has_bf16), plan, device, devices)

    def with_images(forecast: Any) -> Any:
        if not pixel_values:
            return forecast
        compute_dtype = plan.precision.policy(has_bf16=device.has_bf16).compute
        forecast = ImageMemory.of(pretrained, pixel_values).added_to(forecast, compute_dtype)
        return replace(forecast, fits=forecast.bytes_per_device["total"] <= device.memory)

    extras: dict[str, Any] = {}
    if search:
        ranked = list(map(with_images, planner.search()))
        ranked.sort(key=lambda forecast: 0 if forecast.fits else forecast.bytes_per_device["total"])
        if not ranked:
            raise UsageError(
                f"No mesh of {devices} devices works for this model and plan. Without --search, it says why."
            )
        extras["candidates"] = [asdict(candidate) for candidate in ranked if candidate.fits]
        plan = plan.replace(ranked[0].settings)
    shares = planner.shares(plan)
    on_cpu = device.kind == "cpu"
    micro_batch_size = choose_micro_batch_size(
        plan, shares.batch_shards, shares.length_shards, on_cpu=on_cpu, stages=shares.sizes["pp"]
    )
    if compiles and isinstance(hardware, Topology):
        extras["compiled"] = compiler_report(plan.replace({MICRO_BATCH: micro_batch_size}), hardware)
    prediction = asdict(with_images(planner.forecast(shares, micro_batch_size, plan.model.remat)))
    if other_bytes:
        name = "other_weights" if plan.objective.example == "prompt" else "teacher"
        for memory_use in (each["bytes_per_device"] for each in (prediction, *extras.get("candidates", ()))):
            memory_use |= {name: other_bytes, "total": memory_use.pop("total") + other_bytes}
    return {
        "model": plan.model.origin,
        "framework": plan.framework,
        "hardware": device.name,
        "devices": devices,
        "memory_bytes": round(device.memory + other_bytes),
        "seq_len": plan.data.seq_len,
        "batch_size": plan.data.batch_size,
        "batch_shards": shares.batch_shards,
        **prediction,
        "parameters": planner.splits(shares),
        **extras,
    }


def _other_bytes(pretrained: Pretrained, device: Any, devices: int) -> int:
    plan = pretrained.plan
    if not consults_other_weights(plan):
        return 0
    teacher = open_teacher(plan, pretrained)
    others = [teacher] if teacher else open_reward_models(plan).values()
    return other_weight_bytes(pretrained, others, plan.mesh.lay_out(plan, devices).sizes, has_bf16=device.has_bf16)


def _plan_for_device(plan: Plan, device: Any) -> Plan:
    """With the precision and the framework that training would take on the planner's device, but for this CPU."""
    if device.kind == "tpu" and plan.framework == "torch":
        raise UsageError(f'PyTorch does not run on a {device.name} here. Set framework = "jax".')
    if half_precision.is_auto(plan) and half_precision.prefers_f16(device.kind, has_bf16=device.has_bf16):
        plan = plan.replace({PRECISION: half_precision.F16_MIXED})
    settings = {"device": "cpu"}
    if device.kind == "tpu":
        settings["framework"] = "jax"
    return plan.replace(settings)
