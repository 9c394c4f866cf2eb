"""DoRA, PiSSA, the head, token rows, patterns and fused experts, against stock peft."""

import json
from functools import cache

import numpy as np
import peft
import pytest
import torch
from safetensors.numpy import load_file

import meshwright as mw
import tiny
from adapter_variants import FUSED, SOME, VARIANTS, Variant, disturbed, disturbed_in_peft
from choosing import slow
from families import FAMILIES, loss_of_each_document_alone, packed_loss_and_gradients
from meshwright import ops
from meshwright.modules import backend_of
from meshwright.testing import assert_close
from meshwright_layers import Pretrained, generate, load_adapter
from oracles import dequantized, through_nf4

pytestmark = pytest.mark.filterwarnings("error:.*adapter keys")

INPUT_IDS, SEGMENT_IDS, TARGETS = tiny.packed_rows()
INPUT_IDS = INPUT_IDS % 236 + 4  # Later ids stand for images in the tiny wrappers.
INPUT_IDS[1, 2:7] = 60, 3, 17, 210, 9
TARGETS = np.where(TARGETS < 0, TARGETS, np.roll(INPUT_IDS, -1, 1))
DOCUMENTS = [*np.split(INPUT_IDS[0], [5, 12, 37])[:3], INPUT_IDS[1]]
BOTH_FRAMEWORKS = pytest.mark.parametrize("framework", ["torch", slow("jax")])


