"""The section [mesh] as plans have it. Core and `train` may not import this package, and reach it through here."""

from types import ModuleType
from typing import Any

from meshwright import Plan, Run
from meshwright.world import World
from meshwright_sharding.options import MeshOptions


class MeshSection(MeshOptions):
    """The sizes of the device mesh's axes. One may be -1, for the devices that are left. An outside strategy's axis is
    a key too.
    """

    def start(self, plan: Plan, framework: str, world: World) -> Run | None:
        """Join the process group and build the mesh, for `meshwright.start`. None on one device."""
        if framework == "torch":
            from meshwright_sharding.runtime import torch

            return torch.start(plan, world)
        from meshwright_sharding.runtime import jax

        return jax.start(plan, world)

    def start_abstract(self, plan: Plan, devices: list[Any]) -> Run:
        """Start a JAX run on the devices of a topology, in which programs are compiled and no array is made."""
        from meshwright_sharding.runtime import jax

        return jax.start_abstract(plan, devices)

    def planner(self) -> ModuleType:
        """The memory planner's module."""
        from meshwright_sharding import planner

        return planner
