"""What the workers of test_pipelines.py do, four at a time. Each function named case_* is one test."""

import copy
import itertools
import os
import re
from unittest import mock

import numpy as np
import pytest

import meshwright as mw
import meshwright_layers as ml
import meshwright_sharding
from checkpointed import tour
from meshwright.files.facts import remembering_facts
from meshwright.modules import backend_of
from meshwright.runtime.process_group import current_group
from meshwright.runtime.run import outside_run
from meshwright_train.finetune.commands.plan import forecast
from meshwright_train.finetune.data.batches import Batch
from meshwright_train.finetune.engine import Engine
from sharded import counting_reads, failures_of, held

INTERLEAVED = {"mesh": "pp:2,fsdp:2", "sharding.virtual_stages": 2, "data.micro_batch_size": 1}


def run_all(plan, folder, names):
    os.environ["MESHWRIGHT_CACHE"] = str(folder / "cache")
    with remembering_facts():  # The probes would take most of the time.
        return failures_of({name: globals()[name] for name in names}, plan, folder)


def cases(framework):
    return [name for name in globals() if name.startswith(("case_", f"{framework}_case_"))]


def on_base(plan, folder, settings):
    base = {"model.name": folder.parent / "base", "precision.name": "32-true", "data.seq_len": 16}
    return plan.replace(base | settings)


def stepped(plan):
    """An engine that has taken a step, and that step's batch."""
    pretrained = ml.Pretrained(plan)
    engine = Engine.create(pretrained.load(), pretrained.plan)
    ids = np.random.default_rng(0).integers(0, 60, (plan.data.batch_size, plan.data.seq_len), np.int32)
    batch = Batch(ids, ids, np.ones_like(ids))
    engine.step(batch, 1e-3)
    return engine, batch


def state_bytes(engine, batch):
    accumulated = engine.accumulate(batch)
    parameters = {item.identity: item.value for item in backend_of(engine.model).parameters(engine.model).values()}
    if engine.plan.framework == "torch":
        gradients = [x.grad for x in engine.trained.values() if x.grad is not None]
        slots = [x for state in engine.state["optimizer"].state.values() for x in state.values()]
    else:
        import jax

        gradients, slots = map(jax.tree.leaves, (accumulated.gradients, engine.state["optimizer"]))
    kinds = {"parameters": parameters.values(), "gradients": gradients, "optimizer": slots}
    return {kind: sum(held(x) for x in arrays if x.ndim) for kind, arrays in kinds.items()}


def case_a_rank_holds_and_reads_only_its_stage_as_the_planner_says(plan, folder):
    plan = on_base(plan, folder, {"mesh": "pp:4", "data.batch_size": 4})
    with counting_reads() as reads, mw.start(plan):
        found = state_bytes(*stepped(plan))
        by_rank = current_group(plan.framework).exchange(found)
    alone = forecast(plan.replace({"mesh": "pp:1"}), devices=1, hardware="cpu")["bytes_per_device"]
    planned = forecast(plan, devices=4, hardware="cpu")["bytes_per_device"]
    assert sum(found.values()) <= 0.4 * sum(alone[kind] for kind in found)
    devices_here = 4 // len(by_rank)
    assert sum(reads) <= 0.4 * devices_here * alone["parameters"]
    assert {kind: planned[kind] for kind in found} in by_rank


def idle_share_of(traces, stages):
    """Each pass takes one unit of time, and starts once its device is free and its input is there."""
    ends = {}
    clocks = [0] * len(traces)
    queues = [list(trace) for trace in traces]
    while any(queues):
        done = len(ends)
        for device, queue in enumerate(queues):
            if not queue:
                continue
            kind, stage, number = queue[0]
            source = ("forward", stage - 1) if kind == "forward" else ("backward", stage + 1)
            if source[1] in (-1, stages) or (*source, number) in ends:
                clocks[device] = max(clocks[device], ends.get((*source, number), 0)) + 1
                ends[tuple(queue.pop(0))] = clocks[device]
        assert len(ends) > done, "The schedule waits for itself."
    return 1 - len(ends) / (len(traces) * max(clocks))


def torch_case_the_idle_share_of_the_trace_is_the_formulas(plan, folder):
    from torch.distributed.pipelining import PipelineStage

    def recording(kind):
        original = getattr(PipelineStage, f"{kind}_one_chunk")

        def record(stage, number, *args, **kwargs):
            trace.append((kind, stage.stage_index, number))
            return original(stage, number, *args, **kwargs)

        return mock.patch.object(PipelineStage, f"{kind}_one_chunk", record)

    for micro_batches, virtual, wanted in ((9, 1, 3 / 12), (2, 1, 3 / 5), (8, 2, 3 / 19), (2, 2, 5 / 9)):
        settings = {"mesh": "pp:4", "sharding.virtual_stages": virtual, "data.batch_size": micro_batches}
        own = on_base(plan, folder, settings | {"data.micro_batch_size": 1})
        trace = []
        with mw.start(own), recording("forward"), recording("backward"):
            stepped(own)
            traces = current_group("torch").exchange(trace)
        assert idle_share_of(traces, 4 * virtual) == pytest.approx(wanted)
        assert forecast(own, devices=4, hardware="cpu")["idle_share"] == pytest.approx(wanted)


