"""Finds the [quant] section under which a model takes its files' quantized weights as they are."""

from typing import Any

from meshwright import StateMap, UsageError
from meshwright.interfaces import Quantizer
from meshwright.modules import LinearSite, join, linear_sites
from meshwright.modules.selection import select, with_ancestors
from meshwright_layers.hf.quantized import format_family
from meshwright_layers.hf.quantized.keeping import LAYER_KEYS, obstacle_to_keeping
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.models import Blueprint
from meshwright_layers.models.towers import TOWERS, Towers

# The static scales and zero points with which a server quantizes a layer's activations, and the KV cache.
_ACTIVATION_ARRAYS = (
    *("input_scale", "input_zero_point", "input_global_scale", "output_scale", "output_zero_point"),
    *("activation_scale", "qscale_act"),
)
_CACHE_ARRAYS = (
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "q_zero_point",
    "k_zero_point",
    "v_zero_point",
)


def relate_to_model(files: QuantizedFiles, blueprint: Blueprint) -> StateMap:
    """Tell the files which weights the model stores transposed, and hide what only their quantization needs."""
    state_map = blueprint.map_files(files.shapes)
    for site in linear_sites(blueprint.model):
        for piece in state_map.by_live.get(join(site.path, "weight"), ()):
            if piece.name in files.weights:
                files.orient(piece.name, transposed=piece.transposed != site.layout.transposed)
    unused = [name for name in files.shapes if name not in state_map.by_name and name not in files.weights]
    files.drop([name for name in unused if _is_leftover(files, name, state_map)])
    return state_map


def _is_leftover(files: QuantizedFiles, name: str, state_map: StateMap) -> bool:
    layer, _, ending = name.rpartition(".")
    weight = f"{layer}.weight"
    if ending == "bias" and weight in files.weights and weight in state_map.by_name:
        # AutoGPTQ gave every layer a bias of zeros.
        if files.read(name).any():
            raise UsageError(f"{files.name} has {name}, and by its config that layer has no bias. Correct the config.")
        return True
    is_of_layer = ending in _ACTIVATION_ARRAYS and weight in files.weights
    is_of_experts = name.removesuffix("_activation_scale") in files.weights
    return files.is_published and (is_of_layer or is_of_experts or ending in _CACHE_ARRAYS)


def quant_section_for(
    files: QuantizedFiles, blueprint: Blueprint, requested: Quantizer | None, *, may_round: bool
) -> dict[str, Any] | Quantizer | None:
    """The files' own format, with those requested keys that do not contradict it. None if no layer can keep its codes.

    Args:
        files: The stored weights.
        blueprint: The model.
        requested: The plan's [quant].
        may_round: Whether a request may quantize weights again, or dense ones. Otherwise that is refused.
    """
    state_map = relate_to_model(files, blueprint)
    if not files.weights:
        return requested
    section = files.quantizer.model_dump(mode="json")
    overrides: dict[str, Any] = {}
    if requested is not None:
        overrides = requested.model_dump(mode="json", include=requested.model_fields_set - {"targets", "ignore"})
    for key in sorted(overrides.keys() - LAYER_KEYS):
        value = overrides[key]
        agrees = format_family(value) == format_family(section[key]) if key == "name" else value == section.get(key)
        if not agrees and may_round:
            return requested
        if not agrees:
            raise _requantizing_error(files, f"quant.{key} = {value}")

    towers = TOWERS.get(blueprint.model) or Towers()
    sites = [site for site in linear_sites(blueprint.model) if not towers.holds(site.path)]
    names: list[str] = []
    for site in _selected(sites, requested, towers):
        pieces = state_map.by_live.get(join(site.path, "weight"), [])
        if any(piece.name in files.weights for piece in pieces):
            if obstacle_to_keeping(files, pieces, site.layout, files.quantizer) is None:
                names += site.names
        elif requested is not None and requested.targets:
            if not may_round:
                raise _requantizing_error(files, f"quant.targets, which selects the dense {site.names[0]},")
            names += site.names
    if not names:
        return None
    return section | overrides | {"targets": _short_targets(names, sites), "ignore": []}


def _selected(sites: list[LinearSite], requested: Quantizer | None, towers: Towers) -> list[LinearSite]:
    """The layers that the request selects, and a stack only if it does all of it."""
    if requested is None:
        return sites
    candidates = {name: [with_ancestors(name)] for site in sites for name in site.names}
    targets = select("quant.targets", requested.targets or (), candidates, "linear layer")
    in_towers = {path: [with_ancestors(path)] for path in towers.paths}
    ignored = select("quant.ignore", requested.ignore, candidates | in_towers, "linear layer")
    selected = (targets or set(candidates)) - ignored
    return [site for site in sites if selected.issuperset(site.names)]


def _short_targets(names: list[str], sites: list[LinearSite]) -> list[str]:
    """Names such as q_proj, if they select the same layers. Otherwise the full names."""
    short_names = {name.rpartition(".")[2] for name in names}
    selected = {name for site in sites for name in site.names if short_names & set(name.split("."))}
    return sorted(short_names if selected == set(names) else names)


def _requantizing_error(files: QuantizedFiles, setting: str) -> UsageError:
    return UsageError(
        f"{files.name} is stored as {files.quantizer.name}, and {setting} would quantize it again. "
        "Remove the key, name the original model, or allow that with model.dequantize = true."
    )
