"""Proxy models: copies of a module with synthetic weights, cheap enough to probe a model of any size.

A proxy has the real architecture, depth and widths. Its large weights are overlapping views of a
short random vector, and matmuls with them are taken at low rank, so it needs almost no memory.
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
# A weight with more elements is a view of a short vector.
_LARGE = 2**15
# The rank of a matmul with such a weight.
_RANK = 32
# What cannot be copied, and has no part in a result.
_HANDLES = type(threading.Lock()), type(threading.RLock()), io.IOBase, ModuleType, GeneratorType
_MATMULS = (torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__)


@contextmanager
def probing() -> Iterator[None]:
    """Run proxies on the CPU in f32, whatever the caller has switched on, and leave its generator alone."""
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


def proxy_of(module: _M) -> _M:
    """A proxy of the module: a deep copy on the CPU, with synthetic weights and without the user's hooks."""
    # What `deepcopy` finds in its memo, it takes as the copy.
    memo: dict[int, Any] = {}
    for parameter in module.parameters():
        memo[id(parameter)] = nn.Parameter(_synthetic(parameter.shape), requires_grad=False)
    for buffer in module.buffers():
        memo[id(buffer)] = _proxy_buffer(buffer)
    for submodule in module.modules():
        for name, value in vars(submodule).items():
            if isinstance(value, _HANDLES):
                memo[id(value)] = value
            elif name.endswith("_hooks"):  # They are not part of the function, and should not see synthetic values.
                memo[id(value)] = type(value)()
    with _Detaching():
        return copy.deepcopy(module, memo)


def _proxy_buffer(buffer: Tensor) -> Tensor:
    dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
    if not buffer.is_meta:
        return buffer.to("cpu", dtype, copy=True)
    if buffer.is_floating_point():
        return torch.rand(buffer.shape, dtype=dtype)
    return torch.full(buffer.shape, True if dtype == torch.bool else 0, dtype=dtype)


class _Detaching(TorchFunctionMode):
    """Copies tensors that have a history, which torch refuses to, such as an auxiliary loss that a module has kept."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            detached = args[0].detach()
            return detached if detached.is_meta else detached.to("cpu", copy=True)
        return func(*args, **(kwargs or {}))


def _synthetic(shape: torch.Size) -> Tensor:
    if len(shape) < 2:
        return 0.5 + 0.5 * torch.randn(shape, dtype=torch.float32)
    if math.prod(shape) <= _LARGE:
        return torch.randn(shape, dtype=torch.float32) / math.sqrt(max(1, shape[-1]))
    vector = torch.randn(sum(shape), dtype=torch.float32) / math.sqrt(shape[-1])
    return vector.as_strided(shape, [1] * len(shape))


class _LowRank(TorchFunctionMode):
    """Takes every matmul with a large synthetic weight at low rank."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) >= 2 and _is_large_synthetic(args[1]):
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            return _low_rank(args[0], args[1].mT) + (0 if bias is None else bias)
        if func is torch.addmm and len(args) == 3 and not kwargs and _is_large_synthetic(args[2]):
            return args[0] + _low_rank(*args[1:])
        if func in _MATMULS and len(args) == 2 and not kwargs and _is_large_synthetic(args[1]):
            return _low_rank(*args)
        return func(*args, **(kwargs or {}))


def _is_large_synthetic(weight: Tensor) -> bool:
    return weight.stride()[-2:] == (1, 1) and min(weight.shape[-2:]) > _RANK


def _low_rank(x: Tensor, weight: Tensor) -> Tensor:
    """Stands in for x @ weight, with results of about the same size."""
    narrow = x @ weight[..., :_RANK] * math.sqrt(weight.shape[-2] / _RANK)
    return narrow @ weight[..., :_RANK, :]


def is_close(got: Any, expected: Any, tolerance: float) -> bool:
    """Whether both are tensors of one shape, whose relative error in the 2-norm is within the tolerance."""
    if not (isinstance(got, Tensor) and isinstance(expected, Tensor) and got.shape == expected.shape):
        return False
    error = (got.double() - expected.double()).norm()
    return bool(error <= tolerance * expected.double().norm())


def input_count(module: nn.Module) -> int:
    """How many inputs the module's own forward takes. 0 if it has options, whose effect a probe cannot know."""
    parameters = list(inspect.signature(module.forward).parameters.values())
    are_plain = all(parameter.kind is parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    has_options = any(parameter.default is not parameter.empty for parameter in parameters[1:])
    return len(parameters) if are_plain and not has_options and "forward" not in vars(module) else 0


def same_function(proxy: nn.Module, candidate: Callable[..., Tensor], calls: Sequence[Sequence[Tensor]]) -> bool:
    """Whether a candidate has the proxy's values and gradients for each call's inputs, in training and evaluation."""
    parameters = [parameter.requires_grad_() for parameter in proxy.parameters(recurse=False)]
    for training in (True, False):
        proxy.train(training)
        try:
            if not all(_agrees_on(inputs, proxy, candidate, parameters) for inputs in calls):
                return False
        except Exception:  # It needs other shapes or another device, so it is not this op.
            return False
    return True


def _agrees_on(
    inputs: Sequence[Tensor], proxy: nn.Module, candidate: Callable[..., Tensor], parameters: Sequence[Tensor]
) -> bool:
    expected = proxy(*(x.requires_grad_() for x in inputs))
    got = candidate(*inputs)
    if not is_close(got, expected, 1e-5):
        return False
    grad_output = torch.randn_like(got)
    our_grads = torch.autograd.grad(got, [*inputs, *parameters], grad_output)
    their_grads = torch.autograd.grad(expected, [*inputs, *parameters], grad_output)
    return all(is_close(ours, theirs, 1e-4) for ours, theirs in zip(our_grads, their_grads, strict=True))
