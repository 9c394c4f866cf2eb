"""Objectives that learn from the rewards of the model's own answers: GRPO and RLOO."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, Self

import numpy as np
from pydantic import Field, model_validator

from meshwright import namespace
from meshwright.arrays import Array
from meshwright.options import MAY_CHANGE_ON_RESUME
from meshwright_train.finetune.data.row_formats import ExampleKind
from meshwright_train.finetune.objectives import Objective, Outputs
from meshwright_train.finetune.objectives.rewards import RewardList

# Added to the standard deviation that divides the advantages.
_STD_EPSILON = 1e-4
_DEFAULT_EPSILON = 0.2


@dataclass(frozen=True)
class Rollouts:
    """A step's sampled answers, as NumPy arrays. A *group* is the answers to one prompt.

    Attributes:
        prompts: Each group's prompt, as token ids.
        tokens: The answers' ids, (groups, samples, length), padded on the right.
        lengths: How many tokens each answer has, (groups, samples).
        log_probs: The sampler's log-probability of each token, with 0 for padding.
        is_cut: Whether each answer was cut off before its end.
        rewards: Each answer's weighted sum of rewards. It is NaN if all of them gave None.
        max_length: `generate.max_new_tokens`.
    """

    prompts: list[Array]
    tokens: Array
    lengths: Array
    log_probs: Array
    is_cut: Array
    rewards: Array
    max_length: int


class TokenInference(Protocol):
    """The models that `OnlineObjective.weigh` may ask, with no gradient. Each answers in the shape of `log_probs`."""

    def policy(self) -> Array:
        """Each token's log-probability under the model as it is now, by a forward pass like that of training."""

    def reference(self) -> Array:
        """The same under the model as the run began. Only if `beta` is not 0."""


class OnlineObjective(Objective):
    """An objective on answers that the model samples while it trains. A subclass defines `weigh` and `compute_loss`.

    Attributes:
        needs_answer_log_probs: Whether `compute_loss` reads `Outputs.answer_log_probs`.
    """

    example: ClassVar[ExampleKind] = "prompt"
    lr_divisor: ClassVar[float] = 20
    needs_answer_log_probs: ClassVar[bool] = False

    # A run's identity has them without their folders, so that it can move.
    rewards: RewardList = Field((), json_schema_extra=MAY_CHANGE_ON_RESUME)
    """What scores an answer. Its reward is their weighted sum. Each is a metric's name, a function as `file.py:name`,
    or a reward's table."""
    samples: int = Field(8, ge=2, le=1024)
    """The group size: how many answers are sampled for each prompt."""
    updates: int = Field(1, ge=1)
    """How many optimizer steps are taken on each batch of samples."""
    epsilon: float | None = Field(None, gt=0, lt=1)
    """With several `updates`, the probability ratio is clipped at 1 - `epsilon`. Absent, it is 0.2."""
    epsilon_high: float | None = Field(None, gt=0)
    """And at 1 + `epsilon_high`. Absent, it is `epsilon`. DAPO takes 0.28."""
    beta: float = Field(0.0, ge=0)
    """The weight of the KL divergence from the model as the run began."""
    mask_truncated: bool = False
    """Leave the answers that were cut off out of the loss. Their rewards still count in their group's baseline."""
    reward_seconds: float = Field(300.0, gt=0, le=10**6, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The timeout of one reward on one step's answers."""

    @model_validator(mode="after")
    def _check_clipping(self) -> Self:
        keys = [key for key in ("epsilon", "epsilon_high") if getattr(self, key) is not None]
        if self.updates == 1 and keys:
            raise ValueError(
                f"objective.{keys[0]} would do nothing: with one update for each batch of samples, no ratio is ever "
                "clipped. Remove it, or raise objective.updates."
            )
        return self

    @abstractmethod
    def weigh(self, rollouts: Rollouts, models: TokenInference) -> Mapping[str, Array]:
        """Compute what `compute_loss` needs of a batch of samples. It is called once, whatever the `updates`.

        Args:
            rollouts: The samples and their rewards.
            models: Gives log-probabilities.

        Returns:
            NumPy arrays by name, with a value for each answer or for each token. `compute_loss` finds them all in its
            `batch`, by token. "weights" is for each answer: the step's loss is the sum of its tokens' losses times
            that. An answer whose weight is 0 is not computed.
        """

    def trained_lengths(self, rollouts: Rollouts) -> Array:
        """Each answer's length, or 0 if `mask_truncated` leaves it out.

        Args:
            rollouts: The samples.
        """
        return np.where(rollouts.is_cut & self.mask_truncated, 0, rollouts.lengths)

    def clipped_loss(self, ratios: Array, advantages: Array) -> dict[str, Array]:
        """PPO's clipped surrogate as "loss". With several updates, "clip_ratio" says where it is clipped.

        Args:
            ratios: Of the probabilities now to those at sampling.
            advantages: Of the same shape.
        """
        if self.updates == 1:
            return {"loss": -ratios * advantages}
        xp = namespace(ratios)
        epsilon = self.epsilon or _DEFAULT_EPSILON
        clipped_ratios = xp.clip(ratios, 1 - epsilon, 1 + (self.epsilon_high or epsilon))
        is_clipped = clipped_ratios * advantages < ratios * advantages
        return {"loss": -xp.where(is_clipped, clipped_ratios, ratios) * advantages, "clip_ratio": is_clipped}


class GRPO(OnlineObjective):
    """Group relative policy optimization (Shao et al., 2024, arXiv:2402.03300)."""

    loss: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """What the tokens' summed loss is divided by. `dapo`: the step's count of tokens. `grpo`: each answer's length,
    and the count of answers. `dr_grpo`: the count of answers times `generate.max_new_tokens`."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages. Dr. GRPO takes `none`."""

    def weigh(self, rollouts: Rollouts, models: TokenInference) -> Mapping[str, Array]:
        advantages = self._advantages(rollouts.rewards)
        lengths = self.trained_lengths(rollouts)
        divisors = {
            "dapo": lengths.sum(),
            "grpo": lengths * lengths.size,
            "dr_grpo": rollouts.max_length * lengths.size,
        }
        has_gradient = (lengths > 0) & ((advantages != 0) | (self.beta > 0))
        values = {"advantages": advantages, "weights": has_gradient / np.maximum(divisors[self.loss], 1)}
        if self.updates > 1:
            values["old_log_probs"] = rollouts.log_probs
        if self.beta:
            values["reference"] = models.reference()
        return values

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Any]:
        log_probs = outputs.log_probs
        xp = namespace(log_probs)
        ratios = xp.exp(log_probs - batch.get("old_log_probs", xp.stop_gradient(log_probs)))
        terms = self.clipped_loss(ratios, batch["advantages"])
        if not self.beta:
            return terms
        # Schulman's k3 estimator. Only with the ratio is its gradient that of the KL divergence (arXiv:2512.02556).
        log_ratios = batch["reference"] - log_probs
        kl = (xp.expm1(log_ratios) - log_ratios) * ratios
        return terms | {"loss": terms["loss"] + self.beta * kl, "kl": kl}

    def _advantages(self, rewards: Array) -> Array:
        advantages = _centered(rewards)
        if self.scale_rewards == "none":
            return advantages
        population = rewards if self.scale_rewards == "group" else rewards.reshape(1, -1)
        variances = np.square(_centered(population)).sum(axis=1, keepdims=True) / _other_counts(population)
        return advantages / (np.sqrt(variances) + _STD_EPSILON)


