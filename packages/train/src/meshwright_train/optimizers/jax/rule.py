"""A rule as an optax transformation."""

from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright import trees
from meshwright.arrays import widen
from meshwright_checkpoint.state.stacks import Stack
from meshwright_train.optimizers.layout import Layout, TensorGroup, trainable_parameters

if TYPE_CHECKING:
    from meshwright_train.optimizers.rule import Rule


class RuleState(NamedTuple):
    """The optax state of a rule.

    Attributes:
        slots: The "count" of steps, and each slot by the parameters' paths.
        stacks: By a parameter's path, the statistics of each of its groups of tensors.
    """

    slots: dict[str, Any]
    stacks: dict[str, list[dict[str, Stack]]]


def transformation(rule: "Rule", layout: Layout | None, lr: Any, decays: Any) -> Any:
    """The rule with weight decay where `decays` says, at the rate `lr`. With no layout, it takes that of the tree."""
    return optax.chain(
        optax.GradientTransformation(partial(_init, rule, layout), partial(_update, rule, layout)),
        optax.add_decayed_weights(rule.weight_decay, decays),
        optax.scale_by_learning_rate(lr),
    )


def _init(rule: "Rule", layout: Layout | None, params: Any) -> RuleState:
    layout = layout or Layout.of(params)
    tensorwise_paths = rule.tensorwise_paths(layout)
    state = RuleState({"count": jnp.zeros((), jnp.int32)}, {})
    for path, parameter in trainable_parameters(params).items():
        dtype = jnp.promote_types(parameter.dtype, jnp.float32)
        groups = layout.tensors[path]
        for name in rule.slot_names(groups, path in tensorwise_paths):
            state.slots.setdefault(name, {})[path] = jnp.zeros_like(parameter, dtype)
        if path in tensorwise_paths:
            state.stacks[path] = [_zero_statistics(rule, group, dtype) for group in groups]
    return state


def _zero_statistics(rule: "Rule", group: TensorGroup, dtype: Any) -> dict[str, Stack]:
    return {
        name: Stack(jnp.zeros((len(group.names), *shape), dtype), group.statistic_names(name))
        for name, shape in rule.statistic_shapes(group).items()
    }


def _update(
    rule: "Rule", layout: Layout | None, gradients: Any, state: RuleState, params: Any = None
) -> tuple[Any, RuleState]:
    groups_by_path = (layout or Layout.of(gradients)).tensors
    count = optax.safe_increment(state.slots["count"])
    step = jnp.asarray(count, jnp.float32)
    slots = {name: dict(by_path) for name, by_path in state.slots.items() if name != "count"}
    stacks = {}

    def direction_of(path: str, gradient: jax.Array) -> Any:
        """It also puts the parameter's next state into `slots` and `stacks`."""
        parameter_slots = {name: by_path[path] for name, by_path in slots.items() if path in by_path}
        direction, next_slots = rule.elementwise_step(parameter_slots, widen(gradient), step)
        for name, value in next_slots.items():
            slots[name][path] = value
        if path in state.stacks:
            statistics = [_values_of(group_stacks) for group_stacks in state.stacks[path]]
            direction, statistics = rule.step_groups(groups_by_path[path], direction, statistics, step)
            stacks[path] = [_with_values(*pair) for pair in zip(state.stacks[path], statistics, strict=True)]
        return direction

    directions = trees.map_arrays(direction_of, gradients)
    return directions, RuleState(slots | {"count": count}, stacks)


def _values_of(stacks: dict[str, Stack]) -> dict[str, Any]:
    return {name: stack.value for name, stack in stacks.items()}


def _with_values(stacks: dict[str, Stack], values: dict[str, Any]) -> dict[str, Stack]:
    return {name: stack.replace(value=values[name]) for name, stack in stacks.items()}
