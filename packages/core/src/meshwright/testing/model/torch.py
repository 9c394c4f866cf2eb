"""The suites' model and its training in PyTorch."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import torch
from torch import nn

from meshwright.runtime.run import Run
from meshwright.testing.model import LEARNING_RATE, MAX_NORM, MOMENTUM


@cache
def module(part: type) -> type:
    return type(part.__name__, (part, nn.Module), {})


def module_list(modules: list[Any]) -> nn.ModuleList:
    return nn.ModuleList(modules)


def parameter(value: Any) -> nn.Parameter:
    return nn.Parameter(torch.tensor(value))


def linear(weight: Any, bias: Any = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None, device="meta")
    layer.weight = parameter(weight)
    if bias is not None:
        layer.bias = parameter(bias)
    return layer


def embedding(weight: Any) -> nn.Embedding:
    layer: nn.Embedding = nn.Embedding.from_pretrained(torch.tensor(weight), freeze=False)
    return layer


def train(run: Run, model: nn.Module, steps: Iterable[list[Any]]) -> Iterator[tuple[float, float]]:
    def mean_loss(model: nn.Module, batch: Any) -> Any:
        tokens, targets, loss_mask = batch
        return run.mean(model(tokens, targets), loss_mask)

    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
    for batches in steps:
        losses = run.forward_backward(model, list(map(run.shard_batch, batches)), mean_loss)
        norm = run.clip_gradients(model, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        yield float(sum(losses)), float(norm)
