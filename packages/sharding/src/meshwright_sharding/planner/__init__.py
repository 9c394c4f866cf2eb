"""The planner: what a step needs of each device, from a model that has shapes and no weights."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.modules import Module
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.mesh.sizes import divisors
from meshwright_sharding.planner.hardware import Hardware
from meshwright_sharding.planner.hardware import find_hardware as find_hardware
from meshwright_sharding.planner.peak import working_bytes
from meshwright_sharding.planner.peak.step import Step
from meshwright_sharding.planner.shares import Shares
from meshwright_sharding.planner.state import state_bytes
from meshwright_sharding.planner.timing import step_seconds
from meshwright_sharding.planner.traffic import traffic_bytes
from meshwright_sharding.specs import describe
from meshwright_sharding.strategies import Job


@dataclass(frozen=True)
class Forecast:
    """`settings` has the plan's keys that a search varies. `seconds` only ranks them."""

    settings: dict[str, Any]
    fits: bool
    bytes_per_device: dict[str, int]
    offloaded_bytes: int
    traffic_bytes: dict[str, int]
    micro_batches: int
    seconds: float


class Planner:
    """For a prepared model without weights, and a plan that has `data.seq_len`."""

    def __init__(self, model: Module, plan: Plan, hardware: Hardware, devices: int) -> None:
        self.plan = plan
        self.hardware = hardware
        self.devices = devices
        self._alone = Job(model, plan, Mesh(dict.fromkeys(plan.mesh.sizes(), 1), 1))
        facts = self._alone.facts
        if not (facts.depth and facts.width and facts.vocab):
            raise UsageError(
                "The planner needs a config that gives the model's depth, width and vocabulary. This one does not."
            )
        self._optimizer = plan.optimizer
        self._data = plan.data
        self._compute = np.dtype(plan.precision.policy(has_bf16=hardware.has_bf16).compute).itemsize
        self._granules = next(hosts for hosts in divisors(devices) if devices // hosts <= hardware.linked)
        if plan.sharding.process_is_granule:
            workers = getattr(plan.section("executor"), "workers", 1)
            self._granules = devices if plan.framework == "torch" else max(self._granules, math.gcd(workers, devices))

    def shares(self, plan: Plan | None = None, mesh: Mesh | None = None) -> Shares:
        """Under the plan's own mesh by default. One that cannot work is refused as `prepare` would refuse it."""
        plan = plan or self.plan
        job = Job(self._alone.model, plan, mesh or plan.mesh.lay_out(plan, self.devices))
        job.inventory = self._alone.inventory
        job.mesh.within_granule(self._granules)
        job.check()
        return Shares(job, self._compute)

    def forecast(self, shares: Shares, micro_batch: int, remat: str) -> Forecast:
        data = self._data
        job = shares.job
        tokens = micro_batch * data.seq_len // shares.length_shards
        micro_batches = -(-data.batch_size // (micro_batch * shares.batch_shards))
        memory, offloaded = state_bytes(shares, self._optimizer)
        # Alone on a GPU, PyTorch makes the gradients of a step's only micro-batch as it frees the activations.
        comes_late = shares.is_torch and self.hardware.kind == "cuda" and self.devices == micro_batches == 1
        step = Step(shares, micro_batch, data.seq_len, remat, self.hardware)
        memory |= working_bytes(step, memory["gradients"] if comes_late else 0)
        memory["total"] = sum(memory.values())
        traffic = traffic_bytes(shares, tokens, micro_batches, remat != "none", self.hardware.kind == "cpu")
        mesh = ",".join(f"{axis}:{size}" for axis, size in job.sizes.items() if size > 1) or "fsdp:1"
        settings = {
            "mesh": mesh,
            "sharding.zero": job.options.zero,
            "data.micro_batch_size": micro_batch,
            "model.remat": remat,
        }
        seconds = step_seconds(shares, self.hardware, self._granules, tokens, micro_batches, remat, traffic)
        return Forecast(
            settings, memory["total"] <= self.hardware.memory, memory, offloaded, traffic, micro_batches, seconds
        )

    def search(self) -> list[Forecast]:
        """The settings that work: those that fit, fastest first, and then the rest, smallest first."""
        found = []
        plans = [self.plan.replace({"sharding.zero": zero}) for zero in (0, self.plan.sharding.zero or 1)]
        for sizes, plan in itertools.product(list(_meshes(self.devices, bool(self._alone.inventory.experts))), plans):
            if plan.sharding.zero and sizes["dp"] == 1:
                continue
            try:
                mesh = Mesh(dict.fromkeys(self._alone.sizes, 1) | sizes, self.devices, dcn=plan.sharding.dcn)
                shares = self.shares(plan, mesh)
            except UsageError:
                continue
            most = -(-self._data.batch_size // shares.batch_shards)
            micro_batches = sorted({most, *(2**i for i in range(most.bit_length()))})
            for remat in ("none", "full"):
                for micro_batch in micro_batches:
                    found.append(self.forecast(shares, micro_batch, remat))
                    if not found[-1].fits:
                        break
        return sorted(found, key=self._rank)

    def _rank(self, forecast: Forecast) -> tuple[bool, float]:
        """A setting that nearly fills the device must be clearly faster, since activations are an estimate."""
        filled = forecast.bytes_per_device["total"] / self.hardware.memory
        return not forecast.fits, forecast.seconds * (1 + max(0, filled - 0.85)) if forecast.fits else filled

    def splits(self, shares: Shares) -> list[dict[str, Any]]:
        """How each parameter is split. Like layers share an entry."""
        shares.job.specs  # noqa: B018 - it checks that tied weights agree
        return [
            {
                "name": share.weight.pattern.removesuffix("weight") + share.part.role
                if share.part.role
                else share.weight.pattern,
                "count": share.count,
                "shape": share.part.shape,
                "dtype": share.part.dtype,
                "trainable": share.part.trainable,
                "spec": share.spec,
                "split": describe(share.spec),
                "bytes_per_device": share.kept * share.size * share.count,
                "note": shares.job.placement.placed[share.weight].note,
            }
            for share in shares.parameters
        ]


def _meshes(devices: int, has_experts: bool) -> Iterator[dict[str, int]]:
    for tp in divisors(devices):
        for sp in divisors(devices // tp):
            for ep in divisors(devices // (tp * sp)) if has_experts else [1]:
                for fsdp in divisors(left := devices // math.prod((tp, sp, ep))):
                    yield {"dp": left // fsdp, "fsdp": fsdp, "ep": ep, "sp": sp, "tp": tp}
