"""The steps in a checkpoint folder, and how they are removed."""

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

#: While a step's folder has a file of this kind, a missing manifest is no damage: it is being written, or removed.
PART = ".part"
_STEP = re.compile(r"step-(0|[1-9]\d{0,17})/(.+)", re.DOTALL)
_OURS = re.compile(r"(manifest\.json|rank-[\w.-]+\.safetensors|[\w.-]+\.part)(\.tmp)?")


def as_step(step: Any) -> int:
    with suppress(TypeError):
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) < 10**18:
            return number
    raise UsageError(f"A step is a whole number from 0, not {step!r}.")


def step_folder(step: int) -> str:
    return f"step-{step}"


@dataclass(frozen=True)
class Listing:
    """A step's files, with their sizes."""

    step: int
    sizes: dict[str, int]

    @property
    def is_unfinished(self) -> bool:
        names = self.sizes.keys()
        has_no_data = all(name.endswith(".tmp") for name in names)
        return manifest.NAME not in names and (has_no_data or any(name.endswith(PART) for name in names))


def survey(storage: Storage) -> list[Listing]:
    """Oldest first."""
    found: dict[int, dict[str, int]] = {}
    with reaching(storage):
        for name, size in storage.sizes().items():
            if match := _STEP.fullmatch(name):
                found.setdefault(int(match[1]), {})[match[2]] = size
    return [Listing(step, found[step]) for step in sorted(found)]


def list_step(storage: Storage, step: int) -> Listing:
    with reaching(storage, folder := step_folder(step)):
        return Listing(step, {name.removeprefix(f"{folder}/"): size for name, size in storage.sizes(folder).items()})


def remove(storage: Storage, listing: Listing) -> None:
    """In an order after any part of which the step is whole, or else plainly unfinished."""
    names = list(listing.sizes)
    if not listing.is_unfinished:
        names.append(marker := f"removing{PART}")
        storage.write(f"{step_folder(listing.step)}/{marker}", [])
    stays = not all(map(_OURS.fullmatch, names))  # Somebody's file is in the folder, which must not pass for damage.
    delete(storage, listing.step, names, but=[name for name in names if stays and name.endswith(PART)])


def delete(storage: Storage, step: int, names: Iterable[str], but: Collection[str] = ()) -> None:
    """The manifest first and the markers last, and never a file that we did not make."""
    for name in sorted(names, key=lambda name: (name != manifest.NAME, name.endswith(PART))):
        if _OURS.fullmatch(name) and name not in but:
            storage.delete(f"{step_folder(step)}/{name}")
