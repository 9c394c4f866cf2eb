"""`Trainer`: a manager that brings its own loop."""

from collections.abc import Callable, Mapping
from typing import Any

from meshwright import UsageError
from meshwright_train.loop.manager import Manager


class Trainer(Manager):
    """A training loop that calls `step` with each batch, and reports the mapping that it returns.

    Args:
        step: A `Step`, or any function of a batch. Its `state`, if it has one, becomes the manager's.
        batches: One epoch's iterable, or a function of the finished steps.
        state: More for snapshots to hold, beside the step's own state.
        **options: Those of `Manager`.

    >>> Trainer(lambda batch: {"loss": 1 / batch}, [1, 2, 4], defaults=False).run()["loss"]
    0.25
    """

    def __init__(
        self,
        step: Callable[[Any], Mapping[str, Any] | None],
        batches: Any,
        *,
        state: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        step_state = getattr(step, "state", None)
        if step_state is not None:
            extra_state = state or {}
            if shared_keys := step_state.keys() & extra_state.keys():
                raise UsageError(f"The step's state has {min(shared_keys)} already. Leave it out of state.")
            step_state.update(extra_state)
            state = step_state
        super().__init__(state, batches, **options)
        self._take_step = step

    def run(self) -> dict[str, Any]:
        """Train to the end, resuming from a snapshot if there is one.

        Returns:
            The numbers that the last step reported.
        """
        with self:
            for batch in self:
                values = self._take_step(batch)
                if not isinstance(values, Mapping | None):
                    raise UsageError(
                        f'The step returned a {type(values).__name__}. Return a dict, as {{"loss": loss}}.'
                    )
                self.report(values)
        return self.values.scalars()
