"""Decoding in PyTorch: with our KV caches, or where the probes rule those out, with the model's own."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from meshwright import Plan, UsageError
from meshwright.modules import output_head
from meshwright.runtime.graphs.torch import has_graphs
from meshwright.runtime.run import active
from meshwright.runtime.torch import map_tensors
from meshwright_layers.generation.decoding import CacheBytes, check_window, empty_cache
from meshwright_layers.generation.graph_capture.torch import CpuGraphStep, CudaGraphStep
from meshwright_layers.generation.scheduler import CacheLayout, Step
from meshwright_layers.keys import FINDINGS
from meshwright_layers.nn.caches.torch import copy_pages
from meshwright_layers.transforms.lora.torch import keeping_dora_factors
from meshwright_layers.transforms.swapping.torch.decoding import Caches
from meshwright_layers.transforms.swapping.torch.dense import dense_f32_layers, on_matmul_op

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

_log = logging.getLogger("meshwright.layers")
# What a model's output may call its state. The older names are for models that have not taken up the first.
_STATES = "cache", "past_key_values", "cache_params", "state"
# On a CPU each recording keeps its step's tensors. So beside the full batch, only the latest of the larger row
# counts keeps one.
_FEW_ROWS = 16
# A batch that drains passes through most row counts in fewer steps than would pay for a recording.
_STEPS_BEFORE_RECORDING = 8


def check(pretrained: "Pretrained") -> None:
    findings = FINDINGS.of(pretrained.model)
    if findings.cannot_cache is None:
        check_window(pretrained, findings.has_window)
        return
    refuse_cache_keys(pretrained.plan, findings.cannot_cache)
    _log.info("Prompts run one at a time, in transformers' own cache, because %s.", findings.cannot_cache)


def refuse_cache_keys(plan: Plan, reason: str) -> None:
    """Refuse the keys that are for our caches, where the model's own will serve."""
    changed = [f"cache.{key}" for key in plan.cache.model_dump(exclude_defaults=True)]
    if plan.kernels.decode_attention:
        changed.append("kernels.decode_attention")
    if changed:
        raise UsageError(
            f"{changed[0]} would do nothing: this model cannot use our caches, because {reason}. Remove the key."
        )


def can_batch(pretrained: "Pretrained", longest: int) -> bool:
    """transformers gives all of a batch the rotary frequencies of its longest sequence."""
    return FINDINGS.of(pretrained.model).cannot_cache is None and longest <= pretrained.fixed_rotary_length


def has_other_state(pretrained: "Pretrained") -> bool:
    return FINDINGS.of(pretrained.model).cannot_cache is not None


