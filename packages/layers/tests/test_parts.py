"""The transformer layers: alike in both frameworks, and equal to stock PyTorch and transformers."""

import inspect

import jax
import numpy as np
import pytest
import torch
from flax import nnx
from transformers.models.t5.modeling_t5 import T5Attention

import meshwright as mw
import meshwright_layers.jax as for_jax
import meshwright_layers.torch as for_torch
from meshwright_layers import KVCache, Rotary, Streams, initializers
from meshwright_layers.nn import attention_op
from parts import FRAMEWORKS, arrays, assert_same, fill, layers, normal, numpy, passes, shaken, state_of

both = pytest.mark.parametrize("framework", FRAMEWORKS)
X = normal(2, 11, 16)
MEMORY = normal(2, 7, 12, seed=1)
SEGMENTS = np.int32([[1] * 4 + [2] * 7, [1] * 10 + [0]])
MASK = np.random.default_rng(0).random((2, 1, 11, 11)) < 0.7
DECODER = {"layer_type": "decoder", "kv_heads": 2, "rotary": Rotary(), "activations": ("silu", "linear")}
CASES = {
    "layernorm": ("LayerNorm", (16,), {}, {}),
    "rmsnorm": ("LayerNorm", (16,), {"norm": "rmsnorm", "zero_centered": True}, {}),
    "dense": ("DenseGeneral", ((16, 2), (3, 5)), {"axis": (-1, 0)}, {}),
    "norm-dense": ("LayerNormDenseGeneral", (16, (2, 3)), {"return_norm": True, "use_bias": False}, {}),
    "mlp": ("LayerNormMLP", (16, 24), {"activations": ("gelu", "relu", "linear"), "return_norm": True}, {}),
    "fused": ("MultiHeadAttention", (16, 4), {"fused_qkv": True, "kv_heads": 2}, {"mask": MASK}),
    "rotated": (
        "MultiHeadAttention",
        (16, 2),
        {"window": 3, "qk_norm": True, "softcap": 2.0, "rotary": Rotary(share=0.5, interleaved=True)},
        {"segment_ids": SEGMENTS, "bias": normal(2, 11, 11)},
    ),
    "encoder": ("TransformerLayer", (16, 4), {"relative_bias": True, "norm_position": "post"}, {"mask": MASK}),
    "decoder": (
        "TransformerLayer",
        (16, 4, 24),
        DECODER | {"cross_attention": True, "memory_features": 12, "residual_after_norm": True},
        {"memory": MEMORY, "segment_ids": SEGMENTS, "memory_segment_ids": SEGMENTS[:, :7]},
    ),
    "sandwich": ("TransformerLayer", (16, 4), DECODER | {"norm_position": "sandwich", "chunk": 4}, {}),
}


def build(framework, name, *args, **options):
    return getattr(layers(framework), name)(*args, **{"rngs": 3} | options)


@pytest.mark.parametrize("case", CASES)
def test_a_part_has_the_same_state_outputs_and_gradients_in_both_frameworks(case):
    name, args, options, given = CASES[case]
    modules = [build(framework, name, *args, **options) for framework in FRAMEWORKS]
    assert_same(*map(state_of, modules), 0)
    assert_same(*(passes(shaken(module), X, **given) for module in modules))


def test_both_frameworks_have_the_same_classes_and_arguments():
    assert for_torch.__all__ == for_jax.__all__
    for name in for_torch.__all__:
        kinds = getattr(for_torch, name), getattr(for_jax, name)
        assert [issubclass(*pair) for pair in zip(kinds, (torch.nn.Module, nnx.Module), strict=True)] == [True, True]
        assert len({str(inspect.signature(kind.__init__)) for kind in kinds}) == 1


@both
def test_softmax_equals_torchs(framework):
    scores = normal(2, 3, 11, 11)
    bias = normal(11, 11, seed=1)
    seen = torch.asarray((MASK | np.eye(11, dtype=bool)) & np.tri(11, dtype=bool))
    softmax = layers(framework).Softmax(scale=0.3, causal=True)
    found = passes(softmax, scores, mask=MASK | np.eye(11, dtype=bool), bias=bias)

    class Stock(torch.nn.Module):
        def forward(self, x):
            return (0.3 * x + torch.asarray(bias)).masked_fill(~seen, -torch.inf).softmax(-1)

    assert_same(found, passes(Stock(), scores))


def test_a_dense_general_is_an_einsum():
    layer = shaken(build("torch", *CASES["dense"][:1], *CASES["dense"][1], axis=(-1, 0)))
    weight, bias = state_of(layer).values()
    wanted = np.einsum("blf,xyfb->lxy", X, weight.reshape(3, 5, 16, 2)) + bias.reshape(3, 5)
    np.testing.assert_allclose(numpy(layer(torch.asarray(X))), wanted, atol=1e-5)


