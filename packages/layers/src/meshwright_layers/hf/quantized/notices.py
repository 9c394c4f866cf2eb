"""Tells the user how a model that is stored quantized was loaded, where that is not simply as its files say."""

import logging
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from meshwright import StateMap
from meshwright.modules import LinearSite
from meshwright_layers.hf.quantized.keeping import obstacle_to_keeping
from meshwright_layers.hf.quantized.reading import QuantizedFiles
from meshwright_layers.models import Conversion

_log = logging.getLogger("meshwright.layers")


def log_how_it_loads(
    files: QuantizedFiles,
    state_map: StateMap,
    layers: Mapping[str, LinearSite],
    kept: Collection[str],
    conversions: Sequence[Conversion],
) -> None:
    """Say once what does not keep its codes, and what of the config is not applied.

    Args:
        files: The stored weights.
        state_map: Relates them to the model.
        layers: The prepared model's linear layers, by the paths of their weights.
        kept: The paths of the weights that keep their codes.
        conversions: What turns some of the files' tensors into the model's, and needs them dense.
    """
    names_by_fate: dict[str, set[str]] = defaultdict(set)
    for tensor, pieces in state_map.by_live.items():
        names = {piece.name for piece in pieces} & files.weights.keys()
        if names and tensor not in kept:
            names_by_fate[_fate(files, state_map, tensor, layers.get(tensor))] |= names
    for conversion in conversions:
        if names := files.weights.keys() & conversion.sources:
            names_by_fate["dequantized, since the model lays them out in another way"] |= names
    for fate, names in names_by_fate.items():
        _log.warning("%d of the quantized weights of %s, such as %s, are %s.", len(names), files.name, min(names), fate)
    if files.not_applied:
        also = " and ".join(files.not_applied)
        _log.warning("The config of %s also quantizes %s. Here only its weights are quantized.", files.name, also)


def _fate(files: QuantizedFiles, state_map: StateMap, tensor: str, site: LinearSite | None) -> str:
    if site is None:
        return "dequantized, since they are of no linear layer"
    if site.layout.quantizer is not None:
        return f"dequantized from {files.quantizer.name}, and rounded again to {site.layout.quantizer.name}"
    obstacle = obstacle_to_keeping(files, state_map.by_live[tensor], site.layout, files.quantizer)
    return f"dequantized, since {obstacle}" if obstacle else "dequantized, since their layers are dense in this plan"
