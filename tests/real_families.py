"""Published checkpoints of the families, against transformers and peft. It fetches 8 GB and needs 21 GB of memory."""

import gc
import os
from functools import partial

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from torch.utils.checkpoint import checkpoint

import meshwright as mw
import sharded
from families import loss_of_each_document_alone, packed_loss_and_gradients
from meshwright.modules import backend_of
from meshwright.testing import assert_close
from meshwright_layers import generate

MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolVLM-256M-Instruct": transformers.AutoModelForImageTextToText,
    "ibm-granite/granite-4.0-350m": transformers.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM3-3B": transformers.AutoModelForCausalLM,
}
TEXTS = ["The ferry leaves the harbour at seven, unless the fog is too thick.", "Two, three, five, seven, eleven,"]
NEW_TOKENS = 8
# YNNPACK's matmuls round more than Eigen's, which moves two gradients beside SmolVLM's massive activations by 2e-4.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_experimental_ynn_fusion_type="


def packed_row(documents):
    input_ids = np.concatenate(documents)[None]
    segment_ids = np.repeat([1, 2], list(map(len, documents)))[None]
    targets = np.concatenate([[*ids[1:], -100] for ids in documents])[None]
    return input_ids, segment_ids, targets


def run_ours(plan, folder):
    """Saves an adapter, and its gradients as another. Returns the documents, their loss and what follows them."""
    pretrained = sharded.load(plan, std=0.005)
    documents = pretrained.tokenizer(TEXTS)["input_ids"]
    loss, gradients = packed_loss_and_gradients(pretrained.model, *packed_row(documents))
    answers = generate(pretrained, documents, max_new_tokens=NEW_TOKENS, ignore_eos=True)
    pretrained.save(folder / "adapter")
    for path, gradient in gradients.items():
        backend_of(pretrained.model).fill(pretrained.model, path, gradient.__getitem__, pretrained.device)
    pretrained.save(folder / "gradients")
    return documents, loss, [answer.tokens for answer in answers]


def stock_in_f64(name, adapter):
    """In f32, transformers' own gradients are off by more than 1e-4. Matrices are widened one at a time, to fit."""

    def widened(layer, x):
        return torch.nn.functional.linear(x, layer.weight.double(), layer.bias)

    base = MODELS[name].from_pretrained(name, dtype=torch.float32)
    frozen = [layer for layer in base.modules() if isinstance(layer, torch.nn.Linear)]
    for layer in frozen:
        layer.forward = partial(checkpoint, widened, layer, use_reentrant=False)
    base.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.double())
    stock = peft.PeftModel.from_pretrained(base, adapter, is_trainable=True).eval()
    for parameter in stock.parameters():
        if parameter.requires_grad or parameter.ndim == 1:
            parameter.data = parameter.data.double()
    return stock


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", MODELS)
def test_loss_gradients_and_greedy_tokens(tmp_path, name, framework):
    gc.collect()
    plan = mw.Plan(framework=framework, model={"name": name}, precision={"name": "32-true"}, lora={"rank": 4})
    documents, loss, answers = run_ours(plan, tmp_path)
    gc.collect()

    stock = stock_in_f64(name, tmp_path / "adapter")
    wanted_loss = loss_of_each_document_alone(stock, documents)
    assert loss == pytest.approx(wanted_loss.item(), rel=1e-5)

    wanted_loss.backward()
    wanted = {key.replace(".default", ""): value.grad for key, value in stock.named_parameters() if value.requires_grad}
    found = load_file(tmp_path / "gradients/adapter_model.safetensors")
    assert found.keys() == wanted.keys()
    for key, gradient in wanted.items():
        assert_close(found[key], gradient.numpy(), 1e-4, label=key)

    for prompt, answer in zip(documents, answers, strict=True):
        with torch.no_grad():
            logits = stock(input_ids=torch.tensor([[*prompt, *answer[:-1]]]), use_cache=False).logits
        assert answer == tuple(logits[0, -NEW_TOKENS:].argmax(-1).tolist())
