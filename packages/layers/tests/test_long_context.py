"""What a plan sets for long sequences: rotary kinds, attention's dtypes, forgetting, gradient checkpointing, chunks."""

import json
import re
from functools import cache

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import meshwright as mw
import tiny
from choosing import slow
from meshwright.modules import named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained, Rotary
from meshwright_layers.nn.attention_op import AttentionOp
from parts import FRAMEWORKS, arrays, assert_same, layers, normal, numpy, passes, shaken

both = pytest.mark.parametrize("framework", FRAMEWORKS)
ROWS = dict(zip(("input_ids", "segment_ids", "targets"), tiny.packed_rows(), strict=True))
FACTORS = {"short_factor": np.linspace(1, 2, 8).tolist(), "long_factor": np.linspace(1, 5, 8).tolist()}
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 24}
# The plan's [rotary], and what transformers is told for the same.
KINDS = {
    "default": ({"theta": 50.0}, {"rope_theta": 50.0}),
    "linear": ({}, {"factor": 4.0}),
    "dynamic": ({}, {"factor": 4.0}),
    "yarn": ({"beta_fast": 2.0}, STRETCHED | {"beta_fast": 2.0}),
    "longrope": (FACTORS, STRETCHED | FACTORS),
    "llama3": ({}, STRETCHED | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}),
}


def opened(folder, framework, **settings):
    return Pretrained(mw.Plan(framework=framework, model={"name": folder}).replace(settings))


def logits_of(model, ids):
    if isinstance(model, torch.nn.Module):
        return numpy(model(input_ids=torch.asarray(ids)).logits)
    return np.asarray(jax.jit(model.__call__)(ids))


@both
@pytest.mark.parametrize("kind", KINDS)
def test_a_rotary_kind_of_the_plan_gives_transformers_logits_and_is_saved(tmp_path, framework, kind):
    folder = tiny.save(tmp_path / "base", "llama", max_position_embeddings=24)
    options, rope = KINDS[kind]
    settings = {"rotary": {"name": kind, **options}, "model.context": 96}
    pretrained = opened(folder, framework, **settings)
    model = pretrained.load()
    rope = {"rope_type": kind, "rope_theta": 1e4} | rope
    pretrained.save(tmp_path / "saved")
    lengths = (40, 30, 20) if kind in ("dynamic", "longrope") else (40,)
    for length in lengths:
        stock = tiny.torch_model("llama", rope_parameters=rope, max_position_embeddings=24 if kind == "dynamic" else 96)
        ids = ROWS["input_ids"][:, :length]
        wanted = logits_of(stock, ids)
        np.testing.assert_allclose(logits_of(model, ids), wanted, atol=1e-4)
    assert np.abs(logits_of(tiny.torch_model("llama"), ids) - wanted).max() > 0.1 or kind == "dynamic"
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    np.testing.assert_allclose(logits_of(saved, ids), wanted, atol=1e-4)
    again = opened(tmp_path / "saved", framework, **settings)
    assert again.config.rope_parameters == saved.config.rope_parameters
    assert again.context == opened(tmp_path / "saved", framework).context == 96


@pytest.mark.parametrize("seed", range(12))
def test_rotary_tables_equal_transformers(seed):
    rng = np.random.default_rng(seed)
    kind = list(KINDS)[1 + seed % 5]
    rope = {"rope_type": kind, "rope_theta": float(10 ** rng.uniform(2, 6)), "partial_rotary_factor": 0.5}
    rope |= KINDS[kind][1] | {"factor": float(rng.uniform(1, 16))}
    if kind == "yarn":
        rope |= {"original_max_position_embeddings": 4096, "truncate": seed < 5, "mscale": 1.0, "mscale_all_dim": 0.7}
    config = tiny.config("llama", head_dim=32, rope_parameters=rope)
    positions = np.array([[0, 256, 257, 4096, 4097]])
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, "cpu", seq_len=4098)
    for x in (positions, torch.asarray(positions), jax.numpy.asarray(positions)):
        with torch.autocast("cpu", torch.bfloat16):
            cos, sin = map(np.asarray, Rotary.of_config(config).tables(x, 32))
        np.testing.assert_allclose(
            cos + 1j * sin, gain * np.exp(1j * positions[..., None] * numpy(frequencies)), atol=2e-3
        )


