"""A tiny random model of each family that both frameworks have, with settings away from the defaults."""

import copy
from dataclasses import dataclass, field

import jax
import numpy as np
import torch
import transformers
from flax import nnx

import tiny
import tiny_wrappers


@dataclass(frozen=True)
class Family:
    """`changes` are keys of the text model's config. A wrapper's `model_type` is its own."""

    title: str
    model_type: str
    changes: dict = field(default_factory=dict)
    is_wrapper: bool = False

    @property
    def has_experts(self):
        return any(self.changes.get(key) for key in ("num_experts", "num_local_experts"))

    def model(self):
        changes = copy.deepcopy(self.changes)
        if self.is_wrapper:
            model = tiny_wrappers.torch_model(self.model_type, text=changes)
        else:
            model = tiny.torch_model(self.model_type, **changes)
        with torch.no_grad():
            for name, value in model.state_dict().items():
                if name.endswith(("_proj_bias", "layer_scalar")) or not value.any():
                    value.add_(0.2 * torch.randn_like(value))
                if name.endswith("A_log"):  # At its usual rates a state is gone within a token, and so are mistakes.
                    value.uniform_(-4, 0)
        return model

    def save(self, folder):
        self.model().save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
        return folder

    def stock(self, folder):
        auto = transformers.AutoModelForImageTextToText if self.is_wrapper else transformers.AutoModelForCausalLM
        options = {"attn_implementation": "eager", "experts_implementation": "eager", "output_loading_info": True}
        model, info = auto.from_pretrained(folder, dtype=torch.float32, **options)
        assert not info["missing_keys"]
        return model.eval()


def packed_loss_and_gradients(model, input_ids, segment_ids, targets):
    """Of our model in either framework: the summed loss, and the gradients by their parameters' paths."""
    if not isinstance(model, torch.nn.Module):
        step = nnx.value_and_grad(lambda model: model(input_ids, segment_ids=segment_ids, targets=targets).sum())
        graph, state = nnx.split(model)  # nnx.jit would return a copy of every weight.
        loss, gradients = jax.jit(lambda state: step(nnx.merge(graph, state)))(state)
        return float(loss), {".".join(path): np.asarray(value[...]) for path, value in nnx.to_flat_state(gradients)}
    input_ids, segment_ids, targets = map(torch.asarray, (input_ids, segment_ids, targets))
    loss = model(input_ids=input_ids, segment_ids=segment_ids, targets=targets).sum()
    loss.backward()
    return loss.item(), {path: value.grad.numpy() for path, value in model.named_parameters() if value.requires_grad}


def loss_of_each_document_alone(stock, documents):
    documents = list(map(torch.asarray, documents))
    logits = torch.cat([stock(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in documents])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in documents]), reduction="sum")


def _layers(*types):
    return {"num_hidden_layers": len(types), "layer_types": list(types)}


def _rope(kind="default", theta=100.0, **keys):
    return {"rope_type": kind, "rope_theta": theta, **keys}


SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
_YARN = {"factor": 16.0, "original_max_position_embeddings": 16}
_GEMMA3 = _layers(SLIDING, FULL, SLIDING) | {
    "sliding_window": 6,
    "query_pre_attn_scalar": 9,
    "rope_parameters": {SLIDING: _rope(theta=10.0), FULL: _rope("linear", 1000.0, factor=2.0)},
}
_GEMMA4 = _layers(SLIDING, FULL, SLIDING, FULL) | {
    "sliding_window": 6,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": tiny.VOCAB,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 3.0,
    "per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}},
    # Its scores have no scale, so the usual large weights would make attention a choice of one key.
    "initializer_range": 0.1,
}
_GEMMA4_MOE = _layers(SLIDING, FULL) | {
    "sliding_window": 6,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "per_layer_config": {1: {"head_dim": 32, "num_key_value_heads": 4}},
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
_QWEN3_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN3_5 = _layers(LINEAR, LINEAR, FULL) | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_conv_kernel_dim": 3,
    "rope_parameters": _rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
}
_QWEN3_5_MOE = _QWEN3_5 | _QWEN3_MOE | {"shared_expert_intermediate_size": 32}
_MINISTRAL3 = {"rope_parameters": _rope("yarn", **_YARN, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5)}
_GRANITE = {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "attention_multiplier": 0.3, "residual_multiplier": 0.7}
_GRANITE4 = _layers("attention", "attention") | {
    "num_local_experts": 0,
    "shared_intermediate_size": 48,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
}
_LONGROPE = {"short_factor": [1.0, 1.5, 2.0, 2.5], "long_factor": [2.0, 3.0, 4.0, 5.0], "partial_rotary_factor": 0.5}
_LFM2 = _layers("conv", "conv", FULL) | {"conv_bias": True, "block_multiple_of": 32}
_TWO_LAYERS = {"num_hidden_layers": 2}
_TWO_FULL = _layers(FULL, FULL)

