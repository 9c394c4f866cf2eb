"""The training loop of `meshwright train`: a `Trainer` around an engine, with its evaluation and checkpoints."""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from meshwright_checkpoint import Store
from meshwright_train.extensions import Log, ProgressBar
from meshwright_train.extensions.base import Extension, Function
from meshwright_train.finetune.best_step import BestCheckpoints, check_reported
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.held_out import HeldOutEvaluator
from meshwright_train.finetune.held_out_answers import HeldOutAnswers
from meshwright_train.finetune.objectives import HEADLINE_METRICS, headline_names
from meshwright_train.finetune.online.step import RolloutLog, RolloutStep
from meshwright_train.finetune.stepping import FineTuningStep, check_finite, check_step_values, steps_per_epoch
from meshwright_train.loop.manager import Manager
from meshwright_train.loop.trainer import Trainer
from meshwright_train.optimizers.factory import LEARNING_RATE
from meshwright_train.triggers import Every

_SECONDS_BETWEEN_LINES = 10
# With `checkpoint.best` and no interval, a run is evaluated so many times.
_EVALUATIONS_FOR_BEST = 10
#: The key in a run's progress of the step with the lowest held-out loss so far, and that loss.
LOWEST_LOSS = "lowest_held_out_loss"
_log = logging.getLogger("meshwright.train")


def trainer_for(
    engine: Engine,
    rows: Epochs[Any],
    held_out: Epochs[Any] | None,
    store: Store | None,
    *extra_extensions: Any,
    task_metrics: HeldOutAnswers | None = None,
) -> Trainer:
    """The trainer of a fine-tuning run. With `out` in the engine's plan it also logs, and shows its progress.

    Args:
        engine: Takes the steps.
        rows: The training sequences.
        held_out: The sequences to evaluate on, if any.
        store: Where checkpoints go, and where the run resumes from, if anywhere.
        *extra_extensions: More extensions, or functions of the manager.
        task_metrics: What each evaluation answers too, if the plan has metrics.
    """
    plan = engine.plan
    is_online = plan.objective.example == "prompt"
    step = RolloutStep(engine, rows) if is_online else FineTuningStep(engine, rows)
    evaluator = None if held_out is None else _Evaluator(step, held_out, task_metrics)
    notes = Function(partial(_print_notes, task_metrics=task_metrics), name="notes")
    extensions = [_BeforeFirstStep(step, evaluator), *extra_extensions, notes]
    if evaluator is not None:
        extensions.append(evaluator)
    if plan.out is not None:
        extensions += [
            Log(in_snapshot=True),
            ProgressBar(("loss", *HEADLINE_METRICS), piped_seconds=_SECONDS_BETWEEN_LINES),
        ]
        if is_online:
            extensions.append(RolloutLog())
    if store is not None:
        options = plan.checkpoint
        trigger = Every(options.every) if options.every else None
        extensions.append(BestCheckpoints(trigger, minutes=options.minutes, best=options.best, store=store))
    return _Trainer(
        step,
        step.next_batch,
        steps_per_epoch=steps_per_epoch(plan, rows),
        extensions=extensions,
        defaults=False,
        plan=plan,
    )


class _Trainer(Trainer):
    """Also checks the last step's values, which no later step would."""

    def run(self) -> dict[str, Any]:
        values = super().run()
        engine = cast(FineTuningStep, self._take_step).engine
        check_step_values(values, self.step, engine)
        return values


