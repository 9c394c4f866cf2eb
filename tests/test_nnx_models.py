"""A researcher's own Flax models, each against the same model unprepared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import meshwright as mw
import meshwright_quant as mq
from meshwright.testing import assert_close
from meshwright_layers import merge_adapter

NF4 = {"name": "nf4"}
X = np.random.default_rng(0).standard_normal((2, 3, 64), np.float32)


def rounded(kernel, in_axes=1):
    matrix = kernel.reshape(np.prod(kernel.shape[:in_axes]), -1).T
    return mw.quantize(matrix, "nf4").dequantize().T.reshape(kernel.shape)


def attention():
    return nnx.MultiHeadAttention(4, 64, decode=False, bias_init=nnx.initializers.normal(1), rngs=nnx.Rngs(0))


def rounded_attention():
    model = attention()
    for layer in (model.query, model.key, model.value, model.out):
        layer.kernel[...] = rounded(layer.kernel[...], len(layer.axis))
    return model


def results(model):
    """Its output, and the gradient of its input."""

    def loss(x, model):
        y = model(x)
        return jnp.sum(jnp.sin(y)), y

    return jax.jit(jax.grad(loss, has_aux=True))(X, model)


def assert_same(found, wanted):
    for got, value in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert got.dtype == value.dtype
        assert_close(got, value, 1e-4, 1e-5)


class Deep(nnx.Module):
    def __init__(self):
        self.blocks = nnx.List([nnx.Linear(2048, 2048, rngs=nnx.Rngs(0)) for _ in range(16)])

    def __call__(self, x):
        for block in self.blocks:
            x = jnp.tanh(block(x))
        return x


def bytes_of_a_gradient(shape, **sections):
    model = mw.prepare(nnx.eval_shape(Deep), mw.Plan(lora={"rank": 8}, **sections))
    graph, trained, rest = nnx.split(model, nnx.Param, ...)

    def loss(trained, rest, x):
        merged = nnx.merge(graph, trained, rest)
        return jnp.mean((jax.vmap(merged) if len(shape) > 2 else merged)(x) ** 2)

    compiled = jax.jit(jax.grad(loss)).lower(trained, rest, jax.ShapeDtypeStruct(shape, jnp.float32)).compile()
    memory = compiled.memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes


@pytest.mark.parametrize(
    ("shape", "sections"),
    [
        ((256, 2048), {"quant": NF4}),
        ((256, 2048), {"quant": {"name": "nf4-dq"}, "model": {"remat": "full"}}),
        ((8, 32, 2048), {"quant": NF4, "kernels": {"quantized_matmul": "portable"}}),
        ((96, 2048), {"quant": NF4}),
    ],
)
def test_quantized_weights_take_less_memory_in_a_plain_jit(shape, sections):
    dense_weights = 16 * 2048 * 2048 * 4
    assert bytes_of_a_gradient(shape, **sections) < dense_weights / 2


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(64, 64, rngs=rngs)
        self.norm = nnx.BatchNorm(64, rngs=rngs)
        self.dropout = nnx.Dropout(0.5)
        self.calls = 0

    def __call__(self, x, rngs, *, deterministic):
        self.calls += 1
        self.mean = nnx.Intermediate(x.mean())
        return self.dropout(self.norm(self.linear(x)), rngs=rngs, deterministic=deterministic)


def test_a_recomputed_block_keeps_its_effects():
    def effects(plan):
        model = mw.prepare(nnx.Sequential(Noisy(nnx.Rngs(0))), plan)
        block, rngs = model.layers[0], nnx.Rngs(1)
        outputs = [block(X, rngs, deterministic=False) for _ in range(2)]
        assert block.calls == 2
        return outputs, nnx.state(model)

    assert_same(effects(mw.Plan(model={"remat": "full"})), effects(mw.Plan()))


def test_a_plain_grad_passes_through_recomputed_blocks():
    def gradients(**sections):
        model = mw.prepare(nnx.Sequential(nnx.Linear(64, 8, rngs=nnx.Rngs(0))), mw.Plan(lora={"rank": 2}, **sections))
        graph, trained, rest = nnx.split(model, nnx.Param, ...)
        trained = jax.tree.map(lambda x: x + 0.1, trained)
        return jax.jit(jax.grad(lambda trained: jnp.mean(nnx.merge(graph, trained, rest)(X) ** 2)))(trained)

    assert_same(gradients(quant=NF4, model={"remat": "full"}), gradients(quant=NF4))


def test_a_policy_casts_stand_ins():
    layer = linen.Dense(8)
    params = layer.init(jax.random.key(0), X)["params"]
    weight = mw.quantize(params["kernel"].T, "nf4")
    narrow, x = mq.Policy.parse("c=f16").cast_to_compute(({**params, "kernel": mq.stand_in(weight).T}, X))
    assert mq.implicit(layer.apply)({"params": narrow}, x).dtype == jnp.float16
    assert np.array_equal(narrow["kernel"].array.scales, weight.scales)


@pytest.mark.parametrize("dtype", [jnp.int32, jnp.float32, "tokens"])
def test_a_precision_leaves_a_modules_own_dtype(dtype):
    model = nnx.Sequential(nnx.Linear(64, 8, dtype=jnp.float32, rngs=nnx.Rngs(0)))
    model.dtype = dtype
    mw.prepare(model, mw.Plan(precision={"name": "bf16-mixed"}))
    assert model.dtype == dtype
    assert model(X).dtype == jnp.bfloat16
    assert [note.name for note in mw.report(model).notes if note.stage == "precision" and not note.changed] == ["dtype"]


def doubling(*args, **kwargs):
    return 2 * jax.lax.dot_general(*args, **kwargs)


def linear(**options):
    return nnx.Linear(64, 8, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0), **options)


def lora_linear():
    return nnx.LoRALinear(64, 8, lora_rank=2, b_initializer=nnx.initializers.ones, rngs=nnx.Rngs(0))


@pytest.mark.parametrize(
    "build",
    [
        lambda: linear(dot_general=doubling),
        lambda: linear(dtype=jnp.bfloat16, preferred_element_type=jnp.float32),
        lambda: nnx.LinearGeneral(64, (2, 4), dot_general_cls=lambda: doubling, rngs=nnx.Rngs(0)),
        lora_linear,
    ],
)
def test_a_quantized_layer_keeps_what_its_user_added(build):
    model, dense = mw.prepare(build(), mw.Plan(quant=NF4)), build()
    dense.kernel[...] = rounded(dense.kernel[...])
    assert model.codes[...].dtype == jnp.uint8
    assert_same(results(model), results(dense))
    assert len(jax.tree.leaves(nnx.state(model, nnx.LoRAParam))) == len(
        jax.tree.leaves(nnx.state(dense, nnx.LoRAParam))
    )


@pytest.mark.parametrize(
    "sections",
    [{"kernels": {"matmul": "reference"}}, {"quant": NF4 | {"train": True}}, {"precision": {"name": "fp8-row"}}],
)
def test_no_product_replaces_a_layers_own(sections):
    model = mw.prepare(nnx.Sequential(linear(dot_general=doubling), linear()), mw.Plan(**sections))
    dense = linear(dot_general=doubling, dtype=model.layers[0].dtype)
    assert_same(model.layers[0](X), dense(X))
    assert "a product of its own" in str(mw.report(model))


@pytest.mark.parametrize("trains", [False, True])
def test_flaxs_attention_is_quantized(trains):
    model = mw.prepare(attention(), mw.Plan(quant=NF4 | {"train": trains}))
    assert_same(results(model), results(rounded_attention()))


@pytest.mark.parametrize("build", [attention, lora_linear])
def test_the_matmul_op_serves_flaxs_other_layers(build):
    model = mw.prepare(build(), mw.Plan(kernels={"matmul": "reference"}))
    assert "the matmul op" in str(mw.report(model))
    assert_same(results(model), results(build()))


@pytest.mark.parametrize("quant", [None, NF4])
def test_flaxs_attention_is_adapted(quant):
    model = mw.prepare(attention(), mw.Plan(quant=quant, lora={"rank": 2}))
    dense = rounded_attention() if quant else attention()
    for name in ("query", "key", "value", "out"):
        layer, kernel = getattr(model, name), getattr(dense, name).kernel
        layer.lora_B[...] = 0.1 * jax.random.normal(jax.random.key(0), layer.lora_B.shape)
        kernel[...] += 2 * (layer.lora_B[...] @ layer.lora_A[...]).T.reshape(kernel.shape)
        assert_same(layer.kernel, kernel[...])
    assert_same(results(model), results(dense))


def test_merging_into_quantized_attention_is_refused_before_anything_changes():
    model = mw.prepare(attention(), mw.Plan(quant=NF4, lora={"rank": 2}))
    with pytest.raises(mw.UsageError, match="cannot be made dense again"):
        merge_adapter(model)
    assert_same(results(model), results(rounded_attention()))
