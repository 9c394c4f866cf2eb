"""Decides which frozen weights a checkpoint leaves out, and what it records in their place."""

from collections.abc import Iterable
from typing import Any

from meshwright import UsageError
from meshwright.runtime.process_group import ProcessGroup
from meshwright_checkpoint.arrays import arrays_of
from meshwright_checkpoint.state.fingerprint import fingerprints
from meshwright_checkpoint.state.kinds import Model
from meshwright_checkpoint.state.places import Entry, PlacedModel


class FrozenBase:
    """The base under a model's adapter, as a store first saw it. Making one is a collective."""

    def __init__(self, placed: PlacedModel, peers: ProcessGroup) -> None:
        model = placed.model
        assert model.base is not None
        self._base = model.base
        self.paths = sorted(model.base.paths & model.trains.keys())
        entries = (Entry(placed.place(live, ""), model.arrays[live], "any") for live in self.paths)
        try:
            self._sums = (
                {} if model.base.fingerprint else dict(zip(self.paths, fingerprints(entries, peers), strict=True))
            )
        except UsageError as error:
            raise UsageError(f"Load the base of {placed.path} first, which checkpoints do not hold.") from error
        self._versions = self._versions_in(model)
        self._digests = _digests(model, self.paths, aside=False)
        self._rewritten: set[str] = set()
        self._saved: set[str] = set()

    def changed(self, model: Model) -> set[str]:
        """What has a new version, or was found by `find_rewritten`. This reads no values."""
        versions = self._versions_in(model)
        return self._rewritten | {live for live in self.paths if versions[live] != self._versions[live]}

    def find_rewritten(self, model: Model, paths: Iterable[str], *, aside: bool) -> set[str]:
        """Read these weights, for a change that left their versions alone, as one through `.data` does."""
        digests = _digests(model, paths, aside=aside)
        found = {live for live, digest in digests.items() if digest != self._digests.get(live, digest)}
        self._rewritten |= found
        return found

    def left_out(self, model: Model) -> list[str]:
        """Never a weight that has trained or changed, nor any of a model in which nothing trains, as in an average."""
        self._saved |= self.changed(model) | {live for live in self.paths if model.trains[live]}
        return [live for live in self.paths if live not in self._saved] if any(model.trains.values()) else []

    def restored(self, model: Model, paths: Iterable[str]) -> None:
        self._versions = self._versions_in(model)
        self._saved.update(paths)

    def record(self, paths: Iterable[str]) -> dict[str, Any]:
        fingerprint = self._base.fingerprint or f"{sum(self._sums[live] for live in paths) % 2**64:016x}"
        return {"name": self._base.name, "revision": self._base.revision, "fingerprint": fingerprint}

    def _versions_in(self, model: Model) -> dict[str, Any]:
        return {live: arrays_of(x := model.arrays[live]).version(x) for live in self.paths}


def _digests(model: Model, paths: Iterable[str], *, aside: bool) -> dict[str, int]:
    return model.digests({live: model.arrays[live] for live in paths}, aside)
