"""Packs a global batch's examples into micro-batches. A pair's answers share their prompt, which is computed once.

The shared prefix ends one token early. The prompt's last token begins each answer's branch, since it has a target in
each, and so no position has two.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from meshwright import Plan, Run
from meshwright.arrays import Array
from meshwright_train.finetune.data.batches import IGNORE_INDEX
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.data.examples import TokenizedExample
from meshwright_train.finetune.engine.micro_batches import LENGTH_MULTIPLE, global_micro_batch_size, round_up

#: The `answer_ids` of a token whose result no answer takes.
NO_ANSWER = -1
# Bounds the table of tokens by answers, by which the answers' sums are taken.
_MAX_EXAMPLES_PER_SHARD = 128
# JAX pads a micro-batch to this length, doubled until it is enough.
_SHORTEST_COMPILED = 128
_FINEST_MULTIPLE = 256


@dataclass(frozen=True)
class Packing:
    """How examples are laid out, which changes no result.

    Attributes:
        pad_id: The padding token.
        packs: Whether documents may share a sequence.
        shares_prefix: Whether an example's documents may share their common start too.
        scores: Whether an answer's result is that of its last token, and not the sum over its targets.
        skipped_end: With `scores`, an id that does not count as a last token, since transformers takes it for padding.
        fine_lengths: Whether JAX compiles more lengths, to pad less. That pays if few micro-batches are full.
    """

    pad_id: int
    packs: bool
    shares_prefix: bool
    scores: bool = False
    skipped_end: int | None = None
    fine_lengths: bool = False


class Segment(NamedTuple):
    """Tokens under one segment id. `answer_ids` says which of the example's answers takes each token's result."""

    input_ids: Array
    targets: Array
    positions: Array
    branch_ids: Array
    answer_ids: Array


@dataclass
class PackedMicroBatch:
    """Some examples of a global batch.

    Attributes:
        length: The most tokens that a sequence holds.
        room: The tokens that are still free in each sequence.
        sequences: Their segments, each with its example's place in `examples`.
        examples: The examples' indices in the global batch.
    """

    length: int
    room: list[int]
    sequences: list[list[tuple[int, Segment]]]
    examples: list[int] = field(default_factory=list)

    @classmethod
    def empty(cls, sequences: int, length: int) -> "PackedMicroBatch":
        return cls(length, [length] * sequences, [[] for _ in range(sequences)])

    @property
    def used_length(self) -> int:
        return max(_token_count([segment for _, segment in sequence]) for sequence in self.sequences)


def max_examples(plan: Plan, run: Run) -> int:
    """The most examples that a micro-batch has."""
    largest_batch = max(plan.data.batch_size, _MAX_EXAMPLES_PER_SHARD)  # Evaluation may take more than training.
    return int(min(largest_batch, _MAX_EXAMPLES_PER_SHARD * run.batch_shards))


def pack(examples: list[TokenizedExample], packing: Packing, plan: Plan, run: Run) -> list[PackedMicroBatch]:
    """Deal the examples to micro-batches, the longest first. An example's segments stay in one micro-batch."""
    segments = [segments_of(example, packing) for example in examples]
    longest_first = sorted(range(len(examples)), key=lambda index: -_token_count(segments[index]))
    add = _add_packed if packing.packs else _add_unpacked
    micro_batches: list[PackedMicroBatch] = []
    for index in longest_first:
        add(micro_batches, index, segments[index], plan, run)
    return micro_batches


