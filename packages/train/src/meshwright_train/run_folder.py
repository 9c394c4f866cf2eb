"""A run's folder: the resolved plan, what it ran with, the log and the model."""

import json
import logging
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from meshwright import MeshwrightError, Plan, UsageError
from meshwright.errors import listing
from meshwright.registry import registry
from meshwright_checkpoint.agreement import differences
from meshwright_checkpoint.claims import Claim
from meshwright_checkpoint.storage import open_storage
from meshwright_checkpoint.storage.local import sync
from meshwright_train.checkpoints import commit_in
from meshwright_train.loop import Step

_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "optax", "numpy", "transformers", "tokenizers", "safetensors")
_ELSEWHERE = "Choose another --out, or remove that folder."
_log = logging.getLogger("meshwright.train")


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Keep other runs out of the folder. A new one in which nothing was written is removed again."""
    is_new, held = not path.exists(), Claim(open_storage(path))
    try:
        yield
    finally:
        if is_new and all(file.is_dir() or file.name == ".lock" for file in path.rglob("*")):
            shutil.rmtree(path, ignore_errors=True)
        held.release()


def read_record(path: Path) -> dict[str, Any] | None:
    """A folder's run.json. None if it has none that is ours."""
    with suppress(OSError, ValueError):
        record = json.loads((path / "run.json").read_text(encoding="utf-8"))
        if isinstance(record, dict) and isinstance(record.get("identity"), dict):
            return record
    return None


class RunFolder:
    """`identity` has all that decides the result. Every file but the log is replaced in one step."""

    def __init__(self, plan: Plan, identity: dict[str, Any], chat_template: str | None) -> None:
        assert plan.out is not None
        self.path, self._plan, self._files = plan.out, plan.to_dict(), open_storage(plan.out)
        self.model, self.log, self.next_model = (self.path / name for name in ("model", "log.jsonl", ".model-next"))
        self._identity = identity
        self._record = {
            "format": 1,
            "identity": identity,
            "checkpoint_folder": plan.checkpoint.folder,
            "chat_template": chat_template,
            "versions": _versions(),
        }

    def earlier_result(self, steps: int, *, can_resume: bool) -> dict[str, Any] | None:
        """The result, if this same run has finished here. Raises if the folder holds what would be lost."""
        if (record := read_record(self.path)) is None:
            files = [self.path / "plan.json", self.path / "run.json", self.log, self.model]
            if names := [file.name for file in files if file.exists()]:
                raise UsageError(f"{self.path} has files that a run would overwrite ({listing(names)}). {_ELSEWHERE}")
            return None
        if not self.model.exists() and not (self.log.exists() and self.log.stat().st_size):
            return None  # It never took a step, so nothing is lost.
        if differing := differences(record["identity"], self._identity):
            then, now = commit_in(record["identity"]), commit_in(self._identity)
            pin = f'If the model was updated, set model.revision = "{then}". ' * bool(then and now and then != now)
            raise UsageError(f"{self.path} holds another run, which differs in {differing}. {pin}{_ELSEWHERE}")
        result: dict[str, Any] | None = record.get("result")
        if self.model.exists() and result is not None and result["steps"] == steps:
            return result | {"model": str(self.model)}
        if self.model.exists() and not can_resume:
            raise UsageError(f"{self.path} holds a trained model, and no checkpoint to go on from. {_ELSEWHERE}")
        if not can_resume:
            if (former := record.get("checkpoint_folder")) != self._record["checkpoint_folder"]:
                raise UsageError(
                    f"This run keeps its checkpoints in {former or self.path / 'checkpoints'}. Set checkpoint.folder "
                    "as it was, or choose another --out."
                )
            _log.warning("This run has no checkpoint, so it starts again from step 1.")
        return None

    def begin(self, log: bytes) -> None:
        """The log is cut back to the checkpoint's. An earlier, shorter run's model stays until it is replaced."""
        with self._writing():
            self._write("run.json", self._record)
            self._write("plan.json", self._plan)
            self._files.write(self.log.name, [log])
            for scratch in (*self.path.glob(".model-*"), *self.path.glob("..model-next-*.partial")):
                shutil.rmtree(scratch)

    def append(self, step: Step) -> None:
        with self._writing(), self.log.open("ab") as file:
            file.write(step.line())

    def finish(self, result: dict[str, Any]) -> None:
        """Put `next_model` in its place. Until the result is written, the same command would write it again."""
        with self._writing():
            for path in (self.log, self.next_model, *self.next_model.rglob("*")):
                sync(path)
            if self.model.exists():
                self.model.rename(self.path / ".model-former")
            self.next_model.rename(self.model)
            self._write("run.json", self._record | {"result": result})
        shutil.rmtree(self.path / ".model-former", ignore_errors=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise MeshwrightError(f"{self.path} cannot be written: {error.strerror}.") from error

    def _write(self, name: str, values: dict[str, Any]) -> None:
        self._files.write(name, [(json.dumps(values, indent=2, ensure_ascii=False) + "\n").encode()])


def default_out(model_name: str) -> Path:
    return Path("runs") / Path(model_name).name


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {plugin.package: plugin.version for plugin in registry().plugins}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
