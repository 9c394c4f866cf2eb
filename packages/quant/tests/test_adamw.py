"""The oracle is torch's AdamW."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

from either import ARRAYS, distance, numpy
from meshwright_quant.adamw import AdamW8bit

OPTIONS = AdamW8bit(lr=0.01, weight_decay=0.1)
_rng = np.random.default_rng(0)
START = np.float32(_rng.normal(size=(40, 50)))
# Each weight has a size of its own, and a drift. Later they all shrink, which the second moment must follow.
GRADIENTS = np.float32(
    (_rng.normal(size=(300, 40, 50)) + 0.3 * _rng.normal(size=(40, 50)))
    * 10 ** _rng.uniform(-6, 0, (40, 50))
    * np.geomspace(1, 0.1, 300)[:, None, None]
)


def in_torch(start, gradients, make=OPTIONS.for_torch, reload_at=None):
    weight = ARRAYS["torch"](start.copy()).requires_grad_()
    optimizer = make([{"params": [weight], "weight_decay": 0.1}])
    for step, gradient in enumerate(gradients):
        if step == reload_at:
            state = optimizer.state_dict()
            optimizer = make([{"params": [weight]}])
            optimizer.load_state_dict(state)
        weight.grad = ARRAYS["torch"](gradient)
        optimizer.step()
    return numpy(weight), [numpy(x) for x in optimizer.state[weight].values() if x.ndim]


def in_jax(start, gradients):
    optimizer = OPTIONS.for_jax(0.01, True)

    def step(carried, gradient):
        updates, state = optimizer.update(gradient, carried[1], carried[0])
        return (optax.apply_updates(carried[0], updates), state), None

    (weight, state), _ = jax.lax.scan(step, (jnp.asarray(start), optimizer.init(start)), gradients)
    return numpy(weight), [numpy(x) for x in jax.tree.leaves(state) if x.ndim]


@pytest.mark.parametrize("train", [in_torch, in_jax])
def test_it_follows_adamw_with_two_bytes_a_weight(train):
    wanted, _ = in_torch(START, GRADIENTS, lambda groups: torch.optim.AdamW(groups, 0.01))
    found, state = train(START, GRADIENTS)
    assert sum(x.nbytes for x in state) == OPTIONS.state_bytes(START.shape, 4) == 2 * START.size
    moved = wanted - START * 0.999**300
    assert distance(found - START * 0.999**300, moved) < 0.25
    assert np.abs(found - START * 0.999**300).mean() == pytest.approx(np.abs(moved).mean(), rel=0.05)


@pytest.mark.parametrize("train", [in_torch, in_jax])
def test_a_part_of_a_weight_goes_as_it_does_in_the_whole(train):
    weight, state = train(START, GRADIENTS[:20])
    own, own_state = train(START[7:20, 3:36].T, GRADIENTS[:20, 7:20, 3:36].swapaxes(1, 2))
    assert distance(own.T, weight[7:20, 3:36]) < 1e-6
    assert all(np.array_equal(part.T, whole[7:20, 3:36]) for part, whole in zip(own_state, state, strict=True))


def test_the_frameworks_agree():
    one, ours = in_torch(START, GRADIENTS[:20])
    other, theirs = in_jax(START, GRADIENTS[:20])
    assert all(np.mean(a == b) > 0.995 for a, b in zip(ours, theirs, strict=True))
    assert distance(one - START, other - START) < 0.01


def test_a_torch_state_dict_keeps_the_bytes_and_no_gradient_moves_nothing():
    assert np.array_equal(in_torch(START, GRADIENTS[:6], reload_at=3)[0], in_torch(START, GRADIENTS[:6])[0])
    assert distance(in_torch(START, 0 * GRADIENTS[:6])[0], START * 0.999**6) < 1e-6


def test_huge_gradients_take_no_larger_steps():
    gradients = np.float32(100 * (_rng.normal(size=(100, *START.shape)) + 0.3))
    moved = [
        np.abs(in_torch(0 * START, gradients, make)[0]).mean()
        for make in (OPTIONS.for_torch, lambda groups: torch.optim.AdamW(groups, lr=0.01))
    ]
    assert 0.75 * moved[1] < moved[0] < moved[1]
