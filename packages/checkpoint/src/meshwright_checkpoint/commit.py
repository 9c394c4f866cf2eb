"""Commits one step from several ranks, which meet only in the folder. No collective can then hang, or be disturbed.

Each rank writes an empty part file, its data, and then the part file again with what it wrote. Rank 0 merges the
parts into the manifest, which is the commit. It prunes, and then removes the part files, for which the others wait.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from meshwright.errors import listing
from meshwright.interfaces import Storage
from meshwright.runtime.process_group import ProcessGroup
from meshwright_checkpoint import manifest
from meshwright_checkpoint.errors import SaveError
from meshwright_checkpoint.folder import PART_SUFFIX, delete_files, scan_step, step_folder
from meshwright_checkpoint.nodes import Node
from meshwright_checkpoint.storage import reason
from meshwright_checkpoint.writing import ShardWriter, declare_tensor

# The content of a part file: what one rank has written.
_Part = dict[str, Any]


class _OtherRankError(SaveError):
    """Another rank has failed, or is silent."""


@dataclass
class Commit:
    """One rank's side of saving a step.

    Attributes:
        storage: The checkpoint folder.
        process_group: The ranks that save. None of its collectives is used.
        step: The step to save.
        token: Goes into the files' names. It is the same on all ranks, and in no other save.
        timeout_seconds: Gives the time to wait for the other ranks, which a failure may shorten meanwhile.
        check: Called after the data is written, and again before the manifest is. It raises to call the save off.
        on_commit: Called on rank 0 after the manifest is written, with the paths of the objects that differ by rank.
    """

    storage: Storage
    process_group: ProcessGroup
    step: int
    token: str
    timeout_seconds: Callable[[], float]
    check: Callable[[], None]
    on_commit: Callable[[set[str]], None]
    _writing_seconds: float = 0.0

    def run(self, writer: ShardWriter, per_process: dict[str, Node], shared: dict[str, Any]) -> None:
        """Save the step. `per_process` has this rank's own nodes, and `shared` the rest of the manifest."""
        rank = self.process_group.rank
        try:
            part = self._write_data(writer) | {"own": per_process}
            if rank == 0:
                self._commit([part, *self._await_parts()], shared)
            else:
                self._write_text(self._part_name(rank), json.dumps(part))
                self._await_commit()
        except Exception as error:
            cause = reason(error)
            if self.process_group.size > 1 and not isinstance(error, _OtherRankError):
                with suppress(Exception):
                    self._write_text(f"failed-{rank}.{self.token}{PART_SUFFIX}", f"{cause}, in rank {rank}")
            raise SaveError(
                f"Step {self.step} could not be saved in {self.storage.location}: {cause}. The earlier steps are kept."
            ) from error

    def _write_data(self, writer: ShardWriter) -> _Part:
        began_at = time.monotonic()
        rank = self.process_group.rank
        prefix = f"rank-{rank}-"

        def file_name(number: int) -> str:
            return f"{prefix}{number}.{self.token}.safetensors"

        self._write_text(self._part_name(rank), "")
        try:
            files = writer.write(self.storage, step_folder(self.step), file_name)
            self.check()
        except Exception:  # No manifest can name these files yet, and the disk may be full.
            with suppress(Exception):
                written = [name for name in self._file_sizes() if name.startswith(prefix) and self.token in name]
                delete_files(self.storage, self.step, written)
            raise
        self._writing_seconds = time.monotonic() - began_at
        tensors = {
            name: tensor
            for name, tensor in writer.tensors.items()
            if tensor["pieces"] or rank == 0 or 0 in tensor["shape"]
        }
        objects = {path: json.dumps(node) for path, node in writer.objects.items()}
        return {"files": files, "tensors": tensors, "outline": writer.models_digest, "objects": objects}

    def _commit(self, parts: list[_Part], shared: dict[str, Any]) -> None:
        files, tensors = _merge_parts(parts)
        differing = _differing_objects(parts)
        values = {
            "step": self.step,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            **shared,
            "files": files,
            "tensors": tensors,
            "processes": [part["own"] | _states_without_arrays(part, differing, tensors) for part in parts],
        }
        manifest.validate(values)
        sizes = self._file_sizes()
        for file in files:
            if sizes.get(file["name"]) != file["size"]:
                raise SaveError(f"{file['name']} was changed or removed while it was saved")
        self.check()
        self.storage.write(f"{step_folder(self.step)}/{manifest.NAME}", [manifest.encode(values)])
        self.on_commit(differing)
        delete_files(self.storage, self.step, sizes, keep={manifest.NAME, *(file["name"] for file in files)})

    def _await_parts(self) -> list[_Part]:
        """The parts of all ranks but 0, in order."""
        if self.process_group.size == 1:
            return []
        parts: dict[int, _Part] = {}
        pending = list(range(1, self.process_group.size))
        for sizes in self._poll(awaited=lambda: f"rank {listing(map(str, pending))}"):
            ready = [rank for rank in pending if sizes.get(self._part_name(rank))]
            for rank in ready:
                with suppress(ValueError):  # A storage may show a file that is still growing.
                    parts[rank] = json.loads(self._read_text(self._part_name(rank)))
                    pending.remove(rank)
            if not pending:
                break
        return [parts[rank] for rank in sorted(parts)]

    def _await_commit(self) -> None:
        part_name = self._part_name(self.process_group.rank)
        for sizes in self._poll(awaited=lambda: "rank 0"):
            if part_name not in sizes:
                return

    def _poll(self, awaited: Callable[[], str]) -> Iterator[dict[str, int]]:
        """Yield the sizes of the step's files again and again, until another rank fails or the time is up."""
        began_at = time.monotonic()
        while True:
            sizes = self._file_sizes()
            for name, size in sizes.items():
                if size and name.startswith("failed-") and name.endswith(self.token + PART_SUFFIX):
                    raise _OtherRankError(self._read_text(name))
            yield sizes
            waited = time.monotonic() - began_at
            if waited > self.timeout_seconds() + 10 * self._writing_seconds:
                raise _OtherRankError(f"{awaited()} did not finish within {waited:.0f} s. Every process must save")
            time.sleep(min(1.0, 0.002 + waited / 10))

    def _part_name(self, rank: int) -> str:
        return f"rank-{rank}.{self.token}{PART_SUFFIX}"

    def _file_sizes(self) -> dict[str, int]:
        return scan_step(self.storage, self.step).sizes

    def _read_text(self, name: str) -> str:
        return self.storage.read(f"{step_folder(self.step)}/{name}").decode()

    def _write_text(self, name: str, text: str) -> None:
        self.storage.write(f"{step_folder(self.step)}/{name}", [text.encode()])


