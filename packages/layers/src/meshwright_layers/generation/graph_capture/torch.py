"""Replays a step of decoding: as a CUDA graph, or on the CPU from a recording of its ops.

A recording keeps every tensor of the step, so no view is made again, and a native kernel is called with the addresses
that it had. Each number that the step's Python read from a tensor must come out as before, or the step runs as usual.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright.arrays.torch import are_plain, exact, recording
from meshwright.runtime.graphs.torch import Graph, Watch, capture, rehearsal

# A step whose tensors are larger spends little of its time in Python.
_MOST_BYTES = 2**28
_MOST_RECORDINGS = 3
_FIRST_CAPTURED = 2
_ATEN: Any = torch.ops.aten
_ALLOCATING = {_ATEN.empty, _ATEN.empty_like, _ATEN.empty_strided, _ATEN.new_empty, _ATEN.new_empty_strided}
# These reach a tensor's values, and call no op.
_PEEKING = {"tolist", "numpy", "data_ptr", "storage", "untyped_storage", "__array__", "__dlpack__", "tensor_split"}


class Graphed:
    """Calls a step of `model` on a GPU, whose arguments keep their shapes. Once warm, it is a CUDA graph."""

    def __init__(self, model: nn.Module) -> None:
        self._watch = Watch(model)
        self._calls = 0
        self._values: list[int] = []
        self.graph: Graph | None = None

    def __call__(self, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._watch.has_hooks():
            return step(*inputs)
        self._calls += 1
        if self._calls == _FIRST_CAPTURED:
            self.graph = capture(step, inputs, self._values)
        if self.graph is not None:
            return self.graph.replay(*inputs)
        with rehearsal() as self._values:
            return step(*inputs)


class Replayed:
    """Calls a step of `model` that has no gradient, and whose arguments keep their shapes.

    Its only effect may be to put values into tensors by index, so that it can be run twice. The first call warms it up,
    the second is recorded, and the third must agree with a replay in every bit. A hook on the model needs its Python,
    so nothing is replayed while there is one.
    """

    def __init__(self, model: nn.Module) -> None:
        self._watch = Watch(model)
        self._tape: _Tape | None = None
        self._is_warm = False
        self._is_trusted = False
        self._recordings = 0

    def __call__(self, step: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if self._watch.has_hooks() or not self._is_warm:
            self._is_warm = True
            return step(*inputs)
        if self._tape is not None and (replayed := self._tape.replay(inputs)) is not None:
            if self._is_trusted:
                return replayed
            self._is_trusted = torch.equal(replayed, result := step(*inputs))
            if not self._is_trusted:
                self._give_up()
            return result
        if self._recordings == _MOST_RECORDINGS:
            self._give_up()
            return step(*inputs)
        self._tape = _Tape()
        self._is_trusted = False
        self._recordings = self._recordings + 1
        result = self._tape.record(step, inputs)
        if not self._tape.is_whole:
            self._give_up()
        return result

    def _give_up(self) -> None:
        self._tape = None
        self._recordings = _MOST_RECORDINGS


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_whole = True
        # Each returns something true if the replay must end.
        self._steps: list[Callable[[], Any]] = []
        self._own: dict[int, Tensor] = {}
        self._used: list[Tensor] = []
        self._bytes = 0
        self._peeks = _Peeks()

    def record(self, step: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
        self._inputs = [x.clone() for x in inputs]
        recording.launched = self._launched
        try:
            with self._peeks, self:
                self._result = step(*self._inputs)
        finally:
            recording.launched = None
        self.is_whole &= not self._peeks.at
        return self._result.clone()

    def replay(self, inputs: Sequence[Tensor]) -> Tensor | None:
        """None if the step would now take another course."""
        with torch.inference_mode(), exact(self._result):
            for kept, x in zip(self._inputs, inputs, strict=True):
                kept.copy_(x)
            for step in self._steps:
                if step():
                    return None
        return self._result.clone()

    def _launched(self, launch: Callable[[], None], tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            self._peeks.at.remove(id(x))
        if self.is_whole:
            self._steps.append(launch)
            # Aliases, which keep the memory even if a parameter is given other `data`.
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                self._used += [x.detach() for x in tensors]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tensor made of Python's numbers must start from them each time.
        op = _ATEN.clone.default if op is _ATEN.lift_fresh.default else op
        recording.launched = None  # A custom op repeats its own launches.
        try:
            result = (call := partial(op, *args, **kwargs or {}))()
        finally:
            recording.launched = self._launched
        if self.is_whole and not self._note(call, result):
            self.is_whole = False
            for held in (self._steps, self._own, self._used):
                held.clear()
        return result

    def _note(self, call: "partial[Any]", result: Any) -> bool:
        """Whether the op can be replayed."""
        op: Any = call.func
        results = result if isinstance(result, tuple | list) else (result,)
        given = [x for it in (*call.args, *call.keywords.values()) for x in _tensors(it)]
        if not all(x.is_cpu and x.layout is torch.strided and are_plain(x) for x in (*given, *_tensors(results))):
            return False
        if op._schema.is_mutable and op is not _ATEN.detach_.default:
            self._steps.append(partial(_in_place, call))
            is_a_put = op is _ATEN.index_put_.default and not any(call.args[3:])
            is_own = result is not None and all(_memory(x) in self._own for x in _tensors(results))
            return (is_a_put or is_own) and torch.Tag.inplace_view not in op.tags
        read = set(map(_memory, given))
        made = [not isinstance(x, Tensor) or _memory(x) not in read for x in results]
        if not any(made):
            return True
        for x in _tensors(results):
            self._own[_memory(x)], self._bytes = x, self._bytes + x.nbytes
        if op.overloadpacket not in _ALLOCATING:
            self._steps.append(partial(_differs, call, results))
        return all(made) and self._bytes <= _MOST_BYTES


class _Peeks(TorchFunctionMode):
    """Lists the tensors whose memory was handed out."""

    def __init__(self) -> None:
        super().__init__()
        self.at: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", None) in _PEEKING:
            self.at.append(id(args[0]))
        return function(*args, **kwargs or {})


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in (value if isinstance(value, tuple | list) else (value,)) if isinstance(x, Tensor)]


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _in_place(call: Callable[[], Any]) -> None:
    call()


def _differs(call: Callable[[], Any], kept: Sequence[Any]) -> bool:
    """Whether a number or a shape is not as it was. Tensors are written over those that were recorded."""
    result = call()
    for old, new in zip(kept, result if isinstance(result, tuple | list) else (result,), strict=True):
        if not isinstance(old, Tensor):
            if old != new:
                return True
        elif old.shape != new.shape:
            return True
        else:
            old.copy_(new)
    return False
