"""The oracle is a step written out by hand in PyTorch, on the whole batch."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import meshwright as mw
from meshwright_train import ArraySpec, Evaluator, Step, Trainer, compile_step, custom_op, make_optimizer
from own_models import assert_same_weights, batch, loss, model_in, weights

both_frameworks = pytest.mark.parametrize("framework", ["torch", "jax"])


def sgd(framework, model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr) if framework == "torch" else optax.sgd(lr)


def as_tensors(arrays):
    return tuple(map(torch.tensor, arrays))


def mean_loss(model, data):
    return loss(model, data).mean()


def torch_backend(framework, name):
    """The options of `compile_step` that choose it. JAX takes none."""
    return {"backend": name} if framework == "torch" else {}


def by_hand(function, batches, clip=None):
    model = model_in("torch")
    optimizer = sgd("torch", model)
    losses = []
    for data in batches:
        optimizer.zero_grad()
        value = function(model, as_tensors(data))
        value.backward()
        if clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        losses.append(value.item())
    return model, losses


@both_frameworks
@pytest.mark.parametrize("micro_batches", [1, 3, 20])
def test_samples_weigh_alike_however_the_batch_is_split(framework, micro_batches):
    loss_mask = np.array([0, 0, 1, 0, 1, 1, 1], bool)  # In the first micro-batch, nothing counts.
    batches = [(*batch(n, 7), loss_mask) for n in range(3)]
    expected, losses = by_hand(lambda model, data: loss(model, data)[data[2]].mean(), batches, clip=0.5)
    model = model_in(framework)
    step = Step(
        model,
        sgd(framework, model),
        lambda model, data: {"loss": (loss(model, data), data[2]), "x": data[0].mean()},
        micro_batches=micro_batches,
        clip_norm=0.5,
    )
    reports = [step(data) for data in batches]
    assert [float(values["loss"]) for values in reports] == pytest.approx(losses, rel=1e-5)
    assert float(reports[0]["x"]) == pytest.approx(batches[0][0].mean(), abs=1e-6)
    assert float(reports[0]["grad_norm"]) > 0.5
    assert_same_weights(model, expected)


@both_frameworks
@pytest.mark.parametrize("make", [Step, compile_step])
def test_autocast_and_a_loss_scale_that_skips(framework, make):
    model = model_in(framework)
    dtypes = set()

    def recording_loss(model, data):
        dtypes.add(str(model(data[0]).dtype).removeprefix("torch."))
        return loss(model, data)

    options = torch_backend(framework, "aot_eager") if make is compile_step else {}
    precision = {"name": "16-mixed", "initial_scale": 2**8, "growth_interval": 3}
    optimizer = make_optimizer(model, {"name": "sgd", "lr": 0.1, "clip_norm": 0})
    step = make(model, optimizer, recording_loss, precision=precision, **options)
    good = [batch(n) for n in range(5)]
    overflowing = (good[2][0], 1e6 * good[2][1])
    reports = [step(data) for data in (*good[:2], overflowing, *good[2:])]
    assert [bool(values.get("skipped")) for values in reports] == [False, False, True, False, False, False]
    assert [float(values["loss_scale"]) for values in reports] == [256, 256, 128, 128, 128, 256]
    assert dtypes == {"float16"}
    assert_same_weights(model, by_hand(mean_loss, good)[0], 5e-4)


@both_frameworks
@pytest.mark.parametrize("make", [Step, compile_step])
def test_two_optimizers_take_turns_and_a_third_model_stays(framework, make):
    losses = {
        "critic": lambda nets, data: loss(nets["critic"], (nets["generator"](data[0]), data[1][:, :1])),
        "generator": lambda nets, data: nets["critic"](nets["generator"](data[0]) - nets["teacher"](data[0])) ** 2,
    }

    def models(framework):
        critic = model_in(framework, sizes=(4, 5, 1))
        teacher = model_in(framework, seed=1)
        return {"generator": model_in(framework), "critic": critic, "teacher": teacher}

    ours = models(framework)
    expected = models("torch")
    options = torch_backend(framework, "eager") if make is compile_step else {}
    step = make(ours, {name: sgd(framework, ours[name]) for name in losses}, losses, **options)
    for number in range(4):
        actual = step(batch(number))
        for name, function in losses.items():
            value = function(expected, as_tensors(batch(number))).mean()
            parameters = list(expected[name].parameters())
            for parameter, gradient in zip(parameters, torch.autograd.grad(value, parameters), strict=True):
                parameter.data -= 0.1 * gradient
            assert float(actual[f"{name}_loss"]) == pytest.approx(value.item(), rel=1e-4)
    for name in ours:
        assert_same_weights(ours[name], expected[name])
    assert step.state.keys() == {*ours, "critic_optimizer", "generator_optimizer"}


def test_lbfgs_in_torch_gets_its_closure():
    model = model_in("torch")
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    expected = model_in("torch")
    theirs = torch.optim.LBFGS(expected.parameters(), max_iter=3)

    def closure():
        theirs.zero_grad()
        value = mean_loss(expected, as_tensors(batch(0)))
        value.backward()
        return value

    last = Trainer(Step(model, optimizer, loss, micro_batches=2), [batch(0)], epochs=2).run()
    theirs.step(closure)
    assert last["loss"] == pytest.approx(theirs.step(closure).item(), rel=1e-4)
    assert_same_weights(model, expected, 1e-4)
    with pytest.raises(mw.UsageError, match="LBFGS tries the loss itself, which does not work with a compiled step"):
        compile_step(model, optimizer, loss)


def test_lbfgs_in_jax_gets_its_line_search():
    model = model_in("jax")
    graph, params, rest = nnx.split(model_in("jax"), nnx.Param, ...)
    Trainer(Step(model, optax.lbfgs(), loss), [batch(0)], epochs=3).run()

    @jax.jit
    def step(params, state):
        def function(params):
            return loss(nnx.merge(graph, params, rest), batch(0)).mean()

        value, grad = jax.value_and_grad(function)(params)
        updates, state = optax.lbfgs().update(grad, state, params, value=value, grad=grad, value_fn=function)
        return optax.apply_updates(params, updates), state

    state = optax.lbfgs().init(params)
    for _ in range(3):
        params, state = step(params, state)
    assert_same_weights(model, nnx.merge(graph, params, rest), 1e-4)


def with_torchs_scheduler(model):
    """Like what `with_our_schedule` returns, it gives the optimizer, and what to call after each step."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5).step