def _merge_parts(parts: list[_Part]) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """The manifest's files and tensors. Each rank has numbered its own files from 0."""
    files: list[dict[str, Any]] = []
    tensors: dict[str, dict[str, Any]] = {}
    for rank, part in enumerate(parts):
        if part["outline"] != parts[0]["outline"]:
            raise SaveError(f"ranks 0 and {rank} hold different models. Wrap what differs in PerProcess")
        for name, tensor in part["tensors"].items():
            merged = declare_tensor(tensors, name, tensor["dtype"], tensor["shape"])
            merged["pieces"] += [piece | {"file": piece["file"] + len(files)} for piece in tensor["pieces"]]
        files += part["files"]
    return files, tensors


def _differing_objects(parts: list[_Part]) -> set[str]:
    """The paths of the objects whose state on some rank is not rank 0's."""
    on_rank_zero = parts[0]["objects"].items()
    return {path for part in parts for path, _ in part["objects"].items() ^ on_rank_zero}


def _states_without_arrays(part: _Part, paths: set[str], tensors: dict[str, Any]) -> dict[str, Node]:
    """One rank's states of the objects at `paths`. Those with arrays are left out, since only rank 0 wrote these."""
    states = {}
    for path in sorted(paths):
        has_arrays = any(f"{name}/".startswith(f"{path}/") for name in tensors)
        if not has_arrays and path in part["objects"]:
            states[path] = {"object": json.loads(part["objects"][path])}
    return states
