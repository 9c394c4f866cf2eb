"""Loads a checkpoint into a state. First it is compared, then read and verified, and only then is anything changed."""

import copy
import logging
import re
from collections.abc import Callable
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from meshwright import UsageError
from meshwright.arrays import is_array
from meshwright.errors import listing
from meshwright.state_map import full_index
from meshwright_checkpoint import arrays
from meshwright_checkpoint.nodes import Node, child_path, untag
from meshwright_checkpoint.reading import Saved
from meshwright_checkpoint.state import Parts, PerProcess, codes
from meshwright_checkpoint.state.capture import GENERATORS_PATH, Snapshot, root_path
from meshwright_checkpoint.state.kinds import Branch, Holder, Model, Optimizer, generators, kind_of
from meshwright_checkpoint.state.places import Place
from meshwright_checkpoint.state.read_plan import Deferred, Mismatches, ReadPlan

_CONTAINER_BY_TAG: dict[str, Any] = {"dict": dict, "items": dict, "list": list, "tuple": tuple, "set": set}
_LEAF_TYPE_BY_TAG = {"float": float, "path": Path}
_FRAMEWORK_BY_ARRAY_KIND = {"torch": "torch", "jax": "jax", "weak": "jax", "key": "jax"}
_log = logging.getLogger("meshwright.checkpoint")


