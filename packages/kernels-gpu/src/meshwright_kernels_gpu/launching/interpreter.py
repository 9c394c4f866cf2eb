"""Triton's interpreter, for any `triton.jit` function, and stricter than it comes.

- Every access is checked: a load must lie inside an argument, and a store inside an output.
- An output that is not zeroed starts as NaN, or as -1, so that what a kernel fails to write shows.
- bf16 and FP8 are computed with ml_dtypes. Left alone, it does arithmetic on their bits, and truncates.
- Inline PTX of a few integer instructions runs.

All of Triton's private interface that this package uses is here.
"""

import ctypes
import inspect
import itertools
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import ml_dtypes
import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter as stock

from meshwright import MeshwrightError
from meshwright_kernels_gpu.launching import Launch, innermost, is_constant, ptx

_NARROW_FLOATS = {
    tl.bfloat16: ml_dtypes.bfloat16,
    tl.float8e4nv: ml_dtypes.float8_e4m3fn,
    tl.float8e5: ml_dtypes.float8_e5m2,
}
_TRITON_TYPE_NAMES = {"bool": "int1", "float8_e4m3fn": "float8e4nv", "float8_e5m2": "float8e5"}
_lock = threading.Lock()


class Memory(NamedTuple):
    """An array on the host. `size` is in bytes."""

    address: int
    size: int
    dtype: str


def interpret(call: Launch, inputs: list[Any], outputs: list[Memory], *, constants: bool = False) -> None:
    """Run every program of a launch on this memory. With `constants`, every keyword is a constant, as in JAX."""
    for memory, output in zip(outputs, call.outputs, strict=True):
        if memory.size and not output.zeroed:
            ctypes.memset(memory.address, 0xFF, memory.size)
    function = innermost(call.kernel).fn
    signature = inspect.signature(function)
    by_name = _with_tuned_arguments(call, dict(zip(signature.parameters, (*inputs, *outputs), strict=False)))
    bound = signature.bind(**{name: x for name, x in by_name.items() if name in signature.parameters})
    bound.apply_defaults()
    grid = call.grid(bound.arguments) if callable(call.grid) else call.grid
    grid = (*grid, 1, 1)[:3]
    readable = [x for x in (*inputs, *outputs) if isinstance(x, Memory)]
    constant_names = {name for name, parameter in signature.parameters.items() if is_constant(parameter)}
    if constants:
        constant_names.update(call.keywords)
    with _lock, _patched(function, _Builder(call.name, readable, outputs)), np.errstate(all="ignore"):
        arguments = {name: x if name in constant_names else _as_value(x) for name, x in bound.arguments.items()}
        stock.interpreter_builder.set_grid_dim(*grid)
        for index in itertools.product(*map(range, grid)):
            stock.interpreter_builder.set_grid_idx(*index)
            _rewritten(function)(**arguments)


def _with_tuned_arguments(call: Launch, arguments: dict[str, Any]) -> dict[str, Any]:
    """Add the keywords, an autotuner's first configuration, and what the heuristics give."""
    kernel = call.kernel
    arguments = arguments | call.keywords
    while kernel is not innermost(kernel):
        if hasattr(kernel, "configs"):
            arguments = kernel.configs[0].kwargs | arguments
        else:
            arguments |= {name: rule(arguments) for name, rule in kernel.values.items()}
        kernel = kernel.fn
    return arguments


def _as_value(x: Any) -> Any:
    if isinstance(x, Memory):
        pointer = tl.pointer_type(getattr(tl, _TRITON_TYPE_NAMES.get(x.dtype, x.dtype)))
        return tl.tensor(stock.TensorHandle(np.array([x.address], np.uint64), pointer), pointer)
    if isinstance(x, tl.constexpr):
        return x.value
    return tuple(map(_as_value, x)) if isinstance(x, tuple) else stock._implicit_cvt(x)


@cache
def _rewritten(function: Any) -> Any:
    return stock.InterpretedFunction(function).rewrite()


