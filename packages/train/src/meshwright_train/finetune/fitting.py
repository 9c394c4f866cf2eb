"""Chooses the micro-batch size, gradient checkpointing and the mesh, so that a step fits the free memory.

Only *open keys* are chosen: those that the user's plan leaves to the command.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

from meshwright import Plan, Run, start
from meshwright.accelerators import accelerator_of
from meshwright.errors import summary
from meshwright.modules import backend
from meshwright.runtime.process_group import current_group
from meshwright.runtime.starting import MeshSection
from meshwright.world import World, detect
from meshwright_layers import Pretrained
from meshwright_train.finetune.allocator import return_large_blocks
from meshwright_train.finetune.images import ImageMemory
from meshwright_train.finetune.other_models import consults_other_weights, other_weight_bytes

# The keys that may be open. The precision is chosen in `half_precision`.
MICRO_BATCH = "data.micro_batch_size"
REMAT = "model.remat"
MESH = "mesh"
PRECISION = "precision.name"

# The share of the free memory that a step may take. The rest is left for the planner's error, the libraries'
# workspaces and fragmentation.
_USABLE_SHARE = 0.9
# Several processes cannot retry a step that ran out of memory, so weights are replicated only with room to spare.
_USABLE_SHARE_IF_REPLICATED = 0.8
# How many times a step's activations glibc may leave unused, while it keeps what is freed.
_MALLOC_OVERHEAD = 4
_FULLY_SHARDED = "fsdp:-1"
_log = logging.getLogger("meshwright.train")


def find_open_keys(plan: Plan, run: Run | None) -> list[str]:
    """Those of `MICRO_BATCH`, `REMAT` and `MESH` that the user's plan leaves to the command."""
    open_keys = []
    if plan.data.micro_batch_size is None:
        open_keys.append(MICRO_BATCH)
    if "remat" not in plan.model.model_fields_set:
        open_keys.append(REMAT)
    has_mesh = run is not None and run.mesh is not None
    # A key of [sharding] is meant for the default mesh.
    # Other weights are sharded too, which the choice of a mesh does not reckon with.
    if has_mesh and not plan.mesh.model_fields_set and not plan.sharding.changed() and not consults_other_weights(plan):
        open_keys.append(MESH)
    return open_keys


def chosen_values(plan: Plan, open_keys: list[str]) -> dict[str, Any]:
    """The values that a fitted plan has for the open keys, as run.json records them."""
    values = {MICRO_BATCH: plan.data.micro_batch_size, REMAT: plan.model.remat}
    if MESH in open_keys:
        values[MESH] = f"dp:-1,fsdp:{plan.mesh.fsdp}" if plan.mesh.dp == -1 else _FULLY_SHARDED
    if PRECISION in open_keys:
        values[PRECISION] = plan.precision.name
    return {key: values[key] for key in open_keys}


def describe_memory_settings(plan: Plan) -> str:
    """The micro-batch size and gradient checkpointing, as a phrase for a message."""
    remat = "" if plan.model.remat == "none" else f', with model.remat = "{plan.model.remat}"'
    return f"{plan.data.micro_batch_size} row(s) at a time{remat}"


