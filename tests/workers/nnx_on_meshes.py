"""Flax models on four devices of one process, each against one device."""

import os
import traceback

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import meshwright as mw
import meshwright_sharding as sharding
from meshwright.testing import assert_close

X = np.random.default_rng(0).standard_normal((4, 2, 64), np.float32)
NF4 = {"name": "nf4", "block_size": 16}
ONES = nnx.initializers.ones


class Net(nnx.Module):
    def __init__(self, init=None, **options):
        init = init or nnx.initializers.lecun_normal()
        self.up = nnx.Linear(64, 128, kernel_init=init, bias_init=ONES, rngs=nnx.Rngs(0), **options)

    def __call__(self, x):
        return self.up(x)


def annotated(spec, **metadata):
    return Net(nnx.with_partitioning(nnx.initializers.lecun_normal(), spec, **metadata))


def part(variable):
    return variable.get_value().addressable_shards[0].data.shape


@nnx.jit
def results(model, x):
    return nnx.value_and_grad(lambda model: jnp.mean(jnp.sin(model(x))))(model)


def checked(build, *, plain=None, mesh="fsdp:2,tp:2", rules=(), x=X, **sections):
    """The model on the mesh, whose loss and gradients are those of one device."""

    def prepared(model, plan):
        model = mw.prepare(model, plan)
        nnx.update(model, jax.tree.map(lambda value: value + 0.01, nnx.state(model, nnx.Param)))
        return model

    wanted = results(prepared((plain or build)(), mw.Plan(**sections)), x)
    plan = mw.Plan(framework="jax", mesh=mesh, sharding={"rules": rules}, **sections)
    with mw.start(plan) as run:
        model = prepared(build(), plan)
        found = sharding.gather(results(model, run.shard_batch(x)))
    for got, value in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_close(got, value, 1e-4, 1e-6)
    return model


def case_rules_by_either_name_and_with_slashes():
    for rule in [(r"up\.weight$", ["mlp"]), ("up/kernel", [None, "mlp"]), ("up", [None, "mlp"])]:
        assert part(checked(Net, mesh="tp:4", rules=[rule, (".*", [])]).up.kernel) == (64, 32)
    state = sharding.shard(nnx.state(Net()), sharding.Mesh("x:4", 4), [("up/kernel", [None, "x"]), (".*", [])])
    assert part(state["up"]["kernel"]) == (64, 32)


def case_an_annotation_wins():
    for spec, share in [(("tp", None), (32, 128)), ((None, None), (64, 128)), ((("fsdp", "tp"), None), (16, 128))]:
        model = checked(lambda spec=spec: annotated(spec, eager_sharding=False), plain=Net)
        assert part(model.up.kernel) == share


def case_codes_and_adapters_follow_an_annotation():
    model = checked(lambda: annotated(("tp", None), eager_sharding=False), plain=Net, quant=NF4, lora={"rank": 2})
    assert (part(model.up.base.codes), part(model.up.lora_A)) == ((128, 16), (2, 32))


def case_a_mesh_of_ones_own_is_kept():
    own = jax.sharding.Mesh(np.reshape(jax.devices(), (1, 4)), ("data", "model"))
    assert part(checked(lambda: annotated(("model", None), mesh=own), plain=Net).up.kernel) == (16, 128)
    model = mw.prepare(annotated((None, "model"), mesh=own), mw.Plan(quant=NF4, lora={"rank": 2}))
    assert part(model.up.base.codes) == (32, 32)
    assert_close(results(model, X)[0], results(mw.prepare(Net(), mw.Plan(quant=NF4)), X)[0], 1e-4, 1e-6)
    with mw.start(plan := mw.Plan(framework="jax")), pytest.raises(mw.UsageError, match="the axis 'model'"):
        mw.prepare(annotated(("model", None), eager_sharding=False), plan)


def attention():
    return nnx.MultiHeadAttention(4, 64, decode=False, bias_init=ONES, rngs=nnx.Rngs(0))


def case_attention_is_split_by_head():
    rules = [("out/kernel", ["heads", None, "fsdp"]), ("kernel", ["fsdp", "heads", None])]
    model = checked(attention, rules=rules)
    assert (part(model.query.kernel), part(model.out.kernel)) == ((32, 2, 16), (2, 16, 32))
    assert part(checked(attention, rules=rules, quant=NF4).query.codes) == (32, 16)
    checked(attention, quant=NF4, lora={"rank": 2})


def case_a_layers_own_code_sees_whole_arrays():
    def normalizing(x, kernel, *args, **kwargs):
        return jax.lax.dot_general(x / jnp.max(x), kernel / jnp.max(kernel), *args, **kwargs) / 8

    checked(lambda: Net(dot_general=normalizing))
    checked(lambda: nnx.LoRALinear(64, 32, lora_rank=2, rngs=nnx.Rngs(0)), quant=NF4)


def case_the_default_mesh_needs_no_dimension_to_divide():
    model = checked(lambda: nnx.Linear(3, 5, rngs=nnx.Rngs(0)), mesh={}, x=X[..., :3])
    assert part(model.kernel) == (3, 5)


def run_all(names):
    """By name, each case's traceback, or None."""
    del os.environ["RANK"]  # This process is alone.
    jax.config.update("jax_num_cpu_devices", 4)
    failures = {}
    for name in names:
        try:
            failures[name] = globals()[name]()
        except BaseException:
            failures[name] = traceback.format_exc()
    return failures
