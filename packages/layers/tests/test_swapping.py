"""`prepare` must leave a transformers model's loss and gradients as they were."""

import copy
import inspect
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import meshwright as mw
import tiny
from meshwright.runtime.run import active
from meshwright.testing import assert_close

FAMILIES = ["llama", "gpt2", "gemma2", "qwen3", "qwen2_moe", "phi3", "gpt_neox", "stablelm", "bloom", "granite"]
ALL_OPS = {"norm", "gated_activation", "attention", "linear_cross_entropy"}
MISSING_OPS = {
    "gpt2": {"gated_activation"},
    "gpt_neox": {"gated_activation"},
    "bloom": {"gated_activation", "attention"},
}
INPUT_IDS, SEGMENT_IDS, TARGETS = map(torch.asarray, tiny.packed_rows())


def prepared(model, /, **plan):
    return mw.prepare(copy.deepcopy(model), mw.Plan(**plan))


def ops_in(model):
    return {op for op in ALL_OPS for note in mw.report(model).notes if note.changed and f"the {op} op" in note.detail}


def assert_same_training(ours, our_loss, stock, stock_loss):
    assert our_loss.item() == pytest.approx(stock_loss.item(), rel=1e-5)
    got = torch.autograd.grad(our_loss, list(ours.parameters()))
    wanted = torch.autograd.grad(stock_loss, list(stock.parameters()))
    total_norm = torch.cat([gradient.flatten() for gradient in wanted]).norm().item()
    for (name, _), a, b in zip(stock.named_parameters(), got, wanted, strict=True):
        assert_close(a, b, 1e-4, 1e-7 * total_norm, label=name)


@pytest.mark.parametrize("remat", ["none", "full"])
@pytest.mark.parametrize("family", FAMILIES)
def test_packed_sequences_train_like_each_document_alone(family, remat):
    stock = tiny.torch_model(family)
    ours = prepared(stock, model={"remat": remat})
    assert ops_in(ours) == ALL_OPS - MISSING_OPS.get(family, set())
    rows = slice(None)
    if family == "bloom":
        with pytest.raises(mw.UsageError, match="cannot take packed rows"):
            ours(INPUT_IDS, segment_ids=SEGMENT_IDS, targets=TARGETS)
        rows = slice(1, 2)
    total, count = tiny.summed_loss(stock, INPUT_IDS[rows], SEGMENT_IDS[rows])
    output = ours(INPUT_IDS[rows], segment_ids=SEGMENT_IDS[rows], labels=INPUT_IDS[rows])
    assert output.logits is None
    assert_same_training(ours, output.loss, stock, total / count)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_call_written_for_the_stock_model_gives_the_same(family):
    stock = tiny.torch_model(family)
    ours = prepared(stock)
    padding = torch.ones_like(INPUT_IDS)
    padding[0, :4] = padding[1, 30:] = 0
    labels = INPUT_IDS.masked_fill(padding * padding.roll(1, 1) == 0, -100)
    call = {"input_ids": INPUT_IDS, "attention_mask": padding, "labels": labels, "num_items_in_batch": 50}
    assert_same_training(ours, ours(**call).loss, stock, stock(**call).loss)
    prompt = {"input_ids": INPUT_IDS[:, :9], "attention_mask": padding[:, :9], "max_new_tokens": 8, "pad_token_id": 0}
    assert torch.equal(ours.eval().generate(**prompt), stock.eval().generate(**prompt))
    assert ours(**call).logits.shape == (2, 40, tiny.VOCAB)


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
        ("gemma2", {"sliding_window": 99}),
        ("qwen2_moe", {"sliding_window": 99}),
        ("phi3", {"sliding_window": 99}),
        ("granite", {"logits_scaling": 1.0}),
    ],
)
def test_the_tiny_models_would_show_a_forgotten_feature(family, change):
    with_feature, _ = tiny.summed_loss(tiny.torch_model(family), INPUT_IDS, SEGMENT_IDS)
    without_feature, _ = tiny.summed_loss(tiny.torch_model(family, **change), INPUT_IDS, SEGMENT_IDS)
    assert with_feature.item() != pytest.approx(without_feature.item(), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "changes", "missing"),
    [
        ("qwen2_moe", {"sliding_window": 20}, set()),  # Longer than the probe's sequences.
        ("llama4_text", {"attention_chunk_size": 20, "intermediate_size_mlp": 32, "num_local_experts": 2}, set()),
        ("cohere", {"logit_scale": 0.3}, set()),
        ("gpt_oss", {"sliding_window": 20, "num_local_experts": 4}, {"gated_activation"}),
    ],
)
def test_other_masks_heads_and_attentions(family, changes, missing):
    stock = tiny.torch_model(family, **changes)
    ours = prepared(stock)
    assert ALL_OPS - ops_in(ours) == missing
    loss = ours(INPUT_IDS, segment_ids=SEGMENT_IDS, targets=TARGETS).sum()
    assert_same_training(ours, loss, stock, tiny.summed_loss(stock, INPUT_IDS, SEGMENT_IDS)[0])


