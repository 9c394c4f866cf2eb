"""`checkpoint.best`: which value of the log it names, the checkpoints that it needs, and the weights of that step."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from meshwright import Plan, UsageError
from meshwright.errors import suggest
from meshwright.modules import backend, named_state
from meshwright.registry import registry
from meshwright_layers import Pretrained
from meshwright_train.extensions import Snapshot
from meshwright_train.finetune.metrics.scoreboard import load_metric
from meshwright_train.finetune.objectives import HEADLINE_METRICS
from meshwright_train.finetune.user_functions import is_function
from meshwright_train.loop.manager import Manager
from meshwright_train.optimizers.layout import trainable_parameters

_HELD_OUT = "eval_"


def with_best_resolved(plan: Plan) -> Plan:
    """The plan with `checkpoint.best` as the log has it, with its `checkpoint.mode`, and with its task metric."""
    best = plan.checkpoint.best
    if best is None:
        return plan
    bare = best.removeprefix(_HELD_OUT)
    installed = registry().names("metrics")
    functions = [name.rpartition(":")[2] for name in plan.metrics.names if is_function(name)]
    settings: dict[str, Any] = {}
    mode = "min" if bare.endswith("loss") else None
    if bare in functions:
        best = _HELD_OUT + bare
    elif bare in installed:
        best = _HELD_OUT + bare
        mode = load_metric(bare).mode
        settings["metrics.names"] = [*plan.metrics.names, bare]
    elif bare in HEADLINE_METRICS:
        best = _HELD_OUT + bare
        mode = "max"
    mode = plan.checkpoint.mode or mode
    if mode is None:
        hint = "" if bare in functions else f" {suggest(best, ['eval_loss', *installed, *HEADLINE_METRICS])}"
        raise UsageError(
            f'checkpoint.best = "{plan.checkpoint.best}" is no built-in metric.{hint} For one of your own, set '
            'checkpoint.mode to "min" or "max".'
        )
    return plan.replace(settings | {"checkpoint.best": best, "checkpoint.mode": mode})


def check_reported(plan: Plan, held_out_metrics: Mapping[str, float]) -> None:
    """Refuse a best metric that the first evaluation lacks, unless an extension may report it."""
    best = plan.checkpoint.best or ""
    names = [_HELD_OUT + name for name in held_out_metrics]
    if best.startswith(_HELD_OUT) and best not in names and not plan.train.extensions:
        raise UsageError(f'checkpoint.best = "{best}" is not among this run\'s metrics. {suggest(best, names)}')


class BestCheckpoints(Snapshot):
    """Records all held-out metrics beside a checkpoint, and also saves each step that may be the best.

    The training loss is too noisy for that, so it only ranks the steps that are saved anyway.
    """

    _best_value: float | None = None

    def passed(self, manager: Manager) -> None:
        if self._may_be_best(manager):
            self(manager)
        else:
            super().passed(manager)

    def _may_be_best(self, manager: Manager) -> bool:
        if self.best is None or self.best == "loss":
            return False
        if self.best.startswith(_HELD_OUT):
            return self.best in manager.values
        # An extension may report in one process alone, and at every step.
        value = manager.process_group.broadcast(super()._metrics(manager)[self.best])
        if value is None:
            return False
        value = value if self._store.mode == "max" else -value
        is_better = self._best_value is None or value > self._best_value
        if is_better:
            self._best_value = value
        return is_better

    def _metrics(self, manager: Manager) -> dict[str, float | None]:
        held_out = {name: manager.values[name] for name in manager.values if name.startswith(_HELD_OUT)}
        numbers = {name: value for name, value in held_out.items() if isinstance(value, int | float)}
        return super()._metrics(manager) | numbers


def load_trained_weights(pretrained: Pretrained, read: Callable[..., Any]) -> None:
    """Replace a loaded model's trainable parameters by those of a checkpoint, which `read(name, slices)` gives."""
    model = pretrained.model
    state = named_state(model)
    for path in trainable_parameters(model):
        backend(pretrained.framework).fill(model, path, partial(state.read_live, path, read=read), pretrained.device)


def weight_reader(checkpoint: Any) -> Callable[..., Any]:
    """Reads a checkpoint's tensors by the names that the model has for them."""
    return lambda name, index: checkpoint.read(f"model/{name}", index)
