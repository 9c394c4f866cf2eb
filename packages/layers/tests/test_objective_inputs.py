"""Shared prefixes, readouts and the balance loss as an output, against transformers on each sequence alone."""

import numpy as np
import pytest
import torch

import meshwright as mw
import tiny
from both_ways import assert_same_gradients, call, opened, value_and_gradients
from choosing import slow
from meshwright import namespace
from meshwright.testing import assert_close
from meshwright_layers.nn.chunks import by_slices
from meshwright_layers.nn.heads import Head

FRAMEWORKS = ["torch", "jax"]
ROWS, SEQUENCES = tiny.branched_rows()
TARGETS = np.where(ROWS["segment_ids"] == 0, -100, np.random.default_rng(1).integers(4, tiny.VOCAB, (2, 40)))
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}}


def logits_alone(stock):
    """For each place in the rows, the logits that it has in a sequence of one prompt and one answer."""
    logits = torch.zeros(2, 40, tiny.VOCAB)
    for row, places in SEQUENCES:
        logits[row, places] = stock(torch.asarray(ROWS["input_ids"][row, places][None])).logits[0]
    return logits


def losses_alone(stock):
    return torch.nn.functional.cross_entropy(logits_alone(stock).mT, torch.asarray(TARGETS), reduction="none")


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("family", "changes", "remat"),
    [
        ("gemma2", {}, "full"),
        slow("gpt2", {"n_positions": 20}, "none"),
        slow("mistral", {}, "dots"),
        slow("llama", {**DYNAMIC, "max_position_embeddings": 20}, "none"),
    ],
)
def test_answers_that_share_a_prefix_equal_each_alone(tmp_path, framework, family, changes, remat):
    stock = tiny.torch_model(family, **changes)
    wanted = losses_alone(stock)
    wanted.sum().backward()
    pretrained = opened(tiny.save(tmp_path, family, **changes), framework, {"model.remat": remat})
    assert pretrained.cannot_share_prefix(20) is None
    losses, gradients = value_and_gradients(pretrained.load(), **ROWS, targets=TARGETS)
    assert_close(losses, wanted.detach(), 1e-5)
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize(
    ("family", "changes", "settings", "words"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "recurrent states would run on"),
        ("llama", {}, {"kernels.swap": False}, "kernels.swap is off"),
        slow("bloom", {}, {}, "influences|attention interface"),
    ],
)
def test_a_model_that_cannot_share_a_prefix_says_why(tmp_path, family, changes, settings, words):
    pretrained = opened(tiny.save(tmp_path, family, **changes), "torch", settings)
    with pytest.raises(mw.UsageError, match=words) as refusal:
        call(pretrained.load(), **ROWS, targets=TARGETS)
    assert pretrained.cannot_share_prefix() in str(refusal.value)


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_no_prefix_is_shared_where_its_rotation_follows_the_answer(tmp_path, framework):
    pretrained = opened(tiny.save(tmp_path, "llama", **DYNAMIC, max_position_embeddings=12), framework)
    assert "beyond 12 tokens" in pretrained.cannot_share_prefix()
    with pytest.raises(mw.UsageError, match="beyond 12 tokens"):
        call(pretrained.load(), **ROWS)
    with pytest.raises(mw.UsageError, match="Give all three"):
        call(pretrained.model, input_ids=ROWS["input_ids"], branch_ids=ROWS["branch_ids"])


def test_in_jax_a_packed_row_may_be_longer_than_the_table_of_positions(tmp_path):
    input_ids, segment_ids, targets = tiny.packed_rows()
    model = opened(tiny.save(tmp_path, "gpt2", n_positions=25), "jax").load()
    wanted, _ = tiny.summed_loss(tiny.torch_model("gpt2", n_positions=25), input_ids[:1], segment_ids[:1])
    assert_close(model(input_ids[:1], segment_ids=segment_ids[:1], targets=targets[:1]).sum(), wanted.detach(), 1e-5)
    with pytest.raises(mw.UsageError, match="25 positions, and a document has 40"):
        model(input_ids, segment_ids=segment_ids)


def squared_logits(hidden, head):
    def of_chunk(start, x):
        return namespace(x).mean(head.logits(x) ** 2, axis=-1)

    return by_slices(of_chunk, 16, hidden)


@pytest.mark.parametrize(
    ("framework", "family", "settings"),
    [
        ("torch", "granite", {"kernels.swap": False}),
        ("jax", "gemma2", {}),
        slow("torch", "gemma2", {}),
        slow("torch", "phi", {}),
    ],
)
def test_a_readout_makes_the_models_logits(tmp_path, framework, family, settings):
    stock = tiny.torch_model(family)
    wanted = stock(torch.asarray(ROWS["input_ids"])).logits.square().mean(-1)
    wanted.sum().backward()
    pretrained = opened(tiny.save(tmp_path, family), framework, settings)
    assert pretrained.cannot_read_out() is None
    found, gradients = value_and_gradients(pretrained.load(), input_ids=ROWS["input_ids"], readout=squared_logits)
    assert_close(found, wanted.detach(), 1e-5)
    assert_same_gradients(gradients, stock)


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_readouts_head_has_the_trained_rows(tmp_path, framework):
    stock = tiny.torch_model("mistral")
    stock(torch.asarray(ROWS["input_ids"])).logits.square().mean(-1).sum().backward()
    model = opened(tiny.save(tmp_path, "mistral"), framework, {"lora.train_tokens": [3, 9]}).load()
    _, gradients = value_and_gradients(model, input_ids=ROWS["input_ids"], readout=squared_logits)
    assert_close(gradients["token_rows.head"], stock.lm_head.weight.grad[[3, 9]], 1e-4)


def test_a_head_that_a_hook_reads_cannot_be_read_out(tmp_path):
    pretrained = opened(tiny.save(tmp_path, "mistral"), "torch")
    model = pretrained.load()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: 2 * logits)
    assert "a hook reads" in pretrained.cannot_read_out()
    with pytest.raises(mw.UsageError, match="cannot take readout"):
        call(model, input_ids=ROWS["input_ids"], readout=squared_logits)


def test_a_head_multiplies_in_the_dtype_of_its_input():
    weight = torch.randn(7, 16, generator=torch.manual_seed(0))
    x = torch.randn(3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        found = Head(weight).logits(x)
    assert_close(found, x @ weight.T, 1e-6)
    assert Head(weight).logits(x.bfloat16()).dtype == torch.float32


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_balance_loss_is_an_output_of_its_own(tmp_path, framework):
    input_ids = ROWS["input_ids"]
    stock = tiny.torch_model("mixtral", num_local_experts=4)
    wanted = stock(torch.asarray(input_ids), output_router_logits=True)
    losses = torch.nn.functional.cross_entropy(wanted.logits.mT, torch.asarray(TARGETS), reduction="none")
    model = opened(tiny.save(tmp_path, "mixtral", num_local_experts=4), framework, {"model.balance_loss": 0.5}).load()
    assert call(model, input_ids=input_ids, targets=TARGETS, return_balance_loss=True)[1] is None
    model.train()
    found, balance = call(model, input_ids=input_ids, targets=TARGETS, return_balance_loss=True)
    assert_close(found, losses.detach(), 1e-5)
    assert_close(balance, 0.5 * wanted.aux_loss.detach(), 1e-5)
    _, with_readout = call(model, input_ids=input_ids, readout=lambda hidden, head: hidden, return_balance_loss=True)
    assert_close(with_readout, balance, 1e-6)
