"""The engine for PyTorch: eager, with compiled blocks, or with micro-batches replayed as CUDA graphs."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from meshwright import Plan, Run
from meshwright.interfaces import Policy
from meshwright.kernels.targets import tokens_to_compute
from meshwright.runtime.graphs.torch import has_graphs
from meshwright.runtime.run import active
from meshwright.runtime.torch import TorchRun
from meshwright_layers.nn.documents import document_numbers, has_several
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.image_task import ImageTask
from meshwright_train.finetune.engine.tasks import Inputs, Task
from meshwright_train.finetune.wide_matmuls.torch import lacks_instructions, widening_matmuls
from meshwright_train.optimizers.factory import torch_groups
from meshwright_train.optimizers.layout import Layout
from meshwright_train.step import Compilation
from meshwright_train.step.batches import Accumulated, MicroBatch
from meshwright_train.step.torch import Stepper
from meshwright_train.step.torch.graphs import GraphedBackward


class TorchEngine(Engine):
    """The `Engine` for a PyTorch model.

    Attributes:
        trained: The trainable parameters, by path.
    """

    def __init__(self, model: torch.nn.Module, plan: Plan, run: Run, task: Task) -> None:
        super().__init__(model, plan, run, task)
        self.trained = {path: parameter for path, parameter in model.named_parameters() if parameter.requires_grad}
        # For dropout, which must agree where the tokens and the layers do.
        torch.manual_seed(plan.seed + run.token_shard * run.stages + run.stage)
        if plan.train.compile:
            compiler_backend = None if plan.train.compile is True else plan.train.compile
            self._stepper = Stepper(self, Compilation(compiler_backend, by_blocks=True))
        elif plan.train.cuda_graphs and has_graphs(run.device) and run.mesh is None and _can_be_captured(plan, task):
            self._stepper.graphs = GraphedBackward(model, list(self.trained.values()))

    @property
    def runs_ahead(self) -> bool:
        return bool(self._stepper.skips_on_device(self.phases[0]))

    def new_optimizer(self) -> Any:
        options = self.plan.optimizer.for_model(self.model)
        param_groups = torch_groups(self.model, options, Layout.of(self.model))
        return options.for_torch(param_groups)

    def reduce_memory(self) -> bool:
        """First of all it gives up the CUDA graphs, which hold memory of their own."""
        if self.run.mesh is not None:  # FSDP cannot go on from an unfinished pass.
            return False
        self._stepper.clear_gradients()
        graphs = self._stepper.graphs
        self._stepper.graphs = None
        if graphs and graphs.captured:
            return True
        return super().reduce_memory()

    def _loss(self, model: torch.nn.Module, inputs: Inputs) -> Any:
        return self.task.loss(model, inputs if self.run.stages > 1 else self.task.with_teacher(inputs))

    def _accumulate(self, micro_batches: list[Inputs], unit_count: int) -> Accumulated:
        if not micro_batches:
            return self._zero_gradients()
        if not self.model.training:
            self.model.train()
        on_device = [self._shard_micro_batch(inputs) for inputs in micro_batches]
        accumulated: Accumulated = self._stepper.accumulate(self.phases[0], on_device, unit_count)
        return accumulated

    def _zero_gradients(self) -> Accumulated:
        """Not None, for which the optimizer would leave out its momentum and weight decay."""
        for parameter in self.trained.values():
            parameter.grad = None if parameter.is_meta else torch.zeros_like(parameter)
        return Accumulated({"loss": torch.zeros(2, device=self.run.device)}, 1.0)

    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        for group in self.state["optimizer"].param_groups:
            group["lr"] = lr
        values: dict[str, Any] = self._stepper.apply(self.phases[0], accumulated)
        self._stepper.clear_gradients()
        self.models.end_step(self.models.by_name)
        return values

    def _shard_micro_batch(self, inputs: Inputs) -> MicroBatch:
        """This process's share of a micro-batch on its device, with all that decides which CUDA graph can replay it."""
        graph_key = None
        if self._stepper.graphs is not None:
            targets = inputs["targets"]
            is_packed = bool(has_several(document_numbers(inputs["segment_ids"])))
            target_count = int((targets >= 0).sum())
            loss_tokens = tokens_to_compute(target_count, targets.size, self.run.device.type)
            graph_key = (targets.shape, is_packed, loss_tokens)
        placed = self.task.place(inputs, self.run)
        if self.run.stages > 1:  # A teacher needs all stages at once, which it cannot have within the schedule.
            placed = self.task.with_teacher(placed)
        return MicroBatch(placed, kind=graph_key)


def _can_be_captured(plan: Plan, task: Task) -> bool:
    return plan.objective.name == "sft" and not isinstance(task, ImageTask) and plan.model.remat != "offload"


def create_engine(model: torch.nn.Module, plan: Plan, task: Task) -> Engine:
    return TorchEngine(model, plan, active.run or TorchRun(plan), task)


def global_settings(policy: Policy | None) -> AbstractContextManager[Any]:
    """From now until the context ends, cuDNN takes no f32 convolution in TF32, and a CPU no slow 16-bit matmul."""
    with ExitStack() as stack:
        if policy is not None and lacks_instructions(policy.compute):
            stack.enter_context(widening_matmuls(getattr(torch, policy.compute)))
        stack.callback(setattr, torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
        torch.backends.cudnn.allow_tf32 = False
        return stack.pop_all()
