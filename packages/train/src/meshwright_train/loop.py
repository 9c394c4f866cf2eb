"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from meshwright import MeshwrightError, Plan
from meshwright_train.data.rows import Rows
from meshwright_train.engine import Engine


@dataclass(frozen=True)
class Step:
    """One line of the log. `tokens` counts targets, and `inputs` all tokens but padding."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    inputs: int
    seconds: float
    eval_loss: float | None


def count_steps(plan: Plan, rows: Rows) -> int:
    if plan.train.steps is not None:
        return int(plan.train.steps)
    # By way of the decimal, so that 0.07 epochs of 100 steps are 7 and not 8.
    per_epoch: int = math.ceil(len(rows) / plan.data.batch_size)
    return math.ceil(Fraction(str(plan.train.epochs or 1)) * per_epoch)


def run_steps(engine: Engine, rows: Rows, held_out: Rows | None) -> Iterator[Step]:
    """Train, evaluating every `train.eval_every` steps and at the last."""
    plan, steps = engine.plan, count_steps(engine.plan, rows)
    for step, batch in enumerate(itertools.islice(rows.batches(plan.data.batch_size), steps), 1):
        lr, start = plan.optimizer.lr * plan.schedule.factor(step, steps), time.perf_counter()
        loss, grad_norm = engine.step(batch, lr)
        seconds, eval_loss = time.perf_counter() - start, None
        _check_finite("loss", loss, step, plan)
        _check_finite("gradient", grad_norm, step, plan)
        if held_out is not None and (step == steps or step % (plan.train.eval_every or steps) == 0):
            eval_loss = engine.evaluate(held_out).loss
            _check_finite("held-out loss", eval_loss, step, plan)
        yield Step(step, loss, grad_norm, lr, batch.target_count, batch.token_count, seconds, eval_loss)


def _check_finite(what: str, value: float, step: int, plan: Plan) -> None:
    if math.isfinite(value):
        return
    remedy = f"Lower optimizer.lr (now {plan.optimizer.lr:g}), or warm up with schedule.warmup_steps, in a new --out."
    if step == 1 and what != "held-out loss":
        remedy = 'Nothing had been trained yet, so check the model\'s weights, or try precision.name = "32-true".'
    raise MeshwrightError(
        f"The {what} is not finite ({value}) at step {step}, so the run stops and saves no model. {remedy}"
    )
