"""Offload to a disk in PyTorch: the CPU tensors of FSDP2's offload, and their optimizer state, lie in mapped files."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.files.host_arrays import Host, disk_of, prefetch, release_pages
from meshwright.modules.torch import is_sharded, local, to_numpy
from meshwright.runtime.torch import tensors_in

# An optimizer updates parameters of about so many bytes at a time.
_PART_BYTES = 2**24


def is_on_disk(tensor: Tensor) -> bool:
    return disk_of(local(tensor.detach()).data_ptr()) is not None


@torch.no_grad()
def move_to_disk(host: Host, tensor: Any, room: Tensor | None = None) -> None:
    """Give a DTensor's local shard other memory: new room on the disk, or that of an earlier tensor."""
    shard = local(tensor)
    if not shard.numel() or is_on_disk(shard):
        return
    if room is None:
        room = torch.from_numpy(host.zeros((shard.nbytes,), "uint8")).view(shard.dtype).view(shard.shape)
    tensor._local_tensor = room.copy_(shard)
    release_pages()


class DiskOffload:
    """Keeps a model's offloaded parameters and gradients on the disk, and reads ahead of its blocks.

    Args:
        host: Has the folder.
        model: FSDP2 has been applied to it.
        paths: Those of the parameters that FSDP2 offloads.
        blocks: Its units, in the order of the forward pass.
        ahead: How many blocks ahead FSDP2 fetches from the host.
    """

    def __init__(
        self, host: Host, model: nn.Module, paths: Sequence[str], blocks: Sequence[nn.Module], ahead: int
    ) -> None:
        self._host = host
        self._paths = paths
        self._weights: dict[nn.Module, list[Any]] = {block: [] for block in blocks}
        self._gradients: dict[nn.Parameter, Tensor] = {}
        for path in paths:
            vars(model.get_parameter(path))["after_loading"] = partial(move_to_disk, host)
        self._first_call = model.register_forward_pre_hook(self._before_first_pass, prepend=True)
        for number, block in enumerate(blocks):
            later = blocks[number + 1 : number + 2 + ahead]
            earlier = blocks[max(0, number - 1 - ahead) : number][::-1]
            block.register_forward_hook(partial(self._after_block, later, earlier))

    def _before_first_pass(self, model: nn.Module, args: Any) -> None:
        """Loading has replaced the parameters, and FSDP2 has not looked at them yet."""
        self._first_call.remove()
        for path in self._paths:
            parameter = model.get_parameter(path)
            move_to_disk(self._host, parameter)
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(self._store_gradient)
        for block, weights in self._weights.items():
            weights += _arrays_on_disk(block.parameters())

    def _after_block(self, later: Sequence[nn.Module], earlier: Sequence[nn.Module], *call: Any) -> None:
        self._move_on_to(later)
        *_, output = call
        for y in tensors_in(output):
            if y.requires_grad:
                y.register_hook(lambda _: self._move_on_to(earlier))
                break

    def _move_on_to(self, blocks: Sequence[nn.Module]) -> None:
        release_pages()
        prefetch(weight for block in blocks for weight in self._weights[block])

    @torch.no_grad()
    def _store_gradient(self, parameter: Any) -> None:
        move_to_disk(self._host, parameter.grad, self._gradients.get(parameter))
        self._gradients[parameter] = local(parameter.grad).detach()


def _arrays_on_disk(tensors: Iterable[Any]) -> list[Any]:
    on_disk = (x for x in tensors if isinstance(x, Tensor) and is_on_disk(x))
    return [to_numpy(local(x.detach())) for x in on_disk]


def can_step_in_parts(optimizer: Any) -> bool:
    """Whether it is known to update each parameter by itself."""
    is_known = type(optimizer).__module__.startswith(("torch.optim.", "meshwright"))
    return is_known and not isinstance(optimizer, torch.optim.LBFGS) and not hasattr(optimizer, "inner")


@torch.no_grad()
def step_in_parts(host: Host, optimizer: Any, parameters: Sequence[Any], at_end: Callable[..., Any]) -> None:
    """Update a few parameters at a time, while the next ones are read. New state goes to the disk as it is made.

    It is a closure for the optimizer's own step, which then finds no gradients. `at_end(function, *args)` is to put
    them back.
    """
    gradients = {parameter: parameter.grad for parameter in parameters if parameter.grad is not None}
    parts: list[list[Any]] = [[]]
    part_bytes = 0
    for parameter, gradient in gradients.items():
        at_end(setattr, parameter, "grad", gradient)
        parameter.grad = None
        if part_bytes > _PART_BYTES:
            parts.append([])
            part_bytes = 0
        parts[-1].append(parameter)
        part_bytes += local(gradient).nbytes
    for part, following in zip(parts, [*parts[1:], []], strict=True):
        for parameter in following:
            prefetch(_arrays_on_disk([parameter, gradients[parameter], *optimizer.state.get(parameter, {}).values()]))
        for parameter in part:
            parameter.grad = gradients[parameter]
        inspect.unwrap(type(optimizer).step)(optimizer)
        for parameter in part:
            parameter.grad = None
        store_state(host, optimizer, part)


def store_state(host: Host, optimizer: Any, parameters: Iterable[Any]) -> None:
    """Move to the disk the state that is sharded like a parameter which lies there."""
    for parameter in filter(is_on_disk, parameters):
        for value in optimizer.state.get(parameter, {}).values():
            if is_sharded(value):
                move_to_disk(host, value)
    release_pages()
