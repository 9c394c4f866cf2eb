"""The sampler: answers any number of prompts, in a KV cache of a fixed size."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from meshwright import MeshwrightError, heartbeat
from meshwright.arrays import Array
from meshwright.runtime.process_group import current_group
from meshwright.runtime.run import active
from meshwright.runtime.seeds import generator
from meshwright_layers.generation.answers import Delta, GrowingAnswer
from meshwright_layers.generation.backends import backend
from meshwright_layers.generation.decoding import Decoding
from meshwright_layers.generation.sampling import Drawn, next_tokens
from meshwright_layers.generation.scheduler import CacheLayout, Scheduler, Shapes, Step
from meshwright_layers.generation.sizing import Demand, choose_layout, choose_shapes
from meshwright_layers.hf.prompting import EOS, token_ids
from meshwright_layers.options import GenerateOptions

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained


@dataclass(frozen=True, eq=False)
class Request:
    """A tokenized prompt.

    Attributes:
        tokens: Its token ids.
        repeat: With the plan's seed and the tokens it decides the draws, so equal prompts need different ones.
        image_arguments: If it has images, the other arguments of the model's first call.
    """

    tokens: list[int]
    repeat: int | str = 1
    image_arguments: dict[str, Any] | None = None


def sample(
    pretrained: "Pretrained",
    requests: Iterable[Request],
    options: GenerateOptions,
    *,
    count: int,
    longest: int,
    group_size: int = 1,
    log_probs: bool = False,
) -> Iterator[Delta]:
    """Stream the answers to tokenized prompts, with continuous batching. It reads only a batch ahead.

    On a mesh, every process must make the same call.

    Args:
        pretrained: The model. It is loaded if that is still to do.
        requests: The prompts, which `check_prompt` has passed.
        options: How to sample.
        count: How many of them have no images.
        longest: The most tokens that one of those has.
        group_size: If each prompt comes so many times in a row, a smaller cache holds them, since they share pages.
        log_probs: Whether to give each token's log-probability and entropy.

    Returns:
        The tokens as they are generated. A delta's `index` is the place of its request.
    """
    model = pretrained.model if pretrained.is_loaded else pretrained.load()
    batch = None
    for index, request in enumerate(requests):
        if request.image_arguments is not None:
            yield from _Batch.with_images(model, pretrained, options, request, log_probs).answer(index, request)
            continue
        batch = batch or _Batch.for_texts(model, pretrained, options, Demand(count, longest, group_size), log_probs)
        batch.add(index, request)
        while batch.is_full:
            yield from batch.step()
    if batch is not None:
        yield from batch.drain()


@dataclass(eq=False)
class _Sequence:
    prompt: Array
    answer: GrowingAnswer
    random: np.random.Generator | None


class _Batch:
    """The sequences that are running, and those that are next.

    In PyTorch each shard of the batch has a scheduler and a cache, and answers prompts of its own. Every process
    follows all the schedulers, and takes the steps of its own. They step together, as FSDP's collectives need.
    """

    def __init__(
        self,
        pretrained: "Pretrained",
        options: GenerateOptions,
        decoding: Decoding,
        layout: CacheLayout,
        shapes: Shapes,
        shard_by_rank: list[int],
        log_probs: bool,
    ) -> None:
        self._log_probs = log_probs
        self._pretrained = pretrained
        self._options = options
        self._decoding = decoding
        self._shard_by_rank = shard_by_rank
        self._schedulers = [Scheduler(layout, shapes) for _ in set(shard_by_rank)]
        self._most_waiting = layout.rows * len(self._schedulers)
        self._admitted_together = shapes.admitted_together
        self._waiting: list[_Sequence] = []
        # By their shard and row.
        self._running: dict[tuple[int, int], _Sequence] = {}
        self._stop_tokens = set() if options.ignore_eos else stop_tokens(pretrained)

    @staticmethod
    def for_texts(
        model: Any, pretrained: "Pretrained", options: GenerateOptions, demand: Demand, log_probs: bool
    ) -> "_Batch":
        with _evaluating(pretrained):
            layout = choose_layout(model, pretrained, options, demand)
            decoding = backend(pretrained.framework).start(model, pretrained, layout)
        shapes = choose_shapes(pretrained, layout, demand.longest_prompt)
        return _Batch(
            pretrained, options, decoding, layout, shapes, _batch_shards(pretrained, demand.prompt_count), log_probs
        )

    @staticmethod
    def with_images(
        model: Any, pretrained: "Pretrained", options: GenerateOptions, request: Request, log_probs: bool
    ) -> "_Batch":
        from .torch import start_with_images

        decoding = start_with_images(model, pretrained.device, request.image_arguments or {})
        layout = CacheLayout(1, len(request.tokens) + options.max_new_tokens)
        shapes = Shapes((1,), token_budget=layout.capacity, step_cost=0, whole_prompts=True)
        return _Batch(pretrained, options, decoding, layout, shapes, [0] * _process_count(), log_probs)

    @property
    def is_full(self) -> bool:
        return len(self._waiting) >= self._most_waiting

    def add(self, index: int, request: Request) -> None:
        pretrained = self._pretrained
        answer = GrowingAnswer(index, request.tokens, pretrained.tokenizer, self._options, pretrained.context)
        random = None
        if not self._options.is_greedy:  # The draws follow from the prompt, and not from what else is in the batch.
            random = generator(pretrained.plan.seed, f"answer to {request.tokens} {request.repeat}")
        self._waiting.append(_Sequence(np.array(request.tokens, np.int32), answer, random))

    def answer(self, index: int, request: Request) -> Iterator[Delta]:
        self.add(index, request)
        return self.drain()

    def drain(self) -> Iterator[Delta]:
        while self._waiting or self._running:
            yield from self.step()

    def step(self) -> Iterator[Delta]:
        free_row_count = sum(scheduler.free_row_count for scheduler in self._schedulers)
        if free_row_count >= min(self._admitted_together, len(self._waiting)):
            self._waiting = list(itertools.filterfalse(self._admit, self._waiting))
        steps = [scheduler.next_step() for scheduler in self._schedulers]
        own_shard = self._shard_by_rank[0 if active.run is None else active.run.rank]
        tokens_by_rank = [self._next_tokens(own_shard, steps[own_shard])]
        if len(self._shard_by_rank) > 1:
            tokens_by_rank = current_group(self._pretrained.framework).exchange(tokens_by_rank[0])
        heartbeat()
        for shard, (scheduler, step) in enumerate(zip(self._schedulers, steps, strict=True)):
            rows = step.rows[scheduler.awaiting_tokens(step)].tolist()
            for row, drawn in zip(rows, tokens_by_rank[self._shard_by_rank.index(shard)], strict=True):
                yield self._append(shard, row, Drawn(*drawn))

    def _admit(self, sequence: _Sequence) -> bool:
        shard = self._shard_for(sequence.prompt)
        row = self._schedulers[shard].admit(sequence.prompt, sequence.answer.max_new_tokens)
        if row is not None:
            self._running[shard, row] = sequence
        return row is not None

    def _shard_for(self, prompt: Array) -> int:
        """One that has the same prompt and a free row, so that it is computed once. Otherwise the emptiest."""
        if len(self._schedulers) == 1:
            return 0

        def preference(shard: int) -> tuple[bool, int]:
            scheduler = self._schedulers[shard]
            return bool(scheduler.free_row_count) and scheduler.has(prompt), scheduler.free_row_count

        return max(range(len(self._schedulers)), key=preference)

    def _next_tokens(self, shard: int, step: Step) -> list[Drawn]:
        with _evaluating(self._pretrained):
            logits = self._decoding.feed(step)
        scheduler = self._schedulers[shard]
        places = scheduler.awaiting_tokens(step)
        rows = step.rows[places].tolist()
        randoms = [self._running[shard, row].random for row in rows]
        histories = map(scheduler.tokens, rows)
        return next_tokens(logits, places, randoms, histories, self._options, log_probs=self._log_probs)

    def _append(self, shard: int, row: int, drawn: Drawn) -> Delta:
        token = drawn.token
        if token < 0:
            raise MeshwrightError(
                'The logits are not finite. Check the model\'s weights, or try precision.name = "32-true".'
            )
        delta = self._running[shard, row].answer.add(drawn, is_stop_token=token in self._stop_tokens)
        if delta.finish is None:
            self._schedulers[shard].append(row, token)
        else:
            self._schedulers[shard].finish(row)
            del self._running[shard, row]
        return delta


def stop_tokens(pretrained: "Pretrained") -> set[int]:
    """The ids that end an answer: those of the model's generation settings or config, and its tokenizer's EOS.

    Args:
        pretrained: The model.
    """
    if pretrained.generation_settings:
        eos = pretrained.generation_settings.get(EOS)
    else:
        eos = getattr(pretrained.config.get_text_config(), EOS, None)
    return set(token_ids(eos, pretrained.tokenizer.eos_token_id))


def _evaluating(pretrained: "Pretrained") -> Any:
    precision = pretrained.plan.section("precision")
    return nullcontext() if precision is None else precision.evaluating()


def _process_count() -> int:
    return 1 if active.run is None else active.run.size


def _batch_shards(pretrained: "Pretrained", count: int) -> list[int]:
    """For each rank, which scheduler's steps it takes."""
    run = active.run
    if run is None or run.framework != "torch" or run.batch_shards == 1 or count == 1:
        return [0] * _process_count()
    # A model's own cache takes no step of padding, and the ranks that split a cache's slots need the same sequences.
    if backend("torch").has_other_state(pretrained) or "kv_length" in pretrained.plan.sharding.decode_axes:
        return [0] * run.size
    own_shard = int(run.shard_batch(np.arange(run.batch_shards))[0])
    return current_group("torch").exchange(own_shard)
