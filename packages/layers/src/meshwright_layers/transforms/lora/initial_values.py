"""The values with which adapters start. They are found on the host, so they are the same everywhere."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import Array, widen
from meshwright.modules import LinearSite, Module, backend_of, join
from meshwright.runtime.process_group import ProcessGroup
from meshwright.runtime.seeds import generator
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora import dora, pissa
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, MAGNITUDE, PISSA_A, PISSA_B, base_weight
from meshwright_layers.transforms.lora.pissa import Start

#: `read(site, at)` gives the original weight of one layer of a stack, as (out, in).
WeightReader = Callable[[LinearSite, tuple[int, ...]], Array]


def random_start(site: LinearSite, options: LoraOptions, seed: int) -> Start:
    """A, uniform within 1 / sqrt(in) as in PEFT and seeded by its own name, and B, which is zero."""
    layout = site.layout
    rank = options.rank_of(site.names[0])
    a_shape = (*layout.stack, rank, layout.in_features)
    bound = 1 / math.sqrt(layout.in_features)
    size_per_name = math.prod(a_shape) // len(site.names)
    a = np.stack([generator(seed, join(name, LORA_A)).uniform(-bound, bound, size_per_name) for name in site.names])
    b = np.zeros((*layout.stack, layout.out_features, rank), np.float32)
    return Start(a.reshape(a_shape).astype(np.float32), b)


def pissa_start(site: LinearSite, options: LoraOptions, seed: int, read: WeightReader) -> Start:
    """PiSSA's A and B for each matrix of a layer."""
    start = random_start(site, options, seed)
    scale = options.scale_of(site.names[0])
    for at in np.ndindex(site.layout.stack):
        weight = widen(read(site, at))
        if not np.isfinite(weight).all():
            raise UsageError(f"The weight of {site.names[0]} holds NaN or infinity. Check where the model came from.")
        start.a[at], start.b[at] = pissa.principal_start(weight, start.a[at], scale, options.init)
    return start


def shared_pissa_starts(
    sites: Sequence[LinearSite], options: LoraOptions, seed: int, read: WeightReader, group: ProcessGroup
) -> dict[str, Start]:
    """`pissa_start` of each layer, by path. The processes share the work, and so all have the same bits."""
    starts = {}
    for first in range(0, len(sites), group.size):
        turn = sites[first : first + group.size]
        templates = [random_start(site, options, seed) for site in turn]
        values = np.zeros(max(a.size + b.size for a, b in templates), np.float32)
        failure = None
        if group.rank < len(turn):
            try:
                a, b = pissa_start(turn[group.rank], options, seed, read)
                values[: a.size + b.size] = np.concatenate([a.ravel(), b.ravel()])
            except UsageError as error:
                failure = str(error)
        if failures := list(filter(None, group.exchange(failure))):
            raise UsageError(failures[0])
        for site, (a, b), found in zip(turn, templates, group.all_gather(values), strict=False):
            found_a, found_b, _ = np.split(np.asarray(found), [a.size, a.size + b.size])
            starts[site.path] = Start(found_a.reshape(a.shape), found_b.reshape(b.shape))
    return starts


def fill_start(model: Module, site: LinearSite, start: Start, device: Any) -> None:
    """Set a layer's A and B, and under PiSSA its record of them."""
    values = {LORA_A: start.a, LORA_B: start.b, PISSA_A: start.a.view(np.int32), PISSA_B: start.b.view(np.int32)}
    for role, value in values.items():
        if role in site.layout.parameters:
            # A copy, since PyTorch would share the memory, and train the record too.
            backend_of(model).fill(model, site.path_of(role), value.copy().__getitem__, device)


def fill_magnitudes(model: Module, site: LinearSite, options: LoraOptions, device: Any) -> None:
    """Set DoRA's magnitudes to the norms of the weight that the layer holds. On a mesh, every process must call it."""
    backend = backend_of(model)
    parameters = backend.parameters(site.module)
    scale = options.scale_of(site.names[0])

    def part(at: tuple[int, ...], role: str) -> Array:
        return backend.to_numpy(parameters[site.layout.parameters[role].path].value, at)

    def norms(at: tuple[int, ...]) -> Array:
        weight = base_weight(site.layout, partial(part, at))
        return np.sqrt(dora.squared_norms(weight, part(at, LORA_A), part(at, LORA_B), scale))

    magnitudes = np.stack([norms(at) for at in np.ndindex(site.layout.stack)]).reshape(*site.layout.stack, -1)
    backend.fill(model, site.path_of(MAGNITUDE), magnitudes.__getitem__, device)
