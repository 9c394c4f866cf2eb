"""The stand-in as a tensor subclass.

It meets an operation twice. Above autograd, `__torch_function__` takes matmuls, so that a kernel's
own backward pass is used and a user's arrays get gradients. Below it, `__torch_dispatch__` sees all
the rest, with a schema that says what is written and what is a view.
"""

from typing import Any

import torch
from torch import Tensor

from meshwright_quant.implicit_arrays import check_dtype
from meshwright_quant.implicit_arrays.torch.above_autograd import handle_function
from meshwright_quant.implicit_arrays.torch.below_autograd import handle_op
from meshwright_quant.implicit_arrays.torch.tensor import StandInBase, StandInInfo


class StandIn(StandInBase):
    """A read-only tensor whose values are those of a quantized or implicit array."""

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], info: StandInInfo, shape: Any, strides: Any) -> "StandIn":
        return StandIn(info, [parts[name] for name in info.names])

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return handle_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            return handle_op(func, args, kwargs or {})


def wrap(array: Any, dtype: Any) -> StandIn:
    name = str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None
    check_dtype(dtype, name)
    return StandIn._wrap(array, dtype)
