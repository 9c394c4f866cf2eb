"""PyTorch and CuPy on one stream and one memory pool, with arrays passed both ways without a copy."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError


@contextmanager
def shared_with_cupy(stream: torch.cuda.Stream | None = None) -> Iterator[None]:
    """A context in which CuPy and PyTorch launch on one stream, and CuPy takes its memory from PyTorch's pool.

    Their kernels then run in the order of the program, and neither keeps memory that the other lacks. It holds for
    this thread. To change the stream, enter it again.

    Args:
        stream: By default, PyTorch's current one.
    """
    cupy = _cupy()
    stream = stream or torch.cuda.current_stream()
    allocator = cupy.cuda.PythonFunctionAllocator(_allocate, _free)
    with (
        torch.cuda.stream(stream),
        cupy.cuda.Device(stream.device_index),
        cupy.cuda.ExternalStream(stream.cuda_stream, stream.device_index),
        cupy.cuda.using_allocator(allocator.malloc),
    ):
        yield


def to_cupy(tensor: Tensor) -> Any:
    """A CuPy array over a tensor's memory, with its strides. Autograd does not see what is done to it.

    Args:
        tensor: A tensor on a GPU, of a dtype that CuPy has.
    """
    if not tensor.is_cuda:
        raise UsageError(f"CuPy cannot share the memory of a tensor on {tensor.device}. Move it to a GPU.")
    return _cupy().from_dlpack(tensor.detach())


def from_cupy(array: Any) -> Tensor:
    """A tensor over a CuPy array's memory, with its strides.

    Args:
        array: A CuPy array, none of whose strides is negative.
    """
    if any(stride < 0 for stride in array.strides):
        raise UsageError("A tensor cannot have negative strides. Pass array.copy().")
    return torch.utils.dlpack.from_dlpack(array)


def _allocate(size: int, device: int) -> int:
    """PyTorch gives a freed block to the same stream at once, so it must be told on which CuPy will use it."""
    stream = _cupy().cuda.get_current_stream().ptr
    return int(torch.cuda.caching_allocator_alloc(size, device, stream))


def _free(address: int, device: int) -> None:
    torch.cuda.caching_allocator_delete(address)


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise UsageError("This needs CuPy. Install the one for your CUDA, such as cupy-cuda12x.") from error
    return cupy