def with_our_schedule(name):
    options = {"name": name, "lr": 0.01, "weight_decay": 0.1, "clip_norm": 0.3}
    if name == "adafactor":
        options["min_factored"] = 6
    return lambda model: (make_optimizer(model, options, "cosine", steps=8), lambda: None)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("make", "backend"),
    [
        (with_torchs_scheduler, "eager"),
        (with_our_schedule("adamw"), None),
        *((with_our_schedule(name), "aot_eager") for name in ("adafactor", "muon", "adamw-8bit")),
    ],
    ids=["stock", "inductor", "adafactor", "muon", "8 bits"],
)
def test_a_compiled_torch_step_equals_the_eager_one(make, backend):
    def train(build):
        model = model_in("torch", dropout=0.3 if backend == "eager" else 0.0)
        model.layers.insert(1, torch.nn.BatchNorm1d(16))
        model.layers[0].bias.requires_grad_(False)  # Before a batch norm, its gradient is rounding alone.
        optimizer, after_step = make(model)
        step = build(model, optimizer)
        losses = []
        for number, batch_size in enumerate([8, 8, 8, 8, 5, 8, 8]):
            losses.append(float(step(batch(number, batch_size))["loss"]))
            after_step()
        return losses, {name: x.numpy() for name, x in model.state_dict().items()}

    losses, state = train(lambda model, optimizer: compile_step(model, optimizer, loss, backend=backend))
    eager_losses, eager_state = train(lambda model, optimizer: Step(model, optimizer, loss))
    assert losses == pytest.approx(eager_losses, rel=1e-5)
    assert_same_weights(state, eager_state)


def test_a_backend_gets_one_graph_with_all_three_parts_decomposed():
    graphs = []

    def backend(graph, inputs):
        graphs.append({str(node.target) for node in graph.graph.nodes})
        return graph.forward

    model = model_in("torch")
    decompositions = {torch.ops.aten.tanh.default: lambda x: 2 * torch.sigmoid(2 * x) - 1}
    step = compile_step(model, sgd("torch", model), loss, backend=backend, decompositions=decompositions)
    for number in range(5):
        step(batch(number))
    (ops,) = graphs
    assert {"aten.sigmoid.default", "aten.tanh_backward.default", "aten.add_.Tensor"} <= ops
    assert "aten.tanh.default" not in ops
    assert_same_weights(model, by_hand(mean_loss, map(batch, range(5)))[0])


def test_a_compiled_jax_step_equals_the_eager_one_and_donates():
    model = model_in("jax", dropout=0.3)
    eager = model_in("jax", dropout=0.3)
    compiled_step = compile_step(model, make_optimizer(model, "adamw"), loss)
    eager_step = Step(eager, make_optimizer(eager, "adamw"), loss)
    for number in range(3):
        kernels_before = [net.layers[0].kernel.get_value() for net in (model, eager)]
        actual = compiled_step(batch(number))
        with jax.disable_jit():
            expected = {name: float(x) for name, x in eager_step(batch(number)).items()}
        assert {name: float(x) for name, x in actual.items()} == pytest.approx(expected, rel=1e-5)
        assert [x.is_deleted() for x in kernels_before] == [True, False]
    assert float(actual["lr"]) == pytest.approx(2e-4)
    assert_same_weights(model, eager, 1e-6)


