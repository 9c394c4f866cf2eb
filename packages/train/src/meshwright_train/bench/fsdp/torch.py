"""Both contenders live in the same processes and take turns, so that a noisy machine slows them alike."""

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
from meshwright_train.finetune.data.rows import IGNORE, Batch
from meshwright_train.finetune.engine import Engine

_LR = 1e-5
_WARM_UP = 2


def measure(plan: Plan, run: Run, steps: int) -> dict[str, Any]:
    pretrained = Pretrained(plan)
    dtype = plan.precision.policy(has_bf16=has_bf16(run.device)).compute
    engine = Engine.create(pretrained.load(), pretrained.plan)
    ids = generator(0, "bench").integers(pretrained.config.vocab_size, size=(plan.data.batch_size, plan.data.seq_len))
    batch = Batch(ids, np.where(np.arange(ids.shape[1]) > 0, ids, IGNORE), np.ones_like(ids))
    contenders = {
        "meshwright": lambda: engine.step(batch, _LR)[0],
        "fully_shard by hand": _by_hand(plan, run, batch, dtype),
    }
    seconds, losses = ({name: list[float]() for name in contenders} for _ in range(2))
    for step in range(-_WARM_UP, steps):
        for name in list(contenders)[:: 1 if step % 2 else -1]:
            dist.barrier()
            start = time.perf_counter()
            losses[name].append(contenders[name]())
            if run.device.type != "cpu":
                torch.accelerator.synchronize()
            dist.barrier()
            seconds[name] += [time.perf_counter() - start] * (step >= 0)
    return {"device": run.device.type, "dtype": dtype, "torch": torch.__version__, "seconds": seconds, "losses": losses}


def _by_hand(plan: Plan, run: Run, batch: Batch, dtype: str) -> Callable[[], float]:
    """With our kernels, so that only the sharding differs. Its blocks too travel in the products' dtype."""
    with outside_run():
        model = Pretrained(plan.replace({"device": str(run.device)})).load().train()
    policy = MixedPrecisionPolicy(getattr(torch, dtype), torch.float32, cast_forward_inputs=False)
    for path in blocks(model):
        fully_shard(model.get_submodule(path), mp_policy=policy)
    fully_shard(model)
    optimizer = torch.optim.AdamW(model.parameters(), _LR, weight_decay=0, fused=True)
    arrays = run.shard_batch({name: getattr(batch, name) for name in ("input_ids", "segment_ids", "targets")})

    def step() -> float:
        loss = model(**arrays).sum() * (run.size / batch.target_count)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), plan.optimizer.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        return float(total) / run.size

    return step
