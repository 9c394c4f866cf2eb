"""A model's answers to questions: a language model's replies, a classifier's labels, or a reward model's scores."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright import Plan
from meshwright.arrays import Array
from meshwright_layers import Pretrained
from meshwright_layers.generation import Request, check_caches, in_order, sample
from meshwright_train.finetune.data import thinking
from meshwright_train.finetune.metrics import Prediction
from meshwright_train.finetune.objectives.arithmetic import log_softmax
from meshwright_train.finetune.prediction.questions import Question, Questioner, split_reasoning
from meshwright_train.finetune.prediction.scorer import Scorer

#: A line of `predict`'s output.
Line = dict[str, Any]

_SCORED_AT_ONCE = 128


@dataclass
class Census:
    """What must be known of the questions before the first is answered.

    Attributes:
        rows: How many there are.
        with_images: How many of them have images.
        longest: The most tokens of one that has none.
    """

    rows: int = 0
    with_images: int = 0
    longest: int = 0

    @staticmethod
    def of(questions: Iterable[Question]) -> "Census":
        census = Census()
        for question in questions:
            census.add(question)
        return census

    def add(self, question: Question) -> None:
        self.rows += 1
        if question.image_chat is None:
            self.longest = max(self.longest, *map(len, question.sequences))
        else:
            self.with_images += 1


def check_settings(pretrained: Pretrained, plan: Plan, census: Census) -> None:
    """Refuse keys that the model cannot serve for these questions. It reads no weights."""
    if pretrained.labels is None:
        has_texts = census.rows > census.with_images
        check_caches(pretrained, plan.generate, has_texts=has_texts, has_images=census.with_images > 0)


def answer(
    pretrained: Pretrained,
    plan: Plan,
    questioner: Questioner,
    questions: Iterable[Question],
    census: Census,
    first_row: int = 0,
) -> Iterator[Line]:
    """A line for each question, in their order. Every process must call it.

    Args:
        pretrained: The model. It is loaded if that is still to do.
        plan: Its [generate] says how to sample.
        questioner: It made the questions.
        questions: Those to answer, which are read only a little ahead.
        census: That of the whole file, so that a resumed run has the same cache.
        first_row: The number in that file of the first question, which seeds its draws.
    """
    if pretrained.labels is not None:
        yield from _scored(pretrained, plan, iter(questions))
        return
    asked: deque[Question] = deque()

    def requests() -> Iterator[Request]:
        for row, question in enumerate(questions, first_row + 1):
            asked.append(question)
            image_chat = question.image_chat
            arguments = None if image_chat is None else questioner.with_images(image_chat, question.where)[1]
            yield Request(question.sequences[0], row, arguments)

    deltas = sample(
        pretrained, requests(), plan.generate, count=census.rows - census.with_images, longest=census.longest
    )
    for reply in in_order(deltas):
        question = asked.popleft()
        opened_tags = thinking.Tags(*question.opened_tags) if question.opened_tags else None
        reasoning, text = split_reasoning(reply.text, opened_tags, is_whole=reply.finish == "stop")
        details = {"reasoning": reasoning} if reasoning else {}
        yield _line(question, text, **details, finish=reply.finish)


def prediction_of(line: Line) -> Prediction:
    """What a metric is given of a line."""
    return Prediction(line["prompt"], str(line["answer"]), line.get("expected"), is_class="score" in line)


def _line(question: Question, answer: Any, **details: Any) -> Line:
    return {"prompt": question.shown["prompt"], "answer": answer} | question.shown | details


def _scored(pretrained: Pretrained, plan: Plan, questions: Iterator[Question]) -> Iterator[Line]:
    labels = pretrained.labels
    assert labels is not None
    scorer = Scorer(pretrained, plan)
    while batch := list(itertools.islice(questions, _SCORED_AT_ONCE)):
        scores = iter(scorer([tokens for question in batch for tokens in question.sequences]))
        for question in batch:
            yield _scored_line(question, labels, [next(scores) for _ in question.sequences])


def _scored_line(question: Question, labels: tuple[str, ...], scores: list[Array]) -> Line:
    if len(labels) > 1:
        best = int(scores[0].argmax())
        return _line(question, labels[best], score=float(np.exp(log_softmax(scores[0])[best])))
    rewards = [float(score[0]) for score in scores]
    if len(rewards) == 1:
        return _line(question, rewards[0], score=rewards[0])
    preferred = "chosen" if rewards[0] > rewards[1] else "rejected"
    return _line(question, preferred, score=rewards[0], rejected_score=rewards[1])
