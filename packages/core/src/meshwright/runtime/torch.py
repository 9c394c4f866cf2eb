"""A run on one device in PyTorch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import fields, is_dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from meshwright.arrays import widen
from meshwright.arrays.torch.host_copies import uploaded
from meshwright.errors import UsageError
from meshwright.modules.torch import find_device, from_numpy, local
from meshwright.plan import Plan
from meshwright.runtime.run import Run, clip_factor, loss_in
from meshwright.trees import map_with_path

__all__ = ["TorchRun", "detached", "map_tensors", "tensors_in"]


def map_tensors(function: Callable[[str, Tensor], Any], tree: Any) -> Any:
    """Map a function over the tensors of a tree. NumPy arrays become tensors first, and other leaves stay.

    Args:
        function: Called as `function(dotted path, tensor)`.
        tree: A tree, as in `meshwright.trees`.
    """

    def convert(path: str, x: Any) -> Any:
        if isinstance(x, np.ndarray):
            if x.dtype.kind in "OSU":
                raise UsageError(f"{path or 'This array'} holds {x.dtype}, which no tensor can. Pass numbers only.")
            x = from_numpy(x, torch.device("cpu"))
        return function(path, x) if isinstance(x, Tensor) else x

    return map_with_path(convert, tree)


def detached(tree: Any) -> Any:
    """A tree with its tensors detached.

    Args:
        tree: A tree, as in `meshwright.trees`.
    """
    return map_tensors(lambda _, x: x.detach(), tree)


def tensors_in(tree: Any) -> Iterator[Tensor]:
    """Iterate over the tensors in mappings, lists, tuples and dataclasses.

    Args:
        tree: Such as a module's output, which may hold anything else too.
    """
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping):
        yield from tensors_in(list(tree.values()))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from tensors_in(item)
    elif is_dataclass(tree):
        yield from tensors_in([getattr(tree, item.name, None) for item in fields(tree)])


class TorchRun(Run):
    """A `Run` on one device in PyTorch, and the base class of one on a mesh.

    Args:
        plan: Its `device` says which.
    """

    framework = "torch"

    def __init__(self, plan: Plan) -> None:
        self.device = find_device(plan.device)

    def shard_batch(self, batch: Any) -> Any:
        return self.replicate(batch)

    def replicate(self, tree: Any) -> Any:
        return map_tensors(lambda _, x: uploaded(x, self.device), tree)

    def forward_backward(self, model: Any, micro_batches: Sequence[Any], loss: Callable[[Any, Any], Any]) -> list[Any]:
        results = []
        for number, micro_batch in enumerate(micro_batches, 1):
            with ExitStack() as stack:
                for each in model.values() if isinstance(model, dict) else [model]:
                    stack.enter_context(self.accumulating(each, more=number < len(micro_batches)))
                result = loss(model, micro_batch)
                torch.autograd.backward(loss_in(result))
            results.append(detached(result))
        return results

    def clip_gradients(self, holder: nn.Module, most: float) -> Tensor:
        if not isinstance(holder, nn.Module):
            raise UsageError(f"In PyTorch, clip_gradients takes the model, not {type(holder).__name__}.")
        return self.clip([parameter.grad for parameter in holder.parameters() if parameter.grad is not None], most)

    @torch.no_grad()
    def clip(self, gradients: list[Tensor], max_norm: float) -> Tensor:
        """Clip gradients in place by their global norm, and return the norm before.

        Args:
            gradients: The gradients, which may be sharded.
            max_norm: The largest norm. With `math.inf`, the norm is only measured.
        """
        norm = self.squared_norm(gradients).sqrt()
        factor = clip_factor(norm, max_norm)
        if max_norm != float("inf"):
            self.scale_gradients(gradients, factor)
        return norm

    @torch.no_grad()
    def scale_gradients(self, gradients: list[Tensor], factor: Tensor | float) -> None:
        """Multiply gradients in place, without waiting for the device.

        Args:
            gradients: The gradients, which may be sharded.
            factor: A number, or a scalar tensor.
        """
        is_on_host = not isinstance(factor, Tensor) or (factor.is_cpu and not torch.compiler.is_compiling())
        if not gradients or (is_on_host and factor == 1):
            return
        shards = list(map(local, gradients))
        if isinstance(factor, Tensor) and (factor.is_cpu or any(shard.device != factor.device for shard in shards)):
            for shard in shards:
                shard.mul_(factor.to(shard.device))
        else:
            torch._foreach_mul_(shards, factor)

    def squared_norm(self, gradients: list[Tensor]) -> Tensor:
        """The square of the global norm of gradients, in f32 or wider.

        Args:
            gradients: The gradients, which may be sharded.
        """
        if self.mesh is None and gradients and all(map(_suits_foreach_norm, gradients)):
            widest = reduce(torch.promote_types, {x.dtype for x in gradients}, torch.float32)
            return torch.stack(torch._foreach_norm(gradients, 2, widest)).square().sum()
        return torch.stack([torch.zeros((), device=self.device), *map(self.square_sum, gradients)]).sum()

    def square_sum(self, gradient: Tensor) -> Tensor:
        """This rank's part of one gradient's sum of squares, in f32 or wider, on the run's device.

        Args:
            gradient: A gradient, which may be sharded, sparse or complex.
        """
        values = gradient.coalesce().values() if gradient.is_sparse else local(gradient)
        if values.is_complex():
            values = values.abs()
        if values.is_cpu and values.ndim > 1 and values.shape[-1] <= 2**14:
            # That writes no squares out. Over longer runs of values, a CPU's vector_norm would lose digits.
            values = torch.linalg.vector_norm(widen(values), dim=-1)
        total: Tensor = widen(values).square().sum().to(self.device)
        return total


def _suits_foreach_norm(gradient: Tensor) -> bool:
    """On a CPU it must be small, as an adapter's is: over longer runs of values, the norm would lose digits."""
    is_too_long = gradient.is_cpu and gradient.numel() > 2**15
    return not (is_too_long or gradient.is_sparse or gradient.is_complex())