@both_frameworks
def test_a_quantized_and_adapted_model_steps_and_evaluates(framework):
    model = mw.prepare(model_in(framework), mw.Plan(quant={"name": "int8"}, lora={"rank": 2}))
    step = Step(model, make_optimizer(model, {"name": "sgd", "lr": 0.1}), loss)
    held_out = Evaluator(model, loss, [batch(0)])
    losses = [float(step(batch(0))["loss"]) for _ in range(3)]
    assert held_out.evaluate()["loss"] < losses[2] < losses[1] < losses[0]


@both_frameworks
def test_the_forward_pass_alone(framework):
    model = model_in(framework)
    forward = compile_step(model, None, loss, **torch_backend(framework, "aot_eager"))
    for number in range(4):
        expected = loss(model_in("torch"), as_tensors(batch(number))).detach()
        np.testing.assert_allclose(forward(batch(number)), expected, rtol=1e-5)


@both_frameworks
def test_evaluation_weighs_samples_and_leaves_each_mode(framework):
    model = model_in(framework, dropout=0.5)
    x, y = batch(0, 7)
    expected = loss(model_in("torch"), (torch.tensor(x), torch.tensor(y))).mean().item()
    if framework == "torch":
        model.layers[0].eval()
    batches = [(x[:6], y[:6]), (x[6:], y[6:])]
    for function in (loss, mean_loss):
        assert Evaluator(model, function, batches).evaluate() == {"loss": pytest.approx(expected, rel=1e-5)}
    if framework == "torch":
        assert [layer.training for layer in model.layers] == [False, True, True, True]
    else:
        assert not model.layers[2].deterministic


def softplus_and_signs(x, scale, *, beta):
    xp = mw.namespace(x)
    return scale * xp.log1p(xp.exp(beta * x)) / beta, xp.astype(x > 0, xp.int32)


def softplus_backward(inputs, outputs, grad_outputs, *, beta):
    x, scale = inputs
    xp = mw.namespace(x)
    grad_x = grad_outputs[0] * scale / (1 + xp.exp(-beta * x))
    grad_scale = xp.sum(grad_outputs[0] * outputs[0] / scale, axis=0)
    return grad_x, grad_scale


@both_frameworks
@pytest.mark.parametrize("numpy", [False, True])
def test_a_users_op_trains_in_a_compiled_step(framework, numpy):
    op = custom_op(
        "softplus",
        softplus_and_signs,
        softplus_backward,
        shape=lambda x, _, beta: (x, ArraySpec(x.shape, "int32")),
        numpy=numpy,
    )

    def with_op(op):
        def function(model, data):
            y, signs = op(model(data[0]), model.layers[3].bias[...] + 2, beta=1.5)
            return ((y - data[1]) ** 2 + signs).mean()

        return function

    expected, losses = by_hand(with_op(softplus_and_signs), map(batch, range(4)))
    model = model_in(framework)
    step = compile_step(model, sgd(framework, model), with_op(op), **torch_backend(framework, "aot_eager"))
    assert [float(step(batch(n))["loss"]) for n in range(4)] == pytest.approx(losses, rel=1e-5)
    assert_same_weights(model, expected)
    if framework == "torch":
        compiled = torch.compile(lambda x: op(x, x[0], beta=2.0)[0], backend="aot_eager", fullgraph=True)
        x = torch.ones(2, 3, requires_grad=True)
        torch.testing.assert_close(compiled(x), softplus_and_signs(x, x[0], beta=2.0)[0])


@pytest.mark.parametrize("array", [np.asarray, torch.tensor, jax.numpy.asarray])
def test_an_op_is_held_to_its_shape_rule(array):
    with pytest.raises(
        mw.UsageError, match=r"returned \[ArraySpec\(shape=\(1,\).*should return \[ArraySpec\(shape=\(2,\)"
    ):
        custom_op("first", lambda x: x[:1], shape=lambda x: x)(array(np.float32([1, 2])))


def test_mistakes_are_named():
    model = model_in("torch")
    other = model_in("jax")
    before = weights(model)
    optimizer = sgd("torch", model)
    mistakes = {
        "no back end 'inducter'. Did you mean inductor": lambda: compile_step(
            model, optimizer, loss, backend="inducter"
        ),
        "are for PyTorch": lambda: compile_step(other, optax.sgd(1), loss, backend="eager"),
        "needs a torch.optim.Optimizer": lambda: Step(model, optax.sgd(1), loss),
        "dict of optimizers": lambda: Step({"a": model}, optimizer, loss),
        'without "loss"': lambda: Step(model, optimizer, lambda *args: {"error": loss(*args)})(batch(0)),
        "gave a float": lambda: Step(model, optimizer, lambda *args: 1.0)(batch(0)),
        "Pass it micro_batches": lambda: compile_step(model, make_optimizer(model, accumulate=2), loss),
    }
    for message, call in mistakes.items():
        with pytest.raises(mw.UsageError, match=message):
            call()
    assert_same_weights(model, before, 0)
    step = compile_step(model, optimizer, lambda model, data: loss(model, data) * (2 if data[0].sum() > 0 else 1))
    step(batch(0))
    with pytest.raises(mw.UsageError, match="reads a tensor's value in Python"):
        step(batch(1))