FAMILIES = {
    "llama": Family("Llama, SmolLM2", "llama", {"attention_bias": True, "mlp_bias": True}),
    "smollm3": Family(
        "SmolLM3", "smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 6}
    ),
    "mistral": Family("Mistral", "mistral"),
    "ministral3": Family("Ministral 3", "ministral3", _MINISTRAL3),
    "mixtral": Family("Mixtral", "mixtral", {"num_local_experts": 4}),
    "qwen2": Family("Qwen2, Qwen2.5", "qwen2", {"max_window_layers": 1}),
    "qwen3": Family("Qwen3", "qwen3"),
    "qwen3_moe": Family("Qwen3-MoE", "qwen3_moe", _QWEN3_MOE | {"mlp_only_layers": [0], "norm_topk_prob": True}),
    "qwen3_5_text": Family("Qwen3.5, text alone", "qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE, text alone", "qwen3_5_moe_text", _QWEN3_5_MOE),
    "gemma2": Family("Gemma 2", "gemma2"),
    "gemma3_text": Family("Gemma 3, text alone", "gemma3_text", _GEMMA3 | {"final_logit_softcapping": 3.0}),
    "gemma4_text": Family("Gemma 4, text alone", "gemma4_text", _GEMMA4),
    "gemma4_moe": Family("Gemma 4 with experts", "gemma4_text", _GEMMA4_MOE),
    "granite": Family("Granite 3", "granite", _GRANITE | {"mlp_bias": True}),
    "granitemoehybrid": Family("Granite 4, dense and with no Mamba", "granitemoehybrid", _GRANITE | _GRANITE4),
    "phi3": Family("Phi-3, Phi-4", "phi3", {"rope_parameters": _rope("longrope", **_LONGROPE, factor=4.0)}),
    "olmo2": Family("OLMo 2", "olmo2"),
    "olmo3": Family(
        "OLMo 3",
        "olmo3",
        _layers(SLIDING, FULL)
        | {"sliding_window": 6, "rope_parameters": {SLIDING: _rope(), FULL: _rope("yarn", **_YARN)}},
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        {
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 6,
            "swiglu_limit": 1.5,
            "rope_parameters": _rope("yarn", **_YARN, truncate=False),
        },
    ),
    "lfm2": Family("LFM2", "lfm2", _LFM2),
    "gpt2": Family("GPT-2", "gpt2"),
    "gemma3": Family("Gemma 3", "gemma3", _GEMMA3, is_wrapper=True),
    "gemma4": Family("Gemma 4", "gemma4", _GEMMA4, is_wrapper=True),
    "mistral3": Family(
        "Mistral 3", "mistral3", _TWO_LAYERS | _MINISTRAL3 | {"model_type": "ministral3"}, is_wrapper=True
    ),
    "qwen2_vl": Family("Qwen2-VL", "qwen2_vl", _TWO_FULL, is_wrapper=True),
    "qwen2_5_vl": Family("Qwen2.5-VL", "qwen2_5_vl", _TWO_FULL, is_wrapper=True),
    "qwen3_vl": Family("Qwen3-VL", "qwen3_vl", _TWO_LAYERS, is_wrapper=True),
    "qwen3_vl_moe": Family(
        "Qwen3-VL-MoE",
        "qwen3_vl_moe",
        _TWO_LAYERS | {"num_local_experts": 4, "moe_intermediate_size": 48},
        is_wrapper=True,
    ),
    "qwen3_5": Family("Qwen3.5", "qwen3_5", _QWEN3_5, is_wrapper=True),
    "qwen3_5_moe": Family("Qwen3.5-MoE", "qwen3_5_moe", _QWEN3_5_MOE, is_wrapper=True),
    "lfm2_vl": Family("LFM2-VL", "lfm2_vl", _LFM2, is_wrapper=True),
    "llava": Family("LLaVA", "llava", _TWO_LAYERS, is_wrapper=True),
    "idefics3": Family("Idefics3", "idefics3", _TWO_LAYERS, is_wrapper=True),
    "smolvlm": Family("SmolVLM", "smolvlm", _TWO_LAYERS, is_wrapper=True),
}
