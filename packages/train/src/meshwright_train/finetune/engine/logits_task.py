"""The task of an objective on logits, such as distillation. They are made a chunk of tokens at a time."""

from dataclasses import replace
from functools import partial
from typing import Any

from meshwright import namespace
from meshwright.arrays import Array, framework_of, widen
from meshwright.modules import Module
from meshwright_layers.nn.chunks import by_slices
from meshwright_layers.nn.heads import Head
from meshwright_train.finetune.engine.inference import Forward
from meshwright_train.finetune.engine.tasks import Inputs, TokenTask
from meshwright_train.finetune.objectives import Objective, Outputs
from meshwright_train.step.batches import LocalSums

# The logits of a chunk, on a CPU and elsewhere. A loss and its gradient hold several arrays of that size.
_CPU_CHUNK_LOGITS = 2**23
_ACCELERATOR_CHUNK_LOGITS = 2**26


class LogitsTask(TokenTask):
    """The teacher gives its last hidden states and its head, so neither model's logits are ever whole.

    Args:
        objective: Its `output` is "logits".
        teacher: A loaded model, if the objective has one.
    """

    def __init__(self, objective: Objective, teacher: Module | None) -> None:
        super().__init__(objective)
        self._teacher = None if teacher is None else Forward(teacher, self._read_teacher)
        self._teacher_head = Head(None)
        self._kept_head: dict[str, Array] = {}

    def with_teacher(self, inputs: Inputs) -> Inputs:
        if self._teacher is None:
            return inputs
        with self._teacher.evaluating() as forward:
            read = forward(inputs)
        if self._teacher.run.framework == "torch" and self._teacher.run.stages > 1:
            # A step holds the results of all its micro-batches at once, so they share one copy of the head.
            self._kept_head = self._kept_head or {name: read[name] for name in ("weight", "bias")}
        return inputs | {"teacher": read | self._kept_head}

    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        readout = partial(self._terms_by_chunks, inputs["targets"], inputs.get("teacher"))
        result, balance = model(
            input_ids=inputs["input_ids"], segment_ids=inputs["segment_ids"], readout=readout, return_balance_loss=True
        )
        terms = {name: (values, result["masks"][name]) for name, values in result["values"].items()}
        return self._sum_terms(terms | {"loss": result["values"]["loss"]}, result["masks"]["loss"], balance)

    def _read_teacher(self, teacher: Module, inputs: Inputs) -> Any:
        def readout(hidden: Array, head: Head) -> dict[str, Array]:
            self._teacher_head = replace(head, weight=None, bias=None)  # Its numbers must not become JAX arrays.
            return {"hidden": hidden, "weight": head.weight, "bias": head.bias}

        return teacher(input_ids=inputs["input_ids"], segment_ids=inputs["segment_ids"], readout=readout)

    def _terms_by_chunks(self, targets: Array, teacher: Any, hidden: Array, head: Head) -> dict[str, dict[str, Array]]:
        """By each term's name, its "values" and its "masks", for the tokens that are computed."""
        xp = namespace(hidden)
        names: list[str] = []

        def one_chunk(_: Any, hidden: Array, targets: Array, teacher_hidden: Array | None) -> Array:
            outputs = Outputs(logits=head.logits(hidden))
            if teacher_hidden is not None:
                teacher_head = replace(self._teacher_head, weight=teacher["weight"], bias=teacher["bias"])
                # Either table may have been padded beyond the tokenizer's ids.
                vocab = min(head.weight.shape[0], teacher_head.weight.shape[0])
                teacher_logits = teacher_head.logits(teacher_hidden)[..., :vocab]
                outputs = Outputs(logits=outputs.logits[..., :vocab], teacher_logits=teacher_logits)

            terms = self.objective.compute_loss(outputs, {"targets": targets})
            names[:] = terms
            columns = []
            for term in terms.values():
                values, mask = term if isinstance(term, tuple) else (term, targets >= 0)
                columns += [widen(values), xp.astype(mask, widen(values).dtype)]
            return xp.stack(columns, axis=-1)

        per_token: list[Any] = [hidden, targets, None if teacher is None else teacher["hidden"]]
        if framework_of(hidden) == "torch":
            per_token = _only_targets(targets, per_token)
        chunk_logits = _CPU_CHUNK_LOGITS if xp.device_kind(hidden) == "cpu" else _ACCELERATOR_CHUNK_LOGITS
        sequences, length = per_token[0].shape[:2]
        chunk_length = min(length, max(1, chunk_logits // (sequences * head.weight.shape[0])))
        table = by_slices(one_chunk, chunk_length, *per_token)
        return {
            "values": {name: table[..., 2 * index] for index, name in enumerate(names)},
            "masks": {name: table[..., 2 * index + 1] > 0 for index, name in enumerate(names)},
        }


def _only_targets(targets: Array, per_token: list[Any]) -> list[Any]:
    """The tokens that have a target, as one sequence. There is at least one, so that every rank has a gradient."""
    xp = namespace(targets)
    count = max(1, xp.host_value(lambda ids: xp.sum(ids >= 0), targets))
    order = xp.argsort(xp.astype(xp.reshape(targets, (-1,)) < 0, xp.int32), stable=True)[:count]
    return [None if x is None else xp.reshape(x, (-1, *x.shape[2:]))[order][None] for x in per_token]
