"""Sends jax-triton's launches to jaxlib's typed handler, whose calls XLA can gather into CUDA graphs.

jax-triton 0.3 still calls the untyped one, for which the host unpacks and launches each kernel by itself.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

_UNTYPED = "triton_kernel_call"
_TYPED = "triton_kernel_call_ffi"
_FIRST_JAX_WITH_TYPED_HANDLER = 0, 11, 2


def capturable(call: Callable[..., Any], outputs: Sequence[jax.ShapeDtypeStruct], *arrays: jax.Array) -> Any:
    """Return `call(*arrays)`, which is one `triton_call` with these outputs, in a form that graph capture can take."""
    if jax.__version_info__ < _FIRST_JAX_WITH_TYPED_HANDLER:
        return call(*arrays)
    return _LAUNCH.bind(*arrays, call=call, outputs=tuple((output.shape, output.dtype) for output in outputs))


def _lower(context: Any, *operands: Any, call: Callable[..., Any], outputs: Any) -> Any:
    results = mlir.lower_fun(call, multiple_results=True)(context, *operands)
    attributes = getattr(results[0].owner, "attributes", {})
    if "call_target_name" in attributes and attributes["call_target_name"].value == _UNTYPED:
        attributes["call_target_name"] = ir.StringAttr.get(_TYPED)
        attributes["mhlo.backend_config"] = ir.DictAttr.get({"opaque": attributes["backend_config"]})
        attributes["backend_config"] = ir.StringAttr.get("")
        attributes["api_version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 1)
    return results


_LAUNCH = Primitive("meshwright_triton_launch")
_LAUNCH.multiple_results = True
_LAUNCH.def_impl(lambda *arrays, call, outputs: call(*arrays))
_LAUNCH.def_abstract_eval(lambda *_, call, outputs: [jax.core.ShapedArray(*output) for output in outputs])
mlir.register_lowering(_LAUNCH, _lower)
