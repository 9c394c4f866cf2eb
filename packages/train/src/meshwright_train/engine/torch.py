"""The engine for PyTorch."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from meshwright import Plan
from meshwright.modules import matrix_paths
from meshwright_train.data.rows import Batch
from meshwright_train.engine import Engine


class TorchEngine(Engine):
    def __init__(self, model: torch.nn.Module, plan: Plan, device: Any) -> None:
        super().__init__(model, plan, device)
        self.trained = {path: parameter for path, parameter in model.named_parameters() if parameter.requires_grad}
        torch.manual_seed(plan.seed)  # For dropout.

    @cached_property
    def optimizer(self) -> Any:
        matrices, options = matrix_paths(self.model), self.plan.optimizer
        groups = [
            {"params": [p for path, p in self.trained.items() if (path in matrices) == decays], "weight_decay": rate}
            for decays, rate in ((True, options.weight_decay), (False, 0.0))
        ]
        return options.for_torch([group for group in groups if group["params"]])

    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        self.model.train().zero_grad()
        losses = []
        for batch in micro_batches:
            loss = self._losses(batch).sum() * weight
            loss.backward()
            losses.append(loss.detach())
        # A sum of squares, because vector_norm loses digits on a CPU in tensors of millions.
        squares = torch.stack([gradient.square().sum() for gradient in self._gradients()])
        return float(torch.stack(losses).sum()), float(squares.sum().sqrt())

    def update(self, lr: float, gradient_scale: float) -> None:
        if gradient_scale != 1:
            for gradient in self._gradients():
                gradient.mul_(gradient_scale)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.model.zero_grad()

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> float:
        self.model.eval()
        return float(self._losses(batch).sum())

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]

    def _losses(self, batch: Batch) -> Any:
        # Columns that are padding in every row are left out, in steps that keep the shapes few.
        used = int((batch.segment_ids != 0).sum(axis=1).max())
        input_ids, segment_ids, targets = (
            torch.from_numpy(x[:, : used + -used % 64]).to(self.device, torch.long)
            for x in (batch.input_ids, batch.segment_ids, batch.targets)
        )
        return self.model(input_ids=input_ids, segment_ids=segment_ids, targets=targets)


ENGINE = TorchEngine
