"""A stand-in's `__torch_dispatch__`: views and copies stay compact where they can, and writes are refused."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright_quant.implicit_arrays import DTYPES
from meshwright_quant.implicit_arrays.torch.above_autograd import try_matmul
from meshwright_quant.implicit_arrays.torch.tensor import StandInBase, map_only, stand_ins_in, write_error


def handle_op(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    first = args[0] if args else None
    if name == "copy_" and isinstance(first, StandInBase):
        return _copy_from(first, args[1])
    if stand_ins_in(list(_written_arguments(func, args, kwargs))):
        raise write_error(name)
    result = try_matmul(name, args, kwargs)
    if result is not NotImplemented:
        return result
    result = func.decompose(*args, **kwargs)  # In inference mode, operations such as `to` arrive whole.
    if result is not NotImplemented:
        return result
    if isinstance(first, StandInBase) and func.is_view:
        # A view must be an inference tensor exactly if its base is.
        with torch.inference_mode(first.is_inference()), torch.no_grad():
            return _view(func, name, first, args[1:], kwargs)
    if name in ("clone", "_to_copy"):
        result = _compact_copy(args[0], **kwargs)
        if result is not NotImplemented:
            return result
    args, kwargs = map_only(StandInBase, StandInBase._dense, (args, kwargs))
    return func(*args, **kwargs)


def _written_arguments(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(argument.name)


def _view(func: Any, name: str, w: StandInBase, args: Any, kwargs: Any) -> Any:
    if name in ("detach", "alias"):
        return w._changed(detached=name == "detach" or w._is_detached())
    is_compact = w.ndim >= 2 and not w._info.is_dense_view
    if is_compact and name in ("expand", "view", "_reshape_alias") and isinstance(args[0], list):
        shape = tuple(args[0])
        if shape == w.shape:
            return w._changed()
        if name == "expand" and w.ndim == 2 and shape[1:] == w.shape:
            return w._changed(batch=shape[:1])
    if is_compact and name in ("t", "transpose", "permute"):
        # Distinct sizes show where the axes go.
        sizes = tuple(range(2, w.ndim + 2))
        permuted = func(torch.empty(sizes, device="meta"), *args, **kwargs).shape
        if permuted == sizes:
            return w._changed()
        if permuted == (*sizes[:-2], sizes[-1], sizes[-2]):
            return w._changed(transposed=not w._info.transposed)
    views = func(w._dense().detach(), *args, **kwargs)
    return map_only(Tensor, w._read_only, views)


def _compact_copy(
    w: StandInBase, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any
) -> Any:
    """A copy that is a stand-in too, or NotImplemented."""
    dtype = dtype or w.dtype
    device = device or w.device
    is_reordered = memory_format not in (None, torch.preserve_format) and (w._info.transposed or w.ndim > 3)
    is_view = w._info.is_dense_view or w._info.batch
    if is_view or is_reordered or str(dtype).removeprefix("torch.") not in DTYPES:
        return NotImplemented
    is_moved = torch.empty(0, device=device).device != w.device
    if not w._parts_train():
        non_blocking = options.get("non_blocking", False)
        parts = [part.to(device, copy=True, non_blocking=non_blocking) for part in w._parts()]
        return w._changed(parts, dtype=dtype)
    if is_moved:
        raise UsageError(
            f"Moving this stand-in to {device} would part it from the tensors that its optimizer updates. "
            "Move those first, and call stand_in again."
        )
    return w._changed(dtype=dtype)


def _copy_from(w: StandInBase, source: Any) -> StandInBase:
    """The one write that can be kept, and all that load_state_dict needs."""
    if not isinstance(source, StandInBase) or w._info.is_dense_view or _format_of(source) != _format_of(w):
        raise write_error("Copying from anything but a stand-in of the same format and shape")
    for part, values in zip(w._parts(), source._parts(), strict=True):
        part.copy_(values)
    return w


def _format_of(w: StandInBase) -> Any:
    return w._info.structure, w._info.transposed, w.shape, [part.shape for part in w._parts()]
