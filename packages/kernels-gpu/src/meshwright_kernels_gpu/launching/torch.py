"""The PyTorch backend. It launches on the tensors' own device and its current stream."""

import logging
import statistics
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from meshwright.arrays import dtype_name
from meshwright_kernels_gpu.chips import INTERPRETED, Chip
from meshwright_kernels_gpu.launching import Launch, Output, Strided, chip_at, mode

_log = logging.getLogger("meshwright.triton")
_logged: set[str] = set()
# Within a tile, offsets have 32 bits.
_LARGEST_ROW_STRIDE = 2**22

as_constant = tl.constexpr


def describe_chip(index: int) -> Chip:
    properties = torch.cuda.get_device_properties(index)
    name = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return Chip(name, properties.name, properties.multi_processor_count)


def chip_of(x: Tensor) -> Chip:
    return chip_at("torch", x.device.index) if x.is_cuda else INTERPRETED


def with_strides(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    if x.stride(-1) != 1 or (x.shape[1] > 1 and x.stride(1) > _LARGEST_ROW_STRIDE):
        x = x.contiguous()
    return x, x.stride()


def run(call: Launch, first: Tensor) -> list[Tensor]:
    if torch.compiler.is_dynamo_compiling():
        return list(torch.compiler.disable(run)(call, first))
    device = first.device
    inputs = [_as_argument(x) for x in call.inputs]
    reused = call.reused if first.is_cuda else {}  # The interpreter marks its outputs as unwritten.
    outputs = [
        inputs[reused[index]] if index in reused else _allocate(output, device)
        for index, output in enumerate(call.outputs)
    ]
    if mode.instead is not None:
        mode.instead(call, [*inputs, *outputs])
    elif first.is_cuda:
        with torch.cuda.device(device):
            tunings_before = _count_tunings(call.kernel)
            binary = call.kernel[call.grid](*inputs, *outputs, **call.keywords)
        if _count_tunings(call.kernel) > tunings_before and any(output.zeroed for output in call.outputs):
            return run(call, first)  # The autotuner's own runs have added to them.
        if _log.isEnabledFor(logging.DEBUG) and binary is not None and binary.hash not in _logged:
            _logged.add(binary.hash)
            sizes = binary.n_regs, binary.n_spills, binary.metadata.shared
            _log.debug("Compiled %s for %s: %d registers, %d spills, %d bytes shared.", call.name, device, *sizes)
    elif not first.is_meta:
        _interpret(call, inputs, outputs)
    return outputs


def _as_argument(x: Any) -> Any:
    if isinstance(x, Strided):
        return x.array
    return x.contiguous() if isinstance(x, Tensor) else x


def _allocate(output: Output, device: torch.device) -> Tensor:
    dtype = getattr(torch, output.dtype) if isinstance(output.dtype, str) else output.dtype
    allocate = torch.zeros if output.zeroed else torch.empty
    return allocate(tuple(output.shape), dtype=dtype, device=device)


def _interpret(call: Launch, inputs: list[Any], outputs: list[Tensor]) -> None:
    from meshwright_kernels_gpu.launching.interpreter import Memory, interpret

    def memory(x: Tensor) -> Memory:
        last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        nbytes = (last + 1) * x.itemsize if x.numel() else 0
        return Memory(x.data_ptr(), nbytes, dtype_name(x))

    interpret(call, [memory(x) if isinstance(x, Tensor) else x for x in inputs], list(map(memory, outputs)))


def can_time(x: Tensor) -> bool:
    return x.is_cuda and mode.instead is None and not torch.cuda.is_current_stream_capturing()


def seconds(function: Callable[..., Any], arrays: tuple[Any, ...], *, calls: int = 9, writes: int = 16) -> float:
    """The median of the device's own times for `function(*arrays)`, with a cold cache.

    Args:
        function: What is timed. A first call compiles, and does not count.
        arrays: Its arguments. With none, it runs on the current device.
        calls: How many are timed.
        writes: How often the cache is written over before each. The host gets ahead meanwhile, so its time is hidden.
    """
    new_event: Any = torch.cuda.Event
    with torch.cuda.device(arrays[0].device if arrays else None):
        function(*arrays)
        flush = torch.empty(2**25, dtype=torch.int64, device="cuda")
        events = [(new_event(enable_timing=True), new_event(enable_timing=True)) for _ in range(calls)]
        for start, end in events:
            for _ in range(writes):
                flush.zero_()
            flush.max()  # So that the cache holds nothing that must be written back.
            start.record()
            function(*arrays)
            end.record()
        torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1000


def _count_tunings(kernel: Any) -> int:
    """How many choices the autotuners around a kernel have made so far."""
    if not hasattr(kernel.fn, "arg_names"):
        return 0
    count = len(kernel.cache) if hasattr(kernel, "configs") else 0
    return count + _count_tunings(kernel.fn)
