"""Chooses the mesh, micro-batch and recomputation that a plan leaves open, so that a step fits the free memory."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import itemgetter
from typing import Any

from meshwright import Plan, Run, start
from meshwright.accelerators import accelerator_of
from meshwright.errors import summary
from meshwright.modules import backend
from meshwright.runtime.process_group import current_group
from meshwright.world import World, detect
from meshwright_layers import Pretrained
from meshwright_train.finetune.allocator import return_large_blocks

MICRO_BATCH = "data.micro_batch_size"
REMAT = "model.remat"
MESH = "mesh"
PRECISION = "precision.name"
# The rest is left for the planner's error, the libraries' workspaces and fragmentation.
_USABLE = 0.9
# Several processes cannot step down, so weights are copied, and not sharded, only with room to spare.
_USABLE_FOR_COPIES = 0.8
# How many times a step's activations glibc may leave unused, while it keeps what is freed.
_HOLES = 4
_SHARDED = "fsdp:-1"
_log = logging.getLogger("meshwright.train")


def open_keys(plan: Plan, run: Run | None) -> list[str]:
    """Those of the three that the plan leaves to the command. A key of [sharding] is meant for the usual mesh."""
    has_mesh = run is not None and run.mesh is not None
    is_open = {
        MICRO_BATCH: plan.data.micro_batch_size is None,
        REMAT: "remat" not in plan.model.model_fields_set,
        MESH: has_mesh and not (plan.mesh.model_fields_set or plan.sharding.changed()),
    }
    return [key for key in is_open if is_open[key]]


def settings_of(plan: Plan, keys: list[str]) -> dict[str, Any]:
    values = {MICRO_BATCH: plan.data.micro_batch_size, REMAT: plan.model.remat}
    if MESH in keys:
        values[MESH] = f"dp:-1,fsdp:{plan.mesh.fsdp}" if plan.mesh.dp == -1 else _SHARDED
    if PRECISION in keys:
        values[PRECISION] = plan.precision.name
    return {key: values[key] for key in keys}


def in_words(plan: Plan) -> str:
    recomputation = "" if plan.model.remat == "none" else f', with model.remat = "{plan.model.remat}"'
    return f"{plan.data.micro_batch_size} row(s) at a time{recomputation}"


def fitted(pretrained: Pretrained, run: Run, keys: list[str], recorded: Mapping[str, Any], widest: int) -> Plan:
    """The model's plan with the fastest values of these keys that fit. Every process must call it.

    Args:
        pretrained: a model that is not prepared yet. Its plan has the largest micro-batch that is worth taking.
        run: the started run.
        keys: what `open_keys` gave for the user's plan.
        recorded: what an earlier start of this run chose, which is kept if it fits.
        widest: the length of the longest row, which must fit too.
    """
    plan = pretrained.plan
    if not keys:
        return plan
    peers = current_group(run.framework)
    devices = _devices(run)
    free = min(peers.exchange(_free_bytes(run)))
    linked = min(peers.exchange(devices if _kind(run) == "tpu" else _devices_of_a_host(run)))
    meshes = _meshes(devices, linked) if MESH in keys else [{}]
    share = -(-plan.data.batch_size // run.batch_shards)
    former = {key: min(value, share) if key == MICRO_BATCH else value for key, value in recorded.items() if key in keys}
    former_mesh = {MESH: former.pop(MESH, None)}
    # These are taken if any fits: what was recorded, and else the largest micro-batch with no recomputation.
    preferred = [plan.replace(former | mesh) for mesh in ([former_mesh] if former_mesh in meshes else meshes)]
    candidates = preferred + [it for mesh in meshes for it in _candidates(plan.replace(mesh), keys)]
    forecasts = _forecasts(pretrained, run, candidates, linked, widest)
    best = 0 if forecasts is None else _best(candidates, forecasts, len(preferred), free, keys)
    best = int(run.broadcast(best))
    if forecasts is not None and _kind(run) == "cpu":
        needs = forecasts[best].bytes_per_device
        if needs["total"] + _HOLES * needs["activations"] > free:
            return_large_blocks()
    return candidates[best]


def restarted(run: Run, plan: Plan) -> Run:
    """A run of the same processes on this plan's mesh. It ends when the `with` block of the given one does."""
    if plan.mesh.lay_out(plan, run.mesh.devices).sizes == run.mesh.sizes:
        return run
    run.close()
    return run.closing.enter_context(start(plan))


