"""The plan's section [triton]."""

import logging
from collections.abc import Callable

from pydantic import field_validator

from meshwright.errors import suggest
from meshwright.kernels.dispatch import find_kernel
from meshwright.options import Options
from meshwright.preparation import Preparation
from meshwright_kernels_gpu.tiles import settings, table

_log = logging.getLogger("meshwright.triton")


class TritonOptions(Options):
    """The tiles of the Triton kernels. The settings hold for the whole process."""

    tune: bool = True
    """Autotune: time a kernel's tiles on its first use, and keep the fastest. Otherwise the first serves."""
    tiles: dict[str, dict[str, int]] = {}  # noqa: RUF012 - pydantic copies it
    """For a kernel, any of its `rows`, `columns`, `depth`, `warps` and `stages`, such as `{ attention_forward = { rows
    = 64 } }`. That kernel is then not tuned.
    """

    @field_validator("tiles")
    @classmethod
    def _check(cls, tiles: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
        for kernel, sizes in tiles.items():
            if kernel not in table():
                raise ValueError(f"there is no kernel {kernel!r}. {suggest(kernel, table())}")
            known = table()[kernel]["sizes"]
            for key, size in sizes.items():
                if key not in known:
                    raise ValueError(f"{kernel} has no size {key!r}. {suggest(key, known)}")
                allowed = _allowed_sizes(kernel, key)
                if size not in allowed:
                    raise ValueError(f"{kernel}.{key} should be one of {', '.join(map(str, allowed))}")
        return tiles


def _allowed_sizes(kernel: str, key: str) -> list[int]:
    if key == "warps":
        return [1, 2, 4, 8, 16]
    if key == "stages":
        return list(range(1, 9))
    has_rows = "rows" in table()[kernel]["sizes"] or kernel.startswith("delta_")  # A chunk's tokens are fixed.
    if not has_rows:  # Its columns are all the numbers that a program takes.
        return [2**power for power in range(5, 16)]
    sides = [16, 32, 64, 128, 256]
    return [0, *sides] if (kernel, key) == ("matmul", "depth") else sides


def apply_settings(preparation: Preparation) -> Callable[[], None]:
    """The transform of [triton]. The settings hold for the process: a kernel does not know which model calls it."""
    options = preparation.plan.section(TritonOptions)
    assert options is not None
    if obstacle := find_kernel("triton", "attention", preparation.backend.NAME).description.obstacle():
        _log.warning("[triton] has no effect here: %s.", obstacle)

    def apply() -> None:
        settings.tune = options.tune
        settings.tiles = options.tiles

    return apply
