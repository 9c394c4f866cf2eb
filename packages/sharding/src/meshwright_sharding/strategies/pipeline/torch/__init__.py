"""Pipelines in PyTorch: a process keeps the weights of its stages, and the others become meta tensors."""

from typing import Any

import torch
from torch import nn

from meshwright import UsageError
from meshwright.modules.holders import HOLDERS, Holders
from meshwright.modules.torch.stages import held_by, holders_by_path, skip_embeddings
from meshwright_sharding.strategies import Job
from meshwright_sharding.strategies.pipeline.torch.pipeline import PIPELINE, Pipeline


def apply(job: Job) -> None:
    """It comes after the strategies that wrap the model's `forward`, and before those that hold its parameters."""
    model = job.model
    run = job.torch_run
    stages = job.stages
    _check_first_stage_trains(job)
    _drop_other_stages(job)
    if stages.embeddings_path and run.stage not in stages.positions_of(stages.embeddings_path):
        skip_embeddings(model.get_submodule(stages.embeddings_path))
    model.register_state_dict_post_hook(_mark_holders)
    PIPELINE.set(model, Pipeline(model, run, stages))


def _check_first_stage_trains(job: Job) -> None:
    """Its backward pass is the last, which reduces the gradients. And rank 0 writes the optimizer's step."""
    stages = job.stages
    first_blocks = (job.model.get_submodule(stages.block_paths[number]) for number in stages.blocks_by_stage[0])
    if _trains(job.model) and not any(map(_trains, first_blocks)):
        raise UsageError(
            f"In PyTorch, mesh.pp needs something to train in its first {len(stages.blocks_by_stage[0])} block(s), "
            "and those are frozen. Train them too, or use mesh.fsdp."
        )


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _drop_other_stages(job: Job) -> None:
    run = job.torch_run
    holders_by_positions: dict[frozenset[int], Holders] = {}
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for path, module in job.model.named_modules():
        positions = job.stages.positions_of(path)
        if len(positions) == run.stages:
            continue
        if positions not in holders_by_positions:
            ranks = run.grid.ranks_at("pp", positions)
            holders_by_positions[positions] = Holders(ranks, ranks.index(run.rank) if run.rank in ranks else None)
        HOLDERS.set(module, holders_by_positions[positions])
        if run.stage in positions:
            continue
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            abstract = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
            setattr(module, name, replacements.setdefault(parameter, nn.Parameter(abstract, parameter.requires_grad)))


def _mark_holders(model: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """`gather` can then fetch a state dict's tensors from the other stages."""
    for path, holders in holders_by_path(model).items():
        value = state.get(prefix + path)
        if value is not None and not isinstance(value, nn.Parameter):
            state[prefix + path] = held_by(value, holders)
