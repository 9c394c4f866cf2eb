"""One optimizer step of `meshwright train`: its batch, its learning rate, and the checks of its loss."""

import math
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from meshwright import MeshwrightError, Plan
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.tasks import Task
from meshwright_train.finetune.fitting import PRECISION
from meshwright_train.loop.manager import count_steps
from meshwright_train.optimizers.factory import LEARNING_RATE
from meshwright_train.step.batches import Sums
from meshwright_train.values import PendingValue, Values

# A run stops after so many steps in a row that were skipped with a loss scale that could not fall.
_MAX_STUCK_STEPS = 10


def planned_steps(plan: Plan, rows: Epochs[Any]) -> int:
    """The optimizer steps of a run on these sequences, by `train.steps` or `train.epochs`."""
    steps = count_steps(plan.train.steps, plan.train.epochs, steps_per_epoch(plan, rows))
    assert steps is not None
    return steps


def steps_per_epoch(plan: Plan, rows: Epochs[Any]) -> int:
    """An online objective takes several steps on each batch, if it reuses its samples."""
    updates: int = plan.objective.updates if plan.objective.example == "prompt" else 1
    batch_size: int = plan.data.batch_size
    return math.ceil(len(rows) / batch_size) * updates


class _PendingValues:
    """A step's loss, metrics and gradient norm on their way to the host. Its `seconds` end when they are first read."""

    def __init__(self, step: int, values: dict[str, Any], sums: Sums, task: Task, start_time: float) -> None:
        self.step = step
        self.end_time: float | None = None
        self._start_time = start_time
        self._task = task
        self._values = Values(step)
        self._values.update(values)
        self._sums = Values(step)
        self._sums.update({name: pair for name, pair in sums.items() if name != "loss"})

    @cached_property
    def on_host(self) -> dict[str, float]:
        """Waits for the device."""
        scalars = self._values.scalars()
        metrics = self._task.metrics({"loss": (scalars["loss"], 1), **self._sums})
        self.end_time = time.perf_counter()
        return metrics | scalars | {"seconds": self.end_time - self._start_time}

    @property
    def has_metrics(self) -> bool:
        """Whether the objective reports more than its loss."""
        return bool(self._sums)

    def deferred(self, name: str) -> PendingValue:
        """One value, which waits for the device only when it is read."""
        return PendingValue(lambda: self.end_time is not None, lambda: self.on_host[name])