def _best(candidates: list[Plan], forecasts: list[Any], preferred: int, free: int, keys: list[str]) -> int:
    """The place of the fastest that fits, or else of the smallest. The first `preferred` come before the others."""
    needs = [forecast.bytes_per_device["total"] for forecast in forecasts]
    usable = [_USABLE_FOR_COPIES if MESH in keys and it.mesh.dp == -1 else _USABLE for it in candidates]
    fitting = [place for place, need in enumerate(needs) if need <= usable[place] * free]
    if fitting:
        best = min(fitting, key=lambda place: (place >= preferred, forecasts[place].seconds))
    else:
        best = min(range(len(needs)), key=needs.__getitem__)
    message = "Computing %s, which should take %.1f GB of the %.1f GB that are free"
    level = logging.INFO if fitting else logging.WARNING
    _log.log(level, message, in_words(candidates[best]), needs[best] / 1e9, free / 1e9)
    return best


def _meshes(devices: int, linked: int) -> list[dict[str, Any]]:
    """FSDP over all devices, over those of a host, and over none. They split the rows alike, and take any model."""
    smaller = sorted({size for size in (linked, 1) if size < devices and devices % size == 0}, reverse=True)
    return [{MESH: _SHARDED}, *({MESH: f"dp:-1,fsdp:{size}"} for size in smaller)]


def _candidates(plan: Plan, keys: list[str]) -> Iterator[Plan]:
    most = plan.data.micro_batch_size
    halves = [most >> times for times in range(most.bit_length())]
    for remat in ("none", "full") if REMAT in keys else [plan.model.remat]:
        for rows in halves if MICRO_BATCH in keys else [most]:
            yield plan.replace({MICRO_BATCH: rows, REMAT: remat})


def _kind(run: Run) -> str:
    return backend(run.framework).kind_of(run.device)


def _devices(run: Run) -> int:
    return 1 if run.mesh is None else int(run.mesh.devices)


def _devices_of_a_host(run: Run) -> int:
    return (detect() or World()).local_size * _devices(run) // run.size


def _free_bytes(run: Run) -> int:
    """For one device. The processes of a host, and JAX's CPU devices, share its memory."""
    free = backend(run.framework).free_bytes(run.device)
    return free // _devices_of_a_host(run) if _kind(run) == "cpu" else free


def _forecasts(pretrained: Pretrained, run: Run, candidates: list[Plan], linked: int, widest: int) -> list[Any] | None:
    """None without a planner, and for a device or a model that it does not know."""
    plan = pretrained.plan
    devices = _devices(run)
    if plan.section("mesh") is None or (like := accelerator_of(_kind(run)).planned_like) is None:
        return None
    planning = plan.mesh.planner()
    has_bf16 = backend(run.framework).has_bf16(run.device)
    hardware = replace(planning.find_hardware(like, devices), linked=linked, has_bf16=has_bf16)
    try:
        outline = pretrained.outline(has_bf16=has_bf16)
        by_mesh = {repr(it.mesh): it for it in candidates}

        def at(width: int) -> list[Any]:
            length = {"data.seq_len": width, "data.longest": None}
            planner = planning.Planner(outline, plan.replace(length), hardware, devices)
            shares = {mesh: planner.shares(it.replace(length)) for mesh, it in by_mesh.items()}
            rows = (max(1, it.data.micro_batch_size * plan.data.seq_len // width) for it in candidates)
            pairs = zip(candidates, rows, strict=True)
            return [planner.forecast(shares[repr(it.mesh)], each, it.model.remat) for it, each in pairs]

        usual = at(plan.data.seq_len)
        if widest <= plan.data.seq_len:
            return usual
        return [
            replace(own, bytes_per_device=max(own.bytes_per_device, long.bytes_per_device, key=itemgetter("total")))
            for own, long in zip(usual, at(widest), strict=True)
        ]
    except Exception as error:  # A model of an unusual build may train all the same, and a bad plan is refused later.
        _log.debug("The planner cannot say what fits: %s", summary(error))
        return None
