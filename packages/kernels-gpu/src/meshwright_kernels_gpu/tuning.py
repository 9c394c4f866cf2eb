"""Autotuning: runs a kernel with the fastest of its tiles, which are timed when a kind of call first comes."""

import logging
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import triton
from triton.runtime.errors import OutOfResources

from meshwright.arrays import Array, framework_of
from meshwright.kernels.timing import fastest
from meshwright_kernels_gpu import __version__
from meshwright_kernels_gpu.launching import backend, chip_of, mode
from meshwright_kernels_gpu.tiles import Tile, settings, tiles_for

_log = logging.getLogger("meshwright.triton")
_chosen: dict[Hashable, Tile] = {}
# A kernel on fewer elements takes less time than its launch.
_MIN_TUNED_ELEMENTS = 2**20


def run_tuned(kernel: str, variant: str, form: Hashable, function: Callable[..., Any], *arrays: Array) -> Any:
    """Return `function(tile, *arrays)`, with the fastest tile.

    Args:
        kernel: A table of `tiles.toml`.
        variant: A variant in that table.
        form: What else the speed depends on. Its `repr` is part of the key under which the choice is kept on disk.
        function: Launches the kernel. It may be called many times, so it must change no array.
        arrays: Its inputs. Any but the first may be None.
    """
    chip = chip_of(arrays[0])
    tiles = tiles_for(chip, kernel, variant)
    if mode.every_tile is not None:
        results = [function(tile, *arrays) for tile in tiles if mode.every_tile(kernel, variant, tile)]
        return results[-1]
    if len(tiles) == 1 or not settings.tune or mode.instead is not None:
        return function(tiles[0], *arrays)
    # Sizes count by their power of two.
    sizes = tuple(x is not None and tuple((size - 1).bit_length() for size in x.shape) for x in arrays)
    key = kernel, chip, form, arrays[0].dtype, sizes
    if key not in _chosen:
        framework = framework_of(arrays[0])
        elements = max(math.prod(x.shape) for x in arrays if x is not None)
        if elements < _MIN_TUNED_ELEMENTS or not backend(framework).can_time(arrays[0]):
            return function(tiles[0], *arrays)

        def seconds(tile: Tile) -> float:
            try:
                return float(backend(framework).seconds(partial(function, tile), arrays))
            except OutOfResources:
                return math.inf

        _chosen[key] = fastest((*key, __version__, triton.__version__, framework), tiles, seconds)
        _log.debug("%s takes %s for %s.", kernel, _chosen[key], [tuple(x.shape) for x in arrays if x is not None])
    return function(_chosen[key], *arrays)