def for_variants(*quick, names=VARIANTS):
    """Only the `quick` pairs of a framework and a variant are in the default run."""
    pairs = [(framework, name) for name in names for framework in ("torch", "jax")]
    assert set(quick) <= set(map("-".join, pairs))
    return pytest.mark.parametrize(
        ("framework", "name"), [slow(*pair, when="-".join(pair) not in quick) for pair in pairs]
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    return cache(lambda family: FAMILIES[family].save(root / family))


@pytest.fixture(autouse=True)
def _peft_with_a_bias_under_dora(request, monkeypatch):
    """peft's DoRA reads the bias of its wrapper of a tied head's rows, which has none. Only that variant is mended."""
    if "dora-tied-head-rows" in request.node.name:
        monkeypatch.setattr(peft.utils.other.TrainableTokensWrapper, "bias", None, raising=False)


def opened(framework, folder, **sections):
    return Pretrained(mw.Plan(framework=framework, model={"name": folder}, precision={"name": "32-true"}, **sections))


def loss_and_gradients(model):
    return packed_loss_and_gradients(model, INPUT_IDS, SEGMENT_IDS, TARGETS)


@torch.no_grad()
def stock_loss(model):
    return pytest.approx(loss_of_each_document_alone(model, DOCUMENTS).item(), rel=1e-5)


def trained_arrays(model):
    backend = backend_of(model)
    return {path: backend.to_numpy(item.value) for path, item in backend.parameters(model).items() if item.trainable}


def tensors_in(folder):
    """Without the copy of a frozen head, which peft saves and does not need."""
    tensors = load_file(folder / "adapter_model.safetensors")
    return {name: value for name, value in tensors.items() if not name.endswith("base_layer.weight")}


def pefts_gradients(model, framework, folder):
    """By the paths of our parameters. They travel as an adapter, whose loss the caller has checked."""
    loss_of_each_document_alone(model, DOCUMENTS).backward()
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data = parameter.grad
    model.save_pretrained(folder)
    return trained_arrays(opened(framework, folder).load())


@for_variants("torch-dora-head-patterns", "jax-dora-head-patterns", "torch-pissa-patterns", "jax-fused-experts")
def test_pefts_adapter_has_its_loss_and_gradients_here_and_goes_back(saved, tmp_path, framework, name):
    variant = VARIANTS[name]
    base = saved(variant.family)
    theirs = disturbed_in_peft(variant.peft_model(base))
    theirs.save_pretrained(tmp_path / "theirs")
    pretrained = opened(framework, tmp_path / "theirs")
    loss, gradients = loss_and_gradients(pretrained.load())
    assert loss == stock_loss(theirs)

    wanted = pefts_gradients(theirs, framework, tmp_path / "gradients")
    assert gradients.keys() == wanted.keys()
    for path, gradient in wanted.items():
        assert_close(gradients[path], gradient, 1e-4, label=path)

    pretrained.save(tmp_path / "ours")
    assert tensors_in(tmp_path / "ours").keys() == tensors_in(tmp_path / "theirs").keys()
    assert loss == stock_loss(peft.PeftModel.from_pretrained(variant.stock(base), tmp_path / "ours"))


@for_variants("torch-pissa-dora-head", "jax-tied-head-rows", "torch-rows-by-table", "torch-fused-experts")
def test_our_adapter_has_its_loss_in_peft_merged_and_in_the_other_framework(saved, tmp_path, framework, name):
    variant = VARIANTS[name]
    base = saved(variant.family)
    pretrained = opened(framework, base, lora=variant.lora)
    loss, _ = loss_and_gradients(disturbed(pretrained.load()))
    assert loss != stock_loss(variant.stock(base))
    pretrained.save(tmp_path / "adapter")
    assert loss == stock_loss(peft.PeftModel.from_pretrained(variant.stock(base), tmp_path / "adapter"))

    pretrained.export_merged(tmp_path / "merged")
    assert loss == stock_loss(variant.stock(tmp_path / "merged"))
    other = opened({"torch": "jax", "jax": "torch"}[framework], tmp_path / "adapter", lora=variant.lora)
    other.export_merged(tmp_path / "by the other")
    assert loss == stock_loss(variant.stock(tmp_path / "by the other"))


@for_variants(
    "torch-pissa-dora-head", names=["dora-head-patterns", "pissa-patterns", "pissa-dora-head", "pissa-conv1d"]
)
def test_an_adapter_starts_as_pefts(saved, tmp_path, framework, name):
    variant = VARIANTS[name]
    base = saved(variant.family)
    variant.peft_model(base).save_pretrained(tmp_path)
    wanted = trained_arrays(opened(framework, tmp_path).load())
    model = opened(framework, base, lora=variant.lora).load()
    found = trained_arrays(model)
    assert {path: value.shape for path, value in found.items()} == {path: value.shape for path, value in wanted.items()}
    for path, value in wanted.items():
        if not path.endswith("lora_A") or "init" in variant.lora:  # An SVD leaves the signs open.
            assert_close(np.abs(found[path]), np.abs(value), 1e-3, label=path)
    assert loss_and_gradients(model)[0] == stock_loss(variant.stock(base))


@for_variants("torch-dora-tied-head-rows", names=["dora-tied-head-rows", "pissa-dora-head", "dora-hybrid"])
def test_greedy_tokens_are_pefts(saved, tmp_path, framework, name):
    variant = VARIANTS[name]
    theirs = disturbed_in_peft(variant.peft_model(saved(variant.family)))
    theirs.save_pretrained(tmp_path)
    prompts = [INPUT_IDS[1, :9].tolist(), INPUT_IDS[0, :2].tolist()]
    answers = generate(opened(framework, tmp_path), prompts, max_new_tokens=9, ignore_eos=True)
    for prompt, answer in zip(prompts, answers, strict=True):
        with torch.no_grad():
            logits = theirs(input_ids=torch.tensor([[*prompt, *answer.tokens[:-1]]]), use_cache=False).logits
        assert answer.tokens == tuple(logits[0, -9:].argmax(-1).tolist())


@BOTH_FRAMEWORKS
def test_dora_on_a_quantized_base_is_pefts_on_the_rounded_weights(saved, tmp_path, framework):
    variant = VARIANTS["dora-head-patterns"]
    base = saved(variant.family)
    pretrained = opened(framework, base, lora=variant.lora, quant={"name": "nf4"})
    assert loss_and_gradients(pretrained.load())[0] == stock_loss(dequantized(variant.stock(base)))

    pretrained = opened(framework, base, lora=variant.lora, quant={"name": "nf4"})
    loss, gradients = loss_and_gradients(disturbed(pretrained.load()))
    pretrained.save(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(dequantized(variant.stock(base)), tmp_path / "adapter", is_trainable=True)
    assert loss == stock_loss(theirs.eval())
    for path, gradient in pefts_gradients(theirs, framework, tmp_path / "gradients").items():
        assert_close(gradients[path], gradient, 1e-4, label=path)
    pretrained.export_merged(tmp_path / "merged")
    assert loss == stock_loss(variant.stock(tmp_path / "merged"))


@BOTH_FRAMEWORKS
def test_pissa_quantizes_the_residual(saved, tmp_path, framework):
    variant = Variant("llama", {"init": "pissa", "targets": SOME})
    theirs = variant.peft_model(saved("llama")).eval()
    for name, module in theirs.named_modules():
        if name.endswith("base_layer"):
            through_nf4(module.weight.data)
    pretrained = opened(framework, saved("llama"), lora=variant.lora, quant={"name": "nf4", "targets": SOME})
    loss, _ = loss_and_gradients(pretrained.load())
    assert loss == stock_loss(theirs)
    pretrained.save(tmp_path / "adapter")
    opened(framework, tmp_path / "adapter").export_merged(tmp_path / "merged")
    assert loss == stock_loss(variant.stock(tmp_path / "merged"))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt_oss", {"init": "pissa"}),
        ("gpt_oss", {"dora": True}),
        ("mixtral", {"init": "pissa_niter_2", "rank_pattern": {r"1\.block_sparse_moe\..*": 2}}),
        ("mixtral", {"dora": True}),
        ("qwen3_moe", {"rank_pattern": {"gate_proj|up_proj": 2}, "alpha_pattern": {"down_proj": 3}}),
        ("qwen3_5_moe", {"init": "pissa", "rank_stabilized": True, "rank_pattern": {r"1\.mlp\..*": 2}}),
        ("qwen3_5_moe_text", {"dropout": 0.1}),
        ("gemma4", {"dora": True, "train_tokens": [60, 3]}),
        ("llama", {"init": "pissa", "targets": ["q_proj", "lm_head"]}),
    ],
    ids=str,
)
def test_what_peft_cannot_make_it_still_reads(saved, tmp_path, framework, family, lora):
    """Such as PiSSA on experts or a tied head, or an adapter on every layer of a model with experts."""
    stock = FAMILIES[family].stock
    pretrained = opened(framework, saved(family), lora={"rank": 4} | lora)
    pretrained.export_merged(tmp_path / "start")
    assert loss_of_each_document_alone(stock(saved(family)), DOCUMENTS).item() == stock_loss(stock(tmp_path / "start"))
    loss, _ = loss_and_gradients(disturbed(pretrained.load()))
    pretrained.save(tmp_path / "adapter")
    assert loss == stock_loss(peft.PeftModel.from_pretrained(stock(saved(family)), tmp_path / "adapter"))
    again = opened(framework, tmp_path / "adapter", lora={"rank": 4} | lora)
    found = trained_arrays(again.load())
    for path, value in trained_arrays(pretrained.model).items():
        np.testing.assert_array_equal(found[path], value)
    again.export_merged(tmp_path / "merged")
    assert loss == stock_loss(stock(tmp_path / "merged"))


