"""The tiles that `tiles.toml` ships, and what a plan makes of them."""

import tomllib
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, NamedTuple

from meshwright_kernels_gpu.chips import Chip

#: What the last plan with a [triton] section said.
settings = SimpleNamespace(tune=True, tiles={})


class Tile(NamedTuple):
    """A kernel's block sizes and launch options. `tiles.toml` says what each size means to each kernel."""

    rows: int = 1
    columns: int = 1
    depth: int = 1
    warps: int = 4
    stages: int = 1

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@cache
def table() -> dict[str, Any]:
    """The contents of `tiles.toml`."""
    return tomllib.loads(files(__package__).joinpath("tiles.toml").read_text("utf-8"))


def tiles_for(chip: Chip, kernel: str, variant: str) -> tuple[Tile, ...]:
    """The tiles to choose from, or the one that the plan sets. The first serves without tuning."""
    shipped = _shipped(chip.name, kernel, variant)
    if kernel in settings.tiles:
        return (shipped[0]._replace(**settings.tiles[kernel]),)
    return shipped


@cache
def _shipped(architecture: str, kernel: str, variant: str) -> tuple[Tile, ...]:
    entry = table()[kernel]
    family = "gfx942" if architecture.startswith("gfx") else architecture
    rows = entry.get(family, {}).get(variant) or entry["any"][variant]
    return tuple(Tile(**dict(zip(entry["sizes"], row, strict=True))) for row in rows)
