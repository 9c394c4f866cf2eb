"""The stand-in as a tensor subclass.

It meets an operation twice. Above autograd, `__torch_function__` takes products, so that a kernel's
own backward pass is used and a user's arrays get gradients. Below it, `__torch_dispatch__` sees all
the rest, with a schema that says what is written and what is a view.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray, UsageError
from meshwright.arrays.torch import autocast, exact
from meshwright_quant.implicit_arrays import DTYPES, ImplicitArray, Structure, check_dtype, dense, product, split
from meshwright_quant.implicit_arrays.torch.products import PRODUCTS

# What reads no values, or answers with a stand-in: arrays that train need not be materialized for it.
_LAZY = frozenset({
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "storage_offset", "element_size"),
    *("untyped_storage", "data_ptr", "get_device", "has_names", "__reduce_ex__"),
    *("t", "transpose", "permute", "detach", "requires_grad_", "copy_"),
    *("to", "type_as", "cpu", "cuda", "half", "bfloat16", "float", "double"),
})  # fmt: skip
_EXPORTS = frozenset({"numpy", "tolist", "__array__"})


@dataclass(frozen=True)
class _Form:
    """All of a stand-in but its tensors.

    `transposed` swaps the last two axes. `batch` is the axis along which a matrix is repeated, as matmul
    does with a weight when it cannot fold the batch of its input.
    """

    structure: Structure
    names: tuple[str, ...]
    dtype: torch.dtype
    transposed: bool = False
    batch: tuple[int, ...] = ()
    detached: bool = False


@dataclass(frozen=True)
class _ReadOnly(ImplicitArray):
    """A view of a materialized stand-in. As a plain tensor, it would take writes and lose them."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def materialize(self) -> Tensor:
        return self.values


class StandIn(Tensor):
    """A read-only tensor whose values are those of a quantized or implicit array."""

    _form: _Form

    @staticmethod
    def __new__(cls: Any, form: _Form, parts: list[Tensor]) -> Any:
        array = form.structure.join(iter(parts))
        if isinstance(array, _ReadOnly):
            shape = list(array.shape)
            strides = list(array.values.stride())
        else:
            shape = list(array.shape)
            strides = [1] * len(array.shape)
            for axis in reversed(range(len(shape) - 1)):
                strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
        if form.transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        shape = [*form.batch, *shape]
        strides = [0] * len(form.batch) + strides
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=form.dtype, device=parts[0].device)

    def __init__(self, form: _Form, parts: list[Tensor]) -> None:
        self._form = form
        vars(self).update(zip(form.names, parts, strict=True))

    @property
    def array(self) -> Any:
        """The quantized or implicit array."""
        parts = self._parts()
        return self._form.structure.join((part.detach() for part in parts) if self._detached() else iter(parts))

    def materialize(self) -> Tensor:
        """An ordinary tensor of the same values."""
        values = self._dense()
        fresh = self._form.structure.kind is QuantizedArray and not self._form.batch
        return values if fresh else values.clone()

    def _dense(self) -> Tensor:
        with exact(self._parts()[0]):
            values: Tensor = dense(self.array, self._form.dtype)
        values = values if self._form.structure.kind is _ReadOnly else values.contiguous()
        values = values.mT if self._form.transposed else values
        return values.expand(*self._form.batch, -1, -1) if self._form.batch else values

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._form.names]

    def _detached(self) -> bool:
        # nn.Parameter detaches whatever it is given, and a parameter's arrays must still train.
        return self._form.detached and not isinstance(self, nn.Parameter)

    def _trains(self) -> bool:
        return any(part.requires_grad for part in self._parts()) and not self._detached()

    def _with(self, parts: list[Tensor] | None = None, **changes: Any) -> "StandIn":
        return StandIn(replace(self._form, **{"detached": self._detached(), **changes}), parts or self._parts())

    def __repr__(self) -> str:  # type: ignore[override]
        if isinstance(array := self.array, _ReadOnly):
            return f"StandIn({self._dense()!r})"
        kind = array.quantizer.name if isinstance(array, QuantizedArray) else type(array).__name__
        return f"StandIn({kind}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = self._with(copy.deepcopy(self._parts(), memo))
        if isinstance(self, nn.Parameter):
            return nn.Parameter(twin, self.requires_grad)
        return twin.requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], _Form]:
        return list(self._form.names), replace(self._form, detached=self._detached())

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: _Form, shape: Any, strides: Any) -> "StandIn":
        return StandIn(form, [parts[name] for name in form.names])

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return _call(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            return _dispatch(func, args, kwargs or {})


def wrap(array: Any, dtype: Any) -> StandIn:
    check_dtype(dtype, str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None)
    return _wrap(array, dtype)


def _wrap(array: Any, dtype: torch.dtype) -> StandIn:
    structure, parts = split(array)
    names = tuple(f"_part_{path.replace('.', '__')}" for path in parts)
    return StandIn(_Form(structure, names, dtype), list(parts.values()))


def _stand_ins(value: Any) -> list[StandIn]:
    if isinstance(value, list | tuple | dict):
        return [found for item in (value.values() if isinstance(value, dict) else value) for found in _stand_ins(item)]
    return [value] if isinstance(value, StandIn) else []


def _map(function: Callable[[Any], Any], value: Any, kind: type = StandIn) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_map(function, item, kind) for item in value)
    if isinstance(value, dict):
        return {key: _map(function, item, kind) for key, item in value.items()}
    return function(value) if isinstance(value, kind) else value


