"""Writes a run's folder: the resolved plan in plan.json, the run's record in run.json, the log and the model."""

import filecmp
import hashlib
import itertools
import json
import logging
import os
import platform
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from meshwright import MeshwrightError, Plan, UsageError
from meshwright.errors import listing
from meshwright.redaction import redacted
from meshwright.registry import registry
from meshwright_checkpoint.agreement import differences
from meshwright_checkpoint.claims import Claim
from meshwright_checkpoint.storage import open_storage, reaching, reason
from meshwright_checkpoint.storage.local import sync
from meshwright_train.finetune.checkpoints import hub_commit
from meshwright_train.finetune.data.selection import ROLLOUTS_FILE, RUN_FILES
from meshwright_train.finetune.run_record import read_record
from meshwright_train.remote_sync import upload

_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "optax", "numpy", "transformers", "tokenizers", "safetensors")
_LOG = "log.jsonl"
_MODEL_CARD = "README.md"
_SPARE_CARD = "README.new.md"
_REFERENCE = "reference.safetensors"
_OUTPUTS = ("plan.json", "run.json", _LOG, ROLLOUTS_FILE, _REFERENCE, "model")
_ELSEWHERE = "Choose another --out, or remove that folder."
_OR_RESTART = "Choose another --out, or pass --restart to set that run aside."
_log = logging.getLogger("meshwright.train")


@contextmanager
def lock_folder(out: Path | str | None) -> Iterator[None]:
    """Keep other runs out of the folder. A new one in which nothing was written is removed again."""
    assert out is not None
    new_folder = out if isinstance(out, Path) and not out.exists() else None
    claim = Claim(open_storage(out))
    try:
        yield
    finally:
        if new_folder and all(path.is_dir() or path.name == ".lock" for path in new_folder.rglob("*")):
            shutil.rmtree(new_folder, ignore_errors=True)
        claim.release()


def set_aside(plan: Plan) -> None:
    """Move the run in the plan's folder, if there is one, into a new folder inside it. Nothing is deleted."""
    if not isinstance(plan.out, Path) or plan.checkpoint.folder is not None:
        raise UsageError("--restart moves only a run that is whole in a local --out. Choose new folders instead.")
    if read_record(plan.out) is None:
        return
    with lock_folder(plan.out):
        destination = _unused_path(plan.out, "set-aside-")
        destination.mkdir()
        # The record goes last. Until then, the same command would go on moving this run.
        for name in sorted(RUN_FILES, key=lambda name: name == "run.json"):
            if os.path.lexists(plan.out / name):
                (plan.out / name).rename(destination / name)
    _log.info("The former run is now in %s", destination)


def open_folder(plan: Plan, identity: dict[str, Any], chat_template: str | None) -> "RunFolder":
    """The `RunFolder` for a local `out`, or for a URL."""
    if isinstance(plan.out, Path):
        return _LocalFolder(plan, identity, chat_template)
    return _RemoteFolder(plan, identity, chat_template)


