"""A JAX step moves nothing between the host and the device unless it says so."""

import jax
import numpy as np

import meshwright as mw
import tiny
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import Batch
from meshwright_train.finetune.engine import Engine


def test_a_qlora_step_passes_the_transfer_guard(tmp_path):
    sections = {"data": {"micro_batch_size": 1}, "quant": {"name": "nf4"}, "lora": {}}
    pretrained = Pretrained(mw.Plan(framework="jax", model={"name": tiny.save(tmp_path, "llama")}, **sections))
    engine = Engine.create(pretrained.load(), pretrained.plan)
    ids = np.random.default_rng(0).integers(4, tiny.VOCAB, (2, 32), np.int32)
    batch = Batch(ids, ids, np.ones_like(ids))
    first_loss, _ = engine.step(batch, 0.001)
    with jax.transfer_guard("disallow"):
        second_loss, _ = engine.step(batch, 0.001)
    assert second_loss < first_loss
