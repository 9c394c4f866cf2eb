"""Objectives that make good answers likelier than bad ones: DPO, SimPO, ORPO and KTO."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from meshwright import namespace
from meshwright.arrays import Array
from meshwright_train.finetune.data.row_formats import ExampleKind
from meshwright_train.finetune.objectives import Inference, Objective, Outputs, ReferenceObjective
from meshwright_train.finetune.objectives.arithmetic import reward_metrics, sigmoid, softplus

if TYPE_CHECKING:
    from meshwright_train.finetune.data.examples import ExampleBatch

# A mean log-probability is kept this far below 0, where its odds would be infinite.
_LEAST_SURPRISE = 1e-7


class DPO(ReferenceObjective):
    """Direct preference optimization (Rafailov et al., 2023, arXiv:2305.18290)."""

    example: ClassVar[ExampleKind] = "preference"

    beta: float = Field(0.1, gt=0)
    """Scales the rewards. A larger one keeps the model nearer to the reference."""
    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """`sigmoid` is DPO's own, `hinge` is SLiC's, and `ipo` is IPO's, on log-probabilities per token."""
    label_smoothing: float = Field(0.0, ge=0, lt=0.5)
    """The share of pairs that are taken to be the wrong way round, as in conservative DPO. Only for `sigmoid`."""
    sft_weight: float = Field(0.0, ge=0)
    """Adds the chosen answers' cross-entropy, as a mean over their tokens in the global batch, times this weight."""

    @model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.label_smoothing and self.loss != "sigmoid":
            raise ValueError('objective.label_smoothing is only for objective.loss = "sigmoid". Remove one.')
        return self

    def annotate(self, batch: "ExampleBatch", models: Inference) -> Mapping[str, Array]:
        mean_length = np.mean([example.lengths[0] for example in batch.examples])
        return {"reference": models.reference(batch), "mean_chosen_length": np.full(len(batch), mean_length)}

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        xp = namespace(outputs.log_probs)
        log_ratios = outputs.log_probs - batch["reference"]
        rewards = self.beta * log_ratios
        margin = rewards[:, 0] - rewards[:, 1]
        if self.loss == "sigmoid":
            loss = (1 - self.label_smoothing) * softplus(-margin) + self.label_smoothing * softplus(margin)
        elif self.loss == "hinge":
            loss = xp.where(margin < 1, 1 - margin, 0.0)
        else:
            per_token = log_ratios / batch["lengths"]
            loss = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * self.beta)) ** 2
        if self.sft_weight:
            loss = loss - self.sft_weight * outputs.log_probs[:, 0] / batch["mean_chosen_length"]
        return {"loss": loss} | reward_metrics(rewards)


class SimPO(Objective):
    """Simple preference optimization, which has no reference (Meng et al., 2024, arXiv:2405.14734)."""

    example: ClassVar[ExampleKind] = "preference"
    lr_divisor: ClassVar[float] = 20

    beta: float = Field(2.0, gt=0)
    """Scales the rewards, which are the answers' mean log-probabilities."""
    gamma: float = Field(0.5, ge=0)
    """The margin by which the chosen answer's reward should exceed the rejected one's."""

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        rewards = self.beta * outputs.log_probs / batch["lengths"]
        return {"loss": softplus(self.gamma - rewards[:, 0] + rewards[:, 1])} | reward_metrics(rewards)


class ORPO(Objective):
    """Odds ratio preference optimization: SFT and preferences at once (Hong et al., 2024, arXiv:2403.07691)."""

    example: ClassVar[ExampleKind] = "preference"
    lr_divisor: ClassVar[float] = 20

    beta: float = Field(0.1, gt=0)
    """The weight of the odds ratio's term, beside the chosen answer's cross-entropy."""

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        xp = namespace(outputs.log_probs)
        means = outputs.log_probs / batch["lengths"]
        below_zero = xp.where(means < -_LEAST_SURPRISE, means, -_LEAST_SURPRISE)
        log_odds = means - xp.log(-xp.expm1(below_zero))
        loss = self.beta * softplus(log_odds[:, 1] - log_odds[:, 0]) - means[:, 0]
        return {"loss": loss} | reward_metrics(self.beta * means)


class KTO(ReferenceObjective):
    """Kahneman-Tversky optimization, on answers that are good or bad (Ethayarajh et al., 2024, arXiv:2402.01306)."""

    example: ClassVar[ExampleKind] = "labelled_answer"

    beta: float = Field(0.1, gt=0)
    """Scales the rewards. A larger one keeps the model nearer to the reference."""
    desirable_weight: float = Field(1.0, gt=0)
    """Multiplies the loss of a good answer. Raise it if those are rare."""
    undesirable_weight: float = Field(1.0, gt=0)
    """Multiplies the loss of a bad answer. Raise it if those are rare."""

    def annotate(self, batch: "ExampleBatch", models: Inference) -> Mapping[str, Array]:
        mismatched = batch.mismatched()
        kl = np.mean(models.policy(mismatched) - models.reference(mismatched))
        return {"reference": models.reference(batch), "kl": np.full(len(batch), np.maximum(kl, 0))}

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Any]:
        xp = namespace(outputs.log_probs)
        rewards = self.beta * (outputs.log_probs - batch["reference"])[:, 0]
        gain = rewards - self.beta * batch["kl"]
        is_good = batch["label"] == 1
        return {
            "loss": xp.where(is_good, self.desirable_weight * sigmoid(-gain), self.undesirable_weight * sigmoid(gain)),
            "chosen_reward": (rewards, is_good),
            "rejected_reward": (rewards, ~is_good),
            "kl": batch["kl"],
        }

    def summarize(self, means: Mapping[str, Any]) -> Mapping[str, float]:
        return {**means, "reward_margin": means["chosen_reward"] - means["rejected_reward"]}