@pytest.mark.parametrize("norm_first", [True, False])
def test_a_decoder_layer_equals_torchs(norm_first):
    options = {"cross_attention": True, "fused_qkv": True, "norm_position": "pre" if norm_first else "post"}
    ours = shaken(for_torch.TransformerLayer(16, 4, 24, layer_type="decoder", **options))
    stock = torch.nn.TransformerDecoderLayer(16, 4, 24, 0, "gelu", 1e-6, batch_first=True, norm_first=norm_first)
    state = ours.state_dict()
    renamed = {}
    norms = ["attention_norm", "cross_attention_norm", "mlp.norm"]
    norms = norms if norm_first else [f"{name}_output_norm" for name in ("attention", "cross_attention", "mlp")]
    names = {"self_attn.in_proj_": "attention.qkv", "self_attn.out_proj.": "attention.o", "linear1.": "mlp.up"}
    names |= {"multihead_attn.out_proj.": "cross_attention.o", "linear2.": "mlp.down"}
    for role in ("weight", "bias"):
        renamed |= {theirs + role: state[f"{name}.{role}"] for theirs, name in names.items()}
        renamed |= {f"norm{i}.{role}": state[f"{name}.{role}"] for i, name in enumerate(norms, 1)}
        renamed[f"multihead_attn.in_proj_{role}"] = torch.cat([state[f"cross_attention.{x}.{role}"] for x in "qkv"])
    stock.load_state_dict(renamed)
    memory = normal(2, 7, 16)
    padding = np.arange(7) < np.array([[7], [4]])
    found = passes(ours, X, memory, memory_mask=padding[:, None, None])
    wanted = passes(stock, X, memory, tgt_mask=~np.tri(11, dtype=bool), memory_key_padding_mask=~padding)
    shared = ("output", "input 0", "input 1")
    assert_same({name: found[name] for name in shared}, {name: wanted[name] for name in shared})


@pytest.mark.parametrize("bidirectional", [True, False])
def test_buckets_equal_t5s(bidirectional):
    biases = for_torch.RelativePositionBiases(2, bidirectional=bidirectional)
    wanted = [0, 1, 17, 8, 10, 26, 15, 31] if bidirectional else [0, 1, 0, 8, 17, 0, 31, 0]
    assert biases.buckets(torch.tensor([0, -1, 1, -8, -20, 20, -200, 200])).tolist() == wanted
    ahead = torch.arange(-300, 300)
    assert torch.equal(biases.buckets(ahead), T5Attention._relative_position_bucket(ahead, bidirectional))
    in_jax = fill(for_jax.RelativePositionBiases(2, bidirectional=bidirectional, rngs=0), state_of(biases))
    assert torch.equal(biases(3, 40)[0, 1, 2], biases.weight[biases.buckets(torch.arange(40) - 39), 1])
    np.testing.assert_array_equal(in_jax(3, 40), numpy(biases(3, 40)))


@both
def test_a_relative_bias_in_chunks_of_queries_equals_the_whole(framework, monkeypatch):
    name, args, options, given = CASES["encoder"]
    whole = passes(shaken(build(framework, name, *args, **options)), X, **given)
    monkeypatch.setattr(attention_op, "QUERIES_AT_ONCE", 4)
    assert_same(passes(shaken(build(framework, name, *args, **options)), X, **given), whole)


@both
def test_dropout_has_its_rate_its_stream_and_no_effect_in_evaluation(framework):
    def output(mode="train", seeds=None, **options):
        torch.manual_seed(0)
        layer = build(framework, "TransformerLayer", 16, 4, rngs=Streams(3, **seeds or {}), **options)
        getattr(layer, mode)()
        return [numpy(layer(arrays(framework, X))) for _ in range(2)]

    plain = output()[0]
    for key in ("dropout", "attention_dropout", "mlp_dropout", "drop_path"):
        first, second = output(**{key: 0.5})
        assert not np.array_equal(first, plain), key
        assert not np.array_equal(first, second), key
        np.testing.assert_array_equal(output("eval", **{key: 0.5})[0], plain)
    usual, reseeded = (output(dropout=0.5, dropout_stream="noise", seeds=seeds)[0] for seeds in ({}, {"noise": 1}))
    assert not np.array_equal(usual, reseeded)
    np.testing.assert_array_equal(output(dropout=0.5, dropout_stream="noise", seeds={"dropout": 1})[0], usual)
    dropout = build(framework, "TransformerLayer", 16, 4, dropout=0.25).dropout
    ones = np.ones((400, 5, 20), np.float32)
    for dropped in (dropout(arrays(framework, ones)), dropout.drop_path(arrays(framework, ones), 0.25)):
        assert np.unique(numpy(dropped)).tolist() == pytest.approx([0, 4 / 3])
        assert numpy(dropped).mean() == pytest.approx(1, abs=0.08)
    assert (numpy(dropped) == numpy(dropped)[:, :1, :1]).all()


