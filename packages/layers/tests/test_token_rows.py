"""`lora.train_tokens`, against peft's `trainable_token_indices`."""

import json

import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from torch.utils._python_dispatch import TorchDispatchMode

import meshwright as mw
import tiny
from meshwright.modules import backend_of, named_state
from meshwright.ops._linear_cross_entropy import OP
from meshwright.testing import assert_close
from meshwright_layers import Pretrained, generate
from meshwright_layers.nn.token_rows import losses_with_columns

TOKENS = [9, 3, 200]
INPUT_IDS = np.random.default_rng(0).integers(4, tiny.VOCAB, (2, 12))
INPUT_IDS[:, 2::4] = TOKENS
TARGETS = np.pad(INPUT_IDS[:, 1:], ((0, 0), (0, 1)), constant_values=-100)
TARGETS[0, :3] = -100


def opened(folder, framework="torch", **plan):
    return Pretrained(mw.Plan(framework=framework, model={"name": folder}, **plan))


def in_transformers(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def logits(model):
    backend = backend_of(model)
    model.eval()
    output = model(torch.asarray(INPUT_IDS)).logits if backend.NAME == "torch" else model(np.int32(INPUT_IDS))
    return backend.to_numpy(output)


def perturbed(model):
    backend = backend_of(model)
    rng = np.random.default_rng(0)
    for path, parameter in backend.parameters(model).items():
        if parameter.trainable:
            value = backend.to_numpy(parameter.value) + np.float32(0.1 * rng.standard_normal(parameter.value.shape))
            backend.assign(model, path, backend.from_numpy(value, backend.device_of(parameter.value)))
    return model


def loss_and_gradients(model):
    if isinstance(model, torch.nn.Module):
        loss = model(torch.asarray(INPUT_IDS), targets=torch.asarray(TARGETS)).sum()
        loss.backward()
        return loss.item(), {path: x.grad.numpy() for path, x in model.named_parameters() if x.grad is not None}
    step = nnx.value_and_grad(lambda model: model(np.int32(INPUT_IDS), targets=np.int32(TARGETS)).sum())
    loss, gradients = nnx.jit(step)(model)
    return float(loss), {".".join(path): np.asarray(x[...]) for path, x in nnx.to_flat_state(gradients)}


@pytest.mark.parametrize(
    ("family", "framework", "changes"),
    [
        ("gemma2", "torch", {"pad_token_id": 3}),  # Tied, with scaled embeddings and capped logits.
        ("gemma2", "jax", {"pad_token_id": 3}),
        pytest.param("qwen3", "jax", {}, marks=pytest.mark.slow),
        ("phi", "torch", {}),  # Its head has a bias.
        ("granite", "torch", {}),
    ],
)
def test_the_rows_train_and_are_saved_as_in_peft(tmp_path, family, framework, changes):
    base = tiny.save(tmp_path / "base", family, **changes)
    pretrained = opened(base, framework, lora={"rank": 2, "targets": "v_proj"})
    pretrained.plan = pretrained.plan.replace({"lora.train_tokens": TOKENS})
    assert_close(logits(pretrained.load()), logits(in_transformers(base)), 1e-5)
    model = perturbed(pretrained.model)
    pretrained.save(tmp_path / "adapter")

    peft_model = peft.PeftModel.from_pretrained(in_transformers(base), tmp_path / "adapter", is_trainable=True)
    scores = peft_model(torch.asarray(INPUT_IDS)).logits
    wanted = torch.nn.functional.cross_entropy(scores.flatten(0, 1), torch.asarray(TARGETS).flatten(), reduction="sum")
    wanted.backward()
    loss, gradients = loss_and_gradients(model)
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    ours = [gradient for path, gradient in gradients.items() if "lora_" not in path]
    theirs = [x.grad.numpy() for name, x in peft_model.named_parameters() if "tokens_delta" in name]
    assert len(ours) == (1 if pretrained.config.tie_word_embeddings else 2)
    assert_close(np.stack(ours), np.stack(theirs), 1e-5)
    last = named_state(model).by_name["model.layers.1.self_attn.v_proj.lora_A.weight"][0]
    in_peft = peft_model.base_model.model.model.layers[1].self_attn.v_proj.lora_A.default.weight
    assert_close(gradients[last.live][last.at], in_peft.grad.numpy(), 1e-5)

    assert_close(logits(model), logits(peft_model), 1e-5)
    opened(tmp_path / "adapter").export_merged(tmp_path / "merged")
    assert_close(logits(in_transformers(tmp_path / "merged")), logits(peft_model), 1e-5)
    prompt = torch.asarray(INPUT_IDS[:1])
    answer = peft_model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=6, eos_token_id=None)
    (our_answer,) = generate(pretrained, INPUT_IDS[0].tolist(), max_new_tokens=6, ignore_eos=True)
    assert list(our_answer.tokens) == answer[0, -6:].tolist()


