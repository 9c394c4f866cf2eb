"""The task of an online objective. A group's answers share their prompt, which is computed once."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from meshwright import Plan, Run, UsageError, namespace
from meshwright.arrays import Array
from meshwright.errors import PluginError
from meshwright.modules import Module, backend
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.examples import TokenizedExample
from meshwright_train.finetune.engine import example_packing
from meshwright_train.finetune.engine.example_packing import Packing
from meshwright_train.finetune.engine.example_task import for_device, sum_by_answer
from meshwright_train.finetune.engine.inference import Forward
from meshwright_train.finetune.engine.micro_batches import global_micro_batch_size
from meshwright_train.finetune.engine.tasks import Inputs, SamplingTask
from meshwright_train.finetune.objectives import Outputs
from meshwright_train.finetune.objectives.online import OnlineObjective, Rollouts
from meshwright_train.finetune.online.collector import Collected, Collector
from meshwright_train.finetune.online.prompts import Prompt
from meshwright_train.finetune.online.reference import keep_initial_weights
from meshwright_train.finetune.rewards.functions import TrainerState
from meshwright_train.step.batches import LocalSums

# Among a micro-batch's arrays, it begins the names of those that the objective gave.
_VALUE = "values/"
_ANSWERS_EVALUATED_AT_ONCE = 256


@dataclass(frozen=True)
class Experience:
    """A batch of samples, with all that its updates need.

    Attributes:
        prompts: As in `Rollouts`.
        tokens: As in `Rollouts`.
        lengths: As in `Rollouts`.
        values: What the objective's `weigh` gave.
        metrics: What the log has of the samples.
    """

    prompts: list[Array]
    tokens: Array
    lengths: Array
    values: Mapping[str, Array]
    metrics: dict[str, float]

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def target_count(self) -> int:
        """How many tokens were sampled."""
        return int(self.lengths.sum())

    @property
    def is_trained(self) -> Array:
        """Which answers the passes compute."""
        return self.values["weights"] != 0

    def to_bytes(self) -> bytes:
        """For a checkpoint between two of its updates. The prompts are in the data."""
        arrays = {"tokens": self.tokens, "lengths": self.lengths}
        arrays["metrics"] = np.frombuffer(json.dumps(self.metrics).encode(), np.uint8)
        arrays |= {_VALUE + name: array for name, array in self.values.items()}
        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})

    @staticmethod
    def from_bytes(content: bytes, prompts: list[Prompt]) -> "Experience":
        arrays = safetensors.numpy.load(content)
        metrics = json.loads(arrays["metrics"].tobytes())
        prompt_tokens = [prompt.tokens for prompt in prompts]
        return Experience(prompt_tokens, arrays["tokens"], arrays["lengths"], _values_among(arrays), metrics)


class _Part(NamedTuple):
    """Answers of one group that are in one micro-batch. `answers` counts through all the batch's answers."""

    example: TokenizedExample
    answers: list[int]


