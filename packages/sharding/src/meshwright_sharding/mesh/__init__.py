"""A mesh: devices in a grid whose axes have names."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_sharding.mesh.sizes import across_granules, read_sizes, resolve


class Mesh:
    """Global sizes by name, of which one may be -1. `devices` is their number, by default the started run's.

    A *granule* is a set of devices with fast links: a host in PyTorch, and a slice in JAX, or there a
    process if `process_is_granule`. `dcn` says how many granules each axis spans. The other options
    are those of `jax.experimental.mesh_utils`.

    >>> Mesh("dp:2,fsdp:-1,tp:2", 8).sizes
    {'dp': 2, 'fsdp': 2, 'tp': 2}
    >>> Mesh({"fsdp": 16, "tp": 2}, 32).within_granule(2)
    {'fsdp': 8, 'tp': 2}
    """

    def __init__(
        self,
        sizes: Mapping[str, int] | str,
        devices: int | None = None,
        *,
        dcn: Mapping[str, int] | str | None = None,
        process_is_granule: bool = False,
        sort_granules: bool = True,
        allow_split_physical_axes: bool = False,
        contiguous_submeshes: bool = False,
    ) -> None:
        if devices is None:
            if active.run is None:
                raise UsageError(
                    "Outside meshwright.start, a Mesh needs the number of devices. Pass it after the sizes."
                )
            devices = 1 if active.run.mesh is None else active.run.mesh.devices
        if not isinstance(devices, int) or devices < 1:
            raise UsageError(f"A mesh needs a positive number of devices, not {devices!r}.")
        self.devices: int = devices
        self.sizes = resolve(read_sizes(sizes), devices)
        self.dcn = None if dcn is None else read_sizes(dcn)
        self.process_is_granule = process_is_granule
        self.sort_granules = sort_granules
        self.allow_split_physical_axes = allow_split_physical_axes
        self.contiguous_submeshes = contiguous_submeshes

    def within_granule(self, granules: int) -> dict[str, int]:
        """The sizes inside each of that many hosts or slices."""
        across = across_granules(self.sizes, granules, self.dcn)
        return {axis: size // across[axis] for axis, size in self.sizes.items()}

    def ranks(self, granules: int = 1) -> Array:
        """Each device's number, in the grid. The devices of a granule have consecutive numbers."""
        inner = list(self.within_granule(granules).values())
        count = len(self.sizes)
        outer = [size // within for size, within in zip(self.sizes.values(), inner, strict=True)]
        interleaved = [axis for pair in zip(range(count), range(count, 2 * count), strict=True) for axis in pair]
        return np.arange(self.devices).reshape(outer + inner).transpose(interleaved).reshape(list(self.sizes.values()))

    def for_torch(self) -> Any:
        """The `DeviceMesh`, with a process for each device."""
        return import_module(f"{__name__}.torch").build(self)

    def for_jax(self, devices: Sequence[Any] | None = None) -> Any:
        """The `jax.sharding.Mesh`, with automatic axes, over these devices or all."""
        return import_module(f"{__name__}.jax").build(self, devices)

    def __repr__(self) -> str:
        return f"Mesh({self.sizes}, {self.devices})"

    def __str__(self) -> str:
        return ",".join(f"{axis}:{size}" for axis, size in self.sizes.items() if size > 1) or "one device"
