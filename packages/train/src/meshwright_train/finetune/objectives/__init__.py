"""Objectives: what a run optimizes. Each is a plugin of the hook `meshwright_objectives`, and the plan's [objective].

A loss never calls the model. It is array arithmetic on what the model gave, so one copy serves both frameworks.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from pydantic import Field

from meshwright.arrays import Array
from meshwright.options import MAY_CHANGE_ON_RESUME, ModelName, Options
from meshwright_train.finetune.data.row_formats import ExampleKind

if TYPE_CHECKING:
    from meshwright_train.finetune.data.examples import ExampleBatch

#: The metrics that are printed, where an objective has them. Higher is better. The log has all.
HEADLINE_METRICS = ("reward", "reward_accuracy", "reward_margin", "accuracy", "macro_f1")


def headline_names(values: Mapping[str, Any], prefix: str, task_metrics: Iterable[str]) -> list[str]:
    """The held-out metrics to print, without their prefix. Where there is a reward, the loss is only its negative."""
    names = [*HEADLINE_METRICS, *task_metrics]
    if f"{prefix}reward" not in values:
        names.insert(0, "loss")
    return [name for name in dict.fromkeys(names) if prefix + name in values]


@dataclass(frozen=True)
class Outputs:
    """What the model gave, in f32 or wider. Only what the objective's `output` asks for is set.

    Attributes:
        log_probs: For texts and sampled answers, each target's log-probability, (sequences, length). For pairs and
            labelled answers, the sum over each answer, (examples, answers), with the chosen one first.
        answer_log_probs: For each token of a sampled answer, the sum over that answer, (sequences, length).
        scores: Those of the scoring head at each answer's or text's last token, (examples, answers, labels).
        logits: Those of a chunk of tokens, (sequences, tokens, vocabulary).
        teacher_logits: The teacher's for the same tokens, if the objective has a teacher.
    """

    log_probs: Array = None
    scores: Array = None
    logits: Array = None
    teacher_logits: Array = None
    answer_log_probs: Array = None


class Inference(Protocol):
    """The models that `Objective.annotate` may ask, with no gradient and no dropout."""

    def policy(self, batch: "ExampleBatch") -> Array:
        """Each answer's log-probability under the model as it is now, as a NumPy array (examples, answers).

        Args:
            batch: The step's batch, or its `mismatched()`.
        """

    def reference(self, batch: "ExampleBatch") -> Array:
        """The same under the reference, for a `ReferenceObjective`. It was computed before the first step.

        Args:
            batch: The step's batch, or its `mismatched()`.
        """


class Objective(Options):
    """The training objective: SFT, a preference loss, GRPO, a reward model, a classifier or distillation.

    A subclass has its keys as fields, and defines `compute_loss`. The engine does all else: batching, packing, the
    mean over the global batch, sharding, evaluation, the log and resuming.

    Attributes:
        example: What it trains on: "text", "preference", "labelled_answer" or "labelled_text". That of an
            `OnlineObjective` is "prompt".
        output: What `compute_loss` needs of the model: "log_probs", "scores" of a head that trains, or "logits".
            Texts have no scores, and only they have logits.
        lr_divisor: Divides the optimizer's default learning rate, where the plan sets none.
    """

    example: ClassVar[ExampleKind] = "text"
    output: ClassVar[Literal["log_probs", "scores", "logits"]] = "log_probs"
    lr_divisor: ClassVar[float] = 1

    name: str
    """What is optimized. Absent, it is `dpo` for preference pairs, `kto` for answers that are labelled true or false,
    and else `sft`."""

    def annotate(self, batch: "ExampleBatch", models: Inference) -> Mapping[str, Array]:
        """Compute what `compute_loss` needs of the whole global batch, or of other models. It is not called for texts.

        Args:
            batch: The global batch.
            models: Gives log-probabilities. `reference` must be asked for the same at every call with this batch.

        Returns:
            NumPy arrays by name, each with the examples along its first axis. `compute_loss` finds them in its `batch`.
        """
        return {}

    @classmethod
    def annotates(cls) -> bool:
        """Whether it overrides `annotate`."""
        return cls.annotate is not Objective.annotate

    @abstractmethod
    def compute_loss(self, outputs: Outputs, batch: Mapping[str, Array]) -> Mapping[str, Any]:
        """The loss of each target token of a text, or else of each example. Write it with `meshwright.namespace`.

        Args:
            outputs: What the model gave for a micro-batch.
            batch: For texts, the `targets`. Otherwise each example's `label`, the `lengths` of its answers in target
                tokens, and what `annotate` gave.

        Returns:
            By name, an array with a value for each, or a pair of that and a boolean mask. "loss" is trained, and has no
            mask. All are averaged over the global batch, and logged. An example's value may be a vector.
        """

    def summarize(self, means: Mapping[str, Any]) -> Mapping[str, float]:
        """The metrics to report. By default, the means themselves.

        Args:
            means: The mean of each of `compute_loss`'s results, over a step or over all held-out data, on the host.
        """
        return means


class ReferenceObjective(Objective):
    """An objective that compares with a reference model. Its batch has those log-probabilities as "reference"."""

    lr_divisor: ClassVar[float] = 20

    reference: ModelName | None = Field(None, json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The reference model, on the Hub or in a folder. Absent, it is the model as the run began, with the adapter that
    it began with. Its log-probabilities are computed once, before the first step."""

    def annotate(self, batch: "ExampleBatch", models: Inference) -> Mapping[str, Array]:
        return {"reference": models.reference(batch)}


class TeacherObjective(Objective):
    """An objective on the logits of the model and of a teacher."""

    output: ClassVar[Literal["log_probs", "scores", "logits"]] = "logits"

    teacher: ModelName = Field(json_schema_extra=MAY_CHANGE_ON_RESUME)
    """The teacher, on the Hub or in a folder. It must give each of the student's tokens the same id."""
    teacher_quant: str | None = Field(None, min_length=1)
    """The format that the teacher's weights are quantized to, as in `quant.name`. Absent, they are as stored."""