@pytest.mark.parametrize(
    ("framework", "family"), [("torch", "mixtral"), slow("jax", "qwen3_5_moe"), slow("torch", "qwen3_5_moe")]
)
def test_pefts_fused_adapter_loads_onto_experts_with_three_layers(saved, tmp_path, framework, family):
    variant = Variant(family, {"rank_pattern": {"experts.down_proj": 2}}, FUSED)
    theirs = disturbed_in_peft(variant.peft_model(saved(family)))
    theirs.save_pretrained(tmp_path / "theirs")
    pretrained = opened(framework, tmp_path / "theirs")
    loss, _ = loss_and_gradients(pretrained.load())
    assert loss == stock_loss(theirs)
    pretrained.save(tmp_path / "ours")
    assert loss == stock_loss(peft.PeftModel.from_pretrained(variant.stock(saved(family)), tmp_path / "ours"))
    if FAMILIES[family].is_wrapper:
        assert tensors_in(tmp_path / "ours").keys() == tensors_in(tmp_path / "theirs").keys()


@for_variants("torch-dora-tied-head", names=["dora-tied-head", "head"])
def test_an_adapted_head_keeps_the_chunked_loss(saved, monkeypatch, framework, name):
    variant = VARIANTS[name]
    model = opened(framework, saved(variant.family), lora=variant.lora).load()
    calls = []
    chunked = ops.linear_cross_entropy
    monkeypatch.setattr(ops, "linear_cross_entropy", lambda *a, **k: calls.append(a[1].shape) or chunked(*a, **k))
    loss_and_gradients(model)
    assert [vocab for vocab, _ in calls] == [tiny.VOCAB]


