"""Loads a job's model and the others that its objective needs, in the order that holds fewest in memory at once."""

import gc
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from meshwright import UsageError
from meshwright.modules import Module
from meshwright.runtime.starting import current_run
from meshwright_layers import Pretrained
from meshwright_layers.generation import check_caches
from meshwright_train.finetune import defaults
from meshwright_train.finetune.data.examples import ExampleBatch
from meshwright_train.finetune.engine.example_packing import Packing
from meshwright_train.finetune.engine.example_task import ExampleTask
from meshwright_train.finetune.engine.image_task import ImageTask
from meshwright_train.finetune.engine.logits_task import LogitsTask
from meshwright_train.finetune.engine.tasks import Task, TokenTask
from meshwright_train.finetune.job import Job
from meshwright_train.finetune.objectives import ReferenceObjective
from meshwright_train.finetune.online.collector import Collector
from meshwright_train.finetune.online.task import RolloutTask
from meshwright_train.finetune.reference import ReferenceLogProbs
from meshwright_train.finetune.rewards.scoring import Rewards


def load(job: Job, reference: ReferenceLogProbs, steps: int = 0) -> tuple[Module, Task]:
    """The job's model as the run begins with it, and its task. Every process must call it.

    Args:
        job: Its model has no weights yet.
        reference: It is given what it lacks, if the objective has a reference.
        steps: How many steps the run is to take.
    """
    objective = job.plan.objective
    if objective.example == "prompt":
        return _load_with_rewards(job, trains=steps > 0)
    if objective.output == "logits":
        return _load_with_teacher(job)
    if job.image_encoder is not None:
        return job.pretrained.load(), ImageTask(objective, job.image_encoder.processing)
    if objective.example == "text":
        return job.pretrained.load(), TokenTask(objective)
    if not isinstance(objective, ReferenceObjective):
        model = job.pretrained.load()
        return model, ExampleTask(objective, model, _packing(job, job.pretrained))

    batch_counts = {key: math.ceil(len(rows) / job.plan.data.batch_size) for key, rows in job.rows.items()}
    if "train" in batch_counts:
        batch_counts["train"] = min(steps, batch_counts["train"])

    def fill_reference(task: ExampleTask) -> None:
        compute = partial(task.outputs, plan=job.plan)
        reference.fill(objective, _first_batches(job, batch_counts), sum(batch_counts.values()), compute)

    is_missing = reference.batch_count < sum(batch_counts.values())
    other = job.open_reference() if is_missing else None
    if other is not None:
        fill_reference(ExampleTask(objective, other.load(), _packing(job, other)))
        is_missing = False
        del other
        gc.collect()

    model = job.pretrained.load()
    task = ExampleTask(objective, model, _packing(job, job.pretrained), reference)
    if is_missing:
        fill_reference(task)
    return model, task


def _load_with_teacher(job: Job) -> tuple[Module, Task]:
    for role, pretrained in (("the model", job.pretrained), ("objective.teacher", job.teacher)):
        if pretrained is not None and (reason := pretrained.cannot_read_out()):
            raise UsageError(f"{job.plan.objective.name} cannot take the logits of {role}, because {reason}.")
    teacher = None if job.teacher is None else job.teacher.load()
    return job.pretrained.load(), LogitsTask(job.plan.objective, teacher)


def _load_with_rewards(job: Job, *, trains: bool) -> tuple[Module, Task]:
    """The rewards come first, since a mistake in one is found in a moment."""
    plan = job.plan
    check_caches(job.pretrained, plan.generate, has_texts=True, has_images=False)
    corpora: list[Any] = [corpus for dataset in job.datasets.values() for corpus in dataset.corpora]
    columns = dict.fromkeys(column for corpus in corpora for column in corpus.columns)
    rewards = Rewards(plan, current_run(job.pretrained.framework), columns, job.reward_models)
    model = job.pretrained.load()
    collector = Collector(job.pretrained, plan, rewards, defaults.longest_prompt(plan, corpora))
    packing = replace(_packing(job, job.pretrained), fine_lengths=True)
    return model, RolloutTask(plan, model, packing, collector, trains=trains)


def _packing(job: Job, pretrained: Pretrained) -> Packing:
    packs = job.packs and not pretrained.cannot_pack()
    # A template may also make several documents of one answer, but that is too rare to pay for the branches.
    has_several_answers = job.plan.objective.example in ("preference", "prompt")
    shares_prefix = packs and has_several_answers and not pretrained.cannot_share_prefix(job.longest_document)
    scores = job.plan.objective.output == "scores"
    return Packing(job.pad_id, packs, shares_prefix, scores, pretrained.scoring_pad_id)


def _first_batches(job: Job, batch_counts: dict[str, int]) -> Iterator[ExampleBatch]:
    for key, count in batch_counts.items():
        yield from itertools.islice(job.rows[key].epoch(0, job.plan.data.batch_size), count)
