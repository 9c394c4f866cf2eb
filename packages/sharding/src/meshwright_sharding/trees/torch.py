"""Shards and gathers trees of DTensors."""

from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor

from meshwright.modules.torch import gathered
from meshwright.modules.torch.stages import from_any_stage
from meshwright.runtime.torch import map_tensors
from meshwright_sharding.mesh import Mesh
from meshwright_sharding.specs import Spec
from meshwright_sharding.trees import SpecChooser


def _placements(device_mesh: DeviceMesh, spec: Spec) -> list[Placement]:
    """DTensor nests the axes of one dimension in the mesh's order."""
    dimensions = {axis: dimension for dimension, axes in enumerate(spec) for axis in axes}
    return [Shard(dimensions[axis]) if axis in dimensions else Replicate() for axis in device_mesh.mesh_dim_names or ()]


def distribute(x: Tensor, device_mesh: DeviceMesh, spec: Spec) -> DTensor:
    """Keep this process's shard of a tensor that all have, and free the rest."""
    view = distribute_tensor(gathered(x.detach()), device_mesh, _placements(device_mesh, spec), src_data_rank=None)
    return view.clone()  # type: ignore[return-value]


def shard(tree: Any, mesh: Mesh, choose_spec: SpecChooser) -> Any:
    device_mesh = mesh.for_torch()

    def place(path: str, x: Tensor) -> Tensor:
        return distribute(x, device_mesh, choose_spec(path, x.shape)).requires_grad_(x.requires_grad)

    return map_tensors(place, tree)


def gather(tree: Any) -> Any:
    return map_tensors(lambda _, x: from_any_stage(x).cpu(), tree)


def constrain(x: Tensor, mesh: Mesh, spec: Spec) -> Tensor:
    return x.redistribute(placements=_placements(x.device_mesh, spec)) if isinstance(x, DTensor) else x
