"""CUDA graphs of training and of decoding. The oracle is the same work without them, and must agree in every bit."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch

import meshwright as mw
import meshwright_layers as ml
import tiny
from meshwright.arrays.torch import host_reads
from meshwright.ops import _linear_cross_entropy
from meshwright.ops._linear_cross_entropy import tokens_to_compute
from meshwright_layers.generation import start_decoding
from meshwright_train.data.rows import IGNORE, Batch
from meshwright_train.engine import Engine
from meshwright_train.engine import torch as engines
from meshwright_train.engine.torch import graphs

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need an NVIDIA GPU.")

QLORA = {"quant.name": "nf4", "lora.rank": 8}


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_LARGEST_BACKLOG", float("inf"))  # Other tests may keep the GPU busy.

    def load(family, settings, trains=True):
        if not (tmp_path / family).exists():
            tiny.save(tmp_path / family, family)
        plan = mw.Plan(framework="torch", model={"name": str(tmp_path / family)}, data={"micro_batch_size": 2})
        return ml.Pretrained(plan.replace(settings), trains=trains)

    return load


def batches():
    """Each has micro-batches of three kinds: packed with few targets, packed with many, and of whole documents."""
    rng = np.random.default_rng(0)
    for _ in range(5):
        ids = rng.integers(4, tiny.VOCAB, (6, 128), np.int32)
        segments = 1 + (np.arange(128) >= rng.integers(10, 100, (6, 1)))
        segments[4:] = 1
        labels = np.where(np.diff(segments, prepend=0) == 0, ids, IGNORE)
        labels[:2, 40:] = IGNORE
        yield Batch(ids, labels, segments)


def trained(pretrained, change=lambda model: None):
    change(model := pretrained.load())
    engine = Engine.create(model, pretrained.plan)
    return engine, [engine.step(batch, 1e-3) for batch in batches()]


def test_without_a_gpu_a_stand_in_for_the_graph_ends_the_same(opened, monkeypatch):
    """It runs the captured function again for each replay, on the values that the rehearsal read."""
    replays = []

    def capture(step, inputs, values, pool):
        def replay(*inputs):
            replays.append(values)
            with patch.object(host_reads, "foretold", iter(values)):
                return step(*inputs)

        with patch("torch._foreach_add_"):  # A capture runs nothing.
            replay(*inputs)
        return SimpleNamespace(replay=replay, graph=SimpleNamespace(pool=lambda: None))

    monkeypatch.delenv("MESHWRIGHT_INTERPRET")
    monkeypatch.setattr(graphs, "capture", capture)
    monkeypatch.setattr(graphs.GraphedBackward, "_has_room", lambda *_: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    for module in (_linear_cross_entropy, engines):
        monkeypatch.setattr(
            module, "tokens_to_compute", lambda count, tokens, _: tokens_to_compute(count, tokens, "cuda")
        )
    eager, wanted = trained(opened("llama", {"device": "cpu"}))
    pretrained = opened("llama", {"device": "cpu"})
    engine = Engine.create(pretrained.load(), pretrained.plan)
    engine.graphs = graphs.GraphedBackward(engine.model, list(engine.trained.values()), engine._summed_loss)
    assert [engine.step(batch, 1e-3) for batch in batches()] == wanted
    assert all(map(torch.equal, engine.trained.values(), eager.trained.values()))
    assert (len(engine.graphs.captured), len(replays)) == (3, 3 + 3 * 3)

    # A value that is not as foretold never passes in silence.
    whole_documents = next(batches()).split(2)[2]
    with pytest.raises(RuntimeError, match="a step of another kind"):
        engine.graphs(next(iter(engine.graphs.captured)), 1.0, *engine._on_device(whole_documents))


@needs_cuda
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", QLORA),
        ("llama", {}),
        ("gemma2", {"lora.dropout": 0.1}),
        ("mixtral", QLORA),
        ("llama", QLORA | {"model.remat": "full"}),
    ],
    ids=str,
)
def test_training_is_replayed_and_ends_the_same(opened, family, settings, caplog):
    caplog.set_level("DEBUG", "meshwright.graphs")
    engine, found = trained(opened(family, settings))
    eager, wanted = trained(opened(family, settings | {"train.cuda_graphs": False}))
    assert found == wanted
    assert all(map(torch.equal, engine.trained.values(), eager.trained.values()))
    assert len(engine.graphs.captured) == 3, caplog.text


@needs_cuda
@pytest.mark.parametrize(
    "need",
    [
        lambda x: x * (1 + float(x.detach().mean())),
        lambda x: x + x[x > 0].mean(),
        lambda x: x * torch.tensor([1.5], device=x.device),
        lambda x: x * (1 + float(torch.rand(()))),
        lambda x: torch.cuda.current_stream().synchronize() or x,
    ],
    ids=["a value", "a shape", "an upload", "a random number", "a wait"],
)
def test_a_model_that_needs_the_host_trains_eagerly(opened, need):
    def change(model):
        forward = model.model.norm.forward
        model.model.norm.forward = lambda x: need(forward(x))

    settings = {"lora.dropout": 0.1}
    engine, found = trained(opened("llama", settings), change)
    assert not engine.graphs.captured
    assert found == trained(opened("llama", settings | {"train.cuda_graphs": False}), change)[1]


@needs_cuda
def test_a_hook_that_comes_later_sees_every_pass(opened):
    engine, _ = trained(opened("llama", QLORA))
    seen = []
    engine.model.model.norm.register_forward_hook(lambda *_: seen.append(1))
    engine.step(next(batches()), 1e-3)
    assert len(seen) == 3


@needs_cuda
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("llama", QLORA), ("gemma2", {"cache.name": "sliding"}), ("llama", {"cache.name": "paged"})],
    ids=str,
)
def test_decoding_is_replayed_and_gives_the_same_logits(opened, family, settings, caplog):
    caplog.set_level("DEBUG", "meshwright.graphs")
    pretrained = opened(family, settings, trains=False)

    def logits():
        decoding, rng = start_decoding(pretrained, [16, 16]), np.random.default_rng(0)
        decoding.feed(rng.integers(4, 262, (2, 3)), np.array([3, 2]))
        # The first row fills its cache before the second does.
        counts = np.array([[1, 1]] * 5 + [[1, 0]] * 3 + [[1, 1]] * 5 + [[0, 1]] * 3)
        return decoding, torch.cat([decoding.feed(rng.integers(4, 262, (2, 1)), it).cpu()[it > 0] for it in counts])

    decoding, replayed = logits()
    assert decoding._replayed.graph is not None, caplog.text
    pretrained.model.register_forward_hook(lambda *_: None)
    assert torch.equal(replayed, logits()[1])
