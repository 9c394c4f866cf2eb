"""Evaluation of a language model: its mean loss over the targets of some sequences."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshwright import Plan, Run
from meshwright.arrays import Array
from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat
from meshwright_train.extensions import Evaluator
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.engine.micro_batches import global_micro_batch_size, inputs_of, split_batch, token_losses

# Not much beyond this, `math.exp` overflows.
_MAX_EXPONENT = 700


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate_loss`.

    Attributes:
        loss: The mean cross-entropy.
        tokens: How many targets it is the mean of.
    """

    loss: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, _MAX_EXPONENT))


class HeldOutEvaluator(Evaluator):
    """An `Evaluator` of a language model's loss. It is its own iterable of micro-batches.

    Args:
        model: A loaded model.
        rows: The sequences to evaluate on.
        current_plan: Gives the plan, whose micro-batch size may shrink during a run.
        max_sequences: Sequences beyond so many may be left out.

    Attributes:
        tokens: How many targets the last evaluation had.
    """

    def __init__(
        self, model: Module, rows: PackedSequences, current_plan: Callable[[], Plan], max_sequences: float = math.inf
    ) -> None:
        super().__init__(model, token_losses, self)
        self._rows = rows
        self._current_plan = current_plan
        self._max_sequences = max_sequences
        self.tokens = 0

    def __iter__(self) -> Iterator[dict[str, Array]]:
        plan = self._current_plan()
        run: Run = self._models.run
        self.tokens = 0
        batch_size = global_micro_batch_size(plan, run)
        for index, batch in enumerate(self._rows.epoch(0, batch_size)):
            if index * batch_size >= self._max_sequences:
                return
            self.tokens += batch.target_count
            for micro_batch in split_batch(batch, plan, run):
                yield inputs_of(micro_batch, plan, run)
                heartbeat()


def evaluate_loss(model: Module, plan: Plan, rows: PackedSequences) -> Evaluation:
    """A loaded model's mean loss over all targets of these sequences. Every process must call it."""
    evaluator = HeldOutEvaluator(model, rows, lambda: plan)
    loss = evaluator.evaluate()["loss"]
    return Evaluation(loss, evaluator.tokens)
