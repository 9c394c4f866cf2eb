"""Objectives that train a head on a document's last token: reward models and classifiers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np

from meshwright import namespace
from meshwright.arrays import Array
from meshwright_train.finetune.data.row_formats import ExampleKind
from meshwright_train.finetune.objectives import Objective, Outputs
from meshwright_train.finetune.objectives.arithmetic import log_softmax, one_hot, reward_metrics, softplus


class Reward(Objective):
    """A Bradley-Terry reward model, which scores the chosen answer above the rejected one."""

    example: ClassVar[ExampleKind] = "preference"
    output: ClassVar[Literal["log_probs", "scores", "logits"]] = "scores"

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        rewards = outputs.scores[..., 0]
        return {"loss": softplus(rewards[:, 1] - rewards[:, 0])} | reward_metrics(rewards)


class Classify(Objective):
    """Sequence classification: the cross-entropy over the labels."""

    example: ClassVar[ExampleKind] = "labelled_text"
    output: ClassVar[Literal["log_probs", "scores", "logits"]] = "scores"

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        scores = outputs.scores[:, 0]
        xp = namespace(scores)
        is_label = one_hot(batch["label"], scores.shape[-1])
        is_predicted = one_hot(xp.argmax(scores, axis=-1), scores.shape[-1])
        loss = -xp.sum(xp.where(is_label, log_softmax(scores), 0.0), axis=-1)
        return {"loss": loss, "labelled": is_label, "predicted": is_predicted, "correct": is_label & is_predicted}

    def summarize(self, means: Mapping[str, Any]) -> Mapping[str, float]:
        """As in scikit-learn, macro F1 leaves out a class that is neither a label nor a prediction."""
        mentions = means["labelled"] + means["predicted"]
        f1_scores = 2 * means["correct"][mentions > 0] / mentions[mentions > 0]
        return {"loss": means["loss"], "accuracy": np.sum(means["correct"]), "macro_f1": np.mean(f1_scores)}
