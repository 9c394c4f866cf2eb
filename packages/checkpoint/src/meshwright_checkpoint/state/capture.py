"""Takes a snapshot of a state: its nodes, and references to its arrays."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import xxhash

from meshwright import StateMap, UsageError
from meshwright.arrays import Array, is_array
from meshwright.files.host_arrays import HostArray
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Piece
from meshwright_checkpoint.arrays import as_bytes, backend_of
from meshwright_checkpoint.manifest import DTYPES
from meshwright_checkpoint.nodes import Node, child_path
from meshwright_checkpoint.state import Late, PerProcess, codes
from meshwright_checkpoint.state.bases import FrozenBase
from meshwright_checkpoint.state.kinds import Branch, Holder, Model, Optimizer, generators, kind_of
from meshwright_checkpoint.state.places import Entry, Place, PlacedModel

#: The path under which the global random generators are saved.
GENERATORS_PATH = "%random"
# A lazy snapshot copies loose arrays of up to this many elements, which a step may change before it ends.
_MAX_COPIED_ELEMENTS = 2**18


@dataclass
class SnapshotCache:
    """What takes too long to find out again for every step's snapshot."""

    layouts: dict[Any, StateMap] = field(default_factory=dict)
    bases: dict[Any, FrozenBase] = field(default_factory=dict)


def root_path(state: Any) -> str:
    return "" if isinstance(kind_of(state), Branch) else "state"


