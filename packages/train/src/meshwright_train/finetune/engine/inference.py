"""Forward passes with no gradient, whose results are wanted as they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from meshwright.modules import Module
from meshwright.runtime.heartbeats import heartbeat
from meshwright_train.step import Loss, Models
from meshwright_train.step.batches import MicroBatch


class Forward:
    """`function(model, inputs)` in evaluation mode. JAX compiles it once for each shape."""

    def __init__(self, model: Module, function: Loss) -> None:
        self._models = Models(model)
        self.run = self._models.run
        self._context = self._models.backend.evaluation_context(self._models, function, lambda run, result, _: result)

    @contextmanager
    def evaluating(self) -> Iterator[Callable[[Any], Any]]:
        """Gives the function of placed inputs, with the weights as they are now."""
        with self._models.evaluating(self._context) as forward:

            def call(inputs: Any) -> Any:
                heartbeat()
                return forward(MicroBatch(inputs))

            yield call
