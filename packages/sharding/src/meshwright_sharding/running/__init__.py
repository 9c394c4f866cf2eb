"""A run on a mesh: what `meshwright.start` returns where there are several devices."""

import logging
from collections.abc import Sequence

from meshwright import Plan, UsageError
from meshwright.accelerators import Accelerator, find_accelerator
from meshwright.world import World
from meshwright_sharding.mesh.sizes import choices, divisors

_log = logging.getLogger("meshwright.sharding")


def accelerator_for(plan: Plan, framework: str, world: World) -> Accelerator:
    """The kind of device that several processes will share."""
    if ":" in plan.device and world.local_size > 1 and not plan.device.startswith("cpu"):
        kind = plan.device.partition(":")[0]
        raise UsageError(
            f'device = "{plan.device}" would put {world.local_size} processes on one device. Use "{kind}".'
        )
    if (accelerator := find_accelerator(plan.device, framework)) is None:
        raise UsageError(f'device = "{plan.device}" is not available to {framework} here. Use "auto" or "cpu".')
    return accelerator


def check_length(length: int, shards: int, what: str) -> None:
    if length % shards:
        nearest = f"{length - length % shards} or " * (length > shards) + str(length + -length % shards)
        raise UsageError(
            f"mesh.sp = {shards} does not divide {what}, {length}. "
            f"Use {choices(divisors(length))}, or a length of {nearest}."
        )


def warn_of_idle_options(keys: Sequence[str], why: str) -> None:
    """A plan should run anywhere, so an option that has nothing to do here is no error."""
    if keys:
        _log.warning(
            "%s %s no effect here, %s.",
            " and ".join(f"sharding.{key}" for key in keys),
            "has" if len(keys) == 1 else "have",
            why,
        )
