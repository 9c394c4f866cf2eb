"""Lists the steps in a checkpoint folder, and removes them."""

import operator
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from meshwright import UsageError
from meshwright.interfaces import Storage
from meshwright_checkpoint import manifest
from meshwright_checkpoint.storage import reaching

#: While a step's folder has such a file, a missing manifest is no damage: the step is being written, or removed.
PART_SUFFIX = ".part"
_FILE_IN_STEP = re.compile(r"step-(0|[1-9]\d{0,17})/(.+)", re.DOTALL)
_OUR_FILE = re.compile(r"(manifest\.json|rank-[\w.-]+\.safetensors|[\w.-]+\.part)(\.tmp)?")


def as_step(step: Any) -> int:
    """Validate a step number, which may be an integer of any library."""
    if not isinstance(step, bool):
        with suppress(TypeError):
            number = operator.index(step)
            if 0 <= number < 10**18:
                return number
    raise UsageError(f"A step is a whole number from 0, not {step!r}.")


def step_folder(step: int) -> str:
    return f"step-{step}"


@dataclass(frozen=True)
class StepFiles:
    """The files in one step's folder. `sizes` has their sizes in bytes, by name."""

    step: int
    sizes: dict[str, int]

    @property
    def has_part_files(self) -> bool:
        return any(name.endswith(PART_SUFFIX) for name in self.sizes)

    @property
    def is_unfinished(self) -> bool:
        """Whether the step is being written or removed, or was when its run ended."""
        if manifest.NAME in self.sizes:
            return False
        return self.has_part_files or all(name.endswith(".tmp") for name in self.sizes)


def scan_steps(storage: Storage) -> list[StepFiles]:
    """The files of every step, finished or not, oldest first."""
    sizes_by_step: dict[int, dict[str, int]] = {}
    with reaching(storage):
        for path, size in storage.sizes().items():
            if match := _FILE_IN_STEP.fullmatch(path):
                step, name = match.groups()
                sizes_by_step.setdefault(int(step), {})[name] = size
    return [StepFiles(step, sizes_by_step[step]) for step in sorted(sizes_by_step)]


def scan_step(storage: Storage, step: int) -> StepFiles:
    folder = step_folder(step)
    with reaching(storage, folder):
        sizes = storage.sizes(folder)
    return StepFiles(step, {path.removeprefix(f"{folder}/"): size for path, size in sizes.items()})


def remove_step(storage: Storage, files: StepFiles) -> None:
    """Remove a step, in an order that leaves it intact or plainly unfinished wherever it is interrupted."""
    names = list(files.sizes)
    if not files.is_unfinished:
        marker = f"removing{PART_SUFFIX}"
        storage.write(f"{step_folder(files.step)}/{marker}", [])
        names.append(marker)
    # Somebody else's file stays, and without a marker beside it the folder would pass for a damaged step.
    has_foreign_files = not all(map(_OUR_FILE.fullmatch, names))
    markers = [name for name in names if name.endswith(PART_SUFFIX)]
    delete_files(storage, files.step, names, keep=markers if has_foreign_files else ())


def delete_files(storage: Storage, step: int, names: Iterable[str], keep: Collection[str] = ()) -> None:
    """Delete the manifest first and the part files last, and never a file that a save did not make."""
    for name in sorted(names, key=lambda name: (name != manifest.NAME, name.endswith(PART_SUFFIX))):
        if _OUR_FILE.fullmatch(name) and name not in keep:
            storage.delete(f"{step_folder(step)}/{name}")
