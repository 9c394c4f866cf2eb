"""Loading and saving, against transformers and peft."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers

import meshwright as mw
import tiny
from meshwright.modules import backend_of
from meshwright.testing import assert_close
from meshwright_layers import Pretrained
from meshwright_layers.hf.files.tensors import write_weights

INPUT_IDS = tiny.packed_rows()[0]
BOTH_FRAMEWORKS = pytest.mark.parametrize("framework", ["torch", "jax"])


def opened(folder, framework="torch", **plan):
    return Pretrained(mw.Plan(framework=framework, model={"name": folder}, **plan))


def logits(model):
    backend = backend_of(model)
    model.eval()
    output = model(torch.asarray(INPUT_IDS)).logits if backend.NAME == "torch" else model(np.int32(INPUT_IDS))
    return backend.to_numpy(output)


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def load_perturbed(pretrained):
    """Load the model, and add noise to every trainable parameter."""
    model = pretrained.load()
    backend = backend_of(model)
    rng = np.random.default_rng(0)
    for path, parameter in backend.parameters(model).items():
        if parameter.trainable:
            value = backend.to_numpy(parameter.value) + np.float32(0.05 * rng.standard_normal(parameter.value.shape))
            backend.assign(model, path, backend.from_numpy(value, pretrained.device))
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("family", "framework"),
    [
        *((family, "torch") for family in ("llama", "gpt2", "gpt_neox", "mixtral", "bloom", "hrm_text")),
        ("llama", "jax"),
        ("gpt2", "jax"),
    ],
)
def test_a_model_loads_and_saves_under_the_checkpoints_own_names(tmp_path, family, framework):
    tiny.torch_model(family).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="60KB")
    assert_close(
        logits(opened(tmp_path / "in", framework).load()),
        logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)),
        1e-4,
    )
    pretrained = opened(tmp_path / "in", framework)
    model = load_perturbed(pretrained)
    pretrained.save(tmp_path / "out")
    assert_close(logits(in_transformers(tmp_path / "out")), logits(model), 1e-4)
    index = json.loads((tmp_path / "in/model.safetensors.index.json").read_text())
    assert safetensors.torch.load_file(tmp_path / "out/model.safetensors").keys() == index["weight_map"].keys()
    original, saved = (json.loads((tmp_path / name / "config.json").read_text()) for name in ("in", "out"))
    assert saved == original | {"dtype": "float32"}


@BOTH_FRAMEWORKS
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gpt2", {"rank": 3, "alpha": 5, "rank_stabilized": True, "train_modules": ["ln_f", "lm_head"]}),
        ("llama", {"targets": ["q_proj", "down_proj"], "train_modules": ["embed_tokens", "up_proj"]}),
        ("qwen3", {"targets": ["lm_head", "v_proj"], "dropout": 0.1}),
    ],
)
def test_an_adapter_is_the_same_in_peft_here_and_merged(tmp_path, family, lora, framework):
    base = tiny.save(tmp_path / "base", family)
    pretrained = opened(base, framework, lora=lora)
    wanted = logits(load_perturbed(pretrained))
    pretrained.save(tmp_path / "adapter")
    assert np.abs(wanted - logits(in_transformers(base))).max() > 0.5
    assert_close(logits(peft.PeftModel.from_pretrained(in_transformers(base), tmp_path / "adapter")), wanted, 1e-5)
    other = {"torch": "jax", "jax": "torch"}[framework]
    assert_close(logits(opened(tmp_path / "adapter", other).load()), wanted, 1e-5)
    opened(tmp_path / "adapter", framework).export_merged(tmp_path / "merged")
    assert_close(logits(in_transformers(tmp_path / "merged")), wanted, 1e-5)
    for name in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ):
        assert (tmp_path / "merged" / name).read_bytes() == (base / name).read_bytes()


@pytest.fixture
def adapter(tmp_path):
    """The folder of an adapter that peft itself made, and its logits there."""
    config = peft.LoraConfig(r=3, lora_alpha=7, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(in_transformers(tiny.save(tmp_path / "base", "llama")), config)
    model.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", logits(model)


@BOTH_FRAMEWORKS
def test_pefts_own_adapter_loads(adapter, framework):
    folder, wanted = adapter
    model = opened(folder, framework, lora={"rank": 3, "targets": "q_proj,up_proj"}).load()
    assert_close(logits(model), wanted, 1e-5)


def test_the_plan_that_made_an_adapter_opens_it_whatever_its_patterns(tmp_path):
    lora = {"targets": ["self_attn.*_proj"], "train_modules": ["*_layernorm"]}
    pretrained = opened(tiny.save(tmp_path / "base", "llama"), lora=lora)
    pretrained.load()
    pretrained.save(tmp_path / "adapter")
    assert len(opened(tmp_path / "adapter", lora=lora).plan.lora.targets) == 4 * pretrained.config.num_hidden_layers
    with pytest.raises(mw.UsageError, match="not what it was made with"):
        opened(tmp_path / "adapter", lora={"targets": ["q_*"]})


@BOTH_FRAMEWORKS
def test_an_adapter_that_does_not_fit_is_refused(adapter, framework, tmp_path):
    folder, _ = adapter
    for lora in ({"rank": 4}, {"targets": ["q_proj"]}):
        with pytest.raises(mw.UsageError, match="not what it was made with"):
            opened(folder, framework, lora=lora)
    edit_json(folder / "adapter_config.json", r=5)
    with pytest.raises(mw.UsageError, match="Check its base model"):
        opened(folder, framework).load()
    edit_json(folder / "adapter_config.json", base_model_name_or_path=str(tiny.save(tmp_path / "other", "gpt2")))
    with pytest.raises(mw.UsageError, match=r"match nothing.*layers\.0\.mlp\.up_proj\.lora_A"):
        opened(folder, framework)
    edit_json(folder / "adapter_config.json", use_qalora=True)
    with pytest.raises(mw.UsageError, match="uses use_qalora"):
        opened(folder, framework)


@BOTH_FRAMEWORKS
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "lack weights for .*up"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(3)}), r"model\.norm\.weight has shape"),
        (lambda tensors: tensors.update({"model.layers.1.mlp.up_proj.weight": torch.ones(1, 64)}), "shape"),
        (lambda tensors: tensors.update({"lm_head.weight": torch.ones(tiny.VOCAB, 64)}), "tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, framework, damage, message):
    file = tiny.save(tmp_path, "llama") / "model.safetensors"
    tensors = {name: value.clone() for name, value in safetensors.torch.load_file(file).items()}
    damage(tensors)
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(mw.UsageError, match=message):
        opened(tmp_path, framework).load()


def test_damaged_and_pickled_weights_are_refused(tmp_path):
    file = tiny.save(tmp_path, "llama") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(mw.UsageError, match="not a whole safetensors file"):
        opened(tmp_path).load()
    file.rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(mw.UsageError, match="never from pickles"):
        opened(tmp_path).load()


def test_an_encoder_is_refused(tmp_path):
    tiny.config("bert").save_pretrained(tmp_path)
    with pytest.raises(mw.UsageError, match="sees later ones"):
        opened(tmp_path).load()


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tiny.save(tmp_path / "model", "llama")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    edit_json(
        folder / "config.json",
        model_type="own",
        auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"},
    )
    with pytest.raises(mw.UsageError, match="trust_remote_code"):
        opened(folder)
    model = Pretrained(mw.Plan(model={"name": folder, "trust_remote_code": True})).load()
    assert_close(logits(model), logits(tiny.torch_model("llama")), 1e-5)


def test_an_export_is_whole_or_absent_and_overwrites_nothing(tmp_path, monkeypatch):
    pretrained = opened(tiny.save(tmp_path / "base", "llama"))
    with pytest.raises(mw.UsageError, match="already exists"):
        pretrained.export_merged(tmp_path / "base")

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("meshwright_layers.hf.files.tensors.write_tensors", full_disk)
    with pytest.raises(mw.MeshwrightError, match="No space left"):
        pretrained.export_merged(tmp_path / "merged")
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def test_sharded_output_of_strided_arrays_loads_in_transformers(tmp_path):
    model = tiny.torch_model("qwen3")
    model.config.save_pretrained(tmp_path)
    tensors = {name: np.asfortranarray(value.numpy()) for name, value in model.state_dict().items()}
    write_weights(tmp_path, {name: (x.shape, x.dtype) for name, x in tensors.items()}, tensors.get, shard_bytes=100_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert np.array_equal(logits(in_transformers(tmp_path)), logits(model))


def test_save_pretrained_of_a_prepared_model_writes_an_adapter(tmp_path):
    model = mw.prepare(in_transformers(tiny.save(tmp_path / "base", "llama")), mw.Plan(lora={}))
    torch.nn.init.normal_(model.model.layers[0].mlp.up_proj.lora_B, std=0.1)
    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert_close(logits(reloaded), logits(model), 1e-5)
    with pytest.raises(mw.UsageError, match="has a PEFT adapter"):
        mw.prepare(reloaded, mw.Plan(lora={}))


def test_an_adapter_knows_when_its_local_base_has_changed_or_gone(tmp_path):
    base = tmp_path / "base"
    tiny.torch_model("llama").bfloat16().save_pretrained(base)
    pretrained = opened(base, lora={})
    pretrained.load()
    pretrained.save(tmp_path / "adapter")
    tiny.save(base, "llama", initializer_range=0.1)
    with pytest.raises(mw.UsageError, match="have changed since"):
        opened(tmp_path / "adapter").load()
    base.rename(tmp_path / "moved")
    with pytest.raises(mw.UsageError, match=r"is gone.*adapter_config\.json"):
        opened(tmp_path / "adapter")


def test_a_loaded_model_is_ready_to_generate(tmp_path):
    edit_json(tiny.save(tmp_path, "llama") / "generation_config.json", eos_token_id=[1, 3])
    model = opened(tmp_path).load()
    assert not model.training
    assert model.generation_config.eos_token_id == [1, 3]


def test_weights_that_are_not_finite_are_not_written(tmp_path):
    huge = tiny.torch_model("llama")
    torch.nn.init.constant_(huge.model.norm.weight, 1e5)
    huge.save_pretrained(tmp_path / "huge")
    with pytest.raises(mw.UsageError, match="too large for float16"):
        opened(tmp_path / "huge").export_merged(tmp_path / "a", dtype="float16")
    pretrained = opened(tiny.save(tmp_path / "base", "llama"), lora={})
    torch.nn.init.constant_(pretrained.load().model.layers[0].mlp.up_proj.lora_B, torch.nan)
    with pytest.raises(mw.MeshwrightError, match=r"up_proj\.lora_B\.weight is not finite"):
        pretrained.save(tmp_path / "b")
