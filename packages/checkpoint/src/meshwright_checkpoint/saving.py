"""Runs a store's saves: claims the folder, keeps the steps in order, and prunes old ones."""

import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from meshwright import MeshwrightError, UsageError
from meshwright.files.host_arrays import uses_disk
from meshwright.interfaces import Storage
from meshwright.runtime.heartbeats import Regrouping, heartbeat_state, unhurried
from meshwright.runtime.process_group import ProcessGroup
from meshwright.runtime.run import active
from meshwright_checkpoint import manifest
from meshwright_checkpoint.agreement import check_identity, run_on_all_ranks
from meshwright_checkpoint.claims import Claim
from meshwright_checkpoint.commit import Commit
from meshwright_checkpoint.errors import DamageError, SaveError
from meshwright_checkpoint.folder import StepFiles, delete_files, remove_step, scan_steps
from meshwright_checkpoint.history import BackgroundSave, history_of
from meshwright_checkpoint.reading import Saved
from meshwright_checkpoint.retention import Retention
from meshwright_checkpoint.state.capture import Snapshot
from meshwright_checkpoint.storage import reaching, reason
from meshwright_checkpoint.writing import ShardWriter, StagingBuffer

#: How long a rank waits for the others in a save.
SAVE_TIMEOUT_SECONDS = 1800.0
#: How long it waits for them after a failure.
FAILURE_TIMEOUT_SECONDS = 15.0
#: How long it waits to see the file with which rank 0 tests that the folder is shared.
PROBE_TIMEOUT_SECONDS = 30.0
_log = logging.getLogger("meshwright.checkpoint")


def current_mesh() -> dict[str, int] | None:
    """The sizes of the active mesh's axes that are larger than 1, or None if there are none."""
    if active.run is None or active.run.mesh is None:
        return None
    sizes = {axis: size for axis, size in active.run.mesh.sizes.items() if size > 1}
    return sizes or None


