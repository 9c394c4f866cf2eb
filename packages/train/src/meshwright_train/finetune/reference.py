"""The reference's log-probabilities. They are computed before the first step, and kept in the run's folder."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import safetensors.numpy

from meshwright.arrays import Array
from meshwright.errors import PluginError
from meshwright_train.finetune.data.examples import ExampleBatch
from meshwright_train.finetune.objectives import Objective

# No log-probability is positive, so this marks one that has not been computed.
_MISSING = 1.0
# Beside the tables in the file: the run that they belong to, and how many batches they cover.
_RUN_KEY = "run"
_BATCHES_KEY = "batches"
_SECONDS_BETWEEN_LOGS = 10
_log = logging.getLogger("meshwright.train")


class ReferenceLogProbs:
    """A table of (examples, answers) for each of a run's datasets. Call it with a batch for that batch's part.

    Args:
        identity: All that decides the run's result.

    Attributes:
        batch_count: How many batches `fill` was given.
        is_new: Whether it holds values that the run's folder does not.
    """

    def __init__(self, identity: Mapping[str, Any]) -> None:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()
        self._run = np.frombuffer(digest, np.uint8)
        self._tables: dict[str, Array] = {}
        self.batch_count = 0
        self.is_new = False

    def __call__(self, batch: ExampleBatch) -> Array:
        if not self._has(batch):
            raise PluginError("The objective asks the reference for examples that it did not ask for before step 1.")
        return self._tables[batch.source.name][batch.indices]

    def fill(
        self,
        objective: Objective,
        batches: Iterable[ExampleBatch],
        count: int,
        compute: Callable[[ExampleBatch], Array],
    ) -> None:
        """Compute all that the objective will ask of the reference for these batches, and that is still missing.

        They are the batches that the run will take, so at step 1 the model's values are rounded just as these are.

        Args:
            objective: Its `annotate` is called with each batch.
            batches: Those of the first epoch, as far as the run goes, and the held-out ones.
            count: How many they are.
            compute: Gives the reference's log-probabilities for a batch.
        """
        _log.info("Computing the reference's log-probabilities, for %d batches", count)
        recorder = _Recorder(self, compute)
        logged_at = time.monotonic()
        for number, batch in enumerate(batches, 1):
            objective.annotate(batch, recorder)
            if time.monotonic() - logged_at > _SECONDS_BETWEEN_LOGS:
                _log.info("Reference: %d of %d batches", number, count)
                logged_at = time.monotonic()
        self.batch_count = count
        self.is_new = True

    def to_bytes(self) -> bytes:
        """The content of its file."""
        return safetensors.numpy.save(self._tables | {_RUN_KEY: self._run, _BATCHES_KEY: np.array([self.batch_count])})

    def restore(self, content: bytes) -> None:
        """Take the values of a file. One that is damaged, or is another run's, is passed over."""
        with suppress(safetensors.SafetensorError, KeyError):
            tables = safetensors.numpy.load(content)
            if np.array_equal(tables.pop(_RUN_KEY), self._run):
                self.batch_count = int(tables.pop(_BATCHES_KEY)[0])
                self._tables = {name: table.copy() for name, table in tables.items()}

    def _has(self, batch: ExampleBatch) -> bool:
        table = self._tables.get(batch.source.name)
        return table is not None and not (table[batch.indices] == _MISSING).any()

    def _put(self, batch: ExampleBatch, log_probs: Array) -> None:
        if batch.source.name not in self._tables:
            self._tables[batch.source.name] = np.full((len(batch.source), log_probs.shape[1]), _MISSING)
        self._tables[batch.source.name][batch.indices] = log_probs


class _Recorder:
    """An `Inference` that computes and keeps what is asked of the reference. What is made of its answers is dropped."""

    def __init__(self, kept: ReferenceLogProbs, compute: Callable[[ExampleBatch], Array]) -> None:
        self._kept = kept
        self._compute = compute

    def policy(self, batch: ExampleBatch) -> Array:
        return np.zeros((len(batch), len(batch.examples[0].answers)))

    def reference(self, batch: ExampleBatch) -> Array:
        if not self._kept._has(batch):
            self._kept._put(batch, self._compute(batch))
        return self._kept(batch)
