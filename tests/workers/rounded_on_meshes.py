"""What the workers of test_formats_on_meshes.py do. Each function takes a started plan, and returns what it saw."""

import os
import traceback

import numpy as np

import meshwright as mw
from checkpointed import whole
from meshwright_checkpoint import Store
from meshwright_layers import Pretrained
from meshwright_train.finetune.engine import Engine
from meshwright_train.step.batches import Accumulated
from sharded import batch, held, measure

#: Its embedding is zero, and the model's epsilon tiny: as a row's first token, it makes the gradient overflow.
TRAP = 67


def run_all(plan, folders, jobs):
    if plan.framework == "jax":
        os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
        import jax

        jax.config.update("jax_num_cpu_devices", 2)
    results = []
    for number, (work, case) in enumerate(jobs):
        try:
            with mw.start(own := case.plan(folders, plan.framework)):
                results.append(work(own, folders / f"{plan.framework}-{number}"))
        except Exception:
            results.append(traceback.format_exc())
    return results


def start(plan):
    pretrained = Pretrained(plan)
    return Engine.create(pretrained.load(), pretrained.plan), batch(plan, TRAP)


def saved(engine, folder):
    Store(folder, random=False).save(1, engine.state)
    step = Store(folder).open(1)
    return {name: step.read(name) for name in step.shapes}


def gradients(plan, folder):
    return measure(plan)


def fp8_state(plan, folder):
    """After two steps that leave the weights alone, and as a fresh model restores it."""
    engine, rows = start(plan)
    for _ in range(2):
        engine.step(rows, 0.0)
    state, again = saved(engine, folder), start(plan)[0]
    Store(folder, random=False).restore(again.state)
    again.reload()
    assert again.step(rows, 0.0) == engine.step(rows, 0.0)
    return {name: x for name, x in state.items() if name.endswith(("fp8_scale", "fp8_amax_history"))}


def overflow(plan, folder):
    """A step with the trap in the last row, which only the last device is given, and a step without."""
    (engine, clean), rows, seen = start(plan), batch(plan, TRAP), []
    rows.input_ids[-1, 0] = TRAP
    for each in (rows, clean):
        before = whole(engine.model)
        loss, norm = engine.step(each, 0.01)
        moved = any(not np.array_equal(x, before[name]) for name, x in whole(engine.model).items())
        scale = engine.loss_scale
        seen.append((np.isfinite(loss), np.isfinite(norm), moved, float(scale.value), int(scale.skipped)))
    return seen


def moments(plan, folder):
    """After three steps on gradients that no sum has rounded: multiples of the first weights."""
    engine, rows = start(plan)
    engine.clip_norm, loss = None, engine.accumulate(rows).sums["loss"]
    if plan.framework == "torch":
        first = {path: x.detach().clone() for path, x in engine.trained.items()}
    else:
        first = {path: x.copy() for path, x in engine.params.items()}
    for factor in (1.0, -0.25, 4.0):
        gradients = {path: x * factor for path, x in first.items()}
        for path, x in getattr(engine, "trained", {}).items():
            x.grad = gradients[path]
        engine.apply(Accumulated({"loss": loss}, 1.0, gradients), 0.0)
    state = engine.state["optimizer"]
    if plan.framework == "torch":
        arrays = [x for own in state.state.values() for key, x in own.items() if key.endswith("codes")]
    else:
        arrays = [x for own in (state[0].mu["first_codes"], state[0].nu["second_codes"]) for x in own.values()]
    return sum(map(held, arrays)), {name: x for name, x in saved(engine, folder).items() if "_codes" in name}
