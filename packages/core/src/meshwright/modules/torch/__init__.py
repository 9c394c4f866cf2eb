"""The modules' `Backend` for `torch.nn.Module`, and what else PyTorch plugins do with such modules."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor, nn

from meshwright.accelerators import cpu, host_memory
from meshwright.arrays import dtype_name
from meshwright.errors import UsageError
from meshwright.modules import Parameter
from meshwright.modules.holders import HOLDERS
from meshwright.modules.torch.dtensors import gathered, is_sharded, local, shard_index
from meshwright.modules.torch.dtensors import spec_of as spec_of
from meshwright.modules.torch.stages import from_any_stage, held_by, holders_by_path
from meshwright.modules.torch.stock_layers import fingerprint
from meshwright.modules.torch.stock_layers import stock_layout as stock_layout
from meshwright.state_map import Index

__all__ = [
    "assign",
    "find_device",
    "fingerprint",
    "from_numpy",
    "gathered",
    "has_bf16",
    "has_hooks",
    "is_sharded",
    "local",
    "shard_index",
    "to_numpy",
    "wrap_forward",
]
# The rest of `Backend`, through which plugins reach these. A type checker sees only what a module exports.
__all__.extend(["CONTAINERS", "NAME", "abstract", "can_call", "cast", "children", "device_of", "fill", "free_bytes"])
__all__.extend(["is_abstract", "kind_of", "local_devices", "move", "name_of", "parameters", "set_child"])
__all__.extend(["set_trainable", "spec_of", "stock_layout"])

NAME = "torch"
CONTAINERS: tuple[type, ...] = (nn.ModuleList, nn.Sequential)

# NumPy has these dtypes only through ml_dtypes, so they cross as integers.
_NOT_IN_NUMPY = ("bfloat16", "float8")


def children(module: nn.Module) -> dict[str, nn.Module]:
    # named_children() would hide the second use of a shared module.
    return {name: child for name, child in vars(module)["_modules"].items() if child is not None}


def parameters(module: nn.Module) -> dict[str, Parameter]:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("This model has lazy parameters, whose shapes are not known yet. Call it once first.")
    holders = holders_by_path(module)
    return {
        path: Parameter(held_by(value, holders.get(path)), value.requires_grad, id(value))
        for path, value in module.named_parameters(remove_duplicate=False)
    }


def can_call(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def set_child(module: nn.Module, name: str, child: nn.Module) -> None:
    child.train(getattr(module, name).training)
    setattr(module, name, child)


def assign(module: nn.Module, path: str, value: Tensor) -> None:
    """Give a parameter or buffer a new value in place, so that ties hold.

    Args:
        module: The model.
        path: The parameter's or buffer's path.
        value: A tensor, which may have another dtype or device.
    """
    owner, _, name = path.rpartition(".")
    target = getattr(module.get_submodule(owner), name)
    if target.device == value.device:
        target.data = value
    else:
        replacement = nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value.detach()
        torch.utils.swap_tensors(target, replacement)


@torch.no_grad()
def fill(module: nn.Module, path: str, read: Callable[[Index], Any], device: torch.device) -> None:
    """Load a parameter's values. `read` is asked only for this rank's shard, and not at all for another stage's."""
    holders = HOLDERS.own(module.get_submodule(path.rpartition(".")[0]))
    if holders is not None and not holders.is_here:
        return
    target = module.get_parameter(path)
    if not is_sharded(target):
        assign(module, path, from_numpy(read(shard_index(target)), device).to(target.dtype))
        return
    after_loading = getattr(target, "after_loading", None)
    if target.is_meta:
        assign(module, path, torch.empty_like(target, device=getattr(target, "offloaded_to", device)))
    local(target).copy_(from_numpy(read(shard_index(target)), torch.device("cpu")))
    if after_loading is not None:
        after_loading(target)


def set_trainable(module: nn.Module, paths: set[str]) -> None:
    """Train these parameters, and freeze the others."""
    module.requires_grad_(False)
    for path in paths:
        module.get_parameter(path).requires_grad_(True)


