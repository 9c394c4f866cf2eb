"""A copy of a module with synthetic weights, cheap enough to probe a model of any size.

The twin has the real architecture, depth and widths. Its large weights are overlapping views of a
short random vector, and products with them are taken at low rank, so it needs almost no memory.
"""

import copy
import inspect
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import GeneratorType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from meshwright.runtime.run import outside_run

_M = TypeVar("_M", bound=nn.Module)
_LARGE = 2**15
_RANK = 32
# What cannot be copied, and has no part in a result.
_HANDLES = type(threading.Lock()), type(threading.RLock()), io.IOBase, ModuleType, GeneratorType
_PRODUCTS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


@contextmanager
def probing() -> Iterator[None]:
    """Run twins on the CPU in f32, whatever the caller has switched on, and leave its generator alone."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(action="ignore"),
        _LowRank(),
        outside_run(),
    ):
        torch.default_generator.manual_seed(0)
        yield


def twin_of(module: _M) -> _M:
    memo: dict[int, Any] = {id(p): nn.Parameter(_synthetic(p.shape), requires_grad=False) for p in module.parameters()}
    for buffer in module.buffers():
        if not buffer.is_meta:
            memo[id(buffer)] = buffer.to(
                "cpu", torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True
            )
        elif buffer.is_floating_point():
            memo[id(buffer)] = torch.rand(buffer.shape, dtype=torch.float32)
        else:
            memo[id(buffer)] = torch.full(buffer.shape, buffer.dtype == torch.bool, dtype=buffer.dtype)
    for part in module.modules():
        # The user's hooks are not part of the function, and should not see synthetic values.
        for hooks in (value for name, value in vars(part).items() if name.endswith("_hooks")):
            memo[id(hooks)] = type(hooks)()
        for value in vars(part).values():
            if isinstance(value, _HANDLES):
                memo[id(value)] = value
    with _Detaching():
        return copy.deepcopy(module, memo)


class _Detaching(TorchFunctionMode):
    """torch does not copy a tensor that has a history, such as an auxiliary loss that a module has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().to("cpu", copy=True) if not args[0].is_meta else args[0].detach()
        return func(*args, **(kwargs or {}))


def _synthetic(shape: torch.Size) -> Tensor:
    if len(shape) < 2:
        return 0.5 + 0.5 * torch.randn(shape, dtype=torch.float32)
    if math.prod(shape) <= _LARGE:
        return torch.randn(shape, dtype=torch.float32) / math.sqrt(max(1, shape[-1]))
    return (torch.randn(sum(shape), dtype=torch.float32) / math.sqrt(shape[-1])).as_strided(shape, [1] * len(shape))


class _LowRank(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) >= 2 and _is_large_synthetic(args[1]):
            bias = args[2] if args[2:] else (kwargs or {}).get("bias")
            return _low_rank(args[0], args[1].mT) + (0 if bias is None else bias)
        if func is torch.addmm and len(args) == 3 and not kwargs and _is_large_synthetic(args[2]):
            return args[0] + _low_rank(*args[1:])
        if func in _PRODUCTS and len(args) == 2 and not kwargs and _is_large_synthetic(args[1]):
            return _low_rank(*args)
        return func(*args, **(kwargs or {}))


def _is_large_synthetic(weight: Tensor) -> bool:
    return weight.stride()[-2:] == (1, 1) and min(weight.shape[-2:]) > _RANK


def _low_rank(x: Tensor, weight: Tensor) -> Tensor:
    """Stands in for x @ weight, with results of about the same size."""
    return (x @ weight[..., :_RANK] * math.sqrt(weight.shape[-2] / _RANK)) @ weight[..., :_RANK, :]


def is_close(got: Any, wanted: Any, tolerance: float) -> bool:
    if not (isinstance(got, Tensor) and isinstance(wanted, Tensor) and got.shape == wanted.shape):
        return False
    return bool((got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm())


def same_states(row: Tensor, whole: Any, part: Any, span: slice) -> bool:
    """Whether a language model's output for a span of one row is, in every layer, that for the whole row.

    The logits would not do alone, since a deep random model can forget its input before them.
    """
    states = ([output.logits, *(getattr(output, "hidden_states", None) or ())] for output in (whole, part))
    return all(
        is_close(alone, together.detach()[:, span], 1e-3)
        for together, alone in zip(*states, strict=True)
        if isinstance(together, Tensor) and together.shape[:2] == row.shape
    )


def takes_one_input(module: nn.Module) -> bool:
    """Whether the module's own forward has one argument: a probe cannot know what others would do."""
    kinds = [parameter.kind for parameter in inspect.signature(module.forward).parameters.values()]
    return "forward" not in vars(module) and kinds == [inspect.Parameter.POSITIONAL_OR_KEYWORD]


def same_function(twin: nn.Module, candidate: Callable[[Tensor], Tensor], inputs: Sequence[Tensor]) -> bool:
    """Whether values and gradients agree, in training and in evaluation."""
    own = [parameter.requires_grad_() for parameter in twin.parameters(recurse=False)]
    for training in (True, False):
        twin.train(training)
        for x in inputs:
            try:
                wanted = twin(x.requires_grad_())
                got = candidate(x)
                if not is_close(got, wanted, 1e-5):
                    return False
                weights = torch.randn_like(got)
                ours, theirs = (torch.autograd.grad(y, [x, *own], weights) for y in (got, wanted))
                if not all(is_close(a, b, 1e-4) for a, b in zip(ours, theirs, strict=True)):
                    return False
            except Exception:  # It needs other shapes or another device, so it is not this op.
                return False
    return True
