"""A small classifier with a loop of its own. The lines marked + add a log, evaluation, snapshots and several workers.

python in_jax.py

For several processes, start each with RANK, WORLD_SIZE and MASTER_ADDR set.
"""

import jax
import numpy as np
import optax
from flax import nnx

import meshwright as mw  # +
from meshwright_train import Evaluator, Manager, extensions  # +

Batch = tuple[np.ndarray, np.ndarray]


def spirals(count: int, batch_size: int) -> list[Batch]:
    rng = np.random.default_rng(count)
    arms = np.arange(count) % 3
    radius = rng.random(count)
    angle = 2.1 * arms + 4 * radius + 0.2 * rng.standard_normal(count)
    points = np.float32(radius[:, None] * np.stack([np.cos(angle), np.sin(angle)], 1))
    starts = range(0, count, batch_size)
    return [(points[start : start + batch_size], arms[start : start + batch_size]) for start in starts]


def metrics(model: nnx.Sequential, batch: Batch) -> dict[str, jax.Array]:
    points, labels = batch
    logits = model(points)
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, labels),
        "accuracy": logits.argmax(1) == labels,
    }


@nnx.jit
def step(model: nnx.Sequential, optimizer: nnx.Optimizer, batch: Batch) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda model: metrics(model, batch)["loss"].mean())(model)
    optimizer.update(model, gradients)
    return loss


def network(rngs: nnx.Rngs) -> nnx.Sequential:
    return nnx.Sequential(
        nnx.Linear(2, 64, rngs=rngs),
        nnx.relu,
        nnx.Linear(64, 64, rngs=rngs),
        nnx.relu,
        nnx.Linear(64, 3, rngs=rngs),
    )


train = spirals(1280, batch_size=64)
held_out = spirals(301, batch_size=100)

plan = mw.Plan(out="runs/spirals", mesh={"dp": -1}, train={"epochs": 5})  # +
with mw.start(plan) as run:  # +
    model = network(nnx.Rngs(0))
    model = mw.prepare(model, plan)  # +
    optimizer = nnx.Optimizer(model, optax.adamw(0.01), wrt=nnx.Param)
    callbacks = [Evaluator(model, metrics, held_out, trigger="1 epoch"), extensions.Snapshot(50)]  # +
    with Manager({"model": model, "optimizer": optimizer}, train, plan=plan, extensions=callbacks) as manager:  # +
        for batch in map(run.shard_batch, manager):  # +
            loss = step(model, optimizer, batch)
            manager.report(loss=loss)  # +
