"""What runs inside the workers of test_heads_on_meshes.py."""

import os

import numpy as np
import torch

import meshwright as mw
import tiny
from both_ways import opened, value_and_gradients
from meshwright import namespace
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from meshwright_layers.nn.chunks import checkpointed
from sharded import QUICK_COMPILES

_F32 = {"precision.name": "32-true"}
ROWS, _ = tiny.branched_rows()


def distilled(folder, framework, settings, rows):
    """The gradients of the squared distance from a teacher's logits, which are made after its forward has returned."""
    plan = opened(folder / "teacher", framework, _F32 | {"mesh": settings["mesh"]}).plan
    with torch.no_grad():
        states, weight = Pretrained(plan, trains=False).load()(**rows, readout=lambda x, head: (x, head.weight))

    def readout(hidden, head):
        def distance(x):
            return namespace(x).mean((head.logits(x) - states @ weight.T) ** 2, axis=-1)

        return checkpointed(distance, hidden)

    return value_and_gradients(opened(folder / "student", framework, settings).load(), **rows, readout=readout)[1]


def scored(folder, framework, settings, rows):
    pretrained = opened(folder / "student", framework, settings)
    pretrained.use_score_head(["no", "yes"])
    return value_and_gradients(pretrained.load(), np.float32([1, -2]), **rows, scores=True)[1]


def compare(folder, framework, mesh, settings):
    if framework == "jax":
        os.environ["XLA_FLAGS"] = QUICK_COMPILES
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
        rows = ROWS
    else:
        rows = {name: torch.asarray(x) for name, x in ROWS.items()}
    settings = settings | _F32
    for measure in (distilled, scored):
        wanted = measure(folder, framework, settings | {"mesh": "dp:1"}, rows)
        with mw.start(mw.Plan(framework=framework, device="cpu", mesh=mesh)) as run:
            found = measure(folder, framework, settings | {"mesh": mesh}, run.shard_batch(rows))
        # In PyTorch each process sums over its own tokens, and the gradients are averaged.
        shards = run.batch_shards * run.length_shards if framework == "torch" else 1
        assert found.keys() == wanted.keys()
        for name, gradient in wanted.items():
            assert_close(shards * found[name], gradient, 1e-4, 1e-6, label=f"{measure.__name__} {name}")
