"""The backend for `torch.nn.Module`."""

import copy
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
from meshwright.linear import LinearLayout, dense_layout
from meshwright.modules import Parameter
from meshwright.state_map import Index, whole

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
    "share",
    "to_numpy",
    "wrap_forward",
]

NAME = "torch"
CONTAINERS = (nn.ModuleList, nn.Sequential)

_BOOKKEEPING = frozenset(vars(nn.Module()))
_NOT_IN_NUMPY = ("bfloat16", "float8")
_PROBED: dict[tuple[Any, ...], bool] = {}


def children(module: nn.Module) -> dict[str, nn.Module]:
    # named_children() would hide the second use of a shared module.
    return {name: child for name, child in vars(module)["_modules"].items() if child is not None}


def parameters(module: nn.Module) -> dict[str, Parameter]:
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise UsageError("This model has lazy parameters, whose shapes are not known yet. Call it once first.")
    return {
        path: Parameter(value.detach(), value.requires_grad, id(value))
        for path, value in module.named_parameters(remove_duplicate=False)
    }


def can_call(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def set_child(module: nn.Module, name: str, child: nn.Module) -> None:
    child.train(getattr(module, name).training)
    setattr(module, name, child)


def assign(module: nn.Module, path: str, value: Tensor) -> None:
    """Give a parameter or buffer a new value in place, so that ties hold."""
    owner, _, name = path.rpartition(".")
    target = getattr(module.get_submodule(owner), name)
    if target.device == value.device:
        target.data = value
    else:
        fresh = nn.Parameter(value, target.requires_grad) if isinstance(target, nn.Parameter) else value.detach()
        torch.utils.swap_tensors(target, fresh)


def is_sharded(value: Tensor) -> bool:
    """Whether it is a DTensor, asked without importing torch.distributed."""
    return hasattr(value, "device_mesh")


def local(value: Any) -> Tensor:
    """This process's part."""
    part: Tensor = value.to_local() if is_sharded(value) else value
    return part


def _cuts(value: Any) -> list[int]:
    """The mesh axes that cut it, outermost first. FSDP2 marks one that cuts after tp or ep with a split factor."""
    cuts = [i for i, placement in enumerate(value.placements) if hasattr(placement, "dim")] if is_sharded(value) else []
    return sorted(cuts, key=lambda i: hasattr(value.placements[i], "split_factor"))


def share(value: Any) -> Index:
    """Where this process's part lies in the whole."""
    index = list(whole(value.shape))
    for mesh_axis in _cuts(value):
        axis = value.placements[mesh_axis].dim
        start = index[axis].start
        stop = index[axis].stop
        step = -((start - stop) // value.device_mesh.size(mesh_axis))
        start += step * value.device_mesh.get_coordinate()[mesh_axis]
        index[axis] = slice(min(start, stop), min(start + step, stop))
    return tuple(index)


@torch.no_grad()
def fill(module: nn.Module, path: str, read: Callable[[Index], Any], device: torch.device) -> None:
    """Give a parameter its value. `read` is asked only for this process's part."""
    target = module.get_parameter(path)
    if not is_sharded(target):
        assign(module, path, from_numpy(read(share(target)), device).to(target.dtype))
        return
    if target.is_meta:
        assign(module, path, torch.empty_like(target, device=getattr(target, "offloaded_to", device)))
    local(target).copy_(from_numpy(read(share(target)), torch.device("cpu")))


def set_trainable(module: nn.Module, paths: set[str]) -> None:
    """Train these parameters, and freeze the others."""
    module.requires_grad_(False)
    for path in paths:
        module.get_parameter(path).requires_grad_(True)


def stock_layout(module: nn.Module) -> LinearLayout | None:
    # transformers' Conv1D, in GPT-2, is a linear layer that stores (in, out).
    transposed = type(module).__name__ == "Conv1D" and hasattr(module, "nf")
    if not (transposed or isinstance(module, nn.Linear)):
        return None
    state = dict(module.named_parameters())
    weight = state.get("weight")
    if weight is None or not weight.is_floating_point() or set(state) - {"weight", "bias"}:
        return None
    if not transposed and type(module).forward is not nn.Linear.forward:
        if (key := fingerprint(module)) not in _PROBED:
            _PROBED[key] = _acts_as_linear(module, state)
        if not _PROBED[key]:
            return None
    return dense_layout(tuple(weight.shape), bias="bias" in state, transposed=transposed)


def _acts_as_linear(module: nn.Module, state: dict[str, nn.Parameter]) -> bool:
    """Subclasses of Linear include routers and scaled heads, so one with its own forward is tried."""
    rows, columns = state["weight"].shape
    values = torch.arange(rows + 2 * columns, device="cpu", dtype=torch.float32).square().sin()
    x = values[-2 * columns :].view(1, 2, columns)
    synthetic = {"weight": values.as_strided((rows, columns), (1, 1)), "bias": values[:rows]}
    synthetic = {name: synthetic[name] for name in state}
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        twin = _twin_with(module, synthetic)
        before = fingerprint(twin)
        try:
            got = type(module).forward(twin, x)
        except Exception:
            return False
        if fingerprint(twin) != before:  # It keeps something, which a layer in its place would not.
            return False
        wanted = nn.functional.linear(x, synthetic["weight"], synthetic.get("bias"))
    return isinstance(got, Tensor) and got.shape == wanted.shape and bool((got - wanted).norm() <= 1e-5 * wanted.norm())


def _twin_with(module: nn.Module, parameters: dict[str, Tensor]) -> nn.Module:
    """A copy to try out, so that the module and its hooks see nothing of the trial."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    vars(twin)["_parameters"].update(parameters)
    for name, buffer in module.named_buffers(recurse=False):
        setattr(twin, name, buffer.clone())
    return twin


def fingerprint(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules that differ only in their weights' values, so that one probe serves them."""
    plain = (bool, int, float, str, tuple, type(None))
    return tuple(
        (
            type(part),
            *(tuple(parameter.shape) for parameter in part.parameters(recurse=False)),
            *(repr(v) if isinstance(v, plain) else id(v) for k, v in vars(part).items() if k not in _BOOKKEEPING),
        )
        for part in module.modules()
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it would run a hook: its own, or one for all modules."""
    everywhere: Any = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], *, innermost: bool = False) -> None:
    """Make `module.forward(...)` call `wrapper(module, former_forward, ...)`.

    The module keeps its class, parameters, hooks and signature, and can still be deep-copied. An
    `innermost` wrapper goes inside those that the module has already.
    """

    def wrapped(forward: Any) -> Any:
        if innermost and isinstance(forward, partial) and hasattr(forward, "__wrapped__"):
            return update_wrapper(partial(forward.func, *forward.args[:-1], wrapped(forward.args[-1])), forward)
        return update_wrapper(partial(wrapper, module, forward), forward)

    module.forward = wrapped(module.forward)


def abstract(shape: tuple[int, ...], dtype: str) -> Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def is_abstract(value: Tensor) -> bool:
    return value.is_meta


def cast(value: Tensor, dtype: str) -> Tensor:
    return value.to(getattr(torch, dtype))


def from_numpy(value: Any, device: torch.device) -> Tensor:
    value = np.require(value, requirements=["C", "W"])
    if value.dtype.name.startswith(_NOT_IN_NUMPY):
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name)).to(device)
    return torch.from_numpy(value).to(device)


def gathered(value: Any) -> Tensor:
    """The whole tensor. If it is sharded, all processes must ask for it."""
    if is_sharded(value):
        from torch.distributed.tensor import Replicate

        value = value.to(value.device_mesh.device_type)
        for cut in reversed(_cuts(value)):  # One at a time, of which DTensor does not warn.
            value = value.redistribute(placements=[*value.placements[:cut], Replicate(), *value.placements[cut + 1 :]])
        value = value.full_tensor()
    result: Tensor = value
    return result


def to_numpy(value: Tensor, at: tuple[int, ...] = ()) -> Any:
    value = gathered(value.detach())[at].cpu()
    if (name := dtype_name(value)).startswith(_NOT_IN_NUMPY):
        return value.view(getattr(torch, f"int{8 * value.itemsize}")).numpy().view(getattr(ml_dtypes, name))
    return value.numpy()


def find_device(name: str) -> torch.device:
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
    """Those of the best kind."""
    best = find_device("auto")
    return (
        [best] if best.type == "cpu" else [torch.device(best.type, i) for i in range(torch.accelerator.device_count())]
    )


def name_of(device: torch.device) -> str:
    module = torch.get_device_module(device)
    if hasattr(module, "get_device_name"):
        return str(module.get_device_name(device))
    return cpu.model_name() if device.type == "cpu" else device.type


def free_bytes(device: torch.device) -> int:
    """What this process could still allocate there. A device that cannot say shares the host's memory."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return host_memory.free_bytes()
    free, total = module.mem_get_info(device)
    allowed = total * module.get_per_process_memory_fraction(device if device.index is not None else None)
    return int(min(free + module.memory_reserved(device), allowed)) - int(module.memory_allocated(device))


def device_of(value: Tensor) -> torch.device:
    return value.device


def kind_of(device: torch.device) -> str:
    return device.type


def has_bf16(device: torch.device) -> bool:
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


def spec_of(value: Any) -> tuple[tuple[str, ...], ...]:
    """For each dimension, the names of the device mesh's dimensions that split it."""
    spec: list[tuple[str, ...]] = [()] * value.ndim
    if is_sharded(value):
        for axis, placement in zip(value.device_mesh.mesh_dim_names or (), value.placements, strict=False):
            if hasattr(placement, "dim"):
                spec[placement.dim] += (axis,)
    return tuple(spec)
