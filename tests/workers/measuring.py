"""Measures what the planner predicts, in a real step. It runs inside the workers of test_planner.py."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np

import meshwright as mw
from meshwright.modules import backend_of
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import Batch
from meshwright_train.finetune.engine import Engine
from sharded import held


def measure_all(_, plans):
    results = []
    for plan in plans:
        with mw.start(plan):
            pretrained = Pretrained(plan)
            engine = Engine.create(pretrained.load(), pretrained.plan)
            rows = plan.data.batch_size if engine.run.stages > 1 else engine.global_micro_batch_size
            ids = np.random.default_rng(0).integers(
                0, pretrained.config.vocab_size, (rows, plan.data.seq_len), np.int32
            )
            batch = Batch(ids, ids, np.ones_like(ids))
            measure = in_jax if plan.framework == "jax" else in_torch if plan.mesh.pp == 1 else in_a_stage
            results.append(measure(engine, batch))
            parameters = {
                item.identity: item.value for item in backend_of(engine.model).parameters(engine.model).values()
            }
            results[-1]["parameters"] = sum(map(held, parameters.values()))
    return results


def written_bytes():
    """By the kernel's count. During a step, a process writes only to gloo's sockets."""
    return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])


def in_torch(engine, batch):
    """The peak is the allocator's, in a micro-batch that adds to gradients which exist already."""
    import torch

    def add_gradients():
        (inputs,) = engine.task.split(batch, engine.plan, engine.run)
        engine.model(**engine.task.place(inputs, engine.run)).sum().backward()

    before = written_bytes()
    engine.step(batch, 1e-4)
    sent = written_bytes() - before
    add_gradients()
    with torch.profiler.profile(profile_memory=True) as profile:
        # ZeRO gathers in a step's first micro-batch, and keeps the weights for the others.
        for more in (True, False) if engine.plan.sharding.zero else (False,):
            with engine.run.accumulating(engine.model, more):
                add_gradients()
    return held_and_peak(engine, profile) | {"sent": sent * (engine.run.size > 1)}


def in_a_stage(engine, batch):
    """The peak of a whole schedule, which adds to gradients that exist already."""
    import torch

    engine.step(batch, 1e-4)
    micro_batches = [engine.task.place(each, engine.run) for each in engine.task.split(batch, engine.plan, engine.run)]
    passes = partial(engine.run.forward_backward, engine.model, micro_batches, lambda model, x: model(**x).sum())
    passes()
    with torch.profiler.profile(profile_memory=True) as profile:
        passes()
    return held_and_peak(engine, profile)


def held_and_peak(engine, profile):
    events = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )
    state = [x for values in engine.state["optimizer"].state.values() for x in values.values() if x.ndim]
    return {
        "gradients": sum(held(x.grad) for x in engine.trained.values() if not x.is_meta),
        "optimizer": sum(map(held, state)),
        "peak": max(itertools.accumulate(size for _, size in events)),
    }


def in_jax(engine, batch):
    """The peak is the scratch memory that XLA assigns to the compiled micro-batch."""
    import jax

    gradients = engine._zeros(engine.params)[1]
    memory = engine.compile_ahead()["accumulate"][0].memory_analysis()
    kept, state = (
        sum(held(x) for x in jax.tree.leaves(tree) if x.ndim) for tree in (gradients, engine.state["optimizer"])
    )
    return {"gradients": kept, "optimizer": state, "peak": memory.temp_size_in_bytes}
