"""Image-text models: trained on text without their towers, and with them on images."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import meshwright as mw
import tiny
import tiny_wrappers
import wrappers_on_meshes
from meshwright.modules import linear_sites
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from meshwright_layers.hf.files.tensors import TensorFiles
from meshwright_layers.keys import FINDINGS
from tiny_wrappers import SMALL_IMAGES, image_loss, row_with_image, stock

INPUT_IDS, SEGMENT_IDS, TARGETS = map(torch.asarray, tiny.packed_rows())
INPUT_IDS = INPUT_IDS % tiny_wrappers.FIRST_IMAGE_ID
TARGETS = torch.where(TARGETS >= 0, TARGETS % tiny_wrappers.FIRST_IMAGE_ID, TARGETS)
PROCESSOR_FILES = {
    "preprocessor_config.json": {"size": 16},
    "video_preprocessor_config.json": {"fps": 2},
    "processor_config.json": {"patch_size": 8, "chat_template": "{{ 'of the settings' }}"},
    "chat_template.json": {"chat_template": "{{ 'of the processor' }}"},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("wrappers")

    def folder_of(family):
        folder = root / family
        if not folder.exists():
            tiny_wrappers.save(folder, family, **SMALL_IMAGES.get(family, {}))
            for name, values in PROCESSOR_FILES.items():
                (folder / name).write_text(json.dumps(values))
        return folder

    return folder_of


def opened(folder, settings=None):
    plan = mw.Plan(framework="torch", model={"name": folder}, precision={"name": "32-true"})
    return Pretrained(plan.replace(settings or {}))


@torch.no_grad()
def perturbed(model):
    """A fresh B is zero, and would hide a mistake."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


@torch.no_grad()
def our_loss(model):
    return model(input_ids=INPUT_IDS, segment_ids=SEGMENT_IDS, targets=TARGETS).sum().item()


@torch.no_grad()
def stock_loss(model):
    return pytest.approx(tiny.summed_loss(model, INPUT_IDS, SEGMENT_IDS)[0].item(), rel=1e-5)


def stock_image_loss(model, row):
    logits = model(**row).logits[0, 7:-1]
    return torch.nn.functional.cross_entropy(logits, row["input_ids"][0, 8:], reduction="sum")


def is_of_text(name):
    return "language_model" in name or "lm_head" in name


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl", slow("mistral3"), slow("qwen3_5"), slow("gemma4")])
def test_an_adapter_for_text_never_meets_the_tower(family, saved, tmp_path, monkeypatch):
    names_read = []
    read = TensorFiles.read
    monkeypatch.setattr(TensorFiles, "read", lambda files, name, *at: names_read.append(name) or read(files, name, *at))
    pretrained = opened(saved(family), {"lora.rank": 2})
    model = perturbed(pretrained.load())
    assert names_read
    assert all(map(is_of_text, [*names_read, *model.state_dict(), *pretrained.outline(has_bf16=True).state_dict()]))
    assert pretrained.cannot_pack() is None
    assert FINDINGS.of(model).fused_head is not None
    assert model.config.get_text_config()._attn_implementation.startswith("meshwright")

    pretrained.save(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(stock(saved(family)), tmp_path / "adapter")
    assert type(model) is type(theirs.get_base_model())
    keys = load_file(tmp_path / "adapter" / "adapter_model.safetensors").keys()
    assert keys == peft.get_peft_model_state_dict(theirs).keys()
    assert our_loss(model) == stock_loss(theirs)

    opened(tmp_path / "adapter").export_merged(tmp_path / "merged")
    assert our_loss(model) == stock_loss(stock(tmp_path / "merged"))
    before, after = (load_file(folder / "model.safetensors") for folder in (saved(family), tmp_path / "merged"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name], after[name]) for name in before if not is_of_text(name))
    for name, values in PROCESSOR_FILES.items():
        assert json.loads((tmp_path / "adapter" / name).read_text()) == values
        assert json.loads((tmp_path / "merged" / name).read_text()) == values


def test_a_fully_trained_model_keeps_its_tower_with_new_tokens_and_a_new_template(saved, tmp_path):
    pretrained = opened(saved("llava"), {"model.add_tokens": [f"<{letter}>" for letter in "abcdefghij"]})
    model = perturbed(pretrained.load())
    pretrained.save(tmp_path / "model", chat_template="{{ 'new' }}")
    theirs = stock(tmp_path / "model")
    assert theirs.get_input_embeddings().num_embeddings == len(pretrained.tokenizer) > tiny.VOCAB
    assert our_loss(model) == stock_loss(theirs)
    torch.testing.assert_close(
        theirs.model.vision_tower.state_dict(), stock(saved("llava")).model.vision_tower.state_dict()
    )
    settings, _ = transformers.LlavaProcessor.get_processor_dict(tmp_path / "model")
    assert settings == {"patch_size": 8, "chat_template": "{{ 'new' }}"}
    with pytest.raises(mw.UsageError, match="towers are not loaded"):
        model.save_pretrained(tmp_path / "without")
    with pytest.raises(mw.UsageError, match=r"model\.vision"):
        model(**row_with_image(model.config))


