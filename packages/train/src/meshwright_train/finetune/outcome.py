"""A run's result: its figures, which step they are of, whether it overfits, and how that is told."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from meshwright_train.finetune.objectives import headline_names
from meshwright_train.finetune.training import LOWEST_LOSS

# A held-out loss that ends less than this factor above its lowest may be noise.
_OVERFIT_FACTOR = 1.02


def result_of(
    steps: int, planned_steps: int, last_values: Mapping[str, Any], progress: Mapping[str, Any]
) -> dict[str, Any]:
    """The result, as JSON values, if the last step is the model."""
    result: dict[str, Any] = {"steps": steps}
    if steps != planned_steps:
        result["planned_steps"] = planned_steps
    result["loss"] = last_values["loss"] if math.isfinite(last_values["loss"]) else None
    result["eval_loss_before"] = progress.get("eval_loss_before")
    result["eval_loss"] = last_values.get("eval_loss")
    for name in (*progress, *last_values):
        metric = name.removesuffix("_before")
        value = last_values.get(metric)
        if metric.startswith("eval_") and metric not in result and isinstance(value, int | float | None):
            after = value if value is not None and math.isfinite(value) else None
            result |= {f"{metric}_before": progress.get(f"{metric}_before"), metric: after}

    lowest_step, lowest = progress.get(LOWEST_LOSS, (0, math.inf))
    has_risen = (result["eval_loss"] or 0) > _OVERFIT_FACTOR * lowest
    # If the training loss is high too, the run has diverged.
    if has_risen and last_values["loss"] < lowest and "eval_reward" not in result:
        result["overfits"] = {"step": lowest_step, "lowest_eval_loss": lowest, "last_eval_loss": result["eval_loss"]}
    return result


def at_best_step(result: dict[str, Any], name: str, step: int, metrics: Mapping[str, float]) -> dict[str, Any]:
    """The result with the held-out metrics of the checkpoint that is best by the metric `name`."""
    held_out = {key: metrics.get(key) for key in result if key.startswith("eval_") and not key.endswith("_before")}
    return result | held_out | {"best_step": step, "best": name, "best_value": metrics[name]}


def before_and_after(result: Mapping[str, Any]) -> dict[str, tuple[float | None, float]]:
    """The held-out metrics that are worth printing, by their names without the prefix."""
    names = headline_names(result, "eval_", result.get("task_metrics", ()))
    pairs = {name: (result.get(f"eval_{name}_before"), result.get(f"eval_{name}")) for name in names}
    return {name: (before, after) for name, (before, after) in pairs.items() if after is not None}


def summary_lines(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"Trained {result['steps']} steps. The model is in {result['model']}"
    if "best_step" in result:
        yield f"It is step {result['best_step']}, whose {result['best']} was the best: {result['best_value']:.4f}"
    for name, (before, after) in before_and_after(result).items():
        earlier = "" if before is None else f"{before:.4f} before, "
        is_sampled = name in result.get("task_metrics", ())
        rows = f", on {result['metric_rows']:,} rows" if is_sampled else ""
        yield f"Held-out {name.replace('_', ' ')}: {earlier}{after:.4f} after{rows}"
    if "overfits" in result:
        yield overfitting_note(result)
    for label, key in (("Prompt:", "prompt"), ("Before:", "answer_before"), ("After: ", "answer")):
        if key in result:
            yield label + " " + result[key].strip().replace("\n", "\n        ")


def overfitting_note(result: Mapping[str, Any]) -> str:
    rise = result["overfits"]
    when = f"at step {rise['step']}" if rise["step"] else "before training"
    note = (
        f"The run overfits: its held-out loss was lowest {when}, at {rise['lowest_eval_loss']:.4f}, and ended at "
        f"{rise['last_eval_loss']:.4f}, while the training loss fell."
    )
    if "best_step" in result:
        return note
    return f"{note} Train for fewer steps or on more data, or keep the best step with --set checkpoint.best=eval_loss."
