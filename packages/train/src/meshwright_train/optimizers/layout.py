"""Finds a checkpoint's tensors in the live parameters. A rule that works on those is the same in both frameworks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from meshwright import StateMap, UsageError, namespace, trees
from meshwright.arrays import Array, framework_of, is_array
from meshwright.interfaces import Optimizer
from meshwright.modules import output_head, walk
from meshwright.modules.holders import Holders
from meshwright.modules.selection import select, with_ancestors
from meshwright.state_map import Piece
from meshwright_checkpoint.state.kinds import Model, kind_of


@dataclass(frozen=True)
class TensorGroup:
    """A checkpoint's tensors of one shape that lie alike in one parameter, such as a projection of stacked layers.

    Attributes:
        path: The parameter's.
        names: The tensors' in the checkpoint, one for each index of the stack.
        stack: The sizes of the parameter's leading axes, along which the tensors are stacked.
        shape: Each tensor's, in the checkpoint.
        region: The slices of the other axes in which they lie. Empty if they fill the parameter.
        transposed: Whether the parameter holds them transposed.
    """

    path: str
    names: tuple[str, ...]
    stack: tuple[int, ...]
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    transposed: bool

    @property
    def axes(self) -> tuple[int, ...]:
        """A tensor's own axes, counted from the end."""
        return tuple(range(-len(self.shape), 0))

    def extract(self, parameter: Array) -> Array:
        """The tensors, as an array of the shape (*stack, *shape)."""
        return self._transpose(parameter[self._index] if self.region else parameter)

    def insert(self, parameter: Array, tensors: Array) -> Array:
        """The inverse of `extract`. It may change `parameter` in place."""
        if not self.region:
            return self._transpose(tensors)
        if framework_of(parameter) == "jax":
            return parameter.at[self._index].set(self._transpose(tensors))
        parameter[self._index] = self._transpose(tensors)
        return parameter

    def statistic_names(self, statistic: str) -> tuple[str, ...]:
        """The names in a checkpoint of an optimizer's statistic for each of the tensors."""
        return tuple(f"{statistic}/{name}" for name in self.names)

    @property
    def _index(self) -> tuple[Any, ...]:
        whole_stack = [slice(None)] * len(self.stack)
        return (*whole_stack, *self.region, ...)

    def _transpose(self, x: Array) -> Array:
        """Between the parameter's order of axes and the checkpoint's."""
        if not self.transposed:
            return x
        stack_axes = range(len(self.stack))
        tensor_axes = range(len(self.stack), x.ndim)
        return namespace(x).permute_dims(x, (*stack_axes, *reversed(tensor_axes)))


@dataclass(frozen=True)
class Layout:
    """Where a checkpoint's tensors lie in a model's trainable parameters.

    Attributes:
        framework: That of the parameters.
        tensors: By a parameter's path, the groups of tensors in it.
        paths: By the `id` of a torch parameter, its path.
        embeddings: The paths of the embeddings' and the output head's parameters.
        holders: By path, the processes that have a parameter, where a pipeline's other stages do not.
    """

    framework: str
    tensors: dict[str, tuple[TensorGroup, ...]]
    paths: dict[int, str]
    embeddings: frozenset[str]
    holders: Mapping[str, Holders]

    @classmethod
    def of(cls, model: Any) -> "Layout":
        """That of a module, or of a tree of parameters."""
        parameters = trainable_parameters(model)
        state_map = StateMap(())
        embeddings: frozenset[str] = frozenset()
        holders: Mapping[str, Holders] = {}
        kind = kind_of(model)
        if isinstance(kind, Model):
            state_map = kind.layout()
            holders = kind.holders
            embeddings = _embedding_paths(model, parameters)
        if not parameters:
            raise UsageError(f"This {type(model).__name__} has nothing to train. Pass a module, or a tree of arrays.")
        framework = framework_of(next(iter(parameters.values())))
        tensors = {path: _tensor_groups(path, tuple(x.shape), state_map) for path, x in parameters.items()}
        paths = {id(x): path for path, x in parameters.items()}
        return cls(framework, tensors, paths, embeddings, holders)

    def select(self, key: str, patterns: Iterable[str]) -> set[str]:
        """The paths whose tensors, or the modules above those, match. `key` names the patterns in an error."""
        candidates = {}
        for path, groups in self.tensors.items():
            candidates[path] = [with_ancestors(name) for group in groups for name in group.names]
        return select(key, patterns, candidates, "weight")

    def decaying(self, options: Optimizer) -> set[str]:
        """The paths that get weight decay. By default, all but biases and norms."""
        if options.decay_only is None:
            paths = {path for path, groups in self.tensors.items() if len(groups[0].shape) > 1}
        else:
            paths = self.select("optimizer.decay_only", options.decay_only)
        if options.no_decay:
            paths = paths - self.select("optimizer.no_decay", options.no_decay)
        return paths


def trainable_parameters(model: Any) -> dict[str, Array]:
    """The trainable parameters of a module, with a tied one once, or the arrays of a tree. They are by path."""
    kind = kind_of(model)
    if isinstance(kind, Model):
        return {path: kind.arrays[path] for path, is_trainable in kind.trains.items() if is_trainable}
    return {path: leaf for path, leaf in trees.flatten(model).items() if is_array(leaf)}


def _embedding_paths(model: Any, parameter_paths: Iterable[str]) -> frozenset[str]:
    head = output_head(model)
    owners = {path for path, module in walk(model) if "Embed" in type(module).__name__ or module is head}
    return frozenset(path for path in parameter_paths if owners.intersection(with_ancestors(path)[:-1]))


def _tensor_groups(path: str, shape: tuple[int, ...], state_map: StateMap) -> tuple[TensorGroup, ...]:
    pieces_by_position: dict[str, list[Piece]] = defaultdict(list)
    for piece in state_map.by_live.get(path) or [Piece(path, path)]:
        position = repr((piece.region, piece.transposed))  # Slices have no hash before Python 3.12.
        pieces_by_position[position].append(piece)
    return tuple(_tensor_group(path, shape, pieces) for pieces in pieces_by_position.values())


def _tensor_group(path: str, parameter_shape: tuple[int, ...], pieces: list[Piece]) -> TensorGroup:
    first = pieces[0]
    stack_ndim = len(first.at)
    shape = list(parameter_shape[stack_ndim:])
    for axis, (size, axis_slice) in enumerate(zip(shape, first.region, strict=False)):
        shape[axis] = len(range(size)[axis_slice])
    if first.transposed:
        shape.reverse()
    in_stack_order = sorted(pieces, key=lambda piece: piece.at)
    # A checkpoint's tensor that the model has cut up is as many tensors here.
    names = tuple(f"{piece.name}:{path}" if piece.part else piece.name for piece in in_stack_order)
    return TensorGroup(path, names, parameter_shape[:stack_ndim], tuple(shape), first.region, first.transposed)
