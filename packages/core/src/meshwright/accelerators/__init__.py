"""Accelerators: the kinds of device, and how the processes of one host share them."""

import os
from abc import ABC, abstractmethod
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from meshwright.errors import UsageError
from meshwright.installing import how_to_install
from meshwright.registry import registry
from meshwright.world import World

__all__ = ["TPU", "Accelerator", "accelerator_of", "interpreting", "unused_gpu_warning"]


class Accelerator(ABC):
    """Base class of a kind of device, such as CUDA GPUs. Its attributes say what such devices can do.

    Its methods must not initialize JAX, which has to join the process group first.
    """

    #: Its name in the plan's `device`.
    name: str
    #: The backend of torch.distributed, or None if its devices cannot work together there.
    torch_backend: str | None = None
    #: The name of the kernels that are written for it, such as "triton".
    kernels: str | None = None
    #: The name of a similar device that the memory planner knows, such as "h100".
    planned_like: str | None = None
    #: Whether its matmuls are much faster in f16 than in f32, also where it has no bf16.
    has_fast_f16: bool = False
    #: Whether a matmul of 16-bit matrices can write an f32 result at no cost.
    has_f32_output_matmul: bool = False
    #: Whether a loop over layers in JAX costs so many copies that it is better unrolled.
    unrolls_layers: bool = False

    @abstractmethod
    def count(self, framework: str) -> int:
        """Count the devices of this kind that a framework can use on this host.

        Args:
            framework: "torch" or "jax".
        """

    def share(self, framework: str, world: World) -> list[int] | None:
        """Assign this process its part of the host's devices.

        Args:
            framework: "torch", where a process gets one device, or "jax", where the devices are divided equally.
            world: This process's local rank, and the number of processes on its host.

        Returns:
            The indices of its devices, or None for all that it sees.

        Raises:
            UsageError: The host has more processes than devices.
        """
        count = self.count(framework)
        if count < world.local_size:
            raise UsageError(
                f"{world.local_size} processes cannot share this host's {count} {self.name} device(s). "
                f'Set executor.workers, or the launcher\'s tasks per host, to {count} or less, or set device = "cpu". '
                "If the processes are on several hosts, set LOCAL_WORLD_SIZE."
            )
        per_process = count // world.local_size if framework == "jax" else 1
        return list(range(world.local_rank * per_process, (world.local_rank + 1) * per_process))


class CPU(Accelerator):
    """The host's processor, which any number of processes can share."""

    name = "cpu"
    torch_backend = "gloo"
    kernels = "cpu"
    planned_like = "cpu"

    def count(self, framework: str) -> int:
        return 1

    def share(self, framework: str, world: World) -> None:
        return None


class CUDA(Accelerator):
    """NVIDIA GPUs."""

    name = "cuda"
    torch_backend = "cuda:nccl,cpu:gloo"
    kernels = "triton"
    planned_like = "h100"
    has_fast_f16 = True
    has_f32_output_matmul = True
    unrolls_layers = True

    def count(self, framework: str) -> int:
        if framework == "torch":
            return _torch_count(self.name)
        if not (_jax_may_use("cuda") and _jax_has_cuda_plugin()):
            return 0
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return len([name for name in visible.split(",") if name not in ("", "-1")])
        return len(list(Path("/dev").glob("nvidia[0-9]*")))

    def share(self, framework: str, world: World) -> list[int] | None:
        # Schedulers and wrappers may show each process only its own. torchrun and our executors never do.
        is_bound = "SLURM_GPUS_PER_TASK" in os.environ or (
            "CUDA_VISIBLE_DEVICES" in os.environ and self.count(framework) == 1
        )
        if is_bound and "RANK" not in os.environ:
            return None
        return super().share(framework, world)


class MPS(Accelerator):
    """Apple's GPUs, in PyTorch only."""

    name = "mps"

    def count(self, framework: str) -> int:
        return _torch_count(self.name) if framework == "torch" else 0

    def share(self, framework: str, world: World) -> None:
        super().share(framework, world)


class TPU(Accelerator):
    """Google's TPUs, in JAX only. One process drives all the chips of its host."""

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
    """Look up the `Accelerator` class that says what a kind of device can do.

    Args:
        kind: A name such as "cuda". For one that no plugin knows, the result is the base class, which assumes
            nothing.
    """
    cache = registry().cache
    key = ("accelerator", kind)
    if key not in cache:
        entries = [entry for entry in registry().entries("accelerators") if entry.description.name == kind]
        cache[key] = registry().unique("accelerators", entries[0]).load() if entries else Accelerator
    accelerator: type[Accelerator] = cache[key]
    return accelerator


def has_f32_output_matmul(kind: str) -> bool:
    return accelerator_of(kind).has_f32_output_matmul


# So that torch.compile takes the answer, and does not trace the registry.
has_f32_output_matmul._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find_accelerator(device: str, framework: str) -> Accelerator | None:
    """Find the accelerator that `device` names, or for "auto" the best one. None if it is unknown or has no device."""
    kind = device.partition(":")[0]
    for entry in sorted(registry().entries("accelerators"), key=lambda entry: -entry.description.priority):
        if kind == entry.description.name or (kind == "auto" and entry.description.obstacle() is None):
            accelerator: Accelerator = registry().unique("accelerators", entry).load()()
            if accelerator.count(framework):
                return accelerator
    return None


def shared_accelerator(device: str, framework: str, world: World) -> Accelerator:
    """Find the accelerator that a run's processes will share, or raise a `UsageError`."""
    if ":" in device and world.local_size > 1 and not device.startswith("cpu"):
        kind = device.partition(":")[0]
        raise UsageError(f'device = "{device}" would put {world.local_size} processes on one device. Use "{kind}".')
    if (accelerator := find_accelerator(device, framework)) is None:
        raise UsageError(f'device = "{device}" is not available to {framework} here. Use "auto" or "cpu".')
    return accelerator


def has_nvidia_driver() -> bool:
    return Path("/dev/nvidiactl").exists()


def unused_gpu_warning(framework: str, kind: str) -> str | None:
    """Explain what to install, if the machine has an NVIDIA GPU that the framework does not find.

    Args:
        framework: "torch" or "jax".
        kind: The kind of the best device that the framework does find, such as "cpu".

    Returns:
        The text of a warning. None if there is no such GPU, or if the user has hidden it.
    """
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    is_disabled = framework == "jax" and not _jax_may_use("cuda")
    if kind != "cpu" or is_hidden or is_disabled or not has_nvidia_driver():
        return None
    if framework == "jax":
        return f"This machine has an NVIDIA GPU, which JAX does not find. {how_to_install('jax_plugins')}"
    return (
        "This machine has an NVIDIA GPU, which PyTorch does not find. Install a build of torch for its driver's CUDA."
    )


def _torch_count(kind: str) -> int:
    from meshwright.accelerators.torch import device_count

    return device_count(kind)


def _jax_has_cuda_plugin() -> bool:
    return any("cuda" in point.name for point in entry_points(group="jax_plugins"))


def _jax_may_use(kind: str) -> bool:
    platforms = os.environ.get("JAX_PLATFORMS", "")
    return not platforms or kind in platforms.replace("gpu", "cuda")


def interpreting() -> bool:
    """Whether MESHWRIGHT_INTERPRET asks for the accelerators' kernels to run on the CPU, in their interpreters."""
    return os.environ.get("MESHWRIGHT_INTERPRET", "0") not in ("", "0")
