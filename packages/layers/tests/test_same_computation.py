"""A prepared PyTorch module does all that the unprepared one does, now and after later changes."""

import copy
import pickle
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

import meshwright as mw

SEEN = []
SCALE = 1.0


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(8, 16)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.act = nn.SiLU()
        self.dropout = nn.Dropout(0.0)
        self.scale = 1.0
        self.squash = partial(functional.dropout, p=0.0)

    def hidden(self, x):
        return self.squash(self.dropout(self.act(self.gate(x)) * self.up(x)))

    def forward(self, x):
        return self.down(self.hidden(x)) * self.scale


class KeepsLoss(MLP):
    aux = 0

    def hidden(self, x):
        hidden = super().hidden(x)
        self.aux = hidden.square().mean()
        return hidden


class Logs(MLP):
    def forward(self, x):
        SEEN.append(x)
        return super().forward(x)


class Counts(MLP):
    def __init__(self):
        super().__init__()
        self.calls = torch.zeros(())

    def forward(self, x):
        self.calls.add_(1)
        return super().forward(x)


class ScaledByGlobal(MLP):
    def forward(self, x):
        return super().forward(x) * SCALE


class DampsLongSequences(MLP):
    def forward(self, x):
        return super().forward(x) * (0.5 if x.shape[-2] > 100 else 1)


class FlipsGradient(MLP):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(torch.neg)
        return y


class KeepsSize(nn.LayerNorm):
    def forward(self, x):
        self.size = x.norm()
        return super().forward(x)


def prepared_and_stock(stock, **plan):
    return mw.prepare(copy.deepcopy(stock), mw.Plan(**plan)), stock


def swapped(model):
    return [note.name for note in mw.report(model).notes if note.changed and " op" in note.detail]


def forward_backward(model, x):
    torch.manual_seed(0)
    model.zero_grad()
    x = x.clone().requires_grad_()
    y = model(x * 1)
    y.square().mean().backward()
    return y, x.grad, [p.grad for p in model.parameters()], list(model.buffers())


def assert_same(ours, stock, shape=(130, 8)):
    x = torch.randn(shape)
    torch.testing.assert_close(forward_backward(ours, x), forward_backward(stock, x))


@pytest.mark.parametrize("mlp_class", [KeepsLoss, Logs, Counts, ScaledByGlobal, DampsLongSequences, FlipsGradient])
def test_an_mlp_that_may_do_more_keeps_its_forward(mlp_class):
    SEEN.clear()
    ours, stock = prepared_and_stock(mlp_class())
    assert not swapped(ours)
    assert not SEEN
    assert "its forward" in str(mw.report(ours))
    assert_same(ours, stock)
    for name in ("aux", "calls"):
        torch.testing.assert_close(getattr(ours, name, 0), getattr(stock, name, 0))


def test_a_norm_that_keeps_something_keeps_its_forward():
    ours, stock = prepared_and_stock(KeepsSize(8))
    assert_same(ours, stock)
    assert ours.size == stock.size


def test_an_mlp_that_keeps_something_is_not_cut_into_chunks():
    with pytest.raises(mw.UsageError, match="keeps something"):
        prepared_and_stock(KeepsLoss(), model={"mlp_chunk": 16})


@pytest.mark.parametrize(
    "change",
    [
        lambda model: setattr(model[0], "eps", 0.5),
        lambda model: setattr(model[1], "scale", 0.5),
        lambda model: setattr(model[1], "scale", torch.full((8,), 0.5)),
        lambda model: setattr(model[1].dropout, "p", 0.5),
        lambda model: setattr(model[1], "act", nn.Tanh()),
        lambda model: setattr(model[1].act, "forward", torch.tanh),
        lambda model: setattr(model[1], "squash", torch.tanh),
        lambda model: setattr(model[1], "hidden", model[1].up.forward),
        lambda model: model[1].act.register_forward_hook(lambda module, args, y: 2 * y),
        lambda model: model[1].act.register_forward_pre_hook(lambda module, args: 2 * args[0]),
        lambda model: model[1].act.register_full_backward_hook(lambda module, dx, dy: (2 * dx[0],)),
    ],
)
def test_a_later_change_counts(change):
    ours, stock = prepared_and_stock(nn.Sequential(nn.RMSNorm(8, eps=1e-5), MLP()))
    assert swapped(ours) == ["0", "1"]
    for model in (ours, stock):
        change(model)
    assert_same(ours, stock)


