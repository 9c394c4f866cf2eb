"""One optimizer step and one evaluation, on either framework."""

import gc
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from meshwright import Plan
from meshwright.interfaces import LossScale
from meshwright.modules import Module
from meshwright.pulse import heartbeat, pulse
from meshwright.running.run import active
from meshwright_layers.recomputation import recompute_from_now
from meshwright_train.data.rows import Batch, Rows
from meshwright_train.fitting import MICRO_BATCH, REMAT, in_words
from meshwright_train.out_of_memory import MEMORY_ERRORS, explained, is_out_of_memory

_log = logging.getLogger("meshwright.train")


@dataclass(frozen=True)
class Evaluation:
    """The mean loss over `tokens` targets."""

    loss: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))


class Engine(ABC):
    """Trains a loaded model in place. The model maps `targets` to each position's loss."""

    def __init__(self, model: Module, plan: Plan, run: Any) -> None:
        self.model, self.plan, self.run = model, plan, run
        each = plan.data.micro_batch_size or -(-plan.data.batch_size // run.batch_shards)
        #: The rows of a micro-batch, over all devices.
        self.rows_at_once: int = each * run.batch_shards
        self.precision = plan.section("precision")
        self.open_keys: list[str] = []

    @staticmethod
    def create(model: Module, plan: Plan, open_keys: Sequence[str] = ()) -> "Engine":
        """For the started run, or else for one device. If a step runs out of memory, it may change the `open_keys`."""
        framework = plan.choose_framework()
        run = active.run or import_module(f"meshwright.running.{framework}").RUN(plan)
        engine: Engine = import_module(f"meshwright_train.engine.{framework}").ENGINE(model, plan, run)
        engine.open_keys = list(open_keys)
        return engine

    def step(self, batch: Batch, lr: float) -> tuple[float, float]:
        """Take one step, and return the loss and the gradient's norm before clipping.

        The loss is the sum over all of the batch's targets divided by their count, however the
        batch is split. A step whose loss or gradient is not finite on any device leaves the weights alone.
        """
        pulse.is_watched = True
        scale = 1.0 if self.loss_scale is None else float(self.loss_scale.value)
        scaled = self._accumulate_what_fits(batch, scale / batch.target_count)
        loss, norm = (value / scale for value in scaled)
        if finite := math.isfinite(loss) and math.isfinite(norm):
            clip = self.plan.optimizer.clip_norm
            self.update(lr, (clip / norm if 0 < clip < norm else 1.0) / scale)
        if self.loss_scale is not None:
            self.state["loss_scale"] = self.loss_scale.adjust(finite)
        self.end_step()
        heartbeat()
        return loss, norm

    def _accumulate_what_fits(self, batch: Batch, weight: float) -> tuple[float, float]:
        while True:
            try:
                return self.accumulate(batch.split(self.rows_at_once), weight)
            except MEMORY_ERRORS as error:
                if not is_out_of_memory(error):
                    raise
                if not self.step_down():
                    raise explained(self.plan, training=True) from error
            gc.collect()  # The failed pass's activations.

    def step_down(self) -> bool:
        """Need less memory from now on, if the plan allows. Other processes would be waiting in a collective."""
        each = self.rows_at_once // self.run.batch_shards
        if self.run.size > 1:
            return False
        if MICRO_BATCH in self.open_keys and each > 1:
            self.plan = self.plan.replace({MICRO_BATCH: each // 2})
            self.rows_at_once = each // 2 * self.run.batch_shards
        elif REMAT in self.open_keys and self.plan.model.remat == "none" and recompute_from_now(self.model):
            self.plan = self.plan.replace({REMAT: "full"})
        else:
            return False
        _log.warning("The step ran out of memory. It is repeated, computing %s.", in_words(self.plan))
        return True

    def filled(self, batch: Batch, rows: int) -> Batch:
        """The experts' balance loss would count copies, and an FP8 amax would see the activations of padding."""
        return batch.padded(rows, copies=not self.plan.model.balance_loss)

    def end_step(self) -> None:
        if self.precision is not None:
            self.precision.end_step(self.model)

    def evaluate(self, rows: Rows) -> Evaluation:
        with nullcontext() if self.precision is None else self.precision.evaluating():
            totals = []
            for batch in rows.epoch(0, self.rows_at_once):
                totals.append((self.summed_loss(batch), batch.target_count))
                heartbeat()
        tokens = sum(count for _, count in totals)
        return Evaluation(sum(loss for loss, _ in totals) / tokens, tokens)

    @cached_property
    def state(self) -> dict[str, Any]:
        """What checkpoints hold of it. It is always the same dictionary, and always current."""
        scale = self.precision and self.precision.first_loss_scale()
        return {"model": self.model, "optimizer": self.new_optimizer()} | ({"loss_scale": scale} if scale else {})

    @property
    def loss_scale(self) -> LossScale | None:
        return self.state.get("loss_scale")

    @abstractmethod
    def new_optimizer(self) -> Any:
        """The optimizer, or in JAX its state."""

    def reload(self) -> None:  # noqa: B027
        """Go on from what has been restored into `state`."""

    @abstractmethod
    def accumulate(self, micro_batches: list[Batch], weight: float) -> tuple[float, float]:
        """Find the gradient of `weight` times the summed loss. Return that loss, and the global norm."""

    @abstractmethod
    def update(self, lr: float, gradient_scale: float) -> None:
        """Apply the optimizer to the accumulated gradient, times `gradient_scale`."""

    @abstractmethod
    def summed_loss(self, batch: Batch) -> float:
        """The loss summed over a micro-batch's targets, without dropout or gradients."""


def global_settings(plan: Plan) -> Any:
    """A context with what only a command may switch."""
    policy = (precision := plan.section("precision")) and precision.policy(has_bf16=True)
    return import_module(f"meshwright_train.engine.{plan.framework}").global_settings(policy)