class Restoration:
    """One attempt to restore a step. Making one compares it with the state. Then call `read`, and then `apply`.

    Args:
        saved: The step.
        state: What to fill.
        current: A snapshot of that state as it is.
        uniform_paths: The paths of the state's per-process parts that now are equal on all ranks.
        mesh: The current mesh, in the manifest's form.
    """

    def __init__(
        self, saved: Saved, state: Any, current: Snapshot, uniform_paths: set[str], mesh: dict[str, int] | None
    ) -> None:
        self.saved = saved
        self.manifest = saved.manifest
        self.current = current
        self.mismatches = Mismatches()
        self.reads = ReadPlan(saved, self.mismatches)
        self._uniform_paths = uniform_paths
        self._has_same_ranks = len(self.manifest.processes) == current.process_group.size and self.manifest.mesh == mesh
        self._unrestored_paths: list[str] = []
        self._unexpected_keys: list[str] = []
        self._compare_quantization()
        self._assignments = [self.plan(self.manifest.state, state, root_path(state))]
        for name, holder in generators().items():
            path = child_path(GENERATORS_PATH, name)
            if path in current.per_process and path in self.manifest.processes[0]:
                self._assignments.append(self._plan_per_process(path, partial(self._plan_holder, holder, None)))
        if self.mismatches:
            raise UsageError(
                f"{saved.location} does not fit this state: {listing(self.mismatches, 4)}. "
                "Build the state as it was saved, or use another folder."
            )

    def read(self) -> None:
        """Read and verify. The state is not changed yet."""
        self.reads.read_and_verify()

    def apply(self) -> None:
        """Change the state."""
        self.reads.read_in_place()
        for assign in self._assignments:
            assign()
        if self.current.process_group.rank == 0:
            self._warn_of_what_was_left()

    def plan(self, node: Node, target: Any, path: str, *, strict: bool = True) -> Deferred:
        """Compare a node with its target, and plan its reads. The result restores the value, and gives it.

        The target says where arrays go. Unless `strict`, the checkpoint's structure wins, in new containers.
        """
        tag, content = untag(node)
        kind = None if is_array(target) else kind_of(target)
        if isinstance(target, PerProcess):
            return self._plan_for_rank(node, target, path, partial(self._plan_wrapped, target))
        if isinstance(kind, Holder):
            return self._plan_for_rank(node, target, path, partial(self._plan_holder, kind, target, strict=strict))
        if isinstance(kind, Model) and tag == "model":
            return self._plan_model(kind, content, path, target)
        if isinstance(kind, Optimizer) and tag == "optimizer":
            return kind.restore(target, content, self, path)
        if isinstance(kind, Model | Optimizer) or tag in ("model", "optimizer", "object", "process"):
            return self._wrong_type(path, tag, target)
        if tag in _CONTAINER_BY_TAG:
            if kind is not None and (kind.tag == "dict") != _is_mapping_tag(tag):
                kind = None
            if kind is None and strict and (_has_arrays(target) or not path):
                return self._wrong_type(path, tag, target)
            return self._plan_branch(tag, content, kind, target, path, strict)
        if strict and kind is not None and _has_arrays(target):
            return self._wrong_type(path, tag, target)
        if tag == "array":
            return self._plan_array(content, target, path, strict)
        value = _LEAF_TYPE_BY_TAG[tag](content) if tag in _LEAF_TYPE_BY_TAG else content
        if isinstance(target, Enum):
            return partial(type(target), value)
        return lambda: value

    def _warn_of_what_was_left(self) -> None:
        if self._unexpected_keys:
            keys = listing(self._unexpected_keys)
            _log.warning("%s also holds %s, which the state lacks.", self.saved.location, keys)
        if self._unrestored_paths:
            names = ["the random generators" if "random/" in path else path for path in self._unrestored_paths]
            distinct = dict.fromkeys(names)
            _log.warning("The processes or the mesh have changed, so these start afresh: %s.", listing(distinct))

    def _compare_quantization(self) -> None:
        saved_meanings = {_without_rank(name): meaning for name, meaning in self.manifest.quantized.items()}
        for name, meaning in self.current.quantized.items():
            if difference := codes.difference(saved_meanings.get(_without_rank(name), {}), meaning):
                self.mismatches.report(f"{name} {difference}")

    def _wrong_type(self, path: str, tag: str, target: Any) -> Deferred:
        return self.mismatches.report(f"{path or 'the whole'} was saved as {tag!r} and is a {type(target).__name__}")

    def _plan_array(self, array_kind: str, target: Any, path: str, strict: bool) -> Deferred:
        """An array outside any model or optimizer. It goes into its target if it can, and else is made anew."""
        tensor = self.manifest.tensors.get(path)
        if tensor is None or path in self.reads.used_names:
            raise self.saved.invalid_manifest(f"its state names {path!a}, which it lacks or has named before")
        if _can_fill(target, array_kind) and (strict or _describe(target) == (tensor.shape, tensor.dtype)):
            return self.reads.fill(Place(path), target)
        framework = _FRAMEWORK_BY_ARRAY_KIND.get(array_kind.partition(":")[0], "numpy")
        try:
            backend = arrays.backend(framework)
        except ImportError:
            return self.mismatches.report(f"{path} is of {framework}, which is not installed")
        self.reads.used_names.add(path)
        values = self.reads.request(Place(path), [full_index(tensor.shape)], tensor.dtype)
        return lambda: backend.create(values()[0], array_kind)

    def _plan_branch(
        self, tag: str, content: Any, kind: Branch | None, target: Any, path: str, strict: bool
    ) -> Deferred:
        nodes = self._child_nodes(tag, content, path)
        children = {} if kind is None else kind.children
        # Optional parts that the checkpoint lacks stay as they are.
        untouched = {key: x for key, x in children.items() if key not in nodes and Parts in (type(target), type(x))}
        targets = {key: x for key, x in children.items() if key not in untouched}
        if isinstance(target, Parts):
            nodes = {key: node for key, node in nodes.items() if key in targets}
        if not path and targets and tag == "dict":  # At the top, a part may be restored alone.
            self._unexpected_keys = [key for key in nodes if key not in targets]
            nodes = {key: node for key, node in nodes.items() if key in targets}
        is_record = _is_record(kind, target)
        if is_record:  # It may have gained optional fields.
            nodes = {key: None for key, x in targets.items() if x is None} | nodes
        if strict and nodes.keys() != targets.keys() and (_has_arrays(target) or is_record or not path):
            self._report_other_keys(nodes, targets, path)
        planned = {
            key: self.plan(node, targets.get(key), child_path(path, key), strict=strict) for key, node in nodes.items()
        }
        if kind is not None and kind.mutable and not strict:  # Its owner may clear it before loading what we give.
            kind = kind_of(copy.copy(target))  # type: ignore[assignment]

        def rebuild() -> Any:
            restored = {key: restore() for key, restore in planned.items()} | untouched
            if kind is not None:
                return kind.rebuild(restored)
            return restored if _is_mapping_tag(tag) else _CONTAINER_BY_TAG[tag](restored.values())

        return rebuild

    def _child_nodes(self, tag: str, content: Any, path: str) -> dict[Any, Node]:
        """A container's nodes, by key or position."""
        if tag != "items":
            return content if tag == "dict" else dict(enumerate(content))
        nodes = {}
        for key_node, node in content:
            restore_key = self.plan(key_node, None, path)
            nodes[restore_key()] = node
        return nodes

    def _report_other_keys(self, nodes: dict[Any, Node], targets: dict[Any, Any], path: str) -> None:
        if not targets:  # An empty container takes whatever was saved.
            return
        for key in targets:
            if key not in nodes:
                self.mismatches.report(f"it lacks {child_path(path, key)}")
        for key in nodes:
            if key not in targets:
                self.mismatches.report(f"the state lacks {child_path(path, key)}")

    def _plan_holder(self, holder: Holder, target: Any, node: Node, path: str, *, strict: bool = True) -> Deferred:
        if not holder.fixed:  # Then its state is wrapped in an "object" node.
            tag, _ = untag(node)
            if tag != "object":
                return self._wrong_type(path, tag, target)
            if self._has_same_ranks:  # It may have differed between them.
                node = self.manifest.processes[self.current.process_group.rank].get(path, node)
            _, node = untag(node)
        state = self.plan(node, holder.get(), path, strict=strict and holder.fixed)
        return _in_place(target, lambda: holder.set(state()))

    def _plan_wrapped(self, target: PerProcess[Any], node: Node, path: str) -> Deferred:
        value = self.plan(node, target.value, path)
        return _in_place(target, lambda: setattr(target, "value", value()))

    def _plan_for_rank(
        self, node: Node, target: Any, path: str, plan_node: Callable[[Node, str], Deferred]
    ) -> Deferred:
        """Plan this rank's own node, if each rank saved one, and otherwise the shared one."""
        tag, _ = untag(node)
        return self._plan_per_process(path, plan_node, target) if tag == "process" else plan_node(node, path)

    def _plan_per_process(self, path: str, plan_node: Callable[[Node, str], Deferred], target: Any = None) -> Deferred:
        """On other ranks or another mesh, only what was and is the same on all ranks can be restored."""
        if self._has_same_ranks:
            rank = self.current.process_group.rank
        elif path in self._uniform_paths and self.saved.was_same_on_all_ranks(path):
            rank = 0
        else:
            self._unrestored_paths.append(path)
            return lambda: target
        nodes = self.manifest.processes[rank]
        if path not in nodes:
            return self.mismatches.report(f"it lacks {path} of rank {rank}")
        return plan_node(nodes[path], f"{path}@{rank}")

    def _plan_model(self, model: Model, content: dict[str, Any], path: str, target: Any) -> Deferred:
        shared_path = _without_rank(path)
        placed = next(placed for placed in self.current.models if _without_rank(placed.path) == shared_path)
        places = {live: placed.place(live, f"{path}/") for live in model.arrays}
        base = self.current.base_of(placed) if path == shared_path else None
        skipped: set[str] = set()
        if (saved_base := content["base"]) is not None:
            base_paths = base.paths if base else []
            left_out = {live for live in base_paths if places[live].label not in self.manifest.tensors}
            current_base = base.record(left_out) if base else {}
            if saved_base.get("fingerprint") != current_base.get("fingerprint"):
                return self.mismatches.report(
                    f"the frozen base of {path} was {_describe_base(saved_base)} and is {_describe_base(current_base)}"
                )
            changed = left_out & base.changed(model) if base else set()
            if changed:
                return self.mismatches.report(f"{places[min(changed)].label} was frozen then, and has changed")
            if saved_base:
                skipped |= left_out
        is_other_framework = content["framework"] != model.framework
        # A stream that was not saved as it is now starts anew, as when a model's layers are stacked in another way.
        skipped |= {
            live
            for live in model.optional
            if is_other_framework or not self.reads.has(places[live], model.arrays[live])
        }
        planned = {live: self.reads.fill(places[live], x) for live, x in model.arrays.items() if live not in skipped}
        # JAX keeps random streams in a model, and PyTorch outside it.
        ignored_suffixes = (".key", ".count") if is_other_framework else ("rngs.key", "rngs.count")
        self.reads.check_all_used(f"{path}/", ignore=lambda name: name.endswith(ignored_suffixes))
        extra = self.plan(content["extra"], model.extra, f"{path}%extra", strict=False)

        def load() -> None:
            model.load({live: restore() for live, restore in planned.items()}, extra())
            if base is not None:
                base.note_restored(model, planned)

        return _in_place(target, load)


