"""Collectives in PyTorch: a process group with differentiable operations."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from meshwright.runtime.torch import map_tensors
from meshwright_sharding.specs import ceil_div

_Map = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TorchGroup:
    """The `Group` of the processes in `process_group`.

    Across tp, all processes compute one loss, so a replicated tensor has its full gradient in each. The four
    methods named after a *region* pass between such tensors and ones that differ by process, as in Megatron-LM.
    Along the other axes, each process has a loss of its own.
    """

    process_group: Any
    size: int
    rank: int

    def __deepcopy__(self, memo: Any) -> "TorchGroup":
        return self

    def copy_to_region(self, x: Tensor) -> Tensor:
        """The same tensor. Each process finds only a part of its gradient, so the backward pass all-reduces."""
        return _linear_map(_identity, self._all_reduce, x) if x.requires_grad else x

    def reduce_from_region(self, x: Tensor) -> Tensor:
        """All-reduce the processes' partial results. The gradient passes unchanged."""
        return _linear_map(self._all_reduce, _identity, x)

    def gather_from_region(self, x: Tensor, axis: int, size: int) -> Tensor:
        """All-gather the full tensor, which has `size` entries along the axis."""
        gather = partial(self.all_gather, axis=axis, size=size)
        return _linear_map(gather, partial(self._local_shard, axis=axis), x)

    def scatter_to_region(self, x: Tensor, axis: int) -> Tensor:
        """Keep this process's shard. The backward pass all-gathers."""
        gather = partial(self.all_gather, axis=axis, size=x.shape[axis])
        return _linear_map(partial(self._local_shard, axis=axis), gather, x)

    def all_reduce_sum(self, x: Tensor) -> Tensor:
        """Differentiable all-reduce, for processes that each have a loss of their own."""
        return _linear_map(self._all_reduce, self._all_reduce, x)

    def differentiable_all_gather(self, x: Tensor, axis: int) -> Tensor:
        """Differentiable all-gather, for processes that each have a loss of their own."""

        def reduce_scatter(grad_output: Tensor) -> Tensor:
            return self._local_shard(self._all_reduce(grad_output), axis)

        return _linear_map(partial(self.all_gather, axis=axis), reduce_scatter, x)

    def local_slice(self, size: int) -> slice:
        """This process's entries of a dimension, cut as DTensor cuts them."""
        largest = ceil_div(size, self.size)
        return slice(min(size, self.rank * largest), min(size, (self.rank + 1) * largest))

    def all_gather(self, x: Tensor, axis: int, size: int | None = None) -> Tensor:
        """All-gather with no gradient. Shards may be uneven if `size`, the result's along the axis, is given."""
        size = x.shape[axis] * self.size if size is None else size
        largest = ceil_div(size, self.size)
        if missing := largest - x.shape[axis]:
            padding_shape = list(x.shape)
            padding_shape[axis] = missing
            x = torch.cat([x, x.new_zeros(padding_shape)], axis)
        shards = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(self.size)]
        dist.all_gather(shards, x.contiguous(), group=self.process_group)
        lengths = [min(largest, max(0, size - rank * largest)) for rank in range(self.size)]
        return torch.cat([shard.narrow(axis, 0, lengths[rank]) for rank, shard in enumerate(shards)], axis)

    def all_to_all(self, x: Tensor, split_axis: int, concat_axis: int) -> Tensor:
        chunks = torch.stack(x.chunk(self.size, split_axis))
        one_each = [1] * self.size
        return torch.cat(self.all_to_all_rows(chunks, one_each, one_each).unbind(), concat_axis)

    def all_to_all_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[i]` rows to process i, and receive `received[i]` from it. It is differentiable."""

        def exchange(sent: list[int], received: list[int], x: Tensor) -> Tensor:
            result = x.new_empty((sum(received), *x.shape[1:]))
            dist.all_to_all_single(result, x.contiguous(), received, sent, group=self.process_group)
            return result

        return _linear_map(partial(exchange, sent, received), partial(exchange, received, sent), rows)

    def broadcast(self, tree: Any, source: int, device: torch.device) -> Any:
        """One process's tree of tensors and plain values, with no gradient. The others' trees are ignored."""
        is_source = self.rank == source
        outline = [map_tensors(lambda _, x: torch.empty_like(x, device="meta"), tree) if is_source else None]
        dist.broadcast_object_list(outline, group=self.process_group, device=device, group_src=source)

        def broadcast_tensor(_: str, x: Tensor) -> Tensor:
            x = x.detach().to(device).contiguous() if is_source else torch.empty(x.shape, dtype=x.dtype, device=device)
            dist.broadcast(x, group=self.process_group, group_src=source)
            return x

        return map_tensors(broadcast_tensor, tree if is_source else outline[0])

    def permute(self, arrays: Sequence[Any], to: Callable[[int], int]) -> Callable[[], list[Any]]:
        target = to(self.rank)
        source = next(rank for rank in range(self.size) if to(rank) == self.rank)
        if target == self.rank:
            return lambda: list(arrays)
        outgoing = [x.contiguous() for x in arrays if x is not None]
        incoming = [torch.empty_like(x) for x in outgoing]
        sends = [dist.P2POp(dist.isend, x, group=self.process_group, group_peer=target) for x in outgoing]
        receives = [dist.P2POp(dist.irecv, x, group=self.process_group, group_peer=source) for x in incoming]
        requests = dist.batch_isend_irecv(sends + receives)

        def wait() -> list[Any]:
            for request in requests:
                request.wait()
            outgoing.clear()
            return [None if x is None else incoming.pop(0) for x in arrays]

        return wait

    def loop(self, start: int, stop: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
        for step in range(start, stop):
            carry = body(step, carry)
        return carry

    def vjp(self, function: Callable[..., Any], *arrays: Tensor) -> tuple[Any, Callable[[Any], Any]]:
        leaves = [x.detach().requires_grad_() for x in arrays]
        with torch.enable_grad():
            results = function(*leaves)
        return [y.detach() for y in results], partial(torch.autograd.grad, results, leaves)

    def custom_vjp(self, forward: Callable[..., Any], backward: Callable[..., Any], arrays: Any, extras: Any) -> Any:
        return _custom_vjp(forward, backward, extras, *arrays)

    def _all_reduce(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=self.process_group)
        return x.detach()  # Compiled by torch 2.11, the result of an operation in place would get no gradient.

    def _local_shard(self, x: Tensor, axis: int) -> Tensor:
        entries = self.local_slice(x.shape[axis])
        return x.narrow(axis, entries.start, entries.stop - entries.start).clone(memory_format=torch.contiguous_format)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """The same tensor, whose gradient is multiplied by the factor."""
    if not x.requires_grad or factor == 1:
        return x
    return _linear_map(_identity, lambda gradient: gradient * factor, x)


def _identity(x: Tensor) -> Tensor:
    return x.view_as(x)


class _LinearMap(torch.autograd.Function):
    """A function whose backward pass needs only the output's gradient."""

    @staticmethod
    def forward(ctx: Any, forward: _Map, backward: _Map, x: Tensor) -> Tensor:
        ctx.pull_back = backward
        return forward(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.pull_back(grad_output)


class _CustomVJP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Any, backward: Any, extras: Any, *arrays: Tensor) -> Any:
        output, saved = forward(arrays, extras)
        ctx.pull_back = backward
        ctx.extras = extras
        ctx.save_for_backward(*saved)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.pull_back(ctx.saved_tensors, ctx.extras, grad_output)


_linear_map: Callable[[_Map, _Map, Tensor], Tensor] = _LinearMap.apply
_custom_vjp: Any = _CustomVJP.apply
