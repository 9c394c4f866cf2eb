"""The engine for PyTorch."""

from contextlib import ExitStack
from typing import Any

import torch

from meshwright import Plan
from meshwright.interfaces import Policy
from meshwright.kernels.targets import tokens_to_compute
from meshwright.runtime.graphs.torch import has_graphs
from meshwright_layers.nn.documents import document_numbers, has_several
from meshwright_train.finetune.data.rows import Batch
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.micro_batches import inputs_of
from meshwright_train.optimizers.factory import torch_groups
from meshwright_train.optimizers.layout import Layout
from meshwright_train.step import Compilation
from meshwright_train.step.batches import Accumulated, Part
from meshwright_train.step.torch import Stepper
from meshwright_train.step.torch.graphs import GraphedBackward


class TorchEngine(Engine):
    def __init__(self, model: torch.nn.Module, plan: Plan, run: Any) -> None:
        super().__init__(model, plan, run)
        self.trained = {path: parameter for path, parameter in model.named_parameters() if parameter.requires_grad}
        torch.manual_seed(plan.seed + run.token_shard)  # For dropout, which must agree where the tokens do.
        if plan.train.compile:
            backend = None if plan.train.compile is True else plan.train.compile
            self._take = Stepper(self, Compilation(backend, by_blocks=True))
        elif plan.train.cuda_graphs and has_graphs(run.device) and run.mesh is None:
            self._take.graphs = GraphedBackward(model, list(self.trained.values()))

    @property
    def runs_ahead(self) -> bool:
        return bool(self._take.skips_on_device(self.phases[0]))

    def new_optimizer(self) -> Any:
        options = self.plan.optimizer.for_model(self.model)
        return options.for_torch(torch_groups(self.model, options, Layout.of(self.model)))

    def step_down(self) -> bool:
        if self.run.mesh is not None:  # FSDP cannot go on from half a pass.
            return False
        self._take.forget_gradients()
        graphs = self._take.graphs
        self._take.graphs = None
        return bool(graphs and graphs.captured) or super().step_down()

    def _accumulate(self, micro_batches: list[Batch], count: int) -> Accumulated:
        if not self.model.training:
            self.model.train()
        accumulated: Accumulated = self._take.accumulate(self.phases[0], list(map(self._part, micro_batches)), count)
        return accumulated

    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        for group in self.state["optimizer"].param_groups:
            group["lr"] = lr
        values: dict[str, Any] = self._take.apply(self.phases[0], accumulated)
        self._take.forget_gradients()
        self.models.end_step(self.models.by_name)
        return values

    def _part(self, batch: Batch) -> Part:
        inputs = inputs_of(batch, self.plan, self.run)
        kind = None
        if self._take.graphs is not None:
            targets = inputs["targets"]
            has_documents = bool(has_several(document_numbers(inputs["segment_ids"])))
            with_loss = tokens_to_compute(int((targets >= 0).sum()), targets.size, self.run.device.type)
            kind = targets.shape, has_documents, with_loss
        return Part(self.run.shard_batch(inputs), kind=kind)


def global_settings(policy: Policy | None) -> Any:
    """What only a command may switch, for as long as it runs. cuDNN would take f32 convolutions in TF32."""
    with ExitStack() as stack:
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
        return stack.pop_all()


ENGINE = TorchEngine