class Snapshot:
    """A state as a tree of nodes, with references to the arrays to write.

    The first snapshot of a model with an adapter is a collective, which finds the fingerprint of its base.

    Args:
        state: What to save.
        process_group: The ranks that save it.
        cache: Shared by the snapshots of one store.
        random: Include the global random generators.
        lazy: It may be written later, for as long as `is_intact`. Such a snapshot is taken after every step, so it
            leaves to `complete` whatever only an optimizer's step can change.
    """

    def __init__(
        self, state: Any, process_group: ProcessGroup, cache: SnapshotCache, *, random: bool, lazy: bool = False
    ) -> None:
        self.process_group = process_group
        self.is_lazy = lazy
        self.entries: list[Entry] = []
        self.models: list[PlacedModel] = []
        #: By path, the nodes that each process has for itself.
        self.per_process: dict[str, Node] = {}
        #: By path, the states of the other objects, which are taken to be the same in all processes.
        self.objects: dict[str, Node] = {}
        #: By the name of a tensor of codes, their quantization format.
        self.quantized: dict[str, codes.Meaning] = {}
        self._cache = cache
        self._is_after_failure = False
        self._bypass_queue = False
        self._is_spoilt = False
        self._sample_checks: list[Callable[[bool], bool]] = []
        self._watched_versions: list[tuple[Callable[[], Any], Any]] = []
        self._optimizer_captures: list[Callable[[], None]] = []
        # Whether the walk is inside a per-process part. Work that is put off keeps the value that it was put off with.
        self._in_per_process = False
        self._deferred: list[tuple[Callable[[], object], bool]] = []
        try:
            self.root = self.capture(state, root_path(state))
        except RecursionError:
            raise UsageError("The state contains itself, or is nested too deeply. Remove the cycle.") from None
        if random:
            for name, holder in generators().items():
                self._capture_per_process(child_path(GENERATORS_PATH, name), partial(self._capture_holder, holder))
        for capture in self._optimizer_captures:  # They come last, since their state is named after the parameters.
            capture()
        if not lazy:
            self.complete()

    def complete(self) -> None:
        """Do the work that a lazy snapshot has put off."""
        for work, in_per_process in self._deferred:
            self._in_per_process = in_per_process
            work()
        self._deferred = []
        self._in_per_process = False

    def is_intact(self) -> bool:
        """Whether the arrays that it refers to still have the values that they had."""
        if self._is_spoilt or any(get_version() != version for get_version, version in self._watched_versions):
            return False
        return all(is_unchanged(self._bypass_queue) for is_unchanged in self._sample_checks)

    def note_failure(self, *, bypass_queue: bool) -> None:
        """A later step has failed. With `bypass_queue`, the device's queue may be stuck, so nothing waits for it."""
        self._is_after_failure = True
        self._bypass_queue = bypass_queue

    def watch(self, get_version: Callable[[], Any]) -> None:
        """The snapshot is no longer intact once this function gives another value."""
        if self.is_lazy:
            self._watched_versions.append((get_version, get_version()))

    def per_process_digests(self) -> dict[str, str]:
        """A hash of each per-process part, by path."""
        digests = {path: xxhash.xxh3_64(json.dumps(node).encode()) for path, node in self.per_process.items()}
        for entry in self.entries:
            if entry.writer != "each":
                continue
            path = entry.place.prefix.partition("@")[0]
            backend = backend_of(entry.value)
            for shard in backend.shards(entry.value):
                fetch = backend.fetcher(shard.data)
                digests[path].update(as_bytes(fetch()))
        return {path: digest.hexdigest() for path, digest in digests.items()}

    def capture(self, x: Any, path: str, *, is_optimizer_state: bool = False) -> Node:
        """Return the node of `x`, and add its arrays. An optimizer's change only in its step, so need no copies."""
        if _is_list_of_finite_numbers(x):  # A shortcut, as for a long list of losses.
            return x.copy()
        if is_array(x):
            self.add_array(Place(path), x, "first", copy_up_to=0 if is_optimizer_state else _MAX_COPIED_ELEMENTS)
            return {"array": backend_of(x).kind(x)}
        if isinstance(x, Enum):
            return self.capture(x.value, path)
        if isinstance(x, float) and not math.isfinite(x):
            return {"float": repr(x)}
        if x is None or isinstance(x, str | int | float):
            return x
        if isinstance(x, bytes):
            self.add_array(Place(path), np.frombuffer(x, np.uint8), "first")
            return {"array": "bytes"}
        if isinstance(x, PurePath):
            return {"path": str(x)}
        if isinstance(x, Late):
            node: dict[str, Any] = {}
            self._defer(lambda: node.update(self.capture(x.get(), path)))
            return node
        if isinstance(x, PerProcess):
            return self._capture_per_process(path, partial(self.capture, x.value))
        return self._capture_by_kind(x, path, is_optimizer_state)

    def add_array(self, place: Place, x: Array, writer: Literal["first", "any"], *, copy_up_to: float = 0) -> None:
        """Add an array to write. A lazy snapshot copies it if it has up to `copy_up_to` elements, or is NumPy's."""
        backend = backend_of(x)
        try:
            shape, dtype = place.describe(x)
            if dtype not in DTYPES:
                raise UsageError(f"its dtype is {dtype}. Convert it to numbers, or to a list")
        except UsageError as error:
            raise UsageError(f"{place.label} cannot be in a checkpoint: {error}.") from None
        if self.is_lazy and _needs_copy(x, shape, copy_up_to):
            x = backend.detached(x)
        self.watch(partial(backend.version, x))
        self.entries.append(Entry(place, x, "each" if self._in_per_process else writer))

    def base_of(self, placed: PlacedModel) -> FrozenBase | None:
        model = placed.model
        if model.base is None:
            return None
        key = (placed.path, model.base, *model.trains)
        if key not in self._cache.bases:
            self._cache.bases[key] = FrozenBase(placed, self.process_group)
        return self._cache.bases[key]

    def _defer(self, work: Callable[[], object]) -> None:
        self._deferred.append((work, self._in_per_process))

    def _capture_by_kind(self, x: Any, path: str, is_optimizer_state: bool) -> Node:
        kind = kind_of(x)
        match kind:
            case Branch():
                if (meaning := codes.of_array(x)) is not None:
                    self.quantized[child_path(path, "codes")] = meaning
                return self._capture_branch(kind, path, is_optimizer_state)
            case Holder(per_process=True):
                return self._capture_per_process(path, partial(self._capture_holder, kind))
            case Holder():
                return self._capture_holder(kind, path)
            case Model():
                return self._capture_model(kind, path, type(x))
            case Optimizer():
                content: dict[str, Any] = {}
                capture = partial(self._capture_optimizer, kind, x, path, content, self._in_per_process)
                self._optimizer_captures.append(capture)
                return {"optimizer": content}
        raise UsageError(
            f"{path} is a {type(x).__name__}, which a checkpoint cannot hold, since it uses no pickle. Give it "
            "state_dict and load_state_dict methods, or leave it out of the state."
        )

    def _capture_branch(self, branch: Branch, path: str, is_optimizer_state: bool) -> Node:
        nodes = {
            key: self.capture(child, child_path(path, key), is_optimizer_state=is_optimizer_state)
            for key, child in branch.children.items()
        }
        if branch.tag == "set":
            return {"set": [_key_node(member, path) for member in branch.children.values()]}
        if branch.tag == "list":
            return list(nodes.values())
        if branch.tag == "tuple":
            return {"tuple": list(nodes.values())}
        if all(type(key) is str for key in nodes):
            return {"dict": nodes}
        if len(set(map(str, nodes))) < len(nodes):
            raise UsageError(f"Two keys of {path or 'the state'} are the same as text. Rename one.")
        return {"items": [[_key_node(key, path), node] for key, node in nodes.items()]}

    def _capture_holder(self, holder: Holder, path: str) -> Node:
        node = self.capture(holder.get(), path)
        if holder.fixed:
            return node
        if not self._in_per_process:
            self.objects[path] = node
        return {"object": node}

    def _capture_per_process(self, path: str, capture: Callable[[str], Node]) -> Node:
        if self._in_per_process:
            return capture(path)
        self._in_per_process = True
        self.per_process[path] = capture(f"{path}@{self.process_group.rank}")
        self._in_per_process = False
        return {"process": None}

    def _capture_optimizer(
        self, kind: Optimizer, optimizer: Any, path: str, content: dict[str, Any], in_per_process: bool
    ) -> None:
        self._in_per_process = in_per_process
        finish = kind.capture(optimizer, self, path)
        self._defer(lambda: content.update(finish()))

    def _capture_model(self, model: Model, path: str, model_class: type) -> Node:
        """Buffers are added now, since a forward pass changes them. Parameters are watched, and added later."""
        placed = PlacedModel(path, model, self._layout_of(model, path, model_class))
        self.models.append(placed)
        base = None if self._in_per_process else self.base_of(placed)
        left_out = set(base.left_out(model) if base else ())
        for live, x in model.arrays.items():
            if live not in model.trains:
                self.add_array(placed.place(live), x, "first", copy_up_to=math.inf)
        parameters = [model.arrays[live] for live in model.trains if live not in left_out]
        self.watch(lambda: [backend_of(x).version(x) for x in parameters])
        if self.is_lazy:
            self._sample_checks.append(model.sample(parameters))
        content = {"framework": model.framework, "base": None, "extra": self.capture(model.extra, f"{path}%extra")}
        self._defer(partial(self._add_parameters, placed, base, left_out, content))
        return {"model": content}

    def _layout_of(self, model: Model, path: str, model_class: type) -> StateMap:
        key = (path, model_class, *model.arrays)
        if (layout := self._cache.layouts.get(key)) is None:
            mapped = model.layout().by_live
            layout = StateMap(piece for live in model.arrays for piece in mapped.get(live) or [Piece(live, live)])
            self._cache.layouts[key] = layout
        return layout

    def _add_parameters(
        self, placed: PlacedModel, base: FrozenBase | None, left_out: set[str], content: dict[str, Any]
    ) -> None:
        model = placed.model
        if base is not None:
            rewritten = base.find_rewritten(model, left_out, bypass_queue=self._bypass_queue)
            if rewritten and self._is_after_failure:  # The step that failed may have done it.
                self._is_spoilt = True
            left_out = left_out - rewritten
            content["base"] = base.record(left_out) if left_out else None
        for live in model.trains:
            if live not in left_out:
                self.add_array(placed.place(live), model.arrays[live], "any")
        for live, meaning in model.meanings().items():
            for piece in placed.layout.by_live.get(live, ()):
                self.quantized[f"{placed.path}/{piece.name}"] = meaning


def _needs_copy(x: Array, shape: tuple[int, ...], copy_up_to: float) -> bool:
    if isinstance(x, np.ndarray):  # It has no version that would show a change. A view of bytes cannot change.
        return not isinstance(x.base, bytes) and not isinstance(x, HostArray)
    return math.prod(shape) <= copy_up_to


def _is_list_of_finite_numbers(x: Any) -> bool:
    if type(x) is not list or not set(map(type, x)) <= {int, float}:
        return False
    try:
        return math.isfinite(sum(x))
    except OverflowError:
        return False


def _key_node(key: Any, path: str) -> Node:
    """The node of a dict's key, or of a set's member."""
    if type(key) is tuple:
        return {"tuple": [_key_node(item, path) for item in key]}
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    raise UsageError(f"{path or 'The state'} has a {type(key).__name__} as a key or member. Use text or numbers.")
