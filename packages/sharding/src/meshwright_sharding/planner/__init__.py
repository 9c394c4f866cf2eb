"""The memory planner: what a step needs of each device, from a model that has shapes and no weights."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.modules import Module
from meshwright_sharding.inventory import Part
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import divisors
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.hardware import find_hardware as find_hardware
from meshwright_sharding.planner.peak import working_bytes
from meshwright_sharding.planner.peak.micro_batch import MicroBatch
from meshwright_sharding.planner.pipelining import Pipelining
from meshwright_sharding.planner.shares import ParameterShard, Shares
from meshwright_sharding.planner.state import state_bytes
from meshwright_sharding.planner.timing import offload_seconds, step_seconds
from meshwright_sharding.planner.traffic import pipeline_bytes, traffic_bytes
from meshwright_sharding.specs import ceil_div, describe
from meshwright_sharding.stages import Stages
from meshwright_sharding.strategies import Job

# Beyond this part of a device's memory, a setting is ranked lower.
_NEARLY_FULL = 0.85
# A search tries no deeper pipeline.
_MOST_STAGES = 16


@dataclass(frozen=True)
class Forecast:
    """What the planner predicts for one setting. The fields are keys of the JSON that `meshwright plan` prints.

    Attributes:
        settings: The plan's keys that a search varies.
        fits: Whether the total is within a device's memory.
        bytes_per_device: The memory at the peak, by kind and in "total".
        offloaded_bytes: The state, and the blocks' inputs, that are kept on the host or its disk.
        traffic_bytes: What a device sends in one optimizer step, by mesh axis.
        micro_batches: The steps of gradient accumulation.
        idle_share: The part of a step in which a pipeline's device waits: its bubble.
        seconds: A rough time of one optimizer step, which only ranks settings.
    """

    settings: dict[str, Any]
    fits: bool
    bytes_per_device: dict[str, int]
    offloaded_bytes: int
    traffic_bytes: dict[str, int]
    micro_batches: int
    idle_share: float
    seconds: float


class Planner:
    """Forecasts memory, traffic and time, and searches for the best mesh.

    Args:
        model: A prepared model without weights.
        plan: A plan that has `data.seq_len`.
        hardware: The kind of device.
        devices: Their number.
    """

    def __init__(self, model: Module, plan: Plan, hardware: Hardware, devices: int) -> None:
        self.plan = plan
        self.hardware = hardware
        self.devices = devices
        one_device = Mesh(dict.fromkeys(plan.mesh.sizes(), 1), 1)
        self._unsharded = Job(model, plan, one_device)
        dims = self._unsharded.dims
        if not (dims.depth and dims.width and dims.vocab):
            raise UsageError(
                "The planner needs a config that gives the model's depth, width and vocabulary. This one does not."
            )
        self._stages = cache(partial(Stages, model))
        self._optimizer = plan.optimizer
        self._data = plan.data
        policy = plan.precision.policy(has_bf16=hardware.has_bf16)
        self._compute_itemsize = np.dtype(policy.compute).itemsize
        self._granules = _count_granules(plan, hardware, devices)

    def shares(self, plan: Plan | None = None, mesh: Mesh | None = None) -> Shares:
        """What a device holds, by default under the plan's own mesh. A mesh is refused as `prepare` would refuse it."""
        plan = plan or self.plan
        job = Job(self._unsharded.model, plan, mesh or plan.mesh.lay_out(plan, self.devices))
        job.dims = self._unsharded.dims
        job.inventory = self._unsharded.inventory
        job.mesh.within_granule(self._granules)  # It refuses a mesh that does not fit the hosts.
        if job.sizes["pp"] > 1 and job.framework == "torch":
            job.stages = self._stages(job.sizes["pp"], job.options.virtual_stages)
        job.check()
        return Shares(job, self._compute_itemsize)

    def forecast(self, shares: Shares, micro_batch: int, remat: str) -> Forecast:
        """The forecast for a micro-batch size and a policy of gradient checkpointing.

        Under pp, the memory and the traffic are those of the fullest device, and the time is the slowest one's.
        """
        forecasts = [self._forecast_of_stage(stage, micro_batch, remat) for stage in shares.by_stage]
        fullest = max(forecasts, key=lambda forecast: forecast.bytes_per_device["total"])
        return replace(fullest, seconds=max(forecast.seconds for forecast in forecasts))

    def _forecast_of_stage(self, shares: Shares, micro_batch: int, remat: str) -> Forecast:
        job = shares.job
        hardware = self.hardware
        tokens = micro_batch * self._data.seq_len // shares.length_shards
        micro_batches = ceil_div(self._data.batch_size, micro_batch * shares.batch_shards)

        pipelining = Pipelining.of(shares, micro_batch, micro_batches)
        would_save_weights = not shares.is_torch and (job.sizes["pp"] > 1 or job.options.offloads)
        policy = "dots" if remat == "none" and would_save_weights else remat  # As `prepare` has it.

        memory, offloaded = state_bytes(shares, self._optimizer, on_cpu=hardware.kind == "cpu")
        # Alone on a GPU, PyTorch makes the gradients of a step's only micro-batch as it frees the activations.
        gradients_come_late = shares.is_torch and hardware.kind == "cuda" and self.devices == micro_batches == 1
        late_gradients = memory["gradients"] if gradients_come_late else 0
        batch = MicroBatch(shares, micro_batch, self._data.seq_len, policy, hardware, pipelining)
        memory |= working_bytes(batch, late_gradients)
        saved_on_host = batch.saved_on_host()
        memory["total"] = sum(memory.values())

        traffic = traffic_bytes(shares, tokens, micro_batches, remat=remat != "none", on_cpu=hardware.kind == "cpu")
        if job.sizes["pp"] > 1:
            traffic = {"pp": pipeline_bytes(shares, pipelining.sent * tokens, micro_batches)} | traffic
        return Forecast(
            settings={
                "mesh": ",".join(f"{axis}:{size}" for axis, size in job.sizes.items() if size > 1) or "fsdp:1",
                "sharding.zero": job.options.zero,
                "data.micro_batch_size": micro_batch,
                "model.remat": remat,
            },
            fits=memory["total"] <= hardware.memory,
            bytes_per_device=memory,
            offloaded_bytes=offloaded + saved_on_host,
            traffic_bytes=traffic,
            micro_batches=micro_batches,
            idle_share=pipelining.idle_share,
            seconds=step_seconds(shares, hardware, self._granules, tokens, micro_batches, remat, traffic, pipelining)
            + offload_seconds(shares, saved_on_host, offloaded, micro_batches),
        )

    def search(self) -> list[Forecast]:
        """The settings that work: those that fit, fastest first, and then the rest, smallest first."""
        forecasts: list[Forecast] = []
        for shares in self._workable_shares():
            largest = ceil_div(self._data.batch_size, shares.batch_shards)
            powers_of_two = [2**exponent for exponent in range(largest.bit_length())]
            for remat in ("none", "full", "offload"):
                if remat == "offload" and (self.hardware.kind == "cpu" or forecasts[-1].fits):
                    break  # It would only be slower.
                for micro_batch in sorted({*powers_of_two, largest}):
                    forecast = self.forecast(shares, micro_batch, remat)
                    forecasts.append(forecast)
                    if not forecast.fits:
                        break
        return sorted(forecasts, key=self._rank)

    def splits(self, shares: Shares) -> list[dict[str, Any]]:
        """How each parameter is sharded. Like layers share an entry, whose bytes are the most that a device has."""
        shares.job.check_rules()
        most_held = Counter[tuple[str, Part]]()
        for stage in shares.by_stage:
            most_held |= Counter({(_name_of(shard), shard.part): shard.count for shard in stage.parameters})
        return [
            {
                "name": _name_of(shard),
                "count": shard.count,
                "shape": shard.part.shape,
                "dtype": shard.part.dtype,
                "trainable": shard.part.trainable,
                "spec": shard.spec,
                "split": describe(shard.spec),
                "bytes_per_device": shard.stored_numel * shard.itemsize * most_held[_name_of(shard), shard.part],
                "note": shares.job.placement.placed[shard.weight].note,
            }
            for shard in shares.parameters
        ]

    def _workable_shares(self) -> Iterator[Shares]:
        """For each mesh that `prepare` would take, without ZeRO and with it."""
        plans = [self.plan.replace({"sharding.zero": zero}) for zero in (0, self.plan.sharding.zero or 1)]
        meshes = _all_meshes(self.devices, has_experts=bool(self._unsharded.inventory.experts))
        for sizes, plan in itertools.product(meshes, plans):
            if plan.sharding.zero and sizes["dp"] == 1:
                continue
            try:
                mesh = Mesh(dict.fromkeys(self._unsharded.sizes, 1) | sizes, self.devices, dcn=plan.sharding.dcn)
                shares = self.shares(plan, mesh)
            except UsageError:
                continue
            yield shares

    def _rank(self, forecast: Forecast) -> tuple[bool, float]:
        """A setting that nearly fills the device must be clearly faster, since activations are an estimate."""
        filled = forecast.bytes_per_device["total"] / self.hardware.memory
        if not forecast.fits:
            return True, filled
        return False, forecast.seconds * (1 + max(0, filled - _NEARLY_FULL))


