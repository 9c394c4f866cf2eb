"""Gradient checkpointing in Flax NNX."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from meshwright.modules.jax import wrap_call
from meshwright.modules.keys import Key
from meshwright_layers.models.jax.decoder import Decoder
from meshwright_layers.nn.fused_projections.jax import WEIGHT_MATMUL

_Path = tuple[Any, ...]

_INPUT = "block_input"
_POLICY_NAME = Key[str]("remat")

_policies = jax.checkpoint_policies
# Quantized matmuls and fused attention are no dots to JAX, so they name their results.
_POLICIES = {
    "dots": _policies.save_from_both_policies(
        _policies.save_only_these_names(WEIGHT_MATMUL, "attention", "cpu_attention"), _policies.dots_saveable
    ),
    "dots_no_batch": _policies.save_from_both_policies(
        _policies.save_only_these_names(WEIGHT_MATMUL), _policies.dots_with_no_batch_dims_saveable
    ),
    "full": None,
    "offload": _policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=[_INPUT],
        offload_src="device",
        offload_dst="pinned_host",
    ),
}


def _checkpoint_in_scan(policy: str, layer: Callable[..., Any]) -> Callable[..., Any]:
    def naming_input(x: Any, *others: Any) -> Any:
        return layer(checkpoint_name(x, _INPUT), *others)

    return jax.checkpoint(naming_input if policy == "offload" else layer, prevent_cse=False, policy=_POLICIES[policy])


_CHECKPOINT_IN_SCAN = {name: partial(_checkpoint_in_scan, name) for name in _POLICIES}


def has_native_checkpointing(model: nnx.Module) -> bool:
    return isinstance(model, Decoder)


def enable_native_checkpointing(model: Decoder, policy: str) -> None:
    model.recomputed = _CHECKPOINT_IN_SCAN[policy]


def checkpoint_block(block: nnx.Module, policy: str) -> None:
    _POLICY_NAME.set(block, policy)
    wrap_call(block, _checkpointed_call)


def _checkpointed_call(block: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs on a copy, and writes back only what the block changed.

    `nnx.remat` writes every variable back, which Flax refuses for those that a user's `jax.grad` closes over.
    """
    # Flags such as `deterministic` must stay Python values, and in the graph they do.
    nodes = (block, args, kwargs)
    graph, state = nnx.split(nodes)
    changed_attributes: dict[_Path, Any] = {}

    def run(state: Any) -> Any:
        copies = nnx.merge(graph, state, copy=True)
        leaves_before = {path: jax.tree.leaves(variable) for path, variable in nnx.to_flat_state(nnx.state(copies))}
        attributes_before = _plain_attributes(copies)
        block_copy, args_copy, kwargs_copy = copies
        if _POLICY_NAME.of(block) == "offload" and args_copy and isinstance(args_copy[0], jax.Array):
            args_copy = (checkpoint_name(args_copy[0], _INPUT), *args_copy[1:])
        result = call(block_copy, *args_copy, **kwargs_copy)
        for path, value in _plain_attributes(copies).items():
            if (path, value) not in attributes_before.items():
                changed_attributes[path] = value
        variables = nnx.to_flat_state(nnx.state(copies))
        changed = [(path, variable) for path, variable in variables if not _holds(variable, leaves_before.get(path))]
        return result, nnx.from_flat_state(changed)

    result, changed_state = jax.checkpoint(run, policy=_POLICIES[_POLICY_NAME.of(block)])(state)
    nnx.update(nodes, changed_state)
    if changed_attributes:
        modules = dict(nnx.iter_graph(nodes))
        for (*module_path, name), value in changed_attributes.items():
            setattr(modules[tuple(module_path)], name, value)
    return result


def _holds(variable: Any, leaves: list[Any] | None) -> bool:
    """Whether the variable still holds these very arrays."""
    return leaves is not None and list(map(id, jax.tree.leaves(variable))) == list(map(id, leaves))


def _plain_attributes(nodes: Any) -> dict[_Path, Any]:
    """The modules' attributes that are Python values, such as a count of calls."""
    return {
        (*path, name): value
        for path, node in nnx.iter_graph(nodes)
        if isinstance(node, nnx.Module)
        for name, value in vars(node).items()
        if isinstance(value, bool | int | float | str | None)
    }
