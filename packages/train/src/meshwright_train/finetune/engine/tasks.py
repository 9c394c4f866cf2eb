"""A task joins an objective to the model: it splits a global batch, calls the model, and sums the objective's terms."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from meshwright import Plan, Run, namespace
from meshwright.arrays import Array, is_array, widen
from meshwright.errors import PluginError
from meshwright.modules import Module
from meshwright_train.finetune.data.batches import Batch, Epochs
from meshwright_train.finetune.engine.micro_batches import global_micro_batch_size, inputs_of, split_batch
from meshwright_train.finetune.objectives import Objective, Outputs
from meshwright_train.step.batches import LocalSums

#: A micro-batch's arrays by name. Each has a value for every token, but for the dict of those under `PER_EXAMPLE`.
Inputs = dict[str, Any]
PER_EXAMPLE = "examples"


class Task(ABC):
    """What the engine and the evaluation ask of any objective. Its *units* are target tokens, or examples."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    @abstractmethod
    def split(self, batch: Any, plan: Plan, run: Run) -> list[Inputs]:
        """A global batch's micro-batches, on the host. Every process must call it."""

    @abstractmethod
    def unit_count(self, batch: Any) -> int:
        """What a global batch's summed loss is divided by."""

    @abstractmethod
    def token_count(self, batch: Any) -> int:
        """How many tokens the model computes for a global batch, without padding."""

    @abstractmethod
    def evaluation_batch_size(self, plan: Plan, run: Run) -> int:
        """The size of the batches in which held-out data are taken."""

    @abstractmethod
    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        """The forward pass: the sums of the objective's terms over this process's units."""

    def place(self, inputs: Inputs, run: Run) -> Inputs:
        """Shard the tokens' arrays over the devices, and give each device all of the examples' arrays."""
        placed = run.shard_batch({name: array for name, array in inputs.items() if name != PER_EXAMPLE})
        if PER_EXAMPLE in inputs:
            placed[PER_EXAMPLE] = run.replicate(inputs[PER_EXAMPLE])
        return placed

    def with_teacher(self, inputs: Inputs) -> Inputs:
        """Add what another model gives for these placed inputs. It is called just before `loss`, outside any trace."""
        return inputs

    def metrics(self, sums: Mapping[str, Array]) -> dict[str, float]:
        """The objective's metrics, from each term's sum and count on the host. A mean of no values is NaN."""
        with np.errstate(invalid="ignore"):
            means = {name: total / count for name, (total, count) in sums.items()}
            return {name: float(value) for name, value in self.objective.summarize(means).items()}

    def _sum_terms(self, terms: Mapping[str, Any], is_counted: Array, balance: Array | None) -> dict[str, LocalSums]:
        """Sum each term over the units that are counted. The experts' balance loss is added to each unit's loss."""
        if not is_array(terms.get("loss")) or terms["loss"].shape != is_counted.shape:
            raise PluginError(
                f'The objective {self.objective.name} must return "loss" as an array of the shape '
                f"{tuple(is_counted.shape)}, with a value for each token or example."
            )
        xp = namespace(is_counted)
        sums = {}
        for name, term in terms.items():
            values, mask = term if isinstance(term, tuple) else (term, None)
            values = widen(values)
            if name != "loss":
                values = xp.stop_gradient(values)
            elif balance is not None:
                values = values + balance
            mask = is_counted if mask is None else is_counted & mask
            mask = xp.reshape(mask, (*mask.shape, *[1] * (values.ndim - mask.ndim)))
            total = xp.sum(xp.where(mask, values, 0), axis=tuple(range(is_counted.ndim)))
            count = xp.sum(xp.astype(mask, values.dtype))
            sums[name] = LocalSums(xp.stack([total, xp.zeros_like(total) + count]))
        return sums


class SamplingTask(Task):
    """A task whose rows are only prompts, so that it has no loss on them."""

    @abstractmethod
    def evaluate(self, rows: Epochs[Any], max_rows: float) -> tuple[dict[str, float], int]:
        """The metrics of the model's answers to at most so many of these rows, and the count of their tokens."""


class TokenTask(Task):
    """For an objective on the log-probabilities of packed texts, such as SFT."""

    def split(self, batch: Batch, plan: Plan, run: Run) -> list[Inputs]:
        return [inputs_of(micro_batch, plan, run) for micro_batch in split_batch(batch, plan, run)]

    def unit_count(self, batch: Batch) -> int:
        return batch.target_count

    def token_count(self, batch: Batch) -> int:
        return batch.token_count

    def evaluation_batch_size(self, plan: Plan, run: Run) -> int:
        return global_micro_batch_size(plan, run)

    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        targets = inputs["targets"]
        token_losses, balance = model(**inputs, return_balance_loss=True)
        terms = self.objective.compute_loss(Outputs(log_probs=-token_losses), {"targets": targets})
        return self._sum_terms(terms, targets >= 0, balance)