@pytest.mark.parametrize("name", ["dora-head-patterns", slow("pissa-dora-head"), slow("fused-experts")])
def test_load_adapter_takes_pefts_on_a_transformers_model(saved, tmp_path, name):
    variant = VARIANTS[name]
    theirs = disturbed_in_peft(variant.peft_model(saved(variant.family)))
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load_adapter(variant.stock(saved(variant.family)), tmp_path / "theirs")
    loss, _ = loss_and_gradients(ours)
    assert loss == stock_loss(theirs)
    ours.save_pretrained(tmp_path / "ours")
    assert loss == stock_loss(load_adapter(variant.stock(saved(variant.family)), tmp_path / "ours"))


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_on_the_head_is_pefts_for_the_same_mask(saved, tmp_path, dora):
    variant = Variant("qwen3", {"targets": ["o_proj", "lm_head"], "dora": dora}, {"lora_dropout": 0.4})
    theirs = disturbed_in_peft(variant.peft_model(saved("qwen3")))
    theirs.save_pretrained(tmp_path)
    ids = torch.asarray(INPUT_IDS[1:])
    losses = []
    for model in (theirs.train(), opened("torch", tmp_path).load().train()):
        torch.manual_seed(2)
        losses.append(model(input_ids=ids, labels=ids).loss.item())
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert losses[1] != pytest.approx(theirs.eval()(input_ids=ids, labels=ids).loss.item(), rel=1e-4)


@BOTH_FRAMEWORKS
def test_tokens_may_be_given_as_text(saved, tmp_path, framework):
    pretrained = opened(framework, saved("llama"), lora={"targets": "q_proj", "train_tokens": ["<end>", " x", 7]})
    pretrained.load()
    pretrained.save(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert config["trainable_token_indices"] == {"model.embed_tokens": [3, 261, 7]}


@pytest.mark.parametrize(
    ("family", "lora", "words"),
    [
        ("llama", {"rank_pattern": {"*_proj": 2}}, "no regular expression"),
        ("llama", {"rank_pattern": {"q_proj": 0}}, "rank_pattern"),
        ("llama", {"alpha_pattern": {"qproj": 2}}, "matches no layer"),
        ("llama", {"init": "olora"}, '"random", "pissa"'),
        ("llama", {"train_tokens": ["no token"]}, "not one token"),
        ("llama", {"train_tokens": {"embed_tokens": [1], "lm_head": [2]}}, "to which it is tied"),
        ("llama", {"targets": "lm_head", "train_modules": "embed_tokens"}, "trains in full"),
        ("mixtral", {"dora": True, "targets": "w2"}, "no DoRA for experts"),
        ("mixtral", {"rank_pattern": {"w1": 2}}, "differ in rank or alpha"),
        ("mixtral", {"rank_pattern": {r"experts\.0\.w2": 2}}, "one stack"),
    ],
    ids=str,
)
@BOTH_FRAMEWORKS
def test_settings_that_cannot_work_are_refused(saved, framework, family, lora, words):
    with pytest.raises(mw.UsageError, match=words):
        opened(framework, saved(family), lora=lora).outline(has_bf16=False)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"init": "pissa_niter_2", "targets": ["q_proj"]}, "path_initial_model_for_weight_conversion"),
        ({"init": "pissa", "targets": ["lm_head"]}, "out of a tied head"),
        ({"init": "olora", "targets": ["q_proj"]}, "init_lora_weights"),
        ({"targets": ["embed_tokens"]}, "changes embeddings"),
    ],
    ids=str,
)
def test_pefts_adapters_that_would_be_read_wrongly_are_refused(saved, tmp_path, keys, words):
    Variant("llama", keys).peft_model(saved("llama")).save_pretrained(tmp_path)
    with pytest.raises(mw.UsageError, match=words):
        opened("torch", tmp_path).load()


def test_a_plan_may_not_contradict_an_adapter(saved, tmp_path):
    VARIANTS["pissa-patterns"].peft_model(saved("llama")).save_pretrained(tmp_path)
    for key, value in {"dora": True, "init": "random", "rank_pattern": {"q_proj": 7}}.items():
        with pytest.raises(mw.UsageError, match=f"lora.{key} = .* is not what it was made with"):
            opened("torch", tmp_path, lora={key: value})
