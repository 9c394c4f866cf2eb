"""Asks all of an objective's rewards, and gives every process the same result."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from meshwright import Plan, Run, heartbeat
from meshwright_layers import Pretrained
from meshwright_train.finetune.objectives.rewards import labels_of
from meshwright_train.finetune.rewards.functions import Sample, Scores, TrainerState
from meshwright_train.finetune.rewards.models import ModelReward
from meshwright_train.finetune.rewards.process import RewardProcess


class Rewards:
    """Loads the rewards, the functions first. Those run beside rank 0 alone, until the run ends.

    Args:
        plan: It has an online objective.
        run: The started run.
        columns: The names of the rows' columns.
        models: The reward models by their names in the plan, still without weights.

    Attributes:
        weights: By each reward's label, its weight.
    """

    def __init__(self, plan: Plan, run: Run, columns: Collection[str], models: Mapping[str, Pretrained]) -> None:
        objective = plan.objective
        rewards = dict(zip(labels_of(objective.rewards), objective.rewards, strict=True))
        self.weights = {label: reward.weight for label, reward in rewards.items()}
        self._run = run
        self._functions = {label: reward for label, reward in rewards.items() if reward.model is None}

        def start_process() -> None:
            limits = plan.generate.max_new_tokens, objective.reward_seconds
            self._process = RewardProcess(self._functions, columns, *limits)
            run.closing.callback(self._process.close)

        if self._functions:
            run.on_rank_zero(start_process)
        self._models = {label: ModelReward(models[reward.model]) for label, reward in rewards.items() if reward.model}

    def score(self, groups: Sequence[tuple[str, list[Sample]]], state: TrainerState) -> dict[str, Scores]:
        """Each reward's scores, by its label. Every process must call it.

        Args:
            groups: The place of each row in its file, with its samples.
            state: How far the run is.
        """

        def call_functions(on_wait: Callable[[], Any]) -> dict[str, Any]:
            return {label: asdict(self._process.score(label, groups, state, on_wait)) for label in self._functions}

        # The heartbeats also keep the others from waiting in one collective for longer than it allows.
        by_function = self._run.on_rank_zero(call_functions, together=heartbeat)
        scores = {label: Scores(**fields) for label, fields in by_function.items()}
        samples = [sample for _, group in groups for sample in group]
        scores |= {label: Scores(list(model(samples))) for label, model in self._models.items()}
        return {label: scores[label] for label in self.weights}
