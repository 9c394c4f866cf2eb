"""Saves, loads and merges the LoRA adapter of any model that `prepare` gave one."""

import math
from functools import partial
from pathlib import Path
from typing import TypeVar

from meshwright import Plan, UsageError, prepare, report
from meshwright.arrays import Array, dtype_name, is_floating, widen
from meshwright.files.atomic import atomic_folder
from meshwright.interfaces import Quantizer
from meshwright.modules import LinearSite, Module, backend_of, linear_sites, named_state, submodule, walk
from meshwright.modules.keys import remove_keys
from meshwright.preparation import is_prepared
from meshwright.runtime.run import active
from meshwright_layers.hf.files.adapter import Adapter
from meshwright_layers.hf.files.adapter_writing import write_adapter
from meshwright_layers.hf.files.readme import write_readme
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.gathering import Reader, write_once
from meshwright_layers.keys import FINDINGS, LORA
from meshwright_layers.options import LoraOptions, ModelOptions
from meshwright_layers.transforms import lora
from meshwright_layers.transforms.lora.dora import merged_weight
from meshwright_layers.transforms.lora.parts import LORA_A, LORA_B, MAGNITUDE, base_weight, has_adapter
from meshwright_layers.transforms.lora.targets import tied_head

_M = TypeVar("_M")


def save_adapter(model: Module, folder: str | Path) -> None:
    """Save a model's LoRA adapter, and all else that trains, in PEFT's format. On a mesh, every process must call it.

    Args:
        model: A torch or NNX module that `prepare` gave an adapter.
        folder: A new or empty folder.
    """
    _require_lora(model)
    base = getattr(model, "name_or_path", None) or None
    quantizer = _quantizer_of(model)

    def write(read: Reader) -> None:
        with atomic_folder(Path(folder)) as scratch:
            write_adapter(model, quantizer, scratch, read, base=base)
            if base is not None and FINDINGS.get(model) is not None:
                write_readme(scratch, model, base, None, quantizer)

    write_once(model, write)


def load_adapter(model: _M, folder: str | Path) -> _M:
    """Load a saved LoRA adapter onto its base, and return the model.

    Args:
        model: The base, with its weights. Unless it is prepared already, it is prepared with the `[lora]` and
            `[quant]` that the adapter was made with.
        folder: What `save_adapter` or peft wrote.
    """
    backend = backend_of(model)
    source = Source.find(str(Path(folder).resolve()), "main", ModelOptions())
    adapter = Adapter.read(source)
    if adapter is None:
        raise UsageError(f"{folder} has no adapter_config.json. Name a folder that save_adapter wrote.")
    if _lacks_weights(model):
        raise UsageError("This model has no weights, and an adapter holds only what trained. Load the base first.")
    if backend.NAME == "torch" and not is_prepared(model):
        from meshwright_layers.models.torch.experts import unfuse

        unfuse(model)  # Only then have experts the names that an adapter has for them.
    adapter = adapter.with_experts_of(model)
    saved_plan = Plan(lora=adapter.lora, quant=adapter.quant or None)
    if not is_prepared(model):
        adapter.check_names(model)
        lora.SAVED_START.set(model, adapter.saved_start)
        try:
            prepared = prepare(model, saved_plan)
        finally:
            lora.SAVED_START.set(model, None)
        model = prepared
    _check_same_settings(model, saved_plan, folder)
    adapter.check_frozen_copies(partial(_frozen_tensor, model))
    device = backend.device_of(next(iter(backend.parameters(model).values())).value)
    adapter.load_into(model, device)
    return model


def merge_adapter(model: _M) -> _M:
    """Merge the LoRA adapter into the weights in place, and return a plain module, all of whose weights train.

    Quantized layers become the framework's own linear layers, with the weights that the adapter saw.

    Args:
        model: A torch or NNX module that `prepare` gave an adapter, on one device.
    """
    backend = backend_of(model)
    options = _require_lora(model)
    sites = linear_sites(model)
    _check_mergeable(model, options, sites)
    # Mixed precision narrows what is frozen, and a small update would vanish there. So all take the adapter's dtype.
    adapted = next(site for site in sites if has_adapter(site))
    dtype = dtype_name(backend.parameters(model)[adapted.path_of(LORA_A)].value) if report(model).precision else None
    merged_layers: dict[int, Module] = {}  # By id, so that a shared layer is merged once.
    for site in sites:
        if not (has_adapter(site) or site.layout.quantizer):
            continue
        if id(site.module) not in merged_layers:
            merged_layers[id(site.module)] = _merged_layer(site, dtype)
        if site.path:
            parent, _, name = site.path.rpartition(".")
            backend.set_child(submodule(model, parent), name, merged_layers[id(site.module)])
        else:
            model = merged_layers[id(site.module)]
    _make_plain(model, dtype)
    return model


