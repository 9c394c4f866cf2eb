"""Traces a function with dense arrays, and evaluates its jaxpr with stand-ins in their place.

An equation that holds jaxprs is built again by the public function that made it, such as `lax.scan`,
because the primitives' parameters change between versions of JAX.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal

from meshwright_quant.implicit_arrays.jax.primitives import RULES
from meshwright_quant.implicit_arrays.jax.pytree import StandIn, is_quantized, is_stand_in, materialized, stack_axes


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only stand-ins are traced, so the other arguments, and results that are not arrays, can be anything."""
    leaves, tree = jax.tree.flatten((args, kwargs), is_leaf=is_stand_in)
    stand_ins = list(filter(is_stand_in, leaves))
    if not stand_ins:
        return function(*args, **kwargs)
    traced_results = []

    def flat_function(*arrays: Any) -> list[Any]:
        args, kwargs = jax.tree.unflatten(tree, _substitute(leaves, is_stand_in, arrays))
        results, result_tree = jax.tree.flatten(function(*args, **kwargs))
        traced_results.append((results, result_tree))
        return list(filter(_is_traced, results))

    dense_shapes = [jax.eval_shape(StandIn.materialize, w) for w in stand_ins]
    jaxpr = jax.make_jaxpr(flat_function)(*dense_shapes)
    results, result_tree = traced_results[0]
    values = [value if is_stand_in(value) else jnp.asarray(value) for value in _evaluate(jaxpr, *stand_ins)]
    return jax.tree.unflatten(result_tree, _substitute(results, _is_traced, values))


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _substitute(values: Sequence[Any], is_replaced: Callable[[Any], bool], replacements: Sequence[Any]) -> list[Any]:
    remaining = iter(replacements)
    return [next(remaining) if is_replaced(value) else value for value in values]


def _evaluate(closed: Any, *args: Any) -> list[Any]:
    jaxpr = getattr(closed, "jaxpr", closed)
    constants = getattr(closed, "consts", ())
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))
    last_reader = {var: eqn for eqn in jaxpr.eqns for var in eqn.invars if not isinstance(var, Literal)}
    last_reader.update({var: None for var in jaxpr.outvars if not isinstance(var, Literal)})

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
        with source_info_util.user_context(eqn.source_info.traceback, name_stack=scope), eqn.ctx.manager:
            values.update(zip(eqn.outvars, _apply(eqn, *map(read, eqn.invars)), strict=True))
        for var in eqn.invars:  # Free what is no longer needed: outside jit, these are real arrays.
            if not isinstance(var, Literal) and last_reader[var] is eqn:
                values.pop(var, None)
    return list(map(read, jaxpr.outvars))


def _apply(eqn: JaxprEqn, *args: Any) -> Any:
    rule = _NESTED_RULES.get(eqn.primitive.name) or RULES.get(eqn.primitive.name)
    if rule and any(map(is_stand_in, args)):
        result = rule(eqn, *args)
        if result is not NotImplemented:
            return result if eqn.primitive.multiple_results else [result]
    return _bind(eqn, *args)


def _bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """The equation as it was traced, on dense arrays."""
    result = eqn.primitive.bind(*materialized(args), **eqn.primitive.get_bind_params(eqn.params))
    return list(result) if eqn.primitive.multiple_results else [result]


def _evaluate_dense(jaxpr: Any, *args: Any) -> list[Any]:
    """For branches and loop bodies, whose results must have one structure every time."""
    return materialized(_evaluate(jaxpr, *args))


def _jit(eqn: JaxprEqn, *args: Any) -> Any:
    def constrained(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            lax.with_sharding_constraint(value, sharding)
            if isinstance(sharding, jax.sharding.Sharding) and not is_stand_in(value)
            else value
            for value, sharding in zip(values, shardings, strict=True)
        ]

    # Inlined: a new jit would be compiled on every call, for each of jax.numpy's jitted functions too.
    results = _evaluate(eqn.params["jaxpr"], *constrained(args, eqn.params["in_shardings"]))
    return constrained(results, eqn.params["out_shardings"])


def _checkpoint(eqn: JaxprEqn, *args: Any) -> Any:
    prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
    if prevent_cse and eqn.params["differentiated"]:
        # This is the rematerialized pass itself, which XLA would otherwise merge with the forward pass.
        args = lax.optimization_barrier(args)
    body = partial(_evaluate, eqn.params["jaxpr"])
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=eqn.params["policy"])(*args)


def _cond(eqn: JaxprEqn, index: Any, *args: Any) -> Any:
    if eqn.params.get("branches_platforms") is not None:  # lax.switch would lower other platforms' branches.
        return NotImplemented
    return lax.switch(index, [partial(_evaluate_dense, branch) for branch in eqn.params["branches"]], *args)