def has_hooks(module: nn.Module) -> bool:
    """Whether calling a module would run a forward or backward hook: its own, or a global one.

    Args:
        module: A torch module. Its submodules do not count.
    """
    shared: Any = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
        or shared._global_backward_hooks
        or shared._global_backward_pre_hooks
    )


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False) -> None:
    """Wrap a module's `forward`, in place.

    The module keeps its class, parameters, hooks and signature, and can still be deep-copied.

    Args:
        module: A torch module.
        wrapper: Called as `wrapper(module, former_forward, ...)`.
        innermost: Put it inside the wrappers that the module has already, rather than around them.
    """

    def wrap(forward: Any) -> Any:
        if innermost and isinstance(forward, partial) and hasattr(forward, "__wrapped__"):
            *bound, inner_forward = forward.args
            return update_wrapper(partial(forward.func, *bound, wrap(inner_forward)), forward)
        return update_wrapper(partial(wrapper, module, forward), forward)

    module.forward = wrap(module.forward)


def abstract(shape: tuple[int, ...], dtype: str) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def is_abstract(value: Tensor) -> bool:
    return value.is_meta


def cast(value: Tensor, dtype: str) -> Tensor:
    return value.to(getattr(torch, dtype))


def from_numpy(value: Any, device: torch.device | str) -> Tensor:
    """Convert a NumPy array to a tensor on a device. On the CPU the two may share memory.

    Args:
        value: A NumPy array, which may be in bf16 or FP8.
        device: Where it goes.
    """
    value = np.require(value, requirements=["C", "W"])
    if value.dtype.name.startswith(_NOT_IN_NUMPY):
        bits = torch.from_numpy(value.view(f"i{value.itemsize}"))
        return bits.view(getattr(torch, value.dtype.name)).to(device)
    return torch.from_numpy(value).to(device)


def to_numpy(value: Tensor, at: tuple[int, ...] = ()) -> Any:
    """Convert a tensor to NumPy. A DTensor, or the parameter of a pipeline's stage, needs every rank to call this.

    Args:
        value: A tensor, which may be in bf16 or FP8. On the CPU the result may share its memory.
        at: Indices along its leading axes, to convert only `value[at]`.
    """
    value = from_any_stage(value)[at].cpu()
    dtype = dtype_name(value)
    if dtype.startswith(_NOT_IN_NUMPY):
        bits = value.view(getattr(torch, f"int{8 * value.itemsize}"))
        return bits.numpy().view(getattr(ml_dtypes, dtype))
    return value.numpy()


def find_device(name: str) -> torch.device:
    """The torch device of that name, or a `UsageError` that lists those that there are.

    Args:
        name: As in the plan's `device`: "auto", "cpu", "cuda:1" and so on.
    """
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name == "auto":
        return accelerator or torch.device("cpu")
    known = ["cpu", "cpu:0"]
    if accelerator is not None:
        known += [accelerator.type, *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count()))]
    if name not in known:
        raise UsageError(f'device = "{name}" is not available to PyTorch here. Use auto, {", ".join(known)}.')
    return torch.device(name.replace("cpu:0", "cpu"))


def local_devices() -> list[torch.device]:
    best = find_device("auto")
    if best.type == "cpu":
        return [best]
    return [torch.device(best.type, index) for index in range(torch.accelerator.device_count())]


def name_of(device: torch.device) -> str:
    runtime = torch.get_device_module(device)
    if hasattr(runtime, "get_device_name"):
        return str(runtime.get_device_name(device))
    return cpu.model_name() if device.type == "cpu" else device.type


def free_bytes(device: torch.device) -> int:
    runtime = torch.get_device_module(device)
    if not hasattr(runtime, "mem_get_info"):
        return host_memory.free_bytes()
    free, total = runtime.mem_get_info(device)
    allowed = total * runtime.get_per_process_memory_fraction(device if device.index is not None else None)
    capacity = min(free + runtime.memory_reserved(device), allowed)
    return int(capacity) - int(runtime.memory_allocated(device))


def device_of(value: Tensor) -> torch.device:
    return value.device


def kind_of(device: torch.device) -> str:
    return device.type


def has_bf16(device: torch.device) -> bool:
    """Whether a device has native bf16 matmuls.

    Args:
        device: A torch device.
    """
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        return cpu.has_bf16()
    is_supported = getattr(torch.get_device_module(device), "is_bf16_supported", None)
    return is_supported is not None and bool(is_supported(including_emulation=False))


def move(module: nn.Module, device: torch.device) -> None:
    """Move what has values. Meta tensors stay abstract, and sharded ones where they are."""
    for path, value in [*module.named_parameters(), *module.named_buffers()]:
        if not (value.is_meta or is_sharded(value)) and value.device != device:
            assign(module, path, value.detach().to(device))