@pytest.mark.parametrize("kernels", [{"attention": "reference"}, {"attention": "portable"}, {"swap": False}])
def test_a_packed_documents_logits_equal_its_logits_alone(kernels):
    stock = tiny.torch_model("llama")
    packed = prepared(stock, kernels=kernels)(INPUT_IDS[:1, :12], segment_ids=SEGMENT_IDS[:1, :12]).logits
    assert_close(packed[:, 5:].detach(), stock(INPUT_IDS[:1, 5:12]).logits.detach(), 1e-5)


def test_a_mask_that_is_no_causal_rule_is_honoured(monkeypatch):
    """The stripe begins beyond the probe's sequences, so only the check of each real mask can see it."""
    from transformers.models.llama import modeling_llama

    original = modeling_llama.create_causal_mask

    def striped(**arguments):
        return original(**arguments, and_mask_function=lambda row, head, q, k: (q - k < 20) | (k % 2 == 0))

    def striped_without_vmap(row, head, q, k):
        return (k <= q) & ((q - k < 20) | (k % 2 == 0))

    stock = tiny.torch_model("llama")
    plain = stock(INPUT_IDS, labels=INPUT_IDS).loss.item()
    for target, name, value in (
        (modeling_llama, "create_causal_mask", striped),
        (transformers.masking_utils, "causal_mask_function", striped_without_vmap),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            ours = prepared(stock)
            wanted = stock(INPUT_IDS, labels=INPUT_IDS).loss
            assert "attention" in ops_in(ours)
            assert wanted.item() != pytest.approx(plain, rel=1e-4)
            assert_same_training(ours, ours(INPUT_IDS, labels=INPUT_IDS).loss, stock, wanted)


def test_a_model_that_mixes_tokens_elsewhere_is_not_packed():
    model = prepared(tiny.torch_model("mamba"))
    assert "packing, because one document influences another" in str(mw.report(model))


def test_a_loss_with_more_terms_is_not_fused():
    stock = tiny.torch_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.1)
    ours = prepared(stock)
    assert "linear_cross_entropy" not in ops_in(ours)
    assert_same_training(ours, ours(INPUT_IDS, labels=INPUT_IDS).loss, stock, stock(INPUT_IDS, labels=INPUT_IDS).loss)


class OddNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(8))
        self.eps = 1e-5
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x, x.square().mean(-1, keepdim=True))


