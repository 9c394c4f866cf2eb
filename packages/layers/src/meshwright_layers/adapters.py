"""Saves, loads and merges the adapter of any model that `prepare` gave one."""

from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar, cast

from meshwright import Plan, UsageError, prepare, quantize, report
from meshwright.arrays import dtype_name, is_floating, widen
from meshwright.files.atomic import atomic_folder
from meshwright.modules import LinearSite, Module, backend_of, linear_sites, submodule, walk
from meshwright.modules.keys import remove_keys
from meshwright.preparation import is_prepared
from meshwright.runtime.run import active
from meshwright_layers.hf.files.adapter import Adapter, write_adapter
from meshwright_layers.hf.files.readme import write_readme
from meshwright_layers.hf.files.source import Source
from meshwright_layers.hf.gathering import Reader, write_once
from meshwright_layers.keys import FINDINGS, LORA
from meshwright_layers.options import LoraOptions, ModelOptions
from meshwright_layers.transforms.lora import A, B

_M = TypeVar("_M")


def save_adapter(model: Module, folder: str | Path) -> None:
    """Write what trains in a model with `[lora]`, in PEFT's format. On a mesh, every process must call it.

    Args:
        model: a torch or NNX module that `prepare` gave an adapter.
        folder: a new or empty folder.
    """
    _options_of(model)
    base = getattr(model, "name_or_path", None) or None
    quantizer = _quantizer_of(model)

    def write(read: Reader) -> None:
        with atomic_folder(Path(folder)) as scratch:
            write_adapter(model, quantizer, scratch, read, base=base)
            if base is not None and FINDINGS.get(model) is not None:
                write_readme(scratch, model, base, None, quantizer)

    write_once(model, write)


def load_adapter(model: _M, folder: str | Path) -> _M:
    """Put a saved adapter onto its base, and return the model.

    Args:
        model: the base, with its weights. Unless it is prepared already, it is prepared with the `[lora]` and
            `[quant]` that the adapter was made with.
        folder: what `save_adapter` or peft wrote.
    """
    backend = backend_of(model)
    if (adapter := Adapter.read(Source.find(str(Path(folder).resolve()), "main", ModelOptions()))) is None:
        raise UsageError(f"{folder} has no adapter_config.json. Name a folder that save_adapter wrote.")
    if any(backend.is_abstract(parameter.value) for parameter in backend.parameters(model).values()):
        raise UsageError("This model has no weights, and an adapter holds only what trained. Load the base first.")
    saved = Plan(lora=adapter.lora, **({"quant": adapter.quant} if adapter.quant else {}))
    if not is_prepared(model):
        adapter.check_names(model)
        model = prepare(model, saved)
    options = _options_of(model)
    if (options.rank, options.scale) != (saved.lora.rank, saved.lora.scale):
        raise UsageError(
            f"The adapter {folder} has rank {saved.lora.rank} and scale {saved.lora.scale:g}, and this model has "
            f"{options.rank} and {options.scale:g}. Pass a model that is not prepared, or one with the same [lora]."
        )
    if _format(_quantizer_of(model)) != _format(saved.section("quant")):
        raise UsageError(
            f"The base of the adapter {folder} was {_format(saved.section('quant'))}, and this model is "
            f"{_format(_quantizer_of(model))}. Pass a model that is not prepared, or one with the same [quant]."
        )
    adapter.load_into(model, backend.device_of(next(iter(backend.parameters(model).values())).value))
    return model


def merge_adapter(model: _M) -> _M:
    """Add the adapter to the weights in place, and return a plain module, all of whose weights train.

    Quantized layers become the framework's own linear layers, with the weights that the adapter saw.

    Args:
        model: a torch or NNX module that `prepare` gave an adapter, on one device.
    """
    backend = backend_of(model)
    options = _options_of(model)
    sites = linear_sites(model)
    is_language_model = FINDINGS.get(model) is not None or hasattr(model, "state_map")
    if is_language_model or options.train_tokens:
        raise UsageError(
            "A language model is merged through its files. Call Pretrained's export_merged, on the model itself or "
            "on the folder that save_adapter writes."
        )
    if active.run is not None and active.run.mesh is not None:
        raise UsageError("A model on a mesh cannot be merged in place. Use save_adapter, and load it on one device.")
    if any(backend.is_abstract(parameter.value) for parameter in backend.parameters(model).values()):
        raise UsageError("This model has no weights to merge. Load them first.")
    if stacks := [site for site in sites if site.layout.stack and site.layout.quantizer]:
        raise UsageError(f"{stacks[0].path} is a quantized stack, for which there is no plain layer. Keep the adapter.")
    half: Any = import_module(f"meshwright_layers.transforms.lora.{backend.NAME}")
    adapted = next(site for site in sites if A in site.layout.parameters)
    parameters = backend.parameters(model)
    # Mixed precision narrows what is frozen, and a small update would vanish there.
    dtype = dtype_name(parameters[adapted.path_of(A)].value) if report(model).precision else None
    if special := [site.path for site in sites if "weight" not in site.layout.parameters and not site.layout.is_plain]:
        raise UsageError(
            f"{special[0]} is quantized, and was more than a plain linear layer, so it cannot be made dense again. "
            "Keep the adapter apart, with save_adapter, or leave such layers dense with quant.ignore."
        )
    plain: dict[int, Module] = {}
    for site in (site for site in sites if A in site.layout.parameters or site.layout.quantizer):
        if id(site.module) not in plain:
            plain[id(site.module)] = _plain_layer(site, options.scale, dtype, half)
        if site.path:
            parent, _, name = site.path.rpartition(".")
            backend.set_child(submodule(model, parent), name, plain[id(site.module)])
        else:
            model = plain[id(site.module)]
    for _, module in list(walk(model)):
        half.unwrap(module)
        remove_keys(module)
    floating = {path: item.value for path, item in backend.parameters(model).items() if is_floating(item.value)}
    for path, value in floating.items() if dtype else ():
        backend.assign(model, path, backend.cast(value, cast(str, dtype)))
    backend.set_trainable(model, set(floating))
    return model


def _plain_layer(site: LinearSite, scale: float, dtype: str | None, half: Any) -> Module:
    backend = backend_of(site.module)
    layout = site.layout
    parameters = backend.parameters(site.module)
    values = {role: parameters[item.path].value for role, item in layout.parameters.items()}
    layer = half.without_adapter(site.module) if A in values else site.module
    if "weight" not in values:
        weight = layer.quantized().dequantize()
    else:
        weight = layout.as_matrix(values["weight"])
        dtype = dtype or dtype_name(weight)
        weight = quantize(weight, layout.quantizer).dequantize() if layout.quantizer else widen(weight)
    if A in values:
        weight = weight + scale * widen(values[B]) @ widen(values[A])
    if "weight" not in values:
        return half.dense_layer(layer, weight, dtype)
    path = layout.parameters["weight"].path.removeprefix("base.")
    backend.assign(layer, path, backend.cast(layout.as_stored(weight), cast(str, dtype)))
    return layer


def _options_of(model: Module) -> LoraOptions:
    if (options := LORA.get(model)) is None:
        raise UsageError("This model has no adapter. Pass the one that prepare returned for a plan with [lora].")
    return options


def _quantizer_of(model: Module) -> Any:
    return next((site.layout.quantizer for site in linear_sites(model) if site.layout.quantizer), None)


def _format(quantizer: Any) -> str:
    if quantizer is None:
        return "not quantized"
    return f"quantized as {quantizer.model_dump(mode='json', exclude={'targets', 'ignore'})}"
