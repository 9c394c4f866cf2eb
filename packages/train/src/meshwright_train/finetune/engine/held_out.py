"""A language model's mean loss over the targets of some rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from meshwright import Plan
from meshwright.arrays import Array
from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat
from meshwright_train.extensions import Evaluator
from meshwright_train.finetune.data.rows import Rows
from meshwright_train.finetune.engine.micro_batches import inputs_of, micro_batches_of, rows_at_once, token_losses


@dataclass(frozen=True)
class Evaluation:
    """The mean loss over `tokens` targets."""

    loss: float
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))


class HeldOut(Evaluator):
    """`plan_now` gives the plan, whose micro-batch may shrink during a run. Rows beyond `most_rows` may be left out."""

    def __init__(self, model: Module, rows: Rows, plan_now: Callable[[], Plan], most_rows: float = math.inf) -> None:
        super().__init__(model, token_losses, self)
        self._rows = rows
        self._plan_now = plan_now
        self._most_rows = most_rows
        self.tokens = 0

    def __iter__(self) -> Iterator[dict[str, Array]]:
        plan: Plan = self._plan_now()
        run: Any = self._models.run
        self.tokens = 0
        size = rows_at_once(plan, run)
        for number, batch in enumerate(self._rows.epoch(0, size)):
            if number * size >= self._most_rows:
                return
            self.tokens += batch.target_count
            for micro_batch in micro_batches_of(batch, plan, run):
                yield inputs_of(micro_batch, plan, run)
                heartbeat()


def evaluation_of(model: Module, plan: Plan, rows: Rows) -> Evaluation:
    held_out = HeldOut(model, rows, lambda: plan)
    return Evaluation(held_out.evaluate()["loss"], held_out.tokens)
