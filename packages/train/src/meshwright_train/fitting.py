"""Chooses the micro-batch and the recomputation that a plan leaves open, so that a step fits the free memory."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from meshwright import Plan, Run
from meshwright.errors import summary
from meshwright.modules import backend
from meshwright.peers import joined
from meshwright.world import World, detect
from meshwright_layers import Pretrained

MICRO_BATCH, REMAT = "data.micro_batch_size", "model.remat"
# For each kind of device, one that the planner knows. Only its memory and its kernels matter here.
_LIKE = {"cpu": "cpu", "cuda": "h100", "tpu": "v5e"}
# The rest is left for the planner's error, the libraries' workspaces and fragmentation.
_USABLE = 0.9
_log = logging.getLogger("meshwright.train")


def open_keys(plan: Plan) -> list[str]:
    """Those of the two that the plan leaves to the command."""
    is_open = {MICRO_BATCH: plan.data.micro_batch_size is None, REMAT: "remat" not in plan.model.model_fields_set}
    return [key for key in is_open if is_open[key]]


def settings_of(plan: Plan, keys: list[str]) -> dict[str, Any]:
    values = {MICRO_BATCH: plan.data.micro_batch_size, REMAT: plan.model.remat}
    return {key: values[key] for key in keys}


def in_words(plan: Plan) -> str:
    recomputation = "" if plan.model.remat == "none" else f', with model.remat = "{plan.model.remat}"'
    return f"{plan.data.micro_batch_size} row(s) at a time{recomputation}"


def fitted(pretrained: Pretrained, run: Run, keys: list[str], recorded: Mapping[str, Any]) -> Plan:
    """The model's plan with the fastest values of these keys that fit. Every process must call it.

    Args:
        pretrained: a model that is not prepared yet. Its plan has the largest micro-batch that is worth taking.
        run: the started run.
        keys: what `open_keys` gave for the user's plan.
        recorded: what an earlier start of this run chose, which is kept if it fits.
    """
    plan = pretrained.plan
    share = -(-plan.data.batch_size // run.batch_shards)
    former = {key: min(value, share) if key == MICRO_BATCH else value for key, value in recorded.items() if key in keys}
    candidates = [plan.replace(former), *_candidates(plan, keys)]
    free = min(joined(run.framework).exchange(_free_bytes(run)))
    forecasts = _forecasts(pretrained, run, candidates) if keys else None
    if forecasts is None:
        return candidates[0]
    needs = [forecast.bytes_per_device["total"] for forecast in forecasts]
    fitting = [place for place, need in enumerate(needs) if need <= _USABLE * free]
    if not fitting:
        best = min(range(len(needs)), key=needs.__getitem__)
    elif fitting[0] == 0:
        best = 0
    else:
        best = min(fitting, key=lambda place: forecasts[place].seconds)
    message = "Computing %s, which should take %.1f GB of the %.1f GB that are free"
    level = logging.INFO if fitting else logging.WARNING
    _log.log(level, message, in_words(candidates[best]), needs[best] / 1e9, free / 1e9)
    return candidates[best]


def _candidates(plan: Plan, keys: list[str]) -> Iterator[Plan]:
    most = plan.data.micro_batch_size
    halves = [most >> times for times in range(most.bit_length())]
    for remat in ("none", "full") if REMAT in keys else [plan.model.remat]:
        for rows in halves if MICRO_BATCH in keys else [most]:
            yield plan.replace({MICRO_BATCH: rows, REMAT: remat})


def _free_bytes(run: Run) -> int:
    """For one device. The processes of a host, and JAX's CPU devices, share its memory."""
    half = backend(run.framework)
    free = half.free_bytes(run.device)
    if half.kind_of(run.device) != "cpu":
        return free
    in_this_process = 1 if run.mesh is None else run.mesh.devices // run.size
    return free // ((detect() or World()).local_size * in_this_process)


def _forecasts(pretrained: Pretrained, run: Run, candidates: list[Plan]) -> list[Any] | None:
    """None without a planner, and for a device or a model that it does not know."""
    plan, half = pretrained.plan, backend(run.framework)
    if plan.section("mesh") is None or (like := _LIKE.get(half.kind_of(run.device))) is None:
        return None
    planning = plan.mesh.planner()
    devices = 1 if run.mesh is None else run.mesh.devices
    hardware = replace(planning.find_hardware(like, devices), linked=devices, has_bf16=half.has_bf16(run.device))
    try:
        planner = planning.Planner(pretrained.outline(has_bf16=hardware.has_bf16), plan, hardware, devices)
        shares = planner.shares()
        return [planner.forecast(shares, it.data.micro_batch_size, it.model.remat) for it in candidates]
    except Exception as error:  # A model of an unusual build may train all the same, and a bad plan is refused later.
        _log.debug("The planner cannot say what fits: %s", summary(error))
        return None
