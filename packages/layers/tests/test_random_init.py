"""Random init of models that start from a config, and tokens added to a pretrained one."""

from statistics import NormalDist

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import meshwright as mw
import tiny
from meshwright_layers import Pretrained
from meshwright_layers.hf.random_files import RandomFiles
from meshwright_layers.models.random_init import RandomInit
from parts import FRAMEWORKS, numpy

IDS = tiny.packed_rows()[0]


def opened(framework, seed=0, lora=None, **model):
    return Pretrained(mw.Plan(framework=framework, seed=seed, model=model, lora=lora))


def saved(pretrained, folder):
    pretrained.load()
    pretrained.save(folder)
    return load_file(folder / "model.safetensors")


def logits_of(model, ids=IDS):
    if isinstance(model, torch.nn.Module):
        return numpy(model(input_ids=torch.asarray(ids)).logits)
    return numpy(model(ids))


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "mixtral", "gpt2", "mamba", "bloom"]
)
def test_random_init_has_transformers_statistics_in_both_frameworks(tmp_path, family):
    config = tiny.config(family, pad_token_id=3, initializer_range=0.05)
    base = tmp_path / "base"
    config.save_pretrained(base)
    tiny.tokenizer().save_pretrained(base)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "stock")
    wanted = load_file(tmp_path / "stock/model.safetensors")
    found = saved(opened("torch", from_config=base), tmp_path / "torch")
    assert found.keys() == wanted.keys()
    for name, x in wanted.items():
        ours = found[name]
        tolerance = 5 / np.sqrt(x.size)
        assert ours.shape == x.shape
        assert ours.mean() == pytest.approx(x.mean(), abs=1.5 * tolerance * x.std() + 1e-7), name
        assert ours.std() == pytest.approx(x.std(), rel=tolerance), name
        assert np.abs(ours).max() == pytest.approx(np.abs(x).max(), rel=0.5), name
        assert x.ndim != 2 or (ours.any(1) == x.any(1)).all(), name
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "torch").config.architectures
    if family not in ("mamba", "bloom"):
        in_jax = saved(opened("jax", from_config=base), tmp_path / "jax")
        assert in_jax.keys() == found.keys()
        assert all(np.array_equal(in_jax[name], x) for name, x in found.items())


def test_a_shard_equals_that_slice_of_the_full_tensor():
    tensors = {"a": RandomInit((2, 300, 400), std=1.0), "b": RandomInit((300, 400), 1.0, bound=0.5, zero_row=130)}
    files = RandomFiles(tensors | {"c": tensors["a"]}, 0)
    rng = np.random.default_rng(0)
    for name, init in tensors.items():
        whole = files.read(name)
        assert len(np.unique(whole)) > 0.95 * whole.size
        for _ in range(10):
            box = tuple(slice(*sorted(rng.integers(0, size + 1, 2).tolist())) for size in init.shape)
            np.testing.assert_array_equal(files.read(name, box), whole[box])
    assert not (files.read("a") == files.read("c")).all()
    assert not (files.read("a") == RandomFiles(tensors, 1).read("a")).all()
    x = files.read("a")
    quantiles = [NormalDist().inv_cdf(p) for p in (0.001, 0.1, 0.5, 0.8, 0.999)]
    np.testing.assert_allclose(np.quantile(x, [0.001, 0.1, 0.5, 0.8, 0.999]), quantiles, atol=0.05)
    assert all(abs((x * np.roll(x, 1, axis)).mean()) < 0.01 for axis in range(3))
    assert RandomFiles({"huge": RandomInit((2**20, 2**20), std=1.0)}, 0).read("huge", (slice(7, 9),) * 2).all()


def test_a_family_and_a_named_tokenizer_are_enough(tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "words")
    sizes = {"hidden_size": "32", "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    pretrained = opened("jax", from_config="llama", config=sizes, tokenizer=tmp_path / "words", add_tokens=["<new>"])
    assert saved(pretrained, tmp_path / "out")["lm_head.weight"].shape == (263, 32)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (stock.config.eos_token_id, stock.config.pad_token_id) == (1, None)
    np.testing.assert_allclose(logits_of(stock, IDS % 263), logits_of(pretrained.model, IDS % 263), atol=1e-5)
    for tokenizer in (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
        opened("torch", name=tmp_path / "out").tokenizer,
    ):
        assert tokenizer("ab<new>")["input_ids"] == [260, 262]


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(("family", "vocab"), [("llama", 262), ("mistral", 263), ("gpt2", 267)])
def test_added_tokens_start_at_the_mean_and_travel_with_an_adapter(tmp_path, framework, family, vocab):
    base = tiny.save(tmp_path / "base", family, vocab_size=vocab)
    ids = IDS % 262
    pretrained = opened(framework, lora={}, name=base, add_tokens=["<a>", "ab", "<b>"])
    found = logits_of(pretrained.load(), ids)
    wanted = logits_of(tiny.torch_model(family, vocab_size=vocab), ids)
    assert pretrained.tokenizer("<b>ab<a>")["input_ids"] == [263, 260, 262]
    assert found.shape[-1] == max(264, vocab)
    np.testing.assert_allclose(found[..., :262], wanted[..., :262], atol=1e-4)
    np.testing.assert_allclose(found[..., 262:264], wanted[..., :262].mean(-1, keepdims=True).repeat(2, -1), atol=1e-4)
    pretrained.save(tmp_path / "adapter")
    again = opened("torch", name=tmp_path / "adapter", add_tokens=["<a>"])
    again.export_merged(tmp_path / "merged")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")("<b>")["input_ids"] == [263]
    stock = transformers.AutoModelForCausalLM.from_pretrained(base)
    stock.resize_token_embeddings(max(264, vocab), mean_resizing=False)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    ids[:, 3] = 263
    for model in (again.load(), merged, peft.PeftModel.from_pretrained(stock, tmp_path / "adapter")):
        np.testing.assert_allclose(logits_of(model, ids), logits_of(pretrained.model, ids), atol=1e-4)
    with pytest.raises(mw.UsageError, match="adapter, whose tokenizer lacks '<c>'"):
        opened("torch", name=tmp_path / "adapter", add_tokens=["<c>"])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"config": {"hiden_size": 8}}, "Did you mean hidden_size"),
        ({"config": {"attention_dropout": 0.1}}, "Set model.dropout instead"),
        ({"config": {"hidden_size": "wide"}}, "refuses the changed config"),
        ({"config": {"vocab_size": 9}}, "less than the tokenizer's 262"),
        ({"tokenizer": None, "add_tokens": ["x"]}, "llama has no tokenizer files. Name one as model.tokenizer"),
        ({"revision": "v2"}, "is for a model on the Hub"),
        ({"lora": {}}, "no weights that"),
    ],
)
def test_mistakes_are_explained(tmp_path, settings, words):
    tiny.tokenizer().save_pretrained(tmp_path)
    with pytest.raises(mw.UsageError, match=words):
        opened("jax", **{"from_config": "llama", "tokenizer": tmp_path} | settings)