def fit_to_memory(
    pretrained: Pretrained,
    run: Run,
    open_keys: list[str],
    recorded: Mapping[str, Any],
    max_length: int,
    others: Sequence[Pretrained] = (),
    pixel_values: int = 0,
) -> Plan:
    """The model's plan with the fastest values of the open keys that fit. Every process must call it.

    Args:
        pretrained: A model that is not prepared yet. Its plan has the largest micro-batch size that is worth taking.
        run: The started run.
        open_keys: What `find_open_keys` gave for the user's plan.
        recorded: What an earlier start of this run chose, which is kept if it fits.
        max_length: The padded length of the longest sequence, which must fit too.
        others: The models whose weights must fit beside the step.
        pixel_values: The most numbers that one sequence's images have.
    """
    plan = pretrained.plan
    if not open_keys:
        return plan
    process_group = current_group(run.framework)
    free_bytes = min(process_group.exchange(_free_bytes(run)))
    has_bf16 = backend(run.framework).has_bf16(run.device)
    mesh_sizes = {} if run.mesh is None else run.mesh.sizes
    free_bytes -= other_weight_bytes(pretrained, others, mesh_sizes, has_bf16=has_bf16)
    linked_devices = min(process_group.exchange(_linked_device_count(run)))
    meshes = _mesh_settings(_device_count(run), linked_devices) if MESH in open_keys else [{}]

    preferred = _preferred_candidates(plan, run, meshes, open_keys, recorded)
    candidates = list(preferred)
    for mesh in meshes:
        candidates.extend(_all_candidates(plan.replace(mesh), open_keys, on_cpu=_device_kind(run) == "cpu"))

    forecasts = _forecasts(pretrained, run, candidates, linked_devices, max_length)
    if forecasts is not None and pixel_values:
        images = ImageMemory.of(pretrained, pixel_values)
        compute_dtype = plan.precision.policy(has_bf16=has_bf16).compute
        forecasts = [images.added_to(forecast, compute_dtype) for forecast in forecasts]
    best = 0 if forecasts is None else _best_index(candidates, forecasts, len(preferred), free_bytes, open_keys)
    best = int(run.broadcast(best))
    if forecasts is not None and _device_kind(run) == "cpu" and plan.sharding.offload_folder is None:
        memory = forecasts[best].bytes_per_device
        if memory["total"] + _MALLOC_OVERHEAD * (memory["activations"] + memory.get("images", 0)) > free_bytes:
            return_large_blocks()
    return candidates[best]


def restart_on_mesh(run: Run, plan: Plan) -> None:
    """If the plan has another mesh than the run, make a run of the same processes on that mesh the active one.

    The new run ends when the `with` block of the given one does.
    """
    if plan.mesh.lay_out(plan, run.mesh.devices).sizes != run.mesh.sizes:
        run.close()
        run.closing.enter_context(start(plan))


def _mesh_settings(devices: int, linked_devices: int) -> list[dict[str, Any]]:
    """FSDP over all devices, over those of a host, and over none. They split a batch alike, and take any model."""
    smaller_sizes = {size for size in (linked_devices, 1) if size < devices and devices % size == 0}
    replicated = [{MESH: f"dp:-1,fsdp:{size}"} for size in sorted(smaller_sizes, reverse=True)]
    return [{MESH: _FULLY_SHARDED}, *replicated]


