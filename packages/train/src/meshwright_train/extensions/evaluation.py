"""Evaluation on held-out batches, over all devices."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.runtime.heartbeats import heartbeat, heartbeat_state
from meshwright.runtime.process_group import current_group
from meshwright_train.extensions.base import Extension
from meshwright_train.step import Loss, Models
from meshwright_train.step.batches import split
from meshwright_train.triggers import When
from meshwright_train.values import Values


class Evaluator(Extension):
    """Reports the means of what `function(model, batch)` returns, which is as for a `Step`, under `prefix`.

    Samples weigh alike, whatever the batches' sizes, and the model's mode stays as it was. In a started run, every
    process has all the batches. Other joined processes, as of DistributedDataParallel, may each have their own.
    Without a trigger it runs at the last step. To replace its logic, override `evaluate`.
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
        self._evaluating = self._models.half.measurer(self._models, function)

    def __call__(self, manager: Any) -> None:
        manager.mark()
        manager.report({self.prefix + name: x for name, x in self.evaluate().items()})

    def evaluate(self) -> Mapping[str, float]:
        """The means by name, without the prefix. Call it in every process. It needs no manager."""
        sums: dict[str, Any] = {}
        with ExitStack() as stack:
            for precision in self._models.precisions.values():
                stack.enter_context(precision.evaluating())
            measure = stack.enter_context(self._evaluating())
            for batch in self._batches:
                (found := Values(0)).update(measure(*split(self._models.run, batch, 1)))
                sums |= {name: sums.get(name, 0) + pair for name, pair in found.items()}
                if heartbeat_state.is_watched:
                    heartbeat()
        everyone = [{name: pair.tolist() for name, pair in sums.items()}]
        if self._models.run.mesh is None and (peers := current_group(self._models.framework)).size > 1:
            everyone = peers.exchange(everyone[0])
        pooled = {name: np.sum([own[name] for own in everyone if name in own], 0) for each in everyone for name in each}
        if not pooled:
            raise UsageError("There are no batches to evaluate. Check the data, and the loader's drop_last.")
        return {name: float(total / count) if count else float("nan") for name, (total, count) in pooled.items()}
