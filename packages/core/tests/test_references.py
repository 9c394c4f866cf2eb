"""The references, against torch's own functions and against values worked out from the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import meshwright as mw
from meshwright import ops
from meshwright.testing import assert_close, kernel_cases

REFERENCE = {"implementation": "reference"}


def random(*shape):
    return torch.randn(
        shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)), requires_grad=True
    )


def assert_same_with_gradients(got, wanted, inputs):
    assert_close(got.detach(), wanted.detach(), 1e-12)
    weights = random(*got.shape)
    for ours, theirs in zip(*(torch.autograd.grad(y, inputs, weights) for y in (got, wanted)), strict=True):
        assert_close(ours, theirs, 1e-10)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_wide_matmul_in_f32_equals_the_one_in_f64(mode):
    a = random(129, 5)
    b = random(515 * max(2, torch.get_num_threads()), 5)
    with mode():
        found = mw.namespace(a).gemm(a.float(), b.float(), "nt")
        assert found.requires_grad == torch.is_grad_enabled()
    assert_close(found.detach(), (a @ b.T).detach(), 1e-6)


def test_attention_equals_torchs():
    q = random(2, 5, 6, 8)
    k = random(2, 9, 2, 8)
    v = random(2, 9, 2, 4)
    bias = random(6, 5, 9)
    segments = torch.tensor([[1] * 6 + [2] * 3, [1] * 9])
    got = ops.attention(q, k, v, window=3, segment_ids=segments[:, 4:], kv_segment_ids=segments, bias=bias, **REFERENCE)
    allowed = torch.ones(9, 9).tril().triu(-2).bool() & (segments[:, :, None] == segments[:, None, :])
    mask = bias + torch.where(allowed[:, None, 4:], 0, -torch.inf)
    wanted = functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)
    assert_same_with_gradients(got, wanted.transpose(1, 2), (q, k, v, bias))


def test_bias_comes_after_scale_and_softcap():
    q = np.full((1, 1, 1, 1), 3.0)
    k = np.float64([2, 0]).reshape(1, 2, 1, 1)
    bias = np.float64([5, 1])
    lse = ops.attention(q, k, k, scale=0.5, softcap=2.0, bias=bias, return_lse=True)[1]
    assert lse.item() == pytest.approx(np.logaddexp(2 * np.tanh(3 / 2) + 5, 1))


def test_a_query_that_sees_nothing_gives_zeros_and_zero_gradients():
    q = random(1, 3, 1, 4)
    k = random(1, 2, 1, 4)
    output, lse = ops.attention(q, k, k, causal=True, return_lse=True, **REFERENCE)
    dq, dk = torch.autograd.grad((output[:, 0].sum(), lse[:, 0].sum()), (q, k))
    assert (output[0, 0].abs().sum(), lse[0, 0, 0], dq.abs().sum(), dk.abs().sum()) == (0, -torch.inf, 0, 0)


def test_key_shards_combine_through_offsets_and_lse():
    q = random(1, 6, 2, 4)
    k = random(1, 6, 1, 4)
    parts = [
        ops.attention(q, x, x, causal=True, q_offset=-at, return_lse=True, **REFERENCE)
        for at, x in ((0, k[:, :2]), (2, k[:, 2:]))
    ]
    shares = torch.stack([lse for _, lse in parts]).softmax(0).unsqueeze(-1)
    combined = (shares * torch.stack([output for output, _ in parts])).sum(0)
    assert_same_with_gradients(combined, ops.attention(q, k, k, causal=True, **REFERENCE), (q, k))


def test_dropout_drops_its_share_rescales_and_follows_the_seed():
    q = np.zeros((2, 200, 2, 1))
    v = np.tile(np.eye(200)[None, :, None], (2, 1, 2, 1))
    one, again, other = (200 * ops.attention(q, q, v, dropout=0.25, seed=seed) for seed in (1, 1, 2))
    assert np.unique(one.round(6)).tolist() == [0, round(4 / 3, 6)]
    assert (one == 0).mean() == pytest.approx(0.25, abs=0.005)
    assert np.array_equal(one, again)
    for a, b in ((one, other), (one[0], one[1]), (one[:, :, 0], one[:, :, 1]), (one[:, 1:], one[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


def test_norms_equal_torchs():
    x = random(3, 7)
    weight = random(7)
    bias = random(1, 7)[0]
    got = ops.norm(x, weight, zero_centered=True, **REFERENCE)
    assert_same_with_gradients(got, functional.rms_norm(x, (7,), weight + 1, 1e-6), (x, weight))
    got = ops.norm(x, weight, bias, kind="layernorm", eps=0.1, **REFERENCE)
    assert_same_with_gradients(got, functional.layer_norm(x, (7,), weight, bias, 0.1), (x, weight, bias))


@pytest.mark.parametrize(
    ("name", "theirs"),
    [
        ("silu", functional.silu),
        ("gelu", functional.gelu),
        ("gelu_tanh", torch.nn.GELU("tanh")),
        ("relu", functional.relu),
    ],
)
def test_gated_activations_equal_torchs(name, theirs):
    gate = random(3, 7)
    up = random(1, 3, 7)[0]
    assert_same_with_gradients(
        ops.gated_activation(gate, up, activation=name, **REFERENCE), theirs(gate) * up, (gate, up)
    )


@pytest.mark.parametrize(("interleaved", "real", "imaginary"), [(False, [0, 1], [2, 3]), (True, [0, 2], [1, 3])])
def test_rotary_is_a_complex_multiplication(interleaved, real, imaginary):
    x = random(2, 3, 2, 6).detach().numpy()
    angles = random(3, 2).detach().numpy()
    got = ops.rotary(x, np.cos(angles), np.sin(angles), interleaved=interleaved)
    rotated = (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)[:, None]
    assert_close(
        got[..., real + imaginary + [4, 5]], np.concatenate([rotated.real, rotated.imag, x[..., 4:]], -1), 1e-12
    )


def test_linear_cross_entropy_equals_torchs_and_combines_over_shards():
    x = random(5, 4)
    weight = random(67, 4)
    bias = random(67)
    targets = torch.tensor([0, 66, -100, 30, 29])
    logits = 2 * torch.tanh(0.7 * functional.linear(x, weight, bias) / 2)
    wanted = functional.cross_entropy(logits, targets, reduction="none")
    options = {"scale": 0.7, "softcap": 2.0, **REFERENCE}
    shards = [
        ops.linear_cross_entropy(x, weight[a:b], targets, bias=bias[a:b], vocab_offset=a, return_lse=True, **options)
        for a, b in ((0, 30), (30, 67))
    ]
    combined = torch.logaddexp(shards[0][1], shards[1][1]) - sum(lse - losses for losses, lse in shards)
    assert_close((combined * (targets >= 0)).detach(), wanted.detach(), 1e-12)
    assert_same_with_gradients(
        ops.linear_cross_entropy(x, weight, targets, bias=bias, **options), wanted, (x, weight, bias)
    )


def test_a_target_beyond_the_vocabulary_is_not_passed_over():
    assert np.isnan(ops.linear_cross_entropy(np.ones((1, 2)), np.ones((3, 2)), np.array([3]))).all()


@pytest.mark.parametrize("array", [np.asarray, torch.asarray, jnp.asarray])
def test_an_outside_quantizer_works_in_every_framework(garden, array):
    weight = mw.quantize(array(np.float32([[1, -0.4, 0.1], [4, 2, 0]])), "steps", levels=2)
    y = ops.quantized_matmul(array(np.float32([[1, 2, 3]])), weight)
    assert (type(y), weight.shape, y.tolist()) == (type(weight.codes), (2, 3), [[0, 8]])


@pytest.mark.parametrize(
    "case",
    [
        c
        for op in ("attention", "norm", "gated_activation", "rotary", "linear_cross_entropy")
        for c in kernel_cases(op)[-5 if op == "attention" else -3 :]
    ],
    ids=str,
)
def test_every_framework_gives_the_same_answer_in_kind(case):
    values = {name: np.float32(x) for name, x in case.inputs.items()} | case.arguments

    def run(array):
        result = getattr(ops, case.op)(
            **{k: array(v) if isinstance(v, np.ndarray) else v for k, v in values.items()}, **REFERENCE
        )
        if isinstance(result, tuple):
            result = result[0]
        assert type(result) is type(array(np.zeros(1)))
        return result

    for array in (torch.asarray, jnp.asarray):
        assert_close(run(array), run(np.asarray), 1e-5)


Q = np.zeros((1, 3, 4, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.attention(Q, Q[:, :, :3], Q[:, :, :3]), "must divide"),
        (lambda: ops.attention(Q, Q, np.float64(Q)), "one dtype"),
        (lambda: ops.attention(Q, Q, torch.asarray(Q)), "numpy and torch"),
        (lambda: ops.attention(Q, Q, Q, mask=np.zeros((3, 3))), "additive mask as bias"),
        (lambda: ops.attention(Q, Q, Q, bias=np.zeros((2, 3))), "does not broadcast"),
        (lambda: ops.attention(Q[:, :1], Q, Q, segment_ids=np.ones((1, 1), int)), "needs kv_segment_ids"),
        (lambda: ops.attention(Q, Q, Q, dropout=0.1), "come with a seed"),
        (lambda: ops.attention(Q, Q, Q, window=0), "must be positive"),
        (lambda: ops.norm([1.0]), "not list"),
        (lambda: ops.norm(Q, np.ones(3)), r"shape \(2,\)"),
        (lambda: ops.gated_activation(Q, Q, activation="selu"), "Did you mean"),
        (lambda: ops.rotary(Q, np.ones((3, 2)), np.ones((3, 2))), "do not fit"),
        (lambda: ops.quantized_matmul(Q, Q), "meshwright.quantize"),
        (lambda: ops.linear_cross_entropy(Q, np.ones((5, 2)), np.ones(3, int)), "targets must be"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(mw.UsageError, match=words):
        call()


def test_f32_references_ask_xla_for_full_precision():
    text = jax.jit(jax.grad(lambda q: ops.attention(q, q, q, **REFERENCE).sum())).lower(jnp.asarray(Q)).as_text()
    assert text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]") > 0


def test_softmax_and_the_fp8_matmul_equal_torchs():
    x = torch.randn(2, 3, 4, 6)
    mask = torch.rand(4, 6) < 0.9
    mask[:, 0] = True
    wanted = torch.softmax((0.3 * x).masked_fill(~(mask & torch.ones(4, 6).tril(2).bool()), -torch.inf), -1)
    assert_close(ops.softmax(x, scale=0.3, mask=mask, causal=True, **REFERENCE), wanted, 1e-6)
    a = x[0, 0].to(torch.float8_e5m2)
    b = x[1, 0, :3].to(torch.float8_e4m3fn)
    scales = torch.rand(4)
    found = ops.scaled_matmul(a, b, scales, torch.tensor(2.0), dtype="f32", **REFERENCE)
    assert_close(found, (a.double() * scales[:, None]) @ (2 * b.double()).T, 1e-6)


@pytest.mark.parametrize("case", [case for case in kernel_cases("decode_attention") if not case.quantized], ids=str)
def test_decoding_equals_attention_over_each_sequences_own_keys(case):
    given = {name: np.float32(x) for name, x in case.inputs.items()}
    found = ops.decode_attention(**given, **case.arguments, **REFERENCE)
    options = {name: x for name, x in case.arguments.items() if name not in ("lengths", "pages")}
    for row, length in enumerate(case.arguments["lengths"]):
        pages = case.arguments["pages"][row] if "pages" in case.arguments else [row]
        k, v = (np.concatenate(given[name][pages])[None, :length] for name in "kv")
        if length:
            wanted = ops.attention(given["q"][row][None], k, v, causal=True, **options, **REFERENCE)[0]
        else:
            wanted = 0 * found[row]
        assert_close(found[row], wanted, 1e-5)
