"""Expert layers under ep and tp in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.arrays.torch import autocast
from meshwright.experts import mix_experts
from meshwright.modules import join
from meshwright.modules.torch import local, wrap_forward
from meshwright_sharding.collectives.torch import TorchGroup, scale_gradient
from meshwright_sharding.placement import IN
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch import local_features, substituted_parameters
from meshwright_sharding.strategies.tensor.torch import local_parameter


def apply(job: Job) -> None:
    run = job.torch_run
    ep = run.group(("ep",) if job.splits("expert") else ())
    for path, names in job.inventory.experts.items():
        uses_tp = job.placement.layers[join(path, names[0])].tp_dim is not None
        if ep.size > 1 or uses_tp:
            wrapper = partial(_call_experts, ep, run.tp_group if uses_tp else None)
            wrap_forward(job.model.get_submodule(path), wrapper, innermost=True)
    if ep.size > 1 and hasattr(job.model, "generate"):  # A process that has finished still serves its experts.
        job.model.generate = partial(job.model.generate, synced_gpus=True)


def _call_experts(
    ep: TorchGroup, tp: TorchGroup | None, layer: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Tensor:
    x, chosen, weights = [*args, *kwargs.values()]

    def local_weight(path: str, parameter: Tensor) -> Tensor:
        shard = local(parameter) if tp is None else local_parameter(tp, parameter)
        # An expert's gradient is a sum over ep already, where every other is an average.
        return scale_gradient(shard, 1 / ep.size)

    if tp is not None:
        x = tp.copy_to_region(x)
        weights = tp.copy_to_region(weights)
    expert_count = next(layer.parameters()).shape[0]
    down = getattr(layer, layer.expert_layers()[-1])
    down_features = down.linear_layout().in_features // (tp.size if tp else 1)
    with substituted_parameters(layer, local_weight), local_features(down, IN, down_features):
        if ep.size == 1:
            y = forward(x, chosen, weights)
        else:
            y = mix_experts(autocast(x), chosen, weights, expert_count, partial(_dispatch_and_combine, ep, forward))
    if tp is not None:
        y = tp.reduce_from_region(y)
    result: Tensor = y.to(x.dtype)
    return result


def _dispatch_and_combine(ep: TorchGroup, forward: Callable[..., Any], rows: Tensor, sizes: Tensor) -> Tensor:
    """Send each row to the process that has its expert, and bring the output back.

    The rows are sorted by expert, so each process's are contiguous. `sizes` has their number for each expert.
    """
    incoming_sizes = ep.all_to_all(sizes, 0, 0).view(ep.size, -1)  # By process, and by local expert.
    sent, received = torch.stack([sizes.view(ep.size, -1).sum(1), incoming_sizes.sum(1)]).tolist()
    local_rows = ep.all_to_all_rows(rows[: sum(sent)], sent, received)
    experts = torch.arange(incoming_sizes.shape[1], device=rows.device).repeat(ep.size)
    chosen = experts.repeat_interleave(incoming_sizes.flatten(), output_size=sum(received)).unsqueeze(1)
    outputs = forward(local_rows, chosen, local_rows.new_ones(chosen.shape))
    outputs = ep.all_to_all_rows(outputs, received, sent)
    return nn.functional.pad(outputs, (0, 0, 0, len(rows) - sum(sent)))
