"""All-reduces gradients in buckets while the backward pass goes on, and synchronises batch norms.

DistributedDataParallel would wrap the model, and takes neither meta parameters nor DTensors.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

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
from meshwright_sharding.strategies.fully_sharded import is_managed_by_fsdp
from meshwright_sharding.strategies.placing.torch.sharded_state import SHARDED_STATE

_BUCKET_BYTES = 25 * 2**20
_MOST_IN_FLIGHT = 2
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def apply(job: Job) -> None:
    model = job.model
    if groups := _replica_groups(job):
        reducer = _Reducer(groups)
        reducer.before_forward(model, ())
        model.register_forward_pre_hook(reducer.before_forward)
        model.register_forward_hook(reducer.after_forward)
        SHARDED_STATE.of(model).sync_switches.append(reducer.defer)
    norms = [module for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    if not norms:
        job.warn_if_set("sync_batch_norm", "as the model has no batch norm")
    if job.options.sync_batch_norm:
        for norm in norms:
            wrap_forward(norm, partial(_sync_batch_norm, job.torch_run.all_reduce_sum), innermost=True)


def _replica_groups(job: Job) -> dict[str, TorchGroup]:
    """By path, the processes that average a parameter's gradient, where there are several and FSDP2 does not."""
    axes_by_path = {}
    for path, parameter in job.model.named_parameters():
        can_train = parameter.is_floating_point() or parameter.is_complex()
        if can_train and not is_managed_by_fsdp(job, job.specs[path]):
            axes_by_path[path] = tuple(axis for axis in DATA_AXES if axis not in axes_in(job.specs[path]))
    groups = {axes: job.torch_run.group(axes, "gradients") for axes in dict.fromkeys(axes_by_path.values())}
    return {path: groups[axes] for path, axes in axes_by_path.items() if groups[axes].size > 1 and job.is_held(path)}


class _Bucket(NamedTuple):
    """Parameters of one dtype, whose gradients travel in one all-reduce."""

    group: TorchGroup
    parameters: list[nn.Parameter]


