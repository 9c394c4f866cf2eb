"""What XLA sets aside for the update of `meshwright train`."""

import jax

import meshwright as mw
import tiny
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine import Engine


def test_on_a_cpu_it_copies_neither_the_gradients_nor_the_optimizers_state(tmp_path):
    plan = mw.Plan(framework="jax", device="cpu", model={"name": tiny.save(tmp_path, "llama")}, data={"seq_len": 16})
    pretrained = Pretrained(plan.replace({"data.micro_batch_size": 1}))
    engine = Engine.create(pretrained.load(), pretrained.plan)
    update = engine.compile_ahead()["update"][0]
    weights = sum(x.nbytes for x in jax.tree.leaves(engine.params))
    assert update.memory_analysis().temp_size_in_bytes < weights / 2
