"""Recomputation in Flax NNX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx

from meshwright.modules.jax import wrap_call
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.nn.fused_projections.jax import WEIGHT_PRODUCT

_Path = tuple[Any, ...]

_stock = jax.checkpoint_policies
# Quantized products and fused attention are no dots to JAX, so they name their results.
_POLICIES = {
    "dots": _stock.save_from_both_policies(
        _stock.save_only_these_names(WEIGHT_PRODUCT, "attention", "cpu_attention"), _stock.dots_saveable
    ),
    "dots_no_batch": _stock.save_from_both_policies(
        _stock.save_only_these_names(WEIGHT_PRODUCT), _stock.dots_with_no_batch_dims_saveable
    ),
    "full": None,
}
_IN_A_SCAN = {name: partial(jax.checkpoint, prevent_cse=False, policy=policy) for name, policy in _POLICIES.items()}


def recomputes_itself(model: nnx.Module) -> bool:
    return isinstance(model, Decoder)


def switch_on(model: Decoder, policy: str) -> None:
    model.recomputed = _IN_A_SCAN[policy]


def recompute_block(block: Any, policy: str) -> None:
    block.meshwright_remat = policy
    wrap_call(block, _call)


def _call(block: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs on a copy, and writes back only what the block changed.

    `nnx.remat` writes every variable back, which Flax refuses for those that a user's `jax.grad` closes over.
    """
    # Flags such as `deterministic` must stay Python values, and in the graph they do.
    nodes = (block, args, kwargs)
    graph, state = nnx.split(nodes)
    settings: dict[_Path, Any] = {}

    def run(state: Any) -> Any:
        copies = nnx.merge(graph, state, copy=True)
        values_before = {path: jax.tree.leaves(item) for path, item in nnx.to_flat_state(nnx.state(copies))}
        settings_before = _settings(copies)
        result = call(copies[0], *copies[1], **copies[2])
        settings.update(item for item in _settings(copies).items() if item not in settings_before.items())
        after = nnx.to_flat_state(nnx.state(copies))
        changed = [(path, item) for path, item in after if not _is_same(item, values_before.get(path))]
        return result, nnx.from_flat_state(changed)

    result, changed = jax.checkpoint(run, policy=_POLICIES[block.meshwright_remat])(state)
    nnx.update(nodes, changed)
    if settings:
        modules = dict(nnx.iter_graph(nodes))
        for (*path, name), value in settings.items():
            setattr(modules[tuple(path)], name, value)
    return result


def _is_same(item: Any, leaves: list[Any] | None) -> bool:
    return leaves is not None and list(map(id, jax.tree.leaves(item))) == list(map(id, leaves))


def _settings(nodes: Any) -> dict[_Path, Any]:
    """The modules' plain attributes, such as a count of calls."""
    return {
        (*path, name): value
        for path, node in nnx.iter_graph(nodes)
        if isinstance(node, nnx.Module)
        for name, value in vars(node).items()
        if isinstance(value, bool | int | float | str | None)
    }
