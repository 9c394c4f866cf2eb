"""Keeps the results of a block's products for its recomputation.

torch's own selective checkpoints raise if a kept result is changed in place, if the second pass has other operations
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
from meshwright.arrays.torch import selecting

_OF_WEIGHTS = r"aten::(mm|addmm|_int_mm|_scaled_mm|_grouped_mm)|meshwright::\w*matmul"
_KEPT = {
    "dots_no_batch": re.compile(_OF_WEIGHTS),
    "dots": re.compile(rf"{_OF_WEIGHTS}|aten::(bmm|baddbmm|_scaled_dot_product\w*)|meshwright::\w*attention"),
}


@dataclass
class _Result:
    value: Any
    versions: list[int] | None = None


def contexts(policy: str) -> tuple[Any, Any]:
    """For the first pass, and for the later ones."""
    results: dict[tuple[Any, int], _Result] = {}
    return _Keeping(policy, results), _Reusing(policy, results)


class _Pass(TorchDispatchMode):
    def __init__(self, policy: str, results: dict[tuple[Any, int], _Result]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.policy = policy
        self.results = results
        self._calls: Counter[Any] = Counter()
        self._was_selecting = False

    def __enter__(self) -> Any:
        self._calls.clear()
        self._was_selecting = selecting.is_on
        selecting.is_on = True
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        selecting.is_on = self._was_selecting
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    def next_key(self, op: Any) -> tuple[Any, int]:
        self._calls[op] += 1
        return op, self._calls[op]


class _Keeping(_Pass):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        value = op(*args, **kwargs)
        if _is_kept(self.policy, op):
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
        """By memory, since not every view shares a version."""
        memory = _memory(written)
        for key in [key for key, result in self.results.items() if memory & _memory(result.value)]:
            del self.results[key]


class _Reusing(_Pass):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.results.pop(self.next_key(op), None) if _is_kept(self.policy, op) else None
        if result is not None and result.versions == _versions(result.value):
            return result.value
        return op(*args, **(kwargs or {}))


@cache
def _is_kept(policy: str, op: Any) -> bool:
    return _KEPT[policy].fullmatch(op.name()) is not None


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [x for x in trees.flatten(value).values() if isinstance(x, Tensor)]


def _versions(value: Any) -> list[int]:
    return [x._version for x in _tensors(value)]


def _memory(value: Any) -> set[Any]:
    return {x.untyped_storage() for x in _tensors(value) if x.layout == torch.strided}
