"""The forward pass of a loss function in PyTorch: for training, for evaluation, and compiled by itself."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from meshwright.modules.torch import has_bf16
from meshwright_train.step import Compilation, EvaluationContext, Loss, Models, Reduce
from meshwright_train.step.batches import MicroBatch, sums_and_counts
from meshwright_train.step.torch.compiling import Traced, compile_blocks


def forward_pass(models: Models, function: Loss, micro_batch: MicroBatch, reduce: Reduce = sums_and_counts) -> Any:
    with _autocast(models):
        result = function(models.as_given(models.by_name), micro_batch.batch)
    return reduce(models.run, result, micro_batch)


def compile_forward(models: Models, function: Loss, compilation: Compilation) -> Callable[[Any], Any]:
    def forward(batch: Any) -> Any:
        with torch.no_grad(), _autocast(models):
            return function(models.as_given(models.by_name), batch)

    if models.run.mesh is None:
        return Traced(forward, compilation, list(models.by_name.values()))
    for model in models.by_name.values():
        compile_blocks(model, compilation)
    return forward


def evaluation_context(models: Models, function: Loss, reduce: Reduce) -> EvaluationContext:
    @contextmanager
    def evaluating() -> Iterator[Callable[[MicroBatch], Any]]:
        modes = [(module, module.training) for model in models.by_name.values() for module in model.modules()]
        try:
            for model in models.by_name.values():
                model.eval()
            with torch.no_grad():
                yield partial(forward_pass, models, function, reduce=reduce)
        finally:
            for module, was_training in modes:  # Parents first, since each sets all below it.
                module.train(was_training)

    return evaluating


def _autocast(models: Models) -> AbstractContextManager[Any]:
    """For the loss's ops outside the models, which have their own. All models must compute in one 16-bit dtype."""
    device = models.run.device
    precisions = models.precisions
    dtypes = {precision.policy(has_bf16=has_bf16(device)).compute for precision in precisions.values()}
    if dtypes in ({"float16"}, {"bfloat16"}) and len(precisions) == len(models.by_name):
        return torch.autocast(device.type, getattr(torch, dtypes.pop()))
    return nullcontext()
