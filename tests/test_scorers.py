"""Reward models and classifiers, against transformers' sequence classifiers and peft."""

import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

import meshwright as mw
import tiny
from both_ways import assert_same_gradients, call, opened, value_and_gradients
from choosing import slow
from meshwright.modules import backend_of, named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained, generate
from meshwright_layers.hf.scoring import choose_pad_id

FRAMEWORKS = ["torch", "jax"]
LABELS = ("bad", "fair", "good")
ROWS, SEQUENCES = tiny.branched_rows()
TEXTS = ["a short one<end>", "a longer text, which ends with the EOS</s>"]
Stock = transformers.AutoModelForSequenceClassification


@pytest.fixture(autouse=True)
def float32_precision(monkeypatch):
    monkeypatch.setattr("meshwright.accelerators.cpu.has_bf16", lambda: False)
    monkeypatch.setattr("meshwright.accelerators.cpu.has_fast_int16", lambda: False)


def scorer(folder, framework, settings=None, labels=LABELS):
    pretrained = opened(folder, framework, settings)
    pretrained.use_score_head(labels)
    return pretrained


def trained(pretrained):
    """Loads the model, and moves all that trains."""
    model = pretrained.load()
    backend = backend_of(model)
    rng = np.random.default_rng(0)
    for path, parameter in backend.parameters(model).items():
        if parameter.trainable:
            value = backend.to_numpy(parameter.value) + np.float32(rng.normal(0, 0.05, parameter.value.shape))
            backend.fill(model, path, value.__getitem__, pretrained.device)
    return pretrained


def scores_of(pretrained):
    """The scores of each text's last token."""
    model = pretrained.model if pretrained.is_loaded else pretrained.load()
    batch = pretrained.tokenizer(TEXTS, padding=True, return_tensors="np")
    scores = np.asarray(call(model, input_ids=batch["input_ids"], scores=True))
    return scores[np.arange(len(TEXTS)), batch["attention_mask"].sum(1) - 1]


@torch.no_grad()
def stock_scores(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits


def by_its_card(folder, monkeypatch):
    monkeypatch.chdir(folder)
    variables = {}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1], variables)
    return variables["model"]


@pytest.mark.parametrize(
    ("framework", "family"),
    [
        ("torch", "gpt2"),
        ("jax", "mistral"),
        *(slow(framework, family) for framework in FRAMEWORKS for family in ("llama", "gemma2")),
        *(slow("torch", family) for family in ("opt", "gpt_neox")),
    ],
)
def test_scores_and_gradients_equal_those_of_the_saved_classifier(tmp_path, framework, family):
    pretrained = scorer(tiny.save(tmp_path / "base", family), framework, {"model.remat": "full"})
    model = pretrained.load()
    pretrained.save(tmp_path / "out")
    stock, info = Stock.from_pretrained(tmp_path / "out", attn_implementation="eager", output_loading_info=True)
    assert not any(info.values())
    assert stock.config.id2label == dict(enumerate(LABELS))
    weights = np.zeros((2, 40, 3), np.float32)
    wanted = torch.zeros(weights.shape)
    for row, places in SEQUENCES:
        weights[row, places[-1]] = 1, -2, 3
        wanted[row, places[-1]] = stock(torch.asarray(ROWS["input_ids"][row, places][None])).logits[0]
    (wanted * torch.asarray(weights)).sum().backward()
    scores, gradients = value_and_gradients(model, weights, **ROWS, scores=True)
    assert_close(scores * (weights != 0), wanted.detach(), 1e-5)
    assert gradients.keys() == dict(stock.named_parameters()).keys()
    assert_same_gradients(gradients, stock)


