"""The command's `Step`: a language model's loss, on batches whose count of targets is known beforehand."""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from meshwright import Plan
from meshwright.interfaces import LossScale
from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright.runtime.run import active
from meshwright_layers.transforms.gradient_checkpointing import recompute_from_now
from meshwright_train.finetune.data.rows import Batch
from meshwright_train.finetune.engine.micro_batches import micro_batches_of, rows_at_once, token_losses
from meshwright_train.finetune.fitting import MICRO_BATCH, REMAT, in_words
from meshwright_train.finetune.out_of_memory import MEMORY_ERRORS, explained, is_out_of_memory
from meshwright_train.step import Step
from meshwright_train.step.batches import Accumulated
from meshwright_train.values import Values

_log = logging.getLogger("meshwright.train")


class Engine(Step, ABC):
    """Trains a loaded model in place. The model maps `targets` to each position's loss.

    The loss is the sum over all of a batch's targets divided by their count, however the batch is split.
    """

    always_checks_finite = True

    def __init__(self, model: Module, plan: Plan, run: Any) -> None:
        self.model = model
        self.plan = plan
        self.run = run
        self.open_keys: list[str] = []
        super().__init__(model, self.new_optimizer(), token_losses, clip_norm=plan.optimizer.clip_norm or None)

    @staticmethod
    def create(model: Module, plan: Plan, open_keys: Sequence[str] = ()) -> "Engine":
        """For the started run, or else for one device. If a step runs out of memory, it may change the `open_keys`."""
        framework = plan.choose_framework()
        run = active.run or import_module(f"meshwright.runtime.{framework}").RUN(plan)
        engine: Engine = import_module(f"meshwright_train.finetune.engine.{framework}").ENGINE(model, plan, run)
        engine.open_keys = list(open_keys)
        return engine

    @property
    def rows_at_once(self) -> int:
        return rows_at_once(self.plan, self.run)

    @property
    def loss_scale(self) -> LossScale | None:
        return self.state.get("loss_scale")

    def __call__(self, batch: Batch) -> dict[str, Any]:
        return self.apply(self.accumulate(batch), self.plan.optimizer.lr)

    def step(self, batch: Batch, lr: float) -> tuple[float, float]:
        """Take one step, and wait for the loss and the gradient's norm before clipping."""
        (values := Values(0)).update(self.apply(self.accumulate(batch), lr))
        return values["loss"], values["grad_norm"]

    def accumulate(self, batch: Batch) -> Accumulated:
        """The first half of a step, which changes no weight."""
        heartbeat_state.is_watched = True
        while True:
            try:
                return self._accumulate(micro_batches_of(batch, self.plan, self.run), batch.target_count)
            except MEMORY_ERRORS as error:
                if not is_out_of_memory(error):
                    raise
                if not self.step_down():
                    raise explained(self.plan, training=True) from error
            gc.collect()  # The failed pass's activations.

    def apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]:
        """The second half. It gives `loss` and `grad_norm`, and spares the weights if either is not finite."""
        values = self._apply(accumulated, lr)
        heartbeat()
        return {name: values[name] for name in ("loss", "grad_norm")}

    def step_down(self) -> bool:
        """Need less memory from now on, if the plan allows. Other processes would be waiting in a collective."""
        each = self.rows_at_once // self.run.batch_shards
        if self.run.size > 1:
            return False
        if MICRO_BATCH in self.open_keys and each > 1:
            self.plan = self.plan.replace({MICRO_BATCH: each // 2})
        elif REMAT in self.open_keys and self.plan.model.remat == "none" and recompute_from_now(self.model):
            self.plan = self.plan.replace({REMAT: "full"})
        else:
            return False
        _log.warning("The step ran out of memory. It is repeated, computing %s.", in_words(self.plan))
        return True

    def reload(self) -> None:
        """Go on from what has been restored into `state`."""

    @property
    @abstractmethod
    def runs_ahead(self) -> bool:
        """Whether a step returns while the device still works on it."""

    @abstractmethod
    def new_optimizer(self) -> Any:
        """The optimizer, or in JAX its state."""

    @abstractmethod
    def _accumulate(self, micro_batches: list[Batch], count: int) -> Accumulated: ...

    @abstractmethod
    def _apply(self, accumulated: Accumulated, lr: float) -> dict[str, Any]: ...


def global_settings(plan: Plan) -> Any:
    """A context with what only a command may switch."""
    policy = (precision := plan.section("precision")) and precision.policy(has_bf16=True)
    return import_module(f"meshwright_train.finetune.engine.{plan.framework}").global_settings(policy)
