"""A stand-in's `__torch_function__`: matmuls go to a kernel, and a user's arrays get their gradients."""

from typing import Any

import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays.torch import autocast
from meshwright_quant.implicit_arrays import matmul_transposed
from meshwright_quant.implicit_arrays.torch.matmuls import MATMULS
from meshwright_quant.implicit_arrays.torch.tensor import StandInBase, map_only, stand_ins_in, write_error

# What reads no values, or answers with a stand-in: arrays that train need not be materialized for it.
_LAZY = frozenset({
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset", "element_size"),
    *("untyped_storage", "data_ptr", "get_device", "has_names", "__reduce_ex__"),
    *("t", "transpose", "permute", "detach", "requires_grad_", "copy_"),
    *("to", "type_as", "cpu", "cuda", "half", "bfloat16", "float", "double"),
})  # fmt: skip
_EXPORTS = frozenset({"numpy", "tolist", "__array__"})


def handle_function(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__set__" and func.__self__ is Tensor.data:
        raise write_error("Assigning to .data")
    if name == "__format__" and args[0].ndim == 0:
        return format(args[0].item(), args[1])
    if name == "__dlpack__":
        raise UsageError("A stand-in has no dense memory to share. Export its materialize().")
    if name in _EXPORTS:
        exported = func(args[0].materialize().detach(), *args[1:], **kwargs)
        if name != "tolist":
            exported.setflags(write=False)
        return exported
    if torch.is_grad_enabled() and any(w._parts_train() for w in stand_ins_in((args, kwargs))):
        return _call_with_gradients(func, name, args, kwargs)
    result = try_matmul(name, args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


def try_matmul(name: str, args: Any, kwargs: Any) -> Any:
    """The function's result, if it is a matmul that needs no dense weight. Otherwise NotImplemented."""
    if name == "bmm" and len(args) == 2 and not kwargs and isinstance(args[1], StandInBase):
        x, w = args
        is_repeated_matrix = w._info.batch == x.shape[:-2] and x.ndim == 3 and not w.requires_grad
        return _contract(x, w._changed(batch=()), 0) if is_repeated_matrix else NotImplemented
    if name not in MATMULS or kwargs.keys() & {"out", "out_dtype"}:
        return NotImplemented
    return MATMULS[name](_contract, *args, **kwargs)


def _contract(x: Any, w: Any, axis: int) -> Any:
    """Sum the last axis of `x` with that axis of `w`, which must be the `in` axis of a matrix that stands in."""
    if not (isinstance(w, StandInBase) and isinstance(x, Tensor) and w.ndim == 2 and x.ndim and x.is_floating_point()):
        return NotImplemented
    in_axis = 0 if w._info.transposed else 1
    if axis != in_axis or x.shape[-1] != w.shape[axis] or x.device != w.device:
        return NotImplemented
    if w.requires_grad and torch.is_grad_enabled() and not w._parts_train():
        return NotImplemented  # Below autograd the matmul is met again, and then the weight has a gradient.
    x = autocast(x)
    weight_dtype = autocast(torch.empty(0, dtype=w.dtype, device=w.device)).dtype
    if x.dtype != weight_dtype:
        return NotImplemented
    if isinstance(x, StandInBase):
        x = _attached(x)
    return matmul_transposed(x, w.array)


def _call_with_gradients(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """For stand-ins whose own arrays train, which autograd does not see."""
    if name in _LAZY or name.startswith(("is_", "_is_")):
        result = func(*args, **kwargs)
        if isinstance(result, StandInBase) and not result._info.is_dense_view:
            _break_compiled_graph([result])
            return result
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
    _break_compiled_graph(stand_ins_in((args, kwargs)))
    result = try_matmul(name, args, kwargs)
    if result is not NotImplemented:
        return result
    args, kwargs = map_only(StandInBase, _attached, (args, kwargs))
    return func(*args, **kwargs)


def _break_compiled_graph(stand_ins: list[StandInBase]) -> None:
    """A compiled graph has no gradients for the tensors inside its inputs. This error makes a graph break."""
    if any(w._parts_train() and isinstance(w._parts()[0], torch._subclasses.FakeTensor) for w in stand_ins):
        raise NotImplementedError("A stand-in whose tensors train cannot be compiled. Leave out fullgraph=True.")


def _attached(w: StandInBase) -> Any:
    """A stand-in of the same values, from which autograd finds the way to the arrays of `w`."""
    return _attach(w._dense(), type(w)) if w._parts_train() else w


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, stand_in_type: type[StandInBase]) -> Tensor:
        return stand_in_type._read_only(values.detach())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


_attach: Any = _Attach.apply
