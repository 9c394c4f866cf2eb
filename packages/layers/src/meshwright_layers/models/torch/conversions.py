"""Reads transformers' own rules for loading a checkpoint as a `StateMap`.

Only this and `rearranging` use transformers' loading internals. The rules are not run but
translated where they can be, so that each tensor can be streamed, in either direction.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from meshwright import StateMap
from meshwright.state_map import Piece
from meshwright_layers.models import Shapes
from meshwright_layers.models.torch.rearranging import CONVERTED, Rearrangement


class _Tensor(NamedTuple):
    """A tensor on its way from the files to the model."""

    shape: tuple[int, ...]
    pieces: list[Piece]


@dataclass(frozen=True)
class LoadingRules:
    """Relates a checkpoint's tensors to a model's.

    Attributes:
        rules: transformers' conversion mapping for the model.
        prefix: The model's `base_model_prefix`.
        config: The model's config.
    """

    rules: list[Any]
    prefix: str
    config: Any

    @classmethod
    def of(cls, model: Any) -> "LoadingRules":
        return cls(get_model_conversion_mapping(model), model.base_model_prefix, model.config)

    def relate(self, live: Shapes, files: Shapes) -> tuple[StateMap, list[Rearrangement]]:
        """The map of all that can be streamed, and the rules that must be run for the rest.

        Args:
            live: The shapes of the model's tensors.
            files: The shapes of the checkpoint's. They may have the results of those rules in place of their sources.
        """
        renamings = [rule for rule in self.rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self.rules if isinstance(rule, WeightConverter)]
        known = dict.fromkeys(live, True)
        pieces: list[Piece] = []
        # For each converted tensor of the model, the checkpoint's tensors that match each pattern of its rule.
        groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for name in sorted(files, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, self.prefix, known)
            if name.startswith(CONVERTED) or (target not in live and name in live):
                target = name.removeprefix(CONVERTED)
                pattern = None
            if target not in live:
                continue
            if pattern is None:
                pieces.append(Piece(name, target))
            else:
                groups[target][pattern].append(name)
        rearrangements = []
        for target, sources in groups.items():
            converter = next(rule for rule in converters if set(sources) <= set(rule.source_patterns))
            in_order = [sources[pattern] for pattern in converter.source_patterns]
            translated = _translate(converter, target, in_order, live, files) if all(in_order) else []
            pieces += translated
            patterns = {name: pattern for pattern in converter.source_patterns for name in sources[pattern]}
            rearrangement = Rearrangement(converter, target, patterns, files, live, self.config)
            # Some of a rule's sources may be optional. If one that it needs is not there, the tensor is missing.
            if not translated and (all(in_order) or rearrangement.fills_target()):
                rearrangements.append(rearrangement)
        return StateMap(pieces), rearrangements


def expert_names(model: Any, *, is_text_of_wrapper: bool) -> tuple[tuple[str, str, str], Callable[[str], str]] | None:
    """What checkpoints call an expert's gate, up and down layers, and a function that gives any module's name there.

    None if the experts are fused in checkpoints too. PEFT converts no names inside a wrapper, so there they are those
    of transformers' modules.

    Args:
        model: A transformers model.
        is_text_of_wrapper: Whether a text model's checkpoint may be a wrapper's, with a prefix that loading takes off.
    """
    rules = get_model_conversion_mapping(model)
    names = _layers_fused_into(rules, "experts.gate_up_proj") + _layers_fused_into(rules, "experts.down_proj")
    if len(names) != 3:
        return None
    if model.config.get_text_config() is not model.config:
        return ("gate_proj", "up_proj", "down_proj"), lambda path: path
    gate, up, down = names
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    if not is_text_of_wrapper:
        renamings = [rule for rule in renamings if not isinstance(rule, PrefixChange)]
    reverse: Any = [rule.reverse_transform() for rule in reversed(renamings)]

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
    """The pieces that do what a converter's operations would, or none if no pieces can.

    `sources` has the names that match each pattern.
    """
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
        elif kind == "Transpose" and is_one_untouched and operation.check_dims and shape == live[target]:
            continue
        elif kind == "Transpose" and is_one_untouched and _swaps_last_axes(operation, len(shape)):
            transposed = replace(pieces[0], transposed=True)
            groups = [[_Tensor((*shape[:-2], shape[-1], shape[-2]), [transposed])]]
        elif kind in ("Chunk", "Split") and is_one_untouched and len(converter.operations) == 1:
            return _split(pieces[0], converter.target_patterns, operation.dim, live)
        else:
            return []
    return groups[0][0].pieces


def _swaps_last_axes(transpose: Any, ndim: int) -> bool:
    return {transpose.dim0 % ndim, transpose.dim1 % ndim} == {ndim - 2, ndim - 1}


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


def _split(fused: Piece, target_patterns: list[str], axis: int, live: Shapes) -> list[Piece]:
    before, _, after = fused.live.rpartition(target_patterns[0])
    targets = [before + pattern + after for pattern in target_patterns]
    if not live.keys() >= set(targets):  # A part belongs to a tower that is not loaded.
        return []
    pieces = []
    start = 0
    for target in targets:
        size = live[target][axis]
        pieces.append(Piece(fused.name, target, part=_span(axis, start, size)))
        start += size
    return pieces


def _span(axis: int, start: int, size: int) -> tuple[slice, ...]:
    """An index that takes so many elements along one axis, and all of the axes before it."""
    return (*[slice(None)] * axis, slice(start, start + size))
