"""Attention over branches that share a prefix, in the op and in each of its kernels."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import meshwright as mw
from branching import random_branches
from choosing import slow
from meshwright import ops
from meshwright.descriptions import Kernel
from meshwright.ops._attention import reference
from meshwright.testing import assert_close, check_kernel, installed
from meshwright_layers.nn import attention_op
from meshwright_layers.nn.attention_op import AttentionOp

# Each segment's prompt, and then its answers.
LENGTHS = [[5, 3, 9], [41, 150, 1, 30], [7, 20]]


def layout():
    """The op's ids, and for each answer the indices of its prompt's tokens and its own."""
    tokens = []
    sequences = []
    for segment, (prompt_length, *answer_lengths) in enumerate(LENGTHS):
        prompt = range(len(tokens), len(tokens) + prompt_length)
        tokens += [(segment, 0, position) for position in range(prompt_length)]
        for branch, length in enumerate(answer_lengths, 1):
            sequences.append(torch.tensor([*prompt, *range(len(tokens), len(tokens) + length)]))
            tokens += [(segment, branch, prompt_length + offset) for offset in range(length)]
    ids = dict(zip(("segment_ids", "branch_ids", "positions"), torch.tensor(tokens).T[:, None], strict=True))
    return ids, sequences


def assert_equals_each_answer_alone(shared, alone):
    ids, sequences = layout()
    random = torch.Generator().manual_seed(0)
    length = ids["positions"].shape[1]
    inputs = [torch.randn(1, length, heads, 16, generator=random, requires_grad=True) for heads in (2, 1, 1)]
    found = shared(*inputs, **ids)[:, torch.cat(sequences)]
    wanted = torch.cat([alone(*(x[:, tokens] for x in inputs)) for tokens in sequences], 1)
    assert_close(found.detach(), wanted.detach(), 1e-5)
    weights = torch.randn(wanted.shape, generator=random)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, weights) for y in (found, wanted)), strict=True):
        assert_close(ours, theirs, 1e-5)


@pytest.mark.parametrize("window", [None, 20])
@pytest.mark.parametrize("kernel", ["reference", "portable", "cpu"])
def test_it_equals_each_prompt_and_answer_alone(kernel, window):
    assert_equals_each_answer_alone(
        lambda *qkv, **ids: ops.attention(*qkv, causal=True, window=window, implementation=kernel, **ids),
        lambda *qkv: ops.attention(*qkv, causal=True, window=window, implementation="reference"),
    )


def test_so_does_a_relative_bias_in_chunks(monkeypatch):
    monkeypatch.setattr(attention_op, "QUERIES_AT_ONCE", 100)

    def attend(*qkv, **ids):
        return AttentionOp()(*qkv, window=60, relative=lambda ahead: ahead.sin().unsqueeze(-3), **ids)

    assert_equals_each_answer_alone(attend, attend)


def test_a_forgetful_mask_still_hides_the_other_branches():
    ids, _ = layout()
    q = torch.randn(1, ids["positions"].shape[1], 1, 8)
    is_first_answer = ids["branch_ids"] == 1
    v = is_first_answer[..., None, None].float()
    output = AttentionOp(forget=(0.1, 0.5))(q, q, v, causal=True, forget_seed=1, **ids)
    assert output[is_first_answer].any()
    assert not output[~is_first_answer].any()


@pytest.mark.parametrize("kernel", ["portable", "cpu"])
def test_it_compiles_without_a_graph_break(kernel):
    def attend(q, ids):
        return ops.attention(q, q, q, window=20, implementation=kernel, **ids)

    ids, _ = layout()
    q = torch.randn(1, ids["positions"].shape[1], 1, 8)
    torch.compiler.reset()
    assert_close(torch.compile(attend, fullgraph=True, backend="eager")(q, ids), attend(q, ids), 1e-5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(
    ("kernel", "framework"), [("cpu", "torch"), ("portable", "torch"), slow("cpu", "jax"), slow("portable", "jax")]
)
def test_any_ids_give_what_the_reference_gives(kernel, framework, seed):
    check_kernel(random_branches(seed, 600), kernel, framework)


def test_a_kernel_that_does_not_name_the_arguments_is_never_given_them():
    given = []

    def older(q, k, v, **arguments):
        given.append(set(arguments))
        return reference(q, k, v, **arguments)

    kernel = Kernel("older", older, op="attention", frameworks=("numpy",), priority=99)
    q = np.zeros((1, 3, 1, 1))
    v = np.float64([2, 4, 9]).reshape(q.shape)
    branches = {"branch_ids": np.array([[0, 1, 2]]), "positions": np.array([[0, 1, 1]])}
    with installed(SimpleNamespace(MESHWRIGHT_API=1, meshwright_kernels=mw.hookimpl(lambda: [kernel]))):
        assert ops.attention(q, q, v, window=2).ravel().tolist() == [2, 3, 6.5]
        assert ops.attention(q, q, v, window=2, **branches).ravel().tolist() == [2, 3, 5.5]
        with pytest.raises(mw.UsageError, match="it does not take branch_ids"):
            ops.attention(q, q, v, **branches, implementation="older")
    (names,) = given
    assert not names & {"branch_ids", "kv_branch_ids", "positions", "kv_positions"}


IDS = np.zeros((1, 3), int)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"branch_ids": IDS, "window": 2}, "a window with branch_ids needs positions"),
        ({"positions": IDS, "window": 2}, "Pass branch_ids too"),
        ({"kv_branch_ids": IDS}, "kv_branch_ids needs branch_ids"),
        ({"branch_ids": IDS[:, :2]}, "branch_ids must be integers of shape"),
        ({"branch_ids": IDS, "positions": IDS / 2, "window": 2}, "positions must be integers of shape"),
    ],
)
def test_what_cannot_work_is_refused(arguments, words):
    q = np.zeros((1, 3, 1, 2))
    with pytest.raises(mw.UsageError, match=words):
        ops.attention(q, q, q, **arguments)