def jax_case_the_idle_share_of_the_trace_is_the_formulas(plan, folder):
    import jax
    from flax import nnx

    plan = on_base(plan, folder, {"mesh": "pp:4", "data.batch_size": 12, "data.micro_batch_size": 3})
    with mw.start(plan):
        graph, state = nnx.split(ml.Pretrained(plan).load())
        program = jax.make_jaxpr(lambda state, ids: nnx.merge(graph, state)(ids))(state, np.zeros((12, 16), np.int32))

    def equations(jaxpr):
        for equation in jaxpr.eqns:
            yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from equations(inner)

    scans = [each.params for each in equations(program.jaxpr) if each.primitive.name == "scan"]
    (ticks,) = [scan for scan in scans if any(each.primitive.name == "ppermute" for each in scan["jaxpr"].eqns)]
    (permute,) = [each for each in ticks["jaxpr"].eqns if each.primitive.name == "ppermute"]
    micro_batches = 12 // permute.invars[0].aval.shape[0]
    assert 1 - micro_batches / ticks["length"] == pytest.approx(3 / 15)
    assert forecast(plan, devices=4, hardware="cpu")["idle_share"] == pytest.approx(3 / 15)


def case_a_checkpoint_goes_between_pipelines_and_other_meshes(plan, folder):
    meshes = [{"mesh": "pp:4"}, {"mesh": "fsdp:4"}, {"mesh": "pp:2,tp:2"}]
    tour(plan, folder, meshes + [INTERLEAVED] * (plan.framework == "torch"), {})


def case_so_do_adapters_and_an_optimizers_statistics(plan, folder):
    adapter = {"quant.name": "nf4", "quant.block_size": 16, "lora.rank": 3, "lora.dora": True, "lora.train_tokens": [5]}
    tour(plan, folder, [{"mesh": "pp:4"}, {"mesh": "pp:2,fsdp:2"}, {"mesh": "dp:4"}], adapter)
    tour(plan, folder / "../adafactor", [{"mesh": "pp:4"}, {"mesh": "pp:2,dp:2"}], {"optimizer.name": "adafactor"})


def case_it_generates_and_saves_as_one_device_does(plan, folder):
    def answers_and_weights(mesh):
        own = on_base(plan, folder, {"mesh": mesh, "generate.max_new_tokens": 5})
        with mw.start(own):
            pretrained = ml.Pretrained(own)
            pretrained.load()
            pretrained.save(folder / mesh)
            answers = ml.generate(pretrained, ["red", "green and blue", "ab"])
        return answers, (folder / mesh / "model.safetensors").read_bytes()

    assert answers_and_weights("pp:4") == answers_and_weights("dp:4")


def case_dropout_differs_between_micro_batches_and_steps(plan, folder):
    plan = on_base(plan, folder, {"mesh": "pp:4", "data.batch_size": 4, "model.dropout": 0.3, "model.remat": "full"})
    with mw.start(plan):
        engine, batch = stepped(plan)
        losses = {float(engine.accumulate(batch).sums["loss"][0]) for _ in range(3)}
    assert len(losses) == 3


def case_bf16_hidden_states_have_a_gradient(plan, folder):
    """Trained embeddings of a frozen table need one, from the first stage."""
    settings = {"precision.name": "bf16-mixed", "lora.train_tokens": [5], "data.batch_size": 4}
    norms = []
    for mesh in ("pp:2,tp:2", "dp:4"):
        with mw.start(own := on_base(plan, folder, settings | {"mesh": mesh})):
            engine, batch = stepped(own)
            norms.append(engine.step(batch, 1e-3)[1])
    assert norms[0] == pytest.approx(norms[1], rel=0.05)


def own_model():
    import torch
    from torch import nn

    torch.manual_seed(0)
    return nn.Sequential(*itertools.chain(*([nn.Linear(8, 8), nn.Tanh()] for _ in range(5))))


def torch_case_a_module_of_ones_own_trains_with_a_stock_optimizer(plan, folder):
    import torch

    batches = [torch.randn(rows, 8, generator=torch.Generator().manual_seed(rows)) for rows in (4, 7, 2)]

    def train(run, model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        losses = []
        for _ in range(2):
            for some in (batches, batches[:1]):  # The second call adds to the gradients.
                shards = [run.shard_batch(batch) for batch in some]
                losses += run.forward_backward(model, shards, lambda model, x: run.mean((model(x) - x) ** 2))
            losses.append(run.clip_gradients(model, 0.1))
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return losses, model(batches[0]), meshwright_sharding.gather(model.state_dict())

    with outside_run():
        wanted = train(mw.runtime.starting.current_run("torch"), own_model())
    for settings in ({"mesh": "pp:4"}, {"mesh": "pp:2,dp:2"}, INTERLEAVED):
        with mw.start(own := plan.replace(settings)) as run:
            model = mw.prepare(own_model(), own)
            torch.testing.assert_close(train(run, model), wanted, rtol=1e-4, atol=1e-6)
            model.load_state_dict(own_model().state_dict())
            torch.testing.assert_close(meshwright_sharding.gather(model.state_dict()), dict(own_model().state_dict()))


def torch_case_what_cannot_work_is_refused(plan, folder):
    import torch

    def refused(words):
        return pytest.raises(mw.UsageError, match=re.escape(words))

    with mw.start(own := plan.replace({"mesh": "pp:4"})):
        model = mw.prepare(own_model(), own)
        with refused("Train with run.forward_backward or a Step"):
            model(torch.ones(2, 8))
        with refused("cannot be copied"):
            copy.deepcopy(model)
        with refused("needs 4 blocks in one ModuleList or Sequential, and this model has 1"):
            mw.prepare(own_model()[:2], own)
        frozen = own_model()
        frozen[0].requires_grad_(False)
        with refused("needs something to train in its first 1 block(s)"):
            mw.prepare(frozen, own)


def case_a_model_whose_blocks_share_more_than_hidden_states_is_refused(plan, folder):
    plan = plan.replace({"mesh": "pp:2,dp:2", "model.name": folder.parent / "gemma4"})
    with mw.start(plan), counting_reads() as reads, pytest.raises(mw.UsageError, match="a block needs more of the"):
        ml.Pretrained(plan).load()
    assert not reads
