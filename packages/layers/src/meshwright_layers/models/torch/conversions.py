"""Reads transformers' own rules for loading a checkpoint as a `StateMap`.

This is the one place that uses transformers' loading internals. The rules are not run but
translated, so that each tensor can be streamed, in either direction.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from meshwright import StateMap, UsageError
from meshwright.state_map import Piece
from meshwright_layers.models import Shapes


class _Tensor(NamedTuple):
    """A tensor on its way from the files to the model."""

    shape: tuple[int, ...]
    pieces: list[Piece]


def map_files(rules: list[Any], prefix: str, live: Shapes, files: Shapes) -> StateMap:
    """Relate a checkpoint's tensors to the model's.

    Args:
        rules: transformers' conversion mapping for the model.
        prefix: The model's `base_model_prefix`.
        live: The shapes of the model's tensors.
        files: The shapes of the checkpoint's.
    """
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = dict.fromkeys(live, True)
    pieces: list[Piece] = []
    # For each converted tensor of the model, the checkpoint's tensors that match each pattern of its rule.
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(files, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, known)
        if target not in live and name in live:
            target = name
            pattern = None
        if target not in live:
            continue
        if pattern is None:
            pieces.append(Piece(name, target))
        else:
            groups[target][pattern].append(name)
    for target, sources in groups.items():
        converter = next(rule for rule in converters if set(sources) <= set(rule.source_patterns))
        if set(sources) == set(converter.source_patterns):  # Otherwise the tensor is reported as missing.
            in_order = [sources[pattern] for pattern in converter.source_patterns]
            pieces += _translate(converter, target, in_order, live, files)
    return StateMap(pieces)


def expert_names(model: Any) -> tuple[tuple[str, str, str], Callable[[str], str]] | None:
    """What checkpoints call an expert's gate, up and down layers, and a function that gives any module's name there.

    None if the experts are fused in checkpoints too.
    """
    rules = get_model_conversion_mapping(model)
    names = _layers_fused_into(rules, "experts.gate_up_proj") + _layers_fused_into(rules, "experts.down_proj")
    if len(names) != 3:
        return None
    gate, up, down = names
    reverse: Any = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightRenaming)]

    def stored_name(path: str) -> str:
        name, _ = rename_source_key(f"{path}.0", reverse, [])
        return name.removesuffix(".0")

    return (gate, up, down), stored_name


def _layers_fused_into(rules: list[Any], ending: str) -> list[str]:
    """The layers of each expert that make up a fused tensor: "w1" for the pattern `experts.*.w1.weight`."""
    names = []
    for rule in rules:
        if not (isinstance(rule, WeightConverter) and rule.target_patterns[0].rstrip("$").endswith(ending)):
            continue
        for pattern in rule.source_patterns:
            if "*." in pattern:
                after_number = pattern.split("*")[-1].replace("\\", "")
                names.append(after_number.split(".")[1])
    return names


def _translate(converter: Any, target: str, sources: list[list[str]], live: Shapes, files: Shapes) -> list[Piece]:
    """The pieces that do what a converter's operations would. `sources` has the names that match each pattern."""
    groups = [[_Tensor(files[name], [Piece(name, target)]) for name in names] for names in sources]
    for operation in converter.operations:
        kind = type(operation).__name__
        tensors = [tensor for group in groups for tensor in group]
        shape, pieces = tensors[0]
        is_one_untouched = len(tensors) == 1 and pieces == [Piece(sources[0][0], target)]
        if kind == "MergeModulelist" and operation.dim == 0:
            groups = [[_stack(group)] for group in groups]
        elif kind == "Concatenate" and operation.dim >= len(pieces[0].at) and not pieces[0].region:
            groups = [[_concatenate(tensors, operation.dim)]]
        elif kind == "Transpose" and is_one_untouched and len(shape) == 2:
            fits_already = operation.check_dims and shape == live[target]
            transposed = replace(pieces[0], transposed=not fits_already)
            groups = [[_Tensor(shape[::-1], [transposed])]]
        elif kind in ("Chunk", "Split") and is_one_untouched and len(converter.operations) == 1:
            return list(_split(pieces[0], converter.target_patterns, operation.dim, live))
        else:
            raise UsageError(
                f"{sources[0][0]} is stored in a layout ({kind}) that Meshwright cannot stream. Load the model with "
                "transformers, save it with save_pretrained(folder, save_original_format=False), and name that folder."
            )
    return groups[0][0].pieces


def _stack(tensors: list[_Tensor]) -> _Tensor:
    pieces = [replace(piece, at=(i, *piece.at)) for i, tensor in enumerate(tensors) for piece in tensor.pieces]
    return _Tensor((len(tensors), *tensors[0].shape), pieces)


def _concatenate(tensors: list[_Tensor], axis: int) -> _Tensor:
    pieces = []
    start = 0
    for tensor in tensors:
        size = tensor.shape[axis]
        pieces += [replace(piece, region=_span(axis - len(piece.at), start, size)) for piece in tensor.pieces]
        start += size
    shape = tensors[-1].shape
    return _Tensor((*shape[:axis], start, *shape[axis + 1 :]), pieces)


def _split(fused: Piece, target_patterns: list[str], axis: int, live: Shapes) -> Iterator[Piece]:
    before, _, after = fused.live.rpartition(target_patterns[0])
    start = 0
    for pattern in target_patterns:
        target = before + pattern + after
        size = live[target][axis]
        yield Piece(fused.name, target, part=_span(axis, start, size))
        start += size


def _span(axis: int, start: int, size: int) -> tuple[slice, ...]:
    """An index that takes so many elements along one axis, and all of the axes before it."""
    return (*[slice(None)] * axis, slice(start, start + size))
