"""The life of a store's saves: the claim on the folder, the order of the steps, and pruning."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import Regrouping, heartbeat_state, unhurried
from meshwright.runtime.process_group import ProcessGroup
from meshwright.runtime.run import active
from meshwright_checkpoint import manifest
from meshwright_checkpoint.agreement import check_identity, together
from meshwright_checkpoint.claims import Claim
from meshwright_checkpoint.commit import Commit
from meshwright_checkpoint.errors import DamageError, SaveError
from meshwright_checkpoint.folder import PART, Listing, delete, remove, survey
from meshwright_checkpoint.history import Background, history_of
from meshwright_checkpoint.reading import Saved
from meshwright_checkpoint.retention import Retention
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.storage import reaching, reason
from meshwright_checkpoint.writing import Arena, Share

# Seconds to wait for the other processes: in a save, after a failure, and until they see rank 0's file.
PATIENCE = 1800.0
AFTER_FAILURE = 15.0
TO_APPEAR = 30.0
_log = logging.getLogger("meshwright.checkpoint")


def current_mesh() -> dict[str, int] | None:
    mesh = None if active.run is None else active.run.mesh
    return None if mesh is None else {axis: size for axis, size in mesh.sizes.items() if size > 1} or None


class Saver:
    """Making one is a collective, which claims the folder. Nothing after that is."""

    def __init__(self, storage: Storage, peers: ProcessGroup, retention: Retention, identity: dict[str, Any]) -> None:
        self.storage = storage
        self.peers = peers
        self.patience = PATIENCE
        #: The newest step that is saved or being saved, once `begin` has looked.
        self.newest: int | None = None
        self._retention = retention
        self._history = history_of(storage)
        self._shared: dict[str, Any] = {"identity": identity, "mesh": current_mesh()}
        self._metrics: dict[int, dict[str, float] | None] = {}
        self._arena = Arena()
        self._saves = 0
        self._has_begun = False
        self._warned_of: set[str] = set()
        self._attempt: str = peers.broadcast(secrets.token_hex(4))
        self._claim = together(peers, lambda: None if peers.rank else self._take_over())
        if peers.size > 1:
            try:
                together(peers, self._see_probe)
            finally:
                if not peers.rank:
                    storage.delete(self._probe)

    @property
    def rescue_token(self) -> str:
        return f"{self._attempt}-rescue"

    def begin(self) -> None:
        """Refuse a folder whose steps are not this run's own past."""
        history = self._history
        location = self.storage.location
        self.wait()
        if listings := [listing for listing in survey(self.storage) if not listing.is_unfinished]:
            whole = [listing for listing in listings if listing.step not in history.damaged]
            if history.run is None or (whole and self._open(whole[-1]) is None):
                raise UsageError(
                    f"{location} holds steps up to {listings[-1].step} that this run has not restored. "
                    "Call restore first, or use another folder."
                )
            if whole:
                check_identity(Saved(self.storage, whole[-1]), self._shared["identity"])
            self.newest = whole[-1].step if whole else None
        else:
            history.run = self._attempt
            history.damaged = set()
            self.newest = None
        self._has_begun = True

    def check_order(self, step: int) -> None:
        if self.newest is not None and step < self.newest:
            raise UsageError(
                f"{self.storage.location} holds step {self.newest}, which would hide step {step} from a resume. "
                "Save to another folder, or remove the later steps."
            )

    def has(self, step: int, metrics: dict[str, float]) -> bool:
        """Whether that step is saved, or being saved, with these metrics. Only rank 0's metrics count."""
        return step == self.newest and (self.peers.rank > 0 or metrics.keys() <= (self._metrics.get(step) or {}).keys())

    @unhurried()
    def save(self, step: int, snapshot: Snapshot, metrics: dict[str, float], *, background: bool) -> None:
        self.wait()
        if not self._has_begun:
            self.begin()
        self.check_order(step)
        self._saves += 1
        share = Share(snapshot)
        save = self._saving(step, f"{self._attempt}-{self._saves}", snapshot, share, metrics, self._confirm)
        former = self.newest
        self.newest = step

        def save_or_forget() -> None:
            try:
                save()
            except BaseException:
                self.newest = former
                raise

        if background:
            share.detach(self._arena)
            self._history.pending = Background(save_or_forget, self.hurry)
        else:
            save_or_forget()

    def make_way(self) -> None:
        """After a save, in every process: end them all here, if a larger group is ready to go on."""
        if heartbeat_state.is_short and any(self.peers.exchange(heartbeat_state.can_grow.is_set() or None)):
            self.wait()
            raise Regrouping

    @unhurried()
    def rescue(self, step: int, snapshot: Snapshot, metrics: dict[str, float], *, aside: bool) -> None:
        """Save after a failure. Nothing is pruned, since these weights may be what failed."""

        def check() -> None:
            if not snapshot.is_intact():
                raise SaveError("the next step had begun to change the state")
            self._confirm()

        self.check_order(step)
        self._saving(step, self.rescue_token, snapshot, Share(snapshot, aside=aside), metrics, check)()
        self.newest = step

    def hurry(self) -> None:
        """After a failure, wait only briefly for the other processes."""
        self.patience = min(self.patience, AFTER_FAILURE)

    def look_again(self) -> None:
        """After a restore, which may have gone back to an earlier step."""
        self._has_begun = False
        self._metrics.clear()

    def close(self) -> None:
        self._arena = Arena()
        if self._claim is not None:
            self._claim.release()

    def wait(self, *, only_if_done: bool = False) -> None:
        self._history.wait(only_if_done=only_if_done)

    def _saving(
        self, step: int, token: str, snapshot: Snapshot, share: Share, metrics: Any, check: Callable[[], None]
    ) -> Callable[[], None]:
        def committed(differing: set[str]) -> None:
            for path in sorted(differing - self._warned_of):
                _log.warning(
                    "%s differs between the processes. If it has arrays, or on another mesh, all will resume with "
                    "rank 0's. Wrap it in PerProcess.",
                    path,
                )
            self._warned_of |= differing
            heartbeat_state.has_saved = True
            if token != self.rescue_token:
                self._prune(step)

        self._history.damaged.discard(step)
        self._metrics[step] = metrics
        commit = Commit(self.storage, self.peers, step, token, lambda: self.patience, check, committed)
        shared = self._shared | {"run": self._history.run, "metrics": metrics, "state": snapshot.root}
        shared["quantized"] = snapshot.quantized
        return partial(commit.run, share, snapshot.own, shared)

    def _confirm(self) -> None:
        if self._claim is not None:
            self._claim.confirm()

    @property
    def _probe(self) -> str:
        return f".probe-{self._attempt}"

    def _take_over(self) -> Claim:
        claim = Claim(self.storage)
        with reaching(self.storage):
            self._tidy(survey(self.storage))
            if self.peers.size > 1:
                self.storage.write(self._probe, [b"?"])
        return claim

    def _see_probe(self) -> None:
        deadline = time.monotonic() + TO_APPEAR
        while time.monotonic() < deadline:
            with reaching(self.storage), suppress(FileNotFoundError):
                if self.storage.read(self._probe):
                    return
            time.sleep(0.2)
        raise UsageError(
            f"Rank {self.peers.rank} does not see rank 0's files in {self.storage.location}. "
            "Put the checkpoints on a disk that all hosts share, or at a URL."
        )

    def _tidy(self, listings: list[Listing]) -> None:
        """Remove what interrupted saves have left."""
        for listing in listings:
            if listing.is_unfinished:
                remove(self.storage, listing)
            elif any(name.endswith(PART) for name in listing.sizes):
                with suppress(DamageError):
                    files = [file.name for file in Saved(self.storage, listing).manifest.files]
                    delete(self.storage, listing.step, listing.sizes, but=[manifest.NAME, *files])

    def _open(self, listing: Listing) -> dict[str, float] | None:
        """A step's metrics. None if it is damaged, or another run's."""
        if listing.step not in self._metrics:
            try:
                found = Saved(self.storage, listing).manifest
                self._metrics[listing.step] = found.metrics if found.run == self._history.run else None
            except DamageError:
                self._history.damaged.add(listing.step)
                return None
        return self._metrics[listing.step]

    def _prune(self, step: int) -> None:
        damaged = self._history.damaged
        try:
            # A later step's folder may be in use by a process that is ahead.
            listings = {listing.step: listing for listing in survey(self.storage) if listing.step < step}
            self._tidy(list(listings.values()))
            if self._retention.keep is None:
                return
            old = [listing for listing in listings.values() if not listing.is_unfinished]
            whole = {it.step: found for it in old if it.step not in damaged and (found := self._open(it)) is not None}
            for doomed in self._retention.doomed(whole | {step: self._metrics[step] or {}}, damaged & listings.keys()):
                remove(self.storage, listings[doomed])
                damaged.discard(doomed)
                self._metrics.pop(doomed, None)
        except (MeshwrightError, OSError) as error:
            _log.warning("Old steps in %s could not be removed: %s.", self.storage.location, reason(error))
