"""The device mesh: devices in a grid whose axes have names."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.runtime.run import active
from meshwright_sharding.mesh.sizes import across_granules, read_sizes, resolve_sizes


class Mesh:
    """A device mesh for either framework: the sizes of named axes, and their layout over hosts or slices.

    A *granule* is a set of devices with fast links: a host in PyTorch, and a slice in JAX.

    Args:
        sizes: The global size of each axis, as a mapping or as text such as "dp:2,tp:4". One may be -1, for the
            devices that are left.
        devices: The number of devices. By default, that of the started run.
        dcn: How many granules each axis spans. By default the outermost axes span them.
        process_is_granule: Make each process a granule.
        sort_granules: In JAX, order the granules by their index.
        allow_split_physical_axes: In JAX, let mesh axes share a physical one, as in `jax.experimental.mesh_utils`.
        contiguous_submeshes: In JAX, keep each process's devices together, as in `jax.experimental.mesh_utils`.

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
        self.sizes = resolve_sizes(read_sizes(sizes), devices)
        self.dcn = None if dcn is None else read_sizes(dcn)
        self.process_is_granule = process_is_granule
        self.sort_granules = sort_granules
        self.allow_split_physical_axes = allow_split_physical_axes
        self.contiguous_submeshes = contiguous_submeshes

    def within_granule(self, granules: int) -> dict[str, int]:
        """The sizes of the axes inside one host or slice.

        Args:
            granules: The number of hosts or slices.

        Raises:
            UsageError: If `dcn` does not fit them, or tp would cross them without it.
        """
        across = across_granules(self.sizes, granules, self.dcn)
        return {axis: size // across[axis] for axis, size in self.sizes.items()}

    def ranks(self, granules: int = 1) -> Array:
        """Each device's rank, in a NumPy array of the mesh's shape. The devices of a granule have consecutive ranks.

        Args:
            granules: The number of hosts or slices.

        >>> Mesh("dp:2,tp:2", 4, dcn="tp:2").ranks(2).tolist()
        [[0, 2], [1, 3]]
        """
        shape = list(self.sizes.values())
        inner = list(self.within_granule(granules).values())
        outer = [size // within for size, within in zip(shape, inner, strict=True)]
        ranks = np.arange(self.devices).reshape(outer + inner)
        # Each axis's outer part, followed by its inner part.
        interleaved = [part for axis in range(len(shape)) for part in (axis, len(shape) + axis)]
        return ranks.transpose(interleaved).reshape(shape)

    def for_torch(self) -> Any:
        """Build PyTorch's `DeviceMesh`, with a process for each device."""
        from . import torch

        return torch.build(self)

    def for_jax(self, devices: Sequence[Any] | None = None) -> Any:
        """Build the `jax.sharding.Mesh`, with automatic axes.

        Args:
            devices: JAX's devices to lay it over. By default, all.
        """
        from . import jax

        return jax.build(self, devices)

    def __repr__(self) -> str:
        return f"Mesh({self.sizes}, {self.devices})"

    def __str__(self) -> str:
        return ",".join(f"{axis}:{size}" for axis, size in self.sizes.items() if size > 1) or "one device"
