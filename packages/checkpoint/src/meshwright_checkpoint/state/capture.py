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
from meshwright.runtime.process_group import ProcessGroup
from meshwright.state_map import Piece
from meshwright_checkpoint.arrays import arrays_of, as_bytes
from meshwright_checkpoint.manifest import DTYPES
from meshwright_checkpoint.nodes import Node, child
from meshwright_checkpoint.state import Late, PerProcess, codes
from meshwright_checkpoint.state.bases import FrozenBase
from meshwright_checkpoint.state.kinds import Branch, Holder, Model, Optimizer, generators, kind_of
from meshwright_checkpoint.state.places import Entry, Place, PlacedModel

RANDOM = "%random"
# A snapshot that is held copies loose arrays of up to this many elements, which a step may change before it ends.
_SMALL = 2**18


@dataclass
class Memo:
    """What takes too long to find out at every step."""

    layouts: dict[Any, StateMap] = field(default_factory=dict)
    bases: dict[Any, FrozenBase] = field(default_factory=dict)


def root_path(kind: Any) -> str:
    return "" if isinstance(kind, Branch) else "state"


class Snapshot:
    """With `held`, it may be written later, for as long as `is_intact`. That is done after every step, and so
    leaves to `complete` whatever only an optimizer's step can change.

    The first one of a model with an adapter is a collective, which finds the fingerprint of its base.
    """

    def __init__(self, state: Any, peers: ProcessGroup, memo: Memo, *, random: bool, held: bool = False) -> None:
        self.peers = peers
        self.held = held
        self._memo = memo
        self.entries: list[Entry] = []
        self.models: list[PlacedModel] = []
        #: By path, the nodes that each process has for itself.
        self.own: dict[str, Node] = {}
        #: By path, the states of the other objects, which are taken to be the same in all processes.
        self.objects: dict[str, Node] = {}
        #: By the name of a tensor of codes, what they mean.
        self.quantized: dict[str, codes.Meaning] = {}
        self._is_after_failure = False
        self._aside = False
        self._is_doubtful = False
        self._samples: list[Callable[[bool], bool]] = []
        self._versions: list[tuple[Callable[[], Any], Any]] = []
        self._optimizers: list[Callable[[], None]] = []
        self._deferred: list[tuple[Callable[[], object], bool]] = []
        self._is_own = False
        try:
            self.root = self.node(state, root_path(kind_of(state)))
        except RecursionError:
            raise UsageError("The state contains itself, or is nested too deeply. Remove the cycle.") from None
        for name, holder in generators().items() if random else ():
            self._per_process(child(RANDOM, name), partial(self._holder, holder))
        for capture in self._optimizers:  # Their state is named after the models' parameters.
            capture()
        if not held:
            self.complete()

    def complete(self) -> None:
        for work, is_own in self._deferred:
            self._is_own = is_own
            work()
        self._deferred = []
        self._is_own = False

    def is_intact(self) -> bool:
        if self._is_doubtful or any(version() != then for version, then in self._versions):
            return False
        return all(is_unchanged(self._aside) for is_unchanged in self._samples)

    def note_failure(self, *, aside: bool) -> None:
        """A later step has failed. With `aside`, the device's queue may be stuck, and nothing must wait for it."""
        self._is_after_failure = True
        self._aside = aside

    def watch(self, version: Callable[[], Any]) -> None:
        """The snapshot is spoilt once this gives another value."""
        if self.held:
            self._versions.append((version, version()))

    def own_digests(self) -> dict[str, str]:
        """By path. Equal in the processes whose own parts are."""
        digests = {path: xxhash.xxh3_64(json.dumps(node).encode()) for path, node in self.own.items()}
        for entry in self.entries:
            if entry.writer == "each":
                arrays = arrays_of(entry.value)
                for shard in arrays.shards(entry.value):
                    digests[entry.place.prefix.partition("@")[0]].update(as_bytes(arrays.fetcher(shard.data)()))
        return {path: digest.hexdigest() for path, digest in digests.items()}

    def node(self, x: Any, path: str, *, steady: bool = False) -> Node:
        """`steady` arrays change only in an optimizer's step."""
        if type(x) is list and set(map(type, x)) <= {int, float} and _is_finite(x):  # Such as a long list of losses.
            return x.copy()
        if is_array(x):
            self.add(Place(path), x, "first", copies_up_to=0 if steady else _SMALL)
            return {"array": arrays_of(x).kind(x)}
        if isinstance(x, Enum):
            return self.node(x.value, path)
        if x is None or isinstance(x, str | int | float):
            return x if not isinstance(x, float) or math.isfinite(x) else {"float": repr(x)}
        if isinstance(x, bytes):
            self.add(Place(path), np.frombuffer(x, np.uint8), "first")
            return {"array": "bytes"}
        if isinstance(x, PurePath):
            return {"path": str(x)}
        if isinstance(x, Late):
            late: dict[str, Any] = {}
            self._deferred.append((lambda: late.update(self.node(x.get(), path)), self._is_own))
            return late
        if isinstance(x, PerProcess):
            return self._per_process(path, partial(self.node, x.value))
        match kind := kind_of(x):
            case Branch():
                if (meaning := codes.of_array(x)) is not None:
                    self.quantized[child(path, "codes")] = meaning
                return self._branch(kind, path, steady)
            case Holder(per_process=True):
                return self._per_process(path, partial(self._holder, kind))
            case Holder():
                return self._holder(kind, path)
            case Model():
                return self._model(kind, path, type(x))
            case Optimizer():
                content: dict[str, Any] = {}
                self._optimizers.append(partial(self._optimizer, kind, x, path, content, self._is_own))
                return {"optimizer": content}
        raise UsageError(
            f"{path} is a {type(x).__name__}, which a checkpoint cannot hold, since it uses no pickle. Give it "
            "state_dict and load_state_dict methods, or leave it out of the state."
        )

    def add(self, place: Place, x: Array, writer: Literal["first", "any"], *, copies_up_to: float = 0) -> None:
        arrays = arrays_of(x)
        try:
            shape, dtype = arrays.describe(x)
            if dtype not in DTYPES:
                raise UsageError(f"its dtype is {dtype}. Convert it to numbers, or to a list")
        except UsageError as error:
            raise UsageError(f"{place.label} cannot be in a checkpoint: {error}.") from None
        is_fixed = isinstance(x, np.ndarray) and isinstance(x.base, bytes)
        if self.held and not is_fixed and (math.prod(shape) <= copies_up_to or isinstance(x, np.ndarray)):
            x = arrays.detached(x)
        self.watch(partial(arrays.version, x))
        self.entries.append(Entry(place, x, "each" if self._is_own else writer))

    def _branch(self, branch: Branch, path: str, steady: bool) -> Node:
        nodes = {key: self.node(item, child(path, key), steady=steady) for key, item in branch.children.items()}
        if branch.tag == "set":
            return {"set": [_key(item, path) for item in branch.children.values()]}
        if branch.tag != "dict":
            return list(nodes.values()) if branch.tag == "list" else {"tuple": list(nodes.values())}
        if all(type(key) is str for key in nodes):
            return {"dict": nodes}
        if len(set(map(str, nodes))) < len(nodes):
            raise UsageError(f"Two keys of {path or 'the state'} are the same as text. Rename one.")
        return {"items": [[_key(key, path), node] for key, node in nodes.items()]}

    def _holder(self, holder: Holder, path: str) -> Node:
        node = self.node(holder.get(), path)
        if not (holder.fixed or self._is_own):
            self.objects[path] = node
        return node if holder.fixed else {"object": node}

    def _per_process(self, path: str, capture: Callable[[str], Node]) -> Node:
        if self._is_own:
            return capture(path)
        self._is_own = True
        self.own[path] = capture(f"{path}@{self.peers.rank}")
        self._is_own = False
        return {"process": None}

    def _optimizer(self, kind: Optimizer, x: Any, path: str, content: dict[str, Any], is_own: bool) -> None:
        self._is_own = is_own
        rest = kind.half.capture_optimizer(x, self, path)
        self._deferred.append((lambda: content.update(rest()), is_own))

    def _model(self, model: Model, path: str, kind: type) -> Node:
        if (layout := self._memo.layouts.get(key := (path, kind, *model.arrays))) is None:
            named = model.layout().by_live
            pieces = (piece for live in model.arrays for piece in named.get(live) or [Piece(live, live)])
            layout = self._memo.layouts[key] = StateMap(pieces)
        self.models.append(placed := PlacedModel(path, model, layout))
        base = None if self._is_own else self.base_of(placed)
        left_out = set(base.left_out(model) if base else ())
        for live, x in model.arrays.items():
            if live not in model.trains:
                self.add(placed.place(live), x, "first", copies_up_to=math.inf)
        trained = {live: model.arrays[live] for live in model.trains if live not in left_out}
        self.watch(lambda: [arrays_of(x).version(x) for x in trained.values()])
        if self.held:
            self._samples.append(model.sample(list(trained.values())))
        content = {"framework": model.framework, "base": None, "extra": self.node(model.extra, f"{path}%extra")}
        self._deferred.append((partial(self._complete_model, placed, base, left_out, content), self._is_own))
        return {"model": content}

    def _complete_model(
        self, placed: PlacedModel, base: FrozenBase | None, left_out: set[str], content: dict[str, Any]
    ) -> None:
        model = placed.model
        if base is not None:
            rewritten = base.find_rewritten(model, left_out, aside=self._aside)
            if rewritten and self._is_after_failure:  # The step that failed may have done it.
                self._is_doubtful = True
            left_out = left_out - rewritten
            content["base"] = base.record(left_out) if left_out else None
        for live in model.trains:
            if live not in left_out:
                self.add(placed.place(live), model.arrays[live], "any")
        for live, meaning in model.meanings().items():
            for piece in placed.layout.by_live.get(live, ()):
                self.quantized[f"{placed.path}/{piece.name}"] = meaning

    def base_of(self, placed: PlacedModel) -> FrozenBase | None:
        if placed.model.base is None:
            return None
        if (key := (placed.path, placed.model.base, *placed.model.trains)) not in self._memo.bases:
            self._memo.bases[key] = FrozenBase(placed, self.peers)
        return self._memo.bases[key]


def _is_finite(numbers: list[float]) -> bool:
    try:
        return math.isfinite(sum(numbers))
    except OverflowError:
        return False


def _key(key: Any, path: str) -> Node:
    if type(key) is tuple:
        return {"tuple": [_key(item, path) for item in key]}
    if key is None or isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    raise UsageError(f"{path or 'The state'} has a {type(key).__name__} as a key or member. Use text or numbers.")