class RLOO(OnlineObjective):
    """REINFORCE leave-one-out, for which a whole answer is one action (Ahmadian et al., 2024, arXiv:2402.14740)."""

    needs_answer_log_probs: ClassVar[bool] = True

    def weigh(self, rollouts: Rollouts, models: TokenInference) -> Mapping[str, Array]:
        lengths = self.trained_lengths(rollouts)
        rewards = rollouts.rewards
        values = {}
        if self.beta or self.updates > 1:
            # Not the sampler's: in 16 bits they are rounded otherwise, which adds up over an answer.
            log_probs = models.policy()
            values["old_log_probs"] = log_probs.sum(axis=2)
            if self.beta:
                values["kl"] = log_probs - models.reference()
                rewards = rewards - self.beta * values["kl"].sum(axis=2) * (lengths > 0)
        # This is each reward less the mean of its group's others.
        advantages = _centered(rewards) * (1 + 1 / _other_counts(rewards))
        has_gradient = (lengths > 0) & (advantages != 0)
        return values | {"advantages": advantages, "weights": has_gradient / np.maximum(lengths * lengths.size, 1)}

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Any]:
        log_probs = outputs.answer_log_probs
        xp = namespace(log_probs)
        old_log_probs = batch["old_log_probs"] if self.updates > 1 else xp.stop_gradient(log_probs)
        terms = self.clipped_loss(xp.exp(log_probs - old_log_probs), batch["advantages"])
        return terms | {"kl": batch["kl"]} if self.beta else terms


def have_equal_rewards(rewards: Array) -> Array:
    """For each group, whether its rewards are all the same. An answer with none does not count."""
    return ~(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1))


def _centered(rewards: Array) -> Array:
    """Less each group's mean. It is exactly 0 in a group of equal rewards, and for an answer with none."""
    means = np.nansum(rewards, axis=1, keepdims=True) / (1 + _other_counts(rewards))
    return np.where(np.isnan(rewards) | have_equal_rewards(rewards)[:, None], 0.0, rewards - means)


def _other_counts(rewards: Array) -> Array:
    """One less than each group's count of rewards, and at least 1."""
    return np.maximum(np.isfinite(rewards).sum(axis=1, keepdims=True) - 1, 1)
