"""The loop of `meshwright train`: a trainer whose step and evaluation are the engine's."""

import logging
import math
import time
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, cast

from meshwright import MeshwrightError, Plan, UsageError
from meshwright_checkpoint import Store
from meshwright_train.extensions import Log, ProgressBar, Snapshot
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.finetune.data.rows import Batch, Rows
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.held_out import HeldOut
from meshwright_train.finetune.fitting import PRECISION
from meshwright_train.finetune.job import reader_of
from meshwright_train.loop.manager import Manager, count_steps
from meshwright_train.loop.trainer import Trainer
from meshwright_train.optimizers.factory import RATE
from meshwright_train.triggers import Every
from meshwright_train.values import Arriving, Values

_MOST_STUCK = 10
_SECONDS_BETWEEN_LINES = 10
_log = logging.getLogger("meshwright.train")


def planned_steps(plan: Plan, rows: Rows) -> int:
    steps = count_steps(plan.train.steps, plan.train.epochs, math.ceil(len(rows) / plan.data.batch_size))
    assert steps is not None
    return steps


def check_options(plan: Plan) -> None:
    """Before any file is read, unless it has to look for held-out data."""
    named = plan.train.extensions
    watching = [
        key
        for key in ("plateau", "early_stopping")
        if named.get(key, {"key": 0}).get("key", "eval_loss") == "eval_loss"
    ]
    needs = {
        "train.eval_every": plan.train.eval_every is not None,
        'checkpoint.best = "eval_loss"': plan.checkpoint.best == "eval_loss",
        **{f"train.extensions.{key}": key in named for key in ("evaluation", *watching)},
    }
    if plan.data.eval is not None and plan.data.held_out is not None:
        raise UsageError("data.eval and data.held_out are both set. Remove one.")
    if (found := [what for what, is_set in needs.items() if is_set]) and not _has_held_out_data(plan):
        raise UsageError(f"{found[0]} needs held-out data. Set data.eval or data.held_out, or remove the key.")
    if watching and plan.train.eval_every is None and "trigger" not in named.get("evaluation", {}):
        raise UsageError(f"train.extensions.{watching[0]} needs evaluations during the run. Set train.eval_every.")
    if "snapshot" in named:
        if not plan.checkpoint.enabled:
            raise UsageError("train.extensions.snapshot has no effect, since checkpoint.enabled is false. Remove one.")
        if plan.checkpoint.every is not None:
            raise UsageError("train.extensions.snapshot and checkpoint.every are both set. Remove one.")


def _has_held_out_data(plan: Plan) -> bool:
    readers = (reader_of(plan, "train", source) for source in plan.data.sources("train"))
    return (plan.data.eval or plan.data.held_out) is not None or any(reader.has_validation for reader in readers)


def trainer_for(engine: Engine, rows: Rows, held_out: Rows | None, store: Store | None, *more: Any) -> Trainer:
    """With `out` in the plan it also logs, and shows its progress."""
    plan = engine.plan
    step = FineTuningStep(engine, rows)
    evaluator = None if held_out is None else _HeldOut(engine.model, held_out, lambda: engine.plan)
    extensions: list[Any] = [_Beginning(step, evaluator), *more, Function(_announce, name="notes")]
    if evaluator is not None:
        extensions.append(evaluator)
    if plan.out is not None:
        extensions += [Log(in_snapshot=True), ProgressBar(("loss",), piped_seconds=_SECONDS_BETWEEN_LINES)]
    if store is not None:
        options = plan.checkpoint
        every = Every(options.every) if options.every else None
        extensions.append(_Checkpoints(every, minutes=options.minutes, best=options.best, store=store))
    per_epoch = math.ceil(len(rows) / plan.data.batch_size)
    return _Trainer(step, step.next_batch, steps_per_epoch=per_epoch, extensions=extensions, defaults=False, plan=plan)


class _Trainer(Trainer):
    def run(self) -> dict[str, Any]:
        values = super().run()
        _check_values(values, self.step, cast(FineTuningStep, self._take_step).engine)
        return values


class _Outcome:
    """A step's loss and norm on their way to the host. Its `seconds` end when they are first read."""

    def __init__(self, step: int, values: dict[str, Any], began: float) -> None:
        self.step = step
        self._began = began
        self.ended: float | None = None
        self._values = Values(step)
        self._values.update(values)

    @cached_property
    def numbers(self) -> dict[str, float]:
        found = self._values.scalars()
        self.ended = time.perf_counter()
        return found | {"seconds": self.ended - self._began}

    def later(self, name: str) -> Arriving:
        return Arriving(lambda: self.ended is not None, lambda: self.numbers[name])


