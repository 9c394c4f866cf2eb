"""The engine for PyTorch."""

import math
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from meshwright import Plan
from meshwright.graphs.torch import has_graphs
from meshwright.interfaces import Policy
from meshwright.modules.torch import local
from meshwright.ops._linear_cross_entropy import tokens_to_compute
from meshwright_layers.documents import document_numbers, has_several
from meshwright_train.data.rows import Batch
from meshwright_train.engine import Engine
from meshwright_train.engine.torch.graphs import GraphedBackward
from meshwright_train.optimizers.factory import torch_groups
from meshwright_train.optimizers.layout import Layout
from meshwright_train.steps import Compilation
from meshwright_train.steps.torch.compiling import CompiledUpdate, compile_blocks


class TorchEngine(Engine):
    def __init__(self, model: torch.nn.Module, plan: Plan, run: Any) -> None:
        super().__init__(model, plan, run)
        self.trained = {path: parameter for path, parameter in model.named_parameters() if parameter.requires_grad}
        torch.manual_seed(plan.seed + run.token_shard)  # For dropout, which must agree where the tokens do.
        self._compilation = Compilation(None if plan.train.compile is True else plan.train.compile)
        if plan.train.compile:
            compile_blocks(model, self._compilation)
        self.graphs: GraphedBackward | None = None
        if (
            plan.train.cuda_graphs
            and has_graphs(run.device)
            and run.mesh is None
            and self.trained
            and not plan.train.compile
        ):
            self.graphs = GraphedBackward(model, list(self.trained.values()), self._summed_loss)

    @cached_property
    def _stepped(self) -> Any:
        optimizer = self.state["optimizer"]
        return CompiledUpdate(optimizer, self._compilation) if self.plan.train.compile else optimizer

    def new_optimizer(self) -> Any:
        options = self.plan.optimizer.for_model(self.model)
        return options.for_torch(torch_groups(self.model, options, Layout.of(self.model)))

    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        if not self.model.training:
            self.model.train()
        self._drop_gradients()
        losses = []
        for number, batch in enumerate(micro_batches, 1):
            with self.run.accumulating(self.model, more=number < len(micro_batches)):
                losses.append(self._backward(self._trimmed(batch), weight))
        norm = self.run.squared_norm(self._gradients()).sqrt()
        loss, norm = torch.stack([torch.stack(losses).sum(), norm]).tolist()
        return loss, norm

    def step_down(self) -> bool:
        if self.run.mesh is not None:  # FSDP cannot go on from half a pass.
            return False
        self._drop_gradients()
        graphs, self.graphs = self.graphs, None
        return bool(graphs and graphs.captured) or super().step_down()

    def update(self, lr: float, gradient_scale: float) -> None:
        optimizer = self.state["optimizer"]
        if hasattr(optimizer, "gradient_scale"):  # In f16, unscaled gradients would vanish.
            optimizer.gradient_scale = gradient_scale
        elif gradient_scale != 1 and (gradients := self._gradients()):
            torch._foreach_mul_(list(map(local, gradients)), gradient_scale)
        for group in optimizer.param_groups:
            group["lr"] = lr
        self._stepped.step()
        self._drop_gradients()

    @torch.no_grad()
    def summed_loss(self, batch: Batch) -> float:
        self.model.eval()
        return float(self._summed_loss(*self._on_device(self._trimmed(batch))))

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self.trained.values() if parameter.grad is not None]

    def _drop_gradients(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None

    def _backward(self, batch: Batch, weight: float) -> Tensor:
        inputs = self._on_device(batch)
        if self.graphs is not None:
            has_documents = bool(has_several(document_numbers(batch.segment_ids)))
            with_loss = tokens_to_compute(int((batch.targets >= 0).sum()), batch.targets.size, self.run.device.type)
            return self.graphs((batch.input_ids.shape, has_documents, with_loss), weight, *inputs)
        loss = self._summed_loss(*inputs) * weight
        torch.autograd.backward(loss)
        return loss.detach()

    def _trimmed(self, batch: Batch) -> Batch:
        """Without the columns that are padding in every row, in steps that keep the shapes few."""
        batch = self.filled(batch, len(batch.labels) + -len(batch.labels) % self.run.batch_shards)
        used = int((batch.segment_ids != 0).sum(axis=1).max())
        used += -used % math.lcm(64, 2 * self.run.length_shards)
        return Batch(batch.input_ids[:, :used], batch.labels[:, :used], batch.segment_ids[:, :used])

    def _on_device(self, batch: Batch) -> list[Tensor]:
        arrays = {name: getattr(batch, name).astype("int64") for name in ("input_ids", "segment_ids", "targets")}
        placed = self.run.shard_batch(arrays)
        return [placed[name] for name in arrays]

    def _summed_loss(self, input_ids: Tensor, segment_ids: Tensor, targets: Tensor) -> Tensor:
        total: Tensor = self.run.pool(self.model(input_ids=input_ids, segment_ids=segment_ids, targets=targets).sum())
        return total


def global_settings(policy: Policy | None) -> Any:
    """What only a command may switch, for as long as it runs. cuDNN would take f32 convolutions in TF32."""
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
        return stack.pop_all()


ENGINE = TorchEngine