def test_the_op_serves_whenever_no_hook_is_there(monkeypatch):
    ours, _ = prepared_and_stock(MLP())
    ours = pickle.loads(pickle.dumps(copy.deepcopy(ours)))
    calls = []
    op = mw.ops.gated_activation

    def recorded_op(*args, **kwargs):
        calls.append("op")
        return op(*args, **kwargs)

    def hook(module, *_):
        if module is ours.act:
            calls.append("hook")

    monkeypatch.setattr(mw.ops, "gated_activation", recorded_op)
    x = torch.randn(3, 8)
    for register in (ours.act.register_forward_hook, nn.modules.module.register_module_forward_hook):
        with register(hook):
            ours(x)
        ours(x)
    assert calls == ["hook", "op"] * 2


def test_a_hook_sees_the_whole_sequence_once_despite_chunks():
    ours, _ = prepared_and_stock(MLP(), model={"mlp_chunk": 16})
    shapes = []
    ours.act.register_forward_hook(lambda module, args, y: shapes.append(y.shape))
    forward_backward(ours, torch.randn(40, 8))
    assert shapes == [(40, 16)]


def test_a_module_may_hold_what_cannot_be_copied():
    model = MLP()
    model.last = {"loss": model(torch.randn(3, 8)).sum()}
    model.lock = threading.Lock()
    assert swapped(mw.prepare(model, mw.Plan())) == [""]


class Counter(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.calls).tanh()


def test_a_linear_subclass_is_tried_without_a_trace():
    class Keeps(nn.Linear):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    model = nn.Sequential(Keeps(8, 8), nn.Linear(8, 8))
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    mw.prepare(model, mw.Plan(lora={}))
    assert type(model[0]) is Keeps
    assert not calls
    assert not hasattr(model[0], "last")


class Doubles(nn.Linear):
    def forward(self, x):
        return super().forward(x).mul_(2).sin()


class Residual(nn.Module):
    """It sees what its block does to the input, which it passes by name."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(8, 8))])

    def forward(self, x):
        return self.blocks[0](input=x) + x


def in_block(*layers):
    return nn.Sequential(nn.Sequential(*layers))


@pytest.mark.parametrize("remat", ["full", "dots"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: in_block(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh()),
        lambda: in_block(nn.Dropout(0.5, inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)),
        lambda: in_block(nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.Tanh()),
        lambda: in_block(nn.utils.spectral_norm(nn.Linear(8, 8)), nn.Tanh()),
        lambda: in_block(Doubles(8, 8, bias=False)),
        lambda: in_block(Counter()),
        Residual,
    ],
)
def test_gradient_checkpointing_changes_no_gradient_and_no_state(make, remat):
    ours, stock = prepared_and_stock(make(), model={"remat": remat})
    for _ in range(2):
        assert_same(ours, stock, (3, 8, 8))


def second_derivatives(model, x):
    x = x.clone().requires_grad_()
    sources = [x, *(p for p in model.parameters() if p.requires_grad)]
    first = torch.autograd.grad(model(x).sin().sum(), sources, create_graph=True)
    return first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), sources)


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return torch.func.functional_call(model, parameters, sample).sin().sum()

    parameters = {name: p.detach() for name, p in model.named_parameters()}
    return torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x.view(2, -1, 8))


def tangent(model, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("use", [second_derivatives, per_sample_gradients, tangent])
@pytest.mark.parametrize("model", [{}, {"remat": "full"}, {"remat": "dots"}, {"mlp_chunk": 100}])
def test_second_derivatives_and_transforms(use, model):
    torch.manual_seed(0)
    ours, stock = prepared_and_stock(
        nn.Sequential(nn.RMSNorm(8, eps=1e-5), MLP(), nn.LayerNorm(8)).double(), model=model
    )
    x = torch.randn(260, 8, dtype=torch.float64)
    assert swapped(ours) == ["0", "1", "2"]
    torch.testing.assert_close(use(ours, x), use(stock, x))
