"""A custom training loop with FSDP and checkpoints. It needs the packages core, sharding and checkpoint.

python in_jax.py runs/own 10

For several processes, start each with RANK, WORLD_SIZE and MASTER_ADDR set.
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx

import meshwright as mw
import meshwright_checkpoint

folder = sys.argv[1]
steps = int(sys.argv[2])
plan = mw.Plan(framework="jax", mesh={"fsdp": -1})

with mw.start(plan) as run:
    rngs = nnx.Rngs(0)
    model = mw.prepare(nnx.Sequential(nnx.Linear(8, 60, rngs=rngs), nnx.tanh, nnx.Linear(60, 8, rngs=rngs)), plan)
    optimizer = nnx.Optimizer(model, optax.adamw(optax.cosine_decay_schedule(0.01, 20)), wrt=nnx.Param)

    @nnx.jit
    def train_step(model: nnx.Sequential, optimizer: nnx.Optimizer, x: jax.Array, y: jax.Array) -> jax.Array:
        loss, gradients = nnx.value_and_grad(lambda model: run.mean((model(x) - y) ** 2))(model)
        gradients, _norm = run.clip_gradients(gradients, 1.0)
        optimizer.update(model, gradients)
        return loss

    state = {"model": model, "optimizer": optimizer}
    store = meshwright_checkpoint.Store(folder, keep=2)
    first_step = store.restore(state)
    for step in range(first_step, steps):
        inputs = np.random.default_rng(step).standard_normal((12, 8), np.float32)
        x, y = run.shard_batch((inputs, np.sin(inputs)))
        loss = train_step(model, optimizer, x, y)
        store.save(step + 1, state)
        if run.rank == 0:
            print(f"step {step + 1} loss {float(loss):.7f}")
