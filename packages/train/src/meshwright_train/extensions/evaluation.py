"""Evaluation on held-out batches, over all devices."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright import UsageError
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright.runtime.process_group import current_group
from meshwright_train.extensions.base import Extension
from meshwright_train.step import Loss, Models
from meshwright_train.step.batches import split_batch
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
        self._evaluating = self._models.backend.evaluation_context(self._models, function)

    def __call__(self, manager: "Manager") -> None:
        manager.mark()
        manager.report({self.prefix + name: mean for name, mean in self.evaluate().items()})

    def evaluate(self) -> Mapping[str, float]:
        """Run the evaluation. Call it in every process. It needs no manager.

        Returns:
            The means by name, without the prefix.
        """
        pairs_by_name = defaultdict(list)
        for sums in self._gather_sums(self._sum_batches()):
            for name, pair in sums.items():
                pairs_by_name[name].append(pair)
        if not pairs_by_name:
            raise UsageError("There are no batches to evaluate. Check the data, and the loader's drop_last.")
        means = {}
        for name, pairs in pairs_by_name.items():
            total, count = np.sum(pairs, 0)
            means[name] = float(total / count) if count else math.nan
        return means

    def _sum_batches(self) -> dict[str, list[float]]:
        """By name, the sum and the count over this process's batches."""
        sums: dict[str, Any] = {}
        with ExitStack() as stack:
            for precision in self._models.precisions.values():
                stack.enter_context(precision.evaluating())
            forward = stack.enter_context(self._evaluating())
            for batch in self._batches:
                batch_sums = Values(0)  # It brings them to the host.
                batch_sums.update(forward(*split_batch(self._models.run, batch, 1)))
                for name, pair in batch_sums.items():
                    sums[name] = sums.get(name, 0) + pair
                if heartbeat_state.is_watched:
                    heartbeat()
        return {name: pair.tolist() for name, pair in sums.items()}

    def _gather_sums(self, sums: dict[str, list[float]]) -> list[dict[str, list[float]]]:
        """Those of every process. On a mesh, the sums are over all devices already."""
        if self._models.run.mesh is not None:
            return [sums]
        process_group = current_group(self._models.framework)
        return process_group.exchange(sums) if process_group.size > 1 else [sums]