class RunFolder(ABC):
    """Writes a run's files. Only rank 0 may call the methods that read or write.

    Args:
        plan: The resolved plan, whose `out` is the folder.
        identity: All that decides the result.
        chat_template: The template that replaces the model's own, if there is one.

    Attributes:
        path: The folder.
        model: Where the trained model will be, as the user is told.
    """

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        assert plan.out is not None
        self.path = plan.out
        self.model = redacted(f"{self.path}/model")
        self._plan = plan.to_dict()
        self._storage = open_storage(plan.out)
        self._identity = identity
        self._cleanup = ExitStack()
        self._record: dict[str, Any] = {
            "format": 1,
            "identity": identity,
            "checkpoint_folder": plan.checkpoint.folder and redacted(plan.checkpoint.folder),
            "chat_template": chat_template,
            "versions": _versions(),
        }

    @property
    @abstractmethod
    def staged_model(self) -> Path:
        """Where on this host the model is to be saved. `finish` moves it into the folder."""

    def earlier_result(self, steps: int, *, can_resume: bool) -> dict[str, Any] | None:
        """The result, if this same run has finished here.

        Args:
            steps: How many steps the plan has now.
            can_resume: Whether the run has a checkpoint.

        Raises:
            UsageError: If the folder holds something that this run would overwrite.
        """
        with reaching(self._storage):
            sizes = self._output_sizes()
        record = read_record(self.path)
        if record is None:
            if sizes:
                raise UsageError(f"{self.path} has files that a run would overwrite ({listing(sizes)}). {_ELSEWHERE}")
            return None
        has_model = "model" in sizes
        if not has_model and not sizes.get(_LOG):
            return None  # It never took a step, so nothing is lost.
        self._check_same_run(record["identity"])
        result: dict[str, Any] | None = record.get("result")
        if has_model and result is not None and result.get("planned_steps", result["steps"]) == steps:
            return result | {"model": self.model}
        if can_resume:
            return None
        if has_model:
            raise UsageError(f"{self.path} holds a trained model, and no checkpoint to go on from. {_OR_RESTART}")
        stored_folder = record.get("checkpoint_folder")
        if stored_folder != self._record["checkpoint_folder"]:
            raise UsageError(
                f"This run keeps its checkpoints in {stored_folder or f'{self.path}/checkpoints'}. Set "
                "checkpoint.folder as it was, or choose another --out."
            )
        _log.warning("This run has no checkpoint, so it starts again from step 1.")
        return None

    def begin(self, chosen: dict[str, Any], extra_fields: dict[str, Any], *, is_resumed: bool) -> None:
        """Write run.json and plan.json. An earlier, shorter run's model stays until it is replaced.

        Args:
            chosen: What the command took for the keys that the plan left open.
            extra_fields: More entries for run.json.
            is_resumed: Whether the run goes on from a checkpoint. Otherwise the log is emptied.
        """
        old_record = read_record(self.path) or {}
        with self._explaining_write_errors():
            self._remove_leftovers(old_record)
        self._record |= extra_fields
        self._record["model_files"] = old_record.get("model_files", [])
        self._record["card"] = old_record.get("card")
        self.record_choices(chosen)
        with self._explaining_write_errors():
            self._write_json("plan.json", self._plan)
            if not is_resumed:
                self._storage.write(_LOG, [b""])

    def record_choices(self, chosen: dict[str, Any]) -> None:
        """Write to run.json what the command took for the keys that the plan left open."""
        self._record["chosen"] = chosen
        with self._explaining_write_errors():
            self._write_json("run.json", self._record)

    def read_reference(self) -> bytes:
        """The file of the reference's log-probabilities, or no bytes. Any process may call it."""
        with reaching(self._storage), suppress(FileNotFoundError):
            return self._storage.read(_REFERENCE)
        return b""

    def write_reference(self, content: bytes) -> None:
        """Replace that file. Call `begin` first, so that the folder is known to be a run's."""
        with self._explaining_write_errors():
            self._storage.write(_REFERENCE, [content])

    def finish(self, result: dict[str, Any]) -> None:
        """Put `staged_model` in its place. Until the result is recorded, the same command would write it again."""
        with self._explaining_write_errors():
            staged = self.staged_model
            card = self._spare_edited_card()
            files = sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())
            self._publish(files, stale=sorted(set(self._record["model_files"]) - set(files) - {_MODEL_CARD}))
            self._write_json("run.json", self._record | {"model_files": files, "card": card, "result": result})

    def close(self) -> None:
        """Remove what is left of `staged_model`."""
        self._cleanup.close()

    def _spare_edited_card(self) -> str | None:
        """A card that the user may have changed stays, with the new one beside it. Returns the new one's digest."""
        new_card = self.staged_model / _MODEL_CARD
        if not new_card.is_file():
            return None
        digest = _digest(new_card.read_bytes())
        with suppress(FileNotFoundError):
            if _digest(self._storage.read(f"model/{_MODEL_CARD}")) not in (digest, self._record["card"]):
                new_card.rename(new_card.with_name(_SPARE_CARD))
                _log.warning("%s/%s stays as you have it. The new card is %s.", self.model, _MODEL_CARD, _SPARE_CARD)
        return digest

    @abstractmethod
    def _output_sizes(self) -> dict[str, int]:
        """The bytes of those of `_OUTPUTS` that are there."""

    def _remove_leftovers(self, old_record: dict[str, Any]) -> None:  # noqa: B027
        """Remove what a killed run has left."""

    @abstractmethod
    def _publish(self, files: list[str], stale: list[str]) -> None:
        """Put these files of `staged_model` in their place, and remove those of an earlier result that are `stale`."""

    def _check_same_run(self, stored_identity: dict[str, Any]) -> None:
        differing = differences(stored_identity, self._identity)
        if not differing:
            return
        stored_commit = hub_commit(stored_identity)
        current_commit = hub_commit(self._identity)
        advice = _OR_RESTART
        if stored_commit and current_commit and stored_commit != current_commit:
            advice = f'If the model was updated, set model.revision = "{stored_commit}". {advice}'
        raise UsageError(f"{self.path} holds another run, which differs in {differing}. {advice}")

    @contextmanager
    def _explaining_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system of fsspec has errors of its own.
            raise MeshwrightError(f"{self.path} cannot be written: {reason(error)}.") from error

    def _write_json(self, name: str, values: dict[str, Any]) -> None:
        text = json.dumps(values, indent=2, ensure_ascii=False) + "\n"
        self._storage.write(name, [text.encode()])


