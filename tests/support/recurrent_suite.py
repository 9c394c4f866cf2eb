"""What every kernel of the recurrent ops, and of attention with sinks, must pass. The oracle is transformers."""

from functools import partial

import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from meshwright import ops
from meshwright.testing import assert_close

LENGTHS = [5, 59, 1, 40, 45]
SEGMENT_IDS = torch.repeat_interleave(torch.tensor(LENGTHS))[None]


def random(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]


def delta_inputs(length=150, batch=1):
    tokens = (batch, length)
    *qkv, log_decay, beta = random((*tokens, 2, 8), (*tokens, 2, 8), (*tokens, 4, 12), (*tokens, 4), (*tokens, 4))
    gates = -0.1 * log_decay.exp(), beta.sigmoid()
    return [*qkv, *(x.detach().requires_grad_() for x in gates)]


def assert_same_with_gradients(found, wanted, inputs):
    grad_outputs = [x.detach() for x in random(*(y.shape for y in wanted))]
    both = [[*results, *torch.autograd.grad(results, inputs, grad_outputs)] for results in (found, wanted)]
    for number, (got, right) in enumerate(zip(*both, strict=True)):
        assert_close(got.detach(), right.detach(), 1e-5, label=f"array {number}")


def with_a_further_logit(q, k, v, sinks, window):
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    k, v = (x.repeat_interleave(2, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5
    scores = scores.masked_fill((distance < 0) | (distance >= window), -torch.inf)
    logits = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return torch.einsum("bhqk,bkhd->bqhd", logits.softmax(-1)[..., :-1], v), logits.logsumexp(-1).mT


class RecurrentSuite:
    """A subclass gives `kernel`, a kernel's name, as a parameter."""

    def test_the_delta_rule_equals_transformers(self, kernel):
        inputs = delta_inputs()
        (state,) = random((1, 4, 8, 12))
        found = ops.gated_delta_rule(
            *inputs, initial_state=state, return_state=True, normalize=True, implementation=kernel
        )
        options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        assert_same_with_gradients(found, qwen.torch_chunk_gated_delta_rule(*inputs, **options), [*inputs, state])

    def test_a_packed_row_equals_transformers_on_each_document(self, kernel):
        inputs = delta_inputs()
        found = ops.gated_delta_rule(*inputs, segment_ids=SEGMENT_IDS, normalize=True, implementation=kernel)
        documents = zip(*(x.split(LENGTHS, 1) for x in inputs), strict=True)
        alone = [qwen.torch_chunk_gated_delta_rule(*each, use_qk_l2norm_in_kernel=True)[0] for each in documents]
        assert_same_with_gradients([found], [torch.cat(alone, 1)], inputs)

        x, weight, bias = random((1, 150, 20), (20, 4), (20,))
        found = ops.short_convolution(
            x, weight, bias, segment_ids=SEGMENT_IDS, activation="silu", implementation=kernel
        )
        alone = [qwen.causal_conv1d_fn(each.mT, weight, bias, "silu").mT for each in x.split(LENGTHS, 1)]
        assert_same_with_gradients([found], [torch.cat(alone, 1)], [x, weight, bias])

    def test_no_gradient_at_all_passes_between_documents(self, kernel):
        options = {"segment_ids": SEGMENT_IDS, "implementation": kernel}
        inputs = delta_inputs()
        x, weight = random((1, 150, 20), (20, 4))
        is_inside = SEGMENT_IDS == 3
        for output, tokens in (
            (ops.gated_delta_rule(*inputs, normalize=True, **options), inputs),
            (ops.short_convolution(x, weight, activation="silu", **options), [x]),
        ):
            for gradient in torch.autograd.grad(output[is_inside].square().sum(), tokens):
                assert gradient[is_inside].any()
                assert not gradient[~is_inside].any()

    @torch.no_grad()
    def test_decoding_goes_on_from_a_prompt_that_was_padded(self, kernel):
        inputs = delta_inputs(12)
        rule = partial(ops.gated_delta_rule, normalize=True, return_state=True, implementation=kernel)
        wanted, last_state = rule(*inputs)
        is_prompt = (torch.arange(12) < 9)[:, None]
        _, state = rule(*inputs[:3], *(gate * is_prompt for gate in inputs[3:]))
        for token in range(9, 12):
            output, state = rule(*(x[:, token, None] for x in inputs), initial_state=state)
            assert_close(output[:, 0], wanted[:, token], 1e-5)
        assert_close(state, last_state, 1e-5)

    def test_a_sink_is_a_further_logit(self, kernel):
        *qkv, sinks = inputs = random((2, 20, 4, 8), (2, 20, 2, 8), (2, 20, 2, 8), (4,))
        found = ops.attention(*qkv, window=7, sinks=sinks, return_lse=True, implementation=kernel)
        assert_same_with_gradients(found, with_a_further_logit(*inputs, 7), inputs)
