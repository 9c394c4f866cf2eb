"""Examples that are trained whole, which are pairs and labelled answers or texts, and the batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright.runtime.seeds import generator
from meshwright_train.finetune.data.batches import Epochs
from meshwright_train.finetune.data.documents import Document


@dataclass(frozen=True)
class TokenizedExample:
    """An example's tokens.

    Attributes:
        answers: The documents of each answer, which begin with the prompt. A pair has two answers, the chosen one
            first. An answer is one document, unless it has several replies and the template rewrites earlier ones.
        label: The number of its class, or 1 for a good answer and 0 for a bad one. -1 for a pair.
    """

    answers: tuple[tuple[Document, ...], ...]
    label: int = -1

    @property
    def documents(self) -> list[Document]:
        return [document for answer in self.answers for document in answer]

    @property
    def token_count(self) -> int:
        return sum(len(document.tokens) for document in self.documents)

    @property
    def lengths(self) -> list[int]:
        """How many targets each answer has."""
        return [sum(int(document.loss_mask.sum()) for document in answer) for answer in self.answers]


@dataclass(frozen=True)
class ExampleBatch:
    """A global batch of pairs or labelled examples, on the host.

    Attributes:
        source: The examples that it was taken from.
        indices: Which of them it has.
    """

    source: "Examples"
    indices: Array

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def examples(self) -> list[TokenizedExample]:
        """Their tokens and labels."""
        return [self.source.examples[index] for index in self.indices.tolist()]

    @property
    def target_count(self) -> int:
        """How many tokens its answers have. A text to classify counts as one."""
        return sum(sum(example.lengths) or 1 for example in self.examples)

    @property
    def token_count(self) -> int:
        """How many tokens it has, with a prompt counted once for each answer."""
        return sum(example.token_count for example in self.examples)

    def mismatched(self) -> "ExampleBatch":
        """The same prompts, each with the first answer of another example. Which one is fixed for a dataset."""
        return self.source.mismatched.batch(self.indices)


@dataclass(frozen=True)
class Examples(Epochs[ExampleBatch]):
    """A dataset's examples.

    Attributes:
        examples: Their tokens.
        name: Tells them from a run's other examples, such as the held-out ones.
        longest: The length at which a document is truncated.
        shuffle_seed: Seeds each epoch's order. Without it, every epoch has the stored order.
    """

    examples: Sequence[TokenizedExample]
    name: str
    longest: int
    shuffle_seed: int | None = None

    def __len__(self) -> int:
        return len(self.examples)

    def batch(self, indices: Sequence[int] | Array) -> ExampleBatch:
        return ExampleBatch(self, np.asarray(indices))

    @cached_property
    def mismatched(self) -> "Examples":
        return replace(self, examples=_Mismatched(self.examples, self.longest), name=f"{self.name}.mismatched")


def prompt_length(document: Document) -> int:
    """How many tokens come before a document's first target. 0 if it has none."""
    return int(document.loss_mask.argmax())


class _Mismatched(Sequence[TokenizedExample]):
    """The answers go round a random cycle, since neighbours in a file often have one prompt."""

    def __init__(self, examples: Sequence[TokenizedExample], longest: int) -> None:
        self._examples = examples
        self._longest = longest
        cycle = generator(0, "mismatches").permutation(len(examples))
        self._partners = np.empty_like(cycle)
        self._partners[cycle] = np.roll(cycle, 1)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        example = self._examples[index]
        own = example.documents[0]
        other = self._examples[int(self._partners[index])].documents[0]
        prompt = slice(prompt_length(own))
        answer = slice(prompt_length(other), None)
        tokens = np.concatenate([own.tokens[prompt], other.tokens[answer]])
        loss_mask = np.concatenate([own.loss_mask[prompt], other.loss_mask[answer]])
        document = Document(tokens[: self._longest], loss_mask[: self._longest])
        return replace(example, answers=((document,),))