class Saver:
    """Saves steps into one folder. Making one is a collective, which claims the folder. Saving is not."""

    def __init__(
        self, storage: Storage, process_group: ProcessGroup, retention: Retention, identity: dict[str, Any]
    ) -> None:
        self.storage = storage
        self.process_group = process_group
        self.timeout_seconds = SAVE_TIMEOUT_SECONDS
        #: The newest step that is saved or being saved, once `begin` has looked.
        self.newest_step: int | None = None
        self._retention = retention
        self._history = history_of(storage)
        self._identity = identity
        self._mesh = current_mesh()
        # None stands for a step of another run.
        self._metrics_by_step: dict[int, dict[str, float] | None] = {}
        self._staging_buffer = StagingBuffer()
        self._save_count = 0
        self._has_begun = False
        self._warned_paths: set[str] = set()
        self._id: str = process_group.broadcast(secrets.token_hex(4))
        self._claim = run_on_all_ranks(process_group, self._claim_on_rank_zero)
        if process_group.size > 1:
            self._check_folder_is_shared()

    @property
    def rescue_token(self) -> str:
        """What the files of an emergency save have in their names."""
        return f"{self._id}-rescue"

    def begin(self) -> None:
        """Find the newest step, and refuse a folder whose steps this run has neither restored nor saved."""
        self.wait()
        finished = [files for files in scan_steps(self.storage) if not files.is_unfinished]
        if finished:
            self.newest_step = self._newest_step_of_this_run(finished)
        else:
            self._history.run_id = self._id
            self._history.damaged_steps = set()
            self.newest_step = None
        self._has_begun = True

    def check_order(self, step: int) -> None:
        if self.newest_step is not None and step < self.newest_step:
            raise UsageError(
                f"{self.storage.location} holds step {self.newest_step}, which would hide step {step} from a resume. "
                "Save to another folder, or remove the later steps."
            )

    def has_saved(self, step: int, metrics: dict[str, float]) -> bool:
        """Whether that step is saved, or being saved, with these metrics. Only rank 0's metrics count."""
        if step != self.newest_step:
            return False
        saved_metrics = self._metrics_by_step.get(step) or {}
        return self.process_group.rank > 0 or metrics.keys() <= saved_metrics.keys()

    @unhurried()
    def save(self, step: int, snapshot: Snapshot, metrics: dict[str, float], *, background: bool) -> None:
        self.wait()
        if not self._has_begun:
            self.begin()
        self.check_order(step)
        self._save_count += 1
        token = f"{self._id}-{self._save_count}"
        writer = ShardWriter(snapshot)
        commit = self._prepare_commit(step, token, snapshot, writer, metrics, self._confirm_claim)
        previous_step = self.newest_step
        self.newest_step = step

        def commit_or_roll_back() -> None:
            try:
                commit()
            except BaseException:
                self.newest_step = previous_step
                raise

        if background and not uses_disk():  # State that is offloaded to a disk has no room for a copy in memory.
            writer.stage(self._staging_buffer)
            self._history.pending_save = BackgroundSave(commit_or_roll_back, self.shorten_timeout)
        else:
            commit_or_roll_back()

    def regroup_if_ready(self) -> None:
        """A collective for after a save. It ends every rank here if a larger group of workers is ready to go on."""
        if not heartbeat_state.is_short:
            return
        if any(self.process_group.exchange(heartbeat_state.can_grow.is_set() or None)):
            self.wait()
            raise Regrouping

    @unhurried()
    def rescue(self, step: int, snapshot: Snapshot, metrics: dict[str, float], *, bypass_queue: bool) -> None:
        """The emergency save after a failure. Nothing is pruned, since these weights may be what failed."""

        def check() -> None:
            if not snapshot.is_intact():
                raise SaveError("the next step had begun to change the state")
            self._confirm_claim()

        self.check_order(step)
        writer = ShardWriter(snapshot, bypass_queue=bypass_queue)
        commit = self._prepare_commit(step, self.rescue_token, snapshot, writer, metrics, check)
        commit()
        self.newest_step = step

    def shorten_timeout(self) -> None:
        """After a failure, wait only briefly for the other ranks."""
        self.timeout_seconds = min(self.timeout_seconds, FAILURE_TIMEOUT_SECONDS)

    def reset(self) -> None:
        """Look at the folder again before the next save, since a restore may have gone back to an earlier step."""
        self._has_begun = False
        self._metrics_by_step.clear()

    def close(self) -> None:
        self._staging_buffer = StagingBuffer()
        if self._claim is not None:
            self._claim.release()

    def wait(self, *, only_if_done: bool = False) -> None:
        self._history.wait(only_if_done=only_if_done)

    def _newest_step_of_this_run(self, finished: list[StepFiles]) -> int | None:
        intact = [files for files in finished if files.step not in self._history.damaged_steps]
        if self._history.run_id is None or (intact and self._read_metrics(intact[-1]) is None):
            raise UsageError(
                f"{self.storage.location} holds steps up to {finished[-1].step} that this run has not restored. "
                "Call restore first, or use another folder."
            )
        if not intact:
            return None
        check_identity(Saved(self.storage, intact[-1]), self._identity)
        return intact[-1].step

    def _prepare_commit(
        self,
        step: int,
        token: str,
        snapshot: Snapshot,
        writer: ShardWriter,
        metrics: dict[str, float],
        check: Callable[[], None],
    ) -> Callable[[], None]:
        """Return the function that writes the step, which any thread may call."""

        def on_commit(differing_paths: set[str]) -> None:
            self._warn_of_differences(differing_paths)
            heartbeat_state.has_saved = True
            if token != self.rescue_token:
                self._prune(step)

        self._history.damaged_steps.discard(step)
        self._metrics_by_step[step] = metrics
        commit = Commit(self.storage, self.process_group, step, token, lambda: self.timeout_seconds, check, on_commit)
        shared = {
            "identity": self._identity,
            "mesh": self._mesh,
            "run": self._history.run_id,
            "metrics": metrics,
            "state": snapshot.root,
            "quantized": snapshot.quantized,
        }
        return partial(commit.run, writer, snapshot.per_process, shared)

    def _warn_of_differences(self, paths: set[str]) -> None:
        for path in sorted(paths - self._warned_paths):
            _log.warning(
                "%s differs between the processes. If it has arrays, or on another mesh, all will resume with "
                "rank 0's. Wrap it in PerProcess.",
                path,
            )
        self._warned_paths |= paths

    def _confirm_claim(self) -> None:
        if self._claim is not None:
            self._claim.confirm()

    @property
    def _probe_name(self) -> str:
        return f".probe-{self._id}"

    def _claim_on_rank_zero(self) -> Claim | None:
        if self.process_group.rank > 0:
            return None
        claim = Claim(self.storage)
        with reaching(self.storage):
            self._remove_leftovers(scan_steps(self.storage))
            if self.process_group.size > 1:
                self.storage.write(self._probe_name, [b"?"])
        return claim

    def _check_folder_is_shared(self) -> None:
        try:
            run_on_all_ranks(self.process_group, self._await_probe)
        finally:
            if self.process_group.rank == 0:
                self.storage.delete(self._probe_name)

    def _await_probe(self) -> None:
        deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            with reaching(self.storage), suppress(FileNotFoundError):
                if self.storage.read(self._probe_name):
                    return
            time.sleep(0.2)
        raise UsageError(
            f"Rank {self.process_group.rank} does not see rank 0's files in {self.storage.location}. "
            "Put the checkpoints on a disk that all hosts share, or at a URL."
        )

    def _remove_leftovers(self, steps: list[StepFiles]) -> None:
        """Remove what interrupted saves have left."""
        for files in steps:
            if files.is_unfinished:
                remove_step(self.storage, files)
            elif files.has_part_files:
                with suppress(DamageError):
                    data_files = [file.name for file in Saved(self.storage, files).manifest.files]
                    delete_files(self.storage, files.step, files.sizes, keep=[manifest.NAME, *data_files])

    def _read_metrics(self, files: StepFiles) -> dict[str, float] | None:
        """A step's metrics. None if it is damaged, or another run's."""
        if files.step not in self._metrics_by_step:
            try:
                saved = Saved(self.storage, files)
            except DamageError:
                self._history.damaged_steps.add(files.step)
                return None
            is_this_run = saved.manifest.run == self._history.run_id
            self._metrics_by_step[files.step] = saved.metrics if is_this_run else None
        return self._metrics_by_step[files.step]

    def _prune(self, committed_step: int) -> None:
        try:
            # A later step's folder may be in use by a rank that is ahead.
            earlier = [files for files in scan_steps(self.storage) if files.step < committed_step]
            self._remove_leftovers(earlier)
            if self._retention.keep is not None:
                self._apply_retention(earlier, committed_step)
        except (MeshwrightError, OSError) as error:
            _log.warning("Old steps in %s could not be removed: %s.", self.storage.location, reason(error))

    def _apply_retention(self, earlier: list[StepFiles], committed_step: int) -> None:
        damaged = self._history.damaged_steps
        intact_metrics = {}
        for files in earlier:
            if files.is_unfinished or files.step in damaged:
                continue
            if (metrics := self._read_metrics(files)) is not None:
                intact_metrics[files.step] = metrics
        intact_metrics[committed_step] = self._metrics_by_step[committed_step] or {}
        files_by_step = {files.step: files for files in earlier}
        for step in self._retention.steps_to_prune(intact_metrics, damaged & files_by_step.keys()):
            remove_step(self.storage, files_by_step[step])
            damaged.discard(step)
            self._metrics_by_step.pop(step, None)
