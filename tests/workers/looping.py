"""What the four devices of test_loops_on_meshes.py do. Each function named case_* is one test."""

import json
import os

import numpy as np
import pytest

import meshwright as mw
from commands import log_of
from meshwright.modules import backend
from meshwright_train import Evaluator, Function, Manager, Step, compile_step, make_optimizer
from meshwright_train.extensions import Accumulate, ParameterStatistics, Snapshot, Trace
from own_models import assert_same_weights, batch, loss, model_in, weights
from sharded import failures_of

SIZES = (6, 16, 12, 4)
OPTIMIZERS = {
    "adamw": {},
    "adafactor": {"min_factored": 6},
    "lion": {},
    "rmsprop": {},
    "sgd": {"momentum": 0.9},
    "muon": {},
}


def run_all(plan, folder, names):
    return failures_of({name: globals()[name] for name in names}, plan, folder)


def cases():
    return [name for name in globals() if name.startswith("case_")]


def on_mesh(plan, mesh):
    """The first layer's outputs and the second's inputs are split over tp."""
    order = slice(None, None, 1 if plan.framework == "torch" else -1)
    rules = [(r"0\.(weight|kernel)", ["tp", "fsdp"][order]), (r"3\.(weight|kernel)", ["fsdp", "tp"][order]), (".*", [])]
    return plan.replace({"mesh": mesh, "sharding.rules": rules})


def recorded(framework, model, name):
    """The weights after the same 50 gradients."""
    options = {"name": name, "lr": 0.01, "weight_decay": 0.1, "clip_norm": 3} | OPTIMIZERS[name]
    optimizer, shapes = (
        make_optimizer(model, options, "cosine", steps=50),
        {k: x.shape for k, x in weights(model).items()},
    )
    if framework == "jax":
        from flax import nnx

        optimizer, update = nnx.Optimizer(model, optimizer, wrt=nnx.Param), nnx.jit(nnx.Optimizer.update)
    for step in range(50):
        rng = np.random.default_rng(step)
        drawn = {path: np.float32(rng.standard_normal(shapes[path]) / (step + 1)) for path in sorted(shapes)}
        if framework == "torch":
            half = backend("torch")
            for path, x in model.named_parameters():
                x.grad = x.detach().clone()
                half.local(x.grad).copy_(half.from_numpy(drawn[path][half.shard_index(x)], "cpu"))
            optimizer.step()
        else:
            gradients = mw.trees.map_arrays(lambda path, _: drawn[path.replace("kernel", "weight")].T, nnx.state(model))  # noqa: B023
            update(optimizer, model, gradients)
    return weights(model)


def case_each_optimizer_is_unchanged_under_fsdp_and_tp(plan, folder):
    wanted = {name: recorded(plan.framework, model_in(plan.framework, sizes=SIZES), name) for name in OPTIMIZERS}
    with mw.start(own := on_mesh(plan, "fsdp:2,tp:2")):
        for name in OPTIMIZERS:
            model = mw.prepare(model_in(plan.framework, sizes=SIZES), own)
            first = backend(plan.framework).parameters(model.layers[0])
            assert any(backend(plan.framework).is_sharded(it.value) for it in first.values())
            assert_same_weights(recorded(plan.framework, model, name), wanted[name])


def trained(plan, make, model, steps, folder=None):
    optimizer = make_optimizer(model, {"name": "adafactor", "lr": 0.01, "min_factored": 6}, "linear", steps=6)
    step, batches = (
        make(model, optimizer, loss, micro_batches=2),
        [batch(n, 7 if n == 2 else 16, SIZES) for n in range(6)],
    )
    extensions = [ParameterStatistics(trigger=6), *[Snapshot()] * bool(folder)]
    with Manager(step.state, batches, out=folder, steps=steps, extensions=extensions) as manager:
        for each in manager:
            manager.report(step(each))
    return weights(model), {key: x for key, x in manager.values.items() if key != "seconds"}


def case_a_compiled_step_with_uneven_rows_moves_from_mesh_to_mesh(plan, folder):
    def compiled(*given, **options):
        return compile_step(*given, **options, **({"backend": "aot_eager"} if plan.framework == "torch" else {}))

    wanted = trained(plan, Step, model_in(plan.framework, sizes=SIZES), 6)
    for mesh, make, steps in (("dp:4", Step, 1), ("fsdp:2,tp:2", compiled, 6)):
        with mw.start(own := on_mesh(plan, mesh)):
            found = trained(plan, make, mw.prepare(model_in(plan.framework, sizes=SIZES), own), steps, folder)
    assert_same_weights(found[0], wanted[0])
    assert found[1] == pytest.approx(wanted[1], rel=1e-4, abs=1e-6)


def case_seven_rows_evaluate_as_on_one_device(plan, folder):
    x, y = batch(0, 7, SIZES)
    batches, alone = [(x[:5], y[:5]), (x[5:], y[5:])], model_in(plan.framework, sizes=SIZES)
    wanted = float(loss(alone, [backend(plan.framework).from_numpy(it, None) for it in (x, y)]).mean())
    for mesh in ("fsdp:4", "fsdp:2,tp:2"):
        with mw.start(own := on_mesh(plan, mesh)):
            model = mw.prepare(model_in(plan.framework, sizes=SIZES), own)
            assert Evaluator(model, loss, batches).evaluate() == {"loss": pytest.approx(wanted, rel=1e-5)}
    # Joined, with no run, and each with its own batches. Some have none.
    assert Evaluator(alone, loss, batches[int(os.environ["RANK"]) :][:1]).evaluate() == {
        "loss": pytest.approx(wanted, rel=1e-5)
    }


def case_accumulators_pool_the_ranks_and_a_timer_fires_in_all(plan, folder):
    names, fired = ("mean", "min", "max", "std", "unbiased_std", "ratio"), []

    def own(rank, step):
        return np.random.default_rng([rank, step]).normal(rank, 2, (rank + step) % 3)

    with mw.start(plan.replace({"mesh": "fsdp:4"})) as run:
        for steps in (4, 9):
            extensions = [Accumulate("x", names, per="n", trigger=9), Accumulate("row", names[:5], trigger=9)]
            for each in extensions:
                each.at_end = False
            timer = Function(lambda manager: fired.append(manager.step), "3 seconds")
            with Manager(out=folder, steps=steps, extensions=[*extensions, timer, Snapshot(), Trace()]) as manager:
                for step in manager:
                    manager.elapsed_seconds = (step + 1.0) * 1.1 * (1 + run.rank)
                    rows = np.float32(np.arange(8 if step else 6) * step)
                    manager.report(x=own(run.rank, step), n=run.rank + 1, row=run.shard_batch(rows))
        run.broadcast(None)
    x = np.concatenate([own(rank, step) for rank in range(run.size) for step in range(9)])
    rows = np.concatenate([np.arange(8 if step else 6) * step for step in range(9)])
    for key, x in {"x": x, "row": rows}.items():  # noqa: B020
        wanted = x.mean(), x.min(), x.max(), x.std(), x.std(ddof=1), x.sum() / (9 * sum(range(run.size + 1)))
        count = 6 if key == "x" else 5
        assert [manager.values[f"{key}_{name}"] for name in names[:count]] == pytest.approx(wanted[:count], rel=1e-12)
    assert (fired, len(log_of(folder))) == ([3, 6, 9], 9)
    events = json.loads((folder / "trace.json").read_text())
    assert sorted(it["pid"] for it in events if it["name"] == "step") == sorted([*range(run.size)] * 9)