class _Evaluator(HeldOutEvaluator):
    """Adds the task metrics, remembers the lowest held-out loss, and stops the run if that loss is not finite."""

    def __init__(self, step: FineTuningStep, held_out: Epochs[Any], task_metrics: HeldOutAnswers | None) -> None:
        engine = step.engine
        max_rows = engine.plan.metrics.rows if engine.plan.objective.example == "prompt" else math.inf
        super().__init__(engine.model, engine.task, held_out, lambda: engine.plan, max_rows)
        self.task_metrics = task_metrics
        self._progress = step.progress
        if (engine.plan.checkpoint.best or "").startswith("eval_"):  # The plan's own interval replaces this one.
            self.trigger = Every(math.ceil(step.steps / _EVALUATIONS_FOR_BEST))

    def __call__(self, manager: Manager) -> None:
        super().__call__(manager)
        loss = manager.values["eval_loss"]
        check_finite("held-out loss", loss, manager.step, self._current_plan())
        if loss < self._progress.get(LOWEST_LOSS, [0, math.inf])[1]:
            self._progress[LOWEST_LOSS] = [manager.step, loss]

    def evaluate(self) -> dict[str, float]:
        metrics = super().evaluate()
        if self.task_metrics is None or not math.isfinite(metrics["loss"]):
            return metrics
        return metrics | {name: value for name, value in self.task_metrics.evaluate().items() if name not in metrics}


class _BeforeFirstStep(Extension):
    """Evaluates a new run before it trains, and hands a resumed run's restored state to the engine."""

    name = "beginning"
    priority = Extension.WRITER + 10
    trigger = None

    def __init__(self, step: FineTuningStep, evaluator: "_Evaluator | None") -> None:
        self._step = step
        self._evaluator = evaluator

    def initialize(self, manager: Manager) -> None:
        progress = self._step.progress
        progress.setdefault(LEARNING_RATE, float(self._step.engine.plan.optimizer.lr))
        if manager.step:
            self._resume(manager)
        elif self._evaluator is not None:
            metrics = self._evaluator.evaluate()
            progress |= {f"eval_{name}_before": value for name, value in metrics.items() if not math.isnan(value)}
            progress["eval_loss_before"] = metrics["loss"]
            progress[LOWEST_LOSS] = [0, metrics["loss"]]
            task_metrics = self._evaluator.task_metrics
            if task_metrics is not None:
                progress["answers_before"] = task_metrics.first_answers
            check_reported(self._step.engine.plan, metrics)
            name, figures = _headlines(metrics, "", task_metrics)
            _log.info("Held-out %s before training: %s", name, figures)
        progress["planned_steps"] = self._step.steps

    def _resume(self, manager: Manager) -> None:
        engine = self._step.engine
        engine.reload()
        self._step.finished(manager.step)
        stored_steps = self._step.progress["planned_steps"]
        if stored_steps != self._step.steps:
            message = "The run had %d steps and now has %d. From here on, the schedule follows the new length."
            _log.info(message, stored_steps, self._step.steps)
        check_step_values(manager.values, manager.step, engine)  # It may have been saved before they were known.
        if self._evaluator is not None and manager.is_done and "eval_loss" not in manager.values:
            _evaluate_restored_step(manager)


def _evaluate_restored_step(manager: Manager) -> None:
    """The step that was saved has become the last, so it counts as unfinished until it is evaluated and saved."""
    if manager.unfinished is None:
        to_repeat = ("evaluation", "log", "snapshot")
        finished_extensions = [entry.name for entry in manager.entries if entry.name not in to_repeat]
        manager.unfinished = (finished_extensions, None)


def _print_notes(manager: Manager, task_metrics: HeldOutAnswers | None) -> None:
    """Print a line for a skipped step, and for an evaluation during the run."""
    if manager.process_group.rank or manager.out is None:
        return
    values = manager.values
    prefix = f"step {manager.step}/{manager.steps}"
    if "skipped" in values:
        manager.console.print(f"{prefix}  skipped: it overflowed at a loss scale of {values['loss_scale']:g}")
    if "eval_loss" in values and not manager.is_done:
        name, figures = _headlines(values, "eval_", task_metrics)
        manager.console.print(f"{prefix}  held-out {name} {figures}", markup=False)


def _headlines(values: Mapping[str, Any], prefix: str, task_metrics: HeldOutAnswers | None) -> tuple[str, str]:
    """The name of the main metric, and its value with the other metrics after it."""
    main, *others = headline_names(values, prefix, task_metrics.names if task_metrics else ())
    figures = "".join(f"  {name.replace('_', ' ')} {values[prefix + name]:.4f}" for name in others)
    return main, f"{values[prefix + main]:.4f}{figures}"