# JAX turns a carry that the body hands on unchanged into a constant, so the loops' carries can be dense.
def _while(eqn: JaxprEqn, *args: Any) -> Any:
    condition = eqn.params["cond_jaxpr"]
    body = eqn.params["body_jaxpr"]
    condition_constants, body_constants, initial = _split(args, eqn.params["cond_nconsts"], eqn.params["body_nconsts"])
    batch_shape = condition.out_avals[0].shape  # Under vmap, each element has its own condition.

    def continues(carry: list[Any]) -> Any:
        return _evaluate(condition, *condition_constants, *carry)[0]

    def step(carry: list[Any]) -> list[Any]:
        updated = _evaluate_dense(body, *body_constants, *carry)
        if not batch_shape:
            return updated
        mask = partial(lax.broadcast_in_dim, continues(carry), broadcast_dimensions=range(len(batch_shape)))
        return [lax.select(mask(old.shape), new, old) for new, old in zip(updated, carry, strict=True)]

    return lax.while_loop(lambda carry: jnp.any(continues(carry)), step, materialized(initial))


def _scan(eqn: JaxprEqn, *args: Any) -> Any:
    if "ft_in" in eqn.params:  # JAX 0.11
        constant_count, carry_count, _ = (len(list(group)) for group in eqn.params["ft_in"].unpack())
    else:
        constant_count = eqn.params["num_consts"]
        carry_count = eqn.params["num_carry"]
    constants, initial, scanned = _split(args, constant_count, carry_count)

    def step(carry: list[Any], xs: list[Any]) -> tuple[list[Any], list[Any]]:
        results = _evaluate(eqn.params["jaxpr"], *constants, *carry, *xs)
        stackable = materialized(results[carry_count:], unless=lambda w: is_quantized(w) and w.ndim >= 2)
        return materialized(results[:carry_count]), stackable

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(step, materialized(initial), materialized(scanned, unless=stack_axes), **options)
    return [*carry, *ys]


def _split(args: Sequence[Any], first: int, second: int) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """Two groups of these lengths, and the rest."""
    return args[:first], args[first : first + second], args[first + second :]


def _custom_jvp(eqn: JaxprEqn, *args: Any) -> Any:
    function = jax.custom_jvp(lambda *args: _evaluate_dense(eqn.params["call_jaxpr"], *args))
    # The rule gets dense weights: JAX transposes its matmuls of tangents, and cannot transpose a kernel.
    function.defjvp(lambda primals, tangents: jax.jvp(partial(_bind, eqn), primals, tangents))
    return function(*args)


def _custom_vjp(eqn: JaxprEqn, *args: Any) -> Any:
    """The user's two rules are reached by `jax.vjp` of the equation, and interpreted in their turn."""

    def forward(*primals: Any) -> Any:
        # Only these may be differentiated: the others include what the function closed over.
        is_varied = [not is_stand_in(primal) and primal.perturbed for primal in primals]

        def linearize(*values: Any) -> Any:
            def of_varied(varied: dict[int, Any]) -> list[Any]:
                return _bind(eqn, *(varied.get(index, value) for index, value in enumerate(values)))

            return jax.vjp(of_varied, {index: value for index, value in enumerate(values) if is_varied[index]})

        results, pullback = call(linearize, *custom_vjp_primal_tree_values(primals))
        return materialized(results), pullback

    def backward(pullback: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        filled = [_zeros(ct) if isinstance(ct, SymbolicZero) else ct for ct in cotangents]
        (gradients,) = call(lambda pullback: pullback(filled), pullback)
        return tuple(materialized(map(gradients.get, range(len(eqn.invars)))))

    function = jax.custom_vjp(lambda *args: _evaluate_dense(eqn.params["call_jaxpr"], *args))
    function.defvjp(forward, backward, symbolic_zeros=True)
    # The rule gives the gradient of a dense array, so a type that may train has to be one.
    return function(*materialized(args, unless=is_quantized))


def _zeros(like: Any) -> Any:
    return (np if like.dtype == jax.dtypes.float0 else jnp).zeros(like.shape, like.dtype)


# For the primitives that hold jaxprs.
_NESTED_RULES: dict[str, Callable[..., Any]] = {
    "jit": _jit,
    "closed_call": lambda eqn, *args: _evaluate(eqn.params["call_jaxpr"], *args),
    "remat2": _checkpoint,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "custom_jvp_call": _custom_jvp,
    "custom_vjp_call": _custom_vjp,
}
