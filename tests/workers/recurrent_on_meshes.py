"""The recurrent ops and attention sinks on four devices, each against one device."""

import traceback
from functools import partial

import numpy as np

import meshwright as mw
from meshwright import ops
from meshwright.runtime.run import outside_run
from meshwright.testing import assert_close
from meshwright_layers.nn.attention_op import AttentionOp
from meshwright_layers.nn.caches import KVCache

# In parts of 6 tokens, boundaries lie at an edge, just before and after one, and inside.
SEGMENT_IDS = np.int32([[1] * 5 + [2] * 7 + [3] * 1 + [4] * 11, [1] * 24])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def calls():
    """By name: a function of the segment ids and its arrays, those that have tokens, and those that all share."""

    def delta_rule(segment_ids, *arrays):
        return ops.gated_delta_rule(*arrays, segment_ids=segment_ids, normalize=True)

    def delta_tokens(key_heads):
        *qkv, gate = normal((2, 24, key_heads, 8), (2, 24, key_heads, 8), (2, 24, 8, 6), (2, 24, 8))
        return [*qkv, -0.1 * np.exp(gate), 1 / (1 + np.exp(gate[::-1]))]

    def convolution(segment_ids, *arrays):
        return ops.short_convolution(*arrays, segment_ids=segment_ids, activation="silu")

    def attention(segment_ids, q, k, v, sinks):
        return ops.attention(q, k, v, window=9, segment_ids=segment_ids, sinks=sinks)

    return {
        "delta rule": (delta_rule, delta_tokens(4), []),
        "one key head": (delta_rule, delta_tokens(1), []),
        "convolution": (convolution, normal((2, 24, 10)), normal((10, 4), (10,))),
        "more taps than a part has tokens": (convolution, normal((2, 24, 10)), normal((10, 9))),
        "sinks": (attention, normal((2, 24, 4, 8), (2, 24, 2, 8), (2, 24, 2, 8)), normal((4,))),
    }


def in_torch(run, function, tokens, shared):
    import torch

    def measure(place):
        inputs = [*map(place, tokens), *map(torch.tensor, shared)]
        output = function(place(SEGMENT_IDS), *(x.requires_grad_() for x in inputs))
        return [output.detach(), *torch.autograd.grad(output.sin().sum(), inputs)]

    found = measure(run.shard_batch)
    with outside_run():
        wanted = measure(torch.tensor)
    count = 1 + len(tokens)
    return [*found[:count], *map(run.all_reduce_sum, found[count:])], [
        *run.shard_batch(wanted[:count]),
        *wanted[count:],
    ]


def in_jax(run, function, tokens, shared):
    import jax

    import meshwright_sharding

    def measure(segment_ids, *arrays):
        output, pull_back = jax.vjp(partial(function, segment_ids), *arrays)
        return [output, *pull_back(jax.numpy.cos(output))]

    found = jax.jit(lambda *arrays: measure(*arrays))(*run.shard_batch([SEGMENT_IDS, *tokens]), *shared)
    with outside_run():
        wanted = jax.jit(lambda *arrays: measure(*arrays))(SEGMENT_IDS, *tokens, *shared)
    return meshwright_sharding.gather(found), wanted


def decode_with_sinks(run):
    """Under tp a PyTorch process has its own heads, and the sinks of all."""
    *qkv, sinks = normal((2, 12, 4, 8), (2, 12, 2, 8), (2, 12, 2, 8), (4,))
    wanted = ops.attention(*qkv, causal=True, sinks=sinks)

    def attend(sinks, *qkv):
        cache = KVCache.empty([12, 12])
        outputs = []
        for tokens in (slice(0, 8), slice(8, 9), slice(9, 12)):
            output, cache = cache.attend(AttentionOp(), *(x[:, tokens] for x in qkv), sinks=sinks)
            outputs.append(output)
        return mw.namespace(sinks).concat(outputs, axis=1)

    with run.decoding():
        if run.framework == "jax":
            import jax

            import meshwright_sharding

            return [meshwright_sharding.gather(jax.jit(attend)(sinks, *qkv))], [wanted]
        import torch

        *qkv, wanted = (run.feature_shard(torch.tensor(x), 2) for x in (*qkv, wanted))
        return [attend(torch.tensor(sinks), *qkv)], [wanted]


def run_all(plan, meshes):
    """For each mesh and method, the failures by name."""
    if plan.framework == "jax":
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
    failures = {}
    for mesh, method in meshes:
        failed = failures[f"{mesh} {method}"] = {}
        with mw.start(mw.Plan(framework=plan.framework, mesh=mesh, sharding={"sp_method": method})) as run:
            compare = in_jax if plan.framework == "jax" else in_torch
            works = {name: partial(compare, run, *call) for name, call in calls().items()}
            works["decoding"] = partial(decode_with_sinks, run)
            for name, work in works.items():
                if method != "ring" and name != "sinks":  # Only attention has methods.
                    continue
                try:
                    for got, wanted in zip(*work(), strict=True):
                        assert_close(got, wanted, 1e-5, 1e-6)
                except Exception:
                    failed[name] = traceback.format_exc()
    return failures
