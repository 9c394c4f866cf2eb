"""A run's folder: the resolved plan, what it ran with, the log and the model."""

import filecmp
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
from meshwright_train.finetune.checkpoints import commit_in
from meshwright_train.finetune.data.selection import RUN_FILES
from meshwright_train.remote_sync import upload

_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "optax", "numpy", "transformers", "tokenizers", "safetensors")
_LOG = "log.jsonl"
_CARD = "README.md"
_NAMES = ("plan.json", "run.json", _LOG, "model")
_ABSENT = FileNotFoundError, NotADirectoryError, IsADirectoryError
_ELSEWHERE = "Choose another --out, or remove that folder."
_OR_RESTART = "Choose another --out, or pass --restart to set that run aside."
_log = logging.getLogger("meshwright.train")


@contextmanager
def claim(out: Path | str | None) -> Iterator[None]:
    """Keep other runs out of the folder. A new one in which nothing was written is removed again."""
    assert out is not None
    new = out if isinstance(out, Path) and not out.exists() else None
    held = Claim(open_storage(out))
    try:
        yield
    finally:
        if new and all(file.is_dir() or file.name == ".lock" for file in new.rglob("*")):
            shutil.rmtree(new, ignore_errors=True)
        held.release()


def read_record(out: Path | str) -> dict[str, Any] | None:
    """A folder's run.json. None if it has none that is ours."""
    with reaching(files := open_storage(out)), suppress(*_ABSENT, ValueError):
        record = json.loads(files.read("run.json"))
        if isinstance(record, dict) and isinstance(record.get("identity"), dict):
            return record
    return None


def set_aside(plan: Plan) -> None:
    """Move the run in the plan's folder, if there is one, into a new folder inside it. Nothing is deleted."""
    if not isinstance(plan.out, Path) or plan.checkpoint.folder is not None:
        raise UsageError("--restart moves only a run that is whole in a local --out. Choose new folders instead.")
    if read_record(plan.out) is None:
        return
    with claim(plan.out):
        aside = next(folder for n in itertools.count(1) if not (folder := plan.out / f"set-aside-{n}").exists())
        aside.mkdir()
        # Until its record has gone, the same command would go on moving this run.
        for name in sorted(RUN_FILES, key="run.json".__eq__):
            if os.path.lexists(plan.out / name):
                (plan.out / name).rename(aside / name)
    _log.info("The former run is now in %s", aside)


def open_folder(plan: Plan, identity: dict[str, Any], chat_template: str | None) -> "RunFolder":
    return (_OnDisk if isinstance(plan.out, Path) else _AtUrl)(plan, identity, chat_template)


