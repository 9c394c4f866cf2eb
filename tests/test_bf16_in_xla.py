"""XLA has few bf16 operations for a CPU, and takes the others by way of f32. These must not be among them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import meshwright as mw
import tiny
from meshwright.arrays.jax import compiler_options, gemm
from meshwright.modules.keys import FUSED_LINEAR
from meshwright.testing import assert_close
from meshwright_layers import KVCache, Pretrained
from meshwright_layers.kernels.jax.linear import linear

DEPTH, LENGTH = 5, 70


def half(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape), jnp.bfloat16)


def opened(folder, **plan):
    name = tiny.save(folder, "llama", num_hidden_layers=DEPTH)
    return Pretrained(mw.Plan(framework="jax", model={"name": name}, precision={"name": "bf16-mixed"}, **plan))


def written(function, *arguments):
    """The dtypes in which the program changes a part of an array that has each layer's tokens."""
    program = jax.jit(function, compiler_options=compiler_options("cpu")).lower(*arguments).compile().as_text()
    return set(re.findall(rf"= (\w+)\[{DEPTH},2,{LENGTH},\S+ (?:dynamic-update-slice|scatter)\(", program))


@pytest.mark.parametrize(("form", "a", "b"), [("nt", (24, 130), (40, 130)), ("tn", (130, 24), (130, 40))])
def test_a_product_of_transposes_can_be_transposed(form, a, b):
    a, b = half(*a), half(*b)
    wanted = np.einsum("ik,jk->ji" if form == "nt" else "ki,kj->ji", np.float64(a), np.float64(b))
    assert_close(jax.jit(lambda a, b: 2 * gemm(a, b, form).T)(a, b), 2 * wanted, 1e-6)


def test_one_row_is_multiplied_as_it_is_among_others():
    x, weight = half(3, 1, 96), half(200, 96)
    assert_close(np.float32(jax.jit(linear)(x[:1], weight)), np.float32(linear(x, weight)[:1]), 1e-3)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(linear, (1, 512)), (partial(gemm, form="nt"), (128, 512)), (partial(gemm, form="tn"), (384, 128))],
    ids=["one row", "nt", "tn"],
)
def test_a_weight_is_widened_only_where_a_plain_product_widens_it(function, shape):
    def widens(function, x):
        return "f32[384,512]" in jax.jit(function).lower(x, half(384, 512)).compile().as_text()

    assert widens(function, half(*shape)) == widens(gemm, half(128, 384))


def test_a_layer_does_not_rewrite_the_activations_of_the_others(tmp_path):
    graph, trained, rest = nnx.split(opened(tmp_path, quant={"name": "nf4"}, lora={}).load(), nnx.Param, ...)
    slopes = jax.grad(lambda trained, rest, ids: nnx.merge(graph, trained, rest)(ids, targets=ids).sum())
    assert written(slopes, trained, rest, jnp.ones((2, LENGTH), int)) == {"u16"}


def test_nor_does_one_that_recomputes_its_norms(tmp_path):
    FUSED_LINEAR.set(model := opened(tmp_path, quant={"name": "nf4"}, lora={}).load(), True)
    graph, trained, rest = nnx.split(model, nnx.Param, ...)
    slopes = jax.grad(lambda trained, rest, ids: nnx.merge(graph, trained, rest)(ids, targets=ids).sum())
    assert written(slopes, trained, rest, jnp.ones((2, LENGTH), int)) == {"u16"}


def test_nor_their_caches(tmp_path):
    pretrained, counts = opened(tmp_path), jnp.ones(2, int)
    graph, state = nnx.split(model := pretrained.load())

    def decode(state, caches):
        return nnx.merge(graph, state).decode(counts[:, None], counts, counts, caches)[1]

    caches = [stack.replace(is_empty=False) for stack in model.new_caches(KVCache.empty([LENGTH] * 2))]
    assert written(decode, state, caches) == {"u16"}
