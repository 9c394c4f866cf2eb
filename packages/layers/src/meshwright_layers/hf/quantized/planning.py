"""Finds the [quant] section under which a model takes its files' quantized weights as they are."""

import logging
from typing import Any

from meshwright import UsageError
from meshwright.installing import needs_package
from meshwright.interfaces import Quantizer
from meshwright.modules import LinearSite, join, linear_sites
from meshwright.modules.selection import select, with_ancestors
from meshwright.registry import registry
from meshwright_layers.hf.quantized import BITSANDBYTES, MESHWRIGHT, format_family
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.models import Blueprint

_log = logging.getLogger("meshwright.layers")


def is_stored_quantized(name: str, config: dict[str, Any]) -> bool:
    """Whether a config.json says that the weights are quantized. It raises if they are, and cannot be loaded."""
    quantization = config.get("quantization_config")
    if not quantization:
        return False
    # Early versions of transformers, which had no other method, named none.
    method = quantization.get("quant_method", BITSANDBYTES) if isinstance(quantization, dict) else quantization
    if method not in (BITSANDBYTES, MESHWRIGHT):
        raise UsageError(
            f"{name} is stored quantized by {method}, and only what bitsandbytes or Meshwright quantized loads. "
            "Name the original model, and add [quant] to the plan."
        )
    if "quant" not in registry().names("sections"):
        raise UsageError(needs_package(f"{name}, which is stored quantized,", "quant"))
    return True


def quant_section_for(files: QuantizedFiles, blueprint: Blueprint, requested: Quantizer | None) -> dict[str, Any]:
    """The files' own format, with those requested keys that do not contradict it.

    It also tells the files which of their tensors the model stores transposed.
    """
    sites = linear_sites(blueprint.model)
    names = _layers_that_stay_quantized(files, blueprint, sites, requested)
    section = files.quantizer.model_dump(mode="json")
    section.update(targets=_short_targets(names, sites), ignore=[])
    if requested is None:
        return section
    overrides = requested.model_dump(mode="json", include=requested.model_fields_set - {"targets", "ignore"})
    for key, value in overrides.items():
        if key == "train":
            continue
        agrees = format_family(value) == format_family(section[key]) if key == "name" else value == section[key]
        if not agrees:
            raise _requantizing_error(files, f"quant.{key} = {value}")
    return section | overrides


def _layers_that_stay_quantized(
    files: QuantizedFiles, blueprint: Blueprint, sites: list[LinearSite], requested: Quantizer | None
) -> list[str]:
    pieces_by_path = blueprint.map_files(files.shapes).by_live
    candidates = {name: [with_ancestors(name)] for site in sites for name in site.names}
    targets = select("quant.targets", getattr(requested, "targets", None) or (), candidates, "linear layer")
    ignored = select("quant.ignore", getattr(requested, "ignore", None) or (), candidates, "linear layer")
    names: list[str] = []
    dequantized: list[str] = []
    for site in sites:
        pieces = pieces_by_path.get(join(site.path, "weight"), [])
        quantized_pieces = [piece for piece in pieces if piece.name in files.matrices]
        for piece in quantized_pieces:
            if piece.transposed != site.layout.transposed:
                files.transpose(piece.name)
        selected = [name for name in site.names if name not in ignored and (name in targets or not targets)]
        if targets and selected and not quantized_pieces:
            raise _requantizing_error(files, f"quant.targets, which selects the dense {selected[0]},")
        if len(selected) < len(site.names) or not quantized_pieces:
            continue
        shares_a_tensor = any(piece.part or piece.region for piece in pieces)
        if quantized_pieces == pieces and not shares_a_tensor:
            names += site.names
        else:
            dequantized.append(quantized_pieces[0].name)
    if not names:
        raise UsageError(
            f"No linear layer of {files.name} can keep its quantized weight here. Name the original model."
        )
    if dequantized:
        _log.warning(
            "%d weights such as %s share a stack or a tensor with others, and load dense.",
            len(dequantized),
            dequantized[0],
        )
    return names


def _short_targets(names: list[str], sites: list[LinearSite]) -> list[str]:
    """Names such as q_proj, if they select the same layers. Otherwise the full names."""
    short_names = {name.rpartition(".")[2] for name in names}
    selected = {name for site in sites for name in site.names if short_names & set(name.split("."))}
    return sorted(short_names if selected == set(names) else names)


def _requantizing_error(files: QuantizedFiles, setting: str) -> UsageError:
    return UsageError(
        f"{files.name} is stored as {files.quantizer.name}, and {setting} would quantize it again. "
        "Remove the key, or name the original model."
    )
