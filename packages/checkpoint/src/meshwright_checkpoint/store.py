"""`Store`: a folder of checkpoints."""

import json
import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal, Self

from meshwright import UsageError
from meshwright.errors import listing
from meshwright.runtime.heartbeats import unhurried
from meshwright.runtime.process_group import ProcessGroup, current_group
from meshwright.runtime.run import active
from meshwright_checkpoint.agreement import check_identity, together
from meshwright_checkpoint.errors import DamageError, SaveError
from meshwright_checkpoint.folder import Listing, as_step, list_step, survey
from meshwright_checkpoint.history import history_of
from meshwright_checkpoint.reading import Saved
from meshwright_checkpoint.retention import Retention
from meshwright_checkpoint.saving import Saver, current_mesh
from meshwright_checkpoint.state.capture import Memo, Snapshot
from meshwright_checkpoint.state.kinds import check_mutable
from meshwright_checkpoint.state.restoration import Restoration
from meshwright_checkpoint.storage import open_storage

_log = logging.getLogger("meshwright.checkpoint")


class Store:
    """Saves and restores any nested state. Every process of a run makes one, and makes the same calls.

    Args:
        folder: a path, or a URL that fsspec or a storage plugin knows.
        keep: how many of the last steps to keep. None keeps all.
        best: the name of a metric. The `keep_best` steps where it is least, or with `mode="max"` greatest, stay too.
        background: let `save` return as soon as it has copied the state.
        identity: JSON values that say which run this is. A step that has others under the same keys is refused.
        random: also save and restore the global generators of Python, NumPy and PyTorch.
        storage_options: for the URL's file system, such as its endpoint.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        keep: int | None = None,
        best: str | None = None,
        keep_best: int = 1,
        mode: Literal["min", "max"] = "min",
        background: bool = False,
        identity: Mapping[str, Any] | None = None,
        random: bool = True,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._retention = Retention(keep, best, keep_best, mode)
        self._background = background
        self._random = random
        try:
            self._identity: dict[str, Any] = json.loads(json.dumps(dict(identity or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise UsageError(f"identity must map names to JSON values ({error}).") from None
        self._storage = open_storage(folder, storage_options)
        self._history = history_of(self._storage)
        self._memo = Memo()
        self._saver: Saver | None = None
        self._restored: int | None = None
        self._has_seen_best = best is None

    @property
    def folder(self) -> str:
        """The absolute path, or the URL."""
        return self._storage.location

    def save(self, step: int, state: Any, metrics: Mapping[str, float | None] | None = None) -> None:
        """Save the state as that after `step` steps, and then prune. An earlier background save's error is raised."""
        step = as_step(step)
        numbers = self._numbers(metrics)
        snapshot = self._snapshot(state)
        self._claimed().save(step, snapshot, numbers, background=self._background)
        self._restored = None
        self._claimed().make_way()

    @unhurried()
    def restore(self, state: Any, step: int | None = None) -> int:
        """Fill the state from the newest whole step, or from `step`, and return its number. 0 if there is none.

        What can change is filled in place, and the rest is replaced in its container. A refusal changes nothing.
        """
        self.wait()
        check_mutable(state)
        peers = _peers()
        current = self._snapshot(state)
        digests = peers.exchange(current.own_digests())
        alike = {path for path, digest in digests[0].items() if all(each.get(path) == digest for each in digests)}

        def read(number: int) -> Restoration:
            saved = self.open(number)
            restoration = Restoration(saved, state, current, alike, current_mesh())
            saved.check_headers(peers)
            restoration.read()
            return restoration

        steps = [as_step(step)] if step is not None else peers.broadcast(together(peers, self.steps))
        damage: dict[int, str] = {}
        for number in reversed(steps):
            try:
                restoration = together(peers, partial(read, number))
            except DamageError as error:
                if step is not None:
                    raise
                damage[number] = str(error)
                continue
            if not peers.rank:
                for skipped, why in damage.items():
                    _log.warning("Step %d is damaged, and was skipped: %s.", skipped, why)
            restoration.apply()
            self._history.run = restoration.manifest.run
            self._restored = number
            self._history.damaged = self._history.damaged - {number} | damage.keys()
            if self._saver is not None:
                self._saver.look_again()
            return int(number)
        if damage:
            raise DamageError(
                f"Every step in {self.folder} is damaged: {'; '.join(damage.values())}. Put the files back from a "
                "copy, or move the folder away to start afresh."
            )
        return 0

    def steps(self) -> list[int]:
        """The steps whose save was finished, oldest first. It reads none of them."""
        return [listing.step for listing in self._listings()]

    def best_step(self) -> int | None:
        """The step with the best value of the metric `best`, if any has one."""
        if self._retention.best is None:
            raise UsageError('This store has no metric to go by. Name one, as with best="eval_loss".')
        metrics = {}
        for found in self._listings():
            with suppress(DamageError):
                metrics[found.step] = Saved(self._storage, found).metrics
        return next(iter(self._retention.ranked(metrics)), None)

    def open(self, step: int) -> Saved:
        """One step, which needs no framework and no other process.

        The result has its `metrics` and its tensors' `shapes`. Its `read(name, index=None)` gives a tensor, or a box of
        it, in NumPy, and its `verify()` checks every byte.
        """
        self._settle()
        if (found := list_step(self._storage, as_step(step))).is_unfinished:
            kept = listing(map(str, self.steps()[::-1]), 10)
            raise UsageError(
                f"{self.folder} has no step {step}. " + (f"Use one of {kept}." if kept else "It has none.")
            )
        check_identity(saved := Saved(self._storage, found), self._identity)
        return saved

    def wait(self) -> None:
        """Return when a background save has been committed, or raise its error."""
        self._history.wait()

    def close(self) -> None:
        """Wait, and give up the claim on the folder. The end of `meshwright.start`'s run does that too."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        """Claim the folder now, and not at the first save."""
        self._claimed()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None and self._saver is not None:
            self._saver.hurry()
        try:
            self.wait()
        except SaveError as failure:
            if error is None:
                raise
            _log.warning("%s", failure)  # It must not hide the error that ended the run.
        finally:
            if self._saver is not None:
                self._saver.close()
            self._saver = None

    def _claimed(self) -> Saver:
        if self._saver is None:
            self.wait()
            self._saver = Saver(self._storage, _peers(), self._retention, self._identity)
            if active.run is not None:
                active.run.closing.push(self)
        return self._saver

    def _snapshot(self, state: Any, *, held: bool = False) -> Snapshot:
        return Snapshot(state, _peers(), self._memo, random=self._random, held=held)

    def _settle(self) -> None:
        """Let a background save end. Its error is left for `wait`."""
        if (pending := self._history.pending) is not None:
            pending.is_done.wait()

    def _listings(self) -> list[Listing]:
        self._settle()
        return [listing for listing in survey(self._storage) if not listing.is_unfinished]

    def _numbers(self, metrics: Mapping[str, float | None] | None) -> dict[str, float]:
        """A metric that is None or not finite is left out, and so is never the best."""
        try:
            numbers = {str(name): float(value) for name, value in (metrics or {}).items() if value is not None}
        except (TypeError, ValueError, RuntimeError, AttributeError):
            raise UsageError(f"metrics must map names to numbers, and is {metrics!r}.") from None
        if not self._has_seen_best and metrics and self._retention.best not in metrics:
            _log.warning(
                "The metric %s is not among %s, so no step is best yet.", self._retention.best, listing(metrics)
            )
        self._has_seen_best |= bool(metrics)
        return {name: value for name, value in numbers.items() if math.isfinite(value)}


def _peers() -> ProcessGroup:
    return current_group() if active.run is None else current_group(active.run.framework)
