"""The fine-tuning engine: gradient accumulation, the update, and what a step does with values that are not finite."""

from types import SimpleNamespace

import numpy as np
import pytest

import meshwright as mw
import tiny
from meshwright.modules import backend_of, named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from meshwright_train.finetune.data.batches import PackedSequences
from meshwright_train.finetune.data.documents import Document
from meshwright_train.finetune.engine import Engine
from meshwright_train.finetune.engine.held_out import evaluate_loss
from meshwright_train.finetune.stepping import FineTuningStep, planned_steps
from meshwright_train.finetune.training import trainer_for
from meshwright_train.step.batches import Accumulated

pytestmark = pytest.mark.parametrize("framework", ["torch", "jax"])
TOKENS = np.random.default_rng(0).integers(4, tiny.VOCAB, 32).astype(np.int32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"), "qwen2")


def engine_for(folder, framework, **plan):
    pretrained = Pretrained(mw.Plan(framework=framework, model={"name": folder}, precision={"name": "32-true"}, **plan))
    return Engine.create(pretrained.load(), pretrained.plan)


def rows_with(*target_counts):
    """Sequences of the same tokens, of which the last so many are targets."""
    documents = [Document(TOKENS, np.arange(32) >= 32 - count) for count in target_counts]
    return PackedSequences.of(documents, 32, 0, pack=False, shuffle_seed=None)


def run_steps(engine, rows, held_out):
    steps = []
    trainer_for(engine, rows, held_out, None, lambda manager: steps.append(SimpleNamespace(**manager.values))).run()
    return steps


def weights(engine):
    backend = backend_of(engine.model)
    return {
        path: backend.to_numpy(item.value).astype(np.float64) for path, item in backend.parameters(engine.model).items()
    }


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3])
def test_sequences_count_by_their_targets_however_they_are_split(folder, framework, micro_batch_size):
    stock = tiny.torch_model("qwen2")
    rows = rows_with(3, 29)
    batch = rows.batch([0, 1])
    total, count = tiny.summed_loss(stock, batch.input_ids, batch.segment_ids, batch.labels)
    (total / count).backward()
    norm = sum(parameter.grad.square().sum() for parameter in stock.parameters()).sqrt()
    engine = engine_for(folder, framework, data={"micro_batch_size": micro_batch_size})
    evaluation = evaluate_loss(engine.model, engine.plan, rows)
    assert (evaluation.tokens, evaluation.loss) == (32, pytest.approx(total.item() / 32, rel=1e-5))
    assert engine.step(batch, 0.0) == pytest.approx((total.item() / 32, norm.item()), rel=1e-5)


def test_a_short_last_step_weighs_as_much_as_the_others(folder, framework):
    engine = engine_for(folder, framework, data={"batch_size": 3, "micro_batch_size": 1}, optimizer={"lr": 0})
    steps = run_steps(engine, rows_with(*[9] * 7), None)
    assert [step.tokens for step in steps] == [27, 27, 9]
    for step in steps:
        assert (step.loss, step.grad_norm) == pytest.approx((steps[0].loss, steps[0].grad_norm), rel=1e-6)


def give_gradients(engine, gradients):
    """Makes the next step use these in place of the model's."""
    backend = backend_of(engine.model)
    arrays = {
        path: backend.from_numpy(value.astype(np.float32), engine.run.device) for path, value in gradients.items()
    }

    def accumulate(batch):
        for path, parameter in getattr(engine, "trained", {}).items():
            parameter.grad = arrays[path]
        return Accumulated({"loss": backend.from_numpy(np.ones(2, np.float32), engine.run.device)}, 1.0, arrays)

    engine.accumulate = accumulate


def test_adamw_with_warm_up_clipping_and_decay_equals_numpy(folder, framework):
    optimizer = {"lr": 0.01, "weight_decay": 0.3, "clip_norm": 0.5, "betas": (0.8, 0.95), "eps": 1e-4}
    engine = engine_for(folder, framework, optimizer=optimizer, schedule={"warmup_steps": 3}, train={"steps": 6})
    rng = np.random.default_rng(0)
    start = weights(engine)
    expected = dict(start)
    first_moment = dict.fromkeys(start, 0)
    second_moment = dict.fromkeys(start, 0)
    take_step = FineTuningStep(engine, rows_with(5))
    for step, size in enumerate([1, 1e-4, 1, 0.1, 1e-4, 3], 1):  # Some are clipped, and some not.
        gradients = {path: size * rng.standard_normal(value.shape) for path, value in start.items()}
        give_gradients(engine, gradients)
        lr = 0.01 * min(1, step / 3)
        norm = np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
        clip_factor = min(1, 0.5 / norm)
        assert take_step(take_step.next_batch(step - 1))["lr"] == pytest.approx(lr)
        for path, gradient in gradients.items():
            name = named_state(engine.model).by_live[path][0].name
            first_moment[path] = 0.8 * first_moment[path] + 0.2 * clip_factor * gradient
            second_moment[path] = 0.95 * second_moment[path] + 0.05 * (clip_factor * gradient) ** 2
            update = first_moment[path] / (1 - 0.8**step) / (np.sqrt(second_moment[path] / (1 - 0.95**step)) + 1e-4)
            weight_decay = 0 if "norm" in name or "bias" in name else 0.3
            expected[path] = expected[path] - lr * (update + weight_decay * expected[path])
    for path, value in weights(engine).items():
        assert_close(value - start[path], expected[path] - start[path], 1e-4, label=path)


def test_a_gradient_that_is_not_finite_stops_the_run_and_spares_the_weights(folder, framework):
    engine = engine_for(folder, framework)
    before = weights(engine)
    give_gradients(engine, {path: np.full_like(value, np.inf) for path, value in before.items()})
    with pytest.raises(mw.MeshwrightError, match="gradient is not finite"):
        run_steps(engine, rows_with(5), None)
    assert all(np.array_equal(value, before[path]) for path, value in weights(engine).items())


def test_dropout_is_seeded_changes_each_step_and_is_off_in_evaluation(folder, framework):
    def losses():
        plan = mw.Plan(
            framework=framework,
            model={"name": folder, "dropout": 0.5},
            optimizer={"lr": 0},
            data={"batch_size": 1},
            train={"steps": 2, "eval_every": 1},
        )
        pretrained = Pretrained(plan)
        engine = Engine.create(pretrained.load(), pretrained.plan)
        return [(step.loss, step.eval_loss) for step in run_steps(engine, rows_with(29), rows_with(29))]

    first_run = losses()
    assert first_run == losses()
    (first_loss, first_eval_loss), (second_loss, second_eval_loss) = first_run
    assert first_loss != second_loss
    assert second_loss != second_eval_loss
    assert second_eval_loss == first_eval_loss


def test_epochs_are_counted_exactly(framework):
    plan = mw.Plan(framework=framework, data={"batch_size": 1})
    rows = rows_with(*[1] * 100)
    for epochs, steps in ((None, 100), (0.07, 7), (2.5, 250)):
        assert planned_steps(plan.replace({"train.epochs": epochs}), rows) == steps


def test_no_step_sees_the_gradients_of_the_last(folder, framework):
    """On a CPU, JAX writes a step's gradients over the last one's. Later steps may have more micro-batches."""
    engine = engine_for(folder, framework, data={"batch_size": 2, "micro_batch_size": 2})
    norms = [
        float(engine.apply(engine.accumulate(rows_with(*[9] * count).batch(range(count))), 0.0)["grad_norm"])
        for count in (2, 2, 4, 2)
    ]
    assert norms == pytest.approx([norms[0]] * 4, rel=1e-5)
