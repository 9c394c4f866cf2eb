"""Tiny hybrids whose recurrent states last long enough to show a missed boundary."""

import torch

import tiny

_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "linear_conv_kernel_dim": 3,
}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
SETTINGS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _EXPERTS | _SHARED_EXPERT,
    "qwen3_next": _DELTA_NET | _EXPERTS | _SHARED_EXPERT,
    "olmo_hybrid": _DELTA_NET,
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS | _EXPERTS | {"num_dense_layers": 1},
}


def torch_model(family, **changes):
    model = tiny.torch_model(family, **SETTINGS[family] | changes)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-4, -2)
    return model


def save(folder, family, **changes):
    torch_model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