class FineTuningStep:
    """It reports `tokens`, the targets, and `_tokens`, all but padding.

    Where the engine runs ahead, a step's outcome is read while the device works on the next one's micro-batches. If it
    is not finite, the run then stops before that next update.
    """

    def __init__(self, engine: Engine, rows: Rows) -> None:
        self.engine = engine
        self.steps = planned_steps(engine.plan, rows)
        self._rows = rows
        self.state = engine.state
        self._stuck = 0
        self.progress: dict[str, Any] = {"rows_taken": 0, RATE: float(engine.plan.optimizer.lr)}
        self.state["progress"] = self.progress
        self._batches: Iterator[Batch] | None = None
        self._last: _Outcome | None = None

    def next_batch(self, finished: int) -> Batch:
        self._step = finished + 1
        self._batches = self._batches or self._rows.batches(
            self.engine.plan.data.batch_size, self.progress["rows_taken"]
        )
        return next(self._batches)

    def __call__(self, batch: Batch) -> dict[str, Any]:
        engine = self.engine
        scale = self.engine.loss_scale
        began = time.perf_counter()
        # A skipped step holds the schedule.
        taken = self._step - (int(scale.skipped) if scale else 0)
        lr = self.progress[RATE] * engine.plan.schedule.factor(taken, self.steps)
        accumulated = engine.accumulate(batch)
        if self._last is not None:
            _check_values(self._last.numbers, self._last.step, engine)
            began = max(began, self._last.ended or began)
        outcome = self._last = _Outcome(self._step, engine.apply(accumulated, lr), began)
        read = outcome.later if engine.runs_ahead else outcome.numbers.get
        values: dict[str, Any] = {"loss": read("loss"), "grad_norm": read("grad_norm"), "lr": lr}
        values |= {"tokens": batch.target_count, "_tokens": batch.token_count, "seconds": read("seconds")}
        if scale is not None:
            if PRECISION in engine.open_keys and not math.isfinite(values["loss"]):
                raise MeshwrightError(
                    f"The loss is not finite at step {self._step}, in the f16 that was chosen for this device. Train "
                    'with precision.name = "32-true" or a lower optimizer.lr, in a new --out.'
                )
            is_skipped = not (math.isfinite(values["loss"]) and math.isfinite(values["grad_norm"]))
            values |= {"loss_scale": float(scale.value)} | ({"skipped": True} if is_skipped else {})
            self._check_scale(is_skipped, float(scale.value))
        elif not engine.runs_ahead:
            _check_values(values, self._step, engine)
        self.progress["rows_taken"] += len(batch.labels)
        return values

    def _check_scale(self, is_skipped: bool, used: float) -> None:
        """Counts the steps in a row that were skipped with a loss scale that could not fall."""
        assert self.engine.loss_scale is not None
        self._stuck = self._stuck + 1 if is_skipped and float(self.engine.loss_scale.value) == used else 0
        if self._stuck == _MOST_STUCK:
            raise MeshwrightError(
                f"The {_MOST_STUCK} steps up to {self._step} were not finite, and the loss scale cannot fall below "
                f'{used:g}, so the run stops. Lower it or optimizer.lr, or try precision.name = "bf16-mixed".'
            )


class _HeldOut(HeldOut):
    def __call__(self, manager: Manager) -> None:
        super().__call__(manager)
        _check_finite("held-out loss", manager.values["eval_loss"], manager.step, self._plan_now())


class _Checkpoints(Snapshot):
    def passed(self, manager: Manager) -> None:
        may_be_best = self.best == "eval_loss" and self.best in manager.values
        self(manager) if may_be_best else super().passed(manager)


class _Beginning(Extension):
    """What precedes the first step of a fresh or a resumed run."""

    name = "beginning"
    priority = Extension.WRITER + 10
    trigger = None

    def __init__(self, step: FineTuningStep, held_out: HeldOut | None) -> None:
        self._step = step
        self._held_out = held_out

    def initialize(self, manager: Manager) -> None:
        engine = self._step.engine
        steps = self._step.steps
        progress = self._step.progress
        progress.setdefault(RATE, float(engine.plan.optimizer.lr))
        if manager.step:
            engine.reload()
            if progress["planned_steps"] != steps:
                message = "The run had %d steps and now has %d. From here on, the schedule follows the new length."
                _log.info(message, progress["planned_steps"], steps)
            _check_values(manager.values, manager.step, engine)  # It may have been saved before that was known.
            if self._held_out is not None and manager.is_done and "eval_loss" not in manager.values:
                _reopen(manager)
        elif self._held_out is not None:
            progress["eval_loss_before"] = self._held_out.evaluate()["loss"]
            _log.info("Held-out loss before training: %.4f", progress["eval_loss_before"])
        progress["planned_steps"] = steps


def _reopen(manager: Manager) -> None:
    """The step that was saved has become the last, and so is evaluated."""
    if manager.unfinished is None:
        manager.unfinished = (
            [it.name for it in manager.entries if it.name not in ("evaluation", "log", "snapshot")],
            None,
        )


def _announce(manager: Manager) -> None:
    values = manager.values
    count = f"step {manager.step}/{manager.steps}"
    if manager.process_group.rank or manager.out is None:
        return
    if "skipped" in values:
        manager.console.print(f"{count}  skipped: it overflowed at a loss scale of {values['loss_scale']:g}")
    if "eval_loss" in values and not manager.is_done:
        manager.console.print(f"{count}  held-out loss {values['eval_loss']:.4f}")


def _check_values(values: Mapping[str, Any], step: int, engine: Engine) -> None:
    if engine.loss_scale is None:
        _check_finite("loss", values["loss"], step, engine.plan)
        _check_finite("gradient", values["grad_norm"], step, engine.plan)


def _check_finite(what: str, value: float, step: int, plan: Plan) -> None:
    if math.isfinite(value):
        return
    remedy = f"Lower optimizer.lr (now {plan.optimizer.lr:g}), or warm up with schedule.warmup_steps, in a new --out."
    if step == 1 and what != "held-out loss":
        remedy = 'Nothing had been trained yet, so check the model\'s weights, or try precision.name = "32-true".'
    raise MeshwrightError(
        f"The {what} is not finite ({value}) at step {step}, so the run stops and saves no model. {remedy}"
    )
