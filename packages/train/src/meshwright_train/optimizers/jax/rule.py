"""A rule as an optax transformation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from meshwright import trees
from meshwright.arrays import widen
from meshwright_checkpoint.state.stacks import Stack
from meshwright_train.optimizers.layout import Layout, trained
from meshwright_train.optimizers.rule import Rule, statistic_names


class RuleState(NamedTuple):
    """`slots` has the "count" of steps, and each slot by path. `stacks` has each parameter's statistics."""

    slots: dict[str, Any]
    stacks: dict[str, list[dict[str, Stack]]]


def transformation(rule: Rule, given: Layout | None, lr: Any, decays: Any) -> Any:
    def init(params: Any) -> RuleState:
        layout = given or Layout.of(params)
        coupled = rule.coupled(layout)
        state = RuleState({"count": jnp.zeros((), jnp.int32)}, {})
        for path, x in trained(params).items():
            dtype = jnp.promote_types(x.dtype, jnp.float32)
            own = layout.tensors[path]
            for name in rule.slots(own, path in coupled):
                state.slots.setdefault(name, {})[path] = jnp.zeros_like(x, dtype)
            if path in coupled:
                state.stacks[path] = [
                    {
                        name: Stack(jnp.zeros((len(tensors.names), *shape), dtype), statistic_names(name, tensors))
                        for name, shape in rule.statistics(tensors).items()
                    }
                    for tensors in own
                ]
        return state

    def update(gradients: Any, state: RuleState, params: Any = None) -> tuple[Any, RuleState]:
        layout = given or Layout.of(gradients)
        count = optax.safe_increment(state.slots["count"])
        slots = {name: dict(by_path) for name, by_path in state.slots.items() if name != "count"}
        step = jnp.asarray(count, jnp.float32)
        stacks = {}

        def direction(path: str, gradient: jax.Array) -> Any:
            own = {name: by_path[path] for name, by_path in slots.items() if path in by_path}
            x, new = rule.advance(own, widen(gradient), step)
            for name, value in new.items():
                slots[name][path] = value
            if (former := state.stacks.get(path)) is not None:
                statistics = [{name: stack.value for name, stack in each.items()} for each in former]
                x, statistics = rule.couple_all(layout.tensors[path], x, statistics, step)
                stacks[path] = [
                    {name: stack.replace(value=values[name]) for name, stack in each.items()}
                    for each, values in zip(former, statistics, strict=True)
                ]
            return x

        return trees.map_arrays(direction, gradients), RuleState(slots | {"count": count}, stacks)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(rule.weight_decay, decays),
        optax.scale_by_learning_rate(lr),
    )
