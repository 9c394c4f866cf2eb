"""Fills the adapter of a model that was prepared without weights, and takes PiSSA's start out of its base."""

import itertools
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from meshwright import Plan, UsageError
from meshwright.arrays import Array
from meshwright.modules import LinearSite, Module, backend_of, join, linear_sites
from meshwright.runtime.process_group import ProcessGroup, current_group
from meshwright.runtime.run import active
from meshwright.state_map import Index, extent
from meshwright_layers.hf.files.adapter import Adapter
from meshwright_layers.hf.weights import Checkpoint
from meshwright_layers.keys import LORA
from meshwright_layers.transforms.lora import pissa
from meshwright_layers.transforms.lora.initial_values import (
    fill_magnitudes,
    fill_start,
    random_start,
    shared_pissa_starts,
)
from meshwright_layers.transforms.lora.parts import has_adapter
from meshwright_layers.transforms.lora.pissa import Start
from meshwright_layers.transforms.lora.targets import tied_head
from meshwright_layers.transforms.lora.tokens import row_ids, row_paths

_log = logging.getLogger("meshwright.layers")


def load_weights(
    checkpoint: Checkpoint,
    adapter: Adapter | None,
    plan: Plan,
    device: Any,
    load_buffer: Callable[[Module, str, Array], None],
) -> None:
    """Fill the whole model: its base, and any adapter."""
    model = checkpoint.model
    _start_adapter(checkpoint, adapter, plan, device).load(device, load_buffer)
    if adapter is not None:
        adapter.load_into(model, device)  # After the base, whose values the modules that it trains in full replace.
    elif plan.lora is not None and plan.lora.dora:
        for site in filter(has_adapter, linear_sites(model)):
            fill_magnitudes(model, site, plan.lora, device)


def fill_adapter(checkpoint: Checkpoint, adapter: Adapter | None, plan: Plan, device: Any) -> None:
    """Fill the adapter from its files or with initial values, but for new magnitudes, which need the base."""
    _start_adapter(checkpoint, adapter, plan, device)
    if adapter is not None:
        adapter.load_into(checkpoint.model, device)


def _start_adapter(checkpoint: Checkpoint, adapter: Adapter | None, plan: Plan, device: Any) -> Checkpoint:
    """Give the adapter those initial values that no file of it replaces.

    Returns:
        The base that goes with it.
    """
    if plan.lora is None:
        return checkpoint
    model = checkpoint.model
    for path, table in row_paths(model).items():
        rows = checkpoint.read_rows(join(table.path, "weight"), row_ids(model, path))
        backend_of(model).fill(model, path, rows.__getitem__, device)
    sites = list(filter(has_adapter, linear_sites(model)))
    starts = _pissa_starts(checkpoint, adapter, plan, sites) if plan.lora.is_pissa else {}
    if adapter is None or plan.lora.is_pissa:
        for site in sites:
            fill_start(model, site, starts.get(site.path) or random_start(site, plan.lora, plan.seed), device)
    base = without_starts(checkpoint, starts)
    if adapter is not None:
        adapter.check_frozen_copies(partial(_read_by_name, base))
    return base


def without_starts(checkpoint: Checkpoint, starts: Mapping[str, Start]) -> Checkpoint:
    """The base that PiSSA leaves, given the starts by their layers' paths."""
    if not starts:
        return checkpoint
    options = LORA.of(checkpoint.model)

    def residual(tensor: str, index: Index, values: Array) -> Array:
        site = checkpoint.layers.get(tensor)
        if site is None or site.path not in starts or not tensor.endswith("weight"):
            return values
        a, b = starts[site.path]
        stack = index[:-2]
        rows, columns = index[-2:][::-1] if site.layout.transposed else index[-2:]
        a = a[(*stack, slice(None), columns)]
        b = b[(*stack, rows)]
        scale = options.scale_of(site.names[0])
        result = np.empty(extent(index), np.float32)
        for at in itertools.product(*map(range, extent(stack))):  # One matrix at a time, since it works in f64.
            kept = pissa.residual(site.layout.as_matrix(values[at]), Start(a[at], b[at]), scale)
            result[at] = site.layout.as_stored(kept)
        return result

    return replace(checkpoint, adjust=residual)


def stored_twin(checkpoint: Checkpoint, tensor: str) -> str:
    """The tensor itself, or if the files lack it, one that is tied to it."""
    if tensor in checkpoint.state_map.by_live:
        return tensor
    parameters = backend_of(checkpoint.model).parameters(checkpoint.model)
    identity = parameters[checkpoint.path_of(tensor)].identity
    paths = {other: checkpoint.path_of(other) for other in checkpoint.state_map.by_live}
    return next(other for other, path in paths.items() if path in parameters and parameters[path].identity == identity)


def _pissa_starts(
    checkpoint: Checkpoint, adapter: Adapter | None, plan: Plan, sites: list[LinearSite]
) -> dict[str, Start]:
    """By path, the start of each layer. A tied head has none of PiSSA's, since the embeddings need all its weight."""
    saved = {} if adapter is None else {site.path: adapter.saved_start(site) for site in sites}
    starts = {path: start for path, start in saved.items() if start is not None}
    head = tied_head(checkpoint.model)
    missing = [site for site in sites if site.path not in starts and (head is None or site.path != head.path)]
    if adapter is not None and not starts and head is not None and has_adapter(head):
        raise UsageError(
            f"The adapter {adapter.source.name} took PiSSA's start out of a tied head, and so out of the embeddings. "
            "Merge it with PEFT."
        )
    if not missing:
        return starts
    _log.info("Finding PiSSA's start, by an SVD of each adapted weight.")

    def read(site: LinearSite, at: tuple[int, ...]) -> Array:
        return site.layout.as_matrix(checkpoint.read(join(site.path, "weight"), at))

    group = ProcessGroup() if active.run is None else current_group(active.run.framework)
    return starts | shared_pissa_starts(missing, plan.lora, plan.seed, read, group)


def _read_by_name(checkpoint: Checkpoint, name: str) -> Array | None:
    """A tensor of a linear layer that is not stacked."""
    module, _, role = name.rpartition(".")
    site = next((site for site in linear_sites(checkpoint.model) if site.names == (module,)), None)
    if site is None or (role == "bias" and role not in site.layout.parameters):
        return None
    return checkpoint.read(stored_twin(checkpoint, join(site.path, role)))
