"""The task metrics of a training run, on the model's answers to a sample of the held-out rows."""

import heapq
import math
from functools import partial
from typing import Any

from meshwright import Run, UsageError
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data.records import Notes
from meshwright_train.finetune.job import Job
from meshwright_train.finetune.metrics.scoreboard import Scoreboard, load_metric
from meshwright_train.finetune.prediction.answering import Census, Line, answer, check_settings, prediction_of
from meshwright_train.finetune.prediction.questions import Question, Questioner
from meshwright_train.finetune.sources import records_to_answer

# So many rows are kept with their answers before and after training.
_SAMPLES = 8
_LONGEST_SAMPLE_TEXT = 2000


class HeldOutAnswers:
    """Answers the rows as `predict` would. It checks them and the metrics at once, before the weights are loaded.

    Attributes:
        names: Those of the last evaluation's results.
        first_answers: The first few answers of the last evaluation.
    """

    def __init__(self, job: Job, run: Run) -> None:
        plan = job.plan
        self._job = job
        self._run = run
        self._metrics = [load_metric(name) for name in plan.metrics.names]
        self._questioner = Questioner(job.pretrained, plan, job.chat_template)
        held_out = job.datasets["eval"].places() if plan.data.eval is None else None
        # A file may be sorted by its labels.
        random = generator(0, "rows for metrics")
        records = heapq.nsmallest(
            plan.metrics.rows, records_to_answer(plan, Notes(), held_out), lambda _: random.random()
        )
        self._questions = [question for question in map(self._questioner.ask, records) if "expected" in question.shown]
        if not self._questions:
            raise UsageError(
                "metrics.names needs held-out rows with a prompt and a reply, and these have none. Remove it."
            )
        check_settings(job.pretrained, plan, Census.of(self._questions))
        self.names: list[str] = []
        self.first_answers: list[str] = []

    def __len__(self) -> int:
        return len(self._questions)

    def evaluate(self) -> dict[str, float]:
        """The metrics' numbers, for the model as it is now. Every process must call it."""
        lines = self._answer(self._questions)
        results = self._run.on_rank_zero(partial(self._score, lines))
        self.names = list(results)
        self.first_answers = [_shortened(line["answer"]) for line in lines[:_SAMPLES]]
        return results

    def samples(self, answers_before: list[str]) -> list[dict[str, str]]:
        """A few rows, each with its answers before training and now. Every process must call it."""
        samples = []
        for index, line in enumerate(self._answer(self._questions[:_SAMPLES])):
            prompt = line["prompt"] if isinstance(line["prompt"], str) else line["prompt"][-1]["content"]
            sample = {"prompt": prompt, "expected": line["expected"], "answer": line["answer"]}
            if index < len(answers_before):
                sample["answer_before"] = answers_before[index]
            samples.append({key: _shortened(value) for key, value in sample.items()})
        return samples

    def _answer(self, questions: list[Question]) -> list[Line]:
        return list(answer(self._job.pretrained, self._job.plan, self._questioner, questions, Census.of(questions)))

    def _score(self, lines: list[Line]) -> dict[str, float]:
        scoreboard = Scoreboard(self._metrics)
        for question, line in zip(self._questions, lines, strict=True):
            scoreboard.add(prediction_of(line), question.where)
        numbers = {name: value for name, value in scoreboard.results().items() if isinstance(value, int | float)}
        return {name: float(value) for name, value in numbers.items() if math.isfinite(value)}


def _shortened(value: Any) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_SAMPLE_TEXT else f"{text[:_LONGEST_SAMPLE_TEXT]}..."
