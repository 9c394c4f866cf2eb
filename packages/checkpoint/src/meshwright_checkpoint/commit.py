"""Saves one step from several processes, which meet only in the folder. No collective can then hang, or be disturbed.

Each process writes an empty part file, its data, and then the part file again with what it wrote. Rank 0 joins the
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
from meshwright_checkpoint.folder import PART, delete, list_step, step_folder
from meshwright_checkpoint.storage import reason
from meshwright_checkpoint.writing import Share, declare


@dataclass
class Commit:
    """`token` is the same in all processes, and in no other save. `patience` gives the seconds that it may wait."""

    storage: Storage
    peers: ProcessGroup
    step: int
    token: str
    patience: Callable[[], float]
    #: Called after the data's write and before the manifest's. It raises to call the save off.
    check: Callable[[], None]
    #: Called in rank 0 after the manifest's write, with the paths of the objects that differ between the processes.
    committed: Callable[[set[str]], None]
    _writing_seconds: float = 0.0

    def run(self, share: Share, own: dict[str, Any], shared: dict[str, Any]) -> None:
        """`own` is this process's nodes, and `shared` the rest of the manifest."""
        try:
            part = self._write(share) | {"own": own}
            if self.peers.rank:
                self._put(self._part(self.peers.rank), json.dumps(part))
                self._await_commit()
            else:
                self._commit([part, *self._await_parts()], shared)
        except Exception as error:
            why = reason(error)
            if self.peers.size > 1 and not isinstance(error, _PeerError):
                with suppress(Exception):
                    self._put(f"failed-{self.peers.rank}.{self.token}{PART}", f"{why}, in rank {self.peers.rank}")
            raise SaveError(
                f"Step {self.step} could not be saved in {self.storage.location}: {why}. The earlier steps are kept."
            ) from error

    def _write(self, share: Share) -> dict[str, Any]:
        start = time.monotonic()
        stem = f"rank-{self.peers.rank}-"
        self._put(self._part(self.peers.rank), "")
        try:
            files = share.write(self.storage, step_folder(self.step), lambda n: f"{stem}{n}.{self.token}.safetensors")
            self.check()
        except Exception:  # No manifest can name these yet, and the disk may be full.
            with suppress(Exception):
                delete(self.storage, self.step, [n for n in self._sizes() if n.startswith(stem) and self.token in n])
            raise
        self._writing_seconds = time.monotonic() - start
        is_first = not self.peers.rank
        tensors = {name: it for name, it in share.tensors.items() if it["pieces"] or is_first or 0 in it["shape"]}
        objects = {path: json.dumps(node) for path, node in share.objects.items()}
        return {"files": files, "tensors": tensors, "outline": share.outline, "objects": objects}

    def _commit(self, parts: list[dict[str, Any]], shared: dict[str, Any]) -> None:
        files: list[dict[str, Any]] = []
        tensors: dict[str, dict[str, Any]] = {}
        for rank, part in enumerate(parts):
            if part["outline"] != parts[0]["outline"]:
                raise SaveError(f"ranks 0 and {rank} hold different models. Wrap what differs in PerProcess")
            for name, tensor in part["tensors"].items():
                pieces = [piece | {"file": piece["file"] + len(files)} for piece in tensor["pieces"]]
                declare(tensors, name, tensor["dtype"], tensor["shape"])["pieces"] += pieces
            files += part["files"]
        values = {"step": self.step, "time": datetime.now(UTC).isoformat(timespec="seconds")} | shared
        differing = {path for part in parts for path, _ in part["objects"].items() ^ parts[0]["objects"].items()}
        processes = [part["own"] | _plain_states(part, differing, tensors) for part in parts]
        values |= {"files": files, "tensors": tensors, "processes": processes}
        manifest.validate(values)
        sizes = self._sizes()
        if lost := [file["name"] for file in files if sizes.get(file["name"]) != file["size"]]:
            raise SaveError(f"{lost[0]} was changed or removed while it was saved")
        self.check()
        self.storage.write(f"{step_folder(self.step)}/{manifest.NAME}", [manifest.encode(values)])
        self.committed(differing)
        delete(self.storage, self.step, sizes, but={manifest.NAME, *(file["name"] for file in files)})

    def _await_parts(self) -> list[dict[str, Any]]:
        parts: dict[int, Any] = {}
        waiting = list(range(1, self.peers.size))
        for sizes in self._polls(lambda: f"rank {listing(map(str, waiting))}") if waiting else ():
            for rank in [rank for rank in waiting if sizes.get(self._part(rank))]:
                with suppress(ValueError):  # A storage may show a file that is still growing.
                    parts[rank] = json.loads(self._get(self._part(rank)))
                    waiting.remove(rank)
            if not waiting:
                break
        return [parts[rank] for rank in sorted(parts)]

    def _await_commit(self) -> None:
        next(sizes for sizes in self._polls(lambda: "rank 0") if self._part(self.peers.rank) not in sizes)

    def _polls(self, awaited: Callable[[], str]) -> Iterator[dict[str, int]]:
        start = time.monotonic()
        while True:
            sizes = self._sizes()
            for name, size in sizes.items():
                if size and name.startswith("failed-") and name.endswith(self.token + PART):
                    raise _PeerError(self._get(name))
            yield sizes
            if (waited := time.monotonic() - start) > self.patience() + 10 * self._writing_seconds:
                raise _PeerError(f"{awaited()} did not finish within {waited:.0f} s. Every process must save")
            time.sleep(min(1.0, 0.002 + waited / 10))

    def _part(self, rank: int) -> str:
        return f"rank-{rank}.{self.token}{PART}"

    def _sizes(self) -> dict[str, int]:
        return list_step(self.storage, self.step).sizes

    def _get(self, name: str) -> str:
        return self.storage.read(f"{step_folder(self.step)}/{name}").decode()

    def _put(self, name: str, text: str) -> None:
        self.storage.write(f"{step_folder(self.step)}/{name}", [text.encode()])


class _PeerError(SaveError):
    """Another process failed, or is silent."""


def _plain_states(part: dict[str, Any], paths: set[str], tensors: dict[str, Any]) -> dict[str, Any]:
    """A process's states of these objects. Not of those with arrays, which only rank 0 has written."""
    plain = [path for path in paths if not any(f"{name}/".startswith(f"{path}/") for name in tensors)]
    return {path: {"object": json.loads(part["objects"][path])} for path in sorted(plain) if path in part["objects"]}
