"""Reads adapter_config.json, and opens the tensors that it describes."""

from dataclasses import replace
from typing import Any

from meshwright import UsageError
from meshwright.errors import listing
from meshwright.options import validate
from meshwright_layers.hf.files.adapter_experts import out_of_wrappers, parted
from meshwright_layers.hf.files.adapter_patterns import doubled
from meshwright_layers.hf.files.adapter_pissa import with_starts_apart
from meshwright_layers.hf.files.adapter_tensors import ADAPTER_CONFIG, ADAPTER_WEIGHTS, AdapterTensors, Size
from meshwright_layers.hf.files.source import Source
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora.parts import LORA_A, split_name

# Keys of PEFT's config that we read, or that do not change what a saved adapter computes. Any
# other that is set stands for a variant that we would get wrong.
_SUPPORTED_KEYS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "lora_dropout"),
    *("use_rslora", "target_modules", "exclude_modules", "modules_to_save", "layers_to_transform", "layers_pattern"),
    *("fan_in_fan_out", "inference_mode", "auto_mapping", "peft_version", "megatron_core", "qalora_group_size"),
    *("ensure_weight_tying", "trainable_token_indices", "target_parameters", "rank_pattern", "alpha_pattern"),
    "use_dora",
}
_SUPPORTED_VALUES = {"bias": ("none",), "init_lora_weights": (True, "gaussian", "orthogonal", "pissa")}


def read_options(source: Source, config: dict[str, Any], record: dict[str, Any]) -> LoraOptions:
    """The keys of [lora] that an adapter's config and its meshwright.json have."""
    _check_variant(source, config)
    values = {
        "rank": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "rank_pattern": config.get("rank_pattern") or {},
        "alpha_pattern": config.get("alpha_pattern") or {},
        "rank_stabilized": bool(config.get("use_rslora")),
        "dropout": record.get("dropout", config.get("lora_dropout") or 0.0),
        "dora": bool(config.get("use_dora")),
        "init": record.get("init") or ("pissa" if config.get("init_lora_weights") == "pissa" else "random"),
    }
    try:
        options = validate(LoraOptions, values, "lora")
    except UsageError as error:
        raise UsageError(f"The {ADAPTER_CONFIG} of {source.name} cannot be used. Restore it.\n{error}") from None
    return doubled(options, -1) if record.get("init") else options


def open_tensors(
    source: Source, config: dict[str, Any], record: dict[str, Any], options: LoraOptions
) -> AdapterTensors:
    """An adapter's tensors, with stacks for fused experts, and with the start apart if we saved it from PiSSA."""
    path = source.fetch(ADAPTER_WEIGHTS)
    if path is None:
        raise UsageError(f"The adapter {source.name} has no {ADAPTER_WEIGHTS}. Save it again as safetensors.")
    tensors = AdapterTensors.open(path, config.get("trainable_token_indices"))
    if embeddings := [name for name in tensors.shapes if ".lora_embedding_" in name]:
        raise UsageError(
            f"The adapter {source.name} changes embeddings ({embeddings[0]}), which does not load here. "
            "Merge it with PEFT."
        )
    has_starts = bool(record.get("init"))
    as_stored = doubled(options) if has_starts else options
    by_name = out_of_wrappers(tensors.by_name, config.get("target_parameters") or (), as_stored.rank_of)
    if record.get("joined_experts"):
        by_name = parted(by_name)
    modules = [module for module, role in map(split_name, by_name) if role == LORA_A]
    if not modules:
        raise UsageError(f"The adapter {source.name} has no LoRA tensors, only: {listing(list(by_name))}.")
    sizes = {module: Size(options.rank_of(module), options.alpha_of(module)) for module in modules}
    return replace(tensors, by_name=with_starts_apart(by_name) if has_starts else by_name, sizes=sizes)


def _check_variant(source: Source, config: dict[str, Any]) -> None:
    if str(config.get("init_lora_weights")).startswith("pissa_niter"):
        raise UsageError(
            f"The adapter {source.name} was trained on what a randomized SVD left of its base, which nobody can make "
            "again. Save it in PEFT with path_initial_model_for_weight_conversion, or if its base is that residual "
            f'model, set "init_lora_weights": true in its {ADAPTER_CONFIG}.'
        )
    unsupported = [
        key
        for key, value in config.items()
        if value and key not in _SUPPORTED_KEYS and value not in _SUPPORTED_VALUES.get(key, ())
    ]
    is_lora = config.get("peft_type") == "LORA"
    if unsupported or not is_lora:
        variant = listing(unsupported) if is_lora else config.get("peft_type")
        raise UsageError(
            f"The adapter {source.name} uses {variant}, and only LoRA, DoRA and PiSSA load here. Merge it with PEFT."
        )
