"""Chooses the objective that the data suggest, and the labels of a model that scores."""

import itertools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from meshwright import Plan, UsageError
from meshwright.errors import PluginError, listing, suggest
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.corpus import Corpus
from meshwright_train.finetune.data.matching import suggested_kind
from meshwright_train.finetune.data.reading import Reader
from meshwright_train.finetune.data.records import ANSWER_LABELS, escape_controls
from meshwright_train.finetune.data.row_formats import KIND_NAMES, row_format_of
from meshwright_train.finetune.objectives import Objective, ReferenceObjective, TeacherObjective
from meshwright_train.finetune.objectives.online import OnlineObjective

_USUAL_OBJECTIVES = {"text": "sft", "preference": "dpo", "labelled_answer": "kto", "labelled_text": "classify"}
_REWARD_LABELS = ("reward",)
_log = logging.getLogger("meshwright.train")


def with_objective(
    plan: Plan,
    readers: list[Reader],
    stored_labels: Callable[[], Sequence[str] | None],
    trained_with: Mapping[str, Any] | None = None,
) -> Plan:
    """The plan with the objective that its data suggest, unless it names one.

    Args:
        plan: The user's plan.
        readers: Those of the data that decide.
        stored_labels: Gives the labels that the model has, if it scores. It is called only if that matters.
        trained_with: The [objective] of the model's own run. It is taken if it suits the data, unless they are texts,
            whose perplexity is wanted whatever trained the model.
    """
    if "name" in plan.objective.model_fields_set:
        _check_declarations(plan.objective)
        return plan

    inherited = plan if trained_with is None else plan.replace({"objective": trained_with})
    if isinstance(inherited.objective, OnlineObjective):
        if not any(reward.is_function for reward in inherited.objective.rewards):
            return inherited
        _log.info("The run's rewards are code, which is only run if a plan names it. For the reward, give its plan.")
        inherited = plan
    preferred = None if inherited.objective.example == "text" else inherited.objective.example
    mapped_format = row_format_of(readers[0].source.columns)
    if mapped_format is None:
        example = suggested_kind(itertools.chain.from_iterable(map(Reader.raw_examples, readers)), preferred)
    else:
        example = mapped_format.example
    if example == preferred:
        return inherited

    name = _USUAL_OBJECTIVES[example]
    if example == "preference" and stored_labels() is not None:
        name = "reward"
    # A text with a label may as well be meant as a prompt with its completion, so reading it as a text asks.
    if example == "labelled_text" and mapped_format is None and stored_labels() is None:
        name = "sft"
    if name != "sft":
        _log.info("Each row is %s, so the objective is %s. objective.name sets another.", KIND_NAMES[example], name)
    return plan.replace({"objective.name": name})


def check_rewards(plan: Plan) -> None:
    """Refuse the plan of an online objective that could learn nothing."""
    objective = plan.objective
    if not isinstance(objective, OnlineObjective):
        return
    if not any(reward.weight for reward in objective.rewards):
        raise UsageError(
            f"{objective.name} needs a reward whose weight is not 0. Name one in objective.rewards: a metric such as "
            "final_number, or a function as file.py:name."
        )
    if plan.generate.temperature == 0 or plan.generate.top_k == 1:
        raise UsageError(
            f"Greedy decoding gives a prompt's samples one answer, and {objective.name} learns from their differences. "
            "Raise generate.temperature or generate.top_k, or remove the key."
        )
    if objective.mask_truncated and plan.generate.ignore_eos and not plan.generate.stop:
        raise UsageError(
            "With generate.ignore_eos every answer is cut, and objective.mask_truncated masks it. Remove one."
        )
    for reward in objective.rewards:
        if reward.max_tokens is not None and reward.max_tokens >= plan.generate.max_new_tokens:
            raise UsageError(
                f"The reward with max_tokens = {reward.max_tokens} would always be 0, since generate.max_new_tokens "
                f"is {plan.generate.max_new_tokens}. Lower the one, or raise the other."
            )


def set_up_head(pretrained: Pretrained, objective: Objective, training: list[Corpus] | None) -> None:
    """Give the model the head that the objective trains, or check that it has it.

    Args:
        pretrained: A model that is not prepared yet.
        objective: The plan's.
        training: The examples to train on. Without them, the model is only evaluated.
    """
    name = escape_controls(str(pretrained.plan.model.origin))
    stored = pretrained.labels
    if objective.output != "scores":
        if stored is not None:
            raise UsageError(
                f"{name} is a reward model or a classifier, and {objective.name} needs a language model. Name one, or "
                'set objective.name to "reward" or "classify".'
            )
        return

    is_classifier = objective.example == "labelled_text"
    if training is None:
        if stored is None or (len(stored) > 1) != is_classifier:
            wanted = "classifier" if is_classifier else "reward model"
            raise UsageError(f"{name} is no {wanted}, so {objective.name} cannot evaluate it. Train it as one first.")
    elif is_classifier:
        pretrained.use_score_head(_class_names(training, stored))
    else:
        pretrained.use_score_head(_REWARD_LABELS)


def label_names(pretrained: Pretrained, objective: Objective, corpora: list[Corpus]) -> Sequence[str]:
    """The labels in the order of their numbers. An example with another one is refused."""
    if objective.example != "labelled_text":
        return ANSWER_LABELS
    names = pretrained.labels or ()
    for corpus in corpora:
        for label, place in corpus.labels.items():
            if label not in names:
                problem = f"{place}: the classifier has no label {label!r}. {suggest(label, names)}"
                raise UsageError(escape_controls(f"{problem} Otherwise, train on examples that have it."))
    return names


def _class_names(corpora: list[Corpus], stored: Sequence[str] | None) -> Sequence[str]:
    """A classifier that knows them all keeps its own. Whole numbers are in their order, so that 10 is class 10."""
    names = {label for corpus in corpora for label in corpus.labels}
    if stored is not None and len(stored) > 1 and names <= set(stored):
        return stored
    if len(names) < 2:
        raise UsageError(
            f"Every row has the label {escape_controls(listing(map(repr, names)))}, and a classifier needs two or "
            "more. Name the column that holds the classes in data.columns."
        )
    spellings = Counter(name.casefold() for name in names)
    if alike := sorted(name for name in names if spellings[name.casefold()] > 1):
        _log.warning("These labels differ only in case, and each is a class: %s.", escape_controls(listing(alike)))
    are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return sorted(sorted(names), key=int) if are_numbers else sorted(names)


def _check_declarations(objective: Objective) -> None:
    outputs = {"text": ("log_probs", "logits"), "labelled_text": ("scores",), "prompt": ("log_probs",)}
    allowed = outputs.get(objective.example, ("log_probs", "scores"))
    if objective.example not in KIND_NAMES:
        problem = f"its example should be one of {listing(KIND_NAMES)}"
    elif (objective.example == "prompt") != isinstance(objective, OnlineObjective):
        problem = 'an OnlineObjective, and no other, has the example "prompt"'
    elif objective.output not in allowed:
        problem = f"with the example {objective.example!r}, its output should be {' or '.join(allowed)}"
    elif objective.example == "text" and objective.annotates():
        problem = "texts have no reference, and cannot be annotated"
    elif objective.example == "prompt" and objective.annotates():
        problem = "samples are not annotated, but weighed"
    elif isinstance(objective, ReferenceObjective) and objective.output != "log_probs":
        problem = "a reference gives only log_probs"
    elif isinstance(objective, TeacherObjective) and objective.output != "logits":
        problem = "a teacher gives only logits"
    else:
        return
    raise PluginError(f"The objective {objective.name} cannot run: {problem}.")
