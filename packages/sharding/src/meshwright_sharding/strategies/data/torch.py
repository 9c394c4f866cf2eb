"""Averages gradients in buckets while the backward pass goes on, and synchronises batch norms.

DistributedDataParallel would wrap the model, and takes neither meta parameters nor DTensors.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from meshwright.arrays import widen
from meshwright.modules.torch import local, wrap_forward
from meshwright.runtime.torch import tensors_in
from meshwright_sharding.collectives.torch import TorchGroup
from meshwright_sharding.specs import axes_in
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.data import DATA_AXES
from meshwright_sharding.strategies.fully_sharded import is_managed

_BUCKET_BYTES = 25 * 2**20
_IN_FLIGHT = 2
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_Bucket = tuple[TorchGroup, list[nn.Parameter]]


def apply(job: Job) -> None:
    groups = {}
    for path, parameter in job.model.named_parameters():
        if (parameter.is_floating_point() or parameter.is_complex()) and not is_managed(job, job.specs[path]):
            groups[path] = tuple(axis for axis in DATA_AXES if axis not in axes_in(job.specs[path]))
    made = {axes: job.run.group(axes, "gradients") for axes in dict.fromkeys(groups.values())}
    reducer = _Reducer({path: made[axes] for path, axes in groups.items() if made[axes].size > 1})
    if reducer.groups:
        reducer.watch(job.model, ())
        job.model.register_forward_pre_hook(reducer.watch)
        job.model.register_forward_hook(reducer.after_forward)
        job.model.meshwright_spread.deferrals.append(partial(setattr, reducer, "deferred"))
    norms = [module for module in job.model.modules() if isinstance(module, _BATCH_NORMS)]
    if not norms:
        job.warn_if_set("sync_batch_norm", "as the model has no batch norm")
    for norm in norms if job.options.sync_batch_norm else ():
        wrap_forward(norm, partial(_batch_norm, job.run.all_reduce_sum), innermost=True)


class _Reducer:
    """Buckets leave in one order in every process, so each may leave other parameters unused.

    A gradient that was averaged before is the same everywhere, so averaging a sum with it is right too.
    """

    def __init__(self, groups: dict[str, TorchGroup]) -> None:
        self.groups = groups
        self.deferred = False
        self.running = False
        self.buckets: list[_Bucket] = []
        self.watched: dict[int, Any] = {}

    def watch(self, model: nn.Module, args: Any) -> None:
        """Again at each forward pass, since loading replaces the tensors, and users freeze and thaw them."""
        trained = [
            (path, p)
            for path, p in model.named_parameters()
            if path in self.groups and p.requires_grad and not p.is_meta
        ]
        self.running = False
        if list(self.watched) == [id(parameter) for _, parameter in trained]:
            return
        for handle in self.watched.values():
            handle.remove()
        self.watched = {id(p): p.register_post_accumulate_grad_hook(self._ready) for _, p in trained}
        filling: dict[Any, list[nn.Parameter]] = defaultdict(list)
        self.buckets = []
        for path, parameter in reversed(trained):
            members = filling[key := (self.groups[path], parameter.dtype)]
            members.append(parameter)
            # By the whole size, which is the same in every process.
            if sum(p.numel() * p.element_size() for p in members) >= _BUCKET_BYTES:
                self.buckets.append((key[0], filling.pop(key)))
        self.buckets += [(group, members) for (group, _), members in filling.items()]

    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        """A process that uses none of these parameters must take part all the same."""
        for y in tensors_in(output):
            if y.grad_fn is not None:
                y.register_hook(lambda _: self._begin())

    def _begin(self) -> None:
        if not (self.running or self.deferred):
            self.running = True
            self.sent = 0
            self.again = False
            self.ready: set[int] = set()
            self.in_flight: deque[Callable[[], None]] = deque()
            torch.autograd.Variable._execution_engine.queue_callback(self._end)

    def _ready(self, parameter: nn.Parameter) -> None:
        self._begin()
        if self.running:
            # Reentrant checkpointing adds to a gradient more than once in one pass.
            self.again |= id(parameter) in self.ready
            self.ready.add(id(parameter))
            while (
                not self.again
                and self.sent < len(self.buckets)
                and self.ready.issuperset(map(id, self.buckets[self.sent][1]))
            ):
                self._send()

    def _end(self) -> None:
        if self.again:
            self.in_flight.clear()
            self.sent = 0
        while self.sent < len(self.buckets):
            self._send()
        while self.in_flight:
            self.in_flight.popleft()()
        self.running = False

    @torch.no_grad()
    def _send(self) -> None:
        if len(self.in_flight) == _IN_FLIGHT:
            self.in_flight.popleft()()
        group, members = self.buckets[self.sent]
        self.sent = self.sent + 1
        parts = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in members]
        used = torch.tensor([p.grad is not None for p in members]).to(parts[0], non_blocking=True)
        flat = torch.cat([*(part.flatten() for part in parts), used]).div_(group.size)
        work = dist.all_reduce(flat, group=group.process_group, async_op=True)
        sizes = [part.numel() for part in parts]

        @torch.no_grad()
        def finish() -> None:
            work.wait()
            *means, used = flat.split([*sizes, len(members)])
            for i, (parameter, mean) in enumerate(zip(members, means, strict=True)):
                if parameter.grad is None and not used[i]:
                    continue  # No process used it, so the optimizer passes it over, as on one device.
                if parameter.grad is None:
                    parameter.grad = torch.empty_like(parameter)
                local(parameter.grad).copy_(mean.view(local(parameter).shape))

        self.in_flight.append(finish)


def _batch_norm(pool: Callable[[Tensor], Tensor], norm: Any, forward: Callable[..., Any], /, x: Tensor) -> Any:
    """With the statistics of the whole batch. nn.SyncBatchNorm runs only on GPUs."""
    if not norm.training and norm.running_mean is not None:
        return forward(x)
    values = widen(x)
    others = [0, *range(2, x.ndim)]
    shape = (-1, *[1] * (x.ndim - 2))
    sums = pool(torch.cat([values.sum(others), values.new_full((1,), x.numel() // x.shape[1])]))
    mean = sums[:-1] / sums[-1]
    count = sums[-1].detach()
    centred = values - mean.view(shape)
    variance = pool(centred.square().sum(others)) / count
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), rate)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var), rate)
    y = centred * (variance + norm.eps).rsqrt().view(shape)
    if norm.weight is not None:
        y = y * norm.weight.view(shape)
    return (y if norm.bias is None else y + norm.bias.view(shape)).to(x.dtype)
