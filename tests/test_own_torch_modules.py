"""Stock PyTorch modules under adapters, quantization and 16-bit precisions."""

import copy

import pytest
import torch
from torch import nn

import meshwright as mw
from meshwright.testing import assert_close


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x):
        return self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Adapted(nn.Module):
    """What a prepared layer computes, from the same parameters."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return nn.functional.linear(x, self.layer.weight, self.layer.bias)


def penalty_gradients(model, x, parameters):
    sources = [x, *parameters]
    first = torch.autograd.grad(model(x).sin().sum(), sources, create_graph=True)
    return [*first, *torch.autograd.grad(sum(each.square().sum() for each in first), sources)]


@pytest.mark.parametrize("rows", [3, 130])
@pytest.mark.parametrize("plan", [{"lora": {}}, {"quant": {"name": "nf4"}}, {"lora": {}, "quant": {"name": "nf4"}}])
def test_second_derivatives_and_vmap_through_prepared_layers(plan, rows):
    torch.manual_seed(0)
    ours, plain = mw.prepare(MLP(), mw.Plan(**plan)), MLP()
    parameters = [nn.init.normal_(p, std=0.1) for p in ours.parameters() if p.requires_grad]
    for name, layer in ours.named_children():
        setattr(plain, name, Adapted(layer))
    x = torch.randn(rows, 64, requires_grad=True)
    for got, wanted in zip(*(penalty_gradients(model, x, parameters) for model in (ours, plain)), strict=True):
        assert_close(got.detach(), wanted.detach(), 1e-5)
    got, wanted = (torch.vmap(torch.func.grad(lambda x, m=m: m(x).sin().sum()))(x[None]) for m in (ours, plain))
    assert_close(got.detach(), wanted.detach(), 1e-5)


@pytest.mark.parametrize("normed", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
@pytest.mark.parametrize(
    "plan", [{"precision": {"name": "bf16-true"}}, {"precision": {"name": "bf16-mixed"}, "lora": {}}]
)
def test_spectral_norm_in_bf16(normed, plan):
    torch.manual_seed(0)
    stock, x = nn.Sequential(normed(nn.Linear(8, 8)), nn.Linear(8, 8)), torch.randn(5, 8)
    ours = mw.prepare(copy.deepcopy(stock), mw.Plan(**plan))
    y = ours(x)
    y.sum().backward()
    assert_close(y.detach().float(), stock(x).detach(), 2e-2)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_an_encoder_evaluates_padded_rows_with_its_adapter(precision):
    torch.manual_seed(0)
    stock = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()
    ours = mw.prepare(copy.deepcopy(stock), mw.Plan(lora={}, precision={"name": precision}))
    x, padding = torch.randn(2, 6, 8), torch.arange(6) > torch.tensor([[2], [4]])
    with torch.no_grad():
        for path, layer in ours.named_modules():
            if hasattr(layer, "lora_B"):
                layer.lora_B.normal_(std=0.1)
                stock.get_submodule(path).weight.copy_(layer.weight)
        got, wanted = (model(x, src_key_padding_mask=padding) for model in (ours, stock))
    assert_close(got.float(), wanted, 2e-2)