class RolloutTask(SamplingTask):
    """Samples a batch's answers, and gives the engine those that have a gradient.

    Args:
        plan: It has an online objective.
        model: The loaded model, as the run begins.
        packing: How that model can take examples.
        collector: Samples and scores answers.
        trains: Whether the model is to train. Otherwise it needs no reference.

    Attributes:
        state: How far the run is, for the reward functions.
    """

    objective: OnlineObjective

    def __init__(self, plan: Plan, model: Module, packing: Packing, collector: Collector, *, trains: bool) -> None:
        super().__init__(plan.objective)
        self.state = TrainerState()
        self._packing = packing
        self._collector = collector
        self._initial_weights = keep_initial_weights(model) if plan.objective.beta and trains else None
        self._forward = Forward(model, self._log_probs_and_places)
        self._max_parts = example_packing.max_examples(plan, self._forward.run)

    def collect(self, prompts: list[Prompt], step: int) -> Collected:
        """A step's groups, whose draws follow from the seed, the step and the prompt. Every process must call it."""
        return self._collector.collect(prompts, self.objective.samples, f"step {step}", self.state)

    def experience(self, rollouts: Rollouts, metrics: dict[str, float], plan: Plan) -> Experience:
        """Have the objective weigh the samples. Every process must call it."""
        weighed = self.objective.weigh(rollouts, _Models(self, rollouts, plan))
        values = {name: np.asarray(array) for name, array in weighed.items()}
        shapes = rollouts.lengths.shape, rollouts.tokens.shape
        has_weights = "weights" in values and values["weights"].ndim == 2
        if not has_weights or any(array.shape not in shapes for array in values.values()):
            raise PluginError(
                f'The objective {self.objective.name} must give "weights" for each answer, and all else for each '
                "answer or token."
            )
        return Experience(rollouts.prompts, rollouts.tokens, rollouts.lengths, values, metrics)

    def evaluate(self, rows: Epochs[list[Prompt]], max_rows: float) -> tuple[dict[str, float], int]:
        """The metrics of one sampled answer to each prompt, and the count of their tokens. The loss is -reward.

        The rows and the draws are the same each time, so that two evaluations differ only by the model.
        """
        indices = np.arange(len(rows))
        if len(rows) > max_rows:
            indices = np.sort(generator(0, "rows for metrics").permutation(len(rows))[: int(max_rows)])
        collected = Collected([], [], {})
        for start in range(0, len(indices), _ANSWERS_EVALUATED_AT_ONCE):
            prompts = rows.batch(indices[start : start + _ANSWERS_EVALUATED_AT_ONCE])
            collected += self._collector.collect(prompts, 1, f"evaluation {start}", self.state)
        metrics = collected.metrics()
        if math.isnan(metrics["reward"]):
            raise UsageError("Every reward gives None for every held-out row. Check the rows' columns.")
        token_count = sum(len(scored.answer.tokens) for (scored,) in collected.groups)
        return {"loss": -metrics["reward"]} | metrics, token_count

    def split(self, batch: Experience, plan: Plan, run: Run) -> list[Inputs]:
        # The engine divides by the count of tokens, and the weights say what the divisor really is.
        values = {**batch.values, "weights": batch.values["weights"] * self.unit_count(batch)}
        by_token = {
            _VALUE + name: np.broadcast_to(np.atleast_3d(for_device(array, plan)), batch.tokens.shape).ravel()
            for name, array in values.items()
        }
        micro_batches = []
        for inputs in self._micro_batches(batch, batch.is_trained, plan, run):
            places = inputs.pop("places")
            for name, array in by_token.items():
                inputs[name] = np.where(places >= 0, array[places], np.zeros((), array.dtype))
            micro_batches.append(inputs)
        return micro_batches

    def unit_count(self, batch: Experience) -> int:
        return max(1, int(batch.lengths[batch.is_trained].sum()))

    def token_count(self, batch: Experience) -> int:
        """With each prompt once."""
        has_trained_answer = batch.is_trained.any(axis=1)
        prompt_tokens = sum(len(batch.prompts[group]) - 1 for group in np.flatnonzero(has_trained_answer))
        return prompt_tokens + int(batch.lengths[batch.is_trained].sum())

    def evaluation_batch_size(self, plan: Plan, run: Run) -> int:
        return _ANSWERS_EVALUATED_AT_ONCE

    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        log_probs, balance = self._log_probs(model, inputs)
        outputs = Outputs(log_probs=log_probs)
        if self.objective.needs_answer_log_probs:
            outputs = Outputs(log_probs=log_probs, answer_log_probs=self._answer_sums(log_probs, inputs["answer_ids"]))
        batch = _values_among(inputs) | {"targets": inputs["targets"]}
        terms = dict(self.objective.compute_loss(outputs, batch))
        if "loss" in terms:
            terms["loss"] = terms["loss"] * batch["weights"]
        return self._sum_terms(terms, inputs["targets"] >= 0, balance)

    def log_probs(self, rollouts: Rollouts, plan: Plan, *, of_reference: bool = False) -> Array:
        """Each sampled token's log-probability, by a forward pass with no gradient. Every process must call it."""
        if of_reference and self._initial_weights is None:
            raise PluginError(f"The objective {self.objective.name} asks for a reference, and its beta is 0.")
        run = self._forward.run
        to_numpy = backend(run.framework).to_numpy
        log_probs = np.zeros(rollouts.tokens.size)
        weights = self._initial_weights() if of_reference and self._initial_weights else nullcontext()
        with weights, self._forward.evaluating() as forward:
            for inputs in self._micro_batches(rollouts, rollouts.lengths > 0, plan, run):
                own_log_probs, places = map(to_numpy, forward(self.place(inputs, run)))
                log_probs[places[places >= 0]] = own_log_probs[places >= 0]
        of_all_ranks = run.all_reduce_sum(run.replicate(for_device(log_probs, plan)))
        return to_numpy(of_all_ranks).astype(np.float64).reshape(rollouts.tokens.shape)

    def _log_probs(self, model: Module, inputs: Inputs) -> tuple[Array, Array | None]:
        """At the sampler's temperature, and the experts' balance loss."""
        names = ("input_ids", "targets", "segment_ids", "branch_ids", "positions")
        arguments = {name: inputs[name] for name in names if name in inputs}
        temperature = self._collector.options.temperature
        token_losses, balance = model(**arguments, temperature=temperature, return_balance_loss=True)
        return -token_losses, balance

    def _log_probs_and_places(self, model: Module, inputs: Inputs) -> tuple[Array, ...]:
        """In PyTorch those of this rank, and in JAX all."""
        run = self._forward.run
        arrays = self._log_probs(model, inputs)[0], inputs["places"]
        return tuple(run.constrain(x, None, None) for x in arrays) if run.framework == "jax" else arrays

    def _answer_sums(self, log_probs: Array, answer_ids: Array) -> Array:
        """For each token, the sum over its answer, of which other devices may have a part."""
        xp = namespace(log_probs)
        sums = sum_by_answer(log_probs[..., None], answer_ids, (self._max_parts, self.objective.samples))
        sums = xp.reshape(self._forward.run.all_reduce_sum(sums), (-1,))
        return xp.where(answer_ids >= 0, sums[xp.clip(answer_ids, 0, None)], 0.0)

    def _micro_batches(self, batch: Experience | Rollouts, is_taken: Array, plan: Plan, run: Run) -> Iterator[Inputs]:
        """Each has the `places` of its targets among all of the batch's tokens, and -1 where it has no target."""
        samples = self.objective.samples
        budget = global_micro_batch_size(plan, run) // run.batch_shards * plan.data.seq_len
        parts = list(_parts(batch, is_taken, budget if self._packing.shares_prefix else 0))
        for packed in example_packing.pack([part.example for part in parts], self._packing, plan, run):
            inputs = example_packing.collate(packed, self._packing, samples, run)
            answer_ids = inputs["answer_ids"]
            places = np.full_like(answer_ids, -1)
            for number, index in enumerate(packed.examples):
                for answer_id, answer in enumerate(parts[index].answers, number * samples):
                    offsets = np.arange(batch.lengths.flat[answer])
                    places[answer_ids == answer_id] = answer * batch.tokens.shape[2] + offsets
            yield inputs | {"places": places}