def test_each_packed_document_has_the_frequencies_of_its_own_length(tmp_path):
    changes = {
        "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
        "max_position_embeddings": 16,
    }
    model = opened(tiny.save(tmp_path, "llama", **changes), "jax").load()
    found = jax.jit(lambda: model(ROWS["input_ids"], segment_ids=ROWS["segment_ids"]))()
    for part in (slice(5, 12), slice(12, 37)):
        wanted = logits_of(tiny.torch_model("llama", **changes), ROWS["input_ids"][:1, part])
        np.testing.assert_allclose(found[:1, part], wanted, atol=1e-4)


def test_an_adapter_remembers_its_context_and_older_configs_keep_their_keys(tmp_path):
    folder = tiny.save(tmp_path / "base", "llama")
    raw = json.loads((folder / "config.json").read_text())
    raw["rope_theta"] = raw.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(raw))
    pretrained = opened(folder, "torch", lora={}, rotary={"name": "yarn", "factor": 2})
    wanted = logits_of(pretrained.load(), ROWS["input_ids"])
    pretrained.save(tmp_path / "adapter")
    again = opened(tmp_path / "adapter", "jax")
    again.export_merged(tmp_path / "merged")
    merged = json.loads((tmp_path / "merged/config.json").read_text())
    assert (merged["rope_scaling"]["rope_type"], merged["max_position_embeddings"], again.context) == ("yarn", 512, 512)
    for model in (again.load(), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        np.testing.assert_allclose(logits_of(model, ROWS["input_ids"]), wanted, atol=1e-4)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda family: tiny.save(tmp_path_factory.mktemp(family), family, max_position_embeddings=2048))


def gradients(folder, framework, **settings):
    """By the checkpoint's names, in training mode."""
    model = opened(folder, framework, **settings).load()
    model.train()
    torch.manual_seed(0)
    if framework == "torch":
        loss = model(**arrays("torch", ROWS)).sum()
        loss.backward()
        found = {path: numpy(x.grad) for path, x in model.named_parameters() if x.requires_grad}
    else:
        step = nnx.value_and_grad(lambda model: model(**ROWS).sum())
        loss, found = nnx.jit(step)(model)
        found = {".".join(path): numpy(x[...]) for path, x in nnx.to_flat_state(found)}
    return {named_state(model).by_live[path][0].name: x for path, x in found.items()} | {"loss": numpy(loss)}


SMALL = {"portable": {"query_block": 16, "key_block": 8, "loss_chunk": 7}, "model.mlp_chunk": 12}
NOISY = {"model.dropout": 0.2, "attention.forget": [0.1, 0.5], "lora": {"dropout": 0.1}}


@pytest.mark.parametrize(
    ("framework", "family", "base", "changes"),
    [
        *(("torch", "gpt2", NOISY, {"model.remat": policy}) for policy in ("dots", "dots_no_batch", "full")),
        *(("torch", family, {}, SMALL | {"model.remat": "dots"}) for family in ("gemma2", "gpt2", "mixtral")),
        ("jax", "gpt2", NOISY, {"model.remat": "dots"}),
        ("jax", "gemma2", {}, SMALL | {"model.remat": "full"}),
        slow("jax", "mixtral", {}, SMALL | {"model.remat": "dots_no_batch"}),
    ],
)
def test_gradient_checkpointing_and_chunks_change_no_gradient(folders, framework, family, base, changes):
    assert_same(gradients(folders(family), framework, **base | changes), gradients(folders(family), framework, **base))


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.ops.append(func.name())
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result


