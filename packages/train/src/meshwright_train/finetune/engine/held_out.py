"""Evaluation: the means of an objective's loss and metrics over some sequences or examples."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from meshwright import Plan, Run
from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat
from meshwright_train.extensions import Evaluator
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.engine.tasks import Inputs, SamplingTask, Task, TokenTask
from meshwright_train.step.batches import MicroBatch

# Not much beyond this, `math.exp` overflows.
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_loss`.

    Attributes:
        metrics: The mean "loss", and the objective's other metrics.
        tokens: How many targets there were.
    """

    metrics: dict[str, float]
    tokens: int

    @property
    def loss(self) -> float:
        return self.metrics["loss"]

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, _MAX_EXPONENT))


class HeldOutEvaluator(Evaluator):
    """An `Evaluator` of a task. It is its own iterable of micro-batches.

    Args:
        model: A loaded model.
        task: Gives the loss.
        rows: The sequences or examples to evaluate on.
        current_plan: Gives the plan, whose micro-batch size may shrink during a run.
        max_rows: Those beyond so many may be left out.

    Attributes:
        tokens: How many targets the last evaluation had.
    """

    def __init__(
        self, model: Module, task: Task, rows: Epochs[Any], current_plan: Callable[[], Plan], max_rows: float = math.inf
    ) -> None:
        super().__init__(model, task.loss, self)
        self._task = task
        self._rows = rows
        self._current_plan = current_plan
        self._max_rows = max_rows
        self.tokens = 0

    def __iter__(self) -> Iterator[Inputs]:
        plan = self._current_plan()
        run: Run = self._models.run
        self.tokens = 0
        batch_size = self._task.evaluation_batch_size(plan, run)
        for index, batch in enumerate(self._rows.epoch(0, batch_size)):
            if index * batch_size >= self._max_rows:
                return
            self.tokens += batch.target_count
            for inputs in self._task.split(batch, plan, run):
                yield inputs
                heartbeat()

    def evaluate(self) -> dict[str, float]:
        if isinstance(self._task, SamplingTask):
            metrics, self.tokens = self._task.evaluate(self._rows, self._max_rows)
            return metrics
        return self._task.metrics(self._totals())

    def _place(self, batch: Inputs) -> MicroBatch:
        return MicroBatch(self._task.with_teacher(self._task.place(batch, self._models.run)))


def evaluate_loss(model: Module, plan: Plan, rows: Epochs[Any], task: Task | None = None) -> Evaluation:
    """A loaded model's mean loss over these rows, by default as SFT has it. Every process must call it."""
    evaluator = HeldOutEvaluator(model, task or TokenTask(plan.objective), rows, lambda: plan)
    metrics = evaluator.evaluate()
    return Evaluation(metrics, evaluator.tokens)
