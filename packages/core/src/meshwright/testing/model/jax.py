"""The suites' model and its training in JAX."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from meshwright.runtime.jax import JaxRun
from meshwright.runtime.run import Run
from meshwright.testing.model import LEARNING_RATE, MAX_NORM, MOMENTUM


class _CallsForward(nnx.Module):
    forward: Any

    def __call__(self, *args: Any) -> Any:
        return self.forward(*args)


@cache
def module(part: type) -> type:
    metaclass: Any = type(_CallsForward)
    subclass: type = metaclass(part.__name__, (part, _CallsForward), {})
    return subclass


def module_list(modules: list[Any]) -> Any:
    return nnx.List(modules)


def parameter(value: Any) -> Any:
    return nnx.Param(jnp.asarray(value))


def _constant_init(value: Any) -> Any:
    return lambda *_: jnp.asarray(value)


def linear(weight: Any, bias: Any = None) -> nnx.Linear:
    values = {"kernel_init": _constant_init(weight.T), "bias_init": _constant_init(bias)}
    return nnx.Linear(weight.shape[1], len(weight), use_bias=bias is not None, **values, rngs=nnx.Rngs(0))


def embedding(weight: Any) -> nnx.Embed:
    return nnx.Embed(len(weight), weight.shape[1], embedding_init=_constant_init(weight), rngs=nnx.Rngs(0))


def train(run: Run, model: Any, steps: Iterable[list[Any]]) -> Iterator[tuple[float, float]]:
    assert isinstance(run, JaxRun)
    graph, weights, *rest = nnx.split(model, nnx.Param, ...)

    @jax.jit
    @jax.value_and_grad
    def differentiate(weights: Any, tokens: Any, targets: Any, loss_mask: Any) -> Any:
        return run.mean(nnx.merge(graph, weights, *rest)(tokens, targets), loss_mask)

    def update(weights: Any, momenta: Any, micro_gradients: Any) -> Any:
        gradients = jax.tree.map(lambda *terms: sum(terms), *micro_gradients)
        gradients, norm = run.clip_gradients(gradients, MAX_NORM)
        momenta = jax.tree.map(lambda momentum, gradient: MOMENTUM * momentum + gradient, momenta, gradients)
        weights = jax.tree.map(lambda weight, momentum: weight - LEARNING_RATE * momentum, weights, momenta)
        return weights, momenta, norm

    shardings = jax.tree.map(lambda x: x.sharding, weights)
    momenta = jax.jit(lambda: jax.tree.map(lambda x: jnp.zeros(x.shape), weights), out_shardings=shardings)()
    step = jax.jit(update, out_shardings=(shardings, shardings, run.replicated()))
    for batches in steps:
        # One program at a time, since two that wait for their collectives can block each other on a CPU.
        results = [jax.block_until_ready(differentiate(weights, *run.shard_batch(batch))) for batch in batches]
        weights, momenta, norm = step(weights, momenta, [gradients for _, gradients in results])
        nnx.update(model, weights)
        yield sum(float(loss) for loss, _ in results), float(norm)
