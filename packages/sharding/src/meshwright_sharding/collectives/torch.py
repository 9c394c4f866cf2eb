"""A group of processes, with collectives that have gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

_Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TorchGroup:
    """Across tp, all processes compute one loss, so a whole tensor has its whole gradient in each.

    `enter`, `leave`, `gather` and `scatter` pass between such tensors and ones that differ by process.
    """

    process_group: Any
    size: int
    rank: int

    def __deepcopy__(self, memo: Any) -> "TorchGroup":
        return self

    def total(self, x: Tensor) -> Tensor:
        """The sum, with no gradient."""
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.process_group)
        return x.detach()  # Compiled by torch 2.11, the result of an operation in place would get no gradient.

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        """The sum, for processes that each have a loss of their own."""
        return _linear(self.total, self.total, x)

    def enter(self, x: Tensor) -> Tensor:
        """The same tensor, of which each process will find only a part of the gradient."""
        return _linear(_same, self.total, x) if x.requires_grad else x

    def leave(self, x: Tensor) -> Tensor:
        """The sum of the processes' partial results."""
        return _linear(self.total, _same, x)

    def gather(self, x: Tensor, axis: int, size: int) -> Tensor:
        """The whole, which has `size` entries along the axis."""
        return _linear(partial(self.all_gather, axis=axis, size=size), partial(self._own, axis=axis), x)

    def differentiable_all_gather(self, x: Tensor, axis: int) -> Tensor:
        """The whole, for processes that each have a loss of their own."""
        return _linear(partial(self.all_gather, axis=axis), lambda dy: self._own(self.total(dy), axis), x)

    def scatter(self, x: Tensor, axis: int) -> Tensor:
        return _linear(partial(self._own, axis=axis), partial(self.all_gather, axis=axis, size=x.shape[axis]), x)

    def part(self, size: int) -> slice:
        """This process's entries, cut as DTensor cuts them."""
        step = -(-size // self.size)
        return slice(min(size, self.rank * step), min(size, (self.rank + 1) * step))

    def _own(self, x: Tensor, axis: int) -> Tensor:
        part = self.part(x.shape[axis])
        return x.narrow(axis, part.start, part.stop - part.start).clone(memory_format=torch.contiguous_format)

    def all_gather(self, x: Tensor, axis: int, size: int | None = None) -> Tensor:
        size = x.shape[axis] * self.size if size is None else size
        if missing := (step := -(-size // self.size)) - x.shape[axis]:
            x = torch.cat([x, x.new_zeros(x.shape[:axis] + (missing,) + x.shape[axis:][1:])], axis)  # noqa: RUF005
        parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(parts, x.contiguous(), group=self.process_group)
        return torch.cat([x.narrow(axis, 0, min(step, max(0, size - i * step))) for i, x in enumerate(parts)], axis)

    def all_to_all(self, x: Tensor, split: int, join: int) -> Tensor:
        parts = torch.stack(x.chunk(self.size, split))
        return torch.cat(self.exchange(parts, [1] * self.size, [1] * self.size).unbind(), join)

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` rows to process i, and receive `received[i]` from it."""

        def move(sent: list[int], received: list[int], x: Tensor) -> Tensor:
            result = x.new_empty((sum(received), *x.shape[1:]))
            dist.all_to_all_single(result, x.contiguous(), received, sent, group=self.process_group)
            return result

        return _linear(partial(move, sent, received), partial(move, received, sent), rows)

    def send(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        target = to(self.rank)
        source = next(rank for rank in range(self.size) if to(rank) == self.rank)
        if target == self.rank:
            return lambda: list(arrays)
        leaving = [x.contiguous() for x in arrays if x is not None]
        arriving = list(map(torch.empty_like, leaving))
        requests = dist.batch_isend_irecv(
            [
                dist.P2POp(way, x, group=self.process_group, group_peer=peer)
                for way, tensors, peer in ((dist.isend, leaving, target), (dist.irecv, arriving, source))
                for x in tensors
            ]
        )

        def wait() -> list[Any]:
            for request in requests:
                request.wait()
            leaving.clear()
            return [None if x is None else arriving.pop(0) for x in arrays]

        return wait

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        for step in range(start, stop):
            carry = body(step, carry)
        return carry

    def vjp(self, function: Callable[..., Any], *arrays: Tensor) -> tuple[Any, Callable[[Any], Any]]:
        leaves = [x.detach().requires_grad_() for x in arrays]
        with torch.enable_grad():
            results = function(*leaves)
        return [y.detach() for y in results], lambda cotangents: torch.autograd.grad(results, leaves, cotangents)

    def with_gradient(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        return _given(forward, backward, extras, *arrays)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return _linear(_same, lambda gradient: gradient * factor, x) if x.requires_grad and factor != 1 else x


def _same(x: Tensor) -> Tensor:
    return x.view_as(x)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: _Map, backward: _Map, x: Tensor) -> Tensor:
        ctx.pull_back = backward
        return forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.pull_back(gradient)


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, extras: Any, *arrays: Tensor) -> Any:
        output, saved = forward(arrays, extras)
        ctx.pull_back = backward
        ctx.extras = extras
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.pull_back(ctx.saved_tensors, ctx.extras, d_output)


_linear: Callable[[_Map, _Map, Tensor], Tensor] = _Linear.apply
_given: Any = _Given.apply
