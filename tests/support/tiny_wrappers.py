"""Tiny random image-text models, made by rule from any family's default config."""

import re

import transformers

import tiny

#: Ids from here on are an image's special tokens, so texts stay below it.
FIRST_IMAGE_ID = 240
_TEXT_SIZES = {
    **tiny.SIZES,
    **dict.fromkeys(["sliding_window", "attention_chunk_size", "window_size"], 20),
    "index_topk": 32,
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "linear_num_key_heads", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "global_head_dim"], 16),
    **dict.fromkeys(["linear_num_value_heads", "num_hidden_layers"], 4),
    "vocab_size_per_layer_input": tiny.VOCAB,
    "num_kv_shared_layers": 0,
}
# For all other keys: by the end of its name, the most that a number may be.
_LIMITS = {
    r"(depth|layers|num_blocks)": 2,
    r"feature_layer": 1,
    r"(heads|experts)": 4,
    r"head_dim": 16,
    r"(hidden_sizes?|intermediate_size|_dims?|width|channels|d_model|_mlp|rank)": 64,
    r"(vocab_size|num_embeddings|codebook_size)": tiny.VOCAB,
}
# What a family's default config leaves unset, and its model needs.
_IMAGE_NAMES = ["<image>", "<|extra_200|>", "<|image start|>", "<|image end|>", "<|image token|>", "IMGIMGAZ"]
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_UNSET_PARTS = {
    **{
        family: {"vocabulary_map": dict(zip(_IMAGE_NAMES, range(260, 266), strict=True))}
        for family in ("chameleon", "emu3")
    },
    **{family: {"vision_config": {}, "audio_config": {}} for family in ("gemma4", "gemma4_unified")},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "hunyuan_vl": {"text_config": {"head_dim": 16, "rope_parameters": _MROPE}},
    "paddleocr_vl": {"text_config": {"rope_parameters": _MROPE}},
    "deepseek_ocr2": {
        "text_config": {"num_hidden_layers": 4, "num_experts_per_tok": 2, "mlp_layer_types": ["dense", *["sparse"] * 3]}
    },
    "step3p7": {"text_config": {"sliding_window": 20}},
    "qwen4_exp": {
        "text_config": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 256}
        | {"indexer_budget": 64, "indexer_compress_ratio": 4}
    },
}
# The language model's keys in which the rules would break a family's own.
_FITTED_TEXT = {
    "cohere_compass": {"logit_scale": 0.5, "rope_parameters": {"full_attention": _MROPE}},
    "glm5_next": {"qk_rope_head_dim": 0},
    "unlimited_ocr": {"num_key_value_heads": 4, "num_experts_per_tok": 2},
}


def _limited(key, value):
    if isinstance(value, list):
        return [_limited(key, item) for item in value]
    limits = [limit for ending, limit in _LIMITS.items() if re.search(f"{ending}$", key)]
    return min(value, limits[0]) if limits and type(value) is int else value


def _shrunken(values, token_ids):
    result = {}
    for key, value in values.items():
        if isinstance(value, dict):
            result[key] = _shrunken(value, token_ids)
        elif re.search(r"token_(id|index)$", str(key)) and type(value) is int and value >= FIRST_IMAGE_ID:
            result[key] = token_ids.setdefault(value, FIRST_IMAGE_ID + len(token_ids))
        else:
            result[key] = _limited(str(key), value)
    _fit_layers(result, values)
    return result


def _fit_layers(values, original):
    """What has an entry for each layer keeps the first few and the last."""
    depth = original.get("num_hidden_layers")
    if type(depth) is not int:
        return
    kept = [*range(values["num_hidden_layers"] - 1), depth - 1]
    for key, value in original.items():
        if isinstance(value, list) and len(value) == depth:
            values[key] = [_limited(key, value[min(layer, depth - 1)]) for layer in kept]
    if by_layer := {int(layer): keys for layer, keys in (original.get("per_layer_config") or {}).items()}:
        values["per_layer_config"] = {
            new: _shrunken(by_layer[old], {}) for new, old in enumerate(kept) if old in by_layer
        }


def _fit_text(values, default, changes):
    sizes = {default.attribute_map.get(key, key): size for key, size in _TEXT_SIZES.items() if size is not None}
    values |= {key: size for key, size in sizes.items() if type(values.get(key)) is int}
    _fit_layers(values, default.to_dict())
    if "kv_lora_rank" in values:  # Latent attention has no groups of heads.
        values["num_key_value_heads"] = values["num_attention_heads"]
        for derived in ("head_dim", "qk_head_dim"):
            values.pop(derived, None)
    rope = values.get("rope_parameters") or {}
    if "mrope_section" in rope or "mrope_section" in getattr(default, "ignore_keys_at_rope_validation", ()):
        pairs = int(8 * rope.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [(pairs + 1) // 3, (pairs + 1) // 3, pairs - 2 * ((pairs + 1) // 3)]
    values |= changes


def config(family, *, text=None, vision=None, **changes):
    """`text` and `vision` change the keys of those parts, and `changes` the wrapper's own."""
    default = transformers.CONFIG_MAPPING[family](**_UNSET_PARTS.get(family, {}))
    values = _shrunken(default.to_dict(), {})
    text_default = default.get_text_config()
    text_keys = (key for key in values if getattr(default, key, None) is text_default)
    _fit_text(values.get(next(text_keys, None), values), text_default, _FITTED_TEXT.get(family, {}) | (text or {}))
    if vision:
        values["vision_config"] |= vision
    return type(default).from_dict(values | changes)


def torch_model(family, **changes):
    """Biases and norms are random too: at their initial 0 and 1 they would hide mistakes."""
    import torch

    torch.manual_seed(0)
    auto = transformers.AutoModelForImageTextToText
    model = auto.from_config(config(family, **changes), attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and (parameter.ndim == 1 or not parameter.any()):
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def save(folder, family, **changes):
    torch_model(family, **changes).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def stock(folder):
    import torch

    auto = transformers.AutoModelForImageTextToText
    model, info = auto.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not info["missing_keys"]
    return model.eval()


#: Towers that make four tokens of a small image.
SMALL_IMAGES = {
    "llava": {"vision": {"image_size": 16, "patch_size": 8}},
    "gemma3": {"vision": {"image_size": 16, "patch_size": 4, "vision_use_head": False}, "mm_tokens_per_image": 4},
    "qwen3_vl": {"vision": {"patch_size": 4, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}},
}


def row_with_image(config, length=20):
    """What the processor of a model from `SMALL_IMAGES` would give for one text with one image."""
    import torch

    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(4, FIRST_IMAGE_ID, (1, length), generator=generator)
    input_ids[:, 3:7] = config.image_token_id
    is_image = (input_ids == config.image_token_id).long()
    if config.model_type == "qwen3_vl":
        patches = torch.randn(16, 3 * 2 * 4 * 4, generator=generator)
        image = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": is_image}
    else:
        image = {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator)}
    return {"input_ids": input_ids, **image} | ({"token_type_ids": is_image} if config.model_type == "gemma3" else {})


def image_loss(model, row):
    """A prepared model's loss on the tokens after the image. The row is padded, as a batch would have it."""
    import torch

    padded = {name: torch.nn.functional.pad(x, (0, 3)) if name.endswith("_ids") else x for name, x in row.items()}
    segment_ids = torch.nn.functional.pad(torch.ones_like(row["input_ids"]), (0, 3))
    targets = torch.nn.functional.pad(row["input_ids"][:, 8:], (7, 4), value=-100)
    return model(**padded, segment_ids=segment_ids, targets=targets).sum()
