"""Gives a transformers model our KV caches. The model itself then runs with none, and is told each token's position."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from meshwright.arrays.torch.host_copies import host_value
from meshwright.errors import summary
from meshwright_layers.models.torch.proxy import same_states
from meshwright_layers.nn.attention_op import Attending
from meshwright_layers.nn.caches import KVCache
from meshwright_layers.nn.caches.torch import is_plain, take_step
from meshwright_layers.options import CacheOptions
from meshwright_layers.transforms.swapping.torch.masks import with_extras


class Caches:
    """A cache for each of a forward pass's calls of attention, in their order."""

    def __init__(self, capacities: Sequence[int], options: CacheOptions) -> None:
        self.layers: list[KVCache] = []
        self.windows: set[int | None] = set()
        self._empty = KVCache.empty(capacities, options)
        self._calls = 0
        self._counts = self._lengths = torch.empty(0)
        self._step: tuple[Tensor, Tensor, Tensor] | None = None

    def run(self, model: Any, input_ids: Tensor, counts: Tensor, taken: Tensor, **options: Any) -> Any:
        """The model's output for new tokens, which follow the `taken` of each row. Its first `counts` are real.

        The caches keep no count of their own, so a step can be replayed.
        """
        positions = taken[:, None] + torch.arange(input_ids.shape[1], device=input_ids.device)
        self._calls = 0
        self._counts = counts
        self._lengths = taken.int()[None]
        self._step = None
        # A row that is given no token writes to the slot that its next one will take.
        is_one_step = input_ids.shape[1] == 1 and any(map(is_plain, self.layers))
        if is_one_step and host_value(torch.all, taken < self.layers[0].capacities):
            self._step = torch.arange(len(counts), device=counts.device), taken, (taken + counts).int()
        # With no mask, transformers would look for documents in the positions, and wait for the device to do so.
        options["attention_mask"] = torch.ones_like(input_ids)
        with with_extras(caches=self):
            return model(input_ids=input_ids, position_ids=positions, use_cache=False, **options)

    def attend(self, how: Attending, q: Tensor, k: Tensor, v: Tensor, **rule: Any) -> Any:
        if self._calls == len(self.layers):
            self.layers.append(self._empty)
            self.windows.add(rule["window"])
        cache = self.layers[self._calls]
        if self._step is not None and is_plain(cache):
            output = take_step(cache, how, q, k, v, *self._step, **rule)
        else:
            cache = cache if cache.is_empty else cache.replace(lengths=self._lengths)
            output, self.layers[self._calls] = cache.attend(how, q, k, v, self._counts, **rule)
        self._calls += 1
        return output


@torch.no_grad()
def probe(twin: Any, input_ids: Tensor) -> tuple[str | None, bool]:
    """Why our caches cannot serve, or None, and whether a layer has a window.

    In every layer, the last token must not depend on how the row is fed.
    """
    row = input_ids[:1]
    one = torch.ones(1, dtype=torch.long)
    caches = Caches([row.shape[1]], CacheOptions())
    try:
        whole = twin(input_ids=row, use_cache=False, output_hidden_states=True)
        caches.run(twin, row[:, :-1], taken := one * (row.shape[1] - 1), one * 0)
        last = caches.run(twin, row[:, -1:], one, taken, output_hidden_states=True)
    except Exception as error:
        return f"it fails with our caches ({summary(error)})", False
    if not same_states(row, whole, last, slice(-1, None)):
        return "it has state beside its keys and values", False
    return None, any(caches.windows)
