"""The scores that a reward model or a classifier gives to tokenized texts."""

from collections.abc import Sequence

import numpy as np

from meshwright import MeshwrightError, Plan
from meshwright.arrays import Array
from meshwright.runtime.heartbeats import heartbeat
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.examples import Examples, TokenizedExample
from meshwright_train.finetune.engine.example_packing import Packing
from meshwright_train.finetune.engine.example_task import ExampleTask

_DEFAULT_SIZES = {"seq_len": 512, "micro_batch_size": 2}


class Scorer:
    """Call it with token ids for their scores, (texts, labels). Every process must make the same calls.

    Args:
        pretrained: A model with a score head. It is loaded if that is still to do.
        plan: Its [data] may give the size of a micro-batch.
    """

    def __init__(self, pretrained: Pretrained, plan: Plan) -> None:
        model = pretrained.model if pretrained.is_loaded else pretrained.load()
        self._fixed_rotary_length = pretrained.fixed_rotary_length
        plan = plan.replace({f"data.{key}": getattr(plan.data, key) or size for key, size in _DEFAULT_SIZES.items()})

        def task(*, packs: bool) -> ExampleTask:
            packing = Packing(0, packs, shares_prefix=False, scores=True, skipped_end=pretrained.scoring_pad_id)
            return ExampleTask(plan.objective, model, packing)

        self._together = task(packs=not pretrained.cannot_pack()), plan
        self._alone = task(packs=False), plan.replace({"data.micro_batch_size": 1})

    def __call__(self, sequences: Sequence[Sequence[int]]) -> Array:
        longest = max(map(len, sequences))
        # Where the rotary frequencies follow the length, a text must be alone.
        task, plan = self._alone if longest > self._fixed_rotary_length else self._together
        documents = (Document(np.array(tokens, np.int32), np.zeros(len(tokens), bool)) for tokens in sequences)
        examples = [TokenizedExample(((document,),)) for document in documents]
        scores = task.outputs(Examples(examples, "scored", longest).batch(range(len(examples))), plan)
        if not np.isfinite(scores).all():
            raise MeshwrightError('The scores are not finite. Check the weights, or try precision.name = "32-true".')
        heartbeat()
        return scores[:, 0]
