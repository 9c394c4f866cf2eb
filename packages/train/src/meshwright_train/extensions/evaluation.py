"""Evaluation on held-out batches, over all devices."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright import UsageError
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright.runtime.process_group import current_group
from meshwright_train.extensions.base import Extension
from meshwright_train.step import Loss, Models
from meshwright_train.step.batches import MicroBatch, split_batch, sums_and_counts
from meshwright_train.triggers import When
from meshwright_train.values import Values

if TYPE_CHECKING:
    from meshwright_train.loop.manager import Manager


class Evaluator(Extension):
    """Evaluates a model on validation batches, and reports the mean of each metric.

    Samples weigh alike, whatever the batches' sizes, and the model's mode stays as it was. To replace its logic,
    override `evaluate`.

    Args:
        model: A module, or a dict of them by name.
        function: `function(model, batch)` returns what a `Step`'s loss does.
        batches: A list or a loader. In a started run, every process has all the batches. In another process group,
            as of DistributedDataParallel, each may have its own.
        trigger: When it evaluates. It also does at the last step, and without a trigger only then.
        prefix: Starts the names that it reports.
    """

    name = "evaluation"
    priority = Extension.WRITER
    at_end = True

    def __init__(
        self, model: Any, function: Loss, batches: Iterable[Any], *, trigger: When = None, prefix: str = "eval_"
    ) -> None:
        if isinstance(batches, Iterator):
            raise UsageError("An iterator serves only one evaluation. Pass a list or a loader.")
        self._models = Models(model)
        self._batches = batches
        self.trigger = trigger
        self.prefix = prefix
        self._evaluating = self._models.backend.evaluation_context(self._models, function, sums_and_counts)

    def __call__(self, manager: "Manager") -> None:
        manager.mark()
        manager.report({self.prefix + name: mean for name, mean in self.evaluate().items()})

    def evaluate(self) -> Mapping[str, float]:
        """Run the evaluation. Call it in every process. It needs no manager.

        Returns:
            The means by name, without the prefix.
        """
        return {name: float(total / count) if count else math.nan for name, (total, count) in self._totals().items()}

    def _totals(self) -> dict[str, Any]:
        """By name, the sum and the count over all processes' batches."""
        pairs_by_name = defaultdict(list)
        for sums in self._gather_sums(self._sum_batches()):
            for name, pair in sums.items():
                pairs_by_name[name].append(pair)
        if not pairs_by_name:
            raise UsageError("There are no batches to evaluate. Check the data, and the loader's drop_last.")
        return {name: np.sum(pairs, 0) for name, pairs in pairs_by_name.items()}

    def _sum_batches(self) -> dict[str, list[float]]:
        """By name, the sum and the count over this process's batches."""
        sums: dict[str, Any] = {}
        with self._models.evaluating(self._evaluating) as forward:
            for batch in self._batches:
                batch_sums = Values(0)  # It brings them to the host.
                batch_sums.update(forward(self._place(batch)))
                for name, pair in batch_sums.items():
                    sums[name] = sums.get(name, 0) + pair
                if heartbeat_state.is_watched:
                    heartbeat()
        return {name: pair.tolist() for name, pair in sums.items()}

    def _place(self, batch: Any) -> MicroBatch:
        (micro_batch,) = split_batch(self._models.run, batch, 1)
        return micro_batch

    def _gather_sums(self, sums: dict[str, list[float]]) -> list[dict[str, list[float]]]:
        """Those of every process. On a mesh, the sums are over all devices already."""
        if self._models.run.mesh is not None:
            return [sums]
        process_group = current_group(self._models.framework)
        return process_group.exchange(sums) if process_group.size > 1 else [sums]