class RunFolder(ABC):
    """`identity` has all that decides the result. The model is written to `next_model`, on this host."""

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        assert plan.out is not None
        self.path = plan.out
        self._plan = plan.to_dict()
        self._files = open_storage(plan.out)
        self.model = redacted(f"{self.path}/model")
        self._identity = identity
        self._closing = ExitStack()
        self._record: dict[str, Any] = {
            "format": 1,
            "identity": identity,
            "checkpoint_folder": plan.checkpoint.folder and redacted(plan.checkpoint.folder),
            "chat_template": chat_template,
            "versions": _versions(),
        }

    @property
    @abstractmethod
    def next_model(self) -> Path: ...

    def earlier_result(self, steps: int, *, can_resume: bool) -> dict[str, Any] | None:
        """The result, if this same run has finished here. Raises if the folder holds what would be lost."""
        with reaching(self._files):
            sizes = self._sizes()
        if (record := read_record(self.path)) is None:
            if sizes:
                raise UsageError(f"{self.path} has files that a run would overwrite ({listing(sizes)}). {_ELSEWHERE}")
            return None
        if "model" not in sizes and not sizes.get(_LOG):
            return None  # It never took a step, so nothing is lost.
        if differing := differences(record["identity"], self._identity):
            then = commit_in(record["identity"])
            now = commit_in(self._identity)
            pin = f'If the model was updated, set model.revision = "{then}". ' * bool(then and now and then != now)
            raise UsageError(f"{self.path} holds another run, which differs in {differing}. {pin}{_OR_RESTART}")
        result: dict[str, Any] | None = record.get("result")
        if "model" in sizes and result is not None and result.get("planned_steps", result["steps"]) == steps:
            return result | {"model": self.model}
        if "model" in sizes and not can_resume:
            raise UsageError(f"{self.path} holds a trained model, and no checkpoint to go on from. {_OR_RESTART}")
        if not can_resume:
            if (former := record.get("checkpoint_folder")) != self._record["checkpoint_folder"]:
                raise UsageError(
                    f"This run keeps its checkpoints in {former or f'{self.path}/checkpoints'}. Set checkpoint.folder "
                    "as it was, or choose another --out."
                )
            _log.warning("This run has no checkpoint, so it starts again from step 1.")
        return None

    def record_choices(self, chosen: dict[str, Any]) -> None:
        """What the command took for keys that the plan left open."""
        self._record["chosen"] = chosen
        with self._writing():
            self._write("run.json", self._record)

    def begin(self, chosen: dict[str, Any], more: dict[str, Any], *, is_fresh: bool) -> None:
        """`more` goes into run.json. An earlier, shorter run's model stays until it is replaced."""
        former = read_record(self.path) or {}
        with self._writing():
            self._tidy(former)
        self._record |= more | {"model_files": former.get("model_files", [])}
        self.record_choices(chosen)
        with self._writing():
            self._write("plan.json", self._plan)
            if is_fresh:
                self._files.write(_LOG, [b""])

    def finish(self, result: dict[str, Any]) -> None:
        """Put `next_model` in its place. Until the result is written, the same command would write it again."""
        with self._writing():
            files = sorted(x.relative_to(self.next_model).as_posix() for x in self.next_model.rglob("*") if x.is_file())
            self._publish(files, stale=sorted(set(self._record["model_files"]) - set(files)))
            self._write("run.json", self._record | {"model_files": files, "result": result})

    def close(self) -> None:
        self._closing.close()

    @abstractmethod
    def _sizes(self) -> dict[str, int]:
        """Of those of `_NAMES` that are there."""

    def _tidy(self, former: dict[str, Any]) -> None:  # noqa: B027
        """Remove what a kill has left, by the former record."""

    @abstractmethod
    def _publish(self, files: list[str], stale: list[str]) -> None:
        """Put these files of `next_model` in their place, and remove those of an earlier result that are `stale`."""

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system of fsspec has errors of its own.
            raise MeshwrightError(f"{self.path} cannot be written: {reason(error)}.") from error

    def _write(self, name: str, values: dict[str, Any]) -> None:
        self._files.write(name, [(json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()])


class _OnDisk(RunFolder):
    """Every file but the log is replaced in one step. A user's own files in the model's folder stay."""

    path: Path

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        super().__init__(plan, identity, chat_template)
        self._record["scratch"] = f".meshwright-{uuid.uuid4().hex}"
        self._closing.callback(shutil.rmtree, self.next_model.parent, ignore_errors=True)

    @property
    def next_model(self) -> Path:
        return self.path / str(self._record["scratch"]) / "model"

    def _sizes(self) -> dict[str, int]:
        found = {name: file for name in _NAMES if (file := self.path / name).exists()}
        return {name: file.stat().st_size for name, file in found.items() if not file.is_dir() or self._has_model(file)}

    def _has_model(self, folder: Path) -> bool:
        """Kept steps may be in there too."""
        return any(file.is_file() for file in folder.iterdir())

    def _tidy(self, former: dict[str, Any]) -> None:
        if re.fullmatch(r"\.meshwright-[0-9a-f]{32}", name := str(former.get("scratch"))):
            shutil.rmtree(self.path / name, ignore_errors=True)

    def _publish(self, files: list[str], stale: list[str]) -> None:
        for path in (self.path / _LOG, self.next_model, *self.next_model.rglob("*")):
            sync(path)
        if not os.path.lexists(model := self.path / "model"):
            self.next_model.rename(model)
            return
        for name in files:
            _replace(self.next_model / name, model.resolve() / name)
        for name in stale:
            if ".." not in (path := Path(name)).parts and not path.is_absolute():
                (model / name).unlink(missing_ok=True)


def _replace(new: Path, old: Path) -> None:
    """A file that is not weights may have been edited. Then a model card stays, and any other is set aside."""
    if old.is_file() and old.suffix != ".safetensors" and not filecmp.cmp(new, old, shallow=False):
        if old.name == _CARD:
            return
        spare = next(it for n in itertools.count(1) if not (it := old.with_name(f"{old.name}.{n}")).exists())
        old.rename(spare)
        _log.warning("%s differed from the new one, and is now %s.", old, spare.name)
    old.parent.mkdir(parents=True, exist_ok=True)
    # A linked folder may be on another disk, where a move is a copy.
    Path(shutil.move(new, old.with_name(f".{uuid.uuid4().hex}.partial"))).replace(old)


class _AtUrl(RunFolder):
    """Such storage cannot rename, so the model is written a file at a time."""

    @cached_property
    def next_model(self) -> Path:
        return Path(self._closing.enter_context(TemporaryDirectory(prefix="meshwright-")), "model")

    def _sizes(self) -> dict[str, int]:
        return {
            name.partition("/")[0]: size
            for name, size in self._files.sizes().items()
            if name.partition("/")[0] in _NAMES
        }

    def _publish(self, files: list[str], stale: list[str]) -> None:
        present = self._files.sizes("model")
        for name in files:
            if name != _CARD or f"model/{name}" not in present:
                upload(self.next_model / name, self._files, f"model/{name}")
        for name in present.keys() & {f"model/{name}" for name in stale}:
            self._files.delete(name)


def default_out(model_name: str) -> Path:
    return Path("runs") / Path(model_name).name


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {plugin.package: plugin.version for plugin in registry().plugins}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
