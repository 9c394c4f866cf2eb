"""Finds a checkpoint's tensors in the live parameters. A rule that works on those is the same in both frameworks."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from meshwright import StateMap, UsageError, namespace, trees
from meshwright.arrays import Array, framework_of, is_array
from meshwright.interfaces import Optimizer
from meshwright.modules import output_head, walk
from meshwright.modules.selection import select, with_ancestors
from meshwright.state_map import Piece
from meshwright_checkpoint.state.kinds import Model, kind_of


@dataclass(frozen=True)
class Tensors:
    """Tensors of one `shape` that lie alike in the parameter at `path`, one for each place in its `stack`."""

    path: str
    names: tuple[str, ...]
    stack: tuple[int, ...]
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    transposed: bool

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    @property
    def index(self) -> tuple[Any, ...]:
        return (*[slice(None)] * len(self.stack), *self.region, ...)

    def cut(self, whole: Array) -> Array:
        """Of the shape (*stack, *shape)."""
        return self._turned(whole[self.index] if self.region else whole)

    def put(self, whole: Array, part: Array) -> Array:
        """The inverse of `cut`. It may change `whole`."""
        if not self.region:
            return self._turned(part)
        if framework_of(whole) == "jax":
            return whole.at[self.index].set(self._turned(part))
        whole[self.index] = self._turned(part)
        return whole

    def _turned(self, x: Array) -> Array:
        lead = len(self.stack)
        return namespace(x).permute_dims(x, (*range(lead), *range(x.ndim - 1, lead - 1, -1))) if self.transposed else x


@dataclass(frozen=True)
class Layout:
    """By the paths of what trains. `paths` is by torch's parameters' ids. `tables` are embeddings and heads."""

    framework: str
    tensors: dict[str, tuple[Tensors, ...]]
    paths: dict[int, str]
    tables: frozenset[str]

    @classmethod
    def of(cls, model: Any) -> "Layout":
        """Of a module, or of a tree of parameters."""
        arrays = trained(model)
        state = StateMap(())
        tables = set[str]()
        if isinstance(kind := kind_of(model), Model):
            state = kind.layout()
            head = output_head(model)
            owners = {path for path, it in walk(model) if "Embed" in type(it).__name__ or it is head}
            tables = {path for path in arrays if owners.intersection(with_ancestors(path)[:-1])}
        if not arrays:
            raise UsageError(f"This {type(model).__name__} has nothing to train. Pass a module, or a tree of arrays.")
        tensors = {path: _tensors(path, tuple(x.shape), state) for path, x in arrays.items()}
        ids = {id(x): path for path, x in arrays.items()}
        return cls(framework_of(next(iter(arrays.values()))), tensors, ids, frozenset(tables))

    def select(self, key: str, patterns: Iterable[str]) -> set[str]:
        names = {path: [name for each in own for name in each.names] for path, own in self.tensors.items()}
        return select(key, patterns, {path: list(map(with_ancestors, own)) for path, own in names.items()}, "weight")

    def decaying(self, options: Optimizer) -> set[str]:
        """By default, all but biases and norms."""
        if options.decay_only is None:
            chosen = {path for path, own in self.tensors.items() if len(own[0].shape) > 1}
        else:
            chosen = self.select("optimizer.decay_only", options.decay_only)
        return chosen - self.select("optimizer.no_decay", options.no_decay) if options.no_decay else chosen


def trained(model: Any) -> dict[str, Array]:
    """By path, and a tied one once."""
    if isinstance(kind := kind_of(model), Model):
        return {path: kind.arrays[path] for path, trains in kind.trains.items() if trains}
    return {path: x for path, x in trees.flatten(model).items() if is_array(x)}


def _tensors(path: str, shape: tuple[int, ...], state: StateMap) -> tuple[Tensors, ...]:
    alike: dict[str, list[Piece]] = defaultdict(list)
    for piece in state.by_live.get(path) or [Piece(path, path)]:
        alike[repr((piece.region, piece.transposed))].append(piece)
    found = []
    for pieces in alike.values():
        first = pieces[0]
        lead = len(pieces[0].at)
        region = (*first.region, *[slice(None)] * len(shape))
        sizes = tuple(len(range(size)[part]) for size, part in zip(shape[lead:], region, strict=False))
        # A checkpoint's tensor that the model has cut up is as many tensors here.
        names = tuple(f"{it.name}:{path}" if it.part else it.name for it in sorted(pieces, key=lambda it: it.at))
        found.append(
            Tensors(path, names, shape[:lead], sizes[:: -1 if first.transposed else 1], first.region, first.transposed)
        )
    return tuple(found)
