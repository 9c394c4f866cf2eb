"""The [quant] section under which a model takes its files' codes as they are."""

import logging
from typing import Any

from meshwright import UsageError
from meshwright.installing import needs_package
from meshwright.interfaces import Quantizer
from meshwright.modules import join, linear_sites
from meshwright.modules.selection import select, with_ancestors
from meshwright.registry import registry
from meshwright_layers.hf.quantized import BITSANDBYTES, OURS, family
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.models import Blueprint

_log = logging.getLogger("meshwright.layers")


def is_stored_quantized(name: str, config: dict[str, Any]) -> bool:
    if not (found := config.get("quantization_config")):
        return False
    # Early versions of transformers, which had no other method, named none.
    method = found.get("quant_method", BITSANDBYTES) if isinstance(found, dict) else found
    if method not in (BITSANDBYTES, OURS):
        raise UsageError(
            f"{name} is stored quantized by {method}, and only what bitsandbytes or Meshwright quantized loads. "
            "Name the original model, and add [quant] to the plan."
        )
    if "quant" not in registry().names("sections"):
        raise UsageError(needs_package(f"{name}, which is stored quantized,", "quant"))
    return True


def section_for(files: QuantizedFiles, blueprint: Blueprint, asked: Quantizer | None) -> dict[str, Any]:
    """It also tells the files which of their tensors the model stores transposed."""
    pieces = blueprint.map_files(files.shapes).by_live
    sites = linear_sites(blueprint.model)
    names: list[str] = []
    dense: list[str] = []
    aliases = {name: [with_ancestors(name)] for site in sites for name in site.names}
    targets, ignored = (
        select(f"quant.{key}", getattr(asked, key, None) or (), aliases, "linear layer")
        for key in ("targets", "ignore")
    )
    for site in sites:
        own = pieces.get(join(site.path, "weight"), [])
        stored = [piece for piece in own if piece.name in files.matrices]
        for piece in stored:
            if piece.transposed != site.layout.transposed:
                files.transpose(piece.name)
        chosen = [name for name in site.names if name not in ignored and (name in targets or not targets)]
        if targets and chosen and not stored:
            raise _again(files, f"quant.targets, which selects the dense {chosen[0]},")
        if len(chosen) < len(site.names):
            continue
        if stored and stored == own and not any(piece.part or piece.region for piece in own):
            names += site.names
        elif stored:
            dense.append(stored[0].name)
    if not names:
        raise UsageError(
            f"No linear layer of {files.name} can keep its quantized weight here. Name the original model."
        )
    if dense:
        _log.warning(
            "%d weights such as %s share a stack or a tensor with others, and load dense.", len(dense), dense[0]
        )
    short = {name.rpartition(".")[2] for name in names}
    is_same = set(names) == {name for site in sites for name in site.names if short & set(name.split("."))}
    section = files.quantizer.model_dump(mode="json")
    section.update(targets=sorted(short if is_same else names), ignore=[])
    given = (
        {} if asked is None else asked.model_dump(mode="json", include=asked.model_fields_set - {"targets", "ignore"})
    )
    for key, value in given.items():
        if key != "train" and (family(value) != family(section[key]) if key == "name" else value != section[key]):
            raise _again(files, f"quant.{key} = {value}")
    return section | given


def _again(files: QuantizedFiles, setting: str) -> UsageError:
    return UsageError(
        f"{files.name} is stored as {files.quantizer.name}, and {setting} would quantize it again. "
        "Remove the key, or name the original model."
    )