def _refusal(action: str) -> UsageError:
    return UsageError(
        f"{action} would write to a stand-in or a view of one, which has no dense values to change. Write to "
        "its materialize(), or put a new stand_in in its place. Keep it from optimizers with requires_grad=False."
    )


def _contract(x: Any, w: Any, axis: int) -> Any:
    if not (isinstance(w, StandIn) and isinstance(x, Tensor) and w.ndim == 2 and x.ndim and x.is_floating_point()):
        return NotImplemented
    if axis != (0 if w._form.transposed else 1) or x.shape[-1] != w.shape[axis] or x.device != w.device:
        return NotImplemented
    if w.requires_grad and torch.is_grad_enabled() and not w._trains():
        return NotImplemented  # Below autograd the product is met again, and then the weight has a gradient.
    if (x := autocast(x)).dtype != autocast(torch.empty(0, dtype=w.dtype, device=w.device)).dtype:
        return NotImplemented
    return product(_attached(x) if isinstance(x, StandIn) and x._trains() else x, w.array)


def _product(name: str, args: Any, kwargs: Any) -> Any:
    if name == "bmm" and len(args) == 2 and not kwargs and isinstance(args[1], StandIn):
        x, w = args
        repeated = w._form.batch == x.shape[:-2] and x.ndim == 3 and not w.requires_grad
        return _contract(x, w._with(batch=()), 0) if repeated else NotImplemented
    if name not in PRODUCTS or kwargs.keys() & {"out", "out_dtype"}:
        return NotImplemented
    return PRODUCTS[name](_contract, *args, **kwargs)


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return _wrap(_ReadOnly(values.detach()), values.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_attach: Any = _Attach.apply


def _attached(w: StandIn) -> Any:
    """A stand-in of the same values, from which autograd finds the way to the arrays of `w`."""
    return _attach(w._dense()) if w._trains() else w


def _call(func: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(func, "__name__", "")
    if name == "__set__" and func.__self__ is Tensor.data:
        raise _refusal("Assigning to .data")
    if name == "__format__" and args[0].ndim == 0:
        return format(args[0].item(), args[1])
    if name == "__dlpack__":
        raise UsageError("A stand-in has no dense memory to share. Export its materialize().")
    if name in _EXPORTS:
        exported = func(args[0].materialize().detach(), *args[1:], **kwargs)
        if name != "tolist":
            exported.setflags(write=False)
        return exported
    if torch.is_grad_enabled() and any(w._trains() for w in _stand_ins((args, kwargs))):
        return _call_with_gradients(func, name, args, kwargs)
    result = _product(name, args, kwargs)
    return func(*args, **kwargs) if result is NotImplemented else result


def _call_with_gradients(func: Any, name: str, args: Any, kwargs: Any) -> Any:
    """For stand-ins whose own arrays train, which autograd does not see."""
    if name in _LAZY or name.startswith(("is_", "_is_")):
        result = func(*args, **kwargs)
        if isinstance(result, StandIn) and result._form.structure.kind is not _ReadOnly:
            _leave_graph([result])
            return result
        if not (isinstance(result, Tensor) and result.is_floating_point()):
            return result
    _leave_graph(_stand_ins((args, kwargs)))
    result = _product(name, args, kwargs)
    return func(*_map(_attached, args), **_map(_attached, kwargs)) if result is NotImplemented else result


def _leave_graph(stand_ins: list[StandIn]) -> None:
    """A compiled graph has no gradients for the tensors inside its inputs. This error makes a graph break."""
    if any(w._trains() and isinstance(w._parts()[0], torch._subclasses.FakeTensor) for w in stand_ins):
        raise NotImplementedError("A stand-in whose tensors train cannot be compiled. Leave out fullgraph=True.")


def _dispatch(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.overloadpacket.__name__
    w = args[0] if args else None
    if name == "copy_" and isinstance(w, StandIn):
        return _load(w, args[1])
    if _stand_ins(list(_written(func, args, kwargs))):
        raise _refusal(name)
    if (result := _product(name, args, kwargs)) is not NotImplemented:
        return result
    # In inference mode, operations such as `to` arrive whole.
    if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    if isinstance(w, StandIn) and func.is_view:
        # A view must be an inference tensor exactly if its base is.
        with torch.inference_mode(w.is_inference()), torch.no_grad():
            return _view(func, name, w, args[1:], kwargs)
    if name in ("clone", "_to_copy") and (result := _copy(args[0], **kwargs)) is not NotImplemented:
        return result
    return func(*_map(StandIn._dense, args), **_map(StandIn._dense, kwargs))


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    for index, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield args[index] if index < len(args) else kwargs.get(argument.name)


def _view(func: Any, name: str, w: StandIn, args: Any, kwargs: Any) -> Any:
    if name in ("detach", "alias"):
        return w._with(detached=name == "detach" or w._detached())
    compact = w.ndim >= 2 and w._form.structure.kind is not _ReadOnly
    if compact and name in ("expand", "view", "_reshape_alias") and isinstance(args[0], list):
        if tuple(args[0]) == w.shape:
            return w._with()
        if name == "expand" and w.ndim == 2 and tuple(args[0][1:]) == w.shape:
            return w._with(batch=(args[0][0],))
    if compact and name in ("t", "transpose", "permute"):
        # Distinct sizes show where the axes go.
        sizes = tuple(range(2, w.ndim + 2))
        order = func(torch.empty(sizes, device="meta"), *args, **kwargs).shape
        if order in (sizes, (*sizes[:-2], sizes[-1], sizes[-2])):
            return w._with(transposed=w._form.transposed ^ (order != sizes))
    views = func(w._dense().detach(), *args, **kwargs)
    return _map(lambda view: _wrap(_ReadOnly(view), view.dtype), views, Tensor)


def _copy(w: StandIn, dtype: Any = None, device: Any = None, memory_format: Any = None, **options: Any) -> Any:
    dtype = dtype or w.dtype
    device = device or w.device
    reordered = memory_format not in (None, torch.preserve_format) and (w._form.transposed or w.ndim > 3)
    is_view = w._form.structure.kind is _ReadOnly or w._form.batch
    if is_view or reordered or str(dtype).removeprefix("torch.") not in DTYPES:
        return NotImplemented
    moved = torch.empty(0, device=device).device != w.device
    if w._trains() and moved:
        raise UsageError(
            f"Moving this stand-in to {device} would part it from the tensors that its optimizer updates. "
            "Move those first, and call stand_in again."
        )
    blocking = {"non_blocking": options.get("non_blocking", False)}
    parts = w._parts() if w._trains() else [part.to(device, copy=True, **blocking) for part in w._parts()]
    return w._with(parts, dtype=dtype)


def _load(w: StandIn, source: Any) -> StandIn:
    """The one write that can be kept, and all that load_state_dict needs."""

    def format_of(w: StandIn) -> Any:
        return w._form.structure, w._form.transposed, w.shape, [part.shape for part in w._parts()]

    if not isinstance(source, StandIn) or w._form.structure.kind is _ReadOnly or format_of(source) != format_of(w):
        raise _refusal("Copying from anything but a stand-in of the same format and shape")
    for part, values in zip(w._parts(), source._parts(), strict=True):
        part.copy_(values)
    return w
