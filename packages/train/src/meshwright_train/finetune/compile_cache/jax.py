"""Turns JAX's own compilation cache on, in Meshwright's cache folder."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import jax
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from meshwright.accelerators import cpu
from meshwright.files.cache import cache_folder, make_cache_folder

_MAX_BYTES = 2 * 10**9
_LEAST_COMPILE_SECONDS = 0.1


@contextmanager
def keeping_programs() -> Iterator[None]:
    """The context of a command. A cache that the user has given JAX, or turned off, is left as it is."""
    is_set_by_user = jax.config.values["jax_compilation_cache_dir"] or "JAX_ENABLE_COMPILATION_CACHE" in os.environ
    folder = None if is_set_by_user else _writable_folder()
    if folder is None:
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": _MAX_BYTES,
        "jax_persistent_cache_min_compile_time_secs": _LEAST_COMPILE_SECONDS,
    }
    former = {name: jax.config.values[name] for name in settings}
    _apply(settings)
    try:
        yield
    finally:
        _apply(former)


def _writable_folder() -> Path | None:
    """One for each kind of CPU, since hosts may share their home, and a program has its host's instructions."""
    kind = hashlib.sha256(repr((cpu.model_name(), sorted(cpu.features()))).encode()).hexdigest()[:16]
    folder = cache_folder("jax") / f"programs-{kind}"
    with suppress(OSError):
        make_cache_folder(folder)
        os.utime(folder)  # So that it counts as used.
    return folder if os.access(folder, os.W_OK) else None


def _apply(settings: dict[str, object]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