def _check_same_settings(model: Module, saved_plan: Plan, folder: str | Path) -> None:
    options = _require_lora(model)
    saved = saved_plan.lora
    remedy = "Pass a model that is not prepared, or one with the same [lora]."
    for name in (name for site in linear_sites(model) if has_adapter(site) for name in site.names):
        has_same_scale = math.isclose(options.scale_of(name), saved.scale_of(name))
        if options.rank_of(name) != saved.rank_of(name) or not has_same_scale:
            raise UsageError(
                f"The adapter {folder} has rank {saved.rank_of(name)} and scale {saved.scale_of(name):g} in {name}, "
                f"and this model has {options.rank_of(name)} and {options.scale_of(name):g}. {remedy}"
            )
    for key in ("dora", "init"):
        if getattr(options, key) != getattr(saved, key):
            raise UsageError(
                f"The adapter {folder} has lora.{key} = {getattr(saved, key)}, and this model not. {remedy}"
            )
    model_format = _describe_quantization(_quantizer_of(model))
    saved_format = _describe_quantization(saved_plan.section("quant"))
    if model_format != saved_format:
        raise UsageError(
            f"The base of the adapter {folder} was {saved_format}, and this model is "
            f"{model_format}. Pass a model that is not prepared, or one with the same [quant]."
        )


def _frozen_tensor(model: Module, name: str) -> Array | None:
    """One of the model's tensors, by its name. None if it is quantized."""
    backend = backend_of(model)
    state = named_state(model)
    if name not in state.by_name:
        return None
    parameters = backend.parameters(model)
    return state.to_checkpoint(name, lambda path, at: backend.to_numpy(parameters[path].value, at))


def _check_mergeable(model: Module, options: LoraOptions, sites: list[LinearSite]) -> None:
    is_language_model = FINDINGS.get(model) is not None or hasattr(model, "state_map")
    if is_language_model or options.train_tokens:
        raise UsageError(
            "A language model is merged through its files. Call Pretrained's export_merged, on the model itself or "
            "on the folder that save_adapter writes."
        )
    if active.run is not None and active.run.mesh is not None:
        raise UsageError("A model on a mesh cannot be merged in place. Use save_adapter, and load it on one device.")
    if _lacks_weights(model):
        raise UsageError("This model has no weights to merge. Load them first.")
    if (head := tied_head(model)) and has_adapter(head):
        raise UsageError(f"{head.path} is tied to another weight, which a merge would change. Keep the adapter apart.")
    if stacks := [site for site in sites if site.layout.stack and site.layout.quantizer]:
        raise UsageError(f"{stacks[0].path} is a quantized stack, for which there is no plain layer. Keep the adapter.")
    if special := [site.path for site in sites if "weight" not in site.layout.parameters and not site.layout.is_plain]:
        raise UsageError(
            f"{special[0]} is quantized, and was more than a plain linear layer, so it cannot be made dense again. "
            "Keep the adapter apart, with save_adapter, or leave such layers dense with quant.ignore."
        )


def _merged_layer(site: LinearSite, dtype: str | None) -> Module:
    """A dense layer with no adapter that computes what this layer does."""
    backend = backend_of(site.module)
    lora_backend = lora.backend(backend.NAME)
    layout = site.layout
    parameters = backend.parameters(site.module)
    values = {role: parameters[parameter.path].value for role, parameter in layout.parameters.items()}
    layer = lora_backend.without_adapter(site.module) if has_adapter(site) else site.module

    def with_update(weight: Array) -> Array:
        if not has_adapter(site):
            return widen(weight)
        return merged_weight(weight, values[LORA_A], values[LORA_B], site.module.scale, values.get(MAGNITUDE))

    weight = with_update(base_weight(layout, values.__getitem__))
    if "weight" not in values:
        return lora_backend.dense_layer(layer, weight, dtype)
    dtype = dtype or dtype_name(values["weight"])
    path = layout.parameters["weight"].path.removeprefix("base.")
    backend.assign(layer, path, backend.cast(layout.as_stored(weight), dtype))
    return layer


def _make_plain(model: Module, dtype: str | None) -> None:
    """Remove what `prepare` left on the modules, and make every float parameter trainable, in `dtype` if given."""
    backend = backend_of(model)
    lora_backend = lora.backend(backend.NAME)
    for _, module in list(walk(model)):
        lora_backend.unwrap(module)
        remove_keys(module)
    parameters = backend.parameters(model)
    floats = {path: parameter.value for path, parameter in parameters.items() if is_floating(parameter.value)}
    if dtype:
        for path, value in floats.items():
            backend.assign(model, path, backend.cast(value, dtype))
    backend.set_trainable(model, set(floats))


def _require_lora(model: Module) -> LoraOptions:
    options = LORA.get(model)
    if options is None:
        raise UsageError("This model has no adapter. Pass the one that prepare returned for a plan with [lora].")
    return options


def _lacks_weights(model: Module) -> bool:
    backend = backend_of(model)
    return any(backend.is_abstract(parameter.value) for parameter in backend.parameters(model).values())


def _quantizer_of(model: Module) -> Quantizer | None:
    return next((site.layout.quantizer for site in linear_sites(model) if site.layout.quantizer), None)


def _describe_quantization(quantizer: Quantizer | None) -> str:
    if quantizer is None:
        return "not quantized"
    return f"quantized as {quantizer.model_dump(mode='json', exclude={'targets', 'ignore'})}"
