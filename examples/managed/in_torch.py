"""A small classifier with a loop of its own. The lines marked + add a log, evaluation, snapshots and several workers.

python in_torch.py
torchrun --nproc-per-node 2 in_torch.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import meshwright as mw  # +
from meshwright_train import Evaluator, Manager, extensions  # +


def spirals(count: int) -> TensorDataset:
    arms = torch.arange(count) % 3
    radius = torch.rand(count)
    angle = 2.1 * arms + 4 * radius + 0.2 * torch.randn(count)
    points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1)
    return TensorDataset(points, arms)


def metrics(model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    points, labels = batch
    logits = model(points)
    return {
        "loss": nn.functional.cross_entropy(logits, labels, reduction="none"),
        "accuracy": logits.argmax(1) == labels,
    }


torch.manual_seed(0)
train = DataLoader(spirals(1280), batch_size=64, shuffle=True)
held_out = DataLoader(spirals(301), batch_size=100)
model = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))

plan = mw.Plan(out="runs/spirals", mesh={"dp": -1}, train={"epochs": 5})  # +
with mw.start(plan) as run:  # +
    model = mw.prepare(model, plan)  # +
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    callbacks = [Evaluator(model, metrics, held_out, trigger="1 epoch"), extensions.Snapshot(50)]  # +
    with Manager({"model": model, "optimizer": optimizer}, train, plan=plan, extensions=callbacks) as manager:  # +
        for batch in map(run.shard_batch, manager):  # +
            loss = run.mean(metrics(model, batch)["loss"])  # +
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            manager.report(loss=loss)  # +