def _count_granules(plan: Plan, hardware: Hardware, devices: int) -> int:
    """The hosts, slices or processes between which the links are slow."""
    hosts = next(hosts for hosts in divisors(devices) if devices // hosts <= hardware.linked)
    if not plan.sharding.process_is_granule:
        return hosts
    if plan.framework == "torch":
        return devices
    workers = getattr(plan.section("executor"), "workers", 1)
    return max(hosts, math.gcd(workers, devices))


def _name_of(shard: ParameterShard) -> str:
    pattern = shard.weight.pattern
    return pattern.removesuffix("weight") + shard.part.role if shard.part.role else pattern


def _all_meshes(devices: int, *, has_experts: bool) -> Iterator[dict[str, int]]:
    for pp in divisors(devices):
        if pp <= _MOST_STAGES:
            yield from ({"pp": pp} | sizes for sizes in _meshes_of_a_stage(devices // pp, has_experts=has_experts))


def _meshes_of_a_stage(devices: int, *, has_experts: bool) -> Iterator[dict[str, int]]:
    for tp in divisors(devices):
        for sp in divisors(devices // tp):
            ep_sizes = divisors(devices // (tp * sp)) if has_experts else [1]
            for ep in ep_sizes:
                left = devices // (tp * sp * ep)
                for fsdp in divisors(left):
                    yield {"dp": left // fsdp, "fsdp": fsdp, "ep": ep, "sp": sp, "tp": tp}
