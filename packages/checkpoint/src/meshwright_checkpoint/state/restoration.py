"""Puts a checkpoint into a state. First it is compared, then read and verified, and only then is anything changed."""

import copy
import logging
import re
from collections.abc import Callable
from dataclasses import replace
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import MeshwrightError, UsageError
from meshwright.arrays import Array, is_array
from meshwright.errors import listing
from meshwright.state_map import Index, extent, whole
from meshwright_checkpoint.arrays import arrays_named, arrays_of, empty
from meshwright_checkpoint.manifest import DTYPES
from meshwright_checkpoint.nodes import Node, child, untag
from meshwright_checkpoint.reading import Request, Saved
from meshwright_checkpoint.state import Parts, PerProcess, codes
from meshwright_checkpoint.state.capture import RANDOM, Snapshot, root_path
from meshwright_checkpoint.state.kinds import Branch, Holder, Model, Optimizer, generators, kind_of
from meshwright_checkpoint.state.places import Place

#: Gives a restored value, once everything has been read.
Later = Callable[[], Any]
_CONTAINERS: dict[str, Any] = {"dict": dict, "items": dict, "list": list, "tuple": tuple, "set": set}
_log = logging.getLogger("meshwright.checkpoint")


class Restoration:
    """`current` is a snapshot of the state as it is. Its processes have equal own parts at the paths in `alike`."""

    def __init__(self, saved: Saved, state: Any, current: Snapshot, alike: set[str], mesh: Any) -> None:
        self.saved = saved
        self.manifest = saved.manifest
        self.current = current
        self._alike = alike
        self._same_processes = (len(self.manifest.processes), self.manifest.mesh) == (current.peers.size, mesh)
        self._requests: list[Request] = []
        self._differences: list[str] = []
        self._afresh: list[str] = []
        self._unasked: list[str] = []
        self._taken: set[str] = set()
        self._compare_codes()
        self._laters = [self.plan(self.manifest.state, state, root_path(kind_of(state)))]
        for name, holder in generators().items():
            if (path := child(RANDOM, name)) in current.own and path in self.manifest.processes[0]:
                self._laters.append(self._per_process(path, partial(self._holder, holder, None)))
        if self._differences:
            raise UsageError(
                f"{saved.location} does not fit this state: {listing(self._differences, 4)}. "
                "Build the state as it was saved, or use another folder."
            )

    def read(self) -> None:
        self.saved.read_all(self._requests)
        self._requests = [replace(request, trial=False) for request in self._requests if request.trial]

    def apply(self) -> None:
        try:
            self.saved.read_all(self._requests)
        except MeshwrightError as error:
            raise MeshwrightError(
                f"{error}, though it was whole a moment ago. The state is now only part restored."
            ) from None
        for later in self._laters:
            later()
        if self._unasked and not self.current.peers.rank:
            _log.warning("%s also holds %s, which the state lacks.", self.saved.location, listing(self._unasked))
        if self._afresh and not self.current.peers.rank:
            left = dict.fromkeys("the random generators" if "random/" in path else path for path in self._afresh)
            _log.warning("The processes or the mesh have changed, so these start afresh: %s.", listing(left))

    def differs(self, how: str) -> Later:
        self._differences.append(how)
        return lambda: None

    def plan(self, node: Node, target: Any, path: str, *, fixed: bool = True) -> Later:
        """The target says where arrays go. Unless its shape is `fixed`, the checkpoint's wins, in new containers."""
        tag, content = untag(node)
        kind = None if is_array(target) else kind_of(target)
        if isinstance(target, PerProcess):
            own = partial(self._inside, target)
            return self._per_process(path, own, target) if tag == "process" else own(node, path)
        if isinstance(kind, Holder):
            own = partial(self._holder, kind, target, fixed=fixed)
            return self._per_process(path, own, target) if tag == "process" else own(node, path)
        if isinstance(kind, Model) and tag == "model":
            return self._model(kind, content, path, target)
        if isinstance(kind, Optimizer) and tag == "optimizer":
            later: Later = kind.half.restore_optimizer(target, content, self, path)
            return later
        if isinstance(kind, Model | Optimizer) or tag in ("model", "optimizer", "object", "process"):
            return self._unlike(path, tag, target)
        if tag in _CONTAINERS:
            if kind is not None and (kind.tag == "dict") != (_CONTAINERS[tag] is dict):
                kind = None
            if kind is None and fixed and (_has_arrays(target) or not path):
                return self._unlike(path, tag, target)
            return self._branch(tag, content, kind, target, path, fixed)
        if fixed and kind is not None and _has_arrays(target):
            return self._unlike(path, tag, target)
        if tag == "array":
            return self._loose_array(content, target, path, fixed)
        value = {"float": float, "path": Path}.get(tag, lambda x: x)(content)
        return lambda: type(target)(value) if isinstance(target, Enum) else value

    def array(self, place: Place, target: Array, *, any_dtype: bool = False, room: Array = None) -> Later:
        """Gives the values of the target's boxes in this process. With `room`, its one box is read into that."""
        arrays = arrays_of(target)
        shape, dtype = arrays.describe(target)
        for name, sizes in place.shapes(shape).items():
            if (tensor := self.manifest.tensors.get(name)) is None:
                return self.differs(f"it lacks {name}")
            if tensor.shape != sizes and not any(piece.part for piece in place.layout.by_live[place.live]):
                return self.differs(f"{name} was {tensor.shape} and is {sizes}")
            if tensor.dtype != dtype and not any_dtype:
                return self.differs(f"{name} was {tensor.dtype} and is {dtype}")
            self._taken.add(name)
            dtype = tensor.dtype
            any_dtype = False
        return self._ask(place, arrays.boxes(target), dtype, room)

    def into(self, place: Place, target: Array, *, any_dtype: bool = False) -> Later:
        """Where it is cheap, this reads twice: to verify, and then straight into the target."""
        arrays = arrays_of(target)
        room = arrays.memory(target) if self.saved.is_cached and not any_dtype else None
        values = self.array(place, target, any_dtype=any_dtype, room=room)
        return lambda: target if room is not None else arrays.fill(target, values())

    def check_all_taken(self, prefix: str, *, but: Callable[[str], bool] = lambda name: False) -> None:
        for name in self.manifest.tensors:
            if name.startswith(prefix) and name not in self._taken and not but(name):
                self.differs(f"the state lacks {name}")

    def _compare_codes(self) -> None:
        meanings = {_unranked(name): meaning for name, meaning in self.manifest.quantized.items()}
        for name, now in self.current.quantized.items():
            if how := codes.difference(meanings.get(_unranked(name), {}), now):
                self.differs(f"{name} {how}")

    def _ask(self, place: Place, boxes: list[Index], dtype: str, room: Array = None) -> Later:
        values = [empty(extent(index), DTYPES[dtype]) for index in boxes] if room is None else [room]
        for index, value in zip(boxes, values, strict=True):
            overlaps = place.overlaps(index)
            self._requests += [Request(name, part.index, part.of(value), room is not None) for name, part in overlaps]
        return lambda: [values.pop(0) for _ in boxes]  # Each is freed as soon as it has been used.

    def _unlike(self, path: str, tag: str, target: Any) -> Later:
        return self.differs(f"{path or 'the whole'} was saved as {tag!r} and is a {type(target).__name__}")

    def _loose_array(self, kind: str, target: Any, path: str, fixed: bool) -> Later:
        if (tensor := self.manifest.tensors.get(path)) is None or path in self._taken:
            raise self.saved.invalid(f"its state names {path!a}, which it lacks or has named before")
        # Only a new JAX scalar can be weakly typed, as this one was.
        has_room = is_array(target) and not isinstance(target, np.generic) and (kind != "weak" or target.shape != ())
        if has_room and (fixed or arrays_of(target).describe(target) == (tensor.shape, tensor.dtype)):
            return self.into(Place(path), target)
        framework = {"torch": "torch", "jax": "jax", "weak": "jax", "key": "jax"}.get(kind.partition(":")[0], "numpy")
        try:
            arrays = arrays_named(framework)
        except ImportError:
            return self.differs(f"{path} is of {framework}, which is not installed")
        self._taken.add(path)
        values = self._ask(Place(path), [whole(tensor.shape)], tensor.dtype)
        return lambda: arrays.create(values()[0], kind)

    def _branch(self, tag: str, content: Any, kind: Branch | None, target: Any, path: str, fixed: bool) -> Later:
        if tag == "items":
            nodes = {self.plan(key, None, path)(): node for key, node in content}
        else:
            nodes = content if tag == "dict" else dict(enumerate(content))
        targets = {} if kind is None else kind.children
        kept = {k: x for k, x in targets.items() if k not in nodes and Parts in (type(target), type(x))}
        targets = {key: item for key, item in targets.items() if key not in kept}
        if isinstance(target, Parts):
            nodes = {key: node for key, node in nodes.items() if key in targets}
        if not path and targets and tag == "dict":  # At the top, a part may be restored alone.
            self._unasked = [key for key in nodes if key not in targets]
            nodes = {key: node for key, node in nodes.items() if key in targets}
        if _is_record(kind, target):  # It may have gained optional fields.
            nodes = {key: None for key, item in targets.items() if item is None} | nodes
        if nodes.keys() != targets.keys() and fixed and (_has_arrays(target) or _is_record(kind, target) or not path):
            for key in (key for key in targets if key not in nodes):
                self.differs(f"it lacks {child(path, key)}")
            for key in (key for key in nodes if key not in targets and targets):
                self.differs(f"the state lacks {child(path, key)}")
        laters = {key: self.plan(node, targets.get(key), child(path, key), fixed=fixed) for key, node in nodes.items()}
        if kind is not None and kind.mutable and not fixed:  # Its owner may clear it before loading what we give.
            kind = kind_of(copy.copy(target))  # type: ignore[assignment]

        def rebuild() -> Any:
            children = {key: later() for key, later in laters.items()} | kept
            if kind is not None:
                return kind.rebuild(children)
            return children if _CONTAINERS[tag] is dict else _CONTAINERS[tag](children.values())

        return rebuild

    def _holder(self, holder: Holder, target: Any, node: Node, path: str, *, fixed: bool = True) -> Later:
        tag, content = untag(node)
        if not holder.fixed and tag != "object":
            return self._unlike(path, tag, target)
        if not holder.fixed and self._same_processes:  # It may have differed between them.
            _, content = untag(self.manifest.processes[self.current.peers.rank].get(path, node))
        state = self.plan(node if holder.fixed else content, holder.get(), path, fixed=fixed and holder.fixed)
        return _in_place(target, lambda: holder.set(state()))

    def _inside(self, target: PerProcess[Any], node: Node, path: str) -> Later:
        value = self.plan(node, target.value, path)
        return _in_place(target, lambda: setattr(target, "value", value()))

    def _per_process(self, path: str, plan: Callable[[Node, str], Later], target: Any = None) -> Later:
        """Other processes can take over only what was, and is, the same in all."""
        if self._same_processes:
            rank = self.current.peers.rank
        elif path in self._alike and self.saved.was_alike(path):
            rank = 0
        else:
            self._afresh.append(path)
            return lambda: target
        if path not in self.manifest.processes[rank]:
            return self.differs(f"it lacks {path} of rank {rank}")
        return plan(self.manifest.processes[rank][path], f"{path}@{rank}")

    def _model(self, model: Model, content: dict[str, Any], path: str, target: Any) -> Later:
        placed = next(each for each in self.current.models if _unranked(each.path) == _unranked(path))
        places = {live: placed.place(live, f"{path}/") for live in model.arrays}
        base = self.current.base_of(placed) if path == _unranked(path) else None
        then = content["base"]
        left_out = {live for live in base.paths if places[live].label not in self.manifest.tensors} if base else set()
        if then is not None:
            if then.get("fingerprint") != (now := base.record(left_out) if base else {}).get("fingerprint"):
                return self.differs(f"the frozen base of {path} was {_base(then)} and is {_base(now)}")
            if base and (changed := left_out & base.changed(model)):
                return self.differs(f"{places[min(changed)].label} was frozen then, and has changed")
        crossing = content["framework"] != model.framework
        passed = (left_out if then else set()) | (model.optional if crossing else set())
        laters = {live: self.into(places[live], x) for live, x in model.arrays.items() if live not in passed}
        # JAX keeps random streams in a model, and PyTorch outside it.
        self.check_all_taken(f"{path}/", but=lambda name: crossing and name.endswith((".key", ".count")))
        extra = self.plan(content["extra"], model.extra, f"{path}%extra", fixed=False)

        def load() -> None:
            model.load({live: later() for live, later in laters.items()}, extra())
            if base is not None:
                base.restored(model, laters)

        return _in_place(target, load)


def _in_place(target: Any, change: Callable[[], object]) -> Later:
    def later() -> Any:
        change()
        return target

    return later


def _unranked(path: str) -> str:
    return re.sub(r"@\d+", "", path)


def _base(record: dict[str, Any]) -> str:
    if not record:
        return "under no adapter"
    revision = f" at {record['revision']}" if record.get("revision") else ""
    return f"{record.get('name') or 'a model'}{revision} with the fingerprint {record.get('fingerprint')}"


def _is_record(kind: Branch | None, target: Any) -> bool:
    return kind is not None and kind.tag == "dict" and not hasattr(target, "keys")


def _has_arrays(x: Any) -> bool:
    """Or anything else that is more than plain data."""
    if is_array(x):
        return not isinstance(x, np.generic)
    kind = kind_of(x)
    return any(map(_has_arrays, kind.children.values())) if isinstance(kind, Branch) else kind is not None