@contextmanager
def _patched(function: Any, builder: "_Builder") -> Iterator[None]:
    def call_inside(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(kernel.fn)(*args, **kwargs)

    overrides = {name: getattr(builder, name) for name in vars(_Builder) if not name.startswith("_")}
    overrides["options"] = replace(stock.interpreter_builder.options, sanitize_overflow=False)
    with ExitStack() as stack:
        stack.callback(stock._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core})).restore)
        stack.enter_context(patch.multiple(stock.interpreter_builder, create=True, **overrides))
        # That of Triton 3.6 fails with NumPy 2.4.
        stack.enter_context(patch.object(tl.tensor, "__index__", lambda x: int(x.handle.data.item())))
        for function_class in (triton.JITFunction, stock.InterpretedFunction):
            stack.enter_context(patch.object(function_class, "__call__", call_inside))
        yield


class _Builder:
    """Overrides of the methods of the interpreter's builder."""

    def __init__(self, name: str, readable: list[Memory], writable: list[Memory]) -> None:
        self._name = name
        self._readable = readable
        self._writable = writable

    def _stock(self, method: str, *args: Any) -> Any:
        return getattr(stock.InterpreterBuilder, method)(stock.interpreter_builder, *args)

    def _check(self, pointers: Any, mask: Any, allowed: list[Memory], violation: str) -> None:
        used = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if used.size:
            low = int(used.min())
            high = int(used.max())
            if not any(address <= low and high < address + size for address, size, _ in allowed):
                program = stock.interpreter_builder.grid_idx
                raise MeshwrightError(f"Program {program} of {self._name} {violation}. Check its offsets and its mask.")

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        self._check(pointers, mask, self._readable, "loads from outside its arrays")
        return self._stock("create_masked_load", pointers, mask, *rest)

    def create_masked_store(self, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check(pointers, mask, self._writable, "stores outside its outputs")
        return self._stock("create_masked_store", pointers, value, mask, *rest)

    def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        self._check(pointers, mask, self._writable, "updates outside its outputs")
        return self._stock("create_atomic_rmw", op, pointers, value, mask, *rest)

    def create_atomic_cas(self, pointers: Any, *rest: Any) -> Any:
        self._check(pointers, SimpleNamespace(data=True), self._writable, "updates outside its outputs")
        return self._stock("create_atomic_cas", pointers, *rest)

    def cast_impl(self, x: Any, dtype: Any) -> Any:
        if x.dtype.scalar not in _NARROW_FLOATS and dtype.scalar not in _NARROW_FLOATS:
            return self._stock("cast_impl", x, dtype)
        return _narrowed(_widened(x).data, dtype.scalar)

    def create_fp_to_fp(self, x: Any, dtype: Any, rounding: Any) -> Any:
        return self.cast_impl(x, dtype)

    def get_bf16(self, value: float) -> Any:
        return _narrowed(np.array([value], np.float32), tl.bfloat16)

    def binary_op(self, a: Any, b: Any, op: Any) -> Any:
        if a.dtype.scalar not in _NARROW_FLOATS:
            return self._stock("binary_op", a, b, op)
        result = op(_widened(a).data, _widened(b).data)
        return stock.TensorHandle(result, tl.int1) if result.dtype == bool else _narrowed(result, a.dtype.scalar)

    def unary_op(self, x: Any, op: Any) -> Any:
        if x.dtype.scalar not in _NARROW_FLOATS:
            return self._stock("unary_op", x, op)
        return _narrowed(op(_widened(x).data), x.dtype.scalar)

    def create_dot(self, a: Any, b: Any, *rest: Any) -> Any:
        return self._stock("create_dot", _widened(a), _widened(b), *rest)

    def create_inline_asm(self, text: str, constraints: str, values: Any, types: Any, pure: bool, pack: int) -> Any:
        dtypes = [np.dtype(stock._get_np_dtype(result_type.scalar)) for result_type in types]
        results = ptx.run(text, [value.data for value in values], dtypes, pack)
        return SimpleNamespace(
            get_result=lambda result_index: stock.TensorHandle(results[result_index], types[result_index].scalar)
        )


def _widened(x: Any) -> Any:
    narrow = _NARROW_FLOATS.get(x.dtype.scalar)
    return x if narrow is None else stock.TensorHandle(x.data.view(narrow).astype(np.float32), tl.float32)


def _narrowed(values: Any, dtype: Any) -> Any:
    stored = stock._get_np_dtype(dtype)
    return stock.TensorHandle(values.astype(_NARROW_FLOATS.get(dtype, stored)).view(stored), dtype)