def cache_bytes(model: Any, pretrained: "Pretrained") -> CacheBytes:
    """Only a forward pass shows what a model hands its attention, so this takes one token."""
    decoding = _WithOurCaches(model, pretrained.device, CacheLayout(1, 1, page_count=1), pretrained.plan)
    zero = np.zeros(1, np.int32)
    decoding.feed(Step(zero, zero[None], zero + 1, zero, zero[None]))
    return CacheBytes(sum(cache.nbytes // cache.page_size for cache in decoding.caches.layers))


def start(model: Any, pretrained: "Pretrained", layout: CacheLayout) -> "_WithOurCaches | _WithModelCache":
    if has_other_state(pretrained):
        return _WithModelCache(model, pretrained.device)
    return _WithOurCaches(model, pretrained.device, layout, pretrained.plan)


def start_with_images(model: Any, device: torch.device, arguments: dict[str, Any]) -> "_WithModelCache":
    """Images may have positions and masks of their own, which only the model knows."""
    return _WithModelCache(model, device, map_tensors(lambda _, x: x.to(device), arguments))


class _WithOurCaches:
    """A step of one token is captured as a graph for each row count, if it is all on this process's CPU or GPU."""

    def __init__(self, model: Any, device: torch.device, layout: CacheLayout, plan: Plan) -> None:
        self._model = model
        self._device = device
        self._most_rows = layout.rows
        self.caches = Caches(empty_cache(layout, plan.cache))
        self._dora_factors: dict[Any, Tensor] = {}
        self._dense_layers = dense_f32_layers(model) if plan.kernels.swap and device.type == "cpu" else []
        self._captured_steps: dict[int, CpuGraphStep | CudaGraphStep | None] = {}

    def feed(self, step: Step) -> Tensor:
        if step.copies:
            sources, destinations = torch.tensor(step.copies, device=self._device).T
            for cache in self.caches.layers:
                copy_pages(cache, sources, destinations)
        arrays = [x for x in (step.input_ids, step.counts, step.lengths, step.pages) if x is not None]
        inputs = [torch.from_numpy(x.astype(np.int64)).to(self._device) for x in arrays]
        rows, width = step.input_ids.shape
        if width > 1 or not self.caches.layers:  # The step that allocates the caches takes another course.
            return self._step(*inputs, is_fresh=not step.lengths[step.counts > 0].any())
        if rows not in self._captured_steps:
            if self._device.type == "cpu":
                kept = (*range(_FEW_ROWS + 1), self._most_rows)
                self._captured_steps = {count: step for count, step in self._captured_steps.items() if count in kept}
            self._captured_steps[rows] = _graph_capture(self._model, self._device, is_full=rows == self._most_rows)
        captured_step = self._captured_steps[rows]
        return self._step(*inputs) if captured_step is None else captured_step(self._step, *inputs)

    def _step(self, input_ids: Tensor, counts: Tensor, *place: Tensor, is_fresh: bool = False) -> Tensor:
        with _decoding(self._model, counts), keeping_dora_factors(self._dora_factors), on_matmul_op(self._dense_layers):
            output = self.caches.run(self._model, input_ids, counts, *place, is_fresh=is_fresh)
            return _last_tokens(output.logits, counts).float()


def _graph_capture(model: Any, device: torch.device, *, is_full: bool) -> CpuGraphStep | CudaGraphStep | None:
    run = active.run
    if run is not None and run.size != 1:
        return None
    if device.type == "cpu":
        return CpuGraphStep(model, 1 if is_full else _STEPS_BEFORE_RECORDING)
    if has_graphs(device) and (run is None or run.mesh is None):
        return CudaGraphStep(model)
    return None


class _WithModelCache:
    """One sequence at a time. A model that returns no state is given all of it again.

    `first_arguments` come with the prompt alone.
    """

    def __init__(self, model: Any, device: torch.device, first_arguments: dict[str, Any] | None = None) -> None:
        self._first_arguments = first_arguments or {}
        self._model = model
        self._device = device
        self._dora_factors: dict[Any, Tensor] = {}
        self._state: dict[str, Any] = {}
        self._sequence = np.zeros((1, 0), np.int32)

    def feed(self, step: Step) -> Tensor:
        if not step.lengths[0]:
            self._begin_sequence()
        input_ids = step.input_ids
        self._sequence = np.concatenate([self._sequence, input_ids], axis=1)
        ids = torch.asarray(input_ids if self._state else self._sequence, device=self._device).long()
        lengths = ids.new_tensor([ids.shape[1]])
        with _decoding(self._model, lengths), keeping_dora_factors(self._dora_factors):
            has_all_layers = active.run is None or active.run.stages == 1
            output = self._model(input_ids=ids, use_cache=has_all_layers, **(self._state or self._first_arguments))
        self._state = _state_of(output)
        if self._first_arguments and not self._state:
            raise UsageError("This model keeps no cache, so it cannot generate after images here. Use it with text.")
        return _last_tokens(output.logits, lengths).float()

    def _begin_sequence(self) -> None:
        self._state = {}
        self._sequence = self._sequence[:, :0]
        for module in self._model.modules():
            if hasattr(module, "rope_deltas"):  # transformers keeps there how far the last images shifted positions.
                module.rope_deltas = None


def _state_of(output: Any) -> dict[str, Any]:
    """The keyword argument that hands the model its state in the next step, if it returned one."""
    for name in _STATES:
        if output.get(name) is not None:
            return {name: output[name]}
    return {}


@contextmanager
def _decoding(model: Any, counts: Tensor) -> Iterator[None]:
    """Run in evaluation mode, with the head applied to each sequence's last token alone."""

    def last_only(head: Any, inputs: tuple[Tensor, ...]) -> Any:
        is_by_token = len(inputs) == 1 and inputs[0].ndim == 3 and len(inputs[0]) == len(counts)
        return (_last_tokens(inputs[0], counts)[:, None],) if is_by_token else None

    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Blocks may be compiled for training's shapes.
        if active.run is not None:
            stack.enter_context(active.run.decoding())
        if model.training:
            stack.callback(model.train)
            model.eval()
        head = output_head(model)
        if head is not None:
            stack.enter_context(head.register_forward_pre_hook(last_only))
        yield


def _last_tokens(x: Tensor, counts: Tensor) -> Tensor:
    sequences = torch.arange(len(x), device=x.device)
    last = (counts - 1).clamp(0, x.shape[1] - 1)
    return x[sequences, last]
