"""A step of online training: sample and score a batch's answers, unless they are reused, and update."""

import json
import logging
import time
from dataclasses import dataclass
from typing import Any

from meshwright_train.extensions import Log
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.data.selection import ROLLOUTS_FILE
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.online.prompts import Prompt
from meshwright_train.finetune.online.task import Experience, RolloutTask
from meshwright_train.finetune.rewards.functions import TrainerState
from meshwright_train.finetune.stepping import FineTuningStep, steps_per_epoch
from meshwright_train.values import Values

# The key in a run's progress of the samples that still have updates to come.
_EXPERIENCE = "experience"
# The name among a step's values of the samples that go to the file.
_SHOWN = "_rollouts"
# After so many prompts in a row whose answers all had the same reward, the run warns.
_PROMPTS_BEFORE_WARNING = 64
_log = logging.getLogger("meshwright.train")


class RolloutStep(FineTuningStep):
    """Its `tokens` count the sampled tokens, and its `seconds` include the sampling and the rewards."""

    def __init__(self, engine: Engine, rows: Epochs[Any]) -> None:
        super().__init__(engine, rows)
        assert isinstance(engine.task, RolloutTask)
        self._task = engine.task
        self._updates = engine.task.objective.updates
        self._prompts: list[Prompt] = []
        self._prompts_without_signal = 0
        self.finished(0)

    @property
    def runs_ahead(self) -> bool:
        """The next step's samples need this one's weights."""
        return False

    def next_batch(self, finished_steps: int) -> list[Prompt]:
        self._step = finished_steps + 1
        if not self._prompts or finished_steps % self._updates == 0:
            self._prompts = super().next_batch(finished_steps)
        return self._prompts

    def finished(self, steps: int) -> None:
        self._task.state = TrainerState(steps, self.steps, steps / steps_per_epoch(self.engine.plan, self._rows))

    def __call__(self, batch: list[Prompt]) -> dict[str, Any]:
        start_time = time.perf_counter()
        shown = []
        if _EXPERIENCE in self.progress:
            experience = Experience.from_bytes(self.progress[_EXPERIENCE], batch)
        else:
            collected = self._task.collect(batch, self._step)
            rollouts = collected.rollouts(self.engine.plan.generate.max_new_tokens)
            experience = self._task.experience(rollouts, collected.metrics(), self.engine.plan)
            shown = collected.shown()
            self._watch_signal(experience)

        values = self._train(experience) | experience.metrics
        if self._step % self._updates:
            self.progress[_EXPERIENCE] = experience.to_bytes()
        else:
            self.progress.pop(_EXPERIENCE, None)
            self.progress["rows_taken"] += len(batch)
        self.finished(self._step)
        return values | {"seconds": time.perf_counter() - start_time, _SHOWN: json.dumps(shown)}

    def _watch_signal(self, experience: Experience) -> None:
        before = self._prompts_without_signal
        has_signal = experience.metrics["equal_groups"] < 1 and experience.is_trained.any()
        self._prompts_without_signal = 0 if has_signal else before + len(experience)
        if before < _PROMPTS_BEFORE_WARNING <= self._prompts_without_signal:
            _log.warning(
                "The last %d prompts taught nothing: each one's answers had equal rewards, or were all masked. %s has "
                "some. Try a reward that gives partial credit, or a higher generate.max_new_tokens.",
                self._prompts_without_signal,
                ROLLOUTS_FILE,
            )


@dataclass(eq=False)
class RolloutLog(Log):
    """Writes a few of each step's samples, a line for each."""

    name = "rollouts"
    file: str = ROLLOUTS_FILE

    def read(self, values: Values) -> None:
        for line in json.loads(values.get(_SHOWN, "[]")):
            self.write({"step": values.step} | line)