class _Reducer:
    """Averages gradients as they become ready.

    Buckets leave in one order in every process, so each process may leave other parameters unused. A gradient that
    was averaged before is the same everywhere, so averaging a sum with it is right too.
    """

    def __init__(self, groups: dict[str, TorchGroup]) -> None:
        self.groups = groups
        self.deferred = False
        self.buckets: list[_Bucket] = []
        self.hooks_by_id: dict[int, Any] = {}
        # The state of one backward pass.
        self.in_backward = False
        self.buckets_sent = 0
        self.must_resend = False
        self.ready_ids: set[int] = set()
        self.in_flight: deque[Callable[[], None]] = deque()

    def defer(self, deferred: bool) -> None:
        self.deferred = deferred

    def before_forward(self, model: nn.Module, args: Any) -> None:
        """Hook the parameters that train. Loading replaces the tensors, and users freeze and unfreeze them."""
        trained = [
            (path, parameter)
            for path, parameter in model.named_parameters()
            if path in self.groups and parameter.requires_grad and not parameter.is_meta
        ]
        self.in_backward = False
        if list(self.hooks_by_id) == [id(parameter) for _, parameter in trained]:
            return
        for hook in self.hooks_by_id.values():
            hook.remove()
        self.hooks_by_id = {id(p): p.register_post_accumulate_grad_hook(self._on_gradient) for _, p in trained}
        self.buckets = self._fill_buckets(trained)

    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        """A process that uses none of these parameters must take part all the same."""
        for y in tensors_in(output):
            if y.grad_fn is not None:
                y.register_hook(lambda _: self._begin_backward())

    def _fill_buckets(self, trained: list[tuple[str, nn.Parameter]]) -> list[_Bucket]:
        buckets = []
        unfilled: dict[tuple[TorchGroup, torch.dtype], list[nn.Parameter]] = defaultdict(list)
        for path, parameter in reversed(trained):
            group = self.groups[path]
            key = (group, parameter.dtype)
            unfilled[key].append(parameter)
            # By the unsharded size, which is the same in every process.
            if sum(p.numel() * p.element_size() for p in unfilled[key]) >= _BUCKET_BYTES:
                buckets.append(_Bucket(group, unfilled.pop(key)))
        return buckets + [_Bucket(group, parameters) for (group, _), parameters in unfilled.items()]

    def _begin_backward(self) -> None:
        if self.in_backward or self.deferred:
            return
        self.in_backward = True
        self.buckets_sent = 0
        self.must_resend = False
        self.ready_ids = set()
        self.in_flight = deque()
        torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)

    def _on_gradient(self, parameter: nn.Parameter) -> None:
        self._begin_backward()
        if not self.in_backward:
            return
        if id(parameter) in self.ready_ids:  # Reentrant checkpointing adds to a gradient more than once in one pass.
            self.must_resend = True
        self.ready_ids.add(id(parameter))
        while not self.must_resend and self._next_bucket_is_ready():
            self._send_next_bucket()

    def _next_bucket_is_ready(self) -> bool:
        if self.buckets_sent >= len(self.buckets):
            return False
        return self.ready_ids.issuperset(map(id, self.buckets[self.buckets_sent].parameters))

    def _end_backward(self) -> None:
        if self.must_resend:
            self.in_flight.clear()
            self.buckets_sent = 0
        while self.buckets_sent < len(self.buckets):
            self._send_next_bucket()
        while self.in_flight:
            self._finish_oldest()
        self.in_backward = False

    def _finish_oldest(self) -> None:
        finish = self.in_flight.popleft()
        finish()

    @torch.no_grad()
    def _send_next_bucket(self) -> None:
        if len(self.in_flight) == _MOST_IN_FLIGHT:
            self._finish_oldest()
        group, parameters = self.buckets[self.buckets_sent]
        self.buckets_sent += 1
        gradients = [torch.zeros_like(local(p)) if p.grad is None else local(p.grad) for p in parameters]
        was_used = torch.tensor([p.grad is not None for p in parameters]).to(gradients[0], non_blocking=True)
        flat = torch.cat([*(gradient.flatten() for gradient in gradients), was_used]).div_(group.size)
        work = dist.all_reduce(flat, group=group.process_group, async_op=True)
        sizes = [gradient.numel() for gradient in gradients]
        self.in_flight.append(partial(_store_means, work, flat, sizes, parameters))


@torch.no_grad()
def _store_means(work: Any, flat: Tensor, sizes: list[int], parameters: list[nn.Parameter]) -> None:
    """Wait for a bucket's all-reduce. `flat` has the gradients, and then for each whether any process used it."""
    work.wait()
    *means, was_used = flat.split([*sizes, len(parameters)])
    for index, (parameter, mean) in enumerate(zip(parameters, means, strict=True)):
        if parameter.grad is None:
            if not was_used[index]:
                continue  # The optimizer passes it over, as on one device.
            parameter.grad = torch.empty_like(parameter)
        local(parameter.grad).copy_(mean.view(local(parameter).shape))


def _sync_batch_norm(
    all_reduce_sum: Callable[[Tensor], Tensor], norm: Any, forward: Callable[..., Any], /, x: Tensor
) -> Any:
    """A batch norm with the statistics of all devices. nn.SyncBatchNorm runs only on GPUs."""
    if not norm.training and norm.running_mean is not None:
        return forward(x)
    values = widen(x)
    other_dims = [0, *range(2, x.ndim)]
    channel_shape = (-1, *[1] * (x.ndim - 2))
    local_count = x.numel() // x.shape[1]
    sums_and_count = all_reduce_sum(torch.cat([values.sum(other_dims), values.new_full((1,), local_count)]))
    mean = sums_and_count[:-1] / sums_and_count[-1]
    count = sums_and_count[-1].detach()
    centred = values - mean.view(channel_shape)
    variance = all_reduce_sum(centred.square().sum(other_dims)) / count
    if norm.training and norm.track_running_stats:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean), rate)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var), rate)
    y = centred * (variance + norm.eps).rsqrt().view(channel_shape)
    if norm.weight is not None:
        y = y * norm.weight.view(channel_shape)
    if norm.bias is not None:
        y = y + norm.bias.view(channel_shape)
    return y.to(x.dtype)
