"""The JAX decoder, against transformers on the same checkpoint."""

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import meshwright as mw
import tiny
from choosing import slow
from meshwright.modules import named_state
from meshwright.testing import assert_close
from meshwright_layers import Pretrained

INPUT_IDS, SEGMENT_IDS, TARGETS = (np.int32(x) for x in tiny.packed_rows())
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}


def load(folder, **plan):
    plan["model"] = {"name": folder, **plan.get("model", {})}
    return Pretrained(mw.Plan(framework="jax", **plan)).load()


@nnx.jit
@nnx.value_and_grad
def loss_and_gradients(model):
    return model(INPUT_IDS, segment_ids=SEGMENT_IDS, targets=TARGETS).sum()


@pytest.mark.parametrize(
    ("family", "changes", "remat"),
    [
        ("llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 100.0, **LLAMA3}}, "none"),
        slow(
            "llama",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}, "mlp_bias": True},
            "full",
        ),
        ("mistral", {"head_dim": 8}, "none"),
        ("qwen2", {"num_hidden_layers": 3, "max_window_layers": 1, "pad_token_id": int(INPUT_IDS[0, 2])}, "dots"),
        ("qwen3", {}, "none"),
        ("gemma2", {"num_hidden_layers": 5}, "dots_no_batch"),
        ("mixtral", {"sliding_window": 9}, "dots"),
        ("gpt2", {}, "full"),
    ],
)
def test_loss_and_gradients_equal_transformers(tmp_path, family, changes, remat):
    stock = tiny.torch_model(family, **changes)
    model = load(tiny.save(tmp_path, family, **changes), model={"remat": remat})
    wanted = tiny.summed_loss(stock, INPUT_IDS, SEGMENT_IDS)[0]
    wanted.backward()
    loss, gradients = loss_and_gradients(model)
    assert float(loss) == pytest.approx(wanted.item(), rel=1e-5)
    by_path = {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(gradients)}
    gradient_norm = torch.cat([parameter.grad.flatten() for parameter in stock.parameters()]).norm().item()
    for name, parameter in stock.named_parameters():
        if family == "mixtral" and ".mlp." in name:  # test_experts.py relates those.
            continue
        got = named_state(model).to_checkpoint(name, lambda path, at: by_path[path][at])
        assert_close(got, parameter.grad, 1e-4, 1e-7 * gradient_norm, label=name)
    assert_close(jax.jit(model.__call__)(INPUT_IDS), stock(torch.asarray(INPUT_IDS).long()).logits.detach(), 1e-5)


@pytest.mark.parametrize("family", [slow("llama"), "gemma2"])
def test_the_program_does_not_grow_with_depth_and_remat_saves_memory(tmp_path, family):
    def lowered(depth, remat):
        model = load(tiny.save(tmp_path / f"{depth}{remat}", family, num_hidden_layers=depth), model={"remat": remat})
        graph, state, rest = nnx.split(model, nnx.Param, ...)

        def loss(state, ids):
            return nnx.merge(graph, state, rest)(ids, targets=ids).sum()

        return jax.jit(jax.grad(loss)).lower(state, np.tile(INPUT_IDS, (4, 3)))

    shallow = lowered(4, "none")
    deep = lowered(12, "none")
    checkpointed = lowered(12, "full")
    assert shallow.as_text().count("\n") == deep.as_text().count("\n")
    with_remat, without_remat = (x.compile().memory_analysis().temp_size_in_bytes for x in (checkpointed, deep))
    assert with_remat < 0.5 * without_remat


@pytest.mark.parametrize(
    ("family", "plan"),
    [("llama", {"model": {"dropout": 0.3}}), ("gpt2", {"model": {"dropout": 0.3}, "lora": {"dropout": 0.1}})],
)
def test_dropout_differs_between_calls_and_is_off_in_evaluation(tmp_path, family, plan):
    model = load(tiny.save(tmp_path, family), **plan)
    model.train()
    assert loss_and_gradients(model)[0] != loss_and_gradients(model)[0]
    model.eval()
    wanted = tiny.summed_loss(tiny.torch_model(family), INPUT_IDS, SEGMENT_IDS)[0].item()
    assert float(loss_and_gradients(model)[0]) == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "plan", "words"),
    [
        ("bloom", {}, {}, "does not have the bloom family.*--framework torch"),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention"], "mamba_n_heads": 8}, {}, "layer type = 'mamba'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
    ],
)
def test_what_it_lacks_is_refused_without_weights(tmp_path, family, changes, plan, words):
    tiny.config(family, **changes).save_pretrained(tmp_path)
    with pytest.raises(mw.UsageError, match=words):
        load(tmp_path, **plan)