@pytest.mark.slow
def test_tokens_beyond_the_embeddings_of_each_layer_are_refused(saved):
    with pytest.raises(mw.UsageError, match="for each layer"):
        opened(saved("gemma4"), {"model.add_tokens": [f"<{letter}>" for letter in "abcdefghij"]})


def test_a_plans_keys_reach_each_part_of_the_config(saved, tmp_path):
    changes = {"num_hidden_layers": 1, "image_token_id": 250, "vision_config": {"depth": 1}}
    settings = {"model.config": changes, "model.context": 1024, "rotary.name": "yarn", "model.dropout": 0.1}
    pretrained = opened(saved("qwen3_vl"), settings)
    pretrained.save_description(tmp_path)
    original = transformers.AutoConfig.from_pretrained(saved("qwen3_vl"))
    for config in (pretrained.config, transformers.AutoConfig.from_pretrained(tmp_path)):
        text = config.text_config
        assert (text.num_hidden_layers, config.image_token_id, config.vision_config.depth) == (1, 250, 1)
        assert (text.max_position_embeddings, text.rope_parameters["factor"]) == (1024, 4)
        assert text.rope_parameters["mrope_section"] == original.text_config.rope_parameters["mrope_section"]
    assert pretrained.config.text_config.attention_dropout == 0.1
    with pytest.raises(mw.UsageError, match=r"model\.config\.vision_config\.dept is no key.*depth"):
        opened(saved("qwen3_vl"), {"model.config": {"vision_config": {"dept": 1}}})


@pytest.mark.slow
def test_a_wrapper_starts_from_its_familys_name_and_is_saved_whole(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = sizes | {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": tiny.VOCAB, "vision_config": sizes}
    pretrained = Pretrained(mw.Plan(model={"from_config": "llava", "config": config}, precision={"name": "32-true"}))
    model = pretrained.load()
    pretrained.save(tmp_path / "model")
    theirs = stock(tmp_path / "model")
    assert theirs.config.architectures == ["LlavaForConditionalGeneration"]
    assert our_loss(model) == stock_loss(theirs)


@pytest.mark.parametrize(
    ("family", "auto", "targets", "loads_tower"),
    [
        slow("qwen3_5", transformers.AutoModelForCausalLM, ["q_proj", "up_proj"], False),
        slow("gemma3", transformers.AutoModelForImageTextToText, ["q_proj"], False),
        slow("gemma3", transformers.AutoModelForImageTextToText, ["q_proj"], True),
        slow("qwen3_5_moe", transformers.AutoModelForCausalLM, ["q_proj", "up_proj"], False),
    ],
)
def test_an_adapter_of_the_text_class_or_with_the_tower_in_it_opens(
    family, auto, targets, loads_tower, saved, tmp_path
):
    base = auto.from_pretrained(saved(family), attn_implementation="eager")
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets))
    for name, parameter in theirs.named_parameters():
        parameter.requires_grad_("lora_" in name and (loads_tower or "vision" not in name))
    perturbed(theirs).eval().save_pretrained(tmp_path / "adapter")
    pretrained = opened(tmp_path / "adapter")
    assert pretrained.plan.model.loads_towers == loads_tower
    assert our_loss(pretrained.load()) == stock_loss(theirs)
    pretrained.save(tmp_path / "again")
    assert our_loss(pretrained.model) == stock_loss(
        peft.PeftModel.from_pretrained(stock(saved(family)), tmp_path / "again")
    )
    if not loads_tower:
        in_jax = opened(tmp_path / "adapter", {"framework": "jax"})
        assert set(in_jax.plan.lora.targets) == set(pretrained.plan.lora.targets)
    else:
        with pytest.raises(mw.UsageError, match="JAX has only the text model"):
            opened(tmp_path / "adapter", {"framework": "jax"})
        pretrained.export_merged(tmp_path / "merged")
        row = row_with_image(base.config)
        assert_close(*(model(**row).logits.detach() for model in (stock(tmp_path / "merged"), theirs)), 1e-4)


@pytest.mark.slow
def test_an_adapter_with_the_names_of_transformers_4_opens(saved, tmp_path):
    pretrained = opened(saved("llava"), {"lora.rank": 2})
    wanted = our_loss(perturbed(pretrained.load()))
    pretrained.save(tmp_path / "adapter")
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    older = {key.replace(".model.language_model.", ".language_model.model."): x for key, x in load_file(path).items()}
    save_file(older, path)
    assert our_loss(opened(tmp_path / "adapter").load()) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "inkling_mm_model", "ernie4_5_vl_moe"])