def _in_place(target: Any, change: Callable[[], object]) -> Deferred:
    def restore() -> Any:
        change()
        return target

    return restore


def _without_rank(path: str) -> str:
    return re.sub(r"@\d+", "", path)


def _is_mapping_tag(tag: str) -> bool:
    return _CONTAINER_BY_TAG[tag] is dict


def _can_fill(target: Any, array_kind: str) -> bool:
    if not is_array(target) or isinstance(target, np.generic):
        return False
    return array_kind != "weak" or target.shape != ()  # Only a new JAX scalar can be weakly typed.


def _describe(x: Any) -> tuple[tuple[int, ...], str]:
    return arrays.backend_of(x).describe(x)


def _describe_base(record: dict[str, Any]) -> str:
    if not record:
        return "under no adapter"
    revision = f" at {record['revision']}" if record.get("revision") else ""
    return f"{record.get('name') or 'a model'}{revision} with the fingerprint {record.get('fingerprint')}"


def _is_record(kind: Branch | None, target: Any) -> bool:
    """Whether it has fixed fields, as a dataclass or a named tuple does."""
    return kind is not None and kind.tag == "dict" and not hasattr(target, "keys")


def _has_arrays(x: Any) -> bool:
    """Whether it holds an array, or anything else that is more than plain data."""
    if is_array(x):
        return not isinstance(x, np.generic)
    kind = kind_of(x)
    if isinstance(kind, Branch):
        return any(map(_has_arrays, kind.children.values()))
    return kind is not None