@both
def test_each_policy_computes_again_what_it_does_not_keep(folders, framework):
    def backward_matmuls(policy):
        """How many are with weights, and how many are attention's."""
        # A native attention kernel would hide its matmuls.
        model = opened(folders("llama"), framework, **{"model.remat": policy, "kernels.attention": "portable"}).load()
        model.train()
        if framework == "jax":
            pull_back = jax.vjp(lambda model: model(ROWS["input_ids"], targets=ROWS["targets"]).sum(), model)[1]
            lines = jax.jit(pull_back).lower(np.float32(1)).as_text().splitlines()
            dots = ["batching_dims" in line for line in lines if "dot_general" in line]
            return dots.count(False), dots.count(True)
        loss = model(**arrays("torch", ROWS)).sum()
        with Watching() as seen:
            loss.backward()
        of_attention = seen.ops.count("aten::bmm") + seen.ops.count("meshwright::portable_attention")
        return seen.ops.count("aten::mm"), of_attention

    none, dots, no_batch, full = map(backward_matmuls, ("none", "dots", "dots_no_batch", "full"))
    assert none == dots
    assert dots[0] == no_batch[0] < full[0]
    assert dots[1] < no_batch[1] == full[1]


@both
def test_no_array_is_length_by_length_and_chunks_bound_the_mlp(folders, framework):
    length = 1100
    settings = {"attention.forget": [0, 0.2], "model.mlp_chunk": 100}
    ids = np.ones((1, length), np.int32)
    rows = {"segment_ids": 1 + (np.arange(length)[None] > 700), "targets": ids}
    model = opened(folders("gemma2"), framework, **settings).load()
    model.train()
    if framework == "torch":
        with Watching() as seen:
            model(input_ids=torch.asarray(ids), **arrays("torch", rows)).sum().backward()
        shapes = seen.shapes
    else:
        text = nnx.jit(nnx.grad(lambda model: model(ids, **rows).sum())).lower(model).as_text()
        shapes = {tuple(map(int, sizes.split("x"))) for sizes in re.findall(r"tensor<(\d+(?:x\d+)*)x", text)}
    assert (1, 100, 96) in shapes
    assert not [shape for shape in shapes if sum(size >= length for size in shape) > 1 or shape[-2:] == (length, 96)]


def test_forgetting_drops_pairs_at_one_ratio_a_sequence_and_keeps_first_keys():
    length = 300
    op = AttentionOp(forget=(0.1, 0.5))
    q = np.zeros((40, length, 1, 2), np.float32)
    v = np.eye(length, dtype=np.float32)[None, :, None].repeat(40, 0)
    segments = np.int32(np.arange(length) >= 20)[None].repeat(40, 0)

    def weights_in(framework):
        output = op(*arrays(framework, (q, q, v)), causal=True, segment_ids=arrays(framework, segments), forget_seed=5)
        return numpy(output)[:, :, 0]

    weights, in_jax = map(weights_in, FRAMEWORKS)
    np.testing.assert_allclose(weights, in_jax, atol=1e-6)
    seen = weights > 0
    np.testing.assert_allclose(weights, seen / seen.sum(-1, keepdims=True), atol=1e-6)
    assert seen[:, :20, 0].all()
    assert seen[:, 20:, 20].all()
    assert not seen[:, 20:, :20].any()
    assert not np.triu(seen, 1).any()
    near, far = (1 - seen[:, part, 21:100].mean((1, 2)) for part in (slice(100, 200), slice(200, 300)))
    assert np.abs(near - far).max() < 0.035
    assert 0.08 < near.min() < 0.16 < 0.44 < near.max() < 0.52


@both
def test_forgetting_is_for_training_alone(folders, framework):
    plain = gradients(folders("llama"), framework)["loss"]
    forgetful = gradients(folders("llama"), framework, **{"attention.forget": "0.3,0.6"})["loss"]
    assert abs(forgetful - plain) > 0.1
    model = opened(folders("llama"), framework, **{"attention.forget": [0.3, 0.6]}).load()
    wanted = logits_of(tiny.torch_model("llama"), ROWS["input_ids"])
    np.testing.assert_allclose(logits_of(model, ROWS["input_ids"]), wanted, atol=1e-4)


