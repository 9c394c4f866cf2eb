"""The plan's section [pallas]."""

import logging
from collections.abc import Callable

from pydantic import field_validator

from meshwright.errors import suggest
from meshwright.kernels.dispatch import find_kernel
from meshwright.options import Options
from meshwright.preparation import Preparation
from meshwright_kernels_tpu.blocks import DEFAULT_BLOCKS, LANES, settings

_log = logging.getLogger("meshwright.pallas")


class PallasOptions(Options):
    """The blocks of the Pallas kernels. The settings hold for the whole process."""

    blocks: dict[str, dict[str, int]] = {}  # noqa: RUF012 - pydantic copies it
    """For a kernel, the most that a block may hold along any of its axes, in multiples of 128, such as `{ matmul = { k
    = 512 } }`. A size that is left out is what fits the VMEM.
    """

    @field_validator("blocks")
    @classmethod
    def _check(cls, blocks: dict[str, dict[str, int]]) -> dict[str, dict[str, int]]:
        for kernel, sizes in blocks.items():
            if kernel not in DEFAULT_BLOCKS:
                raise ValueError(f"there is no kernel {kernel!r}. {suggest(kernel, DEFAULT_BLOCKS)}")
            for key, size in sizes.items():
                if key not in DEFAULT_BLOCKS[kernel]:
                    raise ValueError(f"{kernel} has no size {key!r}. {suggest(key, DEFAULT_BLOCKS[kernel])}")
                if size <= 0 or size % LANES:
                    raise ValueError(f"{kernel}.{key} should be a positive multiple of {LANES}")
        return blocks


def apply_settings(preparation: Preparation) -> Callable[[], None]:
    """The transform of [pallas]. The settings hold for the process: a kernel does not know which model calls it."""
    options = preparation.plan.section(PallasOptions)
    assert options is not None
    if preparation.backend.NAME != "jax":
        _log.warning("[pallas] has no effect here: its kernels are for JAX.")
    elif obstacle := find_kernel("pallas", "attention", "jax").description.obstacle():
        _log.warning("[pallas] has no effect here: %s.", obstacle)

    def apply() -> None:
        settings.clear()
        settings.update(options.blocks)

    return apply
