"""One phase of a `Step`, as it is traced: gradient accumulation over the micro-batches, and the optimizers' update."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from meshwright.modules.jax import Frozen, Observed
from meshwright_train.optimizers.jax.rates import last_rate
from meshwright_train.step import Models, Phase, Step
from meshwright_train.step.batches import Accumulated, MicroBatch, Sums, at_least_one, loss_pair, mean, sums_and_counts
from meshwright_train.step.jax.passes import accumulate, apply, widened


def train_phase(
    step: Step, phase: Phase, models: dict[str, Any], optimizers: dict[str, Any], loss_scale: Any, batches: list[Any]
) -> tuple[dict[str, Any], Any]:
    """Train the phase's models in place.

    Args:
        step: Gives the run and the clipping.
        phase: Gives the loss, and the models that train.
        models: Traced copies of all the step's models.
        optimizers: Traced copies of all its optimizers.
        loss_scale: The phase's, or None.
        batches: The arrays of each micro-batch.

    Returns:
        The values to report, and the next loss scale.
    """
    loss = _PhaseLoss(step.models, phase, models, optimizers, batches)
    accumulated = loss.accumulate_gradients(1 if loss_scale is None else loss_scale.value)
    pairs = {name: (models[name], optimizers[name]) for name in phase.models}
    rates = []

    def update(gradients: Any, mean_loss: Any) -> Any:
        for name, (model, optimizer) in pairs.items():
            line_search = {}
            if isinstance(optimizer.tx, optax.GradientTransformationExtraArgs):
                line_search = {"value": mean_loss, "grad": nnx.as_pure(gradients[name]), "value_fn": loss.mean_at}
            optimizer.update(model, gradients[name], **line_search)
            if (rate := last_rate(optimizer)) is not None:
                rates.append(_copy(rate))
        return nnx.state(pairs)

    # New variables around the same arrays, since `update` changes the variables in place.
    previous = jax.tree.map(lambda x: x, nnx.state(pairs))
    may_skip = loss_scale is not None
    state, values = apply(step.models.run, accumulated, update, previous, clip_norm=step.clip_norm, may_skip=may_skip)
    nnx.update(pairs, state)
    if rates:
        values.setdefault("lr", rates[0])
    if loss_scale is not None:
        loss_scale = loss_scale.adjust(~values["skipped"])
        values["loss_scale"] = _copy(loss_scale.value)
    return values, loss_scale


class _PhaseLoss:
    """A phase's loss as a pure function of the models' state.

    That is split into the `params` that train in this phase, the `observed` maxima that the backward pass raises, the
    frozen weights, and the `rest`, which the forward pass may change.
    """

    def __init__(
        self, models: Models, phase: Phase, copies: dict[str, Any], optimizers: dict[str, Any], batches: list[Any]
    ) -> None:
        self._models = models
        self._phase = phase
        self._copies = copies
        self._batches = batches
        self._filters = {name: nnx.filterlib.to_predicate(optimizers[name].wrt) for name in phase.models}
        split: Any = nnx.split(copies, self._trains, Observed, Frozen, ...)
        self._graph, self._params, self._observed, self._frozen, self._rest = split

    def accumulate_gradients(self, scale: Any) -> Accumulated:
        """Run all micro-batches with the loss times `scale`, and write the state that they change into the models."""
        zeros = optax.tree.zeros_like(widened(self._params))
        carry = (zeros, jnp.float32(0), self._observed, self._rest)
        carry, sums = _scan_micro_batches(partial(self._add_micro_batch, scale), carry, self._batches)
        gradients, divisor, observed, rest = carry
        nnx.update(self._copies, observed, rest)
        factor = at_least_one(divisor) / at_least_one(sums["loss"][1]) / scale
        return Accumulated(sums, factor, gradients)

    def mean_at(self, model_params: Any) -> Any:
        """The mean loss with other weights for the phase's first model, for a line search."""
        params = nnx.merge_state(self._params, nnx.State({self._phase.models[0]: model_params}))
        params = jax.tree.unflatten(jax.tree.structure(self._params), jax.tree.leaves(params))
        total = 0
        for batch in self._batches:
            sums, _ = self._forward(self._rest, batch, params, self._observed)
            total = total + loss_pair(sums)
        return mean(total)

    def _trains(self, path: tuple[Any, ...], variable: Any) -> bool:
        model_name = path[0]
        return model_name in self._filters and self._filters[model_name](path[1:], variable)

    def _forward(self, rest: Any, batch: Any, params: Any, observed: Any) -> tuple[Sums, Any]:
        """A micro-batch's sums, and the next `rest`."""
        copies = nnx.merge(self._graph, params, observed, self._frozen, rest, copy=True)
        result = self._phase.loss(self._models.as_given(copies), batch)
        sums = sums_and_counts(self._models.run, result, MicroBatch(batch))
        states: Any = nnx.state(copies, self._trains, Observed, Frozen, ...)
        return sums, states[-1]

    def _add_micro_batch(self, scale: Any, carry: Any, batch: Any) -> Any:
        """The later counts are not known yet, so the first that is not 0 divides each. The factor corrects that."""
        gradients, divisor, observed, rest = carry

        def next_divisor(sums: Sums) -> Any:
            return jnp.where(divisor > 0, divisor, sums["loss"][1].astype(divisor.dtype))

        def weight_of(sums: Sums) -> Any:
            return scale / at_least_one(next_divisor(sums))

        forward = partial(self._forward, rest, batch)
        gradients, observed, sums, rest = accumulate(forward, self._params, observed, gradients, weight_of)
        return (gradients, next_divisor(sums), observed, rest), sums


def _scan_micro_batches(body: Callable[[Any, Any], Any], carry: Any, batches: list[Any]) -> Any:
    """Micro-batches of one shape are scanned, so that one at a time takes memory. The outputs are summed."""
    outputs = []
    for _, group in groupby(sorted(batches, key=_shapes), _shapes):
        same_shape = list(group)
        if len(same_shape) == 1:
            carry, output = body(carry, same_shape[0])
        else:
            stacked = jax.tree.map(lambda *arrays: jnp.stack(arrays), *same_shape)
            carry, output = jax.lax.scan(body, carry, stacked)
            output = jax.tree.map(lambda x: x.sum(0), output)
        outputs.append(output)
    return carry, jax.tree.map(lambda *terms: sum(terms), *outputs)


def _shapes(batch: Any) -> list[Any]:
    return [jnp.shape(x) for x in jax.tree.leaves(batch)]


def _copy(x: Any) -> Any:
    """A reported value must not be the state's own array, which the next step may donate."""
    return x + 0
