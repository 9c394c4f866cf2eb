"""Compile-only JAX devices of a TPU topology."""

import os
from typing import Any

from jax.experimental import topologies

from meshwright.accelerators.topologies import Topology
from meshwright.errors import MeshwrightError, UsageError, summary

__all__ = ["devices_of"]


def devices_of(topology: Topology) -> list[Any]:
    """List a topology's devices. Programs compile for them, and they can hold no array.

    Args:
        topology: The TPU slices. `compile_offline` must have been called.
    """
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1":
        raise MeshwrightError("libtpu would contact a metadata server. Call compile_offline first.")
    options: dict[str, Any] = {"num_slices": topology.slices} if topology.slices > 1 else {}
    if topology.generation == "v4":  # As JAX finds real ones: a chip's two cores are one device.
        options["chip_config_name"] = "megacore"
    if topology.devices == topology.slices:
        options["chips_per_host_bounds"] = [1, 1, 1]
    try:
        return list(topologies.get_topology_desc(str(topology), "tpu", **options).devices)
    except RuntimeError as error:
        raise UsageError(f"libtpu has no topology {topology} ({summary(error)}). Name another.") from error
