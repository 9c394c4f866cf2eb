"""A checkpoint says what its codes mean."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import meshwright as mw
from meshwright.modules import BASE, Base
from meshwright_checkpoint import PerProcess, Store, manifest
from meshwright_quant import stand_in


def weight(seed):
    return np.random.default_rng(seed).standard_normal((16, 128), np.float32)


def torch_layer(name, seed, **plan):
    torch.manual_seed(seed)
    return mw.prepare(torch.nn.Sequential(torch.nn.Linear(128, 16)), mw.Plan(quant={"name": name}, **plan))


def nnx_layer(name, seed):
    return mw.prepare(nnx.Linear(128, 16, rngs=nnx.Rngs(seed)), mw.Plan(quant={"name": name}))


KINDS = {
    "torch layer": (torch_layer, lambda x: x[0].weight),
    "nnx layer": (nnx_layer, lambda x: x.kernel),
    "numpy": (lambda name, seed: mw.quantize(weight(seed), name), lambda x: x.dequantize()),
    "torch": (lambda name, seed: mw.quantize(torch.asarray(weight(seed)), name), lambda x: x.dequantize()),
    "jax": (lambda name, seed: mw.quantize(jnp.asarray(weight(seed)), name), lambda x: x.dequantize()),
    "stand-in": (lambda name, seed: stand_in(mw.quantize(jnp.asarray(weight(seed)), name)), lambda x: x.materialize()),
    "own": (lambda name, seed: PerProcess(mw.quantize(weight(seed), name)), lambda x: x.value.dequantize()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_codes_come_back_only_into_their_own_format(tmp_path, kind):
    (make, dense), store = KINDS[kind], Store(tmp_path)
    store.save(1, {"w": make("nf4", 0)})
    other = {"w": make("fp4", 1)}
    with pytest.raises(mw.UsageError, match="codes was quantized with name = 'nf4' and is with name = 'fp4'"):
        store.restore(other)
    assert np.array_equal(dense(other["w"]), dense(make("fp4", 1)))
    same = {"w": make("nf4", 1)}
    store.restore(same)
    assert np.array_equal(dense(same["w"]), dense(make("nf4", 0)))


@pytest.mark.parametrize("kind", KINDS)
def test_further_arrays_come_back_too(tmp_path, kind):
    make, dense = KINDS[kind]
    Store(tmp_path).save(1, {"w": make("int4-actorder", 0)})
    state = {"w": make("int4-actorder", 1)}
    Store(tmp_path).restore(state)
    assert np.array_equal(dense(state["w"]), dense(make("int4-actorder", 0)))


def test_another_block_size_or_width_is_refused_though_the_shapes_agree(tmp_path):
    Store(tmp_path).save(1, {"w": mw.quantize(weight(0), "nf4")})
    with pytest.raises(mw.UsageError, match="in_features = 128 and is with in_features = 120"):
        Store(tmp_path).restore({"w": mw.quantize(weight(0)[:, :120], "nf4")})
    with pytest.raises(mw.UsageError, match="block_size = 64 and is with block_size = 96"):
        Store(tmp_path).restore({"w": mw.quantize(weight(0), "nf4", block_size=96)})


def test_a_base_that_is_left_out_is_described_too(tmp_path):
    then, now = (torch_layer(name, 0, lora={}) for name in ("nf4", "fp4"))
    for model in (then, now):
        BASE.set(model, Base(BASE.of(model).paths, fingerprint="of the dense files"))
    Store(tmp_path).save(1, then)
    with pytest.raises(mw.UsageError, match="was quantized with name = 'nf4'"):
        Store(tmp_path).restore(now)


def test_a_step_that_does_not_say_still_opens(tmp_path):
    Store(tmp_path).save(1, torch_layer("nf4", 0))
    path = tmp_path / "step-1" / manifest.NAME
    values = json.loads(path.read_bytes())
    del values["checksum"], values["quantized"]
    path.write_bytes(manifest.encode(values))
    model = torch_layer("nf4", 1)
    assert Store(tmp_path).restore(model) == 1
    assert torch.equal(model[0].weight, torch_layer("nf4", 0)[0].weight)