class OddMLP(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.c = nn.Linear(8, 8)
        self.b = nn.Linear(8, 8)
        self.a = nn.Linear(8, 8)
        self.formula = formula

    def forward(self, x):
        return self.b(self.formula(self, self.a(x), self.c(x)))


@pytest.mark.parametrize(
    ("module_class", "formula", "swapped"),
    [
        (OddNorm, lambda m, x, ms: x / (ms + m.eps).sqrt() * (1 + m.weight), True),
        (OddNorm, lambda m, x, ms: x / (ms.sqrt() + m.eps) * m.weight, False),
        (OddNorm, lambda m, x, ms: x / (ms.detach() + m.eps).sqrt() * m.weight, False),
        (OddNorm, lambda m, x, ms: x / (ms + m.eps).sqrt() * m.weight.detach(), False),
        (OddMLP, lambda m, gate, up: nn.functional.gelu(gate) * up, True),
        (OddMLP, lambda m, gate, up: nn.functional.silu(gate.clamp(max=50)) * up, False),
        (OddMLP, lambda m, gate, up: nn.functional.dropout(gate.relu() * up, 0.5, m.training), False),
    ],
)
def test_modules_are_judged_by_what_they_compute(module_class, formula, swapped):
    stock = module_class(formula).eval()
    x = torch.randn(3, 8)
    ours = prepared(stock)
    assert bool(ops_in(ours)) == swapped
    assert_close(ours(x).detach(), stock(x).detach(), 1e-5)


def test_probing_a_large_meta_model_leaves_no_trace():
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2))
    calls = []
    rng_state = torch.get_rng_state()
    model.model.norm.register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        assert ops_in(mw.prepare(model, mw.Plan())) == ALL_OPS
    assert not calls
    assert torch.equal(rng_state, torch.get_rng_state())
    assert all(parameter.is_meta for parameter in model.parameters())


def test_a_prepared_model_can_be_copied_and_compiled():
    ours = prepared(tiny.torch_model("llama"), lora={"rank": 2})
    copied = copy.deepcopy(ours)
    call = {"input_ids": INPUT_IDS, "segment_ids": SEGMENT_IDS, "targets": TARGETS}
    wanted = ours(**call).detach()
    nn.init.zeros_(ours.model.norm.weight)
    for layer in copied.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    assert_close(copied(**call).detach(), wanted, 1e-5)


@pytest.mark.parametrize(
    ("family", "plan", "message"),
    [
        ("bloom", {"kernels": {"attention": "portable"}}, "would do nothing.*attention interface"),
        ("llama", {"kernels": {"quantized_matmul": "portable"}}, "would do nothing"),
        ("llama", {"kernels": {"norm": "portabel"}}, "Did you mean portable"),
        ("mamba", {"model": {"dropout": 0.1}}, "has no dropout"),
    ],
)
def test_an_option_without_effect_is_refused(family, plan, message):
    with pytest.raises(mw.UsageError, match=message):
        prepared(tiny.torch_model(family), **plan)


def test_what_is_changed_after_prepare_still_counts():
    stock = tiny.torch_model("llama")
    ours = prepared(stock)
    for model in (ours, stock):
        model.lm_head.register_forward_hook(lambda module, inputs, logits: logits / 4)
    assert_same_training(ours, ours(INPUT_IDS, labels=INPUT_IDS).loss, stock, stock(INPUT_IDS, labels=INPUT_IDS).loss)
    ours = prepared(tiny.torch_model("llama"))
    ours.loss_function = lambda logits, **_: logits.new_tensor(7)
    assert ours(INPUT_IDS, labels=INPUT_IDS).loss == 7
    with pytest.raises(mw.UsageError, match=r"kernels\.swap"):
        ours(INPUT_IDS, output_attentions=True)


def test_the_signature_names_segment_ids_beside_the_models_own():
    signature = inspect.signature(prepared(tiny.torch_model("llama")).forward)
    assert {"input_ids", "labels", "segment_ids"} <= set(signature.parameters)


def test_a_multimodal_model_trains_on_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.config("gemma3_text", sliding_window=20).to_dict()
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=4
    )
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    ours = prepared(stock)
    assert "attention" in ops_in(ours)
    wanted = tiny.summed_loss(stock, INPUT_IDS, SEGMENT_IDS)[0].item()
    assert ours(INPUT_IDS, segment_ids=SEGMENT_IDS, targets=TARGETS).sum().item() == pytest.approx(wanted, rel=1e-5)


def test_a_deep_model_that_ignores_position_ids_is_not_packed():
    assert "depend on its place in the row" in str(mw.report(prepared(tiny.torch_model("bart"))))


@pytest.mark.parametrize("name", ["cache", "past_key_values"])
def test_sequence_parallelism_takes_no_cache(name, monkeypatch):
    model = prepared(tiny.torch_model("llama"))
    monkeypatch.setattr(active, "run", SimpleNamespace(length_shards=2))
    with pytest.raises(mw.UsageError, match=f"cannot take {name}"):
        model(INPUT_IDS, **{name: object()})
