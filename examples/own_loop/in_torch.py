"""A custom training loop with FSDP and checkpoints. It needs the packages core, sharding and checkpoint.

torchrun --nproc-per-node 2 in_torch.py runs/own 10
torchrun --nproc-per-node 3 in_torch.py runs/own 20
"""

import sys

import numpy as np
import torch
from torch import nn

import meshwright as mw
import meshwright_checkpoint

folder = sys.argv[1]
steps = int(sys.argv[2])
plan = mw.Plan(framework="torch", mesh={"fsdp": -1})

with mw.start(plan) as run:
    torch.manual_seed(0)
    model = mw.prepare(nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)), plan)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    store = meshwright_checkpoint.Store(folder, keep=2)
    first_step = store.restore(state)
    for step in range(first_step, steps):
        inputs = np.random.default_rng(step).standard_normal((12, 8), np.float32)
        x, y = run.shard_batch((inputs, np.sin(inputs)))
        loss = run.mean((model(x) - y) ** 2)
        loss.backward()
        run.clip_gradients(model, 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        store.save(step + 1, state)
        if run.rank == 0:
            print(f"step {step + 1} loss {loss.item():.7f}")
