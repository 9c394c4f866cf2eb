"""A run's folder: the resolved plan, what it ran with, the log and the model."""

import json
import logging
import platform
import shutil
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
from meshwright.registry import registry
from meshwright_checkpoint.agreement import differences
from meshwright_checkpoint.claims import Claim
from meshwright_checkpoint.storage import open_storage, reaching, reason
from meshwright_checkpoint.storage.local import sync
from meshwright_train.checkpoints import commit_in
from meshwright_train.mirrors import upload

_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "optax", "numpy", "transformers", "tokenizers", "safetensors")
_LOG = "log.jsonl"
_NAMES = ("plan.json", "run.json", _LOG, "model")
_ABSENT = FileNotFoundError, NotADirectoryError, IsADirectoryError
_ELSEWHERE = "Choose another --out, or remove that folder."
_log = logging.getLogger("meshwright.train")


@contextmanager
def claim(out: Path | str | None) -> Iterator[None]:
    """Keep other runs out of the folder. A new one in which nothing was written is removed again."""
    assert out is not None
    new, held = out if isinstance(out, Path) and not out.exists() else None, Claim(open_storage(out))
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


def open_folder(plan: Plan, identity: dict[str, Any], chat_template: str | None) -> "RunFolder":
    return (_OnDisk if isinstance(plan.out, Path) else _AtUrl)(plan, identity, chat_template)


class RunFolder(ABC):
    """`identity` has all that decides the result. The model is written to `next_model`, on this host."""

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        assert plan.out is not None
        self.path, self._plan, self._files = plan.out, plan.to_dict(), open_storage(plan.out)
        self.model, self._identity, self._closing = f"{self.path}/model", identity, ExitStack()
        self._record = {
            "format": 1,
            "identity": identity,
            "checkpoint_folder": plan.checkpoint.folder,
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
            then, now = commit_in(record["identity"]), commit_in(self._identity)
            pin = f'If the model was updated, set model.revision = "{then}". ' * bool(then and now and then != now)
            raise UsageError(f"{self.path} holds another run, which differs in {differing}. {pin}{_ELSEWHERE}")
        result: dict[str, Any] | None = record.get("result")
        if "model" in sizes and result is not None and result.get("planned_steps", result["steps"]) == steps:
            return result | {"model": self.model}
        if "model" in sizes and not can_resume:
            raise UsageError(f"{self.path} holds a trained model, and no checkpoint to go on from. {_ELSEWHERE}")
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

    def begin(self, chosen: dict[str, Any], *, is_fresh: bool) -> None:
        """An earlier, shorter run's model stays until it is replaced."""
        self.record_choices(chosen)
        with self._writing():
            self._write("plan.json", self._plan)
            if is_fresh:
                self._files.write(_LOG, [b""])
            self._tidy()

    def finish(self, result: dict[str, Any]) -> None:
        """Put `next_model` in its place. Until the result is written, the same command would write it again."""
        with self._writing():
            self._publish()
            self._write("run.json", self._record | {"result": result})

    def close(self) -> None:
        self._closing.close()

    @abstractmethod
    def _sizes(self) -> dict[str, int]:
        """Of those of `_NAMES` that are there."""

    def _tidy(self) -> None:  # noqa: B027
        """Remove what a kill has left."""

    @abstractmethod
    def _publish(self) -> None: ...

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each file system of fsspec has errors of its own.
            raise MeshwrightError(f"{self.path} cannot be written: {reason(error)}.") from error

    def _write(self, name: str, values: dict[str, Any]) -> None:
        self._files.write(name, [(json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()])


class _OnDisk(RunFolder):
    """Every file but the log is replaced in one step, and so is the model."""

    path: Path

    @property
    def next_model(self) -> Path:
        return self.path / ".model-next"

    def _sizes(self) -> dict[str, int]:
        return {name: file.stat().st_size for name in _NAMES if (file := self.path / name).exists()}

    def _tidy(self) -> None:
        for scratch in (*self.path.glob(".model-*"), *self.path.glob("..model-next-*.partial")):
            shutil.rmtree(scratch)

    def _publish(self) -> None:
        for path in (self.path / _LOG, self.next_model, *self.next_model.rglob("*")):
            sync(path)
        if (model := Path(self.model)).exists():
            model.rename(former := self.path / ".model-former")
            self._closing.callback(shutil.rmtree, former, ignore_errors=True)
        self.next_model.rename(model)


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

    def _publish(self) -> None:
        files = {
            f"model/{x.relative_to(self.next_model).as_posix()}": x for x in self.next_model.rglob("*") if x.is_file()
        }
        for name, file in files.items():
            upload(file, self._files, name)
        for name in self._files.sizes("model").keys() - files.keys():
            self._files.delete(name)


def default_out(model_name: str) -> Path:
    return Path("runs") / Path(model_name).name


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {plugin.package: plugin.version for plugin in registry().plugins}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
