"""Users' own NNX modules and pytrees on 2 processes of 2 devices, each against the same code on one device."""

import os
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from cases import ATTENTIONS, PATTERNS, attention_inputs, refused, run_all
from flax import linen, nnx

import meshwright as mw
import meshwright_sharding as sharding
from meshwright.descriptions import Kernel
from meshwright.testing import assert_close, installed

RANK = int(os.environ["RANK"])
BATCHES = [np.random.default_rng(rows).integers(0, 67, (2, rows, 4), np.int32) for rows in (8, 8, 1)]
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed = nnx.Embed(67, 12, rngs=rngs)
        self.norm = nnx.BatchNorm(12, rngs=rngs)
        self.up = nnx.Linear(12, 24, rngs=rngs)
        self.down = nnx.Linear(24, 12, bias_init=nnx.initializers.ones, rngs=rngs)
        self.shift = nnx.Variable(jax.random.normal(rngs.params(), (12,)))
        self.scale = nnx.Param(jnp.float32(0.3))

    def __call__(self, ids):
        x = self.embed(ids) + self.shift
        return self.scale * self.embed.attend(x + self.down(nnx.relu(self.up(self.norm(x)))))


def assert_same(found, wanted):
    for got, value in zip(jax.tree.leaves(sharding.gather(found)), jax.tree.leaves(wanted), strict=True):
        assert_close(got, value, 1e-5, 1e-6)


def part(x):
    return x.addressable_shards[0].data.shape


def check_loop(plan):
    with mw.start(plan) as run:
        dense = Net(0)
        model = mw.prepare(Net(RANK), plan)
        adam = optax.adam(0.01, eps=1e-3)
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        plain = nnx.Optimizer(dense, optax.chain(optax.clip_by_global_norm(0.01), adam), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer, x, y):
            loss, gradients = nnx.value_and_grad(lambda model: run.mean(cross_entropy(model(x), y)))(model)
            gradients, norm = run.clip_gradients(gradients, 0.01)
            optimizer.update(model, gradients)
            return loss, norm

        for x, y in BATCHES:
            assert_same(step(model, optimizer, *run.shard_batch((x, y))), dense_step(dense, plain, x, y))
        assert_same(nnx.state(model), nnx.state(dense))
        return model, optimizer


@nnx.jit
def dense_step(model, optimizer, x, y):
    loss, gradients = nnx.value_and_grad(lambda model: cross_entropy(model(x), y).mean())(model)
    optimizer.update(model, gradients)
    return loss, optax.tree.norm(gradients)


def case_fsdp_and_tp_need_no_rules():
    model, _ = check_loop(mw.Plan(framework="jax", mesh="fsdp:2,tp:2"))
    assert (part(model.up.kernel[...]), part(model.embed.embedding[...])) == ((12, 6), (67, 6))


def case_own_rules_and_granules():
    rules = [("up.kernel", ["fsdp", "mlp"]), ("down.kernel", ["mlp", "fsdp"]), (".*", [])]
    plan = mw.Plan(
        framework="jax", mesh="fsdp:2,tp:2", sharding={"rules": rules, "process_is_granule": True, "dcn": "tp:2"}
    )
    kernel = check_loop(plan)[0].down.kernel[...]
    assert part(kernel) == (12, 6)
    assert [device.process_index for device in kernel.sharding.mesh.devices.ravel()] == [0, 1, 0, 1]


def case_zero_shards_a_stock_optimizer():
    _, optimizer = check_loop(mw.Plan(framework="jax", mesh="dp:4", sharding={"zero": 2}))
    assert part(optimizer.opt_state[0].mu["up"]["kernel"][...]) == (12, 6)


def case_refusals():
    with refused("mesh.tp = 4 would cross the slow links"):
        mw.start(mw.Plan(framework="jax", mesh="tp:4", sharding={"process_is_granule": True}))
    plan = mw.Plan(framework="jax", sharding={"offload": True})
    with mw.start(plan), refused("offload does not work with several devices"):
        mw.prepare(Net(0), plan)
    with mw.start(mw.Plan(framework="jax", mesh="sp:4")) as run, refused("mesh.sp = 4 does not divide"):
        run.shard_batch(np.zeros((2, 10)))