def test_initializers_have_their_statistics_and_serve_abstract_and_stacked_models():
    for distribution in ("truncated_normal", "normal", "uniform"):
        start = initializers.variance_scaling(2.0, "fan_avg", distribution)
        layer = for_torch.DenseGeneral(300, 500, kernel_init=start, bias_init=initializers.constant(2))
        assert float(layer.linear.weight.detach().std()) == pytest.approx((2 / 400) ** 0.5, rel=0.01)
        assert (layer.linear.bias == 2).all()
    assert not torch.equal(*(for_torch.DenseGeneral(3, 3).linear.weight for _ in range(2)))

    def refuse(generator, shape):
        raise AssertionError

    with torch.device("meta"):
        assert for_torch.LayerNormMLP(8, 8, kernel_init=refuse).up.weight.is_meta
    abstract = nnx.eval_shape(lambda: for_jax.LayerNormMLP(8, 8, kernel_init=refuse, rngs=0))
    assert isinstance(abstract.up.weight.get_value(), jax.ShapeDtypeStruct)
    stack = nnx.vmap(lambda key: for_jax.DenseGeneral(4, 4, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
    assert len(np.unique(stack.linear.weight[...])) == 3 * 16


CACHED = {
    "dense": ({"rotary": Rotary()}, {}),
    "paged": ({"rotary": Rotary(), "softcap": 2.0}, {"name": "paged", "page_size": 3}),
    "sliding": ({"rotary": Rotary(), "window": 3}, {"name": "sliding"}),
    "dense-window": ({"window": 3}, {"name": "dense"}),
    "paged-window-relative": ({"window": 4, "relative_bias": True}, {"name": "paged", "page_size": 3}),
}


def call_layer(layer, *args, **kwargs):
    return layer(*args, **kwargs)


@both
@pytest.mark.parametrize("case", CACHED)
def test_a_cache_fed_unevenly_equals_whole_sequences(framework, case):
    options, settings = CACHED[case]
    layer = shaken(build(framework, "TransformerLayer", 16, 4, layer_type="decoder", kv_heads=2, **options))
    call = nnx.jit(call_layer) if framework == "jax" else call_layer
    wanted = numpy(call(layer, arrays(framework, X)))
    cache = KVCache.empty([11, 7], **settings)
    at = np.zeros(2, int)
    for counts in ([4, 2], [1, 1], [1, 0], [4, 3], [1, 1]):
        x = np.stack([np.roll(row, -start, 0)[: max(counts)] for row, start in zip(X, at, strict=True)])
        y, cache = call(layer, arrays(framework, x), cache=cache, counts=arrays(framework, np.int32(counts)))
        for row, count in enumerate(counts):
            np.testing.assert_allclose(numpy(y)[row, :count], wanted[row, at[row] : at[row] + count], atol=2e-5)
        at += counts
    slots = {"dense": 22, "paged": 21, "sliding": 6, "dense-window": 22, "paged-window-relative": 12}[case]
    assert cache.nbytes == slots * 2 * 2 * 4 * 4
    if framework == "jax":
        y, _ = call(layer, X[:, :1], cache=cache, counts=np.int32([1, 0]))
        assert np.isnan(y).all(axis=(1, 2)).tolist() == [True, False]
    with pytest.raises(mw.UsageError, match="would have 12 tokens"):
        layer(arrays(framework, X[:, :1]), cache=cache)


def test_a_layer_compiles_to_one_graph():
    layer = shaken(for_torch.TransformerLayer(16, 4, relative_bias=True, **DECODER))
    wanted = passes(layer, X)
    layer.compile(fullgraph=True, backend="aot_eager")
    assert_same(passes(layer, X), wanted)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: for_jax.DenseGeneral(2, 2), "needs rngs"),
        (lambda: for_torch.DenseGeneral((2, 3), 4)(torch.ones(3, 2)), r"sizes \(2, 3\), and was given \(3, 2\)"),
        (lambda: for_torch.DenseGeneral(2, 2, kernel_init=lambda *_: np.ones(3)), "asked for the shape"),
        (lambda: for_torch.LayerNormMLP(4, 0), "hidden must be positive"),
        (lambda: for_torch.LayerNormMLP(4, 4, activations="sliu"), "silu"),
        (lambda: for_torch.MultiHeadAttention(16, 4, kv_heads=3), "must divide"),
        (lambda: for_torch.MultiHeadAttention(12, 4, rotary=Rotary()), "turns pairs"),
        (lambda: for_torch.MultiHeadAttention(4, 2)(torch.ones(3, 4)), r"\(batch, length, 4\)"),
        (lambda: for_torch.MultiHeadAttention(4, 2)(torch.ones(1, 3, 4), cache=KVCache.empty([4])), "causal self"),
        (lambda: for_torch.TransformerLayer(4, 2)(torch.ones(1, 3, 4), torch.ones(1, 3, 4)), "takes a memory if"),
        (lambda: for_torch.TransformerLayer(4, 2, dropout=1), r"in \[0, 1\)"),
        (lambda: KVCache.empty(4), "for each row"),
        (lambda: KVCache.empty([4], page_size=2), 'needs cache.name = "paged"'),
        (lambda: Rotary(factor=2), "default has no factor"),
        (lambda: Rotary(kind="yarn", factor=2), "needs `trained`"),
    ],
)
def test_mistakes_are_explained(mistake, words):
    with pytest.raises(mw.UsageError, match=words):
        mistake()
