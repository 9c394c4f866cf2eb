"""Samples a group of answers for each prompt, on the weights that train, and has the rewards score them."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from meshwright import Plan
from meshwright_layers import Pretrained
from meshwright_layers.generation import Answer, Request, in_order, sample
from meshwright_train.finetune.data import thinking
from meshwright_train.finetune.metrics import Prediction
from meshwright_train.finetune.objectives.online import Rollouts, have_equal_rewards
from meshwright_train.finetune.online.prompts import Prompt
from meshwright_train.finetune.prediction.questions import split_reasoning
from meshwright_train.finetune.rewards.functions import Sample, TrainerState
from meshwright_train.finetune.rewards.scoring import Rewards

# Of so many groups in each step, the best and the worst answer are kept.
_SHOWN_GROUPS = 2


@dataclass(frozen=True)
class ScoredAnswer:
    """A sampled answer.

    Attributes:
        answer: What the sampler gave.
        text: What the rewards were given.
        rewards: Each one's score, by its label. It is None where one does not apply.
        reward: Their weighted sum, or NaN if none applies.
        extras: What the reward functions have logged about it.
    """

    answer: Answer
    text: str
    rewards: dict[str, float | None]
    reward: float
    extras: dict[str, str]


@dataclass(frozen=True)
class Collected:
    """Some prompts, a group of answers for each, and the numbers that the reward functions have logged."""

    prompts: list[Prompt]
    groups: list[list[ScoredAnswer]]
    logged: dict[str, list[float]]

    def __add__(self, other: "Collected") -> "Collected":
        logged = {name: self.logged.get(name, []) + other.logged.get(name, []) for name in self.logged | other.logged}
        return Collected(self.prompts + other.prompts, self.groups + other.groups, logged)

    def rollouts(self, max_length: int) -> Rollouts:
        lengths = np.array([[len(scored.answer.tokens) for scored in group] for group in self.groups])
        is_token = np.arange(lengths.max()) < lengths[..., None]
        answers = [scored.answer for group in self.groups for scored in group]
        tokens = np.zeros(is_token.shape, np.int32)
        tokens[is_token] = np.concatenate([answer.tokens for answer in answers])
        log_probs = np.zeros(is_token.shape)
        log_probs[is_token] = np.concatenate([answer.log_probs for answer in answers])
        is_cut = np.reshape([answer.finish != "stop" for answer in answers], lengths.shape)
        prompts = [prompt.tokens for prompt in self.prompts]
        return Rollouts(prompts, tokens, lengths, log_probs, is_cut, self._rewards(), max_length)

    def metrics(self) -> dict[str, float]:
        """What the log has of these answers."""
        answers = [scored for group in self.groups for scored in group]
        rewards = [scored.reward for scored in answers if not math.isnan(scored.reward)]
        metrics = {"reward": _mean(rewards), "reward_std": statistics.stdev(rewards) if len(rewards) > 1 else math.nan}
        if len(self.groups[0]) > 1:
            metrics["equal_groups"] = float(have_equal_rewards(self._rewards()).mean())
        for label in answers[0].rewards:
            metrics[f"rewards/{label}"] = _mean(scored.rewards[label] for scored in answers)
        metrics["answer_length"] = _mean(len(scored.answer.tokens) for scored in answers)
        metrics["truncated"] = _mean(scored.answer.finish != "stop" for scored in answers)
        metrics["entropy"] = _mean(entropy for scored in answers for entropy in scored.answer.entropies)
        return metrics | {f"logged/{name}": _mean(values) for name, values in self.logged.items()}

    def shown(self) -> list[dict[str, Any]]:
        """A few answers as JSON values, from groups whose rewards differ if there are any."""
        rewards = self._rewards()
        lines = []
        for index in np.argsort(have_equal_rewards(rewards), kind="stable")[:_SHOWN_GROUPS]:
            prompt = self.prompts[index]
            best_first = np.argsort(-rewards[index], kind="stable")
            for scored in (self.groups[index][best_first[0]], self.groups[index][best_first[-1]]):
                line = {"row": prompt.where, **prompt.shown, "answer": scored.text, "finish": scored.answer.finish}
                line |= {"reward": scored.reward, "rewards": scored.rewards}
                lines.append(line | {"extra": scored.extras} if scored.extras else line)
        return lines

    def _rewards(self) -> Any:
        return np.array([[scored.reward for scored in group] for group in self.groups])


class Collector:
    """Samples with the plan's [generate], whose temperature is 1 here unless it is set.

    Args:
        pretrained: The model that trains.
        plan: It has an online objective.
        rewards: Scores the answers.
        longest_prompt: That of all the data, so that JAX compiles the same programs for every step.
    """

    def __init__(self, pretrained: Pretrained, plan: Plan, rewards: Rewards, longest_prompt: int) -> None:
        self.options = plan.generate.model_copy(update={"temperature": plan.generate.temperature or 1.0})
        self._pretrained = pretrained
        self._rewards = rewards
        self._longest_prompt = longest_prompt

    def collect(self, prompts: list[Prompt], samples: int, occasion: str, state: TrainerState) -> Collected:
        """Every process must make the same call.

        Args:
            prompts: What to answer.
            samples: How many answers each gets.
            occasion: With the plan's seed and a prompt's tokens, it decides the draws.
            state: How far the run is.
        """
        deltas = sample(
            self._pretrained,
            _requests(prompts, samples, occasion),
            self.options,
            count=len(prompts) * samples,
            longest=self._longest_prompt,
            group_size=samples,
            log_probs=True,
        )
        answers = list(in_order(deltas))
        to_score = [self._sample_of(prompts[index // samples], answer) for index, answer in enumerate(answers)]
        places = [prompt.where for prompt in prompts]
        scores = self._rewards.score(list(zip(places, _in_groups(to_score, samples), strict=True)), state)

        all_extras = {name: texts for each in scores.values() for name, texts in each.extras.items()}
        scored = []
        for index, answer in enumerate(answers):
            rewards = {label: each.values[index] for label, each in scores.items()}
            terms = [self._rewards.weights[label] * value for label, value in rewards.items() if value is not None]
            extras = {name: texts[index] for name, texts in all_extras.items() if index < len(texts)}
            total = math.fsum(terms) if terms else math.nan
            scored.append(ScoredAnswer(answer, to_score[index].text, rewards, total, extras))
        logged = {name: values for each in scores.values() for name, values in each.metrics.items()}
        return Collected(prompts, _in_groups(scored, samples), logged)

    def _sample_of(self, prompt: Prompt, answer: Answer) -> Sample:
        text = self._pretrained.tokenizer.decode(answer.tokens, skip_special_tokens=True)
        for stop in self.options.stop:
            text = text.partition(stop)[0]
        opened_tags = thinking.Tags(*prompt.opened_tags) if prompt.opened_tags else None
        _, reply = split_reasoning(answer.text, opened_tags, is_whole=answer.finish == "stop")
        prediction = Prediction(prompt.shown["prompt"], reply, prompt.shown.get("expected"))
        return Sample(prompt.given, text, answer.tokens, prompt.columns, prediction)


def _requests(prompts: Sequence[Prompt], samples: int, occasion: str) -> Iterator[Request]:
    """A prompt that the batch has twice gets other answers the second time."""
    counts = Counter[bytes]()
    for prompt in prompts:
        tokens = prompt.tokens.tolist()
        for _ in range(samples):
            counts[prompt.tokens.tobytes()] += 1
            yield Request(tokens, f"{counts[prompt.tokens.tobytes()]} of {occasion}")


def _in_groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def _mean(values: Iterable[float | None]) -> float:
    """Of those that are not None. NaN if there are none."""
    numbers = [value for value in values if value is not None]
    return statistics.fmean(numbers) if numbers else math.nan