def _preferred_candidates(
    plan: Plan, run: Run, meshes: list[dict[str, Any]], open_keys: list[str], recorded: Mapping[str, Any]
) -> list[Plan]:
    """These win if any fits: what was recorded, and else the largest micro-batch without gradient checkpointing."""
    settings = {key: value for key, value in recorded.items() if key in open_keys}
    if MICRO_BATCH in settings:
        per_device_batch_size = -(-plan.data.batch_size // run.batch_shards)
        settings[MICRO_BATCH] = min(settings[MICRO_BATCH], max(per_device_batch_size, plan.data.micro_batch_size))
    recorded_mesh = {MESH: settings.pop(MESH, None)}
    if recorded_mesh in meshes:
        meshes = [recorded_mesh]
    return [plan.replace(settings | mesh) for mesh in meshes]


def _all_candidates(plan: Plan, open_keys: list[str], *, on_cpu: bool) -> Iterator[Plan]:
    """The plan with each open choice of gradient checkpointing, and with its micro-batch halved again and again."""
    largest = plan.data.micro_batch_size
    sizes = [largest >> shift for shift in range(largest.bit_length())] if MICRO_BATCH in open_keys else [largest]
    policies = ["none", "full"] if REMAT in open_keys else [plan.model.remat]
    if REMAT in open_keys and not (on_cpu or plan.train.compile):
        policies.append("offload")
    for remat in policies:
        for size in sizes:
            yield plan.replace({MICRO_BATCH: size, REMAT: remat})


def _best_index(
    candidates: list[Plan], forecasts: list[Any], preferred_count: int, free_bytes: int, open_keys: list[str]
) -> int:
    """The fastest candidate that fits, or else the smallest. The first `preferred_count` come before the others."""
    needed_bytes = [forecast.bytes_per_device["total"] for forecast in forecasts]

    def fits(index: int) -> bool:
        is_replicated = MESH in open_keys and candidates[index].mesh.dp == -1
        share = _USABLE_SHARE_IF_REPLICATED if is_replicated else _USABLE_SHARE
        return bool(needed_bytes[index] <= share * free_bytes)

    indices = range(len(candidates))
    if fitting := list(filter(fits, indices)):
        best = min(fitting, key=lambda index: (index >= preferred_count, forecasts[index].seconds))
    else:
        best = min(indices, key=lambda index: needed_bytes[index])
    _log.log(
        logging.INFO if fitting else logging.WARNING,
        "Computing %s, which should take %.1f GB of the %.1f GB that are free",
        describe_memory_settings(candidates[best]),
        needed_bytes[best] / 1e9,
        free_bytes / 1e9,
    )
    return best


def _forecasts(
    pretrained: Pretrained, run: Run, candidates: list[Plan], linked_devices: int, max_length: int
) -> list[Any] | None:
    """The planner's forecast for each candidate. None without a planner, or if it knows no such device or model."""
    plan = pretrained.plan
    mesh: MeshSection | None = plan.section("mesh")
    if mesh is None:
        return None
    hardware_name = accelerator_of(_device_kind(run)).planned_like
    if hardware_name is None:
        return None
    planning = mesh.planner()
    devices = _device_count(run)
    has_bf16 = backend(run.framework).has_bf16(run.device)
    hardware = replace(planning.find_hardware(hardware_name, devices), linked=linked_devices, has_bf16=has_bf16)

    def forecasts_at(length: int, outline: Any) -> list[Any]:
        settings = {"data.seq_len": length, "data.longest": None}
        planner = planning.Planner(outline, plan.replace(settings), hardware, devices)
        one_per_mesh = {repr(candidate.mesh): candidate for candidate in candidates}
        shares = {name: planner.shares(candidate.replace(settings)) for name, candidate in one_per_mesh.items()}
        forecasts = []
        for candidate in candidates:
            micro_batch_size = max(1, candidate.data.micro_batch_size * plan.data.seq_len // length)
            forecasts.append(planner.forecast(shares[repr(candidate.mesh)], micro_batch_size, candidate.model.remat))
        return forecasts

    try:
        outline = pretrained.outline(has_bf16=has_bf16)
        usual = forecasts_at(plan.data.seq_len, outline)
        if max_length <= plan.data.seq_len:
            return usual
        longest = forecasts_at(max_length, outline)
        return [_with_larger_memory(*pair) for pair in zip(usual, longest, strict=True)]
    except Exception as error:  # A model of an unusual build may train all the same, and a bad plan is refused later.
        _log.debug("The planner cannot say what fits: %s", summary(error))
        return None


def _with_larger_memory(forecast: Any, other: Any) -> Any:
    larger = max(forecast.bytes_per_device, other.bytes_per_device, key=itemgetter("total"))
    return replace(forecast, bytes_per_device=larger)


def _device_kind(run: Run) -> str:
    return backend(run.framework).kind_of(run.device)


def _device_count(run: Run) -> int:
    return 1 if run.mesh is None else int(run.mesh.devices)


def _devices_per_host(run: Run) -> int:
    world = detect() or World()
    return world.local_size * _device_count(run) // run.size


def _linked_device_count(run: Run) -> int:
    """How many devices share a fast interconnect."""
    return _device_count(run) if _device_kind(run) == "tpu" else _devices_per_host(run)


def _free_bytes(run: Run) -> int:
    """For one device. The processes of a host, and JAX's CPU devices, share its memory."""
    free_bytes = backend(run.framework).free_bytes(run.device)
    return free_bytes // _devices_per_host(run) if _device_kind(run) == "cpu" else free_bytes