def case_linen_parameters():
    network = linen.Sequential([linen.Dense(24), linen.relu, linen.Dense(7)])
    x = np.float32(BATCHES[0][0])
    params = network.init(jax.random.key(0), x)
    gradient = jax.jit(jax.grad(lambda params, x: jnp.mean(network.apply(params, x) ** 2)))
    with mw.start(mw.Plan(framework="jax", mesh="fsdp:2,tp:2")) as run:
        sharded = sharding.shard(
            params, run.mesh, [(r"layers_0\.kernel", ["fsdp", "mlp"]), ("kernel", "auto"), (".*", [])]
        )
        assert [part(leaf) for leaf in jax.tree.leaves(sharded)] == [(24,), (2, 12), (7,), (12, 7)]
        assert_same(gradient(sharded, run.shard_batch(x)), gradient(params, x))


def case_trees_and_constraints():
    tree = {"codes": PATTERNS, "odd": jnp.ones((67, 8)), "key": jax.random.key(1), "net": nnx.state(Net(0))}
    with mw.start(mw.Plan(framework="jax", mesh="sp:2,tp:2", sharding={"decode_axes": {"heads": "sp,tp"}})) as run:
        sharded = sharding.shard(
            tree, sharding.Mesh("data:-1"), [(r"^net\.up\.kernel$", [None, "data"]), ("net", []), (".*", ["data"])]
        )
        assert [part(sharded[name]) for name in ("codes", "odd")] == [(64, 512), (67, 2)]
        assert part(sharded["net"]["up"]["kernel"][...]) == (12, 6)
        back = sharding.gather(sharded)
        assert np.array_equal(back["codes"], PATTERNS)
        assert back["key"] == tree["key"]
        laid_out = jax.jit(lambda x: run.constrain(x, "batch", "length", "heads"))
        assert [part(laid_out(np.ones((2, length, 4)))) for length in (6, 1)] == [(2, 3, 2), (2, 1, 1)]


def case_attention_across_the_length():
    def results(inputs, arguments):
        @jax.jit
        def both(q, k, v, weights, arrays):
            output, pull_back = jax.vjp(lambda *x: mw.ops.attention(*x, **arguments | arrays), q, k, v)
            return output, pull_back(weights)

        return both(*inputs, {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)})

    for mesh, method, calls in (
        ("sp:4", "ring", ATTENTIONS),
        ("sp:4", "all_to_all", ATTENTIONS[:2]),
        ("dp:2,tp:2", "ring", [{"bias": np.float32(np.tri(24)), "causal": True}]),
    ):
        for arguments in calls:
            wanted = results(attention_inputs(arguments), arguments)
            with mw.start(mw.Plan(framework="jax", mesh=mesh, sharding={"sp_method": method})) as run:
                found = results(run.shard_batch(attention_inputs(arguments)), arguments)
                assert np.prod(part(found[0])) * 4 == found[0].size
                assert_same(found, wanted)


def case_an_opaque_kernel_sees_one_shard():
    shapes = []

    def on_host(x, weight, bias, **options):
        shapes.append(x.shape)
        norm = partial(mw.ops.norm, **options, implementation="reference")
        return jax.pure_callback(
            lambda x, weight: norm(np.asarray(x), np.asarray(weight)), jax.ShapeDtypeStruct(x.shape, x.dtype), x, weight
        )

    kernels = mw.hookimpl(lambda: [Kernel("host", on_host, op="norm", frameworks=("jax",))])
    x = attention_inputs({})[0][:, :, 0]
    weight = np.arange(8, dtype=np.float32)
    with (
        installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=kernels)),
        mw.start(mw.Plan(framework="jax", mesh="dp:2,sp:2")) as run,
    ):
        found = jax.jit(partial(mw.ops.norm, implementation="host"))(run.shard_batch(x), weight)
        assert shapes == [(1, 12, 8)]
        assert_same(found, mw.ops.norm(x, weight))


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    run_all(globals())
