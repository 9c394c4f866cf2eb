"""`make_optimizer`: an optimizer with its decay mask, schedule, clipping and accumulation."""

from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.interfaces import Optimizer, Schedule
from meshwright_train.optimizers.layout import Layout, trained
from meshwright_train.schedules import Constant

#: The names of the wrapper's own tensors in a checkpoint.
CALLS, RATE, ACCUMULATED = "calls", "learning_rate", "accumulated"


def make_optimizer(
    model: Any,
    options: Plan | Optimizer | Mapping[str, Any] | str = "adamw",
    schedule: Schedule | Mapping[str, Any] | str | Callable[[int], float] | None = None,
    *,
    steps: int | None = None,
    accumulate: int = 1,
) -> Any:
    """A `torch.optim.Optimizer` or an optax transformation, for a prepared module or a tree of parameters.

    It averages the gradients of `accumulate` calls, clips their global norm, updates, and decays. `schedule` counts
    those updates, of which there are `steps`. As a function, it maps an update's number, from 1, to a factor of
    the rate. A plan gives its [optimizer], [schedule] and `train.steps`.
    """
    if isinstance(options, Plan):
        options, schedule, steps = options.optimizer, schedule or options.schedule, steps or options.train.steps
    for name, number in (("steps", 1 if steps is None else steps), ("accumulate", accumulate)):
        if type(number) is not int or number < 1:
            raise UsageError(f"{name} must be a whole number from 1, not {number!r}.")
    chosen = Plan(optimizer={"name": options} if isinstance(options, str) else options).optimizer
    model = list(model) if isinstance(model, Iterator) else model
    layout = Layout.of(model)
    if layout.framework == "numpy":
        raise UsageError("These parameters are NumPy arrays. Pass those of PyTorch or JAX.")
    half = import_module(f"{__package__}.{layout.framework}.scheduled")
    return half.scheduled(model, chosen.for_model(model), layout, _factors(schedule, steps), accumulate)


def torch_groups(model: Any, options: Optimizer, layout: Layout) -> list[dict[str, Any]]:
    parameters = trained(model)
    decaying = layout.decaying(options)
    groups = [
        {"params": [x for path, x in parameters.items() if (path in decaying) == decays], "weight_decay": rate}
        for decays, rate in ((True, options.weight_decay), (False, 0.0))
    ]
    return [group for group in groups if group["params"]]


def _factors(schedule: Any, steps: int | None) -> Any:
    """One for each update, and the last stays. As a table, any Python function works under jit."""
    if not callable(schedule):
        schedule = Plan(schedule={"name": schedule} if isinstance(schedule, str) else schedule).schedule
    if isinstance(schedule, Constant):
        steps = max(1, schedule.warmup_steps)
    elif steps is None:
        raise UsageError("This schedule needs the run's length. Pass steps, or set train.steps in the plan.")
    numbers = range(1, steps + 1)
    factors = np.array([float(schedule(n) if callable(schedule) else schedule.factor(n, steps)) for n in numbers])
    if (bad := np.flatnonzero(~(np.isfinite(factors) & (factors >= 0)))).size:
        raise UsageError(
            f"The schedule gives {factors[bad[0]]} at step {bad[0] + 1}. It must be finite, and 0 or more."
        )
    return factors
