"""`make_optimizer`: an optimizer with its weight decay mask, schedule, clipping and gradient accumulation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.interfaces import Optimizer, Schedule
from meshwright_train.optimizers import backend
from meshwright_train.optimizers.layout import Layout, trainable_parameters
from meshwright_train.schedules import Constant

#: The name in a checkpoint of the number of calls, those that only accumulated included.
CALLS = "calls"
#: The name in a checkpoint of the full learning rate, which the schedule multiplies.
LEARNING_RATE = "learning_rate"
#: The name in a checkpoint of the gradients that have been accumulated since the last update.
ACCUMULATED = "accumulated"


def make_optimizer(
    model: Any,
    options: Plan | Optimizer | Mapping[str, Any] | str = "adamw",
    schedule: Schedule | Mapping[str, Any] | str | Callable[[int], float] | None = None,
    *,
    steps: int | None = None,
    accumulate: int = 1,
) -> Any:
    """Build an optimizer with a learning-rate schedule, gradient clipping and gradient accumulation.

    It averages the gradients of `accumulate` calls, clips their global norm, updates, and decays the weights.

    Args:
        model: A prepared module, or a tree of parameters.
        options: An optimizer, its name, or the keys of [optimizer]. A plan gives that section, and the defaults of
            `schedule` and `steps`.
        schedule: A schedule, its name, or the keys of [schedule]. As a function, it maps an update's number, from 1,
            to a factor of the rate.
        steps: The number of updates in the run. Every schedule but the constant one needs it.
        accumulate: The number of calls in one update.

    Returns:
        A `torch.optim.Optimizer`, or an optax transformation.
    """
    if isinstance(options, Plan):
        plan = options
        options = plan.optimizer
        schedule = schedule or plan.schedule
        steps = steps or plan.train.steps
    if steps is not None:
        _check_count("steps", steps)
    _check_count("accumulate", accumulate)
    optimizer = Plan(optimizer=_as_section(options)).optimizer
    if isinstance(model, Iterator):
        model = list(model)
    layout = Layout.of(model)
    if layout.framework == "numpy":
        raise UsageError("These parameters are NumPy arrays. Pass those of PyTorch or JAX.")
    make_scheduled = backend(layout.framework).make_scheduled
    return make_scheduled(model, optimizer.for_model(model), layout, _schedule_factors(schedule, steps), accumulate)


def torch_groups(model: Any, options: Optimizer, layout: Layout) -> list[dict[str, Any]]:
    """torch's parameter groups: those with weight decay, and those without. An empty one is left out."""
    parameters = trainable_parameters(model)
    decaying = layout.decaying(options)
    groups = [
        {"params": [x for path, x in parameters.items() if path in decaying], "weight_decay": options.weight_decay},
        {"params": [x for path, x in parameters.items() if path not in decaying], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _check_count(name: str, count: Any) -> None:
    if type(count) is not int or count < 1:
        raise UsageError(f"{name} must be a whole number from 1, not {count!r}.")


def _as_section(given: Any) -> Any:
    return {"name": given} if isinstance(given, str) else given


def _schedule_factors(schedule: Any, steps: int | None) -> Any:
    """The rate's factor for each update, of which the last stays. As a table, any Python function works under jit."""
    if not callable(schedule):
        schedule = Plan(schedule=_as_section(schedule)).schedule
    if isinstance(schedule, Constant):
        steps = max(1, schedule.warmup_steps)
    elif steps is None:
        raise UsageError("This schedule needs the run's length. Pass steps, or set train.steps in the plan.")
    factor_at = schedule if callable(schedule) else lambda step: schedule.factor(step, steps)
    factors = np.array([float(factor_at(step)) for step in range(1, steps + 1)])
    is_valid = np.isfinite(factors) & (factors >= 0)
    if not is_valid.all():
        index = np.flatnonzero(~is_valid)[0]
        raise UsageError(f"The schedule gives {factors[index]} at step {index + 1}. It must be finite, and 0 or more.")
    return factors