def collate(micro_batch: PackedMicroBatch, packing: Packing, answers: int, run: Run) -> dict[str, Array]:
    """A micro-batch's arrays, (sequences, length). Its `answer_ids` count through all its examples' answers."""
    sequences = micro_batch.sequences
    if run.framework == "torch":
        sequences = sequences[: round_up(sum(map(bool, sequences)), run.batch_shards)]
    length = _padded_length(micro_batch.used_length, run, micro_batch.length)
    if packing.fine_lengths:
        multiple = max(_FINEST_MULTIPLE, 2 ** (length.bit_length() - 1) // 8)
        length = min(length, round_up(micro_batch.used_length, math.lcm(multiple, 2 * run.length_shards)))
    shape = len(sequences), length
    dtype = np.int32 if run.framework == "jax" else np.int64
    fills = Segment(packing.pad_id, IGNORE_INDEX, 0, 0, NO_ANSWER)._asdict() | {"segment_ids": 0}
    arrays = {name: np.full(shape, fill, dtype) for name, fill in fills.items()}

    for row, sequence in enumerate(sequences):
        start = 0
        for segment_id, (place, segment) in enumerate(sequence, 1):
            span = slice(start, start + len(segment.input_ids))
            answer_ids = np.where(segment.answer_ids == NO_ANSWER, NO_ANSWER, place * answers + segment.answer_ids)
            for name, values in (segment._asdict() | {"answer_ids": answer_ids, "segment_ids": segment_id}).items():
                arrays[name][row, span] = values
            start = span.stop

    if not packing.shares_prefix:
        del arrays["branch_ids"], arrays["positions"]
    if packing.scores:
        del arrays["targets"]
    return arrays


def segments_of(example: TokenizedExample, packing: Packing) -> list[Segment]:
    """One segment for each of the example's documents, or one for all if they share their prefix."""
    segments = []
    for answer, documents in enumerate(example.answers):
        if packing.scores:
            segments.append(_scored(documents[-1], answer, packing.skipped_end))
        else:
            segments += [_with_targets(document, answer) for document in documents]
    return [_with_shared_prefix(segments)] if packing.shares_prefix and len(segments) > 1 else segments


def _with_targets(document: Document, answer: int) -> Segment:
    """It ends at the token that predicts the last target."""
    length = int(np.flatnonzero(document.loss_mask)[-1])
    has_target = document.loss_mask[1 : length + 1]
    targets = np.where(has_target, document.tokens[1 : length + 1], IGNORE_INDEX)
    answer_ids = np.where(has_target, answer, NO_ANSWER)
    return Segment(document.tokens[:length], targets, np.arange(length), np.zeros(length, int), answer_ids)


def _scored(document: Document, answer: int, skipped_end: int | None) -> Segment:
    length = int(np.flatnonzero(document.tokens != skipped_end).max(initial=0)) + 1
    answer_ids = np.full(length, NO_ANSWER)
    answer_ids[-1] = answer
    targets = np.full(length, IGNORE_INDEX)
    return Segment(document.tokens[:length], targets, np.arange(length), np.zeros(length, int), answer_ids)


def _with_shared_prefix(segments: list[Segment]) -> Segment:
    """The prefix is the tokens that all begin with, up to the first whose result an answer takes."""
    first = segments[0]
    shared = min(int((segment.answer_ids != NO_ANSWER).argmax()) for segment in segments)
    for segment in segments[1:]:
        differences = np.flatnonzero(segment.input_ids[:shared] != first.input_ids[:shared])
        shared = int(differences.min(initial=shared))

    parts = [[array[:shared] for array in first]]
    for branch_id, segment in enumerate(segments, 1):
        branch = segment._replace(branch_ids=segment.branch_ids + branch_id)
        parts.append([array[shared:] for array in branch])
    return Segment(*map(np.concatenate, zip(*parts, strict=True)))


def _add_packed(
    micro_batches: list[PackedMicroBatch], index: int, segments: list[Segment], plan: Plan, run: Run
) -> None:
    """Each device has one sequence for all its tokens, so that only the ends are padded."""
    token_count = _token_count(segments)
    for micro_batch in micro_batches:
        if max(micro_batch.room) >= token_count and len(micro_batch.examples) < max_examples(plan, run):
            break
    else:
        usual_length = global_micro_batch_size(plan, run) // run.batch_shards * plan.data.seq_len
        length = max(usual_length, _padded_length(token_count, run, usual_length))
        micro_batch = PackedMicroBatch.empty(run.batch_shards, length)
        micro_batches.append(micro_batch)

    row = int(np.argmax(micro_batch.room))
    micro_batch.room[row] -= token_count
    micro_batch.sequences[row] += [(len(micro_batch.examples), segment) for segment in segments]
    micro_batch.examples.append(index)


def _add_unpacked(
    micro_batches: list[PackedMicroBatch], index: int, segments: list[Segment], plan: Plan, run: Run
) -> None:
    """Each document has its own sequence, so a micro-batch has at least as many as an example has documents."""
    longest = max(len(segment.input_ids) for segment in segments)
    for micro_batch in micro_batches[-1:]:
        has_sequences = micro_batch.sequences.count([]) >= len(segments)
        if has_sequences and micro_batch.length >= longest and len(micro_batch.examples) < max_examples(plan, run):
            break
    else:
        length = max(plan.data.seq_len, _padded_length(longest, run, plan.data.seq_len))
        sequences = max(global_micro_batch_size(plan, run, length), round_up(len(segments), run.batch_shards))
        micro_batch = PackedMicroBatch.empty(sequences, length)
        micro_batches.append(micro_batch)

    for row, segment in enumerate(segments, micro_batch.sequences.index([])):
        micro_batch.sequences[row].append((len(micro_batch.examples), segment))
    micro_batch.examples.append(index)


def _padded_length(length: int, run: Run, usual_length: int) -> int:
    """JAX compiles each length, so there it is the usual one, halved or doubled."""
    if run.framework == "torch":
        return round_up(length, math.lcm(LENGTH_MULTIPLE, 2 * run.length_shards))
    padded = usual_length
    while padded < length:
        padded *= 2
    while padded // 2 >= max(length, _SHORTEST_COMPILED) and padded % (4 * run.length_shards) == 0:
        padded //= 2
    return padded


def _token_count(segments: list[Segment]) -> int:
    return sum(len(segment.input_ids) for segment in segments)