class FineTuningStep:
    """One optimizer step of a run: the next global batch, the scheduled learning rate, and the checks of the loss.

    It reports `tokens`, which counts the targets, and `_tokens`, which counts all but padding.

    Where the engine runs ahead, a step's values are read while the device works on the next one's micro-batches. If
    they are not finite, the run then stops before that next update.

    Args:
        engine: Takes the step.
        rows: The training sequences.

    Attributes:
        steps: How many steps the run is to take.
        state: What a checkpoint holds: the engine's state, and `progress`.
        progress: How far the data have been read, the base learning rate, and what else a resumed run needs.
    """

    def __init__(self, engine: Engine, rows: Epochs[Any]) -> None:
        self.engine = engine
        self.steps = planned_steps(engine.plan, rows)
        self.progress: dict[str, Any] = {"rows_taken": 0, LEARNING_RATE: float(engine.plan.optimizer.lr)}
        self.state = engine.state
        self.state["progress"] = self.progress
        self._rows = rows
        self._batches: Iterator[Any] | None = None
        self._previous: _PendingValues | None = None
        self._metric_names: list[str] = []
        self._stuck_steps = 0

    @property
    def runs_ahead(self) -> bool:
        """Whether a step returns before its values are known."""
        return self.engine.runs_ahead

    def finished(self, steps: int) -> None:
        """Be told how many steps a resumed run has taken."""

    def next_batch(self, finished_steps: int) -> Any:
        """The next global batch. The first call finds its place in the data, which a checkpoint may have restored."""
        self._step = finished_steps + 1
        if self._batches is None:
            self._batches = self._rows.batches(self.engine.plan.data.batch_size, self.progress["rows_taken"])
        return next(self._batches)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Train on a global batch, and return the values to report."""
        values = self._train(batch)
        self.progress["rows_taken"] += len(batch)
        return values

    def _train(self, batch: Any) -> dict[str, Any]:
        engine = self.engine
        loss_scale = engine.loss_scale
        start_time = time.perf_counter()
        skipped_steps = int(loss_scale.skipped) if loss_scale else 0  # They do not advance the schedule.
        lr = self.progress[LEARNING_RATE] * engine.plan.schedule.factor(self._step - skipped_steps, self.steps)

        accumulated = engine.accumulate(batch)
        if self._previous is not None:
            check_step_values(self._previous.on_host, self._previous.step, engine)
            start_time = max(start_time, self._previous.end_time or start_time)
        pending = _PendingValues(self._step, engine.apply(accumulated, lr), accumulated.sums, engine.task, start_time)
        self._previous = pending

        read = pending.deferred if self.runs_ahead else pending.on_host.get
        values: dict[str, Any] = {
            "loss": read("loss"),
            "grad_norm": read("grad_norm"),
            "lr": lr,
            "tokens": batch.target_count,
            "_tokens": engine.task.token_count(batch),
            "seconds": read("seconds"),
        }
        if pending.has_metrics and not self._metric_names:
            self._metric_names = [name for name in pending.on_host if name not in values]
        values |= {name: read(name) for name in self._metric_names}
        if loss_scale is not None:
            values |= self._check_scaled_step(values["loss"], values["grad_norm"], float(loss_scale.value))
        elif not self.runs_ahead:
            check_step_values(values, self._step, engine)
        return values

    def _check_scaled_step(self, loss: float, grad_norm: float, used_scale: float) -> dict[str, Any]:
        """Stop a run whose overflows loss scaling cannot cure. Returns what to report of the scale."""
        if PRECISION in self.engine.open_keys and not math.isfinite(loss):
            raise MeshwrightError(
                f"The loss is not finite at step {self._step}, in the f16 that was chosen for this device. Train "
                'with precision.name = "32-true" or a lower optimizer.lr, in a new --out.'
            )
        if math.isfinite(loss) and math.isfinite(grad_norm):
            self._stuck_steps = 0
            return {"loss_scale": used_scale}
        assert self.engine.loss_scale is not None
        is_stuck = float(self.engine.loss_scale.value) == used_scale
        self._stuck_steps = self._stuck_steps + 1 if is_stuck else 0
        if self._stuck_steps == _MAX_STUCK_STEPS:
            raise MeshwrightError(
                f"The {_MAX_STUCK_STEPS} steps up to {self._step} were not finite, and the loss scale cannot fall "
                f"below {used_scale:g}, so the run stops. Lower it or optimizer.lr, or try precision.name = "
                '"bf16-mixed".'
            )
        return {"loss_scale": used_scale, "skipped": True}


def check_step_values(values: Mapping[str, Any], step: int, engine: Engine) -> None:
    """Without loss scaling, which skips such a step, a loss or gradient that is not finite stops the run."""
    if engine.loss_scale is None:
        check_finite("loss", values["loss"], step, engine.plan)
        check_finite("gradient", values["grad_norm"], step, engine.plan)


def check_finite(quantity: str, value: float, step: int, plan: Plan) -> None:
    if math.isfinite(value):
        return
    remedy = f"Lower optimizer.lr (now {plan.optimizer.lr:g}), or warm up with schedule.warmup_steps, in a new --out."
    if step == 1 and quantity != "held-out loss":
        remedy = 'Nothing had been trained yet, so check the model\'s weights, or try precision.name = "32-true".'
    raise MeshwrightError(
        f"The {quantity} is not finite ({value}) at step {step}, so the run stops and saves no model. {remedy}"
    )
