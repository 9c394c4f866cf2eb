"""The task of an objective on whole examples: pairs, labelled answers and labelled texts."""

from collections.abc import Callable

import numpy as np

from meshwright import Plan, Run, namespace
from meshwright.arrays import Array
from meshwright.errors import PluginError
from meshwright.modules import Module, backend
from meshwright_train.finetune.data.examples import ExampleBatch
from meshwright_train.finetune.engine import example_packing
from meshwright_train.finetune.engine.example_packing import Packing
from meshwright_train.finetune.engine.inference import Forward
from meshwright_train.finetune.engine.tasks import PER_EXAMPLE, Inputs, Task
from meshwright_train.finetune.objectives import Objective, Outputs
from meshwright_train.step.batches import LocalSums

# Among the examples' arrays: for each place in a micro-batch, the place whose outputs it has.
_PLACES = "_places"


class ExampleTask(Task):
    """Every process computes the loss of all of a micro-batch's examples, from sums over all processes' tokens.

    Args:
        objective: Its `example` is not "text".
        model: The loaded model.
        packing: How that model can take examples.
        reference: Gives the reference's log-probabilities for a batch, if the objective has a reference.
    """

    def __init__(
        self,
        objective: Objective,
        model: Module,
        packing: Packing,
        reference: Callable[[ExampleBatch], Array] | None = None,
    ) -> None:
        super().__init__(objective)
        self._packing = packing
        self._reference = reference
        self._forward = Forward(model, lambda model, inputs: self._answer_outputs(model, inputs)[0])

    def split(self, batch: ExampleBatch, plan: Plan, run: Run) -> list[Inputs]:
        values = {
            "label": [example.label for example in batch.examples],
            "lengths": [example.lengths for example in batch.examples],
            **self.objective.annotate(batch, _Models(self, plan)),
        }
        arrays = {name: for_device(np.asarray(array), plan) for name, array in values.items()}
        if wrong := [name for name, array in arrays.items() if array.shape[:1] != (len(batch),)]:
            raise PluginError(
                f"The objective {self.objective.name} must annotate each example, and {wrong[0]} does not."
            )
        return [inputs for inputs, _ in self._micro_batches(batch, arrays, plan, run)]

    def unit_count(self, batch: ExampleBatch) -> int:
        return len(batch)

    def token_count(self, batch: ExampleBatch) -> int:
        segments = (
            segment for example in batch.examples for segment in example_packing.segments_of(example, self._packing)
        )
        return sum(len(segment.input_ids) for segment in segments)

    def evaluation_batch_size(self, plan: Plan, run: Run) -> int:
        """That of training if the objective annotates, since what it adds may depend on the batch."""
        if self.objective.annotates():
            return int(plan.data.batch_size)
        return max(int(plan.data.batch_size), example_packing.max_examples(plan, run))

    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        batch = dict(inputs[PER_EXAMPLE])
        places = batch.pop(_PLACES)
        per_answer, balance = self._answer_outputs(model, inputs)
        per_answer = per_answer[places]
        outputs = Outputs(scores=per_answer) if self._packing.scores else Outputs(log_probs=per_answer)

        xp = namespace(places)
        is_counted = places == xp.arange(len(places), device=xp.device_of(places))
        if self._forward.run.token_shard:  # The processes' sums are added up, and all have the same examples.
            is_counted = xp.zeros_like(is_counted)
        return self._sum_terms(self.objective.compute_loss(outputs, batch), is_counted, balance)

    def outputs(self, batch: ExampleBatch, plan: Plan) -> Array:
        """Each answer's log-probability under the model, (examples, answers), or its scores, on the host."""
        run = self._forward.run
        lengths = np.array([example.lengths for example in batch.examples], np.int32)
        micro_batches = self._micro_batches(batch, {"lengths": lengths}, plan, run)
        with self._forward.evaluating() as forward:
            results = [forward(self.place(inputs, run)) for inputs, _ in micro_batches]
        outputs = np.empty((*lengths.shape, *results[0].shape[2:]))
        for result, (_, indices) in zip(results, micro_batches, strict=True):
            outputs[indices] = backend(run.framework).to_numpy(result)[: len(indices)]
        return outputs

    def reference_log_probs(self, batch: ExampleBatch) -> Array:
        if self._reference is None:
            raise PluginError(
                f"The objective {self.objective.name} asks for a reference, and is no ReferenceObjective."
            )
        return self._reference(batch)

    def _micro_batches(
        self, batch: ExampleBatch, arrays: dict[str, Array], plan: Plan, run: Run
    ) -> list[tuple[Inputs, list[int]]]:
        """Each with its examples' indices. The places that are left over repeat its first example, and do not count."""
        answers = arrays["lengths"].shape[1]
        micro_batches = []
        for packed in example_packing.pack(batch.examples, self._packing, plan, run):
            places = np.arange(example_packing.max_examples(plan, run), dtype=np.int32)
            places[len(packed.examples) :] = 0
            indices = np.array(packed.examples)[places]
            inputs: Inputs = example_packing.collate(packed, self._packing, answers, run)
            inputs[PER_EXAMPLE] = {name: array[indices] for name, array in arrays.items()} | {_PLACES: places}
            micro_batches.append((inputs, packed.examples))
        return micro_batches

    def _answer_outputs(self, model: Module, inputs: Inputs) -> tuple[Array, Array | None]:
        """The answers' log-probabilities or scores, over all devices, and the experts' balance loss."""
        arguments = dict(inputs)
        shape = arguments.pop(PER_EXAMPLE)["lengths"].shape
        answer_ids = arguments.pop("answer_ids")
        if self._packing.scores:
            scores, balance = model(**arguments, scores=True, return_balance_loss=True)
            sums = sum_by_answer(scores, answer_ids, shape)
        else:
            token_losses, balance = model(**arguments, return_balance_loss=True)
            sums = sum_by_answer(-token_losses[..., None], answer_ids, shape)[..., 0]
        return self._forward.run.all_reduce_sum(sums), balance


class _Models:
    """The `Inference` of a step."""

    def __init__(self, task: ExampleTask, plan: Plan) -> None:
        self._task = task
        self._plan = plan

    def policy(self, batch: ExampleBatch) -> Array:
        if self._task.objective.output != "log_probs":
            raise PluginError(
                f"The objective {self._task.objective.name} trains scores, and asks for log-probabilities."
            )
        return self._task.outputs(batch, self._plan)

    def reference(self, batch: ExampleBatch) -> Array:
        return self._task.reference_log_probs(batch)


def sum_by_answer(per_token: Array, answer_ids: Array, shape: tuple[int, int]) -> Array:
    """From (sequences, length, n) to (examples, answers, n). A scatter would add in another order in each GPU run."""
    xp = namespace(per_token)
    all_ids = xp.arange(shape[0] * shape[1], device=xp.device_of(per_token))
    is_taken = xp.astype(answer_ids[..., None] == all_ids, per_token.dtype)
    per_token = xp.where(answer_ids[..., None] >= 0, per_token, 0)
    with xp.exact(per_token):
        sums = xp.sum(xp.matrix_transpose(is_taken) @ per_token, axis=0)
    return xp.reshape(sums, (*shape, -1))


def for_device(array: Array, plan: Plan) -> Array:
    """Numbers in 32 bits, unless the run computes in 64."""
    if array.dtype.kind in "iu":
        return array.astype(np.int32)
    precision = plan.section("precision")
    is_wide = precision is not None and precision.policy(has_bf16=True).output == "float64"
    return array.astype(np.float32) if array.dtype.kind == "f" and not is_wide else array