class _LocalFolder(RunFolder):
    """Every file but the log is replaced atomically. A user's own files in the model's folder stay."""

    path: Path

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        super().__init__(plan, identity, chat_template)
        self._record["scratch"] = f".meshwright-{uuid.uuid4().hex}"
        self._cleanup.callback(shutil.rmtree, self.staged_model.parent, ignore_errors=True)

    @property
    def staged_model(self) -> Path:
        return self.path / str(self._record["scratch"]) / "model"

    def _output_sizes(self) -> dict[str, int]:
        sizes = {}
        for name in _OUTPUTS:
            path = self.path / name
            # A folder that holds only folders is no model: kept steps may be in there too.
            is_there = any(child.is_file() for child in path.iterdir()) if path.is_dir() else path.exists()
            if is_there:
                sizes[name] = path.stat().st_size
        return sizes

    def _remove_leftovers(self, old_record: dict[str, Any]) -> None:
        scratch = str(old_record.get("scratch"))
        if re.fullmatch(r"\.meshwright-[0-9a-f]{32}", scratch):
            shutil.rmtree(self.path / scratch, ignore_errors=True)

    def _publish(self, files: list[str], stale: list[str]) -> None:
        for path in (self.path / _LOG, self.staged_model, *self.staged_model.rglob("*")):
            sync(path)
        model = self.path / "model"
        if not os.path.lexists(model):
            self.staged_model.rename(model)
            return
        for name in files:
            _replace_file(self.staged_model / name, model.resolve() / name)
        for path in map(Path, stale):
            is_inside = ".." not in path.parts and not path.is_absolute()
            if is_inside:
                (model / path).unlink(missing_ok=True)


class _RemoteFolder(RunFolder):
    """Storage at a URL cannot rename, so the model is uploaded a file at a time."""

    @cached_property
    def staged_model(self) -> Path:
        scratch = self._cleanup.enter_context(TemporaryDirectory(prefix="meshwright-"))
        return Path(scratch, "model")

    def _output_sizes(self) -> dict[str, int]:
        by_top_level_name = {name.partition("/")[0]: size for name, size in self._storage.sizes().items()}
        return {name: size for name, size in by_top_level_name.items() if name in _OUTPUTS}

    def _publish(self, files: list[str], stale: list[str]) -> None:
        present = self._storage.sizes("model")
        for name in files:
            upload(self.staged_model / name, self._storage, f"model/{name}")
        for name in present.keys() & {f"model/{name}" for name in stale}:
            self._storage.delete(name)


def _replace_file(new: Path, old: Path) -> None:
    """A file that may have been edited is set aside. The weights, the card and our record differ after any step."""
    is_renewed = old.suffix == ".safetensors" or old.name in (_MODEL_CARD, _SPARE_CARD, "meshwright.json")
    if old.is_file() and not is_renewed and not filecmp.cmp(new, old, shallow=False):
        backup = _unused_path(old.parent, f"{old.name}.")
        old.rename(backup)
        _log.warning("%s differed from the new one, and is now %s.", old, backup.name)
    old.parent.mkdir(parents=True, exist_ok=True)
    # A linked folder may be on another disk, where a move is a copy.
    partial = old.with_name(f".{uuid.uuid4().hex}.partial")
    shutil.move(new, partial)
    partial.replace(old)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _unused_path(folder: Path, prefix: str) -> Path:
    """The prefix with the first number, from 1, that nothing in the folder has."""
    paths = (folder / f"{prefix}{number}" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    versions |= {plugin.package: plugin.version for plugin in registry().plugins}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
