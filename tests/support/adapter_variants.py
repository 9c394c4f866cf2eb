"""The kinds of adapter that peft's users rely on, each as a plan's [lora] and as peft's config."""

from dataclasses import dataclass, field

import numpy as np
import peft
import torch

from families import FAMILIES
from meshwright.modules import backend_of, named_state
from meshwright.runtime.seeds import generator

# Its keys for the same things.
PEFT_KEYS = {
    "rank": "r",
    "alpha": "lora_alpha",
    "targets": "target_modules",
    "dora": "use_dora",
    "init": "init_lora_weights",
    "rank_stabilized": "use_rslora",
    "train_modules": "modules_to_save",
    "train_tokens": "trainable_token_indices",
}


@dataclass(frozen=True)
class Variant:
    """`in_peft` has the keys of peft's config that are not simply those of `keys`."""

    family: str
    keys: dict
    in_peft: dict = field(default_factory=dict)

    @property
    def lora(self):
        return {"rank": 4, "alpha": 6} | self.keys

    def stock(self, folder):
        return FAMILIES[self.family].stock(folder)

    def peft_model(self, folder):
        keys = {PEFT_KEYS.get(key, key): value for key, value in self.lora.items()}
        torch.manual_seed(0)
        return peft.get_peft_model(self.stock(folder), peft.LoraConfig(task_type="CAUSAL_LM", **keys | self.in_peft))


SOME = ["q_proj", "v_proj", "o_proj", "down_proj"]
# Both patterns of ranks match layer 1's q_proj. peft sorts them as it saves, so they are sorted here.
PATTERNS = {
    "rank_pattern": {r"1\.self_attn\..*": 2, "q_proj": 7},
    "alpha_pattern": {"down_proj": 20, "layers.0.self_attn.v_proj": 1},
}
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
TOKENS = [60, 3, 17, 210]

VARIANTS = {
    "dora": Variant("llama", {"dora": True, "targets": SOME}),
    "dora-head-patterns": Variant("qwen3", {"dora": True, "targets": [*SOME, "lm_head"], **PATTERNS}),
    "dora-tied-head": Variant("gemma2", {"dora": True, "targets": ["q_proj", "lm_head"]}),
    "dora-tied-head-rows": Variant("llama", {"dora": True, "targets": ["q_proj", "lm_head"], "train_tokens": TOKENS}),
    "dora-conv1d": Variant("gpt2", {"dora": True, "targets": ["c_attn", "c_proj"]}, {"fan_in_fan_out": True}),
    "dora-hybrid": Variant("qwen3_5_text", {"dora": True, "targets": ["in_proj_qkv", "out_proj", "q_proj"]}),
    "pissa-patterns": Variant("llama", {"init": "pissa", "targets": SOME, "rank_stabilized": True, **PATTERNS}),
    "pissa-dora-head": Variant("qwen3", {"init": "pissa", "dora": True, "targets": ["o_proj", "lm_head"]}),
    "pissa-conv1d": Variant("gpt2", {"init": "pissa", "targets": ["c_attn", "c_fc"]}, {"fan_in_fan_out": True}),
    "head": Variant("granite", {"targets": ["lm_head"]}),
    "tied-head-rows": Variant("gemma2", {"targets": ["v_proj", "lm_head"], "train_tokens": TOKENS}),
    "wrappers-head": Variant(
        "gemma3",
        {"targets": ["q_proj", "lm_head"], "rank_pattern": {"lm_head": 2}},
        {"target_modules": r".*language_model.*q_proj|lm_head"},
    ),
    "rows-by-table": Variant("qwen3", {"targets": SOME, "train_tokens": {"embed_tokens": TOKENS, "lm_head": [9, 60]}}),
    "rows-of-head": Variant("qwen3", {"targets": SOME, "train_tokens": {"lm_head": TOKENS}}),
    "one-layer": Variant(
        "llama",
        {"targets": ["layers.1.self_attn.q_proj", "layers.1.mlp.up_proj"]},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1]},
    ),
    "fused-experts": Variant(
        "gpt_oss",
        {"targets": ["q_proj", "gate_up_proj", "down_proj"], "rank_pattern": {r"1\.mlp\.experts\.down_proj": 2}},
        FUSED,
    ),
    "fused-gate-up": Variant(
        "gemma4_moe", {"targets": ["gate_up_proj"]}, {"target_modules": [], "target_parameters": ["gate_up_proj"]}
    ),
    "fused-down": Variant(
        "qwen3_vl_moe",
        {"targets": ["down_proj"]},
        {"target_modules": [], "target_parameters": ["mlp.experts.down_proj"]},
    ),
}


def disturbed(model):
    """Adds noise to all that trains. It follows each tensor's name, so it is the same in any framework and mesh."""
    backend = backend_of(model)
    state = named_state(model)
    for path, parameter in backend.parameters(model).items():
        if parameter.trainable:
            value = backend.to_numpy(parameter.value).astype(np.float32)
            for piece in state.by_live[path]:
                value[piece.at] += generator(0, piece.name).normal(0, 0.05, value[piece.at].shape)
            backend.fill(model, path, value.__getitem__, backend.device_of(parameter.value))
    return model


@torch.no_grad()
def disturbed_in_peft(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()
