"""Objectives on the target tokens of texts: supervised fine-tuning and distillation."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import Field, model_validator

from meshwright import namespace
from meshwright.arrays import Array
from meshwright_train.finetune.objectives import Objective, Outputs, TeacherObjective
from meshwright_train.finetune.objectives.arithmetic import log_softmax


class SFT(Objective):
    """Supervised fine-tuning: the cross-entropy of each target token."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_keys(cls, values: Any) -> Any:
        """The plan is checked before the data are read, so another objective's keys need its name."""
        if isinstance(values, Mapping) and (others := sorted(values.keys() - cls.model_fields.keys())):
            raise ValueError(f'sft has no key objective.{others[0]}. Name the objective, as in objective.name = "dpo".')
        return values

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        return {"loss": -outputs.log_probs}


class Distill(TeacherObjective):
    """Distillation: the KL divergence between the teacher's and the student's next token, at each target."""

    direction: Literal["forward", "reverse"] = "forward"
    """`forward` is KL(teacher, student), which covers all that the teacher would say. `reverse` seeks its likeliest."""
    temperature: float = Field(1.0, gt=0)
    """Divides both models' logits."""

    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> dict[str, Array]:
        xp = namespace(outputs.logits)
        student = log_softmax(outputs.logits / self.temperature)
        teacher = log_softmax(outputs.teacher_logits / self.temperature)
        if self.direction == "forward":
            return {"loss": xp.sum(xp.exp(teacher) * (teacher - student), axis=-1)}
        return {"loss": xp.sum(xp.exp(student) * (student - teacher), axis=-1)}
