"""The engine: the `Step` of fine-tuning, with gradient accumulation and retries after running out of memory.

Its loss is a `Task`'s, on batches whose count of targets or examples is known beforehand.
"""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from meshwright import Plan, Run
from meshwright.accelerators import cpu
from meshwright.interfaces import LossScale, Policy
from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright_layers.transforms.gradient_checkpointing import recompute_from_now
from meshwright_train.finetune.engine.micro_batches import global_micro_batch_size
from meshwright_train.finetune.engine.tasks import Inputs, Task, TokenTask
from meshwright_train.finetune.fitting import MICRO_BATCH, REMAT, describe_memory_settings
from meshwright_train.finetune.out_of_memory import MEMORY_ERRORS, is_out_of_memory, out_of_memory_error
from meshwright_train.step import Step
from meshwright_train.step.batches import Accumulated
from meshwright_train.values import Values

_log = logging.getLogger("meshwright.train")


class Backend(Protocol):
    """What `torch.py` and `jax.py` each provide."""

    def create_engine(self, model: Any, plan: Plan, task: Task) -> "Engine": ...
    def global_settings(self, policy: Policy | None) -> AbstractContextManager[Any]: ...


def backend(framework: str) -> Backend:
    if framework == "torch":
        from . import torch

        return torch
    from . import jax

    return jax


class Engine(Step, ABC):
    """Trains a loaded model in place. Make one with `create`.

    The loss is the sum over all of a global batch's targets, or examples, divided by their count, however it is split.

    Attributes:
        model: The model that trains.
        task: Splits a batch, and gives a micro-batch's loss.
        plan: The plan as it is now. `reduce_memory` changes it.
        run: The run that the model is part of.
        open_keys: The keys of the plan that the command chose, and that `reduce_memory` may therefore change.
    """

    always_checks_finite = True

    def __init__(self, model: Module, plan: Plan, run: Run, task: Task) -> None:
        self.model = model
        self.task = task
        self.plan = plan
        self.run = run
        self.open_keys: list[str] = []
        super().__init__(model, self.new_optimizer(), self._loss, clip_norm=plan.optimizer.clip_norm or None)

    @staticmethod
    def create(model: Module, plan: Plan, open_keys: Sequence[str] = (), task: Task | None = None) -> "Engine":
        """The engine of the plan's framework, for the started run, or else for one device.

        Args:
            model: A prepared model.
            plan: The plan that it was prepared with.
            open_keys: The keys that may be changed if a step runs out of memory.
            task: By default, that of an objective on texts, such as SFT.
        """
        engine = backend(plan.choose_framework()).create_engine(model, plan, task or TokenTask(plan.objective))
        engine.open_keys = list(open_keys)
        return engine

    @property
    def global_micro_batch_size(self) -> int:
        """The sequences in a micro-batch, over all devices."""
        return global_micro_batch_size(self.plan, self.run)

    @property
    def loss_scale(self) -> LossScale | None:
        return self.state.get("loss_scale")

    def __call__(self, batch: Any) -> dict[str, Any]:
        return self.apply(self.accumulate(batch), self.plan.optimizer.lr)

    def step(self, batch: Any, lr: float) -> tuple[float, float]:
        """Take one step, and wait for the loss and the gradient's norm before clipping."""
        values = Values(0)
        values.update(self.apply(self.accumulate(batch), lr))
        return values["loss"], values["grad_norm"]

    def accumulate(self, batch: Any) -> Accumulated:
        """Gradient accumulation: the forward and backward passes of a global batch, which change no weight.

        If they run out of memory, they are repeated for as long as `reduce_memory` finds a way.
        """
        heartbeat_state.is_watched = True
        while True:
            try:
                return self._accumulate(self.task.split(batch, self.plan, self.run), self.task.unit_count(batch))
            except MEMORY_ERRORS as error:
                if not is_out_of_memory(error):
                    raise
                if not self.reduce_memory():
                    raise out_of_memory_error(self.plan, training=True) from error
            gc.collect()  # The failed pass's activations.

    def apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        """The optimizer's update. Returns `loss` and `grad_norm`, and changes no weight if either is not finite."""
        values = self._apply(accumulated, lr)
        heartbeat()
        return {name: values[name] for name in ("loss", "grad_norm")}

    def reduce_memory(self) -> bool:
        """Halve the micro-batch, or else turn on gradient checkpointing, if those keys are open.

        Returns:
            Whether the step needs less memory from now on.
        """
        if self.run.size > 1:  # The other processes would be waiting in a collective.
            return False
        micro_batch_size = self.global_micro_batch_size // self.run.batch_shards
        if MICRO_BATCH in self.open_keys and micro_batch_size > 1:
            self.plan = self.plan.replace({MICRO_BATCH: micro_batch_size // 2})
        elif REMAT in self.open_keys and self.plan.model.remat == "none" and recompute_from_now(self.model):
            self.plan = self.plan.replace({REMAT: "full"})
        else:
            return False
        _log.warning("The step ran out of memory. It is repeated, computing %s.", describe_memory_settings(self.plan))
        return True

    def reload(self) -> None:
        """Go on from what has been restored into `state`."""

    def _loss(self, model: Module, inputs: Inputs) -> Any:
        return self.task.loss(model, inputs)

    @property
    @abstractmethod
    def runs_ahead(self) -> bool:
        """Whether a step returns while the device still works on it."""

    @abstractmethod
    def new_optimizer(self) -> Any:
        """The optimizer, or in JAX its state."""

    @abstractmethod
    def _accumulate(self, micro_batches: list[Inputs], unit_count: int) -> Accumulated: ...

    @abstractmethod
    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]: ...


def global_settings(plan: Plan) -> AbstractContextManager[Any]:
    """A context with the framework's process-wide settings, which only a command may switch.

    Args:
        plan: It must name its framework.
    """
    assert plan.framework is not None
    precision = plan.section("precision")
    policy = None if precision is None else precision.policy(has_bf16=cpu.has_bf16())
    return backend(plan.framework).global_settings(policy)