class _Models:
    """The `TokenInference` of a batch of samples."""

    def __init__(self, task: RolloutTask, rollouts: Rollouts, plan: Plan) -> None:
        self._log_probs = partial(task.log_probs, rollouts, plan)

    def policy(self) -> Array:
        return self._log_probs()

    def reference(self) -> Array:
        return self._log_probs(of_reference=True)


def _parts(batch: Experience | Rollouts, is_taken: Array, budget: int) -> Iterator[_Part]:
    """Each group's answers, in as few parts as have at most `budget` tokens with their prompt, or a single answer."""
    for group, prompt in enumerate(batch.prompts):
        documents: dict[int, Document] = {}
        token_count = len(prompt) - 1
        for sample in np.flatnonzero(is_taken[group]).tolist():
            length = int(batch.lengths[group, sample])
            if documents and token_count + length > budget:
                yield _part_of(documents)
                documents = {}
                token_count = len(prompt) - 1
            tokens = np.concatenate([prompt, batch.tokens[group, sample, :length]])
            documents[group * is_taken.shape[1] + sample] = Document(tokens, np.arange(len(tokens)) >= len(prompt))
            token_count += length
        if documents:
            yield _part_of(documents)


def _part_of(documents: dict[int, Document]) -> _Part:
    return _Part(TokenizedExample(tuple((document,) for document in documents.values())), list(documents))


def _values_among(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(_VALUE): array for name, array in arrays.items() if name.startswith(_VALUE)}
