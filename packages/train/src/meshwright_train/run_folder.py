"""A run's folder: the resolved plan, what it ran with, the log and the model."""

import json
import platform
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from meshwright import MeshwrightError, Plan, UsageError
from meshwright.errors import listing
from meshwright.registry import registry
from meshwright_train.loop import Step

# These do not decide the result, so a run that did not finish may start again with others.
_SPEED_ONLY = (
    "framework",
    "device",
    "data.micro_batch_size",
    "model.remat",
    "kernels.",
    "mesh.",
    "sharding.",
    "executor.",
)
_LIBRARIES = ("torch", "jax", "jaxlib", "flax", "optax", "numpy", "transformers", "tokenizers", "safetensors")


@contextmanager
def claim(path: Path) -> Iterator[None]:
    """Keep other runs out of the folder. The operating system ends the claim of a process that dies."""
    lock = FileLock(path / ".lock", timeout=0)
    try:
        is_new = not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise UsageError(f"Another run is using {path}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        if is_new and {file.name for file in path.glob("*")} <= {".lock"}:
            shutil.rmtree(path, ignore_errors=True)
        lock.release()


class RunFolder:
    """`inputs` identifies what the plan only names: the model's weights, and digests of the rows."""

    def __init__(self, plan: Plan, inputs: dict[str, Any]) -> None:
        assert plan.out is not None
        self.path, self.plan = plan.out, plan.to_dict()
        self.model, self.log = self.path / "model", self.path / "log.jsonl"
        self.record: dict[str, Any] = {"format": 1, "inputs": inputs, "versions": _versions()}

    def earlier_result(self) -> dict[str, Any] | None:
        """The result, if this same run has finished here. Raises if the folder holds anything else."""
        files = [self.path / "plan.json", self.path / "run.json", self.log, self.model]
        if not any(file.exists() for file in files):
            return None
        elsewhere = "Choose another --out, or remove that folder."
        try:
            plan, record = (json.loads(file.read_text(encoding="utf-8")) for file in files[:2])
            theirs = _flat(plan) | _flat(record["inputs"])
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            names = listing(file.name for file in files if file.exists())
            raise UsageError(
                f"{self.path} has files that a run would overwrite ({names}). Choose another --out."
            ) from None
        if not self.model.exists() and not (self.log.exists() and self.log.stat().st_size):
            return None  # It never took a step, so nothing is lost.
        ours = _flat(self.plan) | _flat(self.record["inputs"])
        passed = ("out",) if self.model.exists() else ("out", *_SPEED_ONLY)
        keys = sorted(key for key in ours.keys() | theirs.keys() if not key.startswith(passed))
        if differing := [key for key in keys if ours.get(key) != theirs.get(key)]:
            raise UsageError(f"{self.path} holds another run, which differs in {listing(differing)}. {elsewhere}")
        if self.model.exists() and "result" not in record:
            raise UsageError(f"{self.model} exists already. {elsewhere}")
        return record["result"] | {"model": str(self.model)} if self.model.exists() else None

    def begin(self) -> None:
        try:
            self._write("plan.json", self.plan)
            self._write("run.json", self.record)
            self.log.write_text("")
        except OSError as error:
            raise UsageError(f"{self.path} cannot be written: {error.strerror}. Choose another --out.") from None

    def append(self, step: Step) -> None:
        line = {key: value for key, value in asdict(step).items() if value is not None and key != "inputs"}
        try:
            with self.log.open("a", encoding="utf-8") as file:
                file.write(json.dumps(line) + "\n")
        except OSError as error:
            raise MeshwrightError(f"{self.log} cannot be written: {error.strerror}.") from error

    def finish(self, result: dict[str, Any]) -> None:
        self._write("run.json", self.record | {"result": result})

    def _write(self, name: str, values: dict[str, Any]) -> None:
        (self.path / name).write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def default_out(model_name: str) -> Path:
    return Path("runs") / Path(model_name).name


def _flat(values: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in values.items() if not isinstance(value, dict)}
    return flat | {f"{key}.{name}": item for key in values.keys() - flat.keys() for name, item in values[key].items()}


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {plugin.package: plugin.version for plugin in registry().plugins}
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[library] = version(library)
    return versions
