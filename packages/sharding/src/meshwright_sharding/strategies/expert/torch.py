"""Experts under ep and tp in PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from meshwright.arrays.torch import autocast
from meshwright.experts import mix
from meshwright.modules import join
from meshwright.modules.torch import local, wrap_forward
from meshwright_sharding.collectives.torch import TorchGroup, scale_gradient
from meshwright_sharding.placement import IN
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.placing.torch import narrowed, substituted
from meshwright_sharding.strategies.tensor.torch import own_part


def apply(job: Job) -> None:
    ep = job.run.group(("ep",) * job.splits("expert"))
    for path, names in job.inventory.experts.items():
        tp = None if job.placement.layers[join(path, names[0])].cut is None else job.run.tp
        if ep.size > 1 or tp is not None:
            wrap_forward(job.model.get_submodule(path), partial(_experts, ep, tp), innermost=True)
    if ep.size > 1 and hasattr(job.model, "generate"):  # A process that has finished still serves its experts.
        job.model.generate = partial(job.model.generate, synced_gpus=True)


def _experts(
    ep: TorchGroup, tp: TorchGroup | None, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Tensor:
    x, chosen, weights = (*args, *kwargs.values())

    def part(path: str, parameter: Tensor) -> Tensor:
        # An expert's gradient is a sum over ep already, where every other is an average.
        return scale_gradient(local(parameter) if tp is None else own_part(tp, parameter), 1 / ep.size)

    if tp is not None:
        x = tp.enter(x)
        weights = tp.enter(weights)
    count = next(layer.parameters()).shape[0]
    down = getattr(layer, layer.expert_layers()[2])  # type: ignore[operator]
    with substituted(layer, part), narrowed(down, IN, down.linear_layout().in_features // (tp.size if tp else 1)):
        if ep.size == 1:
            y = forward(x, chosen, weights)
        else:
            y = mix(autocast(x), chosen, weights, count, partial(_send_to_experts, ep, forward))
    result: Tensor = (y if tp is None else tp.leave(y)).to(x.dtype)
    return result


def _send_to_experts(ep: TorchGroup, forward: Callable[..., Any], rows: Tensor, sizes: Tensor) -> Tensor:
    """Rows are sorted by expert, so each process's are one run."""
    arriving = ep.all_to_all(sizes, 0, 0).view(ep.size, -1)
    sent, received = torch.stack([sizes.view(ep.size, -1).sum(1), arriving.sum(1)]).tolist()
    mine = ep.exchange(rows[: sum(sent)], sent, received)
    experts = torch.arange(arriving.shape[1], device=rows.device).repeat(ep.size)
    chosen = experts.repeat_interleave(arriving.flatten(), output_size=sum(received)).unsqueeze(1)
    outputs = ep.exchange(forward(mine, chosen, mine.new_ones(chosen.shape)), received, sent)
    return nn.functional.pad(outputs, (0, 0, 0, len(rows) - sum(sent)))
