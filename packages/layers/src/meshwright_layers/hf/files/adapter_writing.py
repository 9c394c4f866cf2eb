"""Writes a LoRA adapter in PEFT's format, with `meshwright.json` beside it to say how the base was quantized."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright.arrays import Array
from meshwright.interfaces import Quantizer
from meshwright.modules import (
    LABELS,
    LinearSite,
    Module,
    backend_of,
    declared_state_map,
    join,
    linear_sites,
    named_state,
)
from meshwright.modules.selection import with_ancestors
from meshwright_layers.hf.files.adapter_experts import experts_config, in_wrappers, joined, joins_experts
from meshwright_layers.hf.files.adapter_patterns import alpha_patterns, doubled
from meshwright_layers.hf.files.adapter_pissa import as_plain_lora
from meshwright_layers.hf.files.adapter_tensors import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    PEFT_PREFIX,
    TOKEN_ROWS_SUFFIX,
    LazyTensor,
    fully_trained_modules,
    trained_tensors,
)
from meshwright_layers.hf.files.record import write_record
from meshwright_layers.hf.files.source import write_json
from meshwright_layers.hf.files.tensors import as_finite, write_tensors
from meshwright_layers.hf.gathering import Reader
from meshwright_layers.keys import DESCRIBED, LORA, SCORING_PAD_ID
from meshwright_layers.models.towers import TOWERS
from meshwright_layers.transforms.lora.parts import PISSA_A, PISSA_B, has_adapter, is_fused_experts, split_name
from meshwright_layers.transforms.lora.targets import tied_names
from meshwright_layers.transforms.lora.tokens import row_ids, row_paths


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
    options = LORA.of(model)
    if config["lora_dropout"] != options.dropout:
        entries["dropout"] = options.dropout
    if options.is_pissa:
        entries["init"] = options.init
    if isinstance(options.train_tokens, dict):
        entries["tokens_by_table"] = True
    if joins_experts(model):
        entries["joined_experts"] = True
    write_record(folder, quantizer, **entries)


def _write_weights(model: Module, file: Path, read: Reader) -> None:
    tensors = as_plain_lora(_adapter_tensors(model, read))
    tensors = in_wrappers(joined(tensors) if joins_experts(model) else tensors)
    if TOWERS.get(model) is not None and backend_of(model).NAME == "torch":
        tensors = _with_loadable_names(model, tensors)

    def value_of(key: str) -> Array:
        name = key.removeprefix(PEFT_PREFIX)
        return as_finite(name, tensors[name].read(), "float32")

    specs = {PEFT_PREFIX + name: (tensor.shape, np.dtype(np.float32)) for name, tensor in tensors.items()}
    write_tensors(file, specs, value_of)


def _with_loadable_names(model: Module, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """For the few wrappers whose adapters PEFT cannot load under the names that it writes."""
    from meshwright_layers.models.torch.peft_names import loadable_names

    parts = {name: split_name(name) for name in tensors if ".lora_" in name}  # PEFT renames no other tensors.
    modules = loadable_names(model, {module for module, _ in parts.values()})
    names = {name: join(modules.get(module, module), role) for name, (module, role) in parts.items()}
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def _adapter_tensors(model: Module, read: Reader) -> dict[str, LazyTensor]:
    """All that trains, and PiSSA's starts, by name."""
    state = named_state(model)
    parameters = backend_of(model).parameters(model)
    first_names = tied_names(model)
    tensors = {
        table.name + TOKEN_ROWS_SUFFIX: LazyTensor(tuple(parameters[path].value.shape), partial(read, path, ()))
        for path, table in row_paths(model).items()
    }
    starts = [name for name in state.by_name if split_name(name)[1] in (PISSA_A, PISSA_B)]
    for name in (*trained_tensors(model), *starts):
        first_name = first_names.get(name, name)
        piece = state.by_name[first_name][0]
        shape = tuple(parameters[piece.live].value.shape[len(piece.at) :])
        tensors[name] = LazyTensor(
            (*shape[:-2], *shape[-2:][::-1]) if piece.transposed else shape,
            partial(state.to_checkpoint, first_name, read),
        )
    return tensors | {name: tensors[name].then(lambda bits: bits.view(np.float32)) for name in starts}


def _peft_config(model: Module, base: str | None, commit: str | None) -> dict[str, Any]:
    options = LORA.of(model)
    if options.is_pissa:
        options = doubled(options)
    alpha = options.effective_alpha
    adapted = [site for site in linear_sites(model) if has_adapter(site)]
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": base,
        "revision": commit,
        "r": options.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": options.dropout,
        "use_rslora": options.rank_stabilized,
        "target_modules": _target_modules(model, adapted),
        "modules_to_save": fully_trained_modules(trained_tensors(model)) or None,
        "fan_in_fan_out": _is_in_out(model, adapted),
        "bias": "none",
        "inference_mode": True,
    }
    if options.dora:
        config["use_dora"] = True
    if tables := row_paths(model):
        config["trainable_token_indices"] = {table.name: list(row_ids(model, path)) for path, table in tables.items()}
    config |= experts_config(model, options, adapted)
    for key, patterns in (("rank_pattern", options.rank_pattern), ("alpha_pattern", alpha_patterns(options))):
        for pattern, value in patterns.items():
            config.setdefault(key, {}).setdefault(pattern, value)
    return config


def _is_in_out(model: Module, adapted: list[LinearSite]) -> bool:
    """Whether files have the adapted weights as (in, out), as GPT-2's. PEFT asks the experts themselves."""
    pieces = declared_state_map(model).by_live
    return any(
        site.layout.transposed or any(piece.transposed for piece in pieces.get(join(site.path, "weight"), ()))
        for site in adapted
        if not site.layout.grouped
    )


def _task_type(model: Module) -> str | None:
    if LABELS.own(model) is not None:
        return "SEQ_CLS"
    return "CAUSAL_LM" if hasattr(model, "get_input_embeddings") else None


def _target_modules(model: Module, adapted: list[LinearSite]) -> list[str]:
    """Names such as q_proj, which all readers know, if they select the same modules. Otherwise the full names."""
    is_joined = joins_experts(model)
    modules = [site for site in adapted if not (is_fused_experts(model, site) or (site.layout.grouped and is_joined))]
    targets = {name for site in modules for name in site.names}
    short_names = {name.rpartition(".")[2] for name in targets}
    selected = {name for name in _module_names(model) if name.rpartition(".")[2] in short_names}
    # A tower that is not loaded may have modules of the same short names.
    return sorted(short_names if selected == targets and TOWERS.get(model) is None else targets)


def _module_names(model: Module) -> set[str]:
    """The names of the base's modules that have weights, and of their ancestors."""
    fused = {name for site in linear_sites(model) if is_fused_experts(model, site) for name in site.names}
    tensors = (*named_state(model).by_name, *tied_names(model))
    return {name for tensor in tensors for name in with_ancestors(split_name(tensor)[0])} - fused