def test_experts_that_the_files_transpose_interleave_or_mix_are_written_back_so(family, tmp_path):
    folder = tiny_wrappers.save(tmp_path / "in", family)
    stored = load_file(folder / "model.safetensors")
    if family == "qwen3_vl_moe":  # As they are published, which is not how transformers saves them.
        stored = {name: x.mT.contiguous() if "gate_up_proj" in name else x for name, x in stored.items()}
        save_file(stored, folder / "model.safetensors")
    pretrained = opened(folder)
    model = pretrained.load()
    assert_close(*(each(input_ids=INPUT_IDS).logits.detach() for each in (model, stock(folder))), 1e-4)
    perturbed(model)
    pretrained.save(tmp_path / "out")
    assert_close(*(each(input_ids=INPUT_IDS).logits.detach() for each in (model, stock(tmp_path / "out"))), 1e-4)
    written = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: x.shape for name, x in written.items()} == {name: x.shape for name, x in stored.items()}


@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("gemma3", "all"),
        ("qwen3_vl", "projector"),
        slow("llava", "frozen"),
        slow("llava", "all"),
        slow("qwen3_vl", "all"),
    ],
)
def test_an_adapter_trains_on_images_as_in_peft(family, vision, saved, tmp_path):
    pretrained = opened(saved(family), {"lora.rank": 2, "model.vision": vision})
    model = perturbed(pretrained.load()).train()
    pretrained.save(tmp_path / "adapter")
    keys = load_file(tmp_path / "adapter" / "adapter_model.safetensors").keys()
    of_projector = {key for key in keys if "projector" in key or "merger" in key}
    of_tower = {key for key in keys - of_projector if not is_of_text(key)}
    assert (bool(of_projector), bool(of_tower)) == (vision != "frozen", vision == "all")
    assert not any("lora_" in key for key in of_projector)
    assert all("lora_" in key for key in of_tower)

    theirs = peft.PeftModel.from_pretrained(stock(saved(family)), tmp_path / "adapter", is_trainable=True)
    assert keys == peft.get_peft_model_state_dict(theirs).keys()
    row = row_with_image(model.config)
    got = image_loss(model, row)
    wanted = stock_image_loss(theirs, row)
    assert got.item() == pytest.approx(wanted.item(), rel=1e-5)
    (got + wanted).backward()
    gradients = {
        name.removeprefix("base_model.model.")
        .replace(".modules_to_save.default", "")
        .removesuffix(".default.weight"): p.grad
        for name, p in theirs.named_parameters()
        if p.grad is not None
    }
    ours = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    assert ours.keys() == gradients.keys()
    for name, gradient in gradients.items():
        assert_close(ours[name], gradient, 1e-4, 1e-6, label=name)
    assert our_loss(model) == stock_loss(theirs)  # Text is still packed.

    again = opened(tmp_path / "adapter")
    again.use_images()
    assert image_loss(again.load(), row).item() == pytest.approx(got.item(), rel=1e-6)
    again.export_merged(tmp_path / "merged")
    assert stock_image_loss(stock(tmp_path / "merged"), row).item() == pytest.approx(got.item(), rel=1e-5)


def test_prepare_leaves_the_tower_of_ones_own_model_dense_and_frozen():
    plan = mw.Plan(quant={"targets": ["q_proj"]}, lora={"targets": ["q_proj"]})
    model = mw.prepare(tiny_wrappers.torch_model("llava", **SMALL_IMAGES["llava"]), plan)
    changed = [site.path for site in linear_sites(model) if site.layout.parameters.keys() - {"weight", "bias"}]
    assert changed
    assert all(map(is_of_text, changed))
    assert not model.train().model.vision_tower.training
    assert image_loss(model, row_with_image(model.config)).isfinite()
    with pytest.raises(mw.UsageError, match="only one document"):
        model(**row_with_image(model.config), segment_ids=1 + torch.arange(20)[None] // 10)


def test_a_tower_that_cannot_be_had_is_refused_with_the_reason(saved, tmp_path):
    with pytest.raises(mw.UsageError, match="JAX has only the text model"):
        opened(saved("gemma3"), {"framework": "jax", "model.vision": "frozen"})
    with pytest.raises(mw.UsageError, match='"off" leaves out'):
        opened(saved("gemma3"), {"model.vision": "off"}).use_images()
    with pytest.raises(mw.UsageError, match="this model has none"):
        opened(tiny.save(tmp_path, "llama")).use_images()
    with pytest.raises(mw.UsageError, match=r"lora\.targets names none of its layers"):
        opened(saved("qwen3_vl"), {"model.vision": "all", "lora.targets": ["q_proj"]}).outline(has_bf16=False)


@pytest.mark.slow
@pytest.mark.usefixtures("forked_workers")
@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_ranks_agree_with_one_device_when_only_some_have_an_image(family, saved):
    model = {"name": saved(family)}
    plan = mw.Plan(framework="torch", device="cpu", model=model, precision={"name": "32-true"}, executor={"workers": 2})
    mw.launch(wrappers_on_meshes.compare, plan)