@both
def test_attentions_dtypes_round_what_they_name(folders, framework):
    q, k, v = 3 * normal(3, 1, 40, 2, 16)

    def dense(dtype, softmax_dtype):
        rounded = [torch.asarray(x).to(dtype).float().transpose(1, 2) for x in (q, k, v)]
        scores = (rounded[0] @ rounded[1].mT / 4).to(softmax_dtype).float()
        return numpy((scores.softmax(-1) @ rounded[2]).transpose(1, 2))

    for kernel in ("portable", "reference"):
        narrow = AttentionOp(kernel, softmax_dtype="bfloat16")(*arrays(framework, (q, k, v)))
        assert_close(narrow, dense(torch.float32, torch.bfloat16), 1e-4)
        wide = AttentionOp(kernel, dtype="bfloat16", softmax_dtype="float32")(*arrays(framework, (q, k, v)))
        assert_close(wide, dense(torch.bfloat16, torch.float32), 3e-3)
    assert np.abs(dense(torch.float32, torch.bfloat16) - dense(torch.float32, torch.float32)).max() > 0.05
    wanted = logits_of(tiny.torch_model("llama"), ROWS["input_ids"])
    for key in ("dtype", "softmax_dtype"):
        found = logits_of(opened(folders("llama"), framework, attention={key: "bf16"}).load(), ROWS["input_ids"])
        assert 1e-3 < np.abs(found - wanted).max() < 0.3


@both
def test_a_plan_reaches_the_layers_of_an_own_model(framework):
    def model(**options):
        return shaken(layers(framework).TransformerLayer(16, 2, layer_type="decoder", rngs=0, **options))

    plan = mw.Plan(rotary={"name": "linear", "factor": 2}, model={"mlp_chunk": 3}, kernels={"norm": "reference"})
    prepared = mw.prepare(model(rotary=Rotary()), plan)
    assert (prepared.mlp.chunk, prepared.mlp.norm.kernels.norm) == (3, "reference")
    x = normal(2, 8, 16)
    assert_same(passes(prepared, x), passes(model(rotary=Rotary(kind="linear", factor=2)), x))
    with pytest.raises(mw.UsageError, match="how far to stretch"):
        mw.prepare(model(rotary=Rotary()), mw.Plan(rotary={"name": "linear"}))


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("gpt2", {"model.context": 4096}, "needs a model with rotary positions"),
        ("llama", {"model.context": 100}, "less than this model's 2048"),
        ("llama", {"rotary.name": "yarn"}, "Set model.context or rotary.factor"),
        ("llama", {"rotary.factor": 2}, "default has no rotary.factor"),
        ("llama", {"rotary": {"name": "longrope", "factor": 2}}, "needs rotary.short_factor"),
        ("llama", {"rotary": {"name": "longrope", "factor": 2, "short_factor": [1], "long_factor": [1]}}, "8 numbers"),
        ("llama", {"attention.forget": [0.5, 0.1]}, "the least and the most"),
        ("llama", {"attention.softmax_dtype": "f64"}, "f32, bf16 or f16"),
        ("llama", {"portable.query_block": 8, "kernels.attention": "reference"}, "for the portable kernel"),
        ("bloom", {"attention.dtype": "bf16"}, "would do nothing.*attention interface"),
        ("bloom", {"model.mlp_chunk": 4}, "would do nothing: no MLP"),
    ],
)
def test_what_cannot_work_is_refused(folders, family, settings, words):
    with pytest.raises(mw.UsageError, match=words):
        opened(folders(family), "torch", **settings).load()


def test_a_model_that_is_built_already_refuses_what_must_come_before():
    for sections in ({"rotary": {"theta": 5}}, {"model": {"add_tokens": ["x"]}}):
        with pytest.raises(mw.UsageError, match="built already"):
            mw.prepare(tiny.torch_model("llama"), mw.Plan(**sections))
