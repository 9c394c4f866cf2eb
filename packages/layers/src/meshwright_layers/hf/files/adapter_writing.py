"""Writes a LoRA adapter in PEFT's format, with `meshwright.json` beside it to say how the base was quantized."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.modules import LABELS, LinearSite, Module, backend_of, linear_sites, named_state, submodule
from meshwright_layers.hf.files.adapter_tensors import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    TOKEN_ROWS_SUFFIX,
    fully_trained_modules,
    trained_tensors,
)
from meshwright_layers.hf.files.record import write_record
from meshwright_layers.hf.files.source import write_json
from meshwright_layers.hf.files.tensors import as_finite, write_tensors
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.keys import DESCRIBED, LORA, SCORING_PAD_ID
from meshwright_layers.options import LoraOptions
from meshwright_layers.transforms.lora import LORA_A, LORA_B, has_adapter, tied_names
from meshwright_layers.transforms.lora.tokens import row_paths


def write_adapter(
    model: Module,
    quantizer: Quantizer | None,
    folder: Path,
    read: Reader,
    *,
    base: str | None,
    commit: str | None = None,
    fingerprint: str | None = None,
) -> None:
    """Write the adapter's weights, its config and meshwright.json.

    Args:
        model: A model that `prepare` gave an adapter.
        quantizer: How its base is quantized.
        folder: A folder that exists.
        read: Reads the trainable parameters.
        base: The base's name or folder.
        commit: The base's commit on the Hub.
        fingerprint: The fingerprint of the base's weights, if it is a folder.
    """
    _write_weights(model, folder / ADAPTER_WEIGHTS, read)
    config = _peft_config(model, base, commit)
    write_json(folder / ADAPTER_CONFIG, config)
    entries: dict[str, Any] = {"base_fingerprint": fingerprint}
    if changes := DESCRIBED.get(model):
        entries["model"] = json.loads(changes)
    if labels := LABELS.own(model):
        entries["scorer"] = {"labels": list(labels), "pad_token_id": SCORING_PAD_ID.get(model)}
    dropout = LORA.of(model).dropout
    if config["lora_dropout"] != dropout:
        entries["dropout"] = dropout
    write_record(folder, quantizer, **entries)


def _write_weights(model: Module, file: Path, read: Reader) -> None:
    state = named_state(model)
    parameters = backend_of(model).parameters(model)
    first_names = tied_names(model)
    token_rows = {table.name + TOKEN_ROWS_SUFFIX: path for path, table in row_paths(model).items()}
    shapes = {name: tuple(parameters[path].value.shape) for name, path in token_rows.items()}
    for name, place in trained_tensors(model).items():
        shape = tuple(parameters[place.path].value.shape[len(place.at) :])
        is_transposed = state.by_name[first_names.get(name, name)][0].transposed
        shapes[name] = shape[::-1] if is_transposed else shape

    def value_of(key: str) -> Array:
        name = key.removeprefix(PEFT_PREFIX)
        if name in token_rows:
            return as_finite(name, read(token_rows[name], ()), "float32")
        return as_finite(name, state.to_checkpoint(first_names.get(name, name), read), "float32")

    specs = {PEFT_PREFIX + name: (shape, np.dtype(np.float32)) for name, shape in shapes.items()}
    write_tensors(file, specs, value_of)


def _peft_config(model: Module, base: str | None, commit: str | None) -> dict[str, Any]:
    lora = LORA.of(model)
    alpha = lora.effective_alpha
    adapted = [site for site in linear_sites(model) if has_adapter(site)]
    stored_pieces = model.state_map().pieces if hasattr(model, "state_map") else ()
    is_in_out = any(site.layout.transposed for site in adapted) or any(piece.transposed for piece in stored_pieces)
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": base,
        "revision": commit,
        "r": lora.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": lora.dropout,
        "use_rslora": lora.rank_stabilized,
        "target_modules": _target_modules(model, adapted),
        "modules_to_save": fully_trained_modules(trained_tensors(model)) or None,
        "fan_in_fan_out": is_in_out,
        "bias": "none",
        "inference_mode": True,
    }
    if tables := row_paths(model).values():
        config["trainable_token_indices"] = {table.name: list(lora.train_tokens) for table in tables}
    return config | _experts_config(model, lora, adapted)


def _task_type(model: Module) -> str | None:
    if LABELS.own(model) is not None:
        return "SEQ_CLS"
    return "CAUSAL_LM" if hasattr(model, "get_input_embeddings") else None


def _target_modules(model: Module, adapted: list[LinearSite]) -> list[str]:
    """Names such as q_proj, which all readers know, if they select the same modules. Otherwise the full names."""
    targets = {name for site in adapted for name in site.names}
    short_names = {name.rpartition(".")[2] for name in targets}
    selected = {name for name in _module_names(model) if name.rpartition(".")[2] in short_names}
    return sorted(short_names if selected == targets else targets)


def _module_names(model: Module) -> set[str]:
    """The names of the base's modules that have weights, and of their ancestors."""
    modules = {name.rpartition(".")[0] for name in named_state(model).by_name if not name.endswith((LORA_A, LORA_B))}
    ancestors = {module.rsplit(".", levels)[0] for module in modules for levels in range(1, module.count(".") + 1)}
    tied_modules = {name.rpartition(".")[0] for name in tied_names(model)}
    return modules | ancestors | tied_modules


def _experts_config(model: Module, lora: LoraOptions, adapted: list[LinearSite]) -> dict[str, Any]:
    """PEFT adapts transformers' fused tensors, and joins the gate's and the up layer's adapters at twice the rank.

    It works that out by itself for some families only. On such tensors it takes no dropout.
    """
    fused_tensors = {_fused_tensor_of(model, site) for site in adapted if site.layout.grouped}
    if not fused_tensors:
        return {}
    alpha = lora.scale * lora.rank
    gate_up_pattern = r".*\.experts\.gate_up_proj"
    config: dict[str, Any] = {
        "target_parameters": sorted(fused_tensors),
        "rank_pattern": {gate_up_pattern: 2 * lora.rank},
        "alpha_pattern": {gate_up_pattern: 2 * alpha},
        "lora_dropout": 0.0,
    }
    if lora.rank_stabilized:
        config |= {"use_rslora": False, "lora_alpha": alpha}
    return config


def _fused_tensor_of(model: Module, site: LinearSite) -> str:
    parent, _, name = site.path.rpartition(".")
    _, _, down = submodule(model, parent).expert_layers()
    return "experts.down_proj" if name == down else "experts.gate_up_proj"
