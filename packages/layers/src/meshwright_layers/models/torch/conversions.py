"""Reads transformers' own rules for loading a checkpoint as a `StateMap`.

This is the one place that uses transformers' loading internals. The rules are not run but
translated, so that each tensor can be streamed, in either direction.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from meshwright import StateMap, UsageError
from meshwright.state_map import Piece
from meshwright_layers.models import Shapes

_Shape = tuple[int, ...]


def map_files(rules: list[Any], prefix: str, live: Shapes, files: Shapes) -> StateMap:
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    known = dict.fromkeys(live, True)
    pieces: list[Piece] = []
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name in sorted(files, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, known)
        if target not in live and name in live:
            target = name
            pattern = None
        if target in live and pattern is None:
            pieces.append(Piece(name, target))
        elif target in live and pattern is not None:
            groups[target][pattern].append(name)
    for target, sources in groups.items():
        converter = next(rule for rule in converters if set(sources) <= set(rule.source_patterns))
        if set(sources) == set(converter.source_patterns):  # Otherwise the tensor is reported as missing.
            pieces += _translate(converter, target, [sources[p] for p in converter.source_patterns], live, files)
    return StateMap(pieces)


def expert_names(model: Any) -> tuple[tuple[str, str, str], Callable[[str], str]] | None:
    """What checkpoints call an expert's gate, up and down layers, and any module. None if they are fused there."""
    rules = get_model_conversion_mapping(model)
    names = [
        source.split("*")[-1].replace("\\", "").split(".")[1]
        for ending in ("experts.gate_up_proj", "experts.down_proj")
        for rule in rules
        if isinstance(rule, WeightConverter) and rule.target_patterns[0].rstrip("$").endswith(ending)
        for source in rule.source_patterns
        if "*." in source
    ]
    if len(names) != 3:
        return None
    back: Any = [rule.reverse_transform() for rule in reversed(rules) if isinstance(rule, WeightRenaming)]
    return (names[0], names[1], names[2]), lambda path: rename_source_key(f"{path}.0", back, [])[0].removesuffix(".0")


def _translate(converter: Any, target: str, sources: list[list[str]], live: Shapes, files: Shapes) -> list[Piece]:
    # Each tensor on its way to the model: its shape, and the pieces that it is made of.
    lists = [[(files[name], [Piece(name, target)]) for name in names] for names in sources]
    for step in converter.operations:
        kind = type(step).__name__
        tensors = list(itertools.chain(*lists))
        shape, pieces = tensors[0]
        plain = len(tensors) == 1 and tensors[0][1] == [Piece(sources[0][0], target)]
        if kind == "MergeModulelist" and step.dim == 0:
            lists = [[_stack(items)] for items in lists]
        elif kind == "Concatenate" and step.dim >= len(pieces[0].at) and not pieces[0].region:
            lists = [[_concatenate(tensors, step.dim)]]
        elif kind == "Transpose" and plain and len(shape) == 2:
            lists = [[(shape[::-1], [replace(pieces[0], transposed=not (step.check_dims and shape == live[target]))])]]
        elif kind in ("Chunk", "Split") and plain and len(converter.operations) == 1:
            return list(_split(pieces[0], converter.target_patterns, step.dim, live))
        else:
            raise UsageError(
                f"{sources[0][0]} is stored in a layout ({kind}) that Meshwright cannot stream. Load the model with "
                "transformers, save it with save_pretrained(folder, save_original_format=False), and name that folder."
            )
    return lists[0][0][1]


def _stack(tensors: list[tuple[_Shape, list[Piece]]]) -> tuple[_Shape, list[Piece]]:
    pieces = [replace(piece, at=(i, *piece.at)) for i, (_, parts) in enumerate(tensors) for piece in parts]
    return (len(tensors), *tensors[0][0]), pieces


def _concatenate(tensors: list[tuple[_Shape, list[Piece]]], axis: int) -> tuple[_Shape, list[Piece]]:
    pieces = []
    start = 0
    for shape, parts in tensors:
        pieces += [replace(part, region=_span(axis - len(part.at), start, shape[axis])) for part in parts]
        start += shape[axis]
    return (*shape[:axis], start, *shape[axis + 1 :]), pieces


def _split(whole: Piece, endings: list[str], axis: int, live: Shapes) -> Iterator[Piece]:
    before, _, after = whole.live.rpartition(endings[0])
    start = 0
    for target in (before + ending + after for ending in endings):
        yield Piece(whole.name, target, part=_span(axis, start, live[target][axis]))
        start += live[target][axis]


def _span(axis: int, start: int, size: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, start + size))