def test_the_loss_stays_chunked_on_a_frozen_head_and_skips_what_has_no_target(tmp_path, monkeypatch):
    model = opened(tiny.save(tmp_path, "llama"), lora={"train_tokens": "9,3"}).load()
    calls = []
    run = type(OP).run

    def recorded_run(op, name, features, x, weight, *others, **options):
        if op is OP:
            calls.append((len(x), weight.requires_grad, options["bias"].requires_grad))
        return run(op, name, features, x, weight, *others, **options)

    monkeypatch.setattr(type(OP), "run", recorded_run)
    loss_and_gradients(model)
    assert calls == [((TARGETS >= 0).sum(), False, False)]
    assert not any(module._forward_hooks for module in model.modules())  # A hook rules out CUDA graphs.


def test_the_rows_add_no_upload_and_no_wait_to_a_step(tmp_path):
    class OpRecorder(TorchDispatchMode):
        def __init__(self):
            super().__init__()
            self.names = []

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.names.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    def waits(**lora):
        model = opened(tmp_path, lora=lora).load()
        loss_and_gradients(model)
        with OpRecorder() as recorder:
            loss_and_gradients(model)
        return [name for name in recorder.names if name in ("lift_fresh", "nonzero", "_local_scalar_dense")]

    tiny.save(tmp_path, "gemma2")
    assert waits(train_tokens=TOKENS) == waits()


@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize(("old", "new"), [(90.0, -5.0), (-5.0, 90.0)])
def test_the_loss_is_right_where_a_replaced_logit_outweighs_all(old, new, softcap):
    weight = torch.tensor([[0.3], [old], [-0.2]])
    targets = torch.tensor([0, 1, -100])
    columns = torch.full((3, 1), new)
    losses = losses_with_columns(torch.ones(3, 1), weight, targets, torch.tensor([1]), columns, softcap=softcap)
    scores = torch.tensor([[0.3, new, -0.2]] * 3).double()
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    assert_close(losses, torch.nn.functional.cross_entropy(scores, targets, reduction="none").float(), 1e-6)


@pytest.mark.parametrize(
    ("family", "framework", "vocab", "options"),
    [
        ("qwen3", "jax", None, {"trainable_token_indices": [200, 3], "lora_dropout": 0.25}),
        ("llama", "torch", 270, {}),
        ("llama", "jax", 270, {"trainable_token_indices": [268, 3]}),
        ("qwen3", "torch", 266, {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_pefts_adapter_loads_with_its_rows_vocabulary_and_dropout(tmp_path, family, framework, vocab, options):
    base = in_transformers(tiny.save(tmp_path / "base", family))
    base.resize_token_embeddings(vocab, mean_resizing=False)
    peft_model = perturbed(peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj"], **options)))
    peft_model.save_pretrained(tmp_path / "adapter")
    pretrained = opened(tmp_path / "adapter", framework)
    pretrained.plan = pretrained.plan.replace({"lora.train_tokens": [9]})
    assert pretrained.plan.lora.dropout == options.get("lora_dropout", 0)
    assert_close(logits(pretrained.load()), logits(peft_model), 1e-5)
    pretrained.save(tmp_path / "again")
    opened(tmp_path / "again").export_merged(tmp_path / "merged")
    assert_close(logits(in_transformers(tmp_path / "merged")), logits(peft_model), 1e-5)


def test_a_head_with_an_adapter_needs_no_rows(tmp_path):
    base = tiny.save(tmp_path / "base", "qwen3")
    pretrained = opened(base, lora={"targets": "lm_head,q_proj", "train_tokens": TOKENS})
    wanted = logits(perturbed(pretrained.load()))
    pretrained.save(tmp_path / "adapter")
    assert_close(logits(peft.PeftModel.from_pretrained(in_transformers(base), tmp_path / "adapter")), wanted, 1e-5)


def test_tokens_that_cannot_train_are_refused(tmp_path):
    with pytest.raises(mw.UsageError, match="needs a language model"):
        mw.prepare(torch.nn.Linear(2, 2), mw.Plan(lora={"train_tokens": [1]}))
    with pytest.raises(mw.UsageError, match="has 267 tokens"):
        mw.prepare(tiny.torch_model("llama"), mw.Plan(lora={"train_tokens": [267]}))
    pretrained = opened(tiny.save(tmp_path, "llama"), lora={})
    pretrained.load()
    with pytest.raises(mw.UsageError, match="prepared already"):
        pretrained.plan = pretrained.plan.replace({"lora.train_tokens": [3]})


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_untrained_rows_are_found_without_the_model(tmp_path, framework):
    folder = tiny.save(tmp_path, "qwen3")
    assert opened(folder, framework).untrained([50, 1, 3, 3]) == (3,)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 3]}))
    assert opened(folder, framework).untrained([50, 1, 3]) == ()
    tensors = {name: x.clone() for name, x in safetensors.torch.load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"][3] = 1.01 * tensors["lm_head.weight"][2]
    tensors["model.embed_tokens.weight"][50] = 1e-20
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    pretrained = opened(folder, framework)
    assert pretrained.untrained([50, 1, 3]) == (50, 3)
    assert "model" not in vars(pretrained)
