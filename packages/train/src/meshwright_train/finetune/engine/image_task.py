"""The task of an objective on texts that have images. Each process prepares only the images of its own sequences."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from meshwright import MeshwrightError, Run
from meshwright.arrays import Array
from meshwright.modules import Module
from meshwright.runtime.starting import current_run
from meshwright_layers.generation.images import ImageProcessing
from meshwright_train.finetune.engine.micro_batches import IMAGES
from meshwright_train.finetune.engine.tasks import Inputs, TokenTask
from meshwright_train.finetune.objectives import Objective
from meshwright_train.step.batches import LocalSums


class ImageTask(TokenTask):
    """A thread prepares a step's pixels while the model computes. The device holds those of one micro-batch at a time.

    Args:
        objective: One on the log-probabilities of texts.
        processing: The processor that gave the documents their tokens.
    """

    def __init__(self, objective: Objective, processing: ImageProcessing) -> None:
        super().__init__(objective)
        self._processing = processing
        self._thread = ThreadPoolExecutor(1, "images")

    def place(self, inputs: Inputs, run: Run) -> Inputs:
        if IMAGES not in inputs:
            return super().place(inputs, run)
        placed = super().place({name: array for name, array in inputs.items() if name != IMAGES}, run)
        share = len(inputs[IMAGES]) // run.batch_shards
        own = slice(run.token_shard * share, (run.token_shard + 1) * share)
        images = inputs[IMAGES][own]
        if any(images):
            placed[IMAGES] = self._thread.submit(self._arguments, inputs["input_ids"][own], images)
        return placed

    def loss(self, model: Module, inputs: Inputs) -> dict[str, LocalSums]:
        if IMAGES not in inputs:
            return super().loss(model, inputs)
        pending: Future[dict[str, Any]] = inputs[IMAGES]
        tokens = {name: array for name, array in inputs.items() if name != IMAGES}
        return super().loss(model, tokens | current_run("torch").replicate(pending.result()))

    def _arguments(self, input_ids: Array, images: Array) -> dict[str, Any]:
        """The model's arguments for some sequences' images, on the host."""
        rows = [row for row, document in enumerate(images) if document is not None]
        documents = images[rows]
        processed = self._processing(
            [document.prompts[-1].text for document in documents],
            [document.decode() for document in documents],
            "; ".join(dict.fromkeys(document.where for document in documents)),
        )
        for row, ids in zip(rows, processed.input_ids, strict=True):
            if not np.array_equal(ids, input_ids[row, : len(ids)]):
                raise MeshwrightError(
                    f"{images[row].where}: in a batch, the model's processor gives this row other tokens than alone. "
                    "Set data.micro_batch_size = 1."
                )

        arguments = dict(processed.pixels)
        for name, prompts in processed.by_token.items():
            values = np.zeros(input_ids.shape, prompts[0].dtype)
            for row, prompt in zip(rows, prompts, strict=True):
                values[row, : len(prompt)] = prompt
            arguments[name] = values
        return arguments
