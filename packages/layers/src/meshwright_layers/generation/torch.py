"""Decoding in PyTorch: with our caches, or where the probes rule those out, with the model's own."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from meshwright import UsageError
from meshwright.arrays import Array
from meshwright.modules import output_head
from meshwright.runtime.graphs.torch import has_graphs
from meshwright.runtime.run import active
from meshwright_layers.generation import check_window
from meshwright_layers.generation.graph_capture.torch import Graphed, Replayed
from meshwright_layers.keys import FINDINGS
from meshwright_layers.options import CacheOptions
from meshwright_layers.transforms.swapping.torch.decoding import Caches

_log = logging.getLogger("meshwright.layers")
# The older names are for models that have not taken up the first.
_STATES = "cache", "past_key_values", "cache_params", "state"


def check(pretrained: Any) -> None:
    plan = pretrained.plan
    findings = FINDINGS.of(pretrained.model)
    if findings.cannot_cache is None:
        return check_window(pretrained, findings.has_window)
    changed = [f"cache.{key}" for key in plan.cache.model_dump(exclude_defaults=True)]
    if changed := changed + ["kernels.decode_attention"] * bool(plan.kernels.decode_attention):
        raise UsageError(
            f"{changed[0]} would do nothing: this model cannot use our caches, because {findings.cannot_cache}. "
            "Remove the key."
        )
    _log.info("Prompts run one at a time, in transformers' own cache, because %s.", findings.cannot_cache)
    return None


def can_batch(pretrained: Any, longest: int) -> bool:
    """transformers gives all of a batch the rotary frequencies of its longest row."""
    return FINDINGS.of(pretrained.model).cannot_cache is None and longest <= pretrained.fixed_rotary_length


def start(model: Any, pretrained: Any, capacities: Sequence[int]) -> "_Ours | _Theirs":
    if FINDINGS.of(model).cannot_cache is None:
        return _Ours(model, pretrained.device, capacities, pretrained.plan.cache)
    return _Theirs(model, pretrained.device)


class _Ours:
    """A step of one token is replayed, if it is all on this process's CPU or NVIDIA GPU."""

    def __init__(self, model: Any, device: torch.device, capacities: Sequence[int], options: CacheOptions) -> None:
        self._model = model
        self._device = device
        self.caches = Caches(capacities, options)
        self._taken = np.zeros(len(capacities), np.int64)
        self._room = max(capacities)
        is_alone = active.run is None or (active.run.size == 1 and active.run.mesh is None)
        self._replayed: Replayed | Graphed | None = None
        if device.type == "cpu" and (active.run is None or active.run.size == 1):
            self._replayed = Replayed(model)
        elif has_graphs(device) and is_alone:
            self._replayed = Graphed(model)

    def feed(self, input_ids: Array, counts: Array) -> Tensor:
        inputs = [torch.from_numpy(x.astype(np.int64)).to(self._device) for x in (input_ids, counts, self._taken)]
        # The step that makes the caches takes another course, and so does one with a row that has filled its own.
        is_usual = input_ids.shape[1] == 1 and 0 < self._taken.max() < self._room
        self._taken += counts
        return self._replayed(self._step, *inputs) if self._replayed and is_usual else self._step(*inputs)

    def _step(self, input_ids: Tensor, counts: Tensor, taken: Tensor) -> Tensor:
        with _decoding(self._model, counts):
            return _at_ends(self.caches.run(self._model, input_ids, counts, taken).logits, counts).float()


class _Theirs:
    """One row. A model that returns no state is given the whole row again."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._state = dict[str, Any]()
        self._row = np.zeros((1, 0), np.int32)

    def feed(self, input_ids: Array, counts: Array) -> Tensor:
        self._row = np.concatenate([self._row, input_ids], axis=1)
        ids = torch.asarray(input_ids if self._state else self._row, device=self._device).long()
        with _decoding(self._model, sizes := ids.new_tensor([ids.shape[1]])):
            output = self._model(input_ids=ids, use_cache=True, **self._state)
        self._state = next(({name: output[name]} for name in _STATES if output.get(name) is not None), {})
        return _at_ends(output.logits, sizes).float()


@contextmanager
def _decoding(model: Any, counts: Tensor) -> Iterator[None]:
    """In evaluation mode, with the head applied to each row's last token alone."""

    def last_only(head: Any, inputs: tuple[Tensor, ...]) -> Any:
        is_by_token = len(inputs) == 1 and inputs[0].ndim == 3 and len(inputs[0]) == len(counts)
        return (_at_ends(inputs[0], counts)[:, None],) if is_by_token else None

    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # Blocks may be compiled for training's shapes.
        if active.run is not None:
            stack.enter_context(active.run.decoding())
        if model.training:
            stack.callback(model.train)
            model.eval()
        if (head := output_head(model)) is not None:
            stack.enter_context(head.register_forward_pre_hook(last_only))
        yield


def _at_ends(x: Tensor, counts: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), (counts - 1).clamp(0, x.shape[1] - 1)]
