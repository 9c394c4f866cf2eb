"""Decoding in PyTorch: with our KV caches, or where the probes rule those out, with the model's own."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright.modules import output_head
from meshwright.runtime.graphs.torch import has_graphs
from meshwright.runtime.run import active
from meshwright.runtime.torch import map_tensors
from meshwright_layers.generation import check_window
from meshwright_layers.generation.graph_capture.torch import CpuGraphStep, CudaGraphStep
from meshwright_layers.keys import FINDINGS
from meshwright_layers.options import CacheOptions
from meshwright_layers.transforms.lora.torch import keeping_dora_factors
from meshwright_layers.transforms.swapping.torch.decoding import Caches

if TYPE_CHECKING:
    from meshwright_layers.pretrained import Pretrained

_log = logging.getLogger("meshwright.layers")
# What a model's output may call its state. The older names are for models that have not taken up the first.
_STATES = "cache", "past_key_values", "cache_params", "state"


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


def start(model: Any, pretrained: "Pretrained", capacities: Sequence[int]) -> "_WithOurCaches | _WithModelCache":
    if FINDINGS.of(model).cannot_cache is None:
        return _WithOurCaches(model, pretrained.device, capacities, pretrained.plan.cache)
    return _WithModelCache(model, pretrained.device)


def start_with_images(model: Any, device: torch.device, arguments: dict[str, Any]) -> "_WithModelCache":
    """Images may have positions and masks of their own, which only the model knows."""
    return _WithModelCache(model, device, map_tensors(lambda _, x: x.to(device), arguments))


class _WithOurCaches:
    """A step of one token is captured as a graph, if it is all on this process's CPU or NVIDIA GPU."""

    def __init__(self, model: Any, device: torch.device, capacities: Sequence[int], options: CacheOptions) -> None:
        self._model = model
        self._device = device
        self.caches = Caches(capacities, options)
        self._lengths = np.zeros(len(capacities), np.int64)
        self._capacity = max(capacities)
        self._dora_factors: dict[Any, Tensor] = {}
        self._captured_step = _graph_capture(model, device)

    def feed(self, input_ids: Array, counts: Array) -> Tensor:
        inputs = [torch.from_numpy(x.astype(np.int64)).to(self._device) for x in (input_ids, counts, self._lengths)]
        # The step that allocates the caches takes another course, and so does one with a sequence that fills its own.
        is_usual_step = input_ids.shape[1] == 1 and 0 < self._lengths.max() < self._capacity
        self._lengths += counts
        if self._captured_step is not None and is_usual_step:
            return self._captured_step(self._step, *inputs)
        return self._step(*inputs)

    def _step(self, input_ids: Tensor, counts: Tensor, lengths: Tensor) -> Tensor:
        with _decoding(self._model, counts), keeping_dora_factors(self._dora_factors):
            output = self.caches.run(self._model, input_ids, counts, lengths)
            return _last_tokens(output.logits, counts).float()


def _graph_capture(model: Any, device: torch.device) -> CpuGraphStep | CudaGraphStep | None:
    run = active.run
    if run is not None and run.size != 1:
        return None
    if device.type == "cpu":
        return CpuGraphStep(model)
    if has_graphs(device) and (run is None or run.mesh is None):
        return CudaGraphStep(model)
    return None


class _WithModelCache:
    """One sequence. A model that returns no state is given all of it again.

    `first_arguments` come with the prompt alone.
    """

    def __init__(self, model: Any, device: torch.device, first_arguments: dict[str, Any] | None = None) -> None:
        for module in model.modules():
            if hasattr(module, "rope_deltas"):  # transformers keeps there how far the last images shifted positions.
                module.rope_deltas = None
        self._first_arguments = first_arguments or {}
        self._model = model
        self._device = device
        self._dora_factors: dict[Any, Tensor] = {}
        self._state: dict[str, Any] = {}
        self._sequence = np.zeros((1, 0), np.int32)

    def feed(self, input_ids: Array, counts: Array) -> Tensor:
        self._sequence = np.concatenate([self._sequence, input_ids], axis=1)
        ids = torch.asarray(input_ids if self._state else self._sequence, device=self._device).long()
        lengths = ids.new_tensor([ids.shape[1]])
        with _decoding(self._model, lengths), keeping_dora_factors(self._dora_factors):
            output = self._model(input_ids=ids, use_cache=True, **(self._state or self._first_arguments))
        self._state = _state_of(output)
        if self._first_arguments and not self._state:
            raise UsageError("This model keeps no cache, so it cannot generate after images here. Use it with text.")
        return _last_tokens(output.logits, lengths).float()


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
