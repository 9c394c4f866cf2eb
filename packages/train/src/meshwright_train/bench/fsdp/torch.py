"""Our step and the baseline live in the same processes and take turns, so that a noisy machine slows them alike."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from meshwright import Plan, Run
from meshwright.modules import blocks
from meshwright.modules.torch import has_bf16
from meshwright.runtime.run import outside_run
from meshwright.runtime.seeds import generator
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import IGNORE_INDEX, Batch
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.micro_batches import INPUT_NAMES

_LR = 1e-5
_WARM_UP_STEPS = 2


def measure(plan: Plan, run: Run, steps: int) -> dict[str, Any]:
    """The seconds of so many steps of each, and the losses of those and of the warm-up. Every process must call it."""
    pretrained = Pretrained(plan)
    dtype = plan.precision.policy(has_bf16=has_bf16(run.device)).compute
    engine = Engine.create(pretrained.load(), pretrained.plan)
    shape = (plan.data.batch_size, plan.data.seq_len)
    input_ids = generator(0, "bench").integers(pretrained.config.vocab_size, size=shape)
    labels = np.where(np.arange(plan.data.seq_len) > 0, input_ids, IGNORE_INDEX)
    batch = Batch(input_ids, labels, np.ones_like(input_ids))
    variants = {
        "meshwright": lambda: engine.step(batch, _LR)[0],
        "fully_shard by hand": _baseline_step(plan, run, batch, dtype),
    }
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    losses: dict[str, list[float]] = {name: [] for name in variants}
    for step in range(-_WARM_UP_STEPS, steps):
        order = list(variants) if step % 2 else list(reversed(variants))  # Each goes first equally often.
        for name in order:
            dist.barrier()
            start = time.perf_counter()
            losses[name].append(variants[name]())
            if run.device.type != "cpu":
                torch.accelerator.synchronize()
            dist.barrier()
            if step >= 0:
                seconds[name].append(time.perf_counter() - start)
    return {"device": run.device.type, "dtype": dtype, "torch": torch.__version__, "seconds": seconds, "losses": losses}


def _baseline_step(plan: Plan, run: Run, batch: Batch, dtype: str) -> Callable[[], float]:
    """With our kernels, so that only the sharding differs. Its blocks too travel in the compute dtype."""
    with outside_run():
        model = Pretrained(plan.replace({"device": str(run.device)})).load().train()
    policy = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32, cast_forward_inputs=False)
    for path in blocks(model):
        fully_shard(model.get_submodule(path), mp_policy=policy)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), _LR, weight_decay=0, fused=True)
    inputs = run.shard_batch({name: getattr(batch, name) for name in INPUT_NAMES})

    def step() -> float:
        loss = model(**inputs).sum() * (run.size / batch.target_count)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), plan.optimizer.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        dist.all_reduce(total)
        return float(total) / run.size

    return step
