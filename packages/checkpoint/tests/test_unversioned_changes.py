"""A change through `.data` leaves a tensor's version alone, and must still not lead to a wrong step."""

import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

from meshwright.modules import BASE, Base
from meshwright.modules.jax import Frozen
from meshwright_checkpoint import Autosave, Store
from meshwright_checkpoint.changes import jax as in_jax
from meshwright_checkpoint.changes import torch as in_torch

CHANGES = [
    lambda weight: weight.data.add_(1),
    lambda weight: weight.data[37].neg_(),
    lambda weight: weight.detach().numpy().fill(0),
    lambda weight: setattr(weight, "data", weight.data * 2),
]


def adapted():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model[0].requires_grad_(False)
    BASE.set(model, Base(frozenset(["0.weight", "0.bias"])))
    return model


def fail_in_second_step(store, model, change):
    with Autosave(store, {"model": model}) as autosave:
        model[1].weight.data.mul_(0.5)
        autosave.finished(1)
        change()
        raise ZeroDivisionError


@pytest.mark.parametrize("layer", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_partial_update_is_not_saved(tmp_path, warnings, change, layer):
    model = adapted()
    with pytest.raises(ZeroDivisionError):
        fail_in_second_step(Store(tmp_path), model, lambda: change(model[layer].weight))
    assert not Store(tmp_path).steps()
    assert "had begun to change the weights" in warnings()


def test_a_whole_update_is_saved(tmp_path):
    model = adapted()
    with pytest.raises(ZeroDivisionError):
        fail_in_second_step(Store(tmp_path), model, lambda: None)
    restored = adapted()
    assert Store(tmp_path).restore({"model": restored}) == 1
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", [*CHANGES, lambda weight: weight.data[3, 5].add_(1)])
def test_a_base_weight_that_was_changed_is_saved(tmp_path, change):
    model = adapted()
    store = Store(tmp_path)
    store.save(1, model)
    change(model[0].weight)
    store.save(2, model)
    assert "state/0.bias" not in store.open(2).shapes
    restored = adapted()
    Store(tmp_path).restore(restored)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_base_weight_that_was_replaced_in_nnx_is_saved(tmp_path):
    def make():
        model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
        model.kernel = Frozen(model.kernel[...])
        BASE.set(model, Base(frozenset(["kernel"])))
        return model

    model = make()
    store = Store(tmp_path)
    store.save(1, model)
    model.kernel[...] *= 2
    store.save(2, model)
    assert "state/weight" not in store.open(1).shapes
    restored = make()
    Store(tmp_path).restore(restored)
    assert (restored.kernel[...] == model.kernel[...]).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "uint8"])
def test_the_sums_for_an_accelerator_show_any_one_element(dtype):
    before = jnp.arange(35).reshape(5, 7)
    after = before.at[2, 3].add(1)
    assert not jnp.array_equal(in_jax._sums(before.astype(dtype)), in_jax._sums(after.astype(dtype)))
    before, after = (torch.tensor(x.tolist(), dtype=getattr(torch, dtype)) for x in (before, after))
    assert not torch.equal(in_torch._sums(before), in_torch._sums(after))
