"""Decides which frozen base weights a checkpoint leaves out, as under LoRA, and what it records in their place."""

import math
from collections.abc import Iterable
from typing import Any

from meshwright import UsageError
from meshwright.runtime.process_group import ProcessGroup
from meshwright_checkpoint.arrays import backend_of
from meshwright_checkpoint.state.fingerprint import fingerprints
from meshwright_checkpoint.state.kinds import Model
from meshwright_checkpoint.state.places import Entry, PlacedModel


class FrozenBase:
    """The base weights under a model's adapter, as a store first saw them. Making one is a collective."""

    def __init__(self, placed: PlacedModel, process_group: ProcessGroup) -> None:
        model = placed.model
        assert model.base is not None
        self._base = model.base
        #: The paths of the base's parameters in the live model.
        self.paths = sorted(model.base.paths & model.trains.keys())
        self._fingerprints = {} if model.base.fingerprint else _fingerprint_each(placed, self.paths, process_group)
        self._versions = self._current_versions(model)
        self._digests = _digests(model, self.paths, bypass_queue=False)
        self._rewritten: set[str] = set()
        # One framework's frozen scalar may be the other's buffer, which must then be in the checkpoint.
        self._always_saved = {live for live in self.paths if _holds_only_scalars(placed, live)}

    def changed(self, model: Model) -> set[str]:
        """The weights that have a new version, or that `find_rewritten` has found. This reads no values."""
        versions = self._current_versions(model)
        return self._rewritten | {live for live in self.paths if versions[live] != self._versions[live]}

    def find_rewritten(self, model: Model, paths: Iterable[str], *, bypass_queue: bool) -> set[str]:
        """Read these weights, to find a change that left their versions alone, as one through `.data` does."""
        digests = _digests(model, paths, bypass_queue=bypass_queue)
        rewritten = {live for live, digest in digests.items() if digest != self._digests.get(live, digest)}
        self._rewritten |= rewritten
        return rewritten

    def left_out(self, model: Model) -> list[str]:
        """The weights that need not be saved: never one that has trained or changed."""
        self._always_saved |= self.changed(model)
        self._always_saved |= {live for live in self.paths if model.trains[live]}
        if not any(model.trains.values()):  # Such as a moving average of the weights, which is saved whole.
            return []
        return [live for live in self.paths if live not in self._always_saved]

    def note_restored(self, model: Model, paths: Iterable[str]) -> None:
        """A restore has filled these weights, so later checkpoints must hold them too."""
        self._versions = self._current_versions(model)
        self._always_saved.update(paths)

    def record(self, paths: Iterable[str]) -> dict[str, Any]:
        """The manifest's `base`, which stands for these weights."""
        fingerprint = self._base.fingerprint
        if not fingerprint:
            total = sum(self._fingerprints[live] for live in paths) % 2**64
            fingerprint = f"{total:016x}"
        return {"name": self._base.name, "revision": self._base.revision, "fingerprint": fingerprint}

    def _current_versions(self, model: Model) -> dict[str, Any]:
        versions = {}
        for live in self.paths:
            weight = model.arrays[live]
            versions[live] = backend_of(weight).version(weight)
        return versions


def _holds_only_scalars(placed: PlacedModel, live: str) -> bool:
    shapes = placed.place(live).shapes(tuple(placed.model.arrays[live].shape))
    return all(math.prod(shape) == 1 for shape in shapes.values())


def _fingerprint_each(placed: PlacedModel, paths: list[str], process_group: ProcessGroup) -> dict[str, int]:
    entries = (Entry(placed.place(live, prefix=""), placed.model.arrays[live], writer="any") for live in paths)
    try:
        return dict(zip(paths, fingerprints(entries, process_group), strict=True))
    except UsageError as error:
        raise UsageError(f"Load the base of {placed.path} first, which checkpoints do not hold.") from error


def _digests(model: Model, paths: Iterable[str], *, bypass_queue: bool) -> dict[str, int]:
    return model.digests({live: model.arrays[live] for live in paths}, bypass_queue)
