"""Selective gradient checkpointing: saves the results of a block's matmuls, so that they are not recomputed.

torch's own selective checkpoints raise if a saved result is changed in place, if the second pass has other operations
than the first, or if there is a third. Here a result that is not at hand is simply computed again.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from meshwright import trees
from meshwright.arrays.torch import selective_checkpointing

_WEIGHT_MATMULS = r"aten::(mm|addmm|_int_mm|_scaled_mm|_grouped_mm)|meshwright::\w*matmul"
_SAVED_OPS = {
    "dots_no_batch": re.compile(_WEIGHT_MATMULS),
    "dots": re.compile(rf"{_WEIGHT_MATMULS}|aten::(bmm|baddbmm|_scaled_dot_product\w*)|meshwright::\w*attention"),
}


@dataclass
class _Result:
    value: Any
    versions: list[int] | None = None


def selective_contexts(policy: str) -> tuple[Any, Any]:
    """The contexts for the first forward pass, and for the passes that recompute it."""
    results: dict[tuple[Any, int], _Result] = {}
    return _SavingPass(policy, results), _ReusingPass(policy, results)


class _Pass(TorchDispatchMode):
    def __init__(self, policy: str, results: dict[tuple[Any, int], _Result]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.policy = policy
        self.results = results
        self._calls: Counter[Any] = Counter()
        self._was_selecting = False

    def __enter__(self) -> Any:
        self._calls.clear()
        self._was_selecting = selective_checkpointing.is_on
        selective_checkpointing.is_on = True
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        selective_checkpointing.is_on = self._was_selecting
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def next_key(self, op: Any) -> tuple[Any, int]:
        """The op, and which of its calls in this pass this is."""
        self._calls[op] += 1
        return op, self._calls[op]


class _SavingPass(_Pass):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        value = op(*args, **kwargs)
        if _is_saved(self.policy, op):
            self.results[self.next_key(op)] = _Result(value)
        elif op._schema.is_mutable:
            self._forget(kwargs.get("out", args[:1]))
        return value

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        # Only out here does a detached tensor share its version with the one that the model holds.
        for result in self.results.values():
            result.value = trees.map_arrays(lambda _, x: x.detach(), result.value)
            result.versions = _versions(result.value)

    def _forget(self, written: Any) -> None:
        """Drop the results that an op has overwritten. It goes by storage, since not every view shares a version."""
        storages = _storages(written)
        overwritten = [key for key, result in self.results.items() if storages & _storages(result.value)]
        for key in overwritten:
            del self.results[key]


class _ReusingPass(_Pass):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.results.pop(self.next_key(op), None) if _is_saved(self.policy, op) else None
        if result is not None and result.versions == _versions(result.value):
            return result.value
        return op(*args, **(kwargs or {}))


@cache
def _is_saved(policy: str, op: Any) -> bool:
    return _SAVED_OPS[policy].fullmatch(op.name()) is not None


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [x for x in trees.flatten(value).values() if isinstance(x, Tensor)]


def _versions(value: Any) -> list[int]:
    return [x._version for x in _tensors(value)]


def _storages(value: Any) -> set[Any]:
    return {x.untyped_storage() for x in _tensors(value) if x.layout == torch.strided}
