"""What a stand-in holds, and how it gives its dense values. Its methods are private, to leave a tensor's names free."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from meshwright import QuantizedArray, UsageError
from meshwright.arrays.torch import exact
from meshwright_quant.implicit_arrays import ImplicitArray, Structure, dense_values, flatten


@dataclass(frozen=True)
class StandInInfo:
    """All of a stand-in but its tensors.

    Attributes:
        names: The attributes that hold those tensors.
        transposed: Whether the last two axes are swapped.
        batch: The axis along which a matrix is repeated, as matmul does with a weight when it cannot fold the batch of
            its input.
        detached: Whether its tensors get no gradients through it.
    """

    structure: Structure
    names: tuple[str, ...]
    dtype: torch.dtype
    transposed: bool = False
    batch: tuple[int, ...] = ()
    detached: bool = False

    @property
    def is_dense_view(self) -> bool:
        return self.structure.kind is DenseView


@dataclass(frozen=True)
class DenseView(ImplicitArray):
    """A read-only view of a materialized stand-in. As a plain tensor, it would take writes and lose them."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    def materialize(self) -> Tensor:
        return self.values


class StandInBase(Tensor):
    """`StandIn`, without the two hooks through which it meets operations."""

    _info: StandInInfo

    @staticmethod
    def __new__(cls: Any, info: StandInInfo, parts: list[Tensor]) -> Any:
        array = info.structure.unflatten(iter(parts))
        shape = list(array.shape)
        strides = list(array.values.stride()) if info.is_dense_view else _contiguous_strides(shape)
        if info.transposed:
            shape[-2:] = reversed(shape[-2:])
            strides[-2:] = reversed(strides[-2:])
        shape = [*info.batch, *shape]
        strides = [0] * len(info.batch) + strides
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=info.dtype, device=parts[0].device)

    def __init__(self, info: StandInInfo, parts: list[Tensor]) -> None:
        self._info = info
        vars(self).update(zip(info.names, parts, strict=True))

    @property
    def array(self) -> Any:
        """The quantized or implicit array."""
        parts = self._parts()
        if self._is_detached():
            parts = [part.detach() for part in parts]
        return self._info.structure.unflatten(iter(parts))

    def materialize(self) -> Tensor:
        """An ordinary tensor of the same values."""
        values = self._dense()
        is_new_memory = self._info.structure.kind is QuantizedArray and not self._info.batch
        return values if is_new_memory else values.clone()

    @classmethod
    def _wrap(cls, array: Any, dtype: torch.dtype) -> Self:
        structure, parts = flatten(array)
        names = tuple(f"_part_{path.replace('.', '__')}" for path in parts)
        return cls(StandInInfo(structure, names, dtype), list(parts.values()))

    @classmethod
    def _read_only(cls, values: Tensor) -> Self:
        return cls._wrap(DenseView(values), values.dtype)

    def _dense(self) -> Tensor:
        """The values, which may share memory with the array's."""
        info = self._info
        with exact(self._parts()[0]):
            values: Tensor = dense_values(self.array, info.dtype)
        if not info.is_dense_view:
            values = values.contiguous()
        if info.transposed:
            values = values.mT
        return values.expand(*info.batch, -1, -1) if info.batch else values

    def _parts(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._info.names]

    def _is_detached(self) -> bool:
        # nn.Parameter detaches whatever it is given, and a parameter's arrays must still train.
        return self._info.detached and not isinstance(self, nn.Parameter)

    def _parts_train(self) -> bool:
        return any(part.requires_grad for part in self._parts()) and not self._is_detached()

    def _changed(self, parts: list[Tensor] | None = None, **changes: Any) -> Self:
        """Another stand-in, with these tensors and these changes to its info."""
        changes.setdefault("detached", self._is_detached())
        return type(self)(replace(self._info, **changes), parts or self._parts())

    def __repr__(self) -> str:  # type: ignore[override]
        if self._info.is_dense_view:
            return f"StandIn({self._dense()!r})"
        array = self.array
        kind = array.quantizer.name if isinstance(array, QuantizedArray) else type(array).__name__
        return f"StandIn({kind}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copied = self._changed(copy.deepcopy(self._parts(), memo))
        if isinstance(self, nn.Parameter):
            return nn.Parameter(copied, self.requires_grad)
        return copied.requires_grad_(self.requires_grad)

    def __tensor_flatten__(self) -> tuple[list[str], StandInInfo]:
        return list(self._info.names), replace(self._info, detached=self._is_detached())


def stand_ins_in(arguments: Any) -> list[StandInBase]:
    """Those in any nest of lists, tuples and dicts."""
    if isinstance(arguments, list | tuple | dict):
        items = arguments.values() if isinstance(arguments, dict) else arguments
        return [stand_in for item in items for stand_in in stand_ins_in(item)]
    return [arguments] if isinstance(arguments, StandInBase) else []


def map_only(kind: type, function: Callable[[Any], Any], arguments: Any) -> Any:
    """A nest of lists, tuples and dicts, with `function(x)` for each x of that kind."""
    if type(arguments) in (list, tuple):
        return type(arguments)(map_only(kind, function, item) for item in arguments)
    if isinstance(arguments, dict):
        return {key: map_only(kind, function, item) for key, item in arguments.items()}
    return function(arguments) if isinstance(arguments, kind) else arguments


def write_error(action: str) -> UsageError:
    return UsageError(
        f"{action} would write to a stand-in or a view of one, which has no dense values to change. Write to "
        "its materialize(), or put a new stand_in in its place. Keep it from optimizers with requires_grad=False."
    )


def _contiguous_strides(shape: list[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * max(shape[axis + 1], 1)
    return strides
