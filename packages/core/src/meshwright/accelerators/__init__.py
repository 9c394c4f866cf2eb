"""Kinds of device, and how the processes of one host share them."""

import os
from abc import ABC, abstractmethod
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from meshwright.errors import UsageError
from meshwright.installing import how_to_install
from meshwright.registry import registry
from meshwright.world import World

__all__ = ["TPU", "Accelerator", "accelerator_of", "missed_gpu"]


class Accelerator(ABC):
    """Named as in the plan's `device`. Its methods must not start JAX, which joins the others first."""

    name: str
    #: The backend of torch.distributed, or None if its devices cannot work together there.
    torch_backend: str | None = None
    #: The name of the kernels that are written for it, and of a device like it that the planner knows.
    kernels: str | None = None
    planned_like: str | None = None
    #: Whether its products are much faster in f16 than in f32, also where it has no bf16.
    has_fast_f16: bool = False
    #: Whether a product of 16-bit matrices can write its f32 sums, at no cost.
    has_f32_output_matmul: bool = False
    #: Whether a loop over layers in JAX costs so many copies that it is better unrolled.
    unrolls_layers: bool = False

    @abstractmethod
    def count(self, framework: str) -> int:
        """How many of these devices the framework can use on this host."""

    def share(self, framework: str, world: World) -> list[int] | None:
        """The indices of this process's devices, or None for all that it sees."""
        count = self.count(framework)
        if count < world.local_size:
            raise UsageError(
                f"{world.local_size} processes cannot share this host's {count} {self.name} device(s). "
                f'Set executor.workers, or the launcher\'s tasks per host, to {count} or less, or set device = "cpu". '
                "If the processes are on several hosts, set LOCAL_WORLD_SIZE."
            )
        each = count // world.local_size if framework == "jax" else 1
        return list(range(world.local_rank * each, (world.local_rank + 1) * each))


class CPU(Accelerator):
    name = "cpu"
    torch_backend = "gloo"
    kernels = planned_like = "cpu"

    def count(self, framework: str) -> int:
        return 1

    def share(self, framework: str, world: World) -> None:
        return None


class CUDA(Accelerator):
    name = "cuda"
    torch_backend = "cuda:nccl,cpu:gloo"
    kernels = "triton"
    planned_like = "h100"
    has_fast_f16 = has_f32_output_matmul = unrolls_layers = True

    def count(self, framework: str) -> int:
        if framework == "torch":
            return _torch_count(self.name)
        if not (_jax_may_use("cuda") and any("cuda" in point.name for point in entry_points(group="jax_plugins"))):
            return 0
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return len([name for name in visible.split(",") if name not in ("", "-1")])
        return len(list(Path("/dev").glob("nvidia[0-9]*")))

    def share(self, framework: str, world: World) -> list[int] | None:
        # Schedulers and wrappers may show each process only its own. torchrun and our executors never do.
        is_bound = "SLURM_GPUS_PER_TASK" in os.environ or (
            "CUDA_VISIBLE_DEVICES" in os.environ and self.count(framework) == 1
        )
        return None if is_bound and "RANK" not in os.environ else super().share(framework, world)


class MPS(Accelerator):
    name = "mps"

    def count(self, framework: str) -> int:
        return _torch_count(self.name) if framework == "torch" else 0

    def share(self, framework: str, world: World) -> None:
        super().share(framework, world)


class TPU(Accelerator):
    name = "tpu"
    kernels = "pallas"
    planned_like = "v5e"

    def count(self, framework: str) -> int:
        if framework != "jax" or not _jax_may_use("tpu") or find_spec("libtpu") is None:
            return 0
        return len([*Path("/dev").glob("accel[0-9]*"), *Path("/dev").glob("vfio/[0-9]*")])

    def share(self, framework: str, world: World) -> None:
        if world.local_size > 1:
            raise UsageError("One process drives all the TPU chips of its host. Set executor.workers = 1.")


def accelerator_of(kind: str) -> type[Accelerator]:
    """What devices of this kind can do. Of one that no plugin knows, nothing is assumed."""
    cache = registry().cache
    key = ("accelerator", kind)
    if key not in cache:
        entries = [entry for entry in registry().entries("accelerators") if entry.description.name == kind]
        cache[key] = registry().unique("accelerators", entries[0]).load() if entries else Accelerator
    found: type[Accelerator] = cache[key]
    return found


def has_f32_output_matmul(kind: str) -> bool:
    return accelerator_of(kind).has_f32_output_matmul


# So that torch.compile takes the answer, and does not trace the registry.
has_f32_output_matmul._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find_accelerator(device: str, framework: str) -> Accelerator | None:
    """The one that `device` names, or for "auto" the best one present. None if no plugin knows the name."""
    kind = device.partition(":")[0]
    for entry in sorted(registry().entries("accelerators"), key=lambda entry: -entry.description.priority):
        if kind == entry.description.name or (kind == "auto" and entry.description.obstacle() is None):
            accelerator: Accelerator = registry().unique("accelerators", entry).load()()
            if accelerator.count(framework):
                return accelerator
    return None


def shared_accelerator(device: str, framework: str, world: World) -> Accelerator:
    """The kind of device that several processes will share."""
    if ":" in device and world.local_size > 1 and not device.startswith("cpu"):
        kind = device.partition(":")[0]
        raise UsageError(f'device = "{device}" would put {world.local_size} processes on one device. Use "{kind}".')
    if (accelerator := find_accelerator(device, framework)) is None:
        raise UsageError(f'device = "{device}" is not available to {framework} here. Use "auto" or "cpu".')
    return accelerator


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists()


def missed_gpu(framework: str, kind: str) -> str | None:
    """What to do, if the framework's best device is of this kind although the machine has an NVIDIA GPU."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or (
        framework == "jax" and not _jax_may_use("cuda")
    )
    if kind != "cpu" or is_hidden or not has_nvidia_driver():
        return None
    if framework == "jax":
        return f"This machine has an NVIDIA GPU, which JAX does not find. {how_to_install('jax_plugins')}"
    return (
        "This machine has an NVIDIA GPU, which PyTorch does not find. Install a build of torch for its driver's CUDA."
    )


def _torch_count(kind: str) -> int:
    return int(getattr(import_module("torch"), kind).device_count())


def _jax_may_use(kind: str) -> bool:
    platforms = os.environ.get("JAX_PLATFORMS", "")
    return not platforms or kind in platforms.replace("gpu", "cuda")