def test_a_new_head_is_the_same_in_both_frameworks_and_the_pipeline_gives_its_score(tmp_path):
    base = tiny.save(tmp_path / "base", "llama", pad_token_id=1)
    for framework in FRAMEWORKS:
        pretrained = scorer(base, framework, labels=["reward"])
        pretrained.export_merged(tmp_path / framework)
    first, second = (load_file(tmp_path / framework / "model.safetensors")["score.weight"] for framework in FRAMEWORKS)
    np.testing.assert_array_equal(first, second)
    assert first.std() == pytest.approx(tiny.SIZES["initializer_range"], rel=0.3)
    assert pretrained.scoring_pad_id == pretrained.tokenizer.bos_token_id
    answers = transformers.pipeline("text-classification", str(tmp_path / "jax"))(TEXTS, batch_size=2)
    assert [answer["label"] for answer in answers] == ["reward"] * 2
    assert_close(np.float32([[answer["score"]] for answer in answers]), scores_of(pretrained), 1e-5)


@pytest.mark.parametrize(
    ("framework", "family", "settings"),
    [
        ("torch", "mistral", {"lora.train_tokens": [1, 3]}),
        slow("jax", "mistral", {"lora.train_tokens": [1, 3]}),
        slow("jax", "llama", {"lora.train_modules": ["lm_head"]}),
        slow("torch", "llama", {"lora.train_modules": ["lm_head"]}),
        slow("torch", "mistral", {"lora.targets": ["q_proj", "lm_head"]}),
        slow("torch", "mistral", {"lora.rank": 2, "model.add_tokens": [f"<{i}>" for i in range(9)]}),
        slow("torch", "mixtral", {"lora.rank": 2}),
        *(slow(framework, "llama", {"lora.rank": 2, "quant.block_size": 32}) for framework in FRAMEWORKS),
    ],
)
def test_an_sft_adapter_becomes_a_scorer_that_every_reader_opens(tmp_path, monkeypatch, framework, family, settings):
    trained(opened(tiny.save(tmp_path / "base", family), framework, settings)).save(tmp_path / "sft")
    pretrained = scorer(tmp_path / "sft", framework)
    outline = pretrained.outline(has_bf16=False)
    assert named_state(outline).by_name.keys() == named_state(pretrained.model).by_name.keys()
    wanted = scores_of(trained(pretrained))
    adapter = tmp_path / "adapter"
    pretrained.save(adapter)
    assert_close(stock_scores(by_its_card(adapter, monkeypatch), adapter), wanted, 1e-4)

    reopened = opened(adapter, "jax" if framework == "torch" else "torch")
    assert (reopened.labels, reopened.scoring_pad_id) == (LABELS, pretrained.scoring_pad_id)
    reopened.export_merged(tmp_path / "merged")
    merged = by_its_card(tmp_path / "merged", monkeypatch)
    assert_close(stock_scores(merged, tmp_path / "merged"), wanted, 1e-4)
    assert not any("lm_head" in name for name in load_file(tmp_path / "merged" / "model.safetensors"))


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_stock_scorers_open_and_keep_their_head_only_for_its_labels(tmp_path, caplog, framework):
    base = tiny.save(tmp_path / "base", "llama", pad_token_id=5)
    stock = Stock.from_pretrained(base, num_labels=1)
    stock.save_pretrained(tmp_path / "whole")
    tiny.tokenizer().save_pretrained(tmp_path / "whole")
    ids = torch.asarray(ROWS["input_ids"])
    wanted = {"whole": stock(ids).logits.detach()}
    adapted = peft.get_peft_model(stock, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights="gaussian"))
    for parameter in adapted.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter")
    wanted["adapter"] = adapted(ids).logits.detach()
    for name, scores in wanted.items():
        pretrained = opened(tmp_path / name, framework)
        assert pretrained.labels == ("LABEL_0",)
        pretrained.use_score_head(["reward"])
        assert (pretrained.labels, pretrained.scoring_pad_id) == (("reward",), 5)
        assert_close(call(pretrained.load(), input_ids=ids.numpy(), scores=True)[:, -1], scores, 1e-5)
        assert "a new one" not in caplog.text
    for name in wanted:
        assert scores_of(scorer(tmp_path / name, framework)).shape == (2, 3)
    assert caplog.text.count("a new one") == 2


