"""What a model card says of a run. A card is published, so it has only names and numbers: no path, URL or secret."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from meshwright import Plan
from meshwright.options import is_url
from meshwright_train.finetune.data.options import Source
from meshwright_train.finetune.outcome import before_and_after

_SETTINGS = (
    *("objective.name", "objective.beta", "objective.samples"),
    *("lora.rank", "lora.alpha", "lora.dora", "quant.name", "precision.name"),
    *("optimizer.name", "optimizer.lr", "optimizer.weight_decay", "schedule.name", "schedule.warmup_steps"),
    *("data.batch_size", "data.seq_len", "data.held_out", "checkpoint.best"),
)


def card_facts(plan: Plan, step: int, result: Mapping[str, Any]) -> dict[str, Any]:
    """What `Pretrained.describe_training` takes, for a run's model.

    Args:
        plan: The run's resolved plan.
        step: The step that the model is of.
        result: The held-out metrics of that step, as a run's result has them.
    """
    settings: dict[str, Any] = {}
    for dotted_key in _SETTINGS:
        section, _, key = dotted_key.partition(".")
        if value := getattr(plan.section(section), key, None):
            settings[dotted_key] = value
    return {
        "data": [_name_of(source) for source in plan.data.sources("train")],
        "eval_data": [_name_of(source) for source in plan.data.sources("eval")],
        "settings": settings | {"seed": plan.seed, "steps": step},
        "metrics": {name: list(pair) for name, pair in before_and_after(result).items()},
    }


def _name_of(source: Source) -> str:
    path = str(source.path)
    return source.hub_name or PurePath(urlsplit(path).path if is_url(path) else path).name