@pytest.mark.parametrize("framework", ["torch", slow("jax")])
def test_a_scorer_starts_from_a_config_and_is_saved_from_a_checkpoint(tmp_path, framework):
    base = tiny.save(tmp_path / "base", "llama")
    plan = mw.Plan(framework=framework, device="cpu", model={"from_config": base})
    live, unloaded = Pretrained(plan), Pretrained(plan)
    for pretrained in (live, unloaded):
        pretrained.use_score_head(LABELS)
    trained(live).save(tmp_path / "live")
    tensors = load_file(tmp_path / "live" / "model.safetensors")
    unloaded.save(tmp_path / "out", trained=lambda name, index: tensors[name][index])
    assert_close(stock_scores(Stock.from_pretrained(tmp_path / "out"), tmp_path / "out"), scores_of(live), 1e-5)


@pytest.mark.parametrize("framework", [slow("torch"), slow("jax")])
def test_a_quantized_scorer_keeps_a_dense_head(tmp_path, framework):
    settings = {"quant.block_size": 32, "quant.targets": ["*"]}
    pretrained = scorer(tiny.save(tmp_path / "base", "mistral"), framework, settings)
    pretrained.save_quantized(tmp_path / "out")
    assert load_file(tmp_path / "out" / "model.safetensors")["score.weight"].shape == (3, 64)
    wanted = scores_of(pretrained)
    assert_close(scores_of(opened(tmp_path / "out", framework)), wanted, 1e-6)
    assert_close(stock_scores(Stock.from_pretrained(tmp_path / "out").train(), tmp_path / "out"), wanted, 1e-4)


@pytest.mark.parametrize("framework", [slow("torch"), slow("jax")])
def test_a_scorer_has_the_balance_loss_and_f32_scores(tmp_path, framework):
    ids = ROWS["input_ids"]
    wanted = tiny.torch_model("mixtral")(torch.asarray(ids), output_router_logits=True).aux_loss.detach()
    base = tiny.save(tmp_path, "mixtral")
    model = scorer(base, framework, {"model.balance_loss": 0.5}).load()
    model.train()
    assert_close(call(model, input_ids=ids, scores=True, return_balance_loss=True)[1], 0.5 * wanted, 1e-5)
    model = scorer(base, framework, {"precision.name": "bf16-mixed"}).load()
    assert np.asarray(call(model, input_ids=ids, scores=True)).dtype == np.float32


def test_what_a_scorer_cannot_do_is_refused(tmp_path):
    base = tiny.save(tmp_path / "base", "llama")
    pretrained = scorer(base, "jax")
    with pytest.raises(mw.UsageError, match="cannot generate, because it is a reward model"):
        generate(pretrained, "text")
    with pytest.raises(mw.UsageError, match="neither targets"):
        pretrained.model(ROWS["input_ids"], targets=ROWS["input_ids"])
    with pytest.raises(mw.UsageError, match="prepared already"):
        pretrained.use_score_head(["reward"])
    with pytest.raises(mw.UsageError, match="different names"):
        scorer(base, "jax", labels="reward")
    with pytest.raises(mw.UsageError, match="has no scores"):
        opened(base, "jax").model(ROWS["input_ids"], scores=True)
    shutil.rmtree(base)
    tiny.config("cohere").save_pretrained(base)
    with pytest.raises(mw.UsageError, match="no sequence classifier of the cohere family"):
        scorer(base, "torch")


@pytest.mark.parametrize(
    ("added", "stop_tokens", "wanted"),
    [
        (["<|im_end|>", "<file_name>", "<|eot_id|>"], [1], "<file_name>"),
        (["<|reserved_0|>", "<file_name>"], [1], "<|reserved_0|>"),
        ([], [1], "<s>"),
        ([], [0, 1], "</s>"),
    ],
)
def test_the_padding_token_ends_no_document_if_that_can_be(added, stop_tokens, wanted):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(added, special_tokens=True)
    assert tokenizer.convert_ids_to_tokens(choose_pad_id(tokenizer, stop_tokens, tiny.VOCAB)) == wanted
